"""Evaluates a saved policy, on the physics that it was trained on or on another."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import jax
import numpy as np
from ml_collections import ConfigDict

from surefoot import algorithms
from surefoot.algorithms.base import Algorithm
from surefoot.config import keys, layering, resolution, stored_code
from surefoot.config.sources import Text
from surefoot.core import nested
from surefoot.core.env import Env, Observation, RandomizationFn, State
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.diagnose import gradients
from surefoot.envs import objects
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.physics import offscreen
from surefoot.policy import loading
from surefoot.policy.loading import Policy
from surefoot.policy.scenery import Scenery
from surefoot.runs import checkpoints, run_folder
from surefoot.runs.checkpoints import Checkpoint
from surefoot.runs.logs import DROPPED
from surefoot.train import devices, environments, resuming, runtime
from surefoot.train.evaluator import SOURCE_METRICS, Actor, Evaluator
from surefoot.upstream import envs
from surefoot.wrappers.velocity_tracking import popped_tracking

_MAX_SWEPT = 100
# Of the keys that all algorithms share. Each algorithm's own are all of this kind.
_ONLY_FOR_TRAINING = (
    *("starts", "train_episode_length", "num_evals", "target_return", "init_from"),
    *keys.OF_TRAINING_ENVS,
    *("keep_checkpoints", "faults.max_share", "faults.records", "faults.history"),
    *("log.tensorboard", "log.wandb_project"),
    *(name for name in keys.SHARED if name.startswith("shaping.")),
)
_INSTEAD = {"num_envs": "num_eval_envs", "train_episode_length": "episode_length"}
# For an env with a velocity command. The error has the name that it has in training's log.
_Tracking = TypedDict("_Tracking", {"eval/tracking_error": float, "fall_rate": float}, total=False)
_COLUMNS = {  # Of a table of evaluations: each one's title and format.
    "return_mean": ("return", ".1f"),
    "return_std": ("+-", ".1f"),
    "length_mean": ("length", ".1f"),
    "faults": ("faults", "g"),
    "eval/tracking_error": ("tracking error", ".2f"),
    "fall_rate": ("fall rate", ".0%"),
}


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
    checkpoint: Checkpoint,
    overrides: Settings,
    video_path: Path | None = None,
    own: Objects = NO_OBJECTS,
) -> Evaluation:
    """Runs `num_eval_envs` episodes, under the run's config with these dotted overrides."""
    with prepared(checkpoint, overrides, own) as (policy, env):
        config = policy.config
        if video_path:
            offscreen.require_video(envs.mj_model_of(env), video_path)
        wrapped = environments.for_evaluation(env, config, own)
        devices.require_room_for_envs(wrapped, config.num_eval_envs, "the number of episodes")

        def actor(_params: PyTree, obs: Observation, key: jax.Array) -> jax.Array:
            return policy.as_evaluated(obs, key)

        sizes = (config.num_eval_envs, config.episode_length, config.action_repeat)
        key = jax.random.PRNGKey(runtime.narrowed_seed(config.seed))
        episodes = Evaluator(wrapped, actor, *sizes).episodes((), jax.random.split(key)[1])
        report = _report(checkpoint, config, *episodes)
        if video_path:
            scenery = Scenery(env, envs.mj_model_of(env))
            episode = _one_episode(wrapped, scenery, config, actor, key)
            offscreen.write_video(scenery.model, *episode, video_path)
            report["video"] = str(video_path)
    return report


@contextlib.contextmanager
def prepared(
    checkpoint: Checkpoint,
    overrides: Settings,
    own: Objects = NO_OBJECTS,
    policy: Policy | None = None,
) -> Iterator[tuple[Policy, Env]]:
    """Yields the policy, which takes on the changed config, and a single env that fits it."""
    settings = _layered(checkpoint, overrides, own)
    with runtime.configured(settings), devices.exhaustion_explained("the number of episodes"):
        policy = policy or Policy(checkpoint)
        algorithm = algorithms.named(policy.config.algorithm)
        config = _resolved(algorithm, checkpoint, settings, overrides, own)
        policy.config = config  # Its guard follows `faults.bounds.obs`.
        recorded = environments.recorded_in(checkpoint, overrides)
        env = environments.single_for_evaluation(config, own, recorded)
        resolution.settle_from_env(config, env)
        policy.require_fit(env, config, is_handed_over=own.env is not None)
        yield policy, env


