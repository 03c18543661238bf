"""What an env is like, over all its layers. A wrapper works this out once, when it is made."""

import dataclasses
from collections.abc import Iterable
from typing import Self, cast

from surefoot.core.env import Curriculum, Env
from surefoot.core.info import BRAX_KEYS, InfoKey, Lifetime
from surefoot.upstream import envs

_BATCHING_WRAPPERS = {"VmapWrapper", *envs.RANDOMIZING_WRAPPERS}


@dataclasses.dataclass(frozen=True)
class Traits:
    """Of one layer and all beneath it.

    Attributes:
        is_batched: whether its keys, states and actions have an env axis.
        uses_warp: whether its physics runs on Warp.
        curriculum: the outermost layer that defines the `reset_from` hook.
        info_keys: the `info` entries that Brax and the layers declare.
    """

    is_batched: bool = False
    uses_warp: bool = False
    curriculum: Curriculum | None = None
    info_keys: tuple[InfoKey, ...] = BRAX_KEYS

    def around(self, layer: Env, declared: Iterable[InfoKey] = ()) -> Self:
        """The traits with one more layer outside."""
        cls = type(layer)
        batches = cls.__name__ in _BATCHING_WRAPPERS or getattr(cls, "batches", False)
        return dataclasses.replace(
            self,
            is_batched=self.is_batched or batches,
            curriculum=cast(Curriculum, layer) if hasattr(cls, "reset_from") else self.curriculum,
            info_keys=(*self.info_keys, *declared),
        )

    @property
    def outliving_reset(self) -> frozenset[str]:
        """The entries of a step or of an env: all that are not part of the episode's state."""
        return frozenset(x.name for x in self.info_keys if x.lifetime != Lifetime.EPISODE)

    @property
    def restarting_at_zero(self) -> frozenset[str]:
        return frozenset(x.name for x in self.info_keys if x.restarts_at_zero)

    @property
    def identifying_start(self) -> frozenset[str]:
        return frozenset(x.name for x in self.info_keys if x.identifies_start)


def traits_of(env: Env) -> Traits:
    """Looks only at the layers outside the first that knows its own."""
    unknown = []
    for layer in envs.layers(env):
        if isinstance(traits := envs.attributes_of(layer).get("_traits"), Traits):
            break
        unknown.append(layer)
    else:
        traits = Traits(uses_warp=envs.uses_warp(env))
    for layer in reversed(unknown):
        traits = traits.around(layer)
    return traits
