"""The wrapped envs of a run."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from surefoot.envs import randomizer
from surefoot.errors import SurefootError
from surefoot.physics.precision import matmul_precision
from surefoot.upstream import trainers
from surefoot.wrappers import Bounds, wrap


def guard_options(config: ConfigDict) -> dict[str, Any]:
    """The arguments of `TerminateOnFault`."""
    return {
        "bounds": Bounds(**config.faults.bounds),
        "on_fault": config.faults.on_fault,
        "end_on_overflow": config.faults.end_on_overflow,
    }


def for_training(env: Any, config: ConfigDict, **options: Any) -> Any:
    return _wrapped(env, config, config.train_episode_length, starts=config.starts, **options)


def for_evaluation(env: Any, config: ConfigDict, **options: Any) -> Any:
    # Only each env's first episode counts, so later starts need not be made.
    return _wrapped(
        env, config, config.episode_length, starts="cached", metrics_by_source=True, **options
    )


def observation_shapes(env: Any, precision: str = "default") -> Any:
    with matmul_precision(precision):  # As later, so that JAX's inner traces are reused.
        obs = jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs
    return jax.tree.map(lambda leaf: leaf.shape, obs)


def require_time_out(env: Any) -> None:
    if "time_out" not in jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0))).info:
        raise SurefootError(
            'bootstrap_on_timeout needs info["time_out"], which this env does not have. Turn it '
            "off: PPO already treats the time limit as a truncation."
        )


def evaluator(
    env: Any, config: ConfigDict, make_policy: Callable[..., Any], seed: int, **options: Any
) -> trainers.Evaluator:
    return trainers.Evaluator(
        for_evaluation(env, config, **options),
        functools.partial(make_policy, deterministic=config.deterministic_eval),
        num_eval_envs=config.num_eval_envs,
        # Brax rounds down to whole actions, and would then miss the end of the episode.
        episode_length=math.ceil(config.episode_length / config.action_repeat)
        * config.action_repeat,
        action_repeat=config.action_repeat,
        key=jax.random.PRNGKey(seed),
    )


def task_options(config: ConfigDict) -> dict[str, Any]:
    """The arguments of `wrap` that training, evaluation and `check` share."""
    options = guard_options(config) | {k: config[k] for k in ("action_repeat", "keep", "precision")}
    if config.randomization != "off":
        options["randomization_fn"] = randomizer(config.env, config.assets)
        options["randomize"] = config.randomization
    return options


def _wrapped(env: Any, config: ConfigDict, episode_length: int, **options: Any) -> Any:
    return wrap(env, episode_length, **task_options(config), **options)
