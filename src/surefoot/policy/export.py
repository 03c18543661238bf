"""Writes a policy as ONNX, with its normalizer, its guard and metadata about its env."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from surefoot.algorithms import networks
from surefoot.core import storage
from surefoot.core.errors import SurefootError, SurefootWarning, optional
from surefoot.core.mirror import Reflection
from surefoot.core.nested import Settings
from surefoot.core.terms import POLICY_KEY
from surefoot.envs import catalogue
from surefoot.policy import evaluation
from surefoot.policy.loading import Policy, load_policy
from surefoot.runs import checkpoints
from surefoot.train import deployment, environments
from surefoot.upstream import xla

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto

TOLERANCE = 1e-5  # At least. A network with large weights loses more to rounding.
_ROUNDINGS = 16  # Times the effect of rounding each weight once: sums round again and again.
_OPSET, _IR_VERSION = 17, 8  # Old enough for the runtimes on robots.
_OF_THE_ENV = ("env", "env_overrides", "placeholder_meshes", "assets", "action_repeat", "wrappers")
_ACTIVATIONS: dict[str, Callable[["_Graph", str], str]] = {
    "celu": lambda g, x: g.add("Celu", x),
    "elu": lambda g, x: g.add("Elu", x),
    "gelu": lambda g, x: g.add("Mul", x, g.add("Sigmoid", _gelus_gate(g, x))),
    "hard_sigmoid": lambda g, x: g.add("HardSigmoid", x, alpha=1 / 6),
    "hard_swish": lambda g, x: g.add("HardSwish", x),
    "hard_tanh": lambda g, x: g.add("Clip", x, -1.0, 1.0),
    "leaky_relu": lambda g, x: g.add("LeakyRelu", x),
    "log_sigmoid": lambda g, x: g.add("Neg", g.add("Softplus", g.add("Neg", x))),
    "mish": lambda g, x: g.add("Mul", x, g.add("Tanh", g.add("Softplus", x))),
    "relu": lambda g, x: g.add("Relu", x),
    "relu6": lambda g, x: g.add("Clip", x, 0.0, 6.0),
    "selu": lambda g, x: g.add("Selu", x),
    "sigmoid": lambda g, x: g.add("Sigmoid", x),
    "soft_sign": lambda g, x: g.add("Softsign", x),
    "softplus": lambda g, x: g.add("Softplus", x),
    "swish": lambda g, x: g.add("Mul", x, g.add("Sigmoid", x)),
    "tanh": lambda g, x: g.add("Tanh", x),
}
_ACTIVATIONS |= {"silu": _ACTIVATIONS["swish"], "hard_silu": _ACTIVATIONS["hard_swish"]}


def export_run(run: Path, which: checkpoints.Which, out: Path | None, overrides: Settings) -> str:
    """Does what `surefoot export` does, and returns what it prints."""
    policy = load_policy(run, which)
    path = out or policy.checkpoint.run / "policy.onnx"
    difference = export(policy, path, overrides)
    if which == "latest" and (better := checkpoints.better_than_latest(run)):
        warnings.warn(better, SurefootWarning, stacklevel=1)
    return f"Wrote {path}, from step {policy.step:,}. It is within {difference:.1e} of JAX."


def export(policy: Policy, path: Path, overrides: Settings | None = None) -> float:
    """Writes the file only if onnxruntime agrees with JAX. Returns their largest difference."""
    if path.is_dir():
        raise SurefootError(f"{path} is a folder. Name a file, such as {path / 'policy.onnx'}.")
    _require_replaceable(path)
    if policy.config.get("vision"):
        raise SurefootError("export takes no policy with vision. Use surefoot.load_policy instead.")
    runtime = optional("onnxruntime", "export")
    contents = _model(policy, _metadata(policy, overrides or {})).SerializeToString()
    obs = _probes(policy)
    session = runtime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    action, flag = session.run(None, {"obs": obs})
    xla.keep_cpu_backend()
    # On the CPU, because a GPU's TF32 would be the one that is off.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        expected, expected_flag = jax.device_get(policy.with_flag(obs))
        tolerance = max(TOLERANCE, _ROUNDINGS * _effect_of_rounding(policy, obs[~expected_flag]))
    difference = _difference(action, expected)
    if not difference <= tolerance or (flag != expected_flag).any():
        raise SurefootError(
            f"The ONNX policy differs from the JAX policy by {difference:.1e}, more than "
            f"{tolerance:.1e}, so {path} was not written. Use surefoot.load_policy instead."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(path, contents)
    return difference


def _metadata(policy: Policy, overrides: Settings) -> dict[str, str]:
    """Text stays as it is, and the rest is JSON. `overrides` change the run's env."""
    own = {"obs_key": policy.obs_key or "", "step": policy.step}
    sizes = {"obs_size": policy.obs_size, "action_size": policy.action_size}
    facts = own | sizes | _of_env(policy, overrides)
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in facts.items()}


