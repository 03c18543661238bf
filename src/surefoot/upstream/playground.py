"""Playground's registry, tuned settings and robot assets, and a backend for its Aero hand."""

import contextlib
import dataclasses
import functools
import glob
import io
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import mujoco
from etils import epath
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import dm_control_suite, locomotion, manipulation, registry
from mujoco_playground.config import (
    dm_control_suite_params,
    locomotion_params,
    manipulation_params,
)

from surefoot.core.env import Env, RandomizationFn, State, physics_of, with_physics
from surefoot.core.nested import Settings
from surefoot.upstream import envs, rsl, stepping
from surefoot.upstream.patching import private, replaced

_SOURCE = "mujoco_playground._src"
_ASSETS = f"{_SOURCE}.mjx_env"
_SUITES = {
    "dm_control_suite": (dm_control_suite, dm_control_suite_params),
    "locomotion": (locomotion, locomotion_params),
    "manipulation": (manipulation, manipulation_params),
}
MENAGERIE_URL = "https://github.com/google-deepmind/mujoco_menagerie.git"
PUSHES = {"push_config": "magnitude_range", "pert_config": "velocity_kick"}  # In envs' configs.
_NACONMAX_SET_BY_CONSTRUCTOR = {"Go1JoystickRoughTerrain": 8 * 8192}


class Registration(NamedTuple):
    make: Callable[..., Env]  # Unlike `registry.load`, it downloads nothing.
    cls: Callable[..., Env]
    arguments: Settings  # Those that tell it from other envs of its class.
    is_stock: bool  # Playground's own, not one that a user has registered.


def registrations() -> dict[str, Registration]:
    found = {}
    for suite in _SUITES:
        for name, made in private(f"{_SOURCE}.{suite}:_envs", "variants of its envs").items():
            is_partial = isinstance(made, functools.partial)
            cls, arguments = (made.func, made.keywords) if is_partial else (made, {})
            found[name] = Registration(made, cls, arguments, name in registry.ALL_ENVS)
    return found


def robot_of(cls: object) -> str | None:
    """The package, such as "locomotion.go1", of the robot that a class derives from."""
    for base in getattr(cls, "__mro__", ()):
        if found := re.match(rf"{_SOURCE}\.((?:locomotion|manipulation)\.\w+)\.", base.__module__):
            return found[1]
    return None


def suites() -> dict[str, str]:
    """Maps each env's name to its suite. Users can register more, so this is not cached."""
    return {name: suite for suite, (module, _) in _SUITES.items() for name in module.ALL_ENVS}


def tuned(algorithm: str, name: str) -> Settings:
    """Playground's settings for "ppo", "vision_ppo", "sac" or "rsl" on an env; empty if none."""
    params = _SUITES[suites()[name]][1] if name in suites() else None
    if algorithm == "rsl" and params and hasattr(params, "rsl_rl_config"):
        return rsl.from_playground(params.rsl_rl_config(name).to_dict()) | _of_rsl_launcher(name)
    config = getattr(params, f"brax_{algorithm}_config", None)
    try:
        return config(name).to_dict() if config else {}
    except (ValueError, NotImplementedError):  # A user's env, or one not tuned for vision.
        return {}


def _of_rsl_launcher(name: str) -> Settings:
    """What its RSL-RL script adds: the envs, and a privileged critic where PPO's has one."""
    critic = tuned("ppo", name).get("network_factory", {}).get("value_obs_key", rsl.FLAT_GROUP)
    return {"num_envs": 4096, "network_factory.value_obs_key": critic}


