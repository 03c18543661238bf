"""Observation terms: one table gives an observation, its noise and its ONNX metadata."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from surefoot.core.errors import SurefootError, suggest


@dataclasses.dataclass(frozen=True)
class ObservationTerm:
    """A part of an observation, which holds `(reading + noise - offset) * scale`.

    An env lists its terms, in order, as its attribute `observation_terms`. Where the observation
    is a dict, that is a dict of such lists.

    Attributes:
        name: `init_from` matches terms by it, and `examples/deploy.py` chooses the sensor by it.
        size: how many values.
        unit: of the reading, such as "rad/s".
        frame: whose axes it is in, such as a body's name.
        scale: one number.
        noise: a standard deviation, in the reading's unit.
        offset: one number, or one for each value.
        meaning: whatever else a controller must know in order to fill it.
    """

    name: str
    size: int
    unit: str = ""
    frame: str = ""
    scale: float = 1.0
    noise: float = 0.0
    offset: float | Sequence[float] = 0.0
    meaning: str = ""


def observe(
    terms: Sequence[ObservationTerm],
    readings: Mapping[str, ArrayLike],
    key: jax.Array | None = None,
) -> jax.Array:
    """Joins the readings that `terms` name into one observation. With a key, it is noisy."""
    for term in terms:
        if term.name not in readings:
            raise SurefootError(
                f"The observation term {term.name!r} has no reading. {suggest(term.name, readings)}"
            )
        if (size := jnp.size(readings[term.name])) != term.size:
            raise SurefootError(
                f"The observation term {term.name!r} has size {term.size}, and its reading {size}."
            )
    values = jnp.concatenate([jnp.ravel(readings[term.name]) for term in terms], dtype=float)

    def each(field: str) -> jax.Array:
        parts = [np.broadcast_to(getattr(term, field), term.size) for term in terms]
        return jnp.asarray(np.concatenate(parts), values.dtype)

    if key is not None:
        values += each("noise") * jax.random.normal(key, values.shape, values.dtype)
    return (values - each("offset")) * each("scale")
