"""Drives RSL-RL's own runner as a function of a `TrainState`, so that a run resumes exactly."""

import contextlib
import copy
import io
from collections.abc import Iterator

import jax
import numpy as np
import torch
from rsl_rl.runners import OnPolicyRunner
from rsl_rl.utils import resolve_optimizer

from surefoot.adapters.rsl_rl_env import RslRlEnv
from surefoot.algorithms.base import Job, Metrics, Trainer, TrainState
from surefoot.core.errors import SurefootError, one_line
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.upstream import rsl
from surefoot.upstream.rsl import MODELS, arrays_of, tensors_of

_with_device_axis = jax.jit(lambda tree: jax.tree.map(lambda x: x[None], tree))
_without_device_axis = jax.jit(lambda tree: jax.tree.map(lambda x: x[0], tree))


def start(job: Job, train_cfg: Settings) -> Trainer:
    if "initial" not in job.programs:
        driver = _Driver(job, train_cfg)
        job.programs.update(initial=driver.initial, epoch=driver.epoch)
    return Trainer(TrainState(*job.programs["initial"](job.seed)), job.programs["epoch"])


def as_saved(learner: PyTree, train_cfg: Settings, updates: int) -> dict[str, bytes]:
    """What the runner's `save` writes, with the config that builds its networks in `infos`."""
    saved = {f"{name}_state_dict": tensors_of(learner[name]) for name in MODELS}
    count = sum(name.startswith(("mlp.", "distribution.")) for x in MODELS for name in learner[x])
    kind = resolve_optimizer(train_cfg["algorithm"]["optimizer"])
    optimizer = _optimizer_state(kind([torch.zeros(()) for _ in range(count)]), learner)
    others = {"iter": max(updates - 1, 0), "infos": {"train_cfg": train_cfg}}
    torch.save(saved | {"optimizer_state_dict": optimizer} | others, contents := io.BytesIO())
    return {rsl.FILE: contents.getvalue()}


class _Driver:
    """The runner and its env hold nothing from one epoch to the next."""

    def __init__(self, job: Job, train_cfg: Settings) -> None:
        config = job.config
        self._env = RslRlEnv(job.env, config.num_envs, clip_actions=config.clip_actions)
        self._train_cfg, self._updates = train_cfg, job.updates_per_epoch
        self._losses: list[dict[str, float]] = []

    def initial(self, seed: int) -> TrainState:
        self._env.reset(seed)
        with self._seeded(seed), contextlib.redirect_stdout(io.StringIO()):  # It prints its models.
            cfg = copy.deepcopy(self._train_cfg)
            self._runner = OnPolicyRunner(self._env, cfg, device=str(self._env.device))
        ppo, update = self._runner.alg, self._runner.alg.update

        def noted_update() -> object:
            result = update()
            own = {
                "learning_rate": ppo.learning_rate,
                "noise_std": ppo.actor.output_std.mean().item(),
            }
            self._losses.append(rsl.losses_of(result) | own)
            return result

        ppo.update = noted_update
        self._fill_optimizer()
        return self._state(np.random.SeedSequence(seed).generate_state(2))

    def epoch(self, state: TrainState, _step: int) -> tuple[TrainState, Metrics]:
        self._load(jax.tree.map(lambda x: np.asarray(x)[0], state.learner))
        self._env.core.state = _without_device_axis(state.envs)
        key = np.asarray(state.keys)[0]
        for _ in range(self._updates):
            key = np.random.SeedSequence(key).generate_state(2)
            with self._seeded(key.view(np.uint64).item()):
                self._runner.learn(1)
            self._env.core.flush()  # Or the unrolls would depend on where the epochs end.
        losses, self._losses = self._losses, []
        return self._state(key), jax.tree.map(lambda *x: np.array(x), *losses)

    def _state(self, key: np.ndarray) -> TrainState:
        saved = self._runner.alg.save()
        moments = saved["optimizer_state_dict"]["state"]
        learner = {name: arrays_of(saved[f"{name}_state_dict"]) for name in MODELS} | {
            "optimizer": {index: arrays_of(own) for index, own in moments.items()},
            "learning_rate": rsl.halves(self._runner.alg.learning_rate, np.float64),
        }
        learner, keys = jax.tree.map(lambda x: x[None], (learner, key))
        return TrainState(learner, _with_device_axis(self._env.core.state), keys)

    def _load(self, learner: PyTree) -> None:
        saved = {f"{name}_state_dict": tensors_of(learner[name]) for name in MODELS}
        saved["optimizer_state_dict"] = _optimizer_state(self._runner.alg.optimizer, learner)
        self._runner.alg.load(saved, None, strict=True)

    def _fill_optimizer(self) -> None:
        """Torch makes an optimizer's moments at its first step, and a state keeps its structure."""
        optimizer = self._runner.alg.optimizer
        (group,) = optimizer.param_groups
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
        rate, group["lr"] = group["lr"], 0.0
        optimizer.step()
        group["lr"] = rate
        for moments in optimizer.state.values():
            for moment in moments.values():
                moment.zero_()

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Neither takes nor changes the random numbers or grad mode of `fit`'s caller."""
        gpus = [] if self._env.device.type == "cpu" else [self._env.device.index]
        with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(seed)
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise SurefootError(
                    f"Torch ran out of memory ({one_line(error)}). Lower num_envs or "
                    "num_steps_per_env."
                ) from error


def _optimizer_state(optimizer: torch.optim.Optimizer, learner: PyTree) -> Settings:
    """A state dict with this optimizer's settings, and the learner's moments and rate."""
    (group,) = optimizer.state_dict()["param_groups"]
    return {
        "state": {index: tensors_of(own) for index, own in learner["optimizer"].items()},
        "param_groups": [group | {"lr": rsl.whole(learner["learning_rate"], np.float64)}],
    }