def ppo_steps_spent(settings: Settings) -> int:
    """Brax rounds `num_timesteps` up, to as many whole updates before each of its resets."""
    sizes = ("batch_size", "num_minibatches", "unroll_length", "action_repeat")
    epochs = max(settings["num_evals"] - 1, 1) * max(settings["num_resets_per_eval"], 1)
    unit = epochs * math.prod(settings[name] for name in sizes)
    return -(-settings["num_timesteps"] // unit) * unit


def naconmax_of(name: str) -> int | None:
    """The size of an env's contact buffer, for the number of envs that PPO is tuned with."""
    config = registry.get_default_config(name)
    add_backend_keys(registrations()[name].cls, config)
    return _NACONMAX_SET_BY_CONSTRUCTOR.get(name, config.get("naconmax"))


def stop_pushes(config: ConfigDict) -> list[float]:
    """Turns off an env's own, and returns the least and the most that they were, in m/s."""
    for name, strength in PUSHES.items():
        section = config.get(name)
        if isinstance(section, ConfigDict) and section.get("enable") and strength in section:
            section.enable = False
            return list(section[strength])
    return []


def has_vision_switch(name: str | None) -> bool:
    return name in suites() and "vision" in registry.get_default_config(name)


def randomizer(name: str) -> RandomizationFn | None:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a line when there is none.
        return registry.get_domain_randomizer(name)


def menagerie_folder() -> Path:
    return Path(_of_assets("MENAGERIE_PATH"))


def menagerie_commit() -> str:
    return _of_assets("MENAGERIE_COMMIT_SHA")


def clone_menagerie(folder: Path) -> None:
    _of_assets("_clone_with_progress")(MENAGERIE_URL, str(folder), menagerie_commit())


@contextlib.contextmanager
def menagerie_at(folder: Path) -> Iterator[None]:
    menagerie_folder()  # Setting a name that has moved would go unnoticed.
    owner = private(_ASSETS, "robots' assets")
    # Playground takes the whole path for a pattern.
    with replaced(owner, "MENAGERIE_PATH", epath.Path(glob.escape(str(folder.absolute())))):
        yield


def xml_folder(package: str) -> Path:
    return Path(_of_assets("ROOT_PATH"), *package.split("."), "xmls")


def _of_assets(name: str) -> Any:
    return private(f"{_ASSETS}:{name}", "robots' assets")


_AERO_BUFFERS = {"naconmax": 30 * 8192, "njmax": 220}


def add_backend_keys(cls: object, config: ConfigDict) -> None:
    """The Aero hand has no `impl`: it puts its model and makes its data for JAX alone."""
    if robot_of(cls) == "manipulation.aero_hand" and "impl" not in config:
        with config.unlocked():
            config.update(impl="jax", **_AERO_BUFFERS)


def move_aero_to_warp(env: Env) -> None:
    """Where its config asks for that. The repair of `reset` lasts, and leaves JAX's envs alone."""
    is_aero = robot_of(type(env)) == "manipulation.aero_hand"
    if not is_aero or envs.config_of(env).get("impl") != "warp" or envs.uses_warp(env):
        return
    envs.set_model(env, mjx.put_model(envs.mj_model_of(env), impl="warp"))
    if not hasattr(reset := type(env).reset, "on_own_backend"):
        type(env).reset = _on_own_backend(reset)  # type: ignore[method-assign]


def _on_own_backend(reset: Callable[[Env, jax.Array], State]) -> Callable[..., State]:
    @functools.wraps(reset)
    def repaired(self: Env, rng: jax.Array) -> State:
        if not envs.uses_warp(self):
            return reset(self, rng)
        config = envs.config_of(self)
        with stepping.around("make_data", _OnWarp(config.naconmax, config.njmax)):
            state = reset(self, rng)
        data = physics_of(state)
        mocap_pos = data.mocap_pos.astype(data.qpos.dtype)  # It is given as integers.
        return with_physics(state, data.replace(mocap_pos=mocap_pos))

    vars(repaired)["on_own_backend"] = True
    return repaired


@dataclasses.dataclass(frozen=True)
class _OnWarp:
    naconmax: int
    njmax: int

    def __call__(
        self, make: stepping.PhysicsFn, model: mujoco.MjModel, **given: object
    ) -> mjx.Data:
        chosen = {name: value for name, value in given.items() if value is not None}
        return make(model, **{"impl": "warp", **dataclasses.asdict(self), **chosen})
