"""Finds the cause of the gradients that an APG or SHAC run dropped."""

from pathlib import Path

from surefoot.diagnose import gradients
from surefoot.envs import objects
from surefoot.policy.loading import load_policy
from surefoot.runs import run_folder
from surefoot.runs.log_keys import DROPPED
from surefoot.train import environments, recorded_envs


def explain(run: Path, env_name: str | None = None) -> str | None:
    """Rolls out the run's latest policy. Returns None if the run dropped nothing."""
    log = run_folder.read_metrics(run) if run.is_dir() else []
    if not (log and log[-1].get(DROPPED)):
        return None
    policy = load_policy(run)
    summary = f"The gradient of {log[-1][DROPPED]} env steps was not finite, or too large to use."
    name = env_name or policy.config.env
    if objects.is_label(name):
        return f"{summary} To find why, name the env with --env, or call surefoot.check(env)."
    policy.require_known_code({"env": env_name} if env_name else {})
    recipe = environments.recipe(policy.config, 1) | {"env": name}
    env = recorded_envs.single(recipe, None, recorded_envs.recorded_in(policy.checkpoint))
    found = gradients.probe(
        env, lambda _, obs: policy(obs), num_envs=32, steps=policy.config.train_episode_length
    )
    if found.origin is None:
        return (
            f"{summary} Could not reproduce that in {found.tried} single steps. Steps with a fault "
            "are dropped too; otherwise it grew over the horizon, so set max_cotangent_norm."
        )
    return f"{summary} It comes from the derivative of {found.origin}"