def describe(report: Evaluation) -> str:
    sources = ", ".join(f"{name} {count}" for name, count in report["faults_by_source"].items())
    lines = [
        "{env} at step {step:,}, {impl}, {precision}: {episodes} episodes",
        "return  {return_mean:.1f} +- {return_std:.1f}, from {return_min:.1f} to {return_max:.1f}",
        "length  {length_mean:.1f} +- {length_std:.1f}",
        *(["tracking error  {eval/tracking_error:.2f}"] if "eval/tracking_error" in report else []),
        *(["fall rate  {fall_rate:.0%}"] if "fall_rate" in report else []),
        "faults  {faults}" + (f" ({sources})" if sources else ""),
        *(["overflows  {overflows} steps"] if report["overflows"] else []),
        *(["video   {video}"] if "video" in report else []),
    ]
    return "\n".join(lines).format(**report)


def _report(
    checkpoint: Checkpoint,
    config: ConfigDict,
    totals: dict[str, np.ndarray],
    lengths: np.ndarray,
) -> Evaluation:
    returns = totals["reward"].astype(np.float64)
    sources = {k: int(v.sum()) for k, v in totals.items() if k in SOURCE_METRICS and v.any()}
    error, fall_rate = popped_tracking(totals)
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
    if fall_rate is not None:
        report["fall_rate"] = fall_rate
    return report


