"""Finds the operation and the source line that made a bad number.

A traced function is run one operation at a time, and each bad element carries the identity of the
operation that made it. A NaN that is masked later takes its identity with it, so it is not blamed.
"""

import dataclasses
import functools
import linecache
import sysconfig
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of
from surefoot.core.trees import PyTree, is_float
from surefoot.faults.detection import Bounds, Fault, flag, unhealthy, watched
from surefoot.upstream import envs, jaxprs, stepping

Inputs = tuple[PyTree, ...]  # A key for an env's `reset`, or a state and an action for its `step`.
_Entry = tuple[Fault, str]  # Of a state.

# These only move elements about, so the same operation moves their identities.
_MOVES = {
    *("broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("pad", "reshape", "rev", "scatter", "select_n", "slice", "split", "squeeze", "stack"),
    *("transpose", "unstack"),
}
_MIXES = {"dot_general", "cholesky", "triangular_solve", "custom_linear_solve", "cumsum", "while"}
_PHYSICS = "mjx_step"
_LIBRARIES = (
    sysconfig.get_path("purelib"),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parent),
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a bad number was made.

    Attributes:
        operation: JAX's name for it, such as "sqrt", or "div in norm".
        file, line, code: the innermost source line outside JAX.
        caller: where that line is in an installed library, the "file:line" of yours that led to it.
        backward: whether it was made while taking a derivative.
    """

    operation: str
    file: str
    line: int
    code: str
    caller: str | None = None
    backward: bool = False

    @property
    def in_library(self) -> bool:
        return self.file.startswith(_LIBRARIES)

    def __str__(self) -> str:
        via = f", called from {self.caller}" if self.caller else ""
        return f"`{self.operation}` at {self.file}:{self.line}{via}: {self.code}"


def origin_of_value(
    fn: Callable[..., PyTree], *args: PyTree, bound: float = np.inf
) -> Origin | None:
    """Explains the first output of `fn(*args)` that is not finite or is beyond `bound`."""
    program = jax.make_jaxpr(fn)(*args)
    tracker = _Tracker(bound)
    for output in tracker.run(program, [_Value(x, None) for x in jax.tree.leaves(args)], None):
        if output.origins is not None:
            return tracker.origins[abs(_strongest(output.origins)) - 1]
    return None


def explain_gradient(fn: Callable[..., PyTree], *args: PyTree) -> Origin | None:
    """Names what makes the gradient of `fn(*args)` in its first argument NaN or infinite.

    The outputs of `fn` are summed. Returns None if the gradient is finite.
    """

    def total(*args: PyTree) -> ArrayLike:
        return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(fn(*args)) if is_float(leaf))

    # Traced first, so that each operation of the derivative has the call stack of the original.
    origin = origin_of_value(jax.grad(jax.jit(total), allow_int=True), *args)
    return origin and dataclasses.replace(origin, backward=True)


def of_bad_entry(env: Env, inputs: Inputs, bounds: Bounds) -> tuple[str, Origin | None]:
    """Names the first bad entry of the state that `inputs` lead to, and the code that made it."""
    entries = _entries(env, jax.jit(functools.partial(_run, env))(*inputs))
    if not (bad := [key for key, value in entries.items() if flag(key[0], value, bounds)]):
        return "state", None
    # Bad controls spoil everything after them, so they come first.
    source, name = entry = min(bad, key=lambda key: key[0] != Fault.CTRL)
    bound = bounds.of(source) if np.isfinite(entries[entry]).all() else np.inf
    return name, _in_env(env, inputs, lambda state: _entries(env, state)[entry], bound)


def of_growth(env: Env, inputs: Inputs, fast: float) -> tuple[str, Origin | None]:
    """Names the entry that grows in a step, and the code that took it beyond its last size."""

    def sizes(state: State) -> dict[_Entry, float]:
        entries = _entries(env, state).items()
        return {key: float(np.abs(np.asarray(x, float)).max(initial=0)) for key, x in entries}

    before = sizes(inputs[0])
    if isinstance(physics_of(inputs[0]), mjx.Data):
        entry = (Fault.QVEL, "qvel")
        bound = max(1.05 * before[entry], fast)
    else:
        after = sizes(jax.jit(functools.partial(_run, env))(*inputs))
        entry = max((key for key in after if key[0] == Fault.OBS), key=after.__getitem__)
        # An observation only shows a state that grows, and the physics is listed first.
        factor = after[entry] / max(before[entry], 1e-30)
        entry = next((x for x in after if after[x] > factor**0.5 * before[x] > 0), entry)
        bound = (before[entry] * after[entry]) ** 0.5
    return entry[1], _in_env(env, inputs, lambda state: _entries(env, state)[entry], bound)


def of_stale_field(env: Env, key: jax.Array, steps: Sequence[Inputs], name: str) -> Origin | None:
    """For a bad field of the physics that one of these steps, or the reset, left unchecked."""

    def field(state: State) -> jax.Array:
        return getattr(physics_of(state), name)

    healthy = [inputs for inputs in steps if np.isfinite(field(inputs[0])).all()]
    return _in_env(env, healthy[-1] if healthy else (key,), field, np.inf)


def _in_env(
    env: Env, inputs: Inputs, select: Callable[[State], jax.Array], bound: float
) -> Origin | None:
    with stepping.around("step", as_one_operation):
        return origin_of_value(lambda *x: select(_run(env, *x)), *inputs, bound=bound)


def _run(env: Env, *inputs: PyTree) -> State:
    return env.reset(*inputs) if len(inputs) == 1 else env.step(*inputs)


def _entries(env: Env, state: State) -> dict[_Entry, jax.Array]:
    return {
        (source, name + jax.tree_util.keystr(path)): leaf
        for source, name, value in watched(state, envs.traits_of(env))
        for path, leaf in jax.tree.leaves_with_path(value)
        if is_float(leaf)
    }


def as_one_operation(step: stepping.PhysicsFn, model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """A hook on `mjx.step`, for when the physics is known not to be the cause."""

    def mjx_step(data: mjx.Data) -> mjx.Data:
        return step(model, data)

    return jax.jit(mjx_step)(data)


class _Value(NamedTuple):
    array: Any
    # None if healthy. Otherwise, for each element: 0, or an origin's number from 1. It is negative
    # for a constant such as a clip's infinite limit, which is to blame only if nothing else is.
    origins: np.ndarray | None


class _Tracker:
    def __init__(self, bound: float) -> None:
        self._bound = bound
        self.origins: list[Origin | None] = []
        self._written_as: dict[Hashable, str] = {}  # The first operation with each call stack.

    def run(
        self, program: jaxprs.Program, inputs: list[_Value], within: JaxprEqn | None
    ) -> list[_Value]:
        """`within` is the call of a JAX function that this program implements, if any."""
        jaxpr, constants = jaxprs.opened(program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {v: _Value(x, None) for v, x in zip(jaxpr.constvars, constants, strict=True)}

        def read(atom: Any) -> _Value:
            return _Value(atom.val, None) if jaxprs.is_literal(atom) else values[atom]

        for eqn in jaxpr.eqns:
            outputs = self._equation(eqn, [read(atom) for atom in eqn.invars], within)
            values |= zip(eqn.outvars, outputs, strict=True)
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(
        self, eqn: JaxprEqn, inputs: list[_Value], within: JaxprEqn | None
    ) -> list[_Value]:
        name = eqn.primitive.name
        program = jaxprs.called_program(eqn)
        if program is not None and eqn.params.get("name") != _PHYSICS:
            is_outermost = within is None and name == "jit" and jaxprs.is_jax_function(program)
            return self.run(program, inputs, eqn if is_outermost else within)
        if name == "cond":
            return self.run(eqn.params["branches"][int(inputs[0].array)], inputs[1:], within)

        moves = name in _MOVES or name == "convert_element_type"
        if not moves:
            self._written_as.setdefault(jaxprs.call_stack(eqn), eqn.params.get("name") or name)
        arrays = jaxprs.run(eqn, [value.array for value in inputs])
        masks = [self._bad(array) for array in arrays]
        if all(mask is None for mask in masks):
            return [_Value(array, None) for array in arrays]
        if name == "scan":  # Only now is it worth looking inside.
            return self._scan(eqn, inputs, within)

        inherited = _inherited(eqn, inputs, arrays)
        outputs = []
        for array, mask, origins in zip(arrays, masks, inherited, strict=True):
            if mask is not None:
                # Arithmetic that turns a constant infinity into NaN is itself the cause.
                computes = not moves and eqn.params.get("name") != _PHYSICS
                own = (origins == 0) | ((origins < 0) & computes & np.isnan(array))
                if (own & mask).any():
                    is_constant = moves and not np.isnan(array).any()
                    number = self._new_origin(eqn, within) * (-1 if is_constant else 1)
                    origins = np.where(own, number, origins)
            outputs.append(_Value(array, None if mask is None else np.where(mask, origins, 0)))
        return outputs

    def _scan(self, eqn: JaxprEqn, inputs: list[_Value], within: JaxprEqn | None) -> list[_Value]:
        fixed, carried = jaxprs.scan_layout(eqn)
        carry, stacked = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        steps = range(eqn.params["length"])
        results = {}
        for i in reversed(steps) if eqn.params["reverse"] else steps:
            rows = [
                _Value(x.array[i], None if x.origins is None else x.origins[i]) for x in stacked
            ]
            outputs = self.run(eqn.params["jaxpr"], [*inputs[:fixed], *carry, *rows], within)
            carry, results[i] = outputs[:carried], outputs[carried:]
        columns = zip(*(results[i] for i in steps), strict=True)
        return [*carry, *map(_stacked, columns)]

    def _bad(self, array: jax.Array) -> np.ndarray | None:
        if not is_float(array):
            return None
        mask = unhealthy(np.asarray(array), self._bound)
        return mask if mask.any() else None

    def _new_origin(self, eqn: JaxprEqn, within: JaxprEqn | None) -> int:
        if eqn.params.get("name") == _PHYSICS:  # It was handed a value that no operation made.
            self.origins.append(None)
            return len(self.origins)
        operation = self._written_as.get(jaxprs.call_stack(eqn), eqn.primitive.name)
        if within is not None:
            function = within.params["name"].lstrip("_")
            operation = (
                function if operation in (*_MOVES, function) else f"{operation} in {function}"
            )
        frames = jaxprs.frames(within or eqn) or [jaxprs.Frame("<unknown>", 0)]
        own = [frame for frame in frames if not frame.file.startswith(_LIBRARIES)]
        caller = f"{own[0].file}:{own[0].line}" if own and own[0] != frames[0] else None
        code = linecache.getline(*frames[0]).strip()
        self.origins.append(Origin(operation, *frames[0], code, caller))
        return len(self.origins)


def _inherited(eqn: JaxprEqn, inputs: list[_Value], outputs: list[jax.Array]) -> list[np.ndarray]:
    """For each element of each output, the origin that reaches it from the inputs."""
    tainted = [value.origins for value in inputs if value.origins is not None]
    if not tainted:
        return [np.zeros(np.shape(output), int) for output in outputs]
    name = eqn.primitive.name
    if name in _MOVES:
        labels = [
            jnp.asarray(_dense(x), jax.typeof(x.array).dtype) if is_float(x.array) else x.array
            for x in inputs
        ]
        return [np.nan_to_num(np.asarray(x)).astype(int) for x in jaxprs.run(eqn, labels)]
    shape = np.shape(outputs[0])
    is_elementwise = len(outputs) == 1 and name not in _MIXES
    if is_elementwise and all(np.shape(x.array) in (shape, ()) for x in inputs):
        merged = functools.reduce(lambda a, b: np.where((a > 0) | (b == 0), a, b), tainted)
        return [np.broadcast_to(merged, shape)]
    strongest = _strongest(np.concatenate([origins.ravel() for origins in tainted]))
    return [np.full(np.shape(output), strongest) for output in outputs]


def _strongest(origins: np.ndarray) -> int:
    """The earliest operation among them, or failing that a constant."""
    return int(origins[origins > 0].min() if (origins > 0).any() else origins.min())


def _dense(value: _Value) -> np.ndarray:
    return np.zeros(np.shape(value.array), int) if value.origins is None else value.origins


def _stacked(column: tuple[_Value, ...]) -> _Value:
    origins = np.stack([_dense(value) for value in column])
    return _Value(jnp.stack([value.array for value in column]), origins if origins.any() else None)
