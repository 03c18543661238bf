"""Every trial of a report, run side by side as one batch in one compiled program."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, State, physics_of, with_info
from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree
from surefoot.envs.terrain import Terrain
from surefoot.policy.loading import Policy
from surefoot.policy.remote import Remote
from surefoot.report.conditions import Range, Variation
from surefoot.train import environments, runtime
from surefoot.upstream import envs
from surefoot.upstream.mjx_fields import STATE_FIELDS
from surefoot.wrappers import ActionDelay, wrap

_SHARES = (2 / 3, 1 / 3, 1)  # Of each end of a command's range.
_HEIGHTS = (0.25, 0.5, 0.75, 1, 1.25, 1.5)  # Of the tallest step in training.
_LEAST_STEPS, _MOST_STEPS = 8, 200_000
_TREADS_TO_PASS = 7  # Its hind feet are then past a sixth step.


class Plan(NamedTuple):
    """Each has a row for each trial, which is one short episode."""

    part: np.ndarray  # "command", "terrain", or what is swept.
    value: np.ndarray  # Of what is swept, or the height of the steps.
    commands: np.ndarray  # For its first half and its second.
    kind: np.ndarray  # Of terrain.


class Outcomes(NamedTuple):
    """Each has an axis of steps, and then one of trials."""

    commanded: np.ndarray
    achieved: np.ndarray
    is_running: np.ndarray  # Still, after this step.
    falls: np.ndarray
    faults: np.ndarray
    is_past: np.ndarray  # Its terrain.
    states: dict[str, np.ndarray]  # Of the physics, after the step. Only of the first trials.

    def recordings(self) -> list[dict[str, np.ndarray]]:
        """The states of one trial of each held command, but for its start, which may be a drop."""
        lengths = self.is_running.sum(axis=0)[: self.states["time"].shape[1]]
        return [
            {name: x[length // 10 : length, trial] for name, x in self.states.items()}
            for trial, length in enumerate(lengths)
            if length > 2
        ]


def held_commands(ranges: np.ndarray) -> np.ndarray:
    """Each part by itself, and then zero. The first is well ahead, and its gait is drawn."""
    commands = []
    for unit, ends in zip(np.eye(len(ranges)), ranges, strict=True):
        commands += [unit * x for x in np.outer(ends[::-1], _SHARES).round(3).flat if x]
    return np.array([*commands, np.zeros(len(ranges))])


def seconds_on_terrain(remote: Remote) -> float:
    """To get past it from the platform's middle, with half as long again to spare."""
    if not (remote.terrain and remote.ranges[0, 1]):
        return np.inf
    return 1.5 * (_TREADS_TO_PASS + 2) * remote.terrain.cell[0] / (remote.ranges[0, 1] / 2)


