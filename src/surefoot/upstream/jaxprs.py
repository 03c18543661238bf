"""The insides of jaxprs: sub-programs, loop layouts and source locations."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jaxlib
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.typing import ArrayLike

Program = Jaxpr | ClosedJaxpr

_JAX_FOLDERS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, jaxlib))
_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)


class Frame(NamedTuple):
    file: str
    line: int


def is_literal(atom: object) -> bool:
    return isinstance(atom, Literal)


def opened(program: Program) -> tuple[Jaxpr, list[jax.Array]]:
    """Returns a closed or open jaxpr's equations and constants."""
    return cast(Jaxpr, getattr(program, "jaxpr", program)), list(getattr(program, "consts", ()))


def called_program(eqn: JaxprEqn) -> Program | None:
    """The program of an equation that only calls one, or None."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")


def is_jax_function(program: Program) -> bool:
    """JAX caches its own functions' traces, so the locations in them are of some earlier call."""
    source = opened(program)[0].debug_info.func_src_info or ""
    return source.partition(" at ")[2].startswith(_JAX_FOLDERS)


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns how many operands are constants and how many are carried.

    The parameters that say so differ between JAX releases; the shapes do not.
    """
    body = opened(eqn.params["jaxpr"])[0]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carried, carried


def run(eqn: JaxprEqn, inputs: Sequence[ArrayLike]) -> list[jax.Array]:
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def call_stack(eqn: JaxprEqn) -> Hashable:
    return eqn.source_info.traceback


def frames(eqn: JaxprEqn) -> list[Frame]:
    """The call stack that made an equation, innermost first, without JAX's own frames."""
    traceback: Any = eqn.source_info.traceback
    return [
        Frame(frame.file_name, frame.line_num)
        for frame in (traceback.frames if traceback else ())
        if not frame.file_name.startswith(_JAX_FOLDERS)
    ]
