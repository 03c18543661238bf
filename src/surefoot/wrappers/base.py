"""The base class of the wrappers."""

import contextlib
from collections.abc import Iterable
from typing import Any, ClassVar

import jax

from surefoot.core.env import Env, InfoKey, State
from surefoot.core.errors import SurefootError
from surefoot.physics import corrections
from surefoot.upstream import envs
from surefoot.upstream.contract import conformed, fresh_containers, regularized
from surefoot.upstream.envs import traits_of
from surefoot.upstream.xla import varying_like


class Wrapper:
    """Passes everything on to `env`.

    Subclasses reach the env through `super().reset` and `super().step`, which shield the caller
    from its in-place changes and keep the state's types steady. They name the entries that they
    add to `info` with `declare_info`.
    """

    # Surefoot's own wrappers are declared with `builtin=True`, which subclasses do not inherit.
    # They need no shield, and a fault record knows how to put them back.
    surefoot_builtin: ClassVar[bool] = True

    def __init_subclass__(cls, *, builtin: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.surefoot_builtin = builtin

    def __init__(self, env: Env) -> None:
        if not (hasattr(env, "reset") and hasattr(env, "step")) or isinstance(env, type):
            raise SurefootError(
                f"{type(self).__name__} needs an env with reset and step; got {env!r}. "
                "Build one by name with surefoot.envs.load."
            )
        self.env = env
        self._traits = traits_of(env).around(self)
        self._new_keys: list[str] = []
        self._shields = not envs.is_builtin(env)
        if self._shields:
            envs.repair(env)

    def reset(self, rng: jax.Array) -> State:
        if not self._shields:
            return self.env.reset(rng)
        with self._corrected():
            return varying_like(regularized(self.env.reset(rng)), rng)

    def step(self, state: State, action: jax.Array) -> State:
        if not self._shields:
            return self.env.step(state, action)
        with self._corrected():
            return conformed(self.env.step(fresh_containers(state), action), state)

    def declare_info(self, *keys: InfoKey) -> None:
        """Says how long this wrapper's `info` entries hold. Call it in `__init__`."""
        self._new_keys += [key.name for key in keys if key not in self._traits.info_keys]
        self._traits = self._traits.around(self, keys)

    def _corrected(self) -> contextlib.AbstractContextManager[None]:
        on_jax = envs.runs_on_mjx(self.env) and not self._traits.uses_warp
        return corrections.applied() if on_jax else contextlib.nullcontext()

    def _refuse_envs_own(self, state: State, *names: str) -> None:
        """Refuses to overwrite `names`, or an entry that this layer is the first to declare."""
        for name in (*self._new_keys, *names):
            if name in state.info:
                raise self._clash(f"info[{name!r}]")

    def _refuse_envs_metrics(self, state: State, names: Iterable[str]) -> None:
        for name in names:
            if name in state.metrics:
                raise self._clash(f"metrics[{name!r}]")

    def _clash(self, entry: str) -> SurefootError:
        return SurefootError(
            f"The env has its own {entry}, which {type(self).__name__} would overwrite. "
            "Rename that entry."
        )

    @property
    def unwrapped(self) -> Env:
        return envs.innermost(self.env)

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __repr__(self) -> str:
        inner = repr(self.env) if isinstance(self.env, Wrapper) else type(self.env).__name__
        return f"{type(self).__name__}({inner})"


class SingleEnvWrapper(Wrapper, builtin=True):
    """A wrapper that is written for one env, and so belongs inside `Batch`."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        if traits_of(env).is_batched:
            raise SurefootError(
                f"{type(self).__name__} takes a single env, but this one is already batched. Wrap "
                "the bare env, once; if it is wrapped already, pass wrap_env=False to Brax."
            )
