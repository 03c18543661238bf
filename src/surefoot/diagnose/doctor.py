"""`surefoot doctor`: the installation, the devices and the settings in force.

It must work when the installation does not, so whatever can crash runs in a child process.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from surefoot.core import storage
from surefoot.diagnose.findings import Report

_SHOWN = ("jax", "jaxlib", "mujoco", "mujoco-mjx", "warp-lang", "brax", "playground")
_MINIMUM_DRIVERS = {"12": 525, "13": 580}
_VARIABLES = ("XLA_", "JAX_", "NVIDIA_TF32_OVERRIDE", "CUDA_VISIBLE_DEVICES", "MUJOCO_GL")


def examine() -> Report:
    report = Report()
    versions = storage.versions()
    plugins = {cuda: storage.version_of(f"jax-cuda{cuda}-plugin") for cuda in _MINIMUM_DRIVERS}
    plugins = {cuda: version for cuda, version in plugins.items() if version}
    driver = _driver_version()
    report.data["versions"] = versions | {"cuda_plugins": plugins, "driver": driver}
    check_versions(report, versions, plugins, driver)

    settings = {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)}
    report.add("XLA_FLAGS", "note", settings.pop("XLA_FLAGS", "") or "none")
    if settings:
        report.add("environment", "note", " ".join(f"{k}={v}" for k, v in settings.items()))
    child = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True)
    if child.returncode:
        lines = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
        unknown = [line for line in lines if "XLA_FLAGS" in line]
        fix = "Remove it from XLA_FLAGS." if unknown else "Reinstall into a new environment."
        if "JAX_PLATFORMS" in lines[-1]:
            fix = "Unset JAX_PLATFORMS, or name a platform that this machine has."
        report.add("start-up", "defect", f"{(unknown or lines)[-1].rpartition('] ')[2]} {fix}")
    else:
        _add_runtime(report, json.loads(child.stdout.splitlines()[-1]))
    return report


def check_versions(
    report: Report,
    versions: dict[str, str | None],
    plugins: Mapping[str, str | None],
    driver: str | None,
) -> None:
    minima, caps = _supported_versions(">="), _supported_versions("<")
    for name in _SHOWN:
        version, minimum = versions[name], minima.get(name, "0")
        cap = f",<{caps[name]}" if name in caps else ""
        fix = f"Run: pip install '{name}>={minimum}{cap}'"
        if version is None or _numbers(version) < _numbers(minimum):
            report.add(name, "defect", f"{version or 'missing'}. {fix}")
        elif name in caps and _numbers(version) >= _numbers(caps[name]):
            report.add(name, "warning", f"{version} is newer than Surefoot supports. {fix}")
        else:
            report.add(name, "ok", version)
    # A real incompatibility also fails the start-up below, which is what counts as a defect.
    for name, partner in (("jaxlib", "jax"), ("mujoco-mjx", "mujoco")):
        ours, theirs = versions[name], versions[partner]
        if ours and theirs and _numbers(ours) != _numbers(theirs):
            detail = f"{name} {ours} with {partner} {theirs}. Run: pip install {name}=={theirs}"
            report.add("mismatch", "warning", detail)

    report.add("NVIDIA driver", "note", driver or "none")
    if not plugins:
        cuda = "13" if driver and _numbers(driver)[0] >= _MINIMUM_DRIVERS["13"] else "12"
        hint = f"none, so JAX cannot use this GPU. Run: pip install 'jax[cuda{cuda}]'"
        report.add("CUDA plugin", "warning" if driver else "note", hint if driver else "none")
    for cuda, version in plugins.items():
        if version != versions["jaxlib"]:
            fix = f"Run: pip install 'jax[cuda{cuda}]=={versions['jaxlib']}'"
            detail = f"{version}, but jaxlib is {versions['jaxlib']}. {fix}"
            report.add("CUDA plugin", "defect" if driver else "warning", detail)
        elif driver and _numbers(driver)[0] < _MINIMUM_DRIVERS[cuda]:
            detail = f"CUDA {cuda} needs driver {_MINIMUM_DRIVERS[cuda]} or later. Update it."
            report.add("CUDA plugin", "defect", detail)
        else:
            report.add("CUDA plugin", "ok", f"{version}, for CUDA {cuda}")


def _add_runtime(report: Report, found: dict[str, Any]) -> None:
    report.data |= found
    for device in found["devices"]:
        matmuls = "default matmuls are TF32" if device["tf32"] else "no TF32"
        report.add("device", "ok", f"{device['kind']}: {matmuls}")
    report.add(
        "precision",
        "note",
        f"JAX's matmul precision is {found['matmul_precision'] or 'default'} and x64 is "
        f"{'on' if found['x64'] else 'off'}; `wrap` makes the physics' matmuls float32",
    )
    for name, applies in found["repairs"].items():
        if applies is None:
            report.add("repair", "warning", f"{name}: the code that it repairs has moved")
        else:
            report.add("repair", "note", f"{name}: {'applies' if applies else 'not needed'}")


def _probe() -> dict[str, Any]:
    """Runs in the child: imports everything that a run needs, and computes something."""
    import jax

    from surefoot.upstream import patches, xla

    jax.block_until_ready(jax.numpy.ones((2, 2)) @ jax.numpy.ones((2, 2)))
    return {
        "devices": [{"kind": x.device_kind, "tf32": xla.has_tf32(x)} for x in jax.local_devices()],
        "matmul_precision": xla.jax_option("default_matmul_precision"),
        "x64": bool(xla.jax_option("enable_x64")),
        "repairs": patches.needed(),
    }


def _driver_version() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    found = re.match(r"[\d.]+", subprocess.run(query, capture_output=True, text=True).stdout)
    return found and found[0]


def _supported_versions(operator: str) -> dict[str, str]:
    requirements = importlib.metadata.requires("surefoot") if storage.version_of("surefoot") else []
    matches = (re.match(rf"([\w-]+).*{operator}([\d.]+)", line) for line in requirements or [])
    return {match[1]: match[2] for match in matches if match}


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


if __name__ == "__main__":
    print(json.dumps(_probe()))
