"""The base class of the wrappers."""

from typing import Any

import jax

from surefoot.errors import SurefootError
from surefoot.upstream import envs
from surefoot.upstream.sharding import varying_like
from surefoot.wrappers.state import State, conformed, fresh_containers, regularized


class Wrapper:
    """Passes everything on to `env`.

    Subclasses reach the env through `super().reset` and `super().step`, which shield the caller
    from its in-place changes and keep the state's types steady.
    """

    def __init__(self, env: Any) -> None:
        if not (hasattr(env, "reset") and hasattr(env, "step")) or isinstance(env, type):
            raise SurefootError(
                f"{type(self).__name__} needs an env with reset and step; got {env!r}. "
                "Build one by name with surefoot.envs.load."
            )
        self.env = env
        self._wraps_foreign_env = not type(env).__module__.startswith("surefoot.wrappers.")
        if self._wraps_foreign_env:
            envs.repair(env)

    def reset(self, rng: jax.Array) -> State:
        state = self.env.reset(rng)
        return varying_like(regularized(state), rng) if self._wraps_foreign_env else state

    def step(self, state: State, action: jax.Array) -> State:
        if not self._wraps_foreign_env:
            return self.env.step(state, action)
        return conformed(self.env.step(fresh_containers(state), action), state)

    def _claim(self, state: State, key: str) -> None:
        """Refuses to overwrite an entry of the env's own."""
        repeated = any(isinstance(layer, type(self)) for layer in envs.layers(self.env))
        if key in state.info and not repeated:
            raise SurefootError(
                f"The env has its own info[{key!r}], which {type(self).__name__} would overwrite. "
                "Rename that entry."
            )

    @property
    def unwrapped(self) -> Any:
        return envs.innermost(self.env)

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __repr__(self) -> str:
        inner = repr(self.env) if isinstance(self.env, Wrapper) else type(self.env).__name__
        return f"{type(self).__name__}({inner})"


class SingleEnvWrapper(Wrapper):
    """A wrapper that is written for one env, and so belongs inside `Batch`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if envs.is_batched(env):
            raise SurefootError(
                f"{type(self).__name__} takes a single env, but this one is already batched. Wrap "
                "the bare env, once; if it is wrapped already, pass wrap_env=False to Brax."
            )
