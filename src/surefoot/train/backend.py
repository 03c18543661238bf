"""Settles `impl="auto"` on a machine with no GPU, which takes a look at the env."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import ConfigDict

from surefoot.config import sizes
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.envs.objects import Objects
from surefoot.physics.support import ignored_on_jax
from surefoot.train import environments
from surefoot.upstream import envs
from surefoot.wrappers import Batch, Episode
from surefoot.wrappers.in_c import on_backend

_FEW_JOINTS = 3


def on_fastest(
    build: Callable[[], list[Env]], config: ConfigDict, own: Objects
) -> tuple[list[Env], str | None]:
    """Returns the single envs that `build` makes of the config, and why if they stay on JAX."""
    try:
        singles = build()
    except (NotImplementedError, SurefootError) as error:
        if config.impl != "auto" or not isinstance(error.__cause__ or error, NotImplementedError):
            raise
        config.impl = "c"  # MJX refuses the model.
        return build(), None
    if config.impl != "auto":
        return singles, None
    try:
        return [_in_c(env, config, own) for env in singles], None
    # Where the env itself is at fault, that shows again on JAX.
    except (AttributeError, KeyError, TypeError, ValueError, SurefootWarning) as reason:
        return singles, str(reason)


def is_faster_in_c(model: mujoco.MjModel) -> bool:
    """MJX vectorizes a few joints well, and contacts badly. `benchmarks/c_physics.py` shows it."""
    switched_off = model.opt.disableflags & int(
        mujoco.mjtDisableBit.mjDSBL_CONTACT | mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    )
    collides = model.npair or (model.geom_contype.any() and model.geom_conaffinity.any())
    return bool(collides and not switched_off) or model.nv > _FEW_JOINTS


def _in_c(env: Env, config: ConfigDict, own: Objects) -> Env:
    if envs.uses_warp(env):
        raise SurefootError("The env chooses its own backend.")
    model = envs.mj_model_of(env)
    if model is not None and not (is_faster_in_c(model) or any(ignored_on_jax(model))):
        raise SurefootError("A model this small is slower in C MuJoCo.")
    with warnings.catch_warnings():
        # With MJX working beside it, C is no faster.
        warnings.filterwarnings("error", "The env reads private fields", SurefootWarning)
        env = on_backend(env, "c")
    if randomize := environments.task_options(config, own).get("randomization_fn"):
        batch, size = (
            Batch(Episode(env), randomize, config.randomization),
            sizes.envs_per_device(config),
        )
        state = jax.eval_shape(batch.reset, jax.ShapeDtypeStruct((size, 2), jnp.uint32))
        jax.eval_shape(batch.step, state, jnp.zeros((size, env.action_size)))
    return env
