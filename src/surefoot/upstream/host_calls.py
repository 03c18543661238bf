"""Calls from compiled code to Python."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree, batched_in_front
from surefoot.upstream.xla import varying_like


def call_when(
    due: jax.Array,
    callback: Callable[[PyTree], None],
    operands: PyTree,
    prepare: Callable[[PyTree], PyTree] = lambda operands: operands,
) -> None:
    """Hands `prepare(operands)` to `callback` as NumPy arrays, only if the scalar `due` holds."""

    def on_host(payload: PyTree) -> None:
        callback(jax.tree.map(np.asarray, payload))

    # A plain `vmap` would turn the condition into "always".
    @jax.custom_batching.sequential_vmap
    def call(due: jax.Array, operands: PyTree) -> None:
        jax.lax.cond(due, lambda: jax.debug.callback(on_host, prepare(operands)), lambda: None)

    call(due, jax.lax.stop_gradient(operands))


Rows = Mapping[str, np.ndarray]  # By name, with one flat row for each member of the batch.


class HostFunction(Protocol):
    """Hashable, and pure: JAX may skip or repeat a call."""

    @property
    def without_derivative(self) -> str:
        """The message for whoever differentiates it."""

    def compiled(self) -> Callable[[Rows, Rows], None]:
        """Makes what one place in a program calls with its inputs, and the results to fill."""


class _Call(NamedTuple):
    function: HostFunction
    inputs: tuple[str, ...]
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]  # Without the batch's axes.
    batch: tuple[int, ...] = ()

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.batch + x.shape, x.dtype) for _, x in self.results]


def call(
    function: HostFunction,
    inputs: Mapping[str, jax.Array],
    results: Mapping[str, jax.ShapeDtypeStruct],
) -> dict[str, jax.Array]:
    """Under `vmap`, there is still one call. No array may be empty."""
    arrays = [jnp.asarray(x) for x in inputs.values()]
    made = _primitive.bind(*arrays, call=_Call(function, tuple(inputs), tuple(results.items())))
    return dict(zip(results, functools.reduce(varying_like, arrays, made), strict=True))


def _on_host(call: _Call) -> Callable[[Sequence[Any], Sequence[Any]], None]:
    function, count = call.function.compiled(), math.prod(call.batch)
    names = [name for name, _ in call.results]

    def rows(names: Sequence[str], arrays: Sequence[Any]) -> Rows:
        return {k: np.asarray(x).reshape(count, -1) for k, x in zip(names, arrays, strict=True)}

    return lambda inputs, results: function(rows(call.inputs, inputs), rows(names, results))


def _in_place(*inputs: jax.Array, call: _Call) -> list[jax.Array]:
    fill = _on_host(call)
    return buffer_callback(lambda _, results, *given: fill(given, results), call.shapes)(*inputs)


def _with_copies(*inputs: jax.Array, call: _Call) -> list[jax.Array]:
    """NumPy cannot reach an accelerator's buffers."""
    fill = _on_host(call)

    def run(*given: jax.Array) -> list[np.ndarray]:
        results = [np.empty(x.shape, x.dtype) for x in call.shapes]
        fill(given, results)
        return results

    return jax.pure_callback(run, call.shapes, *inputs)


def _batched(
    inputs: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Call
) -> tuple[list[jax.Array], list[int]]:
    inputs = batched_in_front(inputs, axes)
    results = _primitive.bind(*inputs, call=call._replace(batch=(len(inputs[0]), *call.batch)))
    return results, [0] * len(results)


def _pruned(is_used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn: JaxprEqn = others[-1]  # JAX 0.12 passes one more argument before it.
    if not any(is_used):
        return [False] * len(eqn.invars), None
    call, used = eqn.params["call"], np.flatnonzero(is_used)
    call = call._replace(results=tuple(call.results[i] for i in used))
    outvars = [eqn.outvars[i] for i in used]
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params={"call": call})


def _refuse_derivative(*_: object, call: _Call) -> NoReturn:
    raise SurefootError(call.function.without_derivative)


_primitive = Primitive("surefoot_host_function")
_primitive.multiple_results = True
_primitive.def_impl(jax.jit(_primitive.bind, static_argnames="call"))
_primitive.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(x.shape, x.dtype) for x in call.shapes]
)
ad.primitive_jvps[_primitive] = _refuse_derivative
batching.primitive_batchers[_primitive] = _batched
partial_eval.dce_rules[_primitive] = _pruned
mlir.register_lowering(_primitive, mlir.lower_fun(_with_copies), cacheable=False)
mlir.register_lowering(_primitive, mlir.lower_fun(_in_place), platform="cpu", cacheable=False)