def _of_env(policy: Policy, overrides: Settings) -> Settings:
    for name in overrides:
        if name.partition(".")[0] not in _OF_THE_ENV:
            raise SurefootError(
                f"{name} does nothing in an export. Remove it. The keys that describe the env are "
                f"{', '.join(_OF_THE_ENV)}."
            )
        if name.startswith("wrappers") and policy.checkpoint.header.deployment is not None:
            raise SurefootError(f"The metadata gives the wrappers of training. Remove {name}.")
    header = policy.checkpoint.header
    facts = header.deployment
    if facts is None or overrides:
        try:
            facts = _described(policy, overrides)
        except SurefootError as error:
            # Of an env that cannot be built, only these are known to have something to say.
            if overrides or header.observation_terms or policy.config.env in catalogue():
                raise
            message = f"The metadata will say nothing of the robot. {error}"
            warnings.warn(message, SurefootWarning, stacklevel=1)
            return {}
    if deployment.LACKING in facts:
        raise SurefootError(
            f"The metadata would not say what the actions drive. {facts[deployment.LACKING]} Then "
            "name the env again, with --config.env."
        )
    return facts


def _described(policy: Policy, overrides: Settings) -> Settings:
    unused = {"eval_env": None, "randomization": "off", "randomization_fn": None}
    with evaluation.prepared(policy.checkpoint, overrides | unused, policy=policy) as (_, env):
        shapes = environments.shapes_of(
            environments.observation_types(env, policy.config.precision)
        )
        return deployment.describe(env, policy.config, policy.obs_key, shapes)


def _require_replaceable(path: Path) -> None:
    if path.suffix.lower() == ".onnx":
        return
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(12)
    is_an_export = start.endswith(b"surefoot")  # Its producer's name.
    if path.suffix.lower() in (".json", ".jsonl") or (start and not is_an_export):
        raise SurefootError(
            f"{path} is for something else than a policy. Name a file that ends in .onnx."
        )


def _difference(actions: ArrayLike, expected: ArrayLike) -> float:
    errors = np.abs(np.subtract(actions, expected)) / np.maximum(1, np.abs(expected))
    return float(errors.max(initial=0))


def _effect_of_rounding(policy: Policy, obs: np.ndarray) -> float:
    random, spacing = np.random.default_rng(0), np.finfo(np.float32).eps

    def nudged(weights: np.ndarray) -> np.ndarray:
        return (weights * (1 + spacing * random.choice([-1, 1], weights.shape))).astype(np.float32)

    other = policy.params | {"policy": jax.tree.map(nudged, policy.params["policy"])}
    act = jax.jit(lambda params: networks.act(policy.networks, params, jnp.asarray(obs), None))
    return _difference(act(other), act(policy.params))


def _probes(policy: Policy) -> np.ndarray:
    """Observations like those of training, and three that the guard must catch."""
    normalizer = policy.params["normalizer"]
    noise = np.random.default_rng(0).normal(size=(256, policy.obs_size))
    obs = (normalizer.mean + normalizer.std * noise).astype(np.float32)
    obs[:3, 0] = np.nan, np.inf, -np.finfo(np.float32).max
    return obs


