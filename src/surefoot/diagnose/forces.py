"""A model's forces, element by element, and the physics step without some of them."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.diagnose.stages import named
from surefoot.physics import corrections
from surefoot.upstream import stepping

Masks = dict[str, np.ndarray]  # For each group, which of its elements are removed.
_FAR = 1e4  # As a negative margin, it keeps a geom or a limit from ever being touched.
_FROZEN = 1e30  # A time constant.
_SLIGHT = 1e-10  # A friction loss. The JAX backend takes one of 0 for a row with no limit.


class Element(NamedTuple):
    group: str
    id: int


class _Group(NamedTuple):
    kind: str
    owner: str | None  # What MuJoCo calls the things that its ids count.
    label: str


_GROUPS = {
    "actuator": _Group("actuators", "actuator", "{}"),
    "geom": _Group("contacts", "geom", "{}"),
    "pair": _Group("contacts", "pair", "{}"),
    "joint spring": _Group("springs and dampers", "joint", "the spring of {}"),
    "joint damper": _Group("springs and dampers", "joint", "the damper of {}"),
    "tendon spring": _Group("springs and dampers", "tendon", "the spring of {}"),
    "tendon damper": _Group("springs and dampers", "tendon", "the damper of {}"),
    "equality": _Group("equalities", "eq", "{}"),
    "body push": _Group("applied forces", "body", "xfrc_applied of {}"),
    "joint push": _Group("applied forces", "joint", "qfrc_applied of {}"),
    "joint limit": _Group("limits", "joint", "the limit of {}"),
    "tendon limit": _Group("limits", "tendon", "the limit of {}"),
    "joint friction": _Group("friction loss", "joint", "the friction loss of {}"),
    "tendon friction": _Group("friction loss", "tendon", "the friction loss of {}"),
    "density": _Group("fluid forces", None, "opt.density"),
    "viscosity": _Group("fluid forces", None, "opt.viscosity"),
    "gravity": _Group("gravity", None, "opt.gravity"),
}


def by_kind(model: mujoco.MjModel) -> dict[str, list[Element]]:
    """The elements that can exert a force. Kinds of which the model has none are left out."""
    kinds: dict[str, list[Element]] = {}
    for group, present in _present(model).items():
        for index in np.flatnonzero(present):
            kinds.setdefault(_GROUPS[group].kind, []).append(Element(group, int(index)))
    return kinds


def _present(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    def by_joint(of_dofs: np.ndarray) -> np.ndarray:
        return np.bincount(model.dof_jntid, of_dofs != 0, model.njnt)

    return {
        "actuator": np.ones(model.nu),
        "geom": model.geom_contype | model.geom_conaffinity,
        "pair": np.ones(model.npair),
        "joint spring": model.jnt_stiffness,
        "joint damper": by_joint(model.dof_damping),
        "tendon spring": model.tendon_stiffness,
        "tendon damper": model.tendon_damping,
        "equality": np.ones(model.neq),
        "body push": np.arange(model.nbody),
        "joint push": np.ones(model.njnt),
        "joint limit": model.jnt_limited,
        "tendon limit": model.tendon_limited,
        "joint friction": by_joint(model.dof_frictionloss),
        "tendon friction": model.tendon_frictionloss,
        "density": np.array([model.opt.density]),
        "viscosity": np.array([model.opt.viscosity]),
        "gravity": np.array([model.opt.gravity.any()]),
    }


def masks_of(model: mujoco.MjModel, removed: Iterable[Element]) -> Masks:
    masks = {group: np.zeros(len(present), bool) for group, present in _present(model).items()}
    for group, index in removed:
        masks[group][index] = True
    return masks


def step_without(
    masks: Masks, step: stepping.PhysicsFn, model: mjx.Model, data: mjx.Data
) -> mjx.Data:
    """A hook on `mjx.step`. It changes only values, so one program serves every choice."""

    def replaced(old: jax.Array, mask: np.ndarray, new: float = 0.0) -> jax.Array:
        if not jnp.size(old):
            return old
        mask = mask.reshape(mask.shape + (1,) * (jnp.ndim(old) - mask.ndim))
        return jnp.where(mask, jnp.asarray(new).astype(old.dtype), old)

    def of_dofs(group: str) -> np.ndarray:
        return masks[group][np.asarray(model.dof_jntid)]

    # A muscle's parameters are no gains, and zeros among them would be divided by.
    is_muscle = np.asarray(model.actuator_gaintype) == int(mujoco.mjtGain.mjGAIN_MUSCLE)
    changes = {
        "actuator_gear": (masks["actuator"] & is_muscle,),
        "actuator_gainprm": (masks["actuator"] & ~is_muscle,),
        "actuator_biasprm": (masks["actuator"] & ~is_muscle,),
        "actuator_dynprm": (masks["actuator"] & ~is_muscle, _FROZEN),
        "geom_margin": (masks["geom"], -_FAR),
        "pair_margin": (masks["pair"], -_FAR),
        "jnt_stiffness": (masks["joint spring"],),
        "dof_damping": (of_dofs("joint damper"),),
        "tendon_stiffness": (masks["tendon spring"],),
        "tendon_damping": (masks["tendon damper"],),
        "jnt_margin": (masks["joint limit"], -_FAR),
        "tendon_margin": (masks["tendon limit"], -_FAR),
        "dof_frictionloss": (of_dofs("joint friction"), _SLIGHT),
        "tendon_frictionloss": (masks["tendon friction"], _SLIGHT),
    }
    fields = {name: replaced(getattr(model, name), *how) for name, how in changes.items()}
    options = {
        name: replaced(getattr(model.opt, name), masks[name][0])
        for name in ("density", "viscosity", "gravity")
    }
    data = data.replace(
        eq_active=replaced(data.eq_active, masks["equality"]),
        xfrc_applied=replaced(data.xfrc_applied, masks["body push"]),
        qfrc_applied=replaced(data.qfrc_applied, of_dofs("joint push")),
    )
    no_new_force = {*corrections.already_checked.value, *fields, *(f"opt.{x}" for x in options)}
    with corrections.already_checked(frozenset(no_new_force)):
        return step(model.replace(opt=model.opt.replace(**options), **fields), data)


def name_of(model: mujoco.MjModel, element: Element) -> str:
    _, owner, label = _GROUPS[element.group]
    if owner == "pair":
        first, second = (
            named(model, "geom", x[element.id]) for x in (model.pair_geom1, model.pair_geom2)
        )
        return f"the contact between {first} and {second}"
    return label.format(owner and named(model, owner, element.id))


def names_of(
    model: mujoco.MjModel, elements: Collection[Element], touched: Collection[Element] = ()
) -> list[str]:
    """`touched` are the geoms that the geoms among `elements` meet."""
    geoms = [name_of(model, x) for x in elements if x.group == "geom"]
    others = [name_of(model, x) for x in elements if x.group != "geom"]
    if len(touched) == 1:
        (partner,) = (name_of(model, x) for x in touched)
        return others + [f"the contact between {partner} and {geom}" for geom in geoms]
    partners = f" with {' or '.join(name_of(model, x) for x in touched)}" if touched else ""
    return others + [f"the contacts of {geom}{partners}" for geom in geoms]
