"""Moves arrays between JAX and the library that a trainer is written in."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.errors import SurefootError, optional
from surefoot.core.trees import PyTree

if TYPE_CHECKING:
    import torch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A tree in few arrays, since each costs a call to cross.

    The leaves with one number for each env, of which there are dozens, are stacked by dtype.
    """

    stacks: dict[str, jax.Array]
    others: list[jax.Array]
    homes: tuple[str | None, ...] = dataclasses.field(metadata={"static": True})
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        homes = tuple(leaf.dtype.name if leaf.ndim == 1 else None for leaf in leaves)
        groups = collections.defaultdict(list)
        for home, leaf in zip(homes, leaves, strict=True):
            groups[home].append(leaf)
        stacks = {home: jnp.stack(group) for home, group in groups.items() if home}
        return cls(stacks, groups[None], homes, structure)

    def unpacked(self, convert: Callable[[Self], Self]) -> PyTree:
        """The tree, as views of the arrays that `convert` puts in the place of JAX's."""
        own = convert(self)
        rows: dict[str | None, Iterator[object]] = {k: iter(x) for k, x in own.stacks.items()}
        rows[None] = iter(own.others)
        return jax.tree.unflatten(self.structure, [next(rows[home]) for home in self.homes])


def to_numpy(tree: PyTree) -> PyTree:
    """Copies, because what JAX lends is read-only, and Gymnasium's wrappers write in place."""
    return jax.tree.map(np.array, jax.device_get(tree))


class TorchBridge:
    """Shares buffers by DLPack. On a GPU the two libraries' streams wait, and the host does not.

    Attributes:
        device: torch's name for the envs' device.
    """

    def __init__(self, device: jax.Device) -> None:
        self._torch = optional("torch", "torch")
        if device.platform != "cpu" and not self._torch.cuda.is_available():
            raise SurefootError(
                f"The envs are on {device}, which this build of torch cannot use. Install one "
                'with CUDA, or pass device="cpu".'
            )
        self.device: torch.device = self._torch.from_dlpack(jnp.zeros(1, device=device)).device
        # XLA reuses a freed buffer at once, while a kernel of torch's may have yet to read it. Two
        # steps on, an action has ordered XLA's stream behind that kernel.
        self._lent: collections.deque[PyTree] = collections.deque(maxlen=2)

    def to_torch(self, tree: PyTree) -> PyTree:
        self._lent.append(tree)
        return jax.tree.map(self._torch.from_dlpack, tree)

    def to_jax(self, value: torch.Tensor | np.ndarray) -> jax.Array | np.ndarray:
        if not isinstance(value, self._torch.Tensor):
            return value
        # Torch lends only from its current GPU, and -1 leaves that as it is.
        with self._torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            return jnp.from_dlpack(value.detach().to(self.device).contiguous())


def jax_device(device: jax.Device | torch.device | str | None) -> jax.Device | None:
    """Takes torch's names too, such as "cuda:1"."""
    if isinstance(device, jax.Device | None):
        return device
    platform, _, index = str(device).partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        found = ", ".join(map(str, jax.local_devices()))
        raise SurefootError(
            f"JAX has no device {str(device)!r}, only {found}. Leave `device` out to use the first."
        ) from error
