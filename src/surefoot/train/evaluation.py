"""Evaluates a saved policy, on the physics that it was trained on or on another."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from surefoot.envs import recipes
from surefoot.errors import SurefootError
from surefoot.train import checkpoints, environments, networks, video
from surefoot.train import config as configs
from surefoot.train.policy import Policy
from surefoot.upstream import envs
from surefoot.wrappers.state import physics_of


def settings_for(trained: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Lays dotted overrides over a run's settings. Float64 and Warp give way to each other."""
    trained = dict(trained)
    if overrides.get("precision") == "float64":
        trained["impl"] = "jax"
    if overrides.get("impl") == "warp" and trained["precision"] == "float64":
        trained["precision"] = "float32"
    return trained | overrides


def evaluate(
    checkpoint: checkpoints.Checkpoint, settings: dict[str, Any], video_path: Path | None = None
) -> dict[str, Any]:
    """Runs `num_eval_envs` episodes with deterministic actions."""
    policy = Policy(checkpoint)
    config = configs.resolve(policy.config.algorithm, settings, check_sizes=False)
    env = recipes.build(configs.recipe(config, config.num_eval_envs))
    if env.action_size != policy.action_size:
        raise SurefootError(
            f"The policy gives {policy.action_size} actions, and {config.env} takes "
            f"{env.action_size}. Evaluate it on the env that it was trained for."
        )
    networks.shape_of(environments.observation_shapes(env, config.precision), policy.obs_key or "")
    if video_path:
        video.require_possible(envs.mj_model_of(env), video_path)

    def make_policy(_params: Any, deterministic: bool) -> Any:
        return lambda obs, _key: (policy(obs), {})

    evaluator = environments.evaluator(env, config, make_policy, config.seed)
    results = evaluator.run_evaluation((), {}, aggregate_episodes=False)
    returns = np.asarray(results[checkpoints.RETURN], np.float64)
    totals = {k.removeprefix("eval/episode_"): v for k, v in results.items()}
    totals = {k: v for k, v in totals.items() if np.ndim(v) and k.removesuffix("_std") == k}
    sources = {k: int(v.sum()) for k, v in totals.items() if k.startswith("fault/") and v.any()}
    report = {
        "checkpoint": str(checkpoint.path),
        "step": checkpoint.step,
        "env": config.env,
        "impl": envs.impl_of(env),
        "precision": config.precision,
        "episodes": len(returns),
        "return_mean": returns.mean(),
        "return_std": returns.std(),
        "return_min": returns.min(),
        "return_max": returns.max(),
        "length_mean": float(results["eval/avg_episode_length"]),
        "length_std": float(results["eval/std_episode_length"]),
        "faults": int(totals["fault"].sum()),
        "faults_by_source": {name.removeprefix("fault/"): n for name, n in sources.items()},
        "overflows": int(np.sum(totals.get("overflow", 0))),
        "metrics": {k: float(v.mean()) for k, v in totals.items() if not k.startswith("fault")},
    }
    if video_path:
        video.write(envs.mj_model_of(env), *_one_episode(env, config, policy), video_path)
        report["video"] = str(video_path)
    return report


def describe(report: dict[str, Any]) -> str:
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


def _one_episode(env: Any, config: Any, policy: Policy) -> tuple[dict[str, np.ndarray], float]:
    """Returns the poses of an episode, and the seconds between them."""
    wrapped = environments.for_evaluation(env, config)

    def step(state: Any, _: None) -> tuple[Any, Any]:
        pose = {name: getattr(physics_of(state), name)[0] for name in video.POSE_FIELDS}
        state = wrapped.step(state, policy(state.obs))
        return state, (pose, state.done[0])

    length = -(-config.episode_length // config.action_repeat)
    rollout = jax.jit(lambda keys: jax.lax.scan(step, wrapped.reset(keys), length=length)[1])
    poses, done = jax.device_get(rollout(jax.random.split(jax.random.PRNGKey(config.seed), 1)))
    poses = {name: values[: np.argmax(done) + 1] for name, values in poses.items()}
    return poses, float(getattr(env, "dt", 0.02)) * config.action_repeat
