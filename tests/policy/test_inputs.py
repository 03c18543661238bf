"""Training, `eval`, `load_policy` and ONNX give one action, whatever the observation is like."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import on_disk
import onnxruntime
import pytest
from commands import log_of, settings
from toys import Slider

import surefoot
from surefoot.cli import main
from surefoot.policy import export


class Showing(Slider):
    """Its reward is the action, and it starts alike, so a return shows what the policy did."""

    def __init__(self, dtype, offsets, scales):
        super().__init__()
        self.dtype, self.offsets, self.scales = dtype, np.float32(offsets), np.float32(scales)

    def reset(self, rng):
        return super().reset(jax.random.PRNGKey(0))

    def step(self, state, action):
        return super().step(state, action).replace(reward=action[0])

    def _observe(self, x):
        return (self.offsets + self.scales * (x - 100)).astype(self.dtype)


def drawn_env(seed):
    random = np.random.default_rng(seed)
    dtype = ["int32", "float32", "bfloat16", "bool", "uint8", "float16"][seed % 6]
    if "float" not in dtype:
        return Showing(dtype, random.integers(0, 9, 4), random.uniform(1, 9, 4))
    offsets = random.choice([0, 1, -1], 4) * 10 ** random.uniform(-2, 3.7, 4)
    return Showing(dtype, offsets, [0, *10 ** random.uniform(-4, 2, 3)])


def return_under(act, env):
    state, total = env.reset(None), 0
    for _ in range(10):
        state = env.step(state, jnp.asarray(act(state.obs)))
        total += float(state.reward)
    return total


def returns_of(run, env):
    assert main(["export", str(run)]) == 0
    session = onnxruntime.InferenceSession(run / "policy.onnx")
    policy = surefoot.load_policy(run)
    return [
        surefoot.evaluate(run, env)["return_mean"],
        return_under(policy, env),
        return_under(lambda obs: policy(np.float32(obs)), env),
        return_under(lambda obs: session.run(None, {"obs": np.float32(obs)[None]})[0][0], env),
    ]


def cases():
    for seed in range(12):
        algorithm = ["ppo", "ppo", "sac", "apg", "shac"][seed % 5]
        yield pytest.param(seed, algorithm, marks=[pytest.mark.extended] * (seed > 1))
    for seed in range(3):
        yield pytest.param(seed, "fastsac", marks=pytest.mark.extended)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "algorithm"), list(cases()))
def test_every_way_to_run_a_policy_gives_trainings_action(seed, algorithm, tmp_path):
    env, short = drawn_env(seed), {"learning_rate": 1e-3, "num_evals": 1}
    short |= {"policy_updates": 2} if algorithm == "apg" else {"num_timesteps": 640}
    run = surefoot.fit(env, algorithm, out=tmp_path / "run", **settings(algorithm, **short))
    trained = pytest.approx([log_of(run)[-1]["eval/episode_reward"]] * 4, abs=5e-3)
    assert returns_of(run, env) == trained


@pytest.mark.slow
def test_an_older_policy_on_integers_keeps_the_actions_of_its_training(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "surefoot.upstream.normalizers.repaired_update", lambda f, *a, **k: f(*a, **k)
    )
    env, short = drawn_env(0), settings("ppo", num_timesteps=640, learning_rate=1e-3, num_evals=1)
    run = surefoot.fit(env, out=tmp_path / "run", **short)
    for path in run.glob("checkpoints/*/checkpoint.json"):
        header = json.loads(path.read_text())
        del header["has_integer_obs"]
        path.write_text(json.dumps(header))
    assert on_disk.arrays(run)["normalizer/mean"].any()
    trained = pytest.approx([log_of(run)[-1]["eval/episode_reward"]] * 4, abs=5e-3)
    assert returns_of(run, env) == trained

    for folder in run.glob("checkpoints/*/state"):  # As in format 1, and in Brax's own.
        shutil.rmtree(folder)
    unknown = [
        surefoot.evaluate(run, env)["return_mean"],
        return_under(surefoot.load_policy(run), env),
    ]
    assert unknown * 2 == trained


@pytest.mark.slow
def test_a_network_with_large_weights_exports_and_a_wrong_graph_does_not(tmp_path, monkeypatch):
    env = Showing("float32", np.zeros(48), np.ones(48))
    section = {"policy_hidden_layer_sizes": (512, 256, 128), "activation": "silu"}
    short = settings(
        "ppo",
        num_timesteps=320,
        num_evals=1,
        **{f"network_factory.{k}": x for k, x in section.items()},
    )
    policy = surefoot.load_policy(surefoot.fit(env, out=tmp_path / "run", **short))
    random = np.random.default_rng(0)
    policy.params["policy"] = jax.tree.map(
        lambda x: np.float32(random.normal(0, 4 / np.sqrt(len(x)), x.shape) * (x.ndim > 1)),
        policy.params["policy"],
    )
    assert export.TOLERANCE < export.export(policy, tmp_path / "policy.onnx") < 1e-2
    monkeypatch.setitem(export._ACTIVATIONS, "silu", export._ACTIVATIONS["hard_silu"])
    with pytest.raises(surefoot.SurefootError, match="differs from the JAX policy"):
        export.export(policy, tmp_path / "policy.onnx")
