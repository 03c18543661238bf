"""A batch of envs that holds its own state, for a loop in Python."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from surefoot.core.env import Env, Observation, State, without_info
from surefoot.core.errors import SurefootError, require_count, require_positive, suggest
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.envs import load
from surefoot.faults import penalties, runaways
from surefoot.upstream import envs, warp
from surefoot.upstream.envs import traits_of
from surefoot.wrappers import AutoReset, Episode, TerminateOnFault, wrap
from surefoot.wrappers.autoreset import UNROLL
from surefoot.wrappers.monitor import EVENTS


class _Layout(NamedTuple):
    structure: jax.tree_util.PyTreeDef
    empties: tuple[jax.ShapeDtypeStruct | None, ...]  # For each leaf; None if it has elements.


# `jit` compares layouts at every call, which is free if they are the same object.
_shared_layout = functools.lru_cache(_Layout)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """MJX's dataclasses flatten in Python, and many of their arrays are empty. Both cost a call."""

    arrays: list[jax.Array]
    layout: _Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, state: State) -> Self:
        leaves, structure = jax.tree.flatten(state)
        empties = tuple(None if x.size else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return cls([x for x in leaves if x.size], _shared_layout(structure, empties))

    def whole(self) -> State:
        """Call it under `jit`, where making the empty arrays is free."""
        arrays = iter(self.arrays)
        leaves = [next(arrays) if x is None else jnp.zeros_like(x) for x in self.layout.empties]
        return jax.tree.unflatten(self.layout.structure, leaves)


_OF_GRADIENTS = ("differentiable", "max_cotangent_norm", "remat", "on_dropped")
_OF_LOADING = ("placeholder_meshes", "assets")
_OPTIONS = [x for x in inspect.signature(wrap).parameters if x not in ("env", *_OF_GRADIENTS)]


def wrapped(
    env: Env | str, num_envs: int, device: jax.Device, options: Settings
) -> tuple[Env, bool]:
    """Returns the batched env, and whether it staggers only so that its time limits can move."""
    for name, value in options.items():
        if name in _OF_GRADIENTS and value:
            raise SurefootError(
                f"{name} does nothing here: no gradient passes through a stateful env. Remove it, "
                "or differentiate the steps of surefoot.wrap."
            )
        if name in _OF_LOADING:
            raise SurefootError(
                f"{name} belongs to the env. Pass surefoot.envs.load(name, {name}=...)."
            )
        if name not in (*_OPTIONS, *_OF_GRADIENTS):
            raise SurefootError(f"There is no option {name!r}. {suggest(name, _OPTIONS)}")
    is_off_the_gpu = device.platform == "cpu" != jax.default_backend()
    if isinstance(env, str):
        impl = options.get("impl") or ("jax" if is_off_the_gpu else None)
        with jax.default_device(device):
            env = load(env, impl, num_envs=num_envs)
    if is_off_the_gpu and envs.uses_warp(env):
        envs.set_model(env, warp.without_graphs(envs.model_of(env)))
    if is_wrapped := traits_of(env).is_batched:
        _require_whole_stack(env, options)
    else:
        own: Settings = options | {"stagger": True}
        env = wrap(env, **own)
    if not isinstance(size := getattr(env, "action_size", None), Integral):
        raise SurefootError(f"The env's action_size must be a whole number; got {size!r}.")
    return env, not (is_wrapped or options.get("stagger"))


def _require_whole_stack(env: Env, options: Settings) -> None:
    outer = next(x for x in envs.layers(env) if not envs.only_keeps_books(x))
    kinds = {type(layer) for layer in envs.layers(outer)}
    if type(outer) is not AutoReset or not {Episode, TerminateOnFault} <= kinds:
        raise SurefootError(
            f"This env is already batched, and {type(outer).__name__} is not what surefoot.wrap "
            "returns. Pass the single env, with your own wrappers around it."
        )
    if options:
        raise SurefootError(
            f"This env is already wrapped, so {next(iter(options))} would do nothing. Pass it to "
            "surefoot.wrap, or pass the single env here."
        )


MAX_ENVS = 2**24
Result = TypeVar("Result")
Layer = TypeVar("Layer")


class Step(NamedTuple):
    """What one step did. Only `obs` is from after the reset of the envs that it ended."""

    obs: Observation
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array  # Ended, but not in a terminal state. Never together with `terminated`.
    final_obs: Observation  # From before any reset. After a fault, the last healthy one.
    fault: jax.Array
    overflow: jax.Array
    metrics: dict[str, jax.Array]
    episode_metrics: dict[str, jax.Array]  # The totals of the episode, this step included.

    @classmethod
    def of(cls, state: State) -> "Step":
        """Reads what a step of `wrap` returned."""
        info, done = state.info, state.done != 0
        is_cut = info["truncation"] != 0
        return cls(
            obs=state.obs,
            reward=state.reward,
            terminated=done & ~is_cut,
            truncated=done & is_cut,
            final_obs=info["final_obs"],
            fault=info["fault"],
            overflow=info.get("overflow", jnp.zeros_like(info["fault"])),
            metrics=state.metrics,
            episode_metrics=info["episode_metrics"],
        )


class StatefulEnv(Generic[Result]):
    """Steps `wrap` in place, with JAX arrays, and never waits for the device.

    It divides the steps into unrolls. Where `refill` says so, starts are made and incidents
    reported between those, and the step itself has no branch. What it returns stays valid.

    Args:
        env: a single env, its name, or what `wrap` returned.
        num_envs: at most 2**24.
        seed: of the first reset, which happens when it is first needed.
        refill_every: the steps in an unroll, if the time limit is not shorter.
        clip_actions: bound each action to this magnitude. A bad one is still a fault.
        device: where the envs live. By default, where JAX puts new arrays.
        view: makes the result of `step` from the new state, inside the compiled step.
        **options: of `wrap`. `episode_length` and `action_repeat` default to the env's own.

    Attributes:
        env: the batched env.
        max_episode_length: the time limit, in actions.
    """

    def __init__(
        self,
        env: Env | str,
        num_envs: int,
        *,
        seed: int = 0,
        refill_every: int = 8,
        clip_actions: float | None = None,
        device: jax.Device | None = None,
        view: Callable[[State], Result] = Step.of,  # type: ignore[assignment]
        **options: Any,
    ) -> None:
        require_count("num_envs", num_envs)
        if num_envs > MAX_ENVS:
            raise SurefootError(f"num_envs can be at most {MAX_ENVS:,}; got {num_envs:,}.")
        require_count("seed", seed, minimum=0)
        require_count("refill_every", refill_every)
        if clip_actions is not None:
            require_positive("clip_actions", clip_actions)
        if not isinstance(device, jax.Device | None):
            raise SurefootError(f"device must be one of jax.devices(); got {device!r}.")
        self.device: jax.Device = device or jnp.zeros(()).device
        self.env, unstaggers = wrapped(env, int(num_envs), self.device, options)
        self.num_envs, self.action_size = int(num_envs), int(self.env.action_size)
        episode, autoreset = self._layer(Episode), self._layer(AutoReset)
        self.max_episode_length = episode.actions_per_episode
        self._unroll_length = min(int(refill_every), self.max_episode_length)
        self._seed, self._resets = int(seed), 0
        self._state: Flat | None = None
        self._steps_left = 0  # Of the unroll, or 0 outside one.

        batched, is_healthy = self.env, jax.vmap(self._layer(TerminateOnFault).is_healthy)

        def reset(keys: jax.Array) -> Flat:
            state = batched.reset(keys)
            return Flat.of(episode.unstaggered(state) if unstaggers else state)

        def step(flat: Flat, action: jax.Array) -> tuple[Flat, Result]:
            if clip_actions is not None:
                clipped = jnp.clip(action, -clip_actions, clip_actions)
                action = jnp.where(is_healthy(action)[:, None], clipped, action)
            state = runaways.with_glitches_held(batched.step(flat.whole(), action))
            whole = autoreset.with_whole_physics(state)  # Free, unless the view reads it.
            shown = runaways.shown(whole)
            state, reward = penalties.penalized_step(state, shown.reward)
            shown = shown.replace(reward=reward)
            # The state is donated at the next step, and the caller may still hold this.
            return Flat.of(state), jax.tree.map(jnp.copy, view(shown))

        def completed(state: State) -> State:
            if UNROLL.name in state.info:  # Buffered incidents are left for the real end to report.
                state = autoreset.end_unroll(without_info(state, EVENTS.name))
            return jax.tree.map(jnp.copy, state)

        def in_place(change: Callable[..., State]) -> Callable[..., Flat]:
            return jax.jit(lambda flat, *x: Flat.of(change(flat.whole(), *x)), donate_argnums=0)

        self._reset, self._step = jax.jit(reset), jax.jit(step, donate_argnums=0)
        self._begin = in_place(functools.partial(autoreset.begin_unroll, steps=self._unroll_length))
        self._end = _first_call_quiet(in_place(autoreset.end_unroll))
        self._with_elapsed = in_place(episode.with_elapsed)
        self._elapsed = jax.jit(lambda flat: episode.elapsed(flat.whole()))
        self._obs = jax.jit(lambda flat: jax.tree.map(jnp.copy, runaways.shown(flat.whole()).obs))
        self._copy_out = jax.jit(lambda flat: completed(flat.whole()))
        self._copy_in = jax.jit(lambda state: Flat.of(completed(state)))

    def reset(self, seed: int | None = None) -> Observation:
        """Starts every env anew, kept state included. Without a seed, the starts are new ones."""
        if seed is not None:
            require_count("seed", seed, minimum=0)
            self._seed, self._resets = int(seed), 0
        self.flush()
        self._state = self._reset(self._keys())
        self._resets += 1
        return self.obs

    def step(self, action: ArrayLike) -> Result:
        """Takes one action for each env. An env that ends is reset within this step."""
        action = self._placed("action", action, (self.num_envs, self.action_size), float)
        if not self._steps_left:
            self._state = self._begin(self._current())
            self._steps_left = self._unroll_length
        self._state, result = self._step(self._state, action)
        self._steps_left -= 1
        if not self._steps_left:
            self._end_unroll()
        return result

    def flush(self) -> None:
        """Ends the unroll early, so that any incidents that it holds are sent to the host."""
        if self._steps_left:
            self._end_unroll()

    def close(self) -> None:
        """Returns when every incident so far has been reported and recorded."""
        self.flush()
        jax.effects_barrier()

    @property
    def obs(self) -> Observation:
        return self._obs(self._current())

    @property
    def state(self) -> State:
        """A copy of the state of `wrap`. Assigning one goes on from it, in a new unroll."""
        return self._copy_out(self._current())

    @state.setter
    def state(self, state: State) -> None:
        if (shape := np.shape(getattr(state, "done", ()))) != (self.num_envs,):
            raise SurefootError(
                f"This takes the state of {self.num_envs} envs; got one whose `done` is {shape}."
            )
        self.flush()
        self._state = self._copy_in(jax.device_put(state, self.device))

    @property
    def elapsed(self) -> jax.Array:
        """The actions that each env has used of its time limit. Assign it to move those limits."""
        return self._elapsed(self._current())

    @elapsed.setter
    def elapsed(self, actions: ArrayLike) -> None:
        actions = self._placed("elapsed", actions, (self.num_envs,), jnp.int32)
        self._state = self._with_elapsed(self._current(), actions)

    @property
    def control_period(self) -> float | None:
        """The seconds between two actions, if the env has a `dt`."""
        dt = getattr(self.env, "dt", None)
        return None if dt is None else float(dt) * self._layer(Episode).action_repeat

    def state_shapes(self) -> State:
        """The shapes and dtypes of `state`, for which nothing is compiled or run."""
        return jax.eval_shape(Flat.whole, self._reset.eval_shape(self._keys()))

    def _end_unroll(self) -> None:
        self._state, self._steps_left = self._end(self._current()), 0

    def _current(self) -> Flat:
        if self._state is None:
            self.reset()
        return cast(Flat, self._state)

    def _keys(self) -> jax.Array:
        entropy = np.random.SeedSequence(self._seed, spawn_key=[self._resets])
        key = jax.random.PRNGKey(int(entropy.generate_state(1)[0]) >> 1)
        return jax.device_put(jax.random.split(key, self.num_envs), self.device)

    def _placed(self, name: str, value: PyTree, shape: tuple[int, ...], dtype: type) -> jax.Array:
        """Always of one dtype and on one device, or the step would compile again."""
        if np.shape(value) != shape:
            raise SurefootError(f"{name} must have the shape {shape}; got {np.shape(value)}.")
        kind = jnp.result_type(dtype)
        if _is_at_home(value, kind, self.device):
            return value
        # JAX may read a NumPy array in place, and later, when its owner has changed it.
        value = value.astype(kind) if isinstance(value, jax.Array) else np.array(value, kind)
        return jax.device_put(value, self.device)

    def _layer(self, kind: type[Layer]) -> Layer:
        return next(layer for layer in envs.layers(self.env) if isinstance(layer, kind))


def _is_at_home(value: PyTree, dtype: np.dtype, device: jax.Device) -> bool:
    is_typed = isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type
    return is_typed and value.committed and value.devices() == {device}


def _first_call_quiet(end: Callable[[Flat], Flat]) -> Callable[[Flat], Flat]:
    """What an unroll held has no successor, and JAX warns of that when it compiles.

    A filter at every call would make the program's other warnings repeat.
    """
    is_compiled = False

    def call(flat: Flat) -> Flat:
        nonlocal is_compiled
        if is_compiled:
            return end(flat)
        is_compiled = True
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return end(flat)

    return call
