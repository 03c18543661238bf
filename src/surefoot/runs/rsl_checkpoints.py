"""RSL-RL's own `model.pt`. Reading one needs torch, and nothing else in a run does."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from surefoot.core.errors import SurefootError, optional
from surefoot.core.nested import Settings
from surefoot.upstream import rsl
from surefoot.upstream.rsl import MODELS, arrays_of

INIT_NOISE = "network_factory.init_noise_std"
_SUFFIXES = (".pt", ".pth")


def is_one(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def read(path: Path) -> tuple[dict[str, rsl.StateDict], Settings]:
    """The actor and the critic, and the config keys that the file shows."""
    torch = optional("torch", "rsl")
    try:  # RSL-RL's own `load` would run any code in the file.
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Torch's message advises turning the protection off.
        raise SurefootError(
            f"{path} is damaged, or holds more than tensors and plain values, so it is not read "
            f"({type(error).__name__}). Save it again with `infos` left out."
        ) from error
    try:
        models = {name: arrays_of(stored[f"{name}_state_dict"]) for name in MODELS}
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
    return models, settings


def _settings_of(models: Mapping[str, rsl.StateDict]) -> Settings:
    normalizes = rsl.MEAN in models["actor"]
    noise_type = "log" if rsl.NOISE["log"] in models["actor"] else "scalar"
    hidden = {}
    for name, model in models.items():
        *hidden[name], outputs = (len(weight) for weight, _ in rsl.layers_of(model))
        widths = (1, *hidden[name], outputs)
        blank = rsl.blank_model(widths, normalizes, noise_type if name == "actor" else None)
        if set(model) != set(blank):
            raise ValueError(f"The {name} is of another kind.")
    return {
        "algorithm": "rsl",
        "normalize_observations": normalizes,
        "network_factory.policy_hidden_layer_sizes": hidden["actor"],
        "network_factory.value_hidden_layer_sizes": hidden["critic"],
        "network_factory.noise_std_type": noise_type,
        INIT_NOISE: float(rsl.noise_of(models["actor"]).clip(1e-6).mean()),
    }
