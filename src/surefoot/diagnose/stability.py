"""The gains that an integrator can follow, from the step's linearization about one pose.

Contacts and equalities only add inertia, so they are left out, and a range errs on the safe side.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.diagnose.forces import Element, name_of
from surefoot.upstream import stepping

MAX_DOFS = 100  # Each range takes some twenty eigenvalue problems.
_NEUTRAL = 1 + 1e-6  # Free motion has an eigenvalue of 1, which is computed only so closely.
_LEAST_FACTOR, _BISECTIONS = 1e-12, 20
_EULER, _RK4 = int(mujoco.mjtIntegrator.mjINT_EULER), int(mujoco.mjtIntegrator.mjINT_RK4)
_RK4_REACH = 2.785  # Along the negative real axis. Euler's is 2.


@dataclasses.dataclass(frozen=True)
class StableRange:
    """How far one parameter must change for the step to be stable.

    Attributes:
        element: such as "actuator 'knee'".
        parameter: "kp", "kd", "stiffness", "damping", "time constant" or one of `solref`'s.
        value: in the episode of the fault.
        limit: the nearest stable value, with the same parameter of the other elements at theirs.
        inertia: the effective inertia that the element moves, where that matters.
        together: neither a stiffness nor a damping is enough alone, so this limit needs the other.
    """

    element: str
    parameter: str
    value: float
    limit: float
    inertia: float | None = None
    together: bool = False

    def __str__(self) -> str:
        side = "up" if self.value > self.limit else "down"
        inertia = "" if self.inertia is None else f" (effective inertia {self.inertia:.3g})"
        return (
            f"{self.element}: {self.parameter} is {self.value:.6g}, and is stable {side} to "
            f"{_rounded(self.limit, side == 'up'):g}{inertia}"
        )


class _Gain(NamedTuple):
    """A force of `-value` times a length, or times its rate."""

    element: Element
    parameter: str
    value: float
    rows: np.ndarray  # The length's derivatives by the degrees of freedom.
    is_damping: bool
    is_implicit: bool = False

    def times(self, factor: float) -> "_Gain":
        return self._replace(value=self.value * factor)


_Judge = Callable[[list[_Gain]], bool]


def ranges(
    model: mujoco.MjModel,
    elements: Collection[Element],
    poses: Sequence[np.ndarray],
    ctrl: np.ndarray | None = None,
) -> list[StableRange]:
    """For the first of `poses` in which the gains of `elements` are out of range, if any."""
    found = [x for element in elements for x in _uncoupled_ranges(model, element)]
    for qpos in poses if model.nv <= MAX_DOFS else ():
        inertia, gains = _linearized(model, qpos, ctrl, elements)
        if coupled := _coupled_ranges(model, inertia, gains, elements):
            return found + coupled
    return found


def is_stable(model: mujoco.MjModel, qpos: np.ndarray, ctrl: np.ndarray | None = None) -> bool:
    return model.nv > MAX_DOFS or _is_stable(model, *_linearized(model, qpos, ctrl, ()))


def describe(model: mujoco.MjModel, found: Sequence[StableRange]) -> list[str]:
    """The ranges, under the conditions for which they hold."""
    integrator = stepping.integrator_name(model.opt.integrator)
    text = f"With a time step of {model.opt.timestep:.3g} and the {integrator} integrator"
    parameters = list(dict.fromkeys(x.parameter for x in found))
    if len(parameters) > 1 and any(x.together for x in found):
        text += ", if all of these change"
    elif len(found) > len(parameters):
        text += f", if every {' or every '.join(parameters)} here changes"
    return [f"{text}:", *(f"  {x}" for x in found)] if found else []


def _coupled_ranges(
    model: mujoco.MjModel, inertia: np.ndarray, gains: list[_Gain], elements: Collection[Element]
) -> list[StableRange]:
    own = [i for i, gain in enumerate(gains) if gain.element in elements]
    rest = [gain for gain in gains if gain.element not in elements]
    if own and not _is_stable(model, inertia, rest):  # Limits or contacts held these others back.
        stable: list[_Gain] = []
        for element in dict.fromkeys(gain.element for gain in rest):
            its = [i for i, gain in enumerate(gains) if gain.element == element]
            if _is_stable(model, inertia, more := stable + [gains[i] for i in its]):
                stable = more
            else:
                own = sorted(own + its)
    found = []
    for gain, limit, together in _limits(model, inertia, gains, own):
        mobility = gain.rows @ np.linalg.solve(inertia, gain.rows.T)
        effective = 1 / max(float(np.linalg.eigvalsh(mobility)[-1]), mujoco.mjMINVAL)
        name = name_of(model, gain.element)
        found.append(StableRange(name, gain.parameter, gain.value, limit, effective, together))
    return found


def _limits(
    model: mujoco.MjModel, inertia: np.ndarray, gains: list[_Gain], own: list[int]
) -> list[tuple[_Gain, float, bool]]:
    """For the stiffnesses or the dampings among `own`, or failing that for both together."""
    is_stable = functools.partial(_is_stable, model, inertia)
    if not own or is_stable(gains):
        return []
    apart = [[i for i in own if gains[i].is_damping == kind] for kind in (False, True)]
    for sets, together in ((apart, False), ([own], True)):
        found = []
        for indices in sets:
            chosen = [gains[i] for i in indices]
            rest = [gain for i, gain in enumerate(gains) if i not in indices]
            if chosen and is_stable(rest):
                pairs = zip(chosen, _lowered(is_stable, rest, chosen), strict=True)
                found += [(a, max(b.value, 0.0), together) for a, b in pairs if a.value != b.value]
        if found:
            return found
    return []


def _lowered(is_stable: _Judge, rest: list[_Gain], chosen: list[_Gain]) -> list[_Gain]:
    """Each element to its own limit, and then all alike, for where they move the same mass."""
    factors = {
        element: _largest_factor(is_stable, rest, [x for x in chosen if x.element == element])
        for element in {gain.element for gain in chosen}
    }
    alone = [gain.times(factors[gain.element]) for gain in chosen]
    shared = _largest_factor(is_stable, rest, alone)
    return [gain.times(shared) for gain in alone]


def _largest_factor(is_stable: _Judge, rest: list[_Gain], chosen: list[_Gain]) -> float:
    if is_stable(rest + chosen):
        return 1.0
    low, high = _LEAST_FACTOR, 1.0
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        holds = is_stable(rest + [gain.times(middle) for gain in chosen])
        low, high = (middle, high) if holds else (low, middle)
    return low


def _is_stable(model: mujoco.MjModel, inertia: np.ndarray, gains: list[_Gain]) -> bool:
    h, one = model.opt.timestep, np.eye(len(inertia))
    stiffness, damping, implicit = np.zeros((3, *one.shape))
    for gain in gains:
        matrix = gain.value * gain.rows.T @ gain.rows
        (damping if gain.is_damping else stiffness)[...] += matrix
        implicit += gain.is_implicit * matrix
    try:
        # The change in one step of h * qvel, for each of qpos and h * qvel.
        push = -np.linalg.solve(inertia + h * implicit, np.hstack([h**2 * stiffness, h * damping]))
        speed = np.hstack([0 * one, one])
        if model.opt.integrator == _RK4:
            rates = np.vstack([speed, push])
            step = sum(np.linalg.matrix_power(rates, n) / math.factorial(n) for n in range(5))
        else:  # The position moves with the new velocity.
            step = np.vstack([np.hstack([one, one]) + push, speed + push])
        return bool(np.abs(np.linalg.eigvals(step)).max() <= _NEUTRAL)
    except np.linalg.LinAlgError:  # No mass, or a parameter that is not finite.
        return False


def _linearized(
    model: mujoco.MjModel, qpos: np.ndarray, ctrl: np.ndarray | None, suspects: Collection[Element]
) -> tuple[np.ndarray, list[_Gain]]:
    model = copy.copy(model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    mujoco.mj_tendon(model, data)
    mujoco.mj_makeM(model, data)
    mujoco.mj_transmission(model, data)
    inertia = np.zeros((model.nv, model.nv))
    mujoco.mj_fullM(model, data, inertia)
    gains = [*_actuator_gains(model, data, ctrl), *_passive_gains(model, data)]
    # A force with a limit can chatter, but not grow.
    gains = [x for x in gains if x.element in suspects or not _is_limited(model, x.element)]
    return inertia, [gain for gain in gains if gain.value]


def _actuator_gains(
    model: mujoco.MjModel, data: mujoco.MjData, ctrl: np.ndarray | None
) -> Iterator[_Gain]:
    if _is_off(model, "ACTUATION"):
        return
    moments = np.zeros((model.nu, model.nv))
    sparsity = (data.moment_rownnz, data.moment_rowadr, data.moment_colind)
    mujoco.mju_sparse2dense(moments, data.actuator_moment, *sparsity)
    for i in range(model.nu):
        gains = np.zeros(2)
        if model.actuator_biastype[i] == int(mujoco.mjtBias.mjBIAS_AFFINE):
            gains -= model.actuator_biasprm[i, 1:3]
        if model.actuator_gaintype[i] == int(mujoco.mjtGain.mjGAIN_AFFINE) and ctrl is not None:
            limits = model.actuator_ctrlrange[i] if model.actuator_ctrllimited[i] else (None, None)
            gains -= model.actuator_gainprm[i, 1:3] * np.clip(ctrl[i], *limits)
        element, rows = Element("actuator", i), moments[i : i + 1]
        yield _Gain(element, "kp", float(gains[0]), rows, False)
        yield _Gain(element, "kd", float(gains[1]), rows, True, _is_implicit(model))


def _passive_gains(model: mujoco.MjModel, data: mujoco.MjData) -> Iterator[_Gain]:
    dofs, tendons = np.eye(model.nv), np.zeros((model.ntendon, model.nv))
    sparsity = (model.ten_J_rownnz, model.ten_J_rowadr, model.ten_J_colind)
    mujoco.mju_sparse2dense(tendons, data.ten_J, *sparsity)
    if not _is_off(model, "SPRING"):
        for i, value in enumerate(model.jnt_stiffness.tolist()):
            yield _Gain(
                Element("joint spring", i), "stiffness", value, dofs[model.dof_jntid == i], False
            )
        for i, value in enumerate(model.tendon_stiffness.tolist()):
            yield _Gain(Element("tendon spring", i), "stiffness", value, tendons[i : i + 1], False)
    if not _is_off(model, "DAMPER"):
        implicit = _is_implicit(model)
        of_joints = implicit or (model.opt.integrator == _EULER and not _is_off(model, "EULERDAMP"))
        for i, value in enumerate(model.dof_damping.tolist()):
            element = Element("joint damper", int(model.dof_jntid[i]))
            yield _Gain(element, "damping", value, dofs[i : i + 1], True, of_joints)
        for i, value in enumerate(model.tendon_damping.tolist()):
            element = Element("tendon damper", i)
            yield _Gain(element, "damping", value, tendons[i : i + 1], True, implicit)


def _uncoupled_ranges(model: mujoco.MjModel, element: Element) -> Iterator[StableRange]:
    """Of an activation's filter and of an equality, whose dynamics ignore the inertia."""
    name, (group, index) = name_of(model, element), element
    if group == "actuator" and model.actuator_dyntype[index] == int(mujoco.mjtDyn.mjDYN_FILTER):
        least = model.opt.timestep / (_RK4_REACH if model.opt.integrator == _RK4 else 2)
        if (value := float(model.actuator_dynprm[index, 0])) < least:
            yield StableRange(name, "time constant", value, least)
    if group == "equality" and (model.eq_solref[index] <= 0).all():
        # The solver gives a constraint at most the acceleration that it asks for.
        scale, row = np.array([[model.eq_solimp[index, 1]]]), np.eye(1)
        gains = [
            _Gain(element, f"solref's {parameter}", -float(value), row, parameter == "damping")
            for parameter, value in zip(
                ("stiffness", "damping"), model.eq_solref[index], strict=True
            )
        ]
        for gain, limit, together in _limits(model, scale, gains, [0, 1]):
            yield StableRange(name, gain.parameter, gain.value, limit, None, together)


def _is_limited(model: mujoco.MjModel, element: Element) -> bool:
    if element.group != "actuator":
        return False
    drives_joint = model.actuator_trntype[element.id] == int(mujoco.mjtTrn.mjTRN_JOINT)
    return bool(
        model.actuator_forcelimited[element.id]
        or (drives_joint and model.jnt_actfrclimited[model.actuator_trnid[element.id, 0]])
    )


def _is_implicit(model: mujoco.MjModel) -> bool:
    return model.opt.integrator not in (_EULER, _RK4)


def _is_off(model: mujoco.MjModel, flag: str) -> bool:
    return bool(model.opt.disableflags & int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}")))


def _rounded(value: float, down: bool) -> float:
    """To three digits, on the stable side."""
    if not value:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return unit * (math.floor(value / unit) if down else math.ceil(value / unit))
