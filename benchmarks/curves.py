"""Learning curves that can be compared: Brax's PPO, scored apart from the wrapper it trains on."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from brax.training.agents.ppo import networks as ppo_networks
from brax.training.agents.ppo import train as ppo

import surefoot
from surefoot.train.evaluator import Evaluator


class Point(NamedTuple):
    step: int
    seconds: float  # Since `train` was called, with compiling and without these evaluations.
    score: float


Listener = Callable[[list[Point]], None]  # Of the curve so far.


class Judge:
    """Scores deterministically under `wrap`. The starts follow from the seed and nothing else."""

    def __init__(
        self, env: Any, factory: Callable[..., Any], num_envs: int, episode_length: int
    ) -> None:
        self._env = surefoot.wrap(env, episode_length, starts="cached")
        self._episode_length, self._factory = episode_length, factory
        normalize = ppo.running_statistics.normalize
        nets = factory(env.observation_size, env.action_size, preprocess_observations_fn=normalize)
        policy_of = functools.partial(ppo_networks.make_inference_fn(nets), deterministic=True)
        self._evaluator = Evaluator(
            self._env, lambda x, obs, key: policy_of(x)(obs, key)[0], num_envs, episode_length
        )

    def curve(
        self, wrapped: Any, seed: int, on_point: Listener = lambda _: None, **settings: Any
    ) -> list[Point]:
        points, began = [], [time.perf_counter()]

        def score(step: int, _make_policy: Any, params: Any) -> None:
            params, now = jax.device_get(params), time.perf_counter()
            summary = self._evaluator.summary(params, jax.random.PRNGKey(seed))
            points.append(Point(int(step), now - began[0], summary["eval/episode_reward"]))
            on_point(points)
            began[0] += time.perf_counter() - now

        settings |= {"run_evals": False, "policy_params_fn": score, "seed": seed}
        # Brax builds its evaluator even when it does not run it.
        settings |= {"eval_env": self._env, "episode_length": self._episode_length}
        try:
            ppo.train(wrapped, wrap_env=False, network_factory=self._factory, **settings)
        except AssertionError:  # Brax's last check, that the parameters are replicated.
            if not points:
                raise
            print(f"Seed {seed}: the parameters are NaN")
        return points
