"""Carries networks over to an env with other observation terms, by the terms' names."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.networks import Params
from surefoot.core.env import Shapes
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.trees import named_leaves
from surefoot.runs.checkpoints import Checkpoint

Terms = dict[str, list[Settings]]  # The fields of each `ObservationTerm`, by observation.
_Column = tuple[int, str, int]  # How many steps old it is, its term, and its place in that.


class Layout(NamedTuple):
    shapes: Shapes
    terms: Terms

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Layout":
        return cls(checkpoint.header.obs_shapes, checkpoint.header.observation_terms)

    def differing(self, other: "Layout") -> list[str]:
        """The observations that both have terms for, and not the same ones."""
        ours, theirs = (
            {key: [_identity(term) for term in terms] for key, terms in layout.terms.items()}
            for layout in (self, other)
        )
        return [key for key in ours if theirs.get(key, ours[key]) != ours[key]]

    def size(self, key: str) -> int:
        return (self.shapes[key] if isinstance(self.shapes, Mapping) else self.shapes)[-1]

    def columns(self, key: str) -> list[_Column]:
        latest = [(term["name"], i) for term in self.terms[key] for i in range(term["size"])]
        ages = reversed(range(self.size(key) // len(latest)))
        return [(age, *column) for age in ages for column in latest]

    def one_longer(self, key: str) -> Shapes:
        longer = (self.size(key) + 1,)
        return {**self.shapes, key: longer} if isinstance(self.shapes, Mapping) else longer


def require_same_terms(checkpoint: Checkpoint, now: Layout, keys: Collection[str]) -> None:
    before = Layout.of(checkpoint)
    if differing := [key for key in before.differing(now) if key in keys]:
        old, new = (", ".join(map(_identity, x.terms[differing[0]])) for x in (before, now))
        raise SurefootError(
            f"{checkpoint.path} was trained on the observation terms {old}, and this env has "
            f"{new}. To carry its policy over, start a new run with "
            f"--config.init_from={checkpoint.run}"
        )


def carried_over(
    source: Checkpoint, now: Layout, template: Callable[[Shapes], Params]
) -> Checkpoint:
    """The checkpoint with each input in its new place. New ones have no weight at first.

    `template` gives the parameters' shapes for an observation's, which shows where its inputs are.
    """
    before, arrays = Layout.of(source), source.arrays()
    for key in before.differing(now):
        wanted, longer = (named_leaves(template(x)) for x in (now.shapes, now.one_longer(key)))
        axes = {
            name: int(np.argmax(np.not_equal(np.shape(leaf), np.shape(longer[name]))))
            for name, leaf in wanted.items()
            if name in arrays and np.shape(leaf) != np.shape(longer[name])
        }
        kept = set(map(_identity, now.terms[key]))
        lost = [x for x in map(_identity, before.terms[key]) if x not in kept]
        if lost and any(not name.startswith("normalizer/") for name in axes):
            raise SurefootError(
                f"The networks in {source.path} read the term {lost[0]} of {key!r}, which this env "
                "lacks. Terms can be added or moved, but each keeps its name, size and scale."
            )
        places = {column: i for i, column in enumerate(before.columns(key))}
        order = np.array([places.get(column, -1) for column in now.columns(key)])
        for name, axis in axes.items():
            old = np.moveaxis(arrays[name], axis, -1)
            moved = np.where(order >= 0, old[..., order], _new_value(name, source.arrays()))
            # A Q-network's actions follow the observation.
            whole = np.concatenate([moved, old[..., len(places) :]], axis=-1, dtype=old.dtype)
            arrays[name] = np.moveaxis(whole, -1, axis)
    return dataclasses.replace(source, read_arrays=arrays.copy)


def _identity(term: Settings) -> str:
    return (
        f"{term['name']} ({term['size']}{'' if term['scale'] == 1 else ' x ' + str(term['scale'])})"
    )


def _new_value(name: str, arrays: Mapping[str, np.ndarray]) -> float:
    """A weight is 0, and the statistics are those of a mean of 0 and a variance of 1."""
    if name.startswith("normalizer/summed_variance"):  # Over the count, if it is a sum at all.
        std = arrays[name.replace("summed_variance", "std")]
        return float(np.median(arrays[name] / np.square(std)))
    return float(name.startswith("normalizer/std") or name.endswith(("._std", "._var")))
