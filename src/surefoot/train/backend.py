"""Settles `impl="auto"` on a machine with no GPU, which takes a look at the env."""

import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import ConfigDict

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.envs.objects import Objects
from surefoot.train import environments
from surefoot.upstream import envs
from surefoot.wrappers import Batch
from surefoot.wrappers.in_c import on_backend

_FEW_JOINTS = 3


def why_not_c(singles: Iterable[Env], config: ConfigDict, own: Objects) -> str | None:
    """Why these envs, built for JAX, should stay there. None if C runs them, and faster."""
    for env in singles:
        if (model := envs.mj_model_of(env)) is None:
            return "the env has no MuJoCo model"
        if envs.uses_warp(env):
            return "the env chooses its own"
        if not is_faster_in_c(model):
            return "a model this small is faster there than in C MuJoCo"
        try:
            _trace_in_c(env, config, own)
        except (SurefootError, SurefootWarning) as reason:
            return f"not C MuJoCo, since: {reason}"
    return None


def is_faster_in_c(model: mujoco.MjModel) -> bool:
    """MJX vectorizes a few joints well, and contacts badly. `benchmarks/c_physics.py` shows it."""
    switched_off = model.opt.disableflags & int(
        mujoco.mjtDisableBit.mjDSBL_CONTACT | mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    )
    collides = model.npair or (model.geom_contype.any() and model.geom_conaffinity.any())
    return bool(collides and not switched_off) or model.nv > _FEW_JOINTS


def _trace_in_c(env: Env, config: ConfigDict, own: Objects) -> None:
    with warnings.catch_warnings():
        # With MJX working beside it, C is no faster.
        warnings.filterwarnings("error", "The env reads private fields", SurefootWarning)
        env = on_backend(env, "c")
    if randomize := environments.task_options(config, own).get("randomization_fn"):
        batch, keys = Batch(env, randomize), jax.random.split(jax.random.PRNGKey(0), 2)
        jax.eval_shape(lambda: batch.step(batch.reset(keys), jnp.zeros((2, env.action_size))))
