"""RSL-RL's own `model.pt`. Reading one needs torch, and nothing else in a run does."""

from collections.abc import Mapping
from pathlib import Path

from surefoot.core.errors import SurefootError
from surefoot.core.extras import optional
from surefoot.core.nested import Settings
from surefoot.upstream import rsl
from surefoot.upstream.rsl import MODELS, arrays_of

_SUFFIXES = (".pt", ".pth")


def is_one(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def read(path: Path) -> dict[str, rsl.StateDict]:
    """The actor and the critic. RSL-RL's own `load` would run any code in the file."""
    torch = optional("torch", "rsl")
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Torch's message advises turning the protection off.
        raise SurefootError(
            f"{path} is damaged, or holds more than tensors and plain values, so it is not read "
            f"({type(error).__name__}). Save it again with `infos` left out."
        ) from error
    try:
        models = {name: arrays_of(stored[f"{name}_state_dict"]) for name in MODELS}
        if min(len(rsl.layers_of(model)) for model in models.values()) > 1:
            return models
    except (LookupError, TypeError, AttributeError):
        pass
    raise SurefootError(
        f"{path} holds no actor and critic MLPs of RSL-RL's PPO, version 5 or later. Name a "
        "model_N.pt that its OnPolicyRunner saved."
    )


def settings_of(models: Mapping[str, rsl.StateDict]) -> Settings:
    """The config keys that the weights show."""
    actor, critic = ([len(x) for x, _ in rsl.layers_of(models[name])[:-1]] for name in MODELS)
    return {
        "algorithm": "rsl",
        "normalize_observations": rsl.MEAN in models["actor"],
        "network_factory.policy_hidden_layer_sizes": actor,
        "network_factory.value_hidden_layer_sizes": critic,
        "network_factory.noise_std_type": "log"
        if rsl.NOISE["log"] in models["actor"]
        else "scalar",
    }
