"""Brings what earlier releases stored up to date, as it is read. No file is changed.

Format 1 has only the networks and the normalizer: no learner and no `state/`, which a resume
handles as it does any part that is missing. A header's absent fields take their defaults.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from surefoot.core.nested import Settings

_RENAMED_IN_RUNAWAY_FILTER = {
    "history/excursion/": "history/segment/",
    "/climbs": "/growth_steps",
    "/since_far": "/since_outlier",
    "/left_out_of_episode": "/masked_in_episode",
}


def header(stored: Settings, folder: Path) -> Settings:
    """Of the checkpoint in `folder`."""
    if metrics := stored.get("metrics"):  # Release 0.1.0 wrote null for NaN.
        stored = stored | {"metrics": {k: x for k, x in metrics.items() if x is not None}}
    facts = stored.get("deployment") or {}
    if "clock_frequency" in facts and "ctrl" not in facts:  # Of a `Joystick`, which declares one.
        stored = stored | {"deployment": {"lacking": "It has no rule for its controls."} | facts}
    for spec in stored.get("snapshots", {}).values():
        if "gait.frequency" in spec.get("settings", {}):  # What a `Joystick` was without these.
            before = {"positive_reward": False, "gait.inward": 0.0, "gait.standing_weight": 1.0}
            spec["settings"] = before | {"terrain.scan_size": [0, 0]} | spec["settings"]
    if "has_integer_obs" in stored:
        return stored
    # That shows only in the envs that the run has saved.
    key = stored["config"]["network_factory"].get("policy_obs_key")
    for checkpoint in (folder, *folder.parent.glob("[0-9]*")):
        # Only a resume needs this file, so its damage must not keep the policy from loading.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            leaves = json.loads((checkpoint / "state/state.json").read_bytes())["leaves"]
            _, dtype = leaves.get(f"envs/obs/{key}") or leaves["envs/obs"]
            return stored | {"has_integer_obs": "float" not in dtype}
    return stored


def rollout_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Of the envs, keys and replay buffer."""
    for old, new in _RENAMED_IN_RUNAWAY_FILTER.items():
        arrays = {
            k.replace(old, new) if "/runaway_filter/" in k else k: x for k, x in arrays.items()
        }
    # Where `ActionDelay` saved no `twins`, the env's own `info` is the delayed version.
    added: dict[str, np.ndarray] = {}
    for name in arrays:
        if match := re.fullmatch(r"(.*/info/)delayed_actions\w*/queue", name):
            info, twins = match[1], name.removesuffix("queue") + "twins/info/"
            entries = (other for other in arrays if other.startswith(info))
            if not any(other.startswith(twins) for other in arrays):
                added |= {twins + other.removeprefix(info): arrays[other] for other in entries}
    return arrays | added


@contextlib.contextmanager
def orbax_folder(folder: Path) -> Iterator[Path]:
    """Under a name like `net[64,64]`, release 0.1.0 left the arrays in their process's store."""
    store = folder / "ocdbt.process_0"
    if (folder / "manifest.ocdbt").exists() or not store.exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as merged:
        for path in (*folder.iterdir(), *store.iterdir()):
            Path(merged, path.name).symlink_to(path.absolute())
        yield Path(merged)