class _Graph:
    def __init__(self) -> None:
        self.onnx = optional("onnx", "export")
        self.nodes: list[NodeProto] = []
        self.constants: dict[object, TensorProto] = {}

    def add(
        self, kind: str, *inputs: str | ArrayLike, output: str | None = None, **attributes: object
    ) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = output or f"{kind}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def is_within(self, x: str, bound: float) -> str:
        """For each row; false for NaN."""
        inside = self.add("LessOrEqual", self.add("Abs", x), bound)
        as_float = self.add("Cast", inside, to=self.onnx.TensorProto.FLOAT)
        return self.add("Greater", self.add("ReduceMin", as_float, axes=[-1]), 0.0)

    def reflected(self, x: str, reflection: Reflection) -> str:
        swapped = self.add("Gather", x, reflection.order, axis=-1)
        return self.add("Mul", swapped, np.array(reflection.signs, float))

    def _constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        key = (array.dtype, array.shape, array.tobytes())  # A mirrored policy has each twice.
        if key not in self.constants:
            name = f"constant_{len(self.constants)}"
            self.constants[key] = self.onnx.numpy_helper.from_array(array, name)
        return self.constants[key].name


def _model(policy: Policy, properties: dict[str, str]) -> "ModelProto":
    graph = _Graph()
    healthy = graph.is_within("obs", policy.obs_bound)
    x = graph.add("Where", healthy, "obs", 0.0)
    action = _network(graph, policy, x)
    if mirror := policy.mirror:
        terms = policy.checkpoint.header.observation_terms[policy.obs_key or POLICY_KEY]
        image = graph.reflected(x, mirror.of_observation(terms, policy.obs_size))
        other = graph.reflected(_network(graph, policy, image), mirror.action)
        action = graph.add("Mul", graph.add("Add", action, other), 0.5)
    if _squashes(policy):
        action = graph.add("Tanh", action)
    healthy = graph.add("And", healthy, graph.is_within(action, float(np.finfo(np.float32).max)))
    graph.add("Where", healthy, action, 0.0, output="action")
    graph.add("Squeeze", graph.add("Not", healthy), [-1], output="fault")

    helper, kinds = graph.onnx.helper, graph.onnx.TensorProto
    inputs = [helper.make_tensor_value_info("obs", kinds.FLOAT, ["batch", policy.obs_size])]
    outputs = [
        helper.make_tensor_value_info("action", kinds.FLOAT, ["batch", policy.action_size]),
        helper.make_tensor_value_info("fault", kinds.BOOL, ["batch"]),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, [*graph.constants.values()]),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="surefoot",
    )
    helper.set_model_props(model, properties)
    graph.onnx.checker.check_model(model)
    return model


def _network(graph: _Graph, policy: Policy, x: str) -> str:
    """The normalizer and Brax's MLP, up to the mean of its action distribution."""
    if policy.config.normalize_observations:
        normalizer = policy.params["normalizer"]
        x = graph.add("Div", graph.add("Sub", x, normalizer.mean), normalizer.std)
    settings, params = policy.config.network_factory, policy.params["policy"]["params"]
    squashes = _squashes(policy)
    mlp = params if squashes else params.get("MLP_0", {})
    layers = [mlp[f"hidden_{i}"] for i in range(sum(key.startswith("hidden_") for key in mlp))]
    *hidden, last = layers if squashes else [*layers, params["Dense_0"]]
    for i, layer in enumerate(hidden):
        x = graph.add("Gemm", x, layer["kernel"], layer["bias"])
        x = _ACTIVATIONS[settings.activation](graph, x)
        if norm := mlp.get(f"LayerNorm_{i}"):
            x = graph.add("LayerNormalization", x, norm["scale"], norm["bias"], epsilon=1e-6)
    means = slice(policy.action_size)  # The remaining outputs are the noise scales.
    x = graph.add("Gemm", x, last["kernel"][:, means], last["bias"][means])
    if squashes:
        return x
    if bound := policy.config.get("clip_actions"):
        return graph.add("Clip", x, -bound, bound)
    scale = settings.get("mean_clip_scale")
    return graph.add("Mul", graph.add("Softsign", x), scale) if scale else x


def _squashes(policy: Policy) -> bool:
    return "Dense_0" not in policy.params["policy"]["params"]  # Any other has a head of its own.


def _gelus_gate(graph: _Graph, x: str) -> str:
    """JAX's tanh approximation, written with a sigmoid."""
    cubic = graph.add("Add", x, graph.add("Mul", graph.add("Pow", x, 3.0), 0.044715))
    return graph.add("Mul", cubic, np.sqrt(8 / np.pi))
