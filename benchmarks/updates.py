"""A whole update of Brax's PPO under each wrapper, its learning alone, and ways to shorten that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
from brax.training.agents.ppo import networks as ppo_networks
from brax.training.agents.ppo import train as ppo
from mujoco_playground import State
from mujoco_playground import wrapper as playground

import surefoot
from surefoot.config import sources
from surefoot.core.env import without
from surefoot.core.errors import one_line
from surefoot.core.nested import unflatten
from surefoot.train import devices
from surefoot.train.evaluator import Evaluator
from surefoot.upstream import envs, patches, trainers, warp
from surefoot.upstream import playground as registry
from surefoot.upstream.patching import replaced

CARTPOLE = "cartpole_ppo"
ROBOTS = ("Go1JoystickFlatTerrain", "G1JoystickRoughTerrain")
TRIAL = {"num_envs": 4, "batch_size": 2, "num_minibatches": 2, "unroll_length": 2}
TRIAL |= {"episode_length": 4, "num_eval_envs": 2, "num_timesteps": 16, "num_evals": 3}
_KERNELS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL"
COMMAND_BUFFERS = {
    "No command buffers": {"xla_gpu_enable_command_buffer": ""},
    "Loops in command buffers": {"xla_gpu_enable_command_buffer": f"{_KERNELS},WHILE,CONDITIONAL"},
    "Loops unrolled in command buffers": {
        "xla_gpu_enable_command_buffer": f"{_KERNELS},WHILE",
        "xla_gpu_command_buffer_unroll_loops": True,
    },
}
_THEIRS, _OURS = "Playground's wrapper", "`surefoot.wrap`"
_EPOCH = 8  # Updates, as in the commands.


class Task:
    """`cartpole_ppo`, or one of Playground's robots with its tuned settings and its randomizer."""

    def __init__(self, name: str, trial: bool = False) -> None:
        patches.restore_device_put_replicated()
        is_robot = name != CARTPOLE
        flat = registry.tuned("ppo", name) if is_robot else sources.read_source(name)
        given = {"num_eval_envs": 128, "normalize_observations": True, "max_devices_per_host": 1}
        given |= unflatten(flat) | (TRIAL if trial else {})
        self.name, self._env_name = name, given.get("env", name)
        self._impl = "warp" if is_robot else "jax"
        self.settings = without(given, {"env", "train_episode_length", "network_factory"})
        self.factory = functools.partial(ppo_networks.make_ppo_networks, **given["network_factory"])
        self.env = self.load(given["num_envs"])
        self._length = given.get("train_episode_length", given["episode_length"])
        self.steps_per_update = (
            given["batch_size"] * given["num_minibatches"] * given["unroll_length"]
        )

    def load(self, num_envs: int) -> Any:
        env = surefoot.envs.load(
            self._env_name, self._impl, placeholder_meshes=True, num_envs=num_envs
        )
        if self._impl == "warp":  # Printing is not what is being timed.
            envs.set_model(env, warp.with_warnings(env.mjx_model, 0))
        return env

    def wrapped(self, wrap: Callable[..., Any], **options: Any) -> Any:
        """As Brax wraps it, with one model for each env."""
        if randomize := registry.randomizer(self._env_name):
            keys = jax.random.split(jax.random.PRNGKey(0), self.settings["num_envs"])
            options["randomization_fn"] = functools.partial(randomize, rng=keys)
        return wrap(self.env, self._length, **options)


class Update:
    """One update of Brax's own epoch, which goes on from where the last one left off."""

    def __init__(self, task: Task, env: Any, **compiling: Any) -> None:
        own = ("num_timesteps", "num_evals", "num_eval_envs", "num_resets_per_eval")
        run, first = trainers.take_epoch(
            ppo.train,
            env,
            num_timesteps=1,
            network_factory=task.factory,
            **without(task.settings, own),
        )
        self.learner, self._envs, self._key = devices.placed(first)
        self.program = harness.Program(run, self.learner, self._envs, self._key, **compiling)

    def time(self) -> float:
        seconds, (self.learner, self._envs, _) = harness.seconds_of(
            self.program.run, self.learner, self._envs, self._key
        )
        return seconds


class Idle:
    """Costs nothing to step, so an update on it is the learning and the policy's own steps."""

    def __init__(self, env: Any) -> None:
        self.action_size = env.action_size
        self._obs = jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs

    def reset(self, rng: jax.Array) -> State:
        obs = jax.tree.map(lambda x: jax.random.normal(rng, x.shape), self._obs)
        return State(jnp.zeros(()), obs, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state: State, action: jax.Array) -> State:
        return state.replace(reward=action[0])


