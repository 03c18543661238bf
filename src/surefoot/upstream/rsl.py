"""What RSL-RL 5 and 6 call their settings and their weights. It imports without torch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from surefoot.core import nested
from surefoot.core.errors import optional
from surefoot.core.nested import Settings

if TYPE_CHECKING:
    import torch

StateDict = dict[str, np.ndarray]  # Of one `MLPModel`.

FILE, MODELS = "model.pt", ("actor", "critic")
FLAT_GROUP = "state"  # As in Playground's wrapper.
MEAN, STD, COUNT = (f"obs_normalizer.{name}" for name in ("_mean", "_std", "count"))
NORMALIZER_EPS = 1e-2  # Added to the std.
NOISE = {"scalar": "distribution.std_param", "log": "distribution.log_std_param"}
# By their names in `jax.nn`. Its gelu is an approximation, and torch's is not.
ACTIVATIONS = {"celu": "crelu", "leaky_relu": "lrelu", "silu": "swish"} | {
    name: name for name in ("elu", "mish", "relu", "selu", "sigmoid", "softplus", "swish", "tanh")
}
_PLAYGROUNDS_NAMES = {
    "policy.actor_hidden_dims": "network_factory.policy_hidden_layer_sizes",
    "policy.critic_hidden_dims": "network_factory.value_hidden_layer_sizes",
    "policy.activation": "network_factory.activation",
    "policy.init_noise_std": "network_factory.init_noise_std",
    "empirical_normalization": "normalize_observations",
    "num_steps_per_env": "num_steps_per_env",
    "max_iterations": "max_iterations",
}
OTHER_NAMES = {old: new for old, new in _PLAYGROUNDS_NAMES.items() if old != new} | {
    "actor.hidden_dims": "network_factory.policy_hidden_layer_sizes",
    "critic.hidden_dims": "network_factory.value_hidden_layer_sizes",
    "actor.activation": "network_factory.activation",
    "actor.obs_normalization": "normalize_observations",
    "obs_groups.actor": "network_factory.policy_obs_key",
    "obs_groups.critic": "network_factory.value_obs_key",
}


def from_playground(tuned: Settings) -> Settings:
    """Playground's settings are in RSL-RL 2's format. Those for its logging are dropped."""
    flat = nested.flatten(tuned)
    learning = {name: x for name, x in tuned["algorithm"].items() if name != "class_name"}
    return learning | {new: flat[old] for old, new in _PLAYGROUNDS_NAMES.items()}


def train_cfg(config: Settings, arguments: Sequence[str], has_groups: bool) -> Settings:
    """The runner's, from a run's config. `arguments` are the keys that go to its PPO."""
    section = config["network_factory"]

    def model(role: str) -> Settings:
        return {
            "class_name": "MLPModel",
            "hidden_dims": list(section[f"{role}_hidden_layer_sizes"]),
            "activation": ACTIVATIONS[section["activation"]],
            "obs_normalization": config["normalize_observations"],
        }

    def groups(role: str) -> list[str]:
        return [section[f"{role}_obs_key"] if has_groups else FLAT_GROUP]

    noise = {"init_std": section["init_noise_std"], "std_type": section["noise_std_type"]}
    learning = {name: config[name] for name in arguments}
    return {
        "num_steps_per_env": config["num_steps_per_env"],
        "save_interval": 50,
        "check_for_nan": False,  # No NaN gets past `wrap`, and version 5 waits for the host here.
        "obs_groups": {"actor": groups("policy"), "critic": groups("value")},
        "actor": model("policy")
        | {"distribution_cfg": {"class_name": "GaussianDistribution", **noise}},
        "critic": model("value"),
        "algorithm": {"class_name": "PPO", **learning},
    }


def layers_of(model: Mapping[str, np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each linear layer's weight and bias. The activations have the odd numbers."""
    present = itertools.takewhile(lambda i: f"mlp.{i}.weight" in model, itertools.count(0, 2))
    return [(model[f"mlp.{i}.weight"], model[f"mlp.{i}.bias"]) for i in present]


def blank_model(widths: Sequence[int], normalizes: bool, noise_type: str | None) -> StateDict:
    """The shapes of a state dict, for the widths from the input's to the output's."""
    shapes: dict[str, tuple[int, ...]] = {NOISE[noise_type]: (widths[-1],)} if noise_type else {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        shapes |= {f"mlp.{2 * i}.weight": (outputs, inputs), f"mlp.{2 * i}.bias": (outputs,)}
    if normalizes:
        shapes |= dict.fromkeys((MEAN, STD, "obs_normalizer._var"), (1, widths[0]))
    model: dict = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    return model | ({COUNT: halves(0, np.int64)} if normalizes else {})


def halves(number: float, dtype: type[np.int64 | np.float64]) -> np.ndarray:
    """The bits of a 64-bit number, which JAX would narrow."""
    return np.array([number], dtype).view(np.uint32)


def whole(bits: np.ndarray, dtype: type[np.int64 | np.float64]) -> float:
    """Undoes `halves`."""
    return np.array(bits, np.uint32).view(dtype).item()


def arrays_of(tensors: Mapping[str, torch.Tensor]) -> StateDict:
    return {
        name: halves(x.item(), np.int64) if name == COUNT else x.float().numpy(force=True).copy()
        for name, x in tensors.items()
    }


def tensors_of(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    tensor = optional("torch", "rsl").tensor
    return {name: tensor(whole(x, np.int64) if name == COUNT else x) for name, x in arrays.items()}


def was_changed_in_place(tensor: torch.Tensor) -> bool:
    """Autograd counts that on the host, where a comparison would wait for the device."""
    return tensor._version > 0


def noise_of(actor: Mapping[str, np.ndarray]) -> np.ndarray:
    """The std of each action."""
    return actor[NOISE["scalar"]] if NOISE["scalar"] in actor else np.exp(actor[NOISE["log"]])


def with_noise(actor: StateDict, std: float) -> StateDict:
    values = {NOISE["scalar"]: std, NOISE["log"]: np.log(std)}
    return actor | {k: np.full_like(actor[k], x) for k, x in values.items() if k in actor}


def losses_of(update: Mapping[str, float] | tuple[Mapping[str, float], ...]) -> dict[str, float]:
    """From what `PPO.update` returns. The entropy is left out: version 6 turned its sign."""
    losses = update[0] if isinstance(update, tuple) else update
    return {"policy_loss": losses["surrogate"], "v_loss": losses["value"]}