def planned(
    remote: Remote, swept: dict[str, list[float]], tries: int, steps: int, terrain: Terrain | None
) -> Plan:
    """With `tries` trials of each value, and a quarter as many of each held command."""
    if steps < _LEAST_STEPS:
        raise SurefootError(f"A report needs {_LEAST_STEPS} actions or more. Raise episode_length.")
    if tries * steps > _MOST_STEPS:
        raise SurefootError(
            f"{tries:,} episodes of {steps:,} actions are too many for each case of a report. The "
            f"limit is {_MOST_STEPS:,} actions, so lower --episodes or episode_length."
        )
    held = [("command", 0.0, np.stack([x, x]), 0) for x in held_commands(remote.ranges)]
    trials = held * -(-tries // 4)

    # Every value gets the same commands, as mixed as in training. A quarter end with a stop.
    rng, shape = np.random.default_rng(0), (tries, 2, len(remote.ranges))
    mixed = rng.uniform(remote.ranges[:, 0], remote.ranges[:, 1], shape) * (rng.random(shape) > 0.3)
    mixed[1::4, 1] = 0
    for part, values in swept.items():
        trials += [(part, value, x, 0) for value in values for x in mixed]

    if terrain:
        ahead = np.array([[remote.ranges[0, 1] / 2, 0, 0]] * 2)
        for kind, name in enumerate(terrain.kinds):
            heights = [] if name == "flat" else [x * terrain.step_height for x in _HEIGHTS]
            trials += [("terrain", round(x, 4), ahead, kind) for x in heights] * tries
    return Plan(*map(np.array, zip(*trials, strict=True)))


def run(
    plan: Plan,
    env: Env,
    policy: Policy,
    remote: Remote,
    variation: Variation,
    usual_delays: Range,
    steps: int,
) -> Outcomes:
    """`env` is single. Its outermost `ActionDelay` must span every delay."""

    def values_of(part: str, otherwise: np.ndarray | float) -> np.ndarray:
        return np.where(plan.part == part, plan.value, otherwise)

    config, count, recorded = policy.config, len(plan.part), len(held_commands(remote.ranges))
    models = variation.batched(values_of("friction", np.nan), values_of("payload", np.nan))
    options = environments.task_options(config)
    options |= {"randomization_fn": lambda _: models, "randomize": "once", "recompute": True}
    wrapped = wrap(env, (steps + 1) * config.action_repeat, starts="cached", **options)
    delaying = next(x for x in envs.layers(env) if isinstance(x, ActionDelay))
    terrain, on_terrain = remote.terrain, plan.part == "terrain"

    delays = np.resize(np.arange(usual_delays[0], usual_delays[1] + 1), count)
    directions = np.random.default_rng(0).normal(size=(2, count, len(remote.dofs)))
    pushes = directions / np.linalg.norm(directions, axis=2, keepdims=True)
    pushes *= values_of("push", 0)[:, None]

    def step(carry: tuple[State, jax.Array], now: jax.Array) -> tuple[PyTree, Outcomes]:
        (state, was_running), half = carry, 2 * now // steps
        commands = jnp.array(plan.commands)[:, half]
        if terrain and on_terrain.any():
            turns = _steering(state, remote)
            commands = commands.at[:, 2].set(jnp.where(on_terrain, turns, commands[:, 2]))
        is_pushed = (now == steps // 4) | (now == 2 * steps // 3)
        state = remote.applied(state, commands, is_pushed * jnp.array(pushes)[half])
        state = wrapped.step(state, policy.as_evaluated(state.obs, jax.random.fold_in(key, now)))

        data, ends = physics_of(state), was_running & (state.done != 0)
        is_running, faults = was_running & ~ends, ends & (state.metrics["fault"] != 0)
        falls = ends & ~faults & (state.info["truncation"] == 0)
        treads = jax.vmap(terrain.cells_from_platform)(data.geom_xpos) if terrain else 0
        is_past = is_running & (treads > _TREADS_TO_PASS)
        states = {name: getattr(data, name)[:recorded] for name in STATE_FIELDS}
        outcome = (commands, remote.achieved(state), is_running, falls, faults, is_past, states)
        return (state, is_running), Outcomes._make(outcome)

    @jax.jit
    def rollout(keys: jax.Array) -> Outcomes:
        state = delaying.with_delay(wrapped.reset(keys), values_of("latency", delays))
        if terrain:  # With steps of no height, any kind is level.
            ground = {"terrain_kind": plan.kind, "terrain_step": values_of("terrain", 0)}
            state = with_info(state, **jax.tree.map(jnp.array, ground))
        return jax.lax.scan(step, (state, jnp.ones(count, bool)), jnp.arange(steps))[1]

    key, for_starts = jax.random.split(jax.random.PRNGKey(runtime.narrowed_seed(config.seed)))
    return jax.device_get(rollout(jax.random.split(for_starts, count)))


def _steering(state: State, remote: Remote) -> jax.Array:
    """The turn rate with which a driver would keep it facing the steps, which run along x."""
    x, y, _ = (physics_of(state).xmat[:, remote.base] @ remote.forward).T
    return jnp.clip(-2 * jnp.arctan2(y, x), *remote.ranges[2])