@contextlib.contextmanager
def minibatches_unrolled(factor: int) -> Iterator[None]:
    def scan(step: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(getattr(step, "func", None), "__name__", None) == "minibatch_step":
            found.append(step)
            kwargs["unroll"] = factor
        return plain(step, *args, **kwargs)

    plain, found = jax.lax.scan, []
    with replaced(jax.lax, "scan", scan):
        yield
    if not found:
        raise RuntimeError("Brax's PPO no longer scans a minibatch_step.")


def _ours(task: Task) -> Update:
    # Staggered, or no time limit would fall within the few updates that are timed.
    return Update(task, task.wrapped(surefoot.wrap, stagger=True))


def _learning(task: Task, **compiling: Any) -> Update:
    return Update(task, playground.wrap_for_brax_training(Idle(task.env)), **compiling)


def _times(updates: dict[str, Update], rounds: int, **turn: Any) -> dict[str, np.ndarray]:
    for update in updates.values():
        update.program.wait()
    return harness.interleaved({name: x.time for name, x in updates.items()}, rounds, **turn)


def under_each_wrapper(task: Task, rounds: int, **turn: Any) -> list[harness.Table]:
    theirs = Update(task, task.wrapped(playground.wrap_for_brax_training))
    times = _times({_THEIRS: theirs, _OURS: _ours(task), "idle": _learning(task)}, rounds, **turn)
    learning = times.pop("idle")
    rows = [
        [
            *(f"`{task.name}`", name, f"{task.steps_per_update / np.median(own):,.0f}"),
            harness.spread(times[_THEIRS] / own),
            *(f"{1e3 * np.median(x):.0f} ms" for x in (own - learning, learning)),
        ]
        for name, own in times.items()
    ]
    header = [
        "Settings",
        "Wrapper",
        "Steps a second",
        "Over Playground's",
        "Collecting",
        "Learning",
    ]
    return [harness.Table("One update of Brax's PPO:", header, rows)]


def learner_changes(task: Task, rounds: int, on_gpu: bool, **turn: Any) -> list[harness.Table]:
    updates, refused = {"plain": _learning(task)}, []
    with minibatches_unrolled(8):
        updates["Eight minibatches unrolled"] = _learning(task)
    for name, options in COMMAND_BUFFERS.items() if on_gpu else ():
        update = _learning(task, options=options)
        try:
            update.time()
            updates[name] = update
        except jax.errors.JaxRuntimeError as error:  # Not every release of XLA takes them.
            refused.append([name, f"Refused: {one_line(error)[:100]}"])
    times = _times(updates, rounds, **turn)
    plain = times.pop("plain")
    rows = [[name, f"{harness.spread(x / plain)} of the learning"] for name, x in times.items()]
    return _changes(task, rows + refused)


def evaluation_in_a_thread(task: Task, rounds: int, **turn: Any) -> list[harness.Table]:
    update = _ours(task)
    evaluate = _evaluation(task, update)

    def epoch() -> float:
        return sum(update.time() for _ in range(_EPOCH))

    def both() -> None:
        with ThreadPoolExecutor(1) as thread:
            evaluation = thread.submit(evaluate)
            epoch()
            evaluation.result()

    samplers = {
        "epoch": epoch,
        "evaluation": lambda: harness.seconds_of(evaluate)[0],
        "both": lambda: harness.seconds_of(both)[0],
    }
    times = harness.interleaved(samplers, rounds, **turn)
    steps = task.settings["num_timesteps"] / (task.settings["num_evals"] - 1)
    in_turn = times["epoch"] * steps / (_EPOCH * task.steps_per_update) + times["evaluation"]
    left = 1 - (times["epoch"] + times["evaluation"] - times["both"]) / in_turn
    return _changes(task, [["Evaluating in a thread", f"{harness.spread(left)} of the training"]])


def _changes(task: Task, rows: list[list[str]]) -> list[harness.Table]:
    rows = [[f"`{task.name}`", *row] for row in rows]
    return [harness.Table("Ways to shorten it:", ["Settings", "Change", "Time"], rows)]


def _evaluation(task: Task, update: Update) -> Callable[[], object]:
    count, length = task.settings["num_eval_envs"], task.settings["episode_length"]
    env = task.load(count)
    nets = task.factory(env.observation_size, env.action_size)
    policy_of = functools.partial(ppo_networks.make_inference_fn(nets), deterministic=True)
    evaluator = Evaluator(
        surefoot.wrap(env, length, starts="cached"),
        lambda x, obs, key: policy_of(x)(obs, key)[0],
        count,
        length,
    )
    learner = devices.first_replica(update.learner)
    params = (learner.normalizer_params, learner.params.policy)
    evaluate = functools.partial(evaluator.episodes, params, jax.random.PRNGKey(0))
    evaluate()
    return evaluate
