"""What Warp's physics reads of `Data`, which a jaxpr cannot show: its call is handed every field.

The tests hold these lists to the real kernels, by poisoning every other field.
"""

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

from surefoot.core.trees import PyTree, map_named, named_leaves

# Every step and every `forward` works these out before it uses them. Other public fields are
# inputs, or are written only in part: the poses of the world and of static geoms never are.
_REWRITTEN = frozenset(
    {
        *("xmat", "xipos", "ximat", "xanchor", "xaxis", "geom_xmat", "site_xmat", "cam_xpos"),
        *("cam_xmat", "subtree_com", "cvel", "cdof", "cdof_dot", "qfrc_bias", "qfrc_smooth"),
    }
)
# The private fields that last from step to step. The rest are scratch.
_LASTING = ("_impl/geom_xquat", "_impl/overflow", "_impl/ten_tref", "_impl/cap")
_STATELESS_FEATURES = sum(
    int(getattr(mujoco.mjtEnableBit, f"mjENBL_{name}")) for name in ("ENERGY", "INVDISCRETE")
)


def is_understood(model: mjx.Model) -> bool:
    """Sleep, flexes and the like keep more from step to step, and the lists do not cover them."""
    has_other_features = int(model.opt.enableflags) & ~_STATELESS_FEATURES
    skips_a_stage = not (
        model.opt._impl.run_collision_detection and model.opt._impl.run_qacc_smooth
    )
    return not (has_other_features or skips_a_stage or model.nflex)


def is_input(name: str) -> bool:
    return name.startswith(_LASTING) if name.startswith("_impl/") else name not in _REWRITTEN


def like_physics(data: mjx.Data) -> mjx.Data:
    """Computes nothing of use, but its results depend on `data` at least as the real ones do."""
    inputs = [leaf for name, leaf in named_leaves(data).items() if is_input(name)]
    all_inputs = jax.lax.optimization_barrier(inputs)[0].any()

    def result(name: str, leaf: jax.Array) -> PyTree:
        left = jnp.zeros_like(leaf) if name in _REWRITTEN else leaf
        return jax.lax.optimization_barrier((left, all_inputs))[0]

    return map_named(result, data)
