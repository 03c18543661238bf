"""Finds the forces that cause a blow-up, by running it again without them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.core.env import physics_of
from surefoot.core.trees import T
from surefoot.diagnose import forces, onset, stability
from surefoot.diagnose.forces import Element
from surefoot.diagnose.replay import Follower, Scene

_MARGIN = 50  # Steps past the fault, in which a growth that was only slowed will show.
_NAMED = 8
# Where several kinds cure it and no gain is out of range. Those at the end only lead to trouble.
_SUSPECTS = (
    *("applied forces", "equalities", "contacts", "limits", "friction loss", "fluid forces"),
    *("actuators", "springs and dampers", "gravity"),
)


class Removal(NamedTuple):
    kind: str  # Of force.
    cures: bool


@dataclasses.dataclass(frozen=True)
class Culprit:
    """The forces that cause a blow-up.

    Attributes:
        kinds: such as "actuators". Several, if no one kind's removal cures it.
        elements: a set whose removal cures it, and of which each is needed for that.
        ranges: how far their gains must change, where that is known.
        conditions: the time step and the integrator that those hold for.
    """

    kinds: list[str]
    elements: list[str]
    ranges: list[stability.StableRange]
    conditions: str

    def range_lines(self) -> list[str]:
        return [self.conditions, *(f"  {x}" for x in self.ranges)] if self.ranges else []

    def in_short(self) -> str:
        return f"the {' and the '.join(self.kinds)} ({self._names()})"

    def __str__(self) -> str:
        kinds = " and the ".join(self.kinds)
        return f"The cause is the {kinds}: it is healthy without {self._names()}."

    def _names(self) -> str:
        more = len(self.elements) - _NAMED
        return ", ".join(self.elements[:_NAMED]) + (f" and {more} more" if more > 0 else "")


class Ablation:
    """Runs one blow-up without chosen elements, from the step at which it began to grow.

    Later, the state is too wild to recover. Earlier, a removal could cure it by luck, as when a
    robot without actuators never reaches the wall.
    """

    def __init__(self, model: mujoco.MjModel, follow: Follower) -> None:
        self._model, self._follow = model, follow
        self._kinds = forces.by_kind(model)
        self._scene: Scene
        self._known: dict[frozenset[Element], bool] = {}

    def begin(self, scenes: Sequence[Scene]) -> bool:
        """Settles on the first scene that blows up, and does not without any force."""
        nothing = forces.masks_of(self._model, ())
        for state, actions in scenes:
            actions = [*actions, *[actions[-1]] * _MARGIN]
            trace = self._follow(Scene(state, actions), nothing)
            if not trace.fault:
                continue
            start, end = onset.find(trace.sizes).start, len(trace.sizes) - 1
            state = self._follow(Scene(state, actions[:start]), nothing).state
            actions += [actions[-1]] * _MARGIN
            self._scene, self._known = Scene(state, actions[start : end + _MARGIN]), {}
            if not self._cures([]) and self._cures(self._elements(list(self._kinds))):
                return True
        return False

    def removals(self) -> Iterator[Removal]:
        for kind, elements in self._kinds.items():
            yield Removal(kind, self._cures(elements))

    def culprit(self, recorded: dict[str, np.ndarray]) -> Culprit:
        """`recorded` is what the failing step handed to the physics."""
        suspects = [kind for kind in _SUSPECTS if kind in self._kinds]
        curing = [[kind] for kind in suspects if self._cures(self._kinds[kind])]
        if not curing:
            curing = [_needed(lambda kinds: self._cures(self._elements(kinds)), suspects[::-1])]
        data = physics_of(self._scene.state)
        poses = [np.asarray(data.qpos), recorded["qpos"]]
        found = []
        for kinds in curing:
            elements = _needed(self._cures, self._elements(kinds))
            ranges = stability.ranges(self._model, elements, poses, recorded["ctrl"])
            found.append((kinds, elements, ranges))
        kinds, elements, ranges = max(found, key=lambda candidate: bool(candidate[2]))
        names = forces.names_of(self._model, elements, self._touched(elements))
        return Culprit(kinds, names, ranges, stability.heading(self._model, ranges))

    def _touched(self, elements: list[Element]) -> list[Element]:
        """The other geoms whose removal cures it, in the place of those among `elements`."""
        rest = [x for x in elements if x.group != "geom"]
        others = [x for x in self._kinds.get("contacts", ()) if x.group == "geom"]
        others = [x for x in others if x not in elements]
        if rest == elements or not self._cures(rest + others):
            return []
        return _needed(lambda geoms: self._cures(rest + geoms), others)

    def _elements(self, kinds: list[str]) -> list[Element]:
        return [element for kind in kinds for element in self._kinds[kind]]

    def _cures(self, removed: list[Element]) -> bool:
        if (key := frozenset(removed)) not in self._known:
            trace = self._follow(self._scene, forces.masks_of(self._model, removed))
            self._known[key] = not trace.fault
        return self._known[key]


def _needed(cures: Callable[[list[T]], bool], items: list[T]) -> list[T]:
    """Puts back as many of `items` as it can, by halves and the earliest first.

    The world's geoms are a model's first, so a foot is named before the floor.
    """
    needed, pending = list(items), [items]
    while pending:
        block = pending.pop()
        if cures(fewer := [item for item in needed if item not in block]):
            needed = fewer
        elif len(block) > 1:
            pending += [block[len(block) // 2 :], block[: len(block) // 2]]
    return needed
