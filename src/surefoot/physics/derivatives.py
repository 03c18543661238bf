"""Gives a function the derivatives of another."""

from collections.abc import Callable

import jax
from jax.typing import ArrayLike


def with_derivative_of(smooth: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Makes a replacement that keeps the original's values and takes `smooth`'s derivatives."""

    def replacement(original: Callable[..., jax.Array], *args: ArrayLike) -> jax.Array:
        fn = jax.custom_jvp(original)
        fn.defjvp(lambda primals, tangents: (fn(*primals), jax.jvp(smooth, primals, tangents)[1]))
        return fn(*args)

    return replacement
