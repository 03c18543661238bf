"""Observation terms: one table gives an observation, its noise and its ONNX metadata."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from surefoot.core.errors import SurefootError, suggest
from surefoot.core.mirror import Reflection

POLICY_KEY = "state"  # Brax's default. A flat observation goes by this name too.
_OF_THE_CONTROLLER = ("last_action", "command", "clock")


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
        is_sensor: False for what a controller knows by itself, which `ObservationDelay` and
            `ObservationNoise` then leave alone. By default, that is a term named "last_action",
            "command" or "clock".
        mirror: what it becomes when left and right are swapped. That is a sign for each value, a
            pair of lists `(order, signs)` for `values[order] * signs`, or a name that a `Legged`
            env knows, such as "joints". Without one, the networks are not mirrored.
    """

    name: str
    size: int
    unit: str = ""
    frame: str = ""
    scale: float = 1.0
    noise: float = 0.0
    offset: float | Sequence[float] = 0.0
    meaning: str = ""
    is_sensor: bool | None = None
    mirror: str | Sequence[float] | Reflection | None = None


def terms_by_key(stated: object) -> dict[str, Sequence[ObservationTerm]]:
    """Of an env's `observation_terms`, unless it uses that name for something else."""
    entries = stated if isinstance(stated, Mapping) else {POLICY_KEY: stated}
    return {
        key: terms
        for key, terms in entries.items()
        if isinstance(terms, list | tuple) and terms and isinstance(terms[0], ObservationTerm)
    }


def is_sensed(term: ObservationTerm) -> bool:
    return term.name not in _OF_THE_CONTROLLER if term.is_sensor is None else term.is_sensor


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
