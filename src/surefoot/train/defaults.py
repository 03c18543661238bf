"""Every config key, with its default. Training keys have the names of Brax's arguments."""

import dataclasses
from typing import Any, NamedTuple

from surefoot import nested


class Maybe(NamedTuple):
    """A key that is None by default, and otherwise has the type of `example`."""

    example: Any


_SHARED: dict[str, Any] = {
    "env": "",
    "impl": "auto",
    "placeholder_meshes": False,
    "assets": Maybe(""),
    "seed": 0,
    "precision": "float32",
    "randomization": "auto",
    "keep": (),
    "starts": "fresh",
    "episode_length": Maybe(0),
    "train_episode_length": Maybe(0),
    "action_repeat": Maybe(0),
    "num_evals": 10,
    "num_eval_envs": 128,
    "deterministic_eval": True,
    "normalize_observations": True,
    "max_devices_per_host": Maybe(0),
    "target_return": Maybe(0.0),
    "init_from": Maybe(""),
    "keep_checkpoints": 3,
    "faults": {
        "on_fault": "terminate",
        "max_share": 0.25,
        "end_on_overflow": False,
        "records": 10,
        "history": 0,
        "inject": {"rate": 0.0, "source": "qvel", "within": 100},
    },
    "physics": {
        "iterations": Maybe(0),
        "ls_iterations": Maybe(0),
        "integrator": Maybe(""),
        "substeps": Maybe(0),
        "naconmax": Maybe(0),
        "njmax": Maybe(0),
    },
    "xla": {"autotuner_fix": "off", "deterministic": False, "cache": True},
    "log": {"tensorboard": False, "wandb_project": Maybe("")},
}

_PPO: dict[str, Any] = {
    "stagger": True,
    "num_timesteps": 2_000_000,
    "num_envs": 256,
    "batch_size": 32,
    "num_minibatches": 8,
    "unroll_length": 32,
    "num_updates_per_batch": 4,
    "learning_rate": 1e-3,
    "learning_rate_schedule": Maybe(""),
    "desired_kl": 0.01,
    "entropy_cost": 1e-2,
    "discounting": 0.97,
    "reward_scaling": 1.0,
    "clipping_epsilon": 0.3,
    "clipping_epsilon_value": Maybe(0.0),
    "gae_lambda": 0.95,
    "max_grad_norm": Maybe(0.0),
    "normalize_advantage": True,
    "normalize_observations_std_eps": 0.0,
    "vf_loss_coefficient": 0.5,
    "bootstrap_on_timeout": False,
    "network_factory": {
        "policy_hidden_layer_sizes": (32, 32, 32, 32),
        "value_hidden_layer_sizes": (256, 256, 256, 256, 256),
        "activation": "swish",
        "policy_obs_key": "state",
        "value_obs_key": "state",
        "distribution_type": "tanh_normal",
        "noise_std_type": "scalar",
        "init_noise_std": 1.0,
    },
}

_APG: dict[str, Any] = {
    "policy_updates": 200,
    "num_envs": 32,
    "horizon_length": 32,
    "learning_rate": 2e-3,
    "adam_b": (0.7, 0.95),
    "schedule_decay": 0.997,
    "max_gradient_norm": 1.0,
    "max_cotangent_norm": Maybe(0.0),
    "remat": False,
    "network_factory": {
        "hidden_layer_sizes": (32, 32),
        "activation": "elu",
        "layer_norm": True,
        "policy_obs_key": "state",
    },
}

ALGORITHMS = {"ppo": _PPO, "apg": _APG}

# What `--trial` sets: small enough for any env to take a few updates on a CPU.
_TRIAL = {"num_envs": 8, "num_eval_envs": 8, "num_evals": 2, "episode_length": 20}
TRIAL: dict[str, dict[str, Any]] = {
    "ppo": _TRIAL
    | {
        "train_episode_length": 20,
        "num_timesteps": 640,
        "batch_size": 4,
        "num_minibatches": 2,
        "unroll_length": 20,
        "num_updates_per_batch": 1,
    },
    "apg": _TRIAL | {"train_episode_length": 20, "policy_updates": 4, "horizon_length": 8},
}


def schema(algorithm: str) -> dict[str, Any]:
    """The defaults by dotted key. `env_overrides` is open, so it is not among them."""
    from surefoot.wrappers import Bounds

    bounds = nested.flatten(dataclasses.asdict(Bounds()), "faults.bounds.")
    return nested.flatten(_SHARED) | bounds | nested.flatten(ALGORITHMS[algorithm])


def values(algorithm: str) -> dict[str, Any]:
    return {key: None if isinstance(x, Maybe) else x for key, x in schema(algorithm).items()}
