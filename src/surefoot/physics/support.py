"""The parts of a model that a backend accepts, and then leaves out or gets wrong."""

from collections.abc import Iterator

import mujoco
import numpy as np

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError
from surefoot.physics.buffers import contacts_by_pair
from surefoot.upstream import envs

# By field of `MjModel`: the element, and its attribute in the XML.
_IGNORED_ON_JAX = {
    "sensor_delay": ("sensor", "delay"),
    "sensor_interval": ("sensor", "interval"),
    "actuator_delay": ("actuator", "delay"),
    "actuator_damping": ("actuator", "damping"),
    "actuator_dampingpoly": ("actuator", "damping"),
    "actuator_armature": ("actuator", "armature"),
    "actuator_actearly": ("actuator", "actearly"),
    "jnt_stiffnesspoly": ("joint", "nonlinear stiffness"),
    "dof_dampingpoly": ("joint", "nonlinear damping"),
    "tendon_stiffnesspoly": ("tendon", "nonlinear stiffness"),
    "tendon_dampingpoly": ("tendon", "nonlinear damping"),
    "geom_fluid": ("geom", "fluidshape"),
    "geom_surfacevel": ("geom", "surfacevel"),
    "geom_adhesion": ("geom", "adhesion"),
    "pair_adhesion": ("pair", "adhesion"),
}
_LEAST_FRICTION_ON_WARP = 1e-3


def require_whole_model(env: Env) -> None:
    model, impl = envs.mj_model_of(env), envs.impl_of(env)
    if model is None or not envs.runs_on_mjx(env):
        return
    if impl == "jax" and (parts := list(dict.fromkeys(ignored_on_jax(model)))):
        raise SurefootError(
            f'MJX\'s JAX backend ignores {", ".join(parts)}. Use impl="c" or impl="warp", or '
            "take that out of the model."
        )
    for first, second in _frictionless_pairs(model) if impl == "warp" else ():
        raise SurefootError(
            f"The friction between geoms {_name(model, 'geom', first)} and "
            f"{_name(model, 'geom', second)} is below {_LEAST_FRICTION_ON_WARP}, where Warp's "
            'solver gives NaN. Give both condim="1", or the model cone="elliptic".'
        )


def ignored_on_jax(m: mujoco.MjModel) -> Iterator[str]:
    for field, (element, attribute) in _IGNORED_ON_JAX.items():
        is_set = _acts(m, field) & (getattr(m, field) != 0).any(
            axis=tuple(range(1, getattr(m, field).ndim))
        )
        for row in np.flatnonzero(is_set)[:1]:
            index = m.dof_jntid[row] if field.startswith("dof") else row
            yield f"the {attribute} of {element} {_name(m, element, index)}"
    if m.opt.noslip_iterations:
        yield "the option noslip_iterations"
    if any(0 <= group < 31 and m.opt.disableactuator >> group & 1 for group in m.actuator_group):
        yield "the option actuatorgroupdisable"
    for sensor in np.flatnonzero(m.sensor_type == int(mujoco.mjtSensor.mjSENS_TACTILE))[:1]:
        yield f"the tactile sensor {_name(m, 'sensor', sensor)}"
    if (m.body_plugin >= 0).any() or (m.actuator_plugin >= 0).any():
        yield "its plugins"


def _acts(m: mujoco.MjModel, field: str) -> np.ndarray | bool:
    if field == "geom_fluid":
        return bool(m.opt.density or m.opt.viscosity)
    if field == "actuator_actearly":
        return m.actuator_actadr >= 0
    if not (field.startswith("geom") and getattr(m, field).any()):
        return True
    return np.isin(range(m.ngeom), contacts_by_pair(m)[0])


def _frictionless_pairs(m: mujoco.MjModel) -> np.ndarray:
    sliding = np.concatenate([m.geom_friction[:, 0], m.pair_friction[:, 0]])
    is_low = sliding < _LEAST_FRICTION_ON_WARP
    if m.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC or not is_low.any():
        return np.zeros((0, 2), int)
    pairs, _, condim = contacts_by_pair(m)
    if not pairs.size:
        return np.zeros((0, 2), int)
    mixed = pairs[:, : pairs.shape[1] - m.npair]
    has_a_say = m.geom_priority[mixed] >= m.geom_priority[mixed[::-1]]
    # Warp skips two geoms that no force can move, such as those of mocap bodies.
    can_move = (m.body_dofnum[m.body_weldid[m.geom_bodyid[mixed]]] > 0).any(axis=0)
    slides = (is_low[mixed] | ~has_a_say).all(axis=0) & can_move
    is_low = np.concatenate([slides, is_low[m.ngeom :]])
    return pairs.T[is_low & (condim > 1)]


def _name(m: mujoco.MjModel, element: str, index: int) -> str:
    return repr(getattr(m, element)(int(index)).name or int(index))
