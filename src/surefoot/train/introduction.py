"""The lines with which a run says what is in force."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
from ml_collections import ConfigDict

from surefoot.algorithms import networks
from surefoot.config import resolution, sizes
from surefoot.core.env import Env, Shapes
from surefoot.envs import objects
from surefoot.envs.objects import Objects
from surefoot.physics import c_worlds
from surefoot.train.resuming import Changes
from surefoot.train.schedule import Schedule
from surefoot.train.setup import Setup
from surefoot.upstream import envs
from surefoot.wrappers import TunePhysics
from surefoot.wrappers.in_c import InC


def of(
    config: ConfigDict,
    own: Objects,
    setup: Setup,
    folder: Path,
    schedule: Schedule,
    changed: Changes,
) -> str:
    start = f", from step {schedule.first_step:,}" if schedule.first_step else ""
    hardware = f"{sizes.device_count(config)} x {jax.local_devices()[0].device_kind}"
    if config.impl == "c":
        threads = c_worlds.thread_count()
        hardware += f", C MuJoCo on {threads} thread{'s' * (threads > 1)}"
    title = (
        f"{config.algorithm.upper()} on {config.env} ({config.impl}, {config.num_envs} envs, "
        f"{hardware}){start}, into {folder}"
    )
    rows = {
        "not in C": envs.mj_model_of(setup.single_env) and setup.why_not_c,
        "variant of" if own.env is None else "tuned as": _parent(config, own),
        "randomization": _randomization(config, own),
        **dict(_networks(config, setup.obs_shapes)),
        "wrappers": ", ".join(reversed(list(_wrappers(setup.single_env)))) or "none",
        "kept state": ", ".join(dict.fromkeys([*config.keep, *envs.kept_by(setup.single_env)])),
        "changed": "; ".join(f"{key} from {old} to {new}" for key, (old, new) in changed.items()),
    }
    return "\n".join([title, *(f"  {name:<15}{text}" for name, text in rows.items() if text)])


def _parent(config: ConfigDict, own: Objects) -> str | None:
    parent = resolution.parent_of(config.to_dict(), own)
    return None if parent == config.env else parent


def _randomization(config: ConfigDict, own: Objects) -> str:
    if config.randomization == "off":
        return "off"
    randomize = resolution.randomizer_of(config, own)
    module = getattr(getattr(randomize, "func", randomize), "__module__", None) or ""
    whose = "Playground's " if module.startswith("mujoco_playground") else ""
    when = "every episode" if config.randomization == "episode" else "once for each env"
    return f"{when}, by {whose}{objects.short_name(objects.label(randomize))}"


def _networks(config: ConfigDict, obs_shapes: Shapes) -> Iterator[tuple[str, str]]:
    section = config.network_factory
    roles = (
        {"policy": "policy_", "critic": "value_"}
        if "value_obs_key" in section
        else {"networks": "policy_"}
    )
    for role, prefix in roles.items():
        key, read = section[f"{prefix}obs_key"], {"the observation": obs_shapes}
        if isinstance(obs_shapes, Mapping):
            images = filter(networks.is_image, obs_shapes) if config.get("vision") else ()
            read = {name: obs_shapes[name] for name in (*images, key) if name}
        inputs = " and ".join(f"{name} ({' x '.join(map(str, x))})" for name, x in read.items())
        layers = section.get(f"{prefix}hidden_layer_sizes", section.get("hidden_layer_sizes", ()))
        parts = [f"reads {inputs}", f"layers {_listed(layers)}", section.activation]
        if config.get("vision"):
            parts.insert(1, f"convolutions {_listed(section.cnn_output_channels)}")
        yield role, "; ".join(parts)


def _listed(sizes: tuple[int, ...]) -> str:
    return ", ".join(map(str, sizes)) or "none"


def _wrappers(env: Env) -> Iterator[str]:
    """Outermost first. Warp's buffers are sized by a `TunePhysics` that nobody asked for."""
    *layers, _ = envs.layers(env)
    covered = 0
    for layer in layers:
        attributes = envs.attributes_of(layer)
        recipe = attributes.get("surefoot_recipe", {})
        if covered:
            covered -= 1
        elif recipe.get("wrappers"):
            (added,) = recipe["wrappers"]
            covered = attributes.get("surefoot_own_layers", 0)
            yield _call(objects.short_name(added["name"]), added["arguments"])
        elif isinstance(layer, TunePhysics):
            if physics := recipe.get("physics"):
                yield _call("TunePhysics", physics)
        elif not isinstance(layer, InC):
            yield _call(type(layer).__name__, recipe.get("inject", {}))


def _call(name: str, arguments: Mapping[str, object]) -> str:
    given = ", ".join(f"{key}={x!r}" for key, x in arguments.items() if x not in (None, {}))
    return f"{name}({given})" if given else name
