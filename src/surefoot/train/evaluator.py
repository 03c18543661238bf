"""Scores a policy by one episode in each of a batch of envs."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.wrappers.training import EvalMetrics, EvalWrapper
from brax.training import acting

from surefoot.core.env import Env, Observation
from surefoot.core.trees import PyTree
from surefoot.faults import glitches, runaways
from surefoot.runs.logs import FAULT_SOURCES, TRACKING_ERROR, Line
from surefoot.upstream.acting import score_first_episodes
from surefoot.wrappers.velocity_tracking import popped_tracking

Actor = Callable[[PyTree, Observation, jax.Array], jax.Array]  # From parameters, obs and a key.
# The metrics that count faults by source. An env's own may begin with "fault" too.
SOURCE_METRICS = tuple(f"fault/{key.rpartition('/')[2]}" for key in FAULT_SOURCES)


class Evaluator:
    """Brax's evaluation rollout, compiled once.

    Brax's own `Evaluator` compiles a reset just to have a state to donate, compiles its rollout
    again when that state's type changes, and hides its key, which a resumed run needs.
    """

    def __init__(
        self, env: Env, actor: Actor, num_envs: int, episode_length: int, action_repeat: int = 1
    ) -> None:
        totalling = EvalWrapper(env)
        score_first_episodes(totalling)
        actions = -(-episode_length // action_repeat)

        @jax.jit
        def evaluate(params: PyTree, key: jax.Array) -> EvalMetrics:
            def policy(obs: Observation, key: jax.Array) -> tuple[jax.Array, PyTree]:
                return actor(params, obs, key), {}

            first = totalling.reset(jax.random.split(key, num_envs))
            last, transitions = acting.generate_unroll(totalling, first, policy, key, actions)
            results = last.info["eval_metrics"]
            if runaways.MEMORY.name in last.info:
                totals = results.episode_metrics
                done = transitions.discount == 0
                reward = _without_glitches(totals["reward"], transitions.reward, done)
                results = results.replace(episode_metrics=totals | {"reward": reward})
            return results

        self._evaluate = evaluate
        self._steps = actions * action_repeat * num_envs
        self.walltime = 0.0
        self._compiling: Future[object] | None = None

    def compile_ahead(self, params: PyTree) -> None:
        """While training goes on. A failure shows again at the first evaluation."""
        # A GPU times kernels as it compiles, so it must be idle, and hosts compile in step.
        if not self._compiling and jax.default_backend() == "cpu" and jax.process_count() == 1:
            lowered = self._evaluate.lower(params, jax.random.PRNGKey(0))
            self._compiling = ThreadPoolExecutor(1).submit(lowered.compile)

    @property
    def is_compiling(self) -> bool:
        return self._compiling is not None and not self._compiling.done()

    def episodes(self, params: PyTree, key: jax.Array) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns each episode's totals by metric, "reward" among them, and its length.

        As in Brax, a metric named `*per_step` is divided by that length.
        """
        if self._compiling:
            self._compiling.exception()  # Waits, or it would compile twice.
        results = jax.device_get(self._evaluate(params, key))
        lengths, totals = results.episode_steps, {}
        for name, value in results.episode_metrics.items():
            total = np.mean(jax.tree.leaves(value), axis=0)  # A metric may be a dict.
            per_step = name.endswith("per_step")
            totals[name] = total / np.maximum(lengths, 1).astype(float) if per_step else total
        return totals, lengths

    def summary(self, params: PyTree, key: jax.Array) -> Line:
        """Means and stds, under the names that Brax gives them."""
        began = time.monotonic()
        totals, lengths = self.episodes(params, key)
        seconds = time.monotonic() - began
        self.walltime += seconds
        error, _ = popped_tracking(totals)
        # A source of faults is left out while there are none from it.
        totals = {k: v for k, v in totals.items() if v.any() or k not in SOURCE_METRICS}
        line = {f"eval/episode_{name}": values.mean() for name, values in totals.items()}
        for name, values in totals.items():  # The env may have a metric of this very name.
            line.setdefault(f"eval/episode_{name}_std", values.std())
        line |= {
            "eval/avg_episode_length": lengths.mean(),
            "eval/std_episode_length": lengths.std(),
            "eval/epoch_eval_time": seconds,
            "eval/sps": self._steps / seconds,
            "eval/walltime": self.walltime,
        }
        if error is not None:
            line[TRACKING_ERROR] = error
        return {name: float(value) for name, value in line.items()}


def _without_glitches(returns: jax.Array, rewards: jax.Array, done: jax.Array) -> jax.Array:
    """As in training. One such reward would decide which checkpoint is the best."""
    is_first = jnp.cumsum(done, axis=0) == done
    is_glitch = glitches.among(rewards) & is_first & ~done
    healthy = jnp.where(is_first & ~is_glitch, rewards, 0).sum(axis=0)
    return jnp.where(is_glitch.any(axis=0), healthy, returns)
