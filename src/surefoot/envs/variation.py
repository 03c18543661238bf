"""The randomizer of a legged robot, which varies it about the values in its file.

A randomizer is given nothing but the model, so the model carries the ranges.
"""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.errors import SurefootError
from surefoot.core.nested import numbers_in
from surefoot.core.trees import PyTree
from surefoot.robots.robot import VELOCIMETER

RANGES = {
    "friction": (0.6, 1.8),  # Factors.
    "mass": (0.9, 1.1),
    "payload": (-0.1, 0.2),  # Of the trunk's mass.
    "kp": (0.85, 1.15),
    "kv": (0.7, 1.3),
    "centre": (-0.15, 0.15),  # Of the trunk's radius of gyration, along each axis.
}
_ABOVE = {"payload": -1, "centre": -np.inf}  # The factors are above 0.
_NUMERIC = "surefoot_ranges"


def add_ranges(spec: mujoco.MjSpec, stated: ConfigDict) -> None:
    ends = []
    for name in RANGES:
        least = _ABOVE.get(name, 0)
        low, high = numbers_in(f"randomize.{name}", stated[name], 2, "finite")
        if not least < low <= high:
            raise SurefootError(
                f"randomize.{name} is the least and then the most, both above {least}, as in "
                f"{RANGES[name]}; got {stated[name]!r}."
            )
        ends += [low, high]
    spec.add_numeric(name=_NUMERIC, size=len(ends), data=ends)


def domain_randomize(model: mjx.Model, rng: jax.Array) -> tuple[mjx.Model, PyTree]:
    """Draws friction, every body's mass, a payload, its centre of mass, and the gains."""
    first = model.numeric_adr[mjx.name2id(model, mujoco.mjtObj.mjOBJ_NUMERIC, _NUMERIC)]
    ends = model.numeric_data[first : first + 2 * len(RANGES)].reshape(-1, 2)
    site = mjx.name2id(model, mujoco.mjtObj.mjOBJ_SITE, VELOCIMETER)
    trunk = ((model.body_weldid == model.site_bodyid[site]) * model.body_mass).argmax()
    radius = (model.body_inertia[trunk].sum() / 2 / model.body_mass[trunk]) ** 0.5
    # A position servo has its gains at 0 and in its bias, and a DC motor at 4 and 6.
    is_dc = model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_DCMOTOR)
    dc, plain = np.flatnonzero(is_dc), np.flatnonzero(~is_dc)

    def draw(key: jax.Array) -> dict[str, jax.Array]:
        # One draw for all of them, since each call of the generator is slow to compile.
        sizes = dict.fromkeys(RANGES, 1) | {"mass": model.nbody, "centre": 3}
        sizes |= {"kp": model.nu, "kv": model.nu}
        low, high = np.repeat(ends, list(sizes.values()), axis=0).T
        values = jax.random.uniform(key, low.shape, float, low, high)
        parts = jnp.split(values, np.cumsum(list(sizes.values()))[:-1])
        (friction,), mass, (payload,), kp, kv, centre = parts
        heavier = mass.at[trunk].mul(1 + payload)
        gains = model.actuator_gainprm.at[plain, 0].mul(kp[plain])
        drawn = {
            "geom_friction": model.geom_friction.at[:, 0].mul(friction),
            "pair_friction": model.pair_friction.at[:, :2].mul(friction),
            "body_mass": model.body_mass * heavier,
            "body_inertia": model.body_inertia * heavier[:, None],
            "body_ipos": model.body_ipos.at[trunk].add(radius * centre),
            "actuator_gainprm": gains.at[dc, 4].mul(kp[dc]).at[dc, 6].mul(kv[dc]),
            "actuator_biasprm": model.actuator_biasprm.at[:, 1].mul(kp).at[:, 2].mul(kv),
        }
        return {name: values for name, values in drawn.items() if values.size}

    drawn = jax.jit(jax.vmap(draw))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(drawn, 0))
    return model.tree_replace(drawn), in_axes
