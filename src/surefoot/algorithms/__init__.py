"""The algorithms, one file each. `base.py` has the interface that the training loop sees."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

from surefoot.core.errors import require_choice

if TYPE_CHECKING:
    from surefoot.algorithms.base import Algorithm


class Entry(NamedTuple):
    path: str  # "module:Class", so that listing the commands imports no JAX.
    summary: str


class KeyDoc(NamedTuple):
    key: str
    type: str
    default: object
    help: str


ALGORITHMS = {
    "ppo": Entry("surefoot.algorithms.ppo:PPO", "Train with Brax's PPO."),
    "apg": Entry("surefoot.algorithms.apg:APG", "Train with Brax's APG."),
    "sac": Entry("surefoot.algorithms.sac:SAC", "Train with Brax's SAC."),
    "fastsac": Entry("surefoot.algorithms.fastsac:FastSAC", "Train off-policy, on few samples."),
    "shac": Entry("surefoot.algorithms.shac:SHAC", "Train a short-horizon actor-critic."),
    "rsl": Entry("surefoot.algorithms.rsl:RSL", "Train with RSL-RL's PPO, in PyTorch."),
}


def named(name: str) -> "Algorithm":
    require_choice("algorithm", name, ALGORITHMS)
    module, _, cls = ALGORITHMS[name].path.partition(":")
    return getattr(importlib.import_module(module), cls)()


def reference(name: str) -> list[KeyDoc]:
    """Every config key of an algorithm, for `--help` and the manual."""
    return [KeyDoc(key, x.type_name, x.default, x.help) for key, x in named(name).keys.items()]
