"""Finds the cause of the gradients that an APG run dropped."""

from pathlib import Path

from surefoot.diagnose import gradients
from surefoot.envs import recipes
from surefoot.train import checkpoints, ledger, run_folder
from surefoot.train.config import recipe
from surefoot.train.policy import Policy


def explain(run: Path, env_name: str | None = None) -> str | None:
    """Rolls out the run's latest policy. Returns None if the run dropped nothing."""
    log = run_folder.read_metrics(run) if run.is_dir() else []
    if not (log and log[-1].get(ledger.DROPPED)):
        return None
    policy = Policy(checkpoints.find(run))
    env = recipes.build(recipe(policy.config, 1) | {"env": env_name or policy.config.env})
    found = gradients.probe(
        env, lambda _, obs: policy(obs), num_envs=32, steps=policy.config.train_episode_length
    )
    summary = f"The gradient of {log[-1][ledger.DROPPED]} env steps was not finite."
    if found.origin is None:
        return (
            f"{summary} Could not reproduce that in {found.tried} single steps. Steps with a fault "
            "are dropped too; otherwise it grew over the horizon, so set max_cotangent_norm."
        )
    return f"{summary} It comes from the derivative of {found.origin}"
