"""The calls to Brax's PPO and APG."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from brax.training.agents.apg import networks as apg_networks
from brax.training.agents.apg import train as apg
from brax.training.agents.ppo import networks as ppo_networks
from brax.training.agents.ppo import train as ppo
from ml_collections import ConfigDict

from surefoot.train import defaults, networks
from surefoot.train.config import device_count
from surefoot.train.supervisor import Schedule
from surefoot.upstream import jax_config, trainers
from surefoot.wrappers import Wrapper
from surefoot.wrappers.state import State, with_info, without

_SHARED_ARGUMENTS = ("action_repeat", "normalize_observations", "max_devices_per_host")
_NOT_BRAX_ARGUMENTS = ("stagger", "network_factory", "max_cotangent_norm", "remat")


class Job(NamedTuple):
    """What a trainer is given."""

    env: Any
    config: ConfigDict
    schedule: Schedule
    seed: int
    nets: Any
    obs_shapes: networks.Shapes
    restored: dict[str, Any] | None  # The normalizer and the networks' parameters.


def schedule_of(config: ConfigDict, first_step: int) -> Schedule:
    if config.algorithm == "ppo":
        per_update = config.batch_size * config.num_minibatches * config.unroll_length
        per_update *= config.action_repeat
        total = config.num_timesteps
    else:
        per_update = config.num_envs * config.horizon_length
        total = config.policy_updates * per_update
    return Schedule(first_step, total, per_update, config.num_evals)


def wrap_options(config: ConfigDict, on_dropped: Callable[[int], None]) -> dict[str, Any]:
    if config.algorithm == "ppo":
        return {"stagger": config.stagger}
    return {  # APG staggers the clocks itself.
        "differentiable": True,
        "max_cotangent_norm": config.max_cotangent_norm,
        "remat": config.remat,
        "on_dropped": on_dropped,
    }


def policy_maker(config: ConfigDict, nets: Any) -> Callable[..., Any]:
    """Brax's `make_policy`, for the env's whole observation."""
    if config.algorithm == "ppo":
        return ppo_networks.make_inference_fn(nets)

    def make_policy(params: Any, deterministic: bool) -> Callable[..., Any]:
        policy = apg_networks.make_inference_fn(nets)(params, deterministic)
        return lambda obs, key: policy(_part(obs, config.network_factory.policy_obs_key), key)

    return make_policy


def blank_params(config: ConfigDict, nets: Any, obs_shapes: networks.Shapes) -> dict[str, Any]:
    """The structure of what the trainer learns, for a checkpoint to fill."""
    blank = {"policy": networks.blank_params(nets.policy_network)}
    if config.algorithm == "apg":
        shape = networks.shape_of(obs_shapes, config.network_factory.policy_obs_key)
        return blank | {"normalizer": networks.blank_normalizer(shape)}
    if isinstance(obs_shapes, Mapping):  # As in Brax, pixels are not normalized.
        obs_shapes = {k: v for k, v in obs_shapes.items() if not k.startswith("pixels/")}
    return blank | {
        "normalizer": networks.blank_normalizer(obs_shapes, config.normalize_observations_std_eps),
        "value": networks.blank_params(nets.value_network),
    }


def run_ppo(job: Job) -> None:
    restored = job.restored and tuple(job.restored[k] for k in ("normalizer", "policy", "value"))
    steps = job.schedule.epochs * job.schedule.steps_per_epoch
    ppo.train(job.env, **_arguments(job) | {"num_timesteps": steps, "restore_params": restored})


def run_apg(job: Job) -> None:
    config, schedule = job.config, job.schedule
    updates_done = schedule.first_step // schedule.steps_per_update
    key = config.network_factory.policy_obs_key
    (size,) = networks.shape_of(job.obs_shapes, key)
    with contextlib.ExitStack() as stack:
        stack.enter_context(trainers.steady_pmap())
        if restored := job.restored:
            job = job._replace(nets=networks.with_starting_policy(job.nets, restored["policy"]))
            stack.enter_context(trainers.starting_normalizer(restored["normalizer"]))
        own = {
            "policy_updates": schedule.epochs * schedule.updates_per_epoch,
            "num_envs": trainers.PerDevice(config.num_envs // device_count(config)),
            "learning_rate": config.learning_rate * config.schedule_decay**updates_done,
            "use_float64": bool(jax_config.current("enable_x64")),
        }
        apg.train(_OneObservation(job.env, key, size), **_arguments(job) | own)


TRAINERS = {"ppo": run_ppo, "apg": run_apg}


def _arguments(job: Job) -> dict[str, Any]:
    config = job.config
    names = (
        *without(defaults.ALGORITHMS[config.algorithm], _NOT_BRAX_ARGUMENTS),
        *_SHARED_ARGUMENTS,
    )
    return {name: config[name] for name in names} | {
        "wrap_env": False,
        "episode_length": config.train_episode_length,
        "num_evals": job.schedule.epochs + 1,
        "network_factory": lambda *_args, **_kwargs: job.nets,
        "seed": job.seed,
    }


def _part(obs: Any, key: str) -> Any:
    return obs[key] if isinstance(obs, Mapping) else obs


class _OneObservation(Wrapper):
    """Shows APG, which refuses dicts, one entry of the observation."""

    def __init__(self, env: Any, key: str, size: int) -> None:
        super().__init__(env)
        self._key = key
        self.observation_size = size

    def reset(self, rng: jax.Array) -> State:
        return self._narrowed(super().reset(rng))

    def step(self, state: State, action: jax.Array) -> State:
        whole = state.replace(obs=state.info["whole_obs"], info=without(state.info, {"whole_obs"}))
        return self._narrowed(super().step(whole, action))

    def _narrowed(self, state: State) -> State:
        return with_info(state, whole_obs=state.obs).replace(obs=_part(state.obs, self._key))
