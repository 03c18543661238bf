"""Evaluates a saved policy, on the physics that it was trained on or on another."""

import os
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import jax
import numpy as np
from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.algorithms import networks
from surefoot.config import layering
from surefoot.core import nested
from surefoot.core.env import Env, RandomizationFn, State
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.state import physics_of
from surefoot.core.trees import PyTree
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.policy import video as videos
from surefoot.policy.loading import Policy
from surefoot.runs import checkpoints
from surefoot.train import environments, resuming, runtime
from surefoot.train.evaluator import Evaluator
from surefoot.upstream import envs


class Evaluation(TypedDict):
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
    metrics: dict[str, float]  # The mean over episodes of each metric's total.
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
    """Scores a run's policy with deterministic actions, as `surefoot eval` does.

    Args:
        run: a run's folder, or one checkpoint's.
        env: a single env to evaluate on, or its name. By default, the run's own is rebuilt.
        checkpoint: "latest" or "best".
        episodes: how many. By default, as in training.
        randomization_fn: in place of the env's own, or the one that `fit` was given.
        video: an .mp4 file to write one episode to.
        **settings: config keys to change, such as `impl` or `episode_length`.
    """
    named: Settings = {} if episodes is None else {"num_eval_envs": episodes}
    if isinstance(env, str):
        named["env"], env = env, None
    given, own = layering.from_python(env, None, randomization_fn, settings | named)
    video_path = None if video is None else Path(video).expanduser()
    return evaluate_checkpoint(checkpoints.find(run, checkpoint), given, video_path, own)


def evaluate_checkpoint(
    checkpoint: checkpoints.Checkpoint,
    overrides: Settings,
    video_path: Path | None = None,
    own: Objects = NO_OBJECTS,
) -> Evaluation:
    """Runs `num_eval_envs` episodes, under the run's config with these dotted overrides."""
    settings = _settings(nested.flatten(checkpoint.header.config), overrides, own)
    with runtime.configured(settings):
        policy = Policy(checkpoint)
        algorithm = algorithms.named(policy.config.algorithm)
        config = algorithm.resolve(settings, own, trains=False)
        resuming.require_same_networks(algorithm, config, checkpoint)
        env = environments.single_for_evaluation(config, own)
        _require_fit(policy, env, config)
        if video_path:
            videos.require_possible(envs.mj_model_of(env), video_path)
        wrapped = environments.for_evaluation(env, config, own)
        sizes = (config.num_eval_envs, config.episode_length, config.action_repeat)
        evaluator = Evaluator(wrapped, lambda _params, obs, _key: policy(obs), *sizes)
        key = jax.random.split(jax.random.PRNGKey(config.seed))[1]
        report = _report(checkpoint, config, env, *evaluator.episodes((), key))
        if video_path:
            videos.write(envs.mj_model_of(env), *_one_episode(wrapped, config, policy), video_path)
            report["video"] = str(video_path)
    return report


def describe(report: Evaluation) -> str:
    sources = ", ".join(f"{name} {count}" for name, count in report["faults_by_source"].items())
    lines = [
        "{env} at step {step:,}, {impl}, {precision}: {episodes} episodes",
        "return  {return_mean:.1f} +- {return_std:.1f}, from {return_min:.1f} to {return_max:.1f}",
        "length  {length_mean:.1f} +- {length_std:.1f}",
        "faults  {faults}" + (f" ({sources})" if sources else ""),
        *(["overflows  {overflows} steps"] if report["overflows"] else []),
        *(["video   {video}"] if "video" in report else []),
    ]
    return "\n".join(lines).format(**report)


def _settings(trained: Settings, overrides: Settings, own: Objects) -> Settings:
    """Float64 and Warp give way to each other, and the run's `eval_env` to an env that is given."""
    if overrides.get("precision") == "float64":
        trained["impl"] = "jax"
    if overrides.get("impl") == "warp" and trained["precision"] == "float64":
        trained["precision"] = "float32"
    if "env" in overrides or own.env is not None:
        trained["eval_env"] = None
    return layering.layered(trained, overrides, own)


def _require_fit(policy: Policy, env: Env, config: ConfigDict) -> None:
    if env.action_size != policy.action_size:
        raise SurefootError(
            f"The policy gives {policy.action_size} actions, and {config.eval_env or config.env} "
            f"takes {env.action_size}. Evaluate it on the env that it was trained for."
        )
    networks.shape_of(environments.observation_shapes(env, config.precision), policy.obs_key or "")


def _report(
    checkpoint: checkpoints.Checkpoint,
    config: ConfigDict,
    env: Env,
    totals: dict[str, np.ndarray],
    lengths: np.ndarray,
) -> Evaluation:
    returns = totals["reward"].astype(np.float64)
    sources = {k: int(v.sum()) for k, v in totals.items() if k.startswith("fault/") and v.any()}
    return Evaluation(
        checkpoint=str(checkpoint.path),
        step=checkpoint.step,
        env=config.eval_env or config.env,
        impl=envs.impl_of(env),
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
        metrics={k: float(v.mean()) for k, v in totals.items() if k.partition("/")[0] != "fault"},
    )


def _one_episode(
    wrapped: Env, config: ConfigDict, policy: Policy
) -> tuple[dict[str, np.ndarray], float]:
    """Returns the poses of an episode, and the seconds between them."""

    def step(state: State, _: None) -> tuple[State, PyTree]:
        pose = {name: getattr(physics_of(state), name)[0] for name in videos.POSE_FIELDS}
        state = wrapped.step(state, policy(state.obs))
        return state, (pose, state.done[0])

    length = -(-config.episode_length // config.action_repeat)
    rollout = jax.jit(lambda keys: jax.lax.scan(step, wrapped.reset(keys), length=length)[1])
    poses, done = jax.device_get(rollout(jax.random.split(jax.random.PRNGKey(config.seed), 1)))
    poses = {name: values[: np.argmax(done) + 1] for name, values in poses.items()}
    return poses, float(getattr(wrapped, "dt", 0.02)) * config.action_repeat
