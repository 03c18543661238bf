"""Reads the checkpoints of Brax's own PPO and SAC, and RSL-RL's `model.pt`, without changing them.

They tell of their networks, and nothing of their env. Only RSL-RL's need torch.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from surefoot import algorithms
from surefoot.config import sources
from surefoot.core import nested
from surefoot.core.env import Shapes, without
from surefoot.core.errors import SurefootError, one_line, optional
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree, named_leaves
from surefoot.upstream import orbax, rsl

INIT_NOISE = "network_factory.init_noise_std"
_CONFIGS = {"ppo": "ppo_network_config.json", "sac": "sac_network_config.json"}
_ORBAX = "_METADATA"
_PARTS = ("normalizer", "policy", "value")  # SAC saves only the first two.
_SAME_ACTIVATION = {"silu": "swish", "hard_silu": "hard_swish"}


def is_braxs(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS.values())


def brax_folders(folder: Path) -> list[Path]:
    """Oldest first. Playground's scripts keep them in a log folder's `checkpoints`."""
    found = (path for parent in (folder, folder / "checkpoints") for path in parent.glob("*"))
    return sorted(
        (x for x in found if x.name.isdecimal() and is_braxs(x)), key=lambda x: int(x.name)
    )


def refuse_bare_arrays(folder: Path) -> None:
    """For a folder that holds no checkpoint of Brax's or of ours."""
    if any(next(folder.glob(f"{x}{_ORBAX}"), None) for x in ("", "[0-9]*/", "checkpoints/*/")):
        raise SurefootError(
            f"{folder} holds Orbax's arrays, but no {' or '.join(_CONFIGS.values())} that says "
            "which networks they fit. Have Brax save them, with save_checkpoint_path."
        )


def describe_brax(folder: Path) -> tuple[Settings, Shapes, int]:
    """Returns its config, the observations' shapes and the action's size.

    Brax's own reader fails on the null that its writer puts for an initializer.
    """
    algorithm, path = next((k, folder / x) for k, x in _CONFIGS.items() if (folder / x).is_file())
    try:
        if path.stat().st_size > sources.MAX_BYTES:
            raise ValueError(f"it is larger than {sources.MAX_BYTES:,} bytes, the limit")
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
    config = _without_idle(settings) | {"env": "", "impl": "auto", "precision": "float32"}
    if config.get("use_distributional_critic"):  # A config needs it, though no policy does.
        config["clipping_epsilon_value"] = 1.0
    return nested.unflatten(config), shapes, action_size


def _require_known(path: Path, settings: Settings) -> None:
    keys = algorithms.named(settings["algorithm"]).keys
    for name, value in without(settings, {"algorithm"}).items():
        try:
            if name not in keys:
                raise SurefootError(f"{name} is no argument of Brax's own networks.")
            keys[name].checked(name, value, bounded=False)
        except SurefootError as error:
            raise SurefootError(f"Cannot build the networks in {path}: {error}") from error


def _without_idle(settings: Settings) -> Settings:
    """Brax ignores an argument that needs another, where a config refuses it."""
    algorithm = algorithms.named(settings["algorithm"])
    values = algorithm.defaults | settings
    needs = {name: key.only_with for name, key in algorithm.keys.items() if key.only_with}
    return without(settings, [name for name, (other, x) in needs.items() if values[other] != x])


def brax_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Under the names that our own checkpoints use."""
    parts = dict(zip(_PARTS, orbax.load(folder), strict=False))
    normalizer = parts["normalizer"]
    normalizer["std_eps"] = normalizer.get("std_eps") or 0.0
    if not isinstance(normalizer["count"], Mapping):  # Earlier releases of Brax had a plain number.
        high, low = divmod(int(normalizer["count"]), 2**32)
        normalizer["count"] = {"hi": np.uint32(high), "lo": np.uint32(low)}
    return {name: np.asarray(leaf) for name, leaf in named_leaves(parts).items()}


def _shapes(size: PyTree) -> Shapes:
    """Brax has saved a number, a shape, and an array's spec, and a dict of any of them."""
    if isinstance(size, dict) and set(size) != {"shape", "dtype"}:
        return {key: _shape(x) for key, x in size.items()}
    return _shape(size)


def _shape(size: PyTree) -> tuple[int, ...]:
    shape = size["shape"] if isinstance(size, dict) else size if isinstance(size, list) else [size]
    return tuple(map(int, shape))


def read_rsl(path: Path) -> tuple[Settings, dict[str, np.ndarray]]:
    """Returns the config that the file shows, and the actor's and the critic's arrays."""
    torch = optional("torch", "rsl")
    try:  # RSL-RL's own `load` would run any code in the file.
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Torch's message advises turning the protection off.
        raise SurefootError(
            f"{path} is damaged, or holds more than tensors and plain values, so it is not read "
            f"({type(error).__name__}). Save it again with `infos` left out."
        ) from error
    try:
        models = {name: rsl.arrays_of(stored[f"{name}_state_dict"]) for name in rsl.MODELS}
        settings = _settings_of(models)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise SurefootError(
            f"{path} holds no actor and critic that `surefoot rsl` can train. It takes a "
            "model_N.pt from RSL-RL 5 or later, with two MLPs that both normalize or both do not, "
            "and a GaussianDistribution. For other models, give RslRlEnv to your own runner."
        ) from error
    if not all(np.isfinite(x).all() for model in models.values() for x in model.values()):
        raise SurefootError(f"{path} holds weights that are not finite. Name an earlier model.")
    with contextlib.suppress(LookupError, TypeError):  # Only a copy from a run has this.
        names = {theirs: ours for ours, theirs in rsl.ACTIVATIONS.items()}
        activation = stored["infos"]["train_cfg"]["actor"]["activation"]
        settings["network_factory.activation"] = names[activation]
    return nested.unflatten(settings), {k: np.asarray(x) for k, x in named_leaves(models).items()}


def _settings_of(models: Mapping[str, rsl.StateDict]) -> Settings:
    normalizes = rsl.MEAN in models["actor"]
    noise_type = "log" if rsl.NOISE["log"] in models["actor"] else "scalar"
    hidden = {}
    for name, model in models.items():
        *hidden[name], outputs = (len(weight) for weight, _ in rsl.layers_of(model))
        widths = (1, *hidden[name], outputs)
        empty = rsl.blank_model(widths, normalizes, noise_type if name == "actor" else None)
        if set(model) != set(empty):
            raise ValueError(f"The {name} is of another kind.")
    return {
        "algorithm": "rsl",
        "normalize_observations": normalizes,
        "network_factory.policy_hidden_layer_sizes": hidden["actor"],
        "network_factory.value_hidden_layer_sizes": hidden["critic"],
        "network_factory.noise_std_type": noise_type,
        INIT_NOISE: float(rsl.noise_of(models["actor"]).clip(1e-6).mean()),
    }
