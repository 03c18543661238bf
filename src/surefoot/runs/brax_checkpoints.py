"""Reads the checkpoints that Brax's own PPO and SAC write, without changing them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot import algorithms
from surefoot.config import limits
from surefoot.core.env import Shapes, without
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree, named_leaves
from surefoot.upstream import orbax

_CONFIGS = {"ppo": "ppo_network_config.json", "sac": "sac_network_config.json"}
_ORBAX = "_METADATA"
_PARTS = ("normalizer", "policy", "value")  # SAC saves only the first two.
_SAME_ACTIVATION = {"silu": "swish", "hard_silu": "hard_swish"}


class Description(NamedTuple):
    step: int
    settings: Settings  # By dotted key: all that the checkpoint says of its config.
    obs_shapes: Shapes
    action_size: int


def is_one(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS.values())


def folders_in(folder: Path) -> list[Path]:
    """Oldest first. Playground's scripts keep them in a log folder's `checkpoints`."""
    found = (path for parent in (folder, folder / "checkpoints") for path in parent.glob("*"))
    return sorted((x for x in found if x.name.isdecimal() and is_one(x)), key=lambda x: int(x.name))


def refuse_bare_arrays(folder: Path) -> None:
    """For a folder that holds no checkpoint of Brax's or of ours."""
    if any(next(folder.glob(f"{x}{_ORBAX}"), None) for x in ("", "[0-9]*/", "checkpoints/*/")):
        raise SurefootError(
            f"{folder} holds Orbax's arrays, but no {' or '.join(_CONFIGS.values())} that says "
            "which networks they fit. Have Brax save them, with save_checkpoint_path."
        )


def describe(folder: Path) -> Description:
    """Brax's own reader fails on the null that its writer puts for an initializer."""
    algorithm, path = next((k, folder / x) for k, x in _CONFIGS.items() if (folder / x).is_file())
    try:
        if path.stat().st_size > limits.MAX_BYTES:
            raise ValueError(f"it is larger than {limits.MAX_BYTES:,} bytes, the limit")
        stored = json.loads(path.read_bytes())
        arguments = dict(stored["network_factory_kwargs"])
        shapes, action_size = _shapes(stored["observation_size"]), int(stored["action_size"])
        settings = {
            "algorithm": algorithm,
            "normalize_observations": stored["normalize_observations"],
        }
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise SurefootError(f"{path} is damaged ({one_line(error)}).") from error
    if any(name.startswith("cnn_") for name in arguments):
        raise SurefootError(
            f"{folder} holds a vision policy, and Brax does not save the size of its images. Load "
            "it with Brax, or train it with `surefoot ppo --config.vision`."
        )
    if "activation" not in arguments:
        raise SurefootError(
            f"{path} does not say what the networks are. Brax saves that only for a "
            "network_factory that is its own function, or a functools.partial of it."
        )
    activation = str(arguments["activation"])
    arguments["activation"] = _SAME_ACTIVATION.get(activation, activation)
    if "use_distributional_critic" in arguments:
        settings["use_distributional_critic"] = arguments.pop("use_distributional_critic")
    # How the weights began does not matter once they are trained.
    settings |= {f"network_factory.{k}": x for k, x in arguments.items() if "_init_" not in k}
    _require_known(path, settings)
    step = int(folder.name) if folder.name.isdecimal() else 0
    return Description(step, _without_idle(settings), shapes, action_size)


def _require_known(path: Path, settings: Settings) -> None:
    keys = algorithms.named(settings["algorithm"]).schema.keys
    for name, value in without(settings, {"algorithm"}).items():
        try:
            if name not in keys:
                raise SurefootError(f"{name} is no argument of Brax's own networks.")
            keys[name].without_range().checked(name, value)
        except SurefootError as error:
            raise SurefootError(f"Cannot build the networks in {path}: {error}") from error


def _without_idle(settings: Settings) -> Settings:
    """Brax ignores an argument that needs another, where a config refuses it."""
    schema = algorithms.named(settings["algorithm"]).schema
    values = schema.defaults | settings
    needs = {name: key.only_with for name, key in schema.keys.items() if key.only_with}
    return without(settings, [name for name, (other, x) in needs.items() if values[other] != x])


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Under the names that our own checkpoints use."""
    try:
        parts = dict(zip(_PARTS, orbax.load_tree(folder), strict=False))
        normalizer = parts["normalizer"]
        normalizer["std_eps"] = normalizer.get("std_eps") or 0.0
        if not isinstance(normalizer["count"], Mapping):  # Earlier releases had a plain number.
            high, low = divmod(int(normalizer["count"]), 2**32)
            normalizer["count"] = {"hi": np.uint32(high), "lo": np.uint32(low)}
    except (ValueError, OSError, TypeError, LookupError) as error:
        raise SurefootError(
            f"The checkpoint {folder} is damaged: Orbax cannot read it ({one_line(error)})."
        ) from error
    return {name: np.asarray(leaf) for name, leaf in named_leaves(parts).items()}


def _shapes(size: PyTree) -> Shapes:
    """Brax has saved a number, a shape, and an array's spec, and a dict of any of them."""
    if isinstance(size, dict) and set(size) != {"shape", "dtype"}:
        return {key: _shape(x) for key, x in size.items()}
    return _shape(size)


def _shape(size: PyTree) -> tuple[int, ...]:
    shape = size["shape"] if isinstance(size, dict) else size if isinstance(size, list) else [size]
    return tuple(map(int, shape))
