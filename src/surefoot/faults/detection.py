"""What counts as a fault: a value out of bounds, or a speed that grows without bound."""

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core.env import (
    TIME_OUT,
    Info,
    InfoKey,
    Lifetime,
    Observation,
    State,
    physics_of,
    without,
)
from surefoot.core.errors import SurefootError, require_positive
from surefoot.core.trees import PyTree, is_float
from surefoot.physics.worlds import per_world
from surefoot.upstream.envs import Traits


class Fault(enum.IntFlag):
    """The bits of `info["fault"]`. A bad value spreads, so several are often set at once."""

    ACTION = 1 << 0
    QPOS = 1 << 1
    QVEL = 1 << 2
    QACC = 1 << 3
    QACC_WARMSTART = 1 << 4
    ACT = 1 << 5
    SENSORDATA = 1 << 6
    OBS = 1 << 7
    REWARD = 1 << 8
    METRICS = 1 << 9
    INFO = 1 << 10
    DONE = 1 << 11
    CTRL = 1 << 12
    STATE = 1 << 13  # Any other physics state, such as mocap poses.
    RESET = 1 << 14  # The bad value came from reset; the other bits say where it was.
    OVERFLOW = 1 << 15  # Warp dropped contacts or constraints.
    RUNAWAY = 1 << 16  # The speed kept multiplying, though every value may still be in bounds.

    @classmethod
    def names(cls, mask: SupportsInt) -> list[str]:
        """Returns the sources in one env's mask, such as `["qpos", "obs"]`."""
        return [str(flag.name).lower() for flag in cls(int(mask))]


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The largest magnitudes that count as healthy. With `inf`, any finite value does."""

    action: float = 1e6
    qpos: float = 1e6
    qvel: float = 1e6
    qacc: float = 1e10  # MuJoCo's own limit. It also bounds `qacc_warmstart`.
    act: float = 1e6
    sensordata: float = 1e10
    state: float = 1e10  # `ctrl`, mocap poses, and physics state that is not an `mjx.Data`.
    obs: float = 1e6
    reward: float = 1e6
    metrics: float = 1e10
    runaway: float = 100.0  # Only for a speed that has been multiplying from step to step.

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            require_positive(f"bounds.{name}", value)

    def of(self, source: Fault) -> float:
        name = "qacc" if source == Fault.QACC_WARMSTART else str(source.name).lower()
        return getattr(self, name, self.state)


def checked_bounds(bounds: Bounds | None) -> Bounds:
    if bounds is not None and not isinstance(bounds, Bounds):
        raise SurefootError(f"bounds must be like surefoot.Bounds(qvel=1e3); got {bounds!r}.")
    return bounds or Bounds()


_PHYSICS_SOURCES = {
    "qpos": Fault.QPOS,
    "qvel": Fault.QVEL,
    "qacc": Fault.QACC,
    "qacc_warmstart": Fault.QACC_WARMSTART,
    "act": Fault.ACT,
    "sensordata": Fault.SENSORDATA,
    "ctrl": Fault.CTRL,
    "time": Fault.STATE,
    "mocap_pos": Fault.STATE,
    "mocap_quat": Fault.STATE,
    "userdata": Fault.STATE,
}


def representable(bound: float, leaf: ArrayLike) -> float:
    """Caps a bound at the leaf's largest finite value, so that infinity is always beyond it."""
    return min(bound, float(jnp.finfo(jax.typeof(leaf).dtype).max))


def unhealthy(values: np.ndarray, bound: float) -> np.ndarray:
    """Marks each NaN, and each value beyond `bound`, in an array on the host."""
    return ~(abs(values) <= representable(bound, values))


def flag(source: Fault, value: PyTree, bounds: Bounds) -> jax.Array:
    """Returns `source` if `value`, a pytree of one env, holds a bad number, and otherwise 0."""

    def is_bad(leaf: jax.Array) -> jax.Array:
        if source == Fault.INFO:  # Envs keep infinities and large numbers there on purpose.
            return jnp.isnan(leaf).any()
        return ~(jnp.abs(leaf) <= representable(bounds.of(source), leaf)).all()

    leaves = [leaf for leaf in jax.tree.leaves(per_world(value)) if is_float(leaf)]
    bad = functools.reduce(operator.or_, map(is_bad, leaves), False)
    return jnp.where(bad, jnp.int32(source), jnp.int32(0))


