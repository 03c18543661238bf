"""Finds the forces that cause a blow-up, by running it again without them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of
from surefoot.core.trees import T
from surefoot.diagnose.replay import ENV_FAULTS, Replay, Rollout, Scenario, onset
from surefoot.diagnose.stages import contact_between, named
from surefoot.physics import corrections
from surefoot.upstream import stepping

Masks = dict[str, np.ndarray]  # For each group, which of its elements are removed.
_FAR = 1e4  # As a negative margin, it keeps a geom or a limit from ever being touched.
_FROZEN = 1e30  # A time constant.
_SLIGHT = 1e-10  # A friction loss. The JAX backend takes one of 0 for a row with no limit.
_MARGIN = 50  # Steps past the fault, in which a growth that was only slowed will show.
# Where several kinds fix it and no gain is out of range. Those at the end only lead to trouble.
_SUSPECTS = (
    *("applied forces", "equalities", "contacts", "limits", "friction loss", "fluid forces"),
    *("actuators", "springs and dampers", "gravity"),
)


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


class Ablation:
    """Runs one blow-up without chosen elements, from the step at which it began to grow.

    Later, the state is too wild to recover. Earlier, a removal could fix it by luck, as when a
    robot without actuators never reaches the wall. Use it under the replay's `settings`.
    """

    def __init__(self, model: mujoco.MjModel, replay: Replay, guarded: Env) -> None:
        @jax.jit
        def step(masks: Masks, state: State, action: jax.Array) -> State:
            with stepping.around("step", functools.partial(step_without, masks)):
                return guarded.step(state, action)

        self._model, self._replay, self._step = model, replay, step
        self._kinds = by_kind(model)
        self._scenario: Scenario
        self._known: dict[frozenset[Element], bool] = {}

    def begin(self, scenarios: Sequence[Scenario]) -> mjx.Data | None:
        """Takes the first that blows up, and does not without any force. Returns its start."""
        for state, actions in scenarios:
            actions = [*actions, *[actions[-1]] * 2 * _MARGIN]
            rollout = self._run(Scenario(state, actions[:-_MARGIN]))
            if not rollout.fault:
                continue
            start, end = onset(rollout.speeds), len(rollout.speeds) - 1
            state = self._run(Scenario(state, actions[:start])).state
            self._scenario, self._known = Scenario(state, actions[start : end + _MARGIN]), {}
            if not self._fixes([]) and self._fixes(self._elements(self._kinds)):
                return physics_of(state)
        return None

    def removals(self) -> Iterator[tuple[str, bool]]:
        """Each kind of force, and whether the run is healthy without it."""
        return ((kind, self._fixes(elements)) for kind, elements in self._kinds.items())

    def candidates(self) -> Iterator[tuple[list[str], list[Element]]]:
        """The kinds whose removal fixes it, the likeliest first, with the elements that matter."""
        suspects = [kind for kind in _SUSPECTS if kind in self._kinds]
        alone = [[kind] for kind in suspects if self._fixes(self._kinds[kind])]
        for kinds in alone or [_needed(lambda x: self._fixes(self._elements(x)), suspects[::-1])]:
            yield kinds, _needed(self._fixes, self._elements(kinds))

    def names(self, elements: list[Element]) -> list[str]:
        """A geom is named with those that it meets: their removal fixes it in its place."""
        geoms = [name_of(self._model, x) for x in elements if x.group == "geom"]
        rest = [x for x in elements if x.group != "geom"]
        others = [x for x in self._kinds.get("contacts", ()) if x.group == "geom"]
        others, met = [x for x in others if x not in elements], []
        if geoms and self._fixes(rest + others):
            met = [
                name_of(self._model, x) for x in _needed(lambda x: self._fixes(rest + x), others)
            ]
        names = [name_of(self._model, x) for x in rest]
        if len(met) == 1:
            return names + [f"the contact between {met[0]} and {geom}" for geom in geoms]
        partners = f" with {' or '.join(met)}" if met else ""
        return names + [f"the contacts of {geom}{partners}" for geom in geoms]

    def _elements(self, kinds: Iterable[str]) -> list[Element]:
        return [element for kind in kinds for element in self._kinds[kind]]

    def _fixes(self, removed: list[Element]) -> bool:
        if (key := frozenset(removed)) not in self._known:
            self._known[key] = not self._run(self._scenario, removed).fault
        return self._known[key]

    def _run(self, scenario: Scenario, removed: Iterable[Element] = ()) -> Rollout:
        step = functools.partial(self._step, jax.device_put(masks_of(self._model, removed)))
        return self._replay.roll_out(step, scenario, ENV_FAULTS)


def _needed(fixes: Callable[[list[T]], bool], items: list[T]) -> list[T]:
    """Puts back as many of `items` as it can, by halves and the earliest first.

    The world's geoms are a model's first, so a foot is named before the floor.
    """
    needed, pending = list(items), [items]
    while pending:
        block = pending.pop()
        if fixes(fewer := [item for item in needed if item not in block]):
            needed = fewer
        elif len(block) > 1:
            pending += [block[len(block) // 2 :], block[: len(block) // 2]]
    return needed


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
        return contact_between(model, model.pair_geom1[element.id], model.pair_geom2[element.id])
    return label.format(owner and named(model, owner, element.id))
