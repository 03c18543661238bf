"""Finds the line of an env's own code that made a replay's bad value."""

import jax
import numpy as np
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of
from surefoot.core.trees import PyTree, is_float
from surefoot.diagnose import onset, provenance
from surefoot.diagnose.provenance import Origin
from surefoot.diagnose.replay import Outcome, Replay
from surefoot.faults.detection import Fault, flag, watched
from surefoot.upstream import stepping
from surefoot.upstream.envs import traits_of

Inputs = tuple[PyTree, ...]  # A key for `reset`, or a state and an action for `step`.


def of_bad_entry(replay: Replay, outcome: Outcome) -> tuple[str, Origin | None]:
    """Names the first bad entry of the state, and the code that made it."""
    if replay.worlds:
        return "state", None
    at_reset = replay.record.header.fault & Fault.RESET
    inputs = (replay.key(),) if at_reset else outcome.step.inputs[-1]
    with replay.settings() as (env, _):
        entries = _values(env, inputs)
        bad = [key for key, value in entries.items() if flag(key[0], value, replay.bounds)]
        if not bad:
            return "state", None
        # Bad controls spoil everything after them, so they come first.
        source, name = entry = min(bad, key=lambda key: key[0] != Fault.CTRL)
        bound = replay.bounds.of(source) if np.isfinite(entries[entry]).all() else np.inf
        return name, _origin(env, inputs, entry, bound)


def of_growth(replay: Replay, outcome: Outcome) -> tuple[str, Origin | None]:
    """Names the entry that grows, and the code that took it beyond its last size."""
    inputs = outcome.step.inputs[-1]
    with replay.settings() as (env, _):
        before = {key: _size(x) for key, x in _entries(env, inputs[0]).items()}
        if isinstance(physics_of(inputs[0]), mjx.Data):
            entry = (Fault.QVEL, "qvel")
            return entry[1], _origin(env, inputs, entry, max(1.05 * before[entry], onset.FAST))
        after = {key: _size(x) for key, x in _values(env, inputs).items()}
        entry = max((key for key in after if key[0] == Fault.OBS), key=after.__getitem__)
        # An observation only shows a state that grows, and the physics is listed first.
        factor = after[entry] / max(before[entry], 1e-30)
        entry = next((x for x in after if after[x] > factor**0.5 * before[x] > 0), entry)
        return entry[1], _origin(env, inputs, entry, (before[entry] * after[entry]) ** 0.5)


def of_stale_field(replay: Replay, outcome: Outcome, field: str) -> Origin | None:
    """For a bad field of the physics that an earlier step left there, unchecked."""
    with replay.settings() as (env, _), stepping.around("step", provenance.as_one_operation):
        healthy = [x for x in outcome.episode.inputs if np.isfinite(_field(x[0], field)).all()]
        inputs = healthy[-1] if healthy else (replay.key(),)
        return provenance.origin_of_value(lambda *x: _field(_run(env, x), field), *inputs)


def _field(state: State, name: str) -> jax.Array:
    return getattr(physics_of(state), name)


def _size(value: jax.Array) -> float:
    return float(np.abs(np.asarray(value, float)).max(initial=0))


def _run(env: Env, inputs: Inputs) -> State:
    return env.reset(*inputs) if len(inputs) == 1 else env.step(*inputs)


def _entries(env: Env, state: State) -> dict[tuple[Fault, str], jax.Array]:
    return {
        (source, name + jax.tree_util.keystr(path)): leaf
        for source, name, value in watched(state, traits_of(env))
        for path, leaf in jax.tree.leaves_with_path(value)
        if is_float(leaf)
    }


def _values(env: Env, inputs: Inputs) -> dict[tuple[Fault, str], jax.Array]:
    return _entries(env, jax.jit(lambda *x: _run(env, x))(*inputs))


def _origin(env: Env, inputs: Inputs, entry: tuple[Fault, str], bound: float) -> Origin | None:
    with stepping.around("step", provenance.as_one_operation):
        return provenance.origin_of_value(
            lambda *x: _entries(env, _run(env, x))[entry], *inputs, bound=bound
        )
