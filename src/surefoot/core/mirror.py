"""The left-right mirror of an env's actions and observations."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np

from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings

Array = TypeVar("Array", np.ndarray, jax.Array)


class NoMirror(SurefootError):
    """Its message says why."""


class Reflection(NamedTuple):
    """The mirror image of a vector `x` is `x[order] * signs`."""

    order: list[int]
    signs: list[float]

    @classmethod
    def in_place(cls, signs: Sequence[float]) -> Self:
        return cls(list(range(len(signs))), [float(x) for x in signs])

    def of(self, x: Array) -> Array:
        return x[..., np.array(self.order)] * np.array(self.signs, np.float32)


class Mirror(NamedTuple):
    """Of the action, and of each observation term that has one, by its name."""

    action: Reflection
    terms: dict[str, Reflection]

    @classmethod
    def from_json(cls, stored: Settings) -> Self:
        try:
            terms = {name: Reflection(*x) for name, x in stored["terms"].items()}
            return cls(Reflection(*stored["action"]), terms)
        except (LookupError, TypeError, AttributeError) as error:
            raise SurefootError("The checkpoint's mirror is damaged. Use another one.") from error

    def of_observation(self, terms: Sequence[Settings], size: int) -> Reflection:
        """A history repeats the terms. One with no reflection is zero in the image."""
        order: list[int] = []
        signs: list[float] = []
        while len(order) < size:
            for term in terms:
                own = self.terms.get(term["name"], Reflection.in_place([0] * term["size"]))
                order += [len(order) + i for i in own.order]
                signs += own.signs
        return Reflection(order, signs)


class CheckedMirror(NamedTuple):
    """A mirror, whether the env's physics and rewards respect it, and what showed that."""

    mirror: Mirror
    holds: bool
    finding: str
