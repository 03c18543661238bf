"""What the algorithms that run on Brax's trainers share."""

from collections.abc import Callable, Iterable, Mapping

import jax

from surefoot.algorithms import networks
from surefoot.algorithms.base import Job
from surefoot.core.env import InfoKey, Lifetime, State, with_info, without_info
from surefoot.core.nested import Settings
from surefoot.faults import runaways
from surefoot.upstream.xla import varying_like
from surefoot.wrappers import Wrapper

_WRAPPED = "the envs are always wrapped by surefoot.wrap, whose options are keys"
_LOGGED = "the run's folder gets the log"
_SAVED = "the run's folder gets the checkpoints"
# The arguments that say how Brax should run its loop, which is ours here.
NOT_KEYS = {
    "environment": "set `env`",
    "wrap_env": _WRAPPED,
    "wrap_env_fn": _WRAPPED,
    "progress_fn": _LOGGED,
    "log_training_metrics": "training episodes are always logged",
    "training_metrics_steps": "training episodes are logged ten times between evaluations",
    "run_evals": "set num_evals=1 to evaluate only at the end",
    "policy_params_fn": _SAVED,
    "save_checkpoint_path": _SAVED,
    "checkpoint_logdir": _SAVED,
    "restore_checkpoint_path": "set init_from to a run, or resume it",
    "restore_params": "set init_from to a run, or resume it",
    "use_pmap_on_reset": "it changes no result",
    "use_float64": "set precision=float64",
    "vision": "only PPO has networks for images",
    "num_resets_per_eval": "every episode already starts fresh",
}
_SHARED_ARGUMENTS = ("action_repeat", "normalize_observations", "max_devices_per_host")


def arguments(job: Job, keys: Iterable[str]) -> Settings:
    """The arguments of Brax's `train`: these config keys, and those that all its trainers take."""
    return {name: job.config[name] for name in (*keys, *_SHARED_ARGUMENTS)} | {
        "episode_length": job.config.train_episode_length,
        "network_factory": lambda *_args, **_kwargs: job.networks,
        "seed": job.seed,
    }


def key_after_epoch(job: Job, splits: int) -> Callable[[jax.Array], jax.Array]:
    """Follows each device's key through an epoch of PPO or SAC, which do not return it.

    Every update splits the key and passes on the last part. Going on from there makes a run equal
    to one long epoch of Brax's, wherever it stops to evaluate or to be resumed.
    """

    def advance(key: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(
            0, job.updates_per_epoch, lambda _, key: jax.random.split(key, splits)[-1], key
        )

    return jax.jit(jax.vmap(advance))


class OneObservation(Wrapper, builtin=True):
    """Shows APG and SAC, which refuse dicts, the entry of the observation that the policy reads."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.env)
        self._key = job.config.network_factory.policy_obs_key
        (self.observation_size,) = networks.shape_of(job.obs_shapes, self._key)
        self.declare_info(InfoKey("whole_obs", Lifetime.STEP))

    def reset(self, rng: jax.Array) -> State:
        state = self._narrowed(super().reset(rng))
        if runaways.MEMORY.name not in state.info:
            return state
        memory = varying_like(runaways.init(state, self.action_size), rng)
        return with_info(state, **{runaways.MEMORY.name: memory})

    def step(self, state: State, action: jax.Array) -> State:
        if "whole_obs" in state.info:
            state = without_info(state, "whole_obs").replace(obs=state.info["whole_obs"])
        return self._narrowed(super().step(state, action))

    def _narrowed(self, state: State) -> State:
        if not isinstance(state.obs, Mapping):
            return state
        final_obs = state.info["final_obs"][self._key]
        return with_info(state, whole_obs=state.obs, final_obs=final_obs).replace(
            obs=state.obs[self._key]
        )
