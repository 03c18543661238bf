"""Evaluates a saved policy, on the physics that it was trained on or on another."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import numpy as np
from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.config import layering
from surefoot.config.resolution import settle_from_env
from surefoot.core.env import Env, Observation, RandomizationFn, State, physics_of
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.envs import stand_ins
from surefoot.envs.objects import NO_OBJECTS, Objects, loaded_recipe
from surefoot.policy import settings as evaluation_settings
from surefoot.policy import video as videos
from surefoot.policy.loading import Policy
from surefoot.runs import checkpoints
from surefoot.train import environments, memory, recorded_envs, runtime, seeds
from surefoot.train.evaluator import SOURCE_METRICS, Actor, Evaluator
from surefoot.upstream import envs
from surefoot.wrappers.velocity_tracking import popped_tracking_error

# For an env with a velocity command, under the name that it has in training's log.
_Tracking = TypedDict("_Tracking", {"eval/tracking_error": float}, total=False)


class Evaluation(_Tracking):
    """What `surefoot eval --json` prints."""

    checkpoint: str
    step: int
    env: str
    impl: str
    precision: str
    episodes: int
    return_mean: float
    return_std: float
    return_min: float
    return_max: float
    length_mean: float
    length_std: float
    faults: int
    faults_by_source: dict[str, int]
    overflows: int
    metrics: dict[str, float]  # Means over episodes, as in training's log.
    video: NotRequired[str]


def evaluate(
    run: str | os.PathLike[str],
    env: Env | str | None = None,
    *,
    checkpoint: checkpoints.Which = "latest",
    episodes: int | None = None,
    randomization_fn: RandomizationFn | None = None,
    video: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Scores a run's policy, as `surefoot eval` does.

    Args:
        run: a run's folder or one checkpoint's, which may be Brax's own.
        env: a single env to evaluate on, or its name. By default, the run's own is rebuilt.
        checkpoint: "latest" or "best".
        episodes: how many. By default, as in training.
        randomization_fn: in place of the env's own, or the one that `fit` was given.
        video: an .mp4 file to write one episode to.
        **settings: config keys to change, such as `episode_length` or `impl`. Actions have no
            noise unless you give `deterministic_eval=False`.
    """
    named: Settings = {} if episodes is None else {"num_eval_envs": episodes}
    if isinstance(env, str):
        named["env"], env = env, None
    given, own = layering.from_python(env, None, randomization_fn, settings | named)
    video_path = None if video is None else Path(video).expanduser()
    return evaluate_checkpoint(checkpoints.loaded(run, checkpoint), given, video_path, own)


def evaluate_checkpoint(
    checkpoint: checkpoints.Checkpoint,
    overrides: Settings,
    video_path: Path | None = None,
    own: Objects = NO_OBJECTS,
) -> Evaluation:
    """Runs `num_eval_envs` episodes, under the run's config with these dotted overrides."""
    with _prepared(checkpoint, overrides, own) as (policy, config, env):
        if video_path:
            videos.require_possible(envs.mj_model_of(env), video_path)
        wrapped = environments.for_evaluation(env, config, own)
        memory.require_room_for_envs(wrapped, config.num_eval_envs, "the number of episodes")

        def actor(_params: PyTree, obs: Observation, key: jax.Array) -> jax.Array:
            return policy(obs) if config.deterministic_eval else policy.sample(obs, key)

        sizes = (config.num_eval_envs, config.episode_length, config.action_repeat)
        key = jax.random.PRNGKey(seeds.narrowed(config.seed))
        episodes = Evaluator(wrapped, actor, *sizes).episodes((), jax.random.split(key)[1])
        report = _report(checkpoint, config, *episodes)
        if video_path:
            model = envs.mj_model_of(env)
            recipe = loaded_recipe(env)
            if config.placeholder_meshes or (recipe and recipe.get("placeholder_meshes")):
                model = stand_ins.as_collision_shapes(model)
            videos.write(model, *_one_episode(wrapped, config, actor, key), video_path)
            report["video"] = str(video_path)
    return report


