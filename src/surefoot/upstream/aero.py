"""Playground's Aero hand has no `impl`: it puts its model and makes its data for JAX alone."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import mujoco
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of, with_physics
from surefoot.upstream import envs, playground, stepping

_BUFFERS = {"naconmax": 30 * 8192, "njmax": 220}


def add_backend_keys(cls: object, config: ConfigDict) -> None:
    if playground.robot_of(cls) == "manipulation.aero_hand" and "impl" not in config:
        with config.unlocked():
            config.update(impl="jax", **_BUFFERS)


def move_to_warp(env: Env) -> None:
    """Where its config asks for that. The repair of `reset` lasts, and leaves JAX's envs alone."""
    is_aero = playground.robot_of(type(env)) == "manipulation.aero_hand"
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
