"""An identity whose backward pass can inspect and change each env's cotangents.

`jax.custom_vjp` would do, but it hides from JAX which of its values matter. Gradients would then be
computed for fields that no loss reads, and a NaN in one of those would look like a real one. It
would also rule out forward mode. So the tangents pass through a linear primitive instead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, mlir

from surefoot.core.trees import PyTree, batched_in_front
from surefoot.upstream.patching import private

T = TypeVar("T")
# Gets the cotangents, and how many of their leading axes index envs.
Filter = Callable[[list[jax.Array], int], list[jax.Array]]


def filter_cotangents(tree: T, rule: Filter) -> T:
    """Returns `tree` unchanged. In reverse mode, its cotangents pass through `rule` together."""
    leaves, structure = jax.tree.flatten(tree)
    traced = [
        i
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    for i, leaf in zip(traced, _identity(rule, [leaves[i] for i in traced]), strict=True):
        leaves[i] = leaf
    return jax.tree.unflatten(structure, leaves)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _identity(rule: Filter, values: list[jax.Array]) -> list[jax.Array]:
    return values


def _identity_jvp(rule: Filter, primals: PyTree, tangents: PyTree) -> PyTree:
    live = [t for t in tangents[0] if not isinstance(t, SymbolicZero) and t.size]
    passed = iter(_primitive().bind(*live, rule=rule, env_axes=0) if live else ())
    return primals[0], [
        t if isinstance(t, SymbolicZero) or not t.size else next(passed) for t in tangents[0]
    ]


def _transpose(
    cotangents: Sequence[jax.Array], *inputs: object, rule: Filter, env_axes: int
) -> list[jax.Array | None]:
    live = [c for c in cotangents if not isinstance(c, ad.Zero)]
    filtered = iter(rule(live, env_axes) if live else ())
    result = [None if isinstance(c, ad.Zero) else next(filtered) for c in cotangents]
    return [c if ad.is_undefined_primal(x) else None for c, x in zip(result, inputs, strict=True)]


def _batch(
    values: Sequence[jax.Array], axes: Sequence[int | None], *, rule: Filter, env_axes: int
) -> tuple[list[jax.Array], list[int]]:
    # A value that the envs share gets a copy for each, so that it too is filtered env by env.
    values = batched_in_front(values, axes)
    return _primitive().bind(*values, rule=rule, env_axes=env_axes + 1), [0] * len(values)


def _drop_unused(used: list[bool], *arguments: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = arguments[-1]  # jax 0.12 puts the inputs' liveness before it.

    def kept(variables: Sequence[T]) -> list[T]:
        return [v for v, is_used in zip(variables, used, strict=True) if is_used]

    if not any(used):
        return used, None
    return used, eqn.replace(invars=kept(eqn.invars), outvars=kept(eqn.outvars))


@functools.cache
def _primitive() -> Primitive:
    primitive = Primitive("surefoot_filter_cotangents")
    primitive.multiple_results = True
    primitive.def_impl(lambda *values, **_: list(values))
    primitive.def_abstract_eval(lambda *types, **_: list(types))
    mlir.register_lowering(primitive, lambda _context, *values, **_: list(values))
    ad.deflinear2(primitive, _transpose)
    private("jax.interpreters.batching:primitive_batchers", "gradients")[primitive] = _batch
    private("jax.interpreters.partial_eval:dce_rules", "gradients")[primitive] = _drop_unused
    return primitive


_identity.defjvp(_identity_jvp, symbolic_zeros=True)