def watched(state: State, traits: Traits) -> list[tuple[Fault, str, PyTree]]:
    """Lists the source, the name and the value of everything in a state that is checked."""
    physics = physics_of(state)
    if isinstance(physics, mjx.Data):  # A bad value in any other input shows in one of these.
        fields = [(name, getattr(physics, name)) for name in _PHYSICS_SOURCES]
    else:
        fields = [
            (jax.tree_util.keystr(path[-1:], simple=True) or "data", leaf)
            for path, leaf in jax.tree.leaves_with_path(per_world(physics))
        ]
    # What a delay holds back is as bad now as it will be when it is shown.
    held = [x.name for x in traits.info_keys if x.holds_observations and x.name in state.info]
    unwatched = {*traits.outliving_reset, *held} - {TIME_OUT.name}
    return [
        *((_PHYSICS_SOURCES.get(name, Fault.STATE), name, value) for name, value in fields),
        (Fault.OBS, "obs", state.obs),
        *((Fault.OBS, f"info[{name!r}]", state.info[name]) for name in held),
        (Fault.REWARD, "reward", state.reward),
        (Fault.DONE, "done", state.done),
        (Fault.METRICS, "metrics", state.metrics),
        (Fault.INFO, "info", without(state.info, unwatched)),
    ]


def find_faults(state: State, traits: Traits, bounds: Bounds) -> jax.Array:
    """Returns the `Fault` mask of one env's state."""
    flags = (flag(source, value, bounds) for source, _, value in watched(state, traits))
    return functools.reduce(operator.or_, flags)


GROWTH = InfoKey("speed_growth", Lifetime.EPISODE)
USUAL_SPEED = InfoKey("usual_peak_speed", Lifetime.ENV, identifies_start=True)

_SLOWEST_PACE = math.log(1.2)
_STEADY = 0.15  # By this share, a step's pace may differ from the fastest before it.
_ENOUGH = math.log(4)
_MARGIN = 10  # Random actions can multiply a speed by chance, but not far past the env's usual.
_FORGETTING = 0.9


class Growth(NamedTuple):
    """How the speed has been growing. In `info`, it is one array."""

    pace: jax.Array  # The logarithm of the largest factor, among the steps that have kept up.
    evidence: jax.Array  # The sum of the paces that kept up.
    steps: jax.Array  # How many in a row have raised the speed by a fifth or more.


def at_rest(limit: float) -> Info:
    """An env that has no past yet is given the benefit of the doubt."""
    return {GROWTH.name: jnp.zeros(3, jnp.float32), USUAL_SPEED.name: jnp.float32(limit)}


def watch(before: State, after: State, limit: float) -> tuple[jax.Array, Info]:
    """Returns whether this step ends a runaway above the speed `limit`, and the new entries."""
    last, usual = Growth(*before.info[GROWTH.name]), before.info[USUAL_SPEED.name]
    speed = speed_of(after)
    pace = jnp.log(speed / jnp.maximum(speed_of(before), 1e-12))
    grows = (pace >= _SLOWEST_PACE) & jnp.isfinite(pace)
    keeps_up = grows & (pace >= (1 - _STEADY) * last.pace)
    credit = jnp.minimum(pace, last.pace)
    # An impact also speeds up faster and faster, for a step or two.
    credit = jnp.where(pace <= (1 + _STEADY) * last.pace, credit, jnp.minimum(credit, math.log(2)))
    growth = Growth(
        # Against the last step alone, growth as a power of time would keep up.
        pace=jnp.where(keeps_up, jnp.maximum(pace, last.pace), jnp.where(grows, pace, 0)),
        evidence=jnp.where(keeps_up, last.evidence + credit, 0),
        steps=jnp.where(grows, last.steps + 1, 0),
    )
    is_runaway = (growth.evidence >= _ENOUGH) & (speed > jnp.maximum(limit, _MARGIN * usual))
    is_usual = ~keeps_up & jnp.isfinite(speed)
    usual = jnp.maximum(_FORGETTING * usual, jnp.where(is_usual, speed, 0))
    return is_runaway, {GROWTH.name: jnp.stack(growth), USUAL_SPEED.name: usual}


def speed_of(state: State) -> jax.Array:
    """The largest joint velocity or, where the physics has none, the largest observation."""
    physics = physics_of(state)
    parts = [physics.qvel] if isinstance(physics, mjx.Data) else normalized_parts(state.obs)
    peaks = [jnp.abs(part).max(initial=0).astype(jnp.float32) for part in parts]
    return jax.lax.stop_gradient(jnp.stack([jnp.float32(0), *peaks]).max())


def normalized_parts(obs: Observation) -> list[jax.Array]:
    """The arrays of an observation that Brax's normalizer would learn from."""
    if isinstance(obs, Mapping):
        obs = {key: part for key, part in obs.items() if not str(key).startswith("pixels/")}
    return [part for part in jax.tree.leaves(obs) if is_float(part)]