def _one_episode(
    wrapped: Env, scenery: Scenery, config: ConfigDict, actor: Actor, key: jax.Array
) -> tuple[list[list[np.ndarray]], float]:
    """Returns the poses of an episode, and the seconds between them."""

    def step(state: State, noise: jax.Array) -> tuple[State, PyTree]:
        pose = scenery.pose(state)
        state = wrapped.step(state, actor((), state.obs, noise))
        return state, (pose, state.done[0])

    length = -(-config.episode_length // config.action_repeat)
    noises = jax.random.split(jax.random.fold_in(key, 1), length)
    rollout = jax.jit(lambda keys: jax.lax.scan(step, wrapped.reset(keys), noises)[1])
    poses, done = jax.device_get(rollout(jax.random.split(key, 1)))
    episode = [[field[i] for field in poses] for i in range(np.argmax(done) + 1)]
    return episode, float(getattr(wrapped, "dt", 0.02)) * config.action_repeat


def _layered(checkpoint: Checkpoint, overrides: Settings, own: Objects) -> Settings:
    """Float64 and Warp give way to each other, and the run's `eval_env` to an env that is given."""
    trained = nested.flatten(checkpoint.header.config) | {"deterministic_eval": True}
    if overrides.get("precision") == "float64" and trained["impl"] != "c":
        trained["impl"] = "jax"
    if own.env is not None:  # An env that is handed over says where it runs.
        trained["impl"] = envs.impl_of(own.env)
    if overrides.get("impl", trained["impl"]) == "c":
        trained |= dict.fromkeys(resolution.OF_WARP)
    if overrides.get("impl") == "warp" and trained["precision"] == "float64":
        trained["precision"] = "float32"
    if "env" in overrides or own.env is not None:
        trained["eval_env"] = None
    else:
        loading.require_env(checkpoint)
    settings = layering.layered(trained, overrides, own)
    stored_code.require_known(settings, overrides | layering.keys_of(own), checkpoint.move)
    return settings


def _resolved(
    algorithm: Algorithm, checkpoint: Checkpoint, settings: Settings, given: Settings, own: Objects
) -> ConfigDict:
    """`settings` come from `_layered`, and `given` are the user's changes among them."""
    config = algorithm.resolve_evaluation(settings, given, own)
    resuming.require_same_networks(algorithm, config, checkpoint)
    for name in resuming.changes(algorithm, config, checkpoint):
        if name in given and (name in _ONLY_FOR_TRAINING or name not in keys.SHARED):
            fix = f"Set {_INSTEAD[name]} instead" if name in _INSTEAD else "Remove it"
            raise SurefootError(f"{name} is only for training, and does nothing here. {fix}.")
    return config


class Sweep(NamedTuple):
    """Evaluations at several values of one setting."""

    key: str
    values: list[str]  # As they were typed.

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `KEY=a,b,c`. A value that is itself a list has brackets."""
        key, _, listed = text.partition("=")
        key = key.strip().removeprefix("--").removeprefix("config.")
        values = [x.strip() for x in _split(listed.strip().removesuffix(","))]
        if not (key and all(values)):
            raise SurefootError(
                f"--sweep takes KEY=a,b,c, as in wrappers.action_delay=0,1,2; got {text!r}."
            )
        if len(values) > _MAX_SWEPT:
            raise SurefootError(f"--sweep takes at most {_MAX_SWEPT} values; got {len(values):,}.")
        return cls(key, values)

    def evaluate(self, checkpoint: Checkpoint, overrides: Settings) -> Iterator[Evaluation]:
        """Checks every value at once, and then yields their reports one by one."""
        if self.key in overrides:
            raise SurefootError(f"{self.key} is both swept and set. Remove one of the two.")
        variants = [overrides | {self.key: Text(value)} for value in self.values]
        for variant in variants:
            with prepared(checkpoint, variant):
                pass
        return (evaluate_checkpoint(checkpoint, variant) for variant in variants)


def table(title: str, labels: list[str], rows: Iterable[Mapping[str, object]]) -> Iterator[str]:
    """Yields each line as soon as its evaluation is there."""
    width, columns = max(map(len, (title, *labels))), dict[str, tuple[str, str]]()
    for label, row in zip(labels, rows, strict=True):
        if not columns:
            columns = {key: column for key, column in _COLUMNS.items() if key in row}
            yield title.ljust(width) + "".join(f"  {name:>7}" for name, _ in columns.values())
        cells = (
            f"  {row.get(key, math.nan):>{max(len(name), 7)}{form}}"
            for key, (name, form) in columns.items()
        )
        yield label.ljust(width) + "".join(cells)


def mean_of(reports: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    shared = [key for key in _COLUMNS if all(key in report for report in reports)]
    return {key: fmean(report[key] for report in reports) for key in shared}


def _split(text: str) -> Iterator[str]:
    depth = start = 0
    for mark in re.finditer(r"[][(){},]", text):
        depth += (mark[0] in "[({") - (mark[0] in "])}")
        if mark[0] == "," and depth == 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def explain_dropped_gradients(run: Path, env_name: str | None = None) -> str | None:
    """Rolls out the latest policy of an APG or SHAC run. Returns None if it dropped none."""
    log = run_folder.read_metrics(run) if run.is_dir() else []
    if not (log and log[-1].get(DROPPED)):
        return None
    policy = loading.load_policy(run)
    summary = f"The gradient of {log[-1][DROPPED]} env steps was not finite, or too large to use."
    name = env_name or policy.config.env
    if objects.is_label(name):
        return f"{summary} To find why, name the env with --env, or call surefoot.check(env)."
    policy.require_known_code({"env": env_name} if env_name else {})
    spec = environments.spec(policy.config, 1) | {"env": name}
    env = environments.single(spec, None, environments.recorded_in(policy.checkpoint))
    found = gradients.probe(
        env, lambda _, obs: policy(obs), num_envs=32, steps=policy.config.train_episode_length
    )
    if found.origin is None:
        return (
            f"{summary} Could not reproduce that in {found.tried} single steps. Steps with a fault "
            "are dropped too; otherwise it grew over the horizon, so set max_cotangent_norm."
        )
    return f"{summary} It comes from the derivative of {found.origin}"
