"""The private fields of one world's `mjx.Data`, under names that both backends share."""

import jax
from mujoco import mjx

from surefoot.upstream.warp import is_warp_data


def internals(data: mjx.Data) -> dict[str, jax.Array]:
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
