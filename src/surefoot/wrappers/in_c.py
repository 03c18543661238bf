"""Runs an env's physics in C MuJoCo, without changing the env."""

import dataclasses

import jax

from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootError, require_choice
from surefoot.physics import c_backend
from surefoot.upstream import envs
from surefoot.wrappers.base import SingleEnvWrapper


class InC(SingleEnvWrapper):  # Not built in, so that nothing steps the layers inside without it.
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.surefoot_c_physics = c_backend.physics_for(env)
        self.surefoot_spec = {"impl": "c"}
        self._traits = dataclasses.replace(self._traits, uses_warp=False)

    def reset(self, rng: jax.Array) -> State:
        return self.surefoot_c_physics.run(super().reset, rng)

    def step(self, state: State, action: jax.Array) -> State:
        return self.surefoot_c_physics.run(super().step, state, action)


def on_backend(env: Env, impl: str | None = None) -> Env:
    """Puts all the layers of a single env in C, if that is asked for or the env is there."""
    own = envs.impl_of(env)
    if impl is not None:
        require_choice("impl", impl, envs.IMPLS)
    if impl not in (None, "c", own):
        raise SurefootError(
            f"The env is already built for {own}, and only C MuJoCo can take over from that. Build "
            f"it with surefoot.envs.load(name, impl={impl!r})."
        )
    # A user's wrapper around an env that is in C may read more of its physics, or step it.
    is_covered = "surefoot_c_physics" in envs.attributes_of(envs.users_part(env))
    return InC(env) if (impl or own) == "c" and not is_covered else env
