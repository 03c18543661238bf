"""Trains skrl's PPO through `GymnasiumEnv`, with a NaN in 1% of the episodes.

pip install skrl
python examples/skrl_cartpole.py [SEED]
"""

import sys

import numpy as np
import torch
from skrl.agents.torch.ppo import PPO
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.resources.schedulers.torch import KLAdaptiveLR
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model

import surefoot
from surefoot.adapters import GymnasiumEnv

ROLLOUT = 64
MLP = [{"name": "net", "input": "OBSERVATIONS", "layers": [32, 32], "activations": "elu"}]


def train(envs: GymnasiumEnv, updates: int) -> PPO:
    env = wrap_env(envs, wrapper="gymnasium", verbose=False)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    spaces["device"] = env.device
    agent = PPO(
        models={
            "policy": gaussian_model(**spaces, network=MLP, output="ACTIONS", initial_log_std=-1),
            "value": deterministic_model(**spaces, network=MLP, output="ONE"),
        },
        memory=RandomMemory(memory_size=ROLLOUT, num_envs=env.num_envs, device=env.device),
        cfg={
            "rollouts": ROLLOUT,
            "learning_epochs": 5,
            "mini_batches": 4,
            "discount_factor": 0.985,
            "value_clip": 0,
            "learning_rate": 3e-3,
            "learning_rate_scheduler": KLAdaptiveLR,
            "time_limit_bootstrap": True,
            "observation_preprocessor": RunningStandardScaler,
            "observation_preprocessor_kwargs": {"size": env.observation_space},
            "value_preprocessor": RunningStandardScaler,
            "value_preprocessor_kwargs": {"size": 1},
            "experiment": {"write_interval": 0, "checkpoint_interval": 0},
        },
        **spaces,
    )
    cfg = {"timesteps": updates * ROLLOUT, "headless": True, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=agent, cfg=cfg | {"disable_progressbar": None}).train()
    envs.close()
    return agent


def mean_return(agent: PPO, envs: GymnasiumEnv) -> float:
    """Of each env's first episode, with the policy's mean actions."""
    agent.enable_training_mode(False, apply_to_models=True)
    obs, _ = envs.reset()
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while running.any():
        with torch.no_grad():
            inputs = torch.tensor(obs, device=agent.device)
            _, outputs = agent.act(inputs, None, timestep=0, timesteps=0)
        obs, reward, terminated, truncated, _ = envs.step(outputs["mean_actions"].numpy(force=True))
        returns += running * reward
        running &= ~(terminated | truncated)
    return returns.mean()


def main(env: surefoot.Env, seed: int, updates: int = 70) -> float:
    set_seed(seed)
    faulty = surefoot.wrappers.InjectFaults(env, rate=0.01, source="obs")
    agent = train(GymnasiumEnv(faulty, 256, clip_actions=1.0, stagger=True), updates)
    return mean_return(agent, GymnasiumEnv(env, 64, clip_actions=1.0))


if __name__ == "__main__":
    cartpole = surefoot.envs.load("CartpoleBalance", episode_length=200)
    print(f"Return, of 200: {main(cartpole, int(sys.argv[1]) if sys.argv[1:] else 0):.1f}")
