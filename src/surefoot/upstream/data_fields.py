"""The private fields of one world's data, under names that all backends share."""

import jax
import mujoco
from mujoco import mjx

from surefoot.upstream.warp import is_warp_data


def internals(data: mjx.Data | mujoco.MjData) -> dict[str, jax.Array]:
    if isinstance(data, mujoco.MjData):
        alike = ("cinert", "efc_aref", "efc_force", "efc_id", "efc_type")
        return {name: getattr(data, name).copy() for name in alike} | {
            "contact_dist": data.contact.dist.copy(),
            "contact_geom": data.contact.geom.copy(),
            "contact_row": data.contact.efc_address.copy(),
            "contacts_in_use": data.ncon,
            "constraints_in_use": data.nefc,
        }
    impl = data._impl
    if is_warp_data(data):
        return {
            "cinert": impl.cinert,
            "contact_dist": impl.contact__dist,
            "contact_geom": impl.contact__geom,
            "contact_row": impl.contact__efc_address[:, 0],
            "contacts_in_use": impl.nacon.max(),
            "efc_aref": impl.efc__aref,
            "efc_force": impl.efc__force,
            "efc_id": impl.efc__id,
            "efc_type": impl.efc__type,
            "constraints_in_use": impl.nefc,
        }
    return {
        "cinert": impl.cinert,
        "contact_dist": impl.contact.dist,
        "contact_geom": impl.contact.geom,
        "contact_row": impl.contact.efc_address,
        "contacts_in_use": impl.ncon,
        "efc_aref": impl.efc_aref,
        "efc_force": impl.efc_force,
        "efc_type": impl.efc_type,
        "constraints_in_use": impl.nefc,
    }