def require_possible(checkpoint: checkpoints.Checkpoint, overrides: Settings) -> None:
    """Refuses what `evaluate_checkpoint` would, short of running the env."""
    with _prepared(checkpoint, overrides, NO_OBJECTS):
        pass


class _Prepared(NamedTuple):
    policy: Policy
    config: ConfigDict
    env: Env  # Single.


@contextlib.contextmanager
def _prepared(
    checkpoint: checkpoints.Checkpoint, overrides: Settings, own: Objects
) -> Iterator[_Prepared]:
    settings = evaluation_settings.layered(checkpoint, overrides, own)
    with runtime.configured(settings), memory.exhaustion_explained("the number of episodes"):
        policy = Policy(checkpoint)
        algorithm = algorithms.named(policy.config.algorithm)
        config = evaluation_settings.resolved(algorithm, checkpoint, settings, overrides, own)
        policy.config = config  # Its guard follows `faults.bounds.obs`.
        recorded = recorded_envs.recorded_in(checkpoint)
        env = recorded_envs.single_for_evaluation(config, own, recorded)
        settle_from_env(config, env)
        policy.require_fit(env, config)
        yield _Prepared(policy, config, env)


def describe(report: Evaluation) -> str:
    sources = ", ".join(f"{name} {count}" for name, count in report["faults_by_source"].items())
    lines = [
        "{env} at step {step:,}, {impl}, {precision}: {episodes} episodes",
        "return  {return_mean:.1f} +- {return_std:.1f}, from {return_min:.1f} to {return_max:.1f}",
        "length  {length_mean:.1f} +- {length_std:.1f}",
        *(["tracking error  {eval/tracking_error:.2f}"] if "eval/tracking_error" in report else []),
        "faults  {faults}" + (f" ({sources})" if sources else ""),
        *(["overflows  {overflows} steps"] if report["overflows"] else []),
        *(["video   {video}"] if "video" in report else []),
    ]
    return "\n".join(lines).format(**report)


def _report(
    checkpoint: checkpoints.Checkpoint,
    config: ConfigDict,
    totals: dict[str, np.ndarray],
    lengths: np.ndarray,
) -> Evaluation:
    returns = totals["reward"].astype(np.float64)
    sources = {k: int(v.sum()) for k, v in totals.items() if k in SOURCE_METRICS and v.any()}
    error = popped_tracking_error(totals)
    report = Evaluation(
        checkpoint=str(checkpoint.path),
        step=checkpoint.step,
        env=config.eval_env or config.env,
        impl=config.impl,
        precision=config.precision,
        episodes=len(returns),
        return_mean=float(returns.mean()),
        return_std=float(returns.std()),
        return_min=float(returns.min()),
        return_max=float(returns.max()),
        length_mean=float(lengths.mean()),
        length_std=float(lengths.std()),
        faults=int(totals["fault"].sum()),
        faults_by_source={name.removeprefix("fault/"): n for name, n in sources.items()},
        overflows=int(np.sum(totals.get("overflow", 0))),
        metrics={
            k: float(v.mean()) for k, v in totals.items() if k not in ("fault", *SOURCE_METRICS)
        },
    )
    if error is not None:
        report["eval/tracking_error"] = error
    return report


def _one_episode(
    wrapped: Env, config: ConfigDict, actor: Actor, key: jax.Array
) -> tuple[dict[str, np.ndarray], float]:
    """Returns the poses of an episode, and the seconds between them."""

    def step(state: State, noise: jax.Array) -> tuple[State, PyTree]:
        pose = {name: getattr(physics_of(state), name)[0] for name in videos.POSE_FIELDS}
        state = wrapped.step(state, actor((), state.obs, noise))
        return state, (pose, state.done[0])

    length = -(-config.episode_length // config.action_repeat)
    noises = jax.random.split(jax.random.fold_in(key, 1), length)
    rollout = jax.jit(lambda keys: jax.lax.scan(step, wrapped.reset(keys), noises)[1])
    poses, done = jax.device_get(rollout(jax.random.split(key, 1)))
    poses = {name: values[: np.argmax(done) + 1] for name, values in poses.items()}
    return poses, float(getattr(wrapped, "dt", 0.02)) * config.action_repeat
