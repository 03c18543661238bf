"""What Warp's physics reads of `Data`, which a jaxpr cannot show: its call is handed every field.

The tests hold these lists to the real kernels, by poisoning every other field.
"""

import mujoco
from mujoco import mjx

# Every step and every `forward` works these out before it uses them. Other public fields are
# inputs, or are written only in part: the poses of the world and of static geoms never are.
REWRITTEN = frozenset(
    {
        *("xmat", "xipos", "ximat", "xanchor", "xaxis", "geom_xmat", "site_xmat", "cam_xpos"),
        *("cam_xmat", "subtree_com", "cvel", "cdof", "cdof_dot", "qfrc_bias", "qfrc_smooth"),
    }
)
# The private fields that last from step to step begin like this. The rest are scratch.
_LASTING = ("_impl/geom_xquat", "_impl/overflow", "_impl/ten_tref", "_impl/cap")


def is_understood(model: mjx.Model) -> bool:
    """Sleep, flexes and the like keep more from step to step, and the lists do not cover them."""
    stateless = int(mujoco.mjtEnableBit.mjENBL_ENERGY) | int(mujoco.mjtEnableBit.mjENBL_INVDISCRETE)
    own = model.opt._impl
    runs_every_stage = own.run_collision_detection and own.run_qacc_smooth
    return runs_every_stage and not (int(model.opt.enableflags) & ~stateless or model.nflex)


def is_input(name: str) -> bool:
    return name.startswith(_LASTING) if name.startswith("_impl/") else name not in REWRITTEN
