"""The envs, the networks and the programs of a run, which runs of other seeds can share."""

import copy
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

import jax
from ml_collections import ConfigDict

from surefoot.algorithms import networks, symmetric
from surefoot.algorithms.base import Algorithm, Job, Metrics, Trainer, TrainState
from surefoot.algorithms.networks import Params
from surefoot.config import resolution
from surefoot.config.resolution import settle_from_env
from surefoot.core.env import Env, Observation, Shapes, without
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.envs.objects import Objects
from surefoot.faults.recorder import FaultRecorder
from surefoot.physics import c_worlds
from surefoot.runs import checkpoints, logs, run_folder
from surefoot.runs.checkpoints import Checkpoint
from surefoot.train import (
    deployment,
    devices,
    environments,
    mirroring,
    resuming,
    runtime,
    transfer,
)
from surefoot.train.environments import Recorded
from surefoot.train.evaluator import Evaluator
from surefoot.train.interface import Interface
from surefoot.train.reporter import FaultCounter
from surefoot.upstream import envs, xla
from surefoot.upstream.trainers import Programs
from surefoot.wrappers.episode_statistics import EpisodeStatistics


class Setup:
    """All of a run that does not depend on its seed. Making one settles the env's config keys."""

    def __init__(
        self,
        algorithm: Algorithm,
        config: ConfigDict,
        own: Objects,
        folder: Path,
        before: Recorded,
        source: Checkpoint | None,
    ) -> None:
        self._algorithm, self._config, self._own = algorithm, config, own
        self._has_source = source is not None
        self._programs: dict[int, Programs] = {}  # Both by the updates in an epoch.
        self._epochs: dict[int, Callable[[TrainState, int], tuple[TrainState, Metrics]]] = {}
        if source and not before:
            before = environments.for_starting_from(source, config)
        env, eval_env, self._why_not_c = environments.build(config, own, before)
        settle_from_env(config, env)

        self._single_env = env
        self._trained_on = environments.as_trained_on(config, own, env, before)
        self.counter = FaultCounter(config.num_envs // jax.process_count(), config.faults.max_share)
        self._recorder = _recorder(config, folder)
        self.env, self._eval_env = self._wrapped(self._trained_on, eval_env)
        obs = environments.observation_types(env, config.precision)
        self.obs_shapes = environments.shapes_of(obs)
        self._has_integer_obs = environments.is_integer(obs, config)
        algorithm.check_env(config, env, self.obs_shapes)
        if config.eval_env:
            _require_alike(config, env, self.obs_shapes, eval_env)
        self.recorded, self.files = environments.record(config, own, env, eval_env)
        layout = transfer.Layout(self.obs_shapes, deployment.terms_of(env, self.obs_shapes))
        is_object = own.env is not None
        self.interface = Interface(env, config, layout, lambda: self.deployment, is_object)

        self._mirror, self._of_mirror = mirroring.chosen(config, env, layout.terms, source)
        nets = algorithm.make_networks(config, self.obs_shapes, env.action_size)
        self.networks = symmetric.averaged(nets, config, self._mirror, layout.terms)
        self.abstract_params = algorithm.abstract_params(config, self.networks, self.obs_shapes)
        self._require_room_for_learning()

    def moved_to(
        self, config: ConfigDict, folder: Path, before: Recorded, source: Checkpoint | None
    ) -> Self | None:
        """Itself, ready for another run, or None if that differs in more than its seed."""
        settled = copy.deepcopy(config)
        settle_from_env(settled, self._single_env)
        ours, theirs = (without(x.to_dict(), ["seed"]) for x in (self._config, settled))
        is_alike = _same(ours, theirs) and _same(self.recorded, before or self.recorded)
        mirror = self._mirror and self._mirror._asdict()
        is_alike &= _same(mirror, source.header.mirror) if source else not self._has_source
        if not is_alike or config.impl not in ("auto", settled.impl):
            return None
        settle_from_env(config, self._single_env)
        self.counter.clear()
        self.evaluator.walltime = 0.0
        if self._recorder:
            self._recorder.move_to(folder / run_folder.FAULTS)
        return self

    def start(
        self,
        config: ConfigDict,
        updates_per_epoch: int,
        last: Checkpoint | None,
        params: Params | None,
    ) -> Trainer:
        """The state that a run starts from: a new one, with `params` or all of `last` put in."""
        # Envs that a resumed run starts afresh must not replay the numbers that it began with.
        seed = (runtime.narrowed_seed(config.seed) + (last.step if last else 0)) % 2**31
        programs = self._programs.setdefault(updates_per_epoch, {})
        built = (self.env, config, self.networks, self.obs_shapes)
        terms = self.interface.layout.terms
        job = Job(*built, seed, updates_per_epoch, params, programs, self._mirror, terms)
        state, epoch = self._algorithm.start(job)
        if last and params:
            state = resuming.resumed(self._algorithm, job, state, last, params)
            self.counter.clear()  # Of the steps that Brax takes to start, which were replaced.
        elif params:
            state = resuming.with_params(self._algorithm, job, state, params)
        # An earlier seed's epoch has been compiled.
        shared = self._epochs.setdefault(updates_per_epoch, epoch)
        return Trainer(devices.placed(state), shared)

    def header(
        self, config: ConfigDict, folder: Path, last: Checkpoint | None, from_source: Settings
    ) -> checkpoints.Header:
        """What all of a run's checkpoints have in common."""
        if last and last.move and last.header.config["env"] == config.env:
            folder = last.move.trained_in  # Where the env was named. This may be a copy of that.
        # MJX's physics runs on XLA's threads too, and should get a larger machine's.
        keeps_threads = config.impl == "c" and jax.default_backend() == "cpu"
        return checkpoints.Header(
            step=0,
            config=config.to_dict(),
            obs_shapes=self.obs_shapes,
            action_size=int(self.env.action_size),
            matmul_precision=xla.jax_option("default_matmul_precision"),
            snapshots=self.recorded,
            deployment=self.deployment,
            observation_terms=self.interface.layout.terms,
            mirror=self._mirror and self._mirror._asdict(),
            xla_threads=xla.cpu_threads(c_worlds.thread_count()) if keeps_threads else None,
            folder=str(folder.resolve()),
            from_source=from_source,
            has_integer_obs=self._has_integer_obs,
        )

    def describe(self, folder: Path, first_step: int, changed: resuming.Changes) -> str:
        """The lines with which a run says what is in force."""
        config, own, env = self._config, self._own, self._trained_on
        start = f", from step {first_step:,}" if first_step else ""
        hardware = f"{resolution.device_count(config)} x {jax.local_devices()[0].device_kind}"
        if config.impl == "c":
            threads = c_worlds.thread_count()
            hardware += f", C MuJoCo on {threads} thread{'s' * (threads > 1)}"
        title = (
            f"{config.algorithm.upper()} on {config.env} ({config.impl}, {config.num_envs} envs, "
            f"{hardware}){start}, into {folder}"
        )
        described = environments.describe(config, own, env)
        wrappers = described.pop("wrappers")
        rows = {
            "not in C": envs.mj_model_of(env) and self._why_not_c,
            **described,
            **dict(_describe_networks(config, self.obs_shapes)),
            "mirror": self._of_mirror,
            "wrappers": wrappers,
            "kept state": ", ".join(dict.fromkeys([*config.keep, *envs.kept_by(env)])),
            "changed": "; ".join(f"{k} from {old} to {new}" for k, (old, new) in changed.items()),
        }
        return "\n".join([title, *(f"  {name:<15}{text}" for name, text in rows.items() if text)])

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        config = self._config

        def actor(params: Params, obs: Observation, key: jax.Array) -> jax.Array:
            noise = None if config.deterministic_eval else key
            return networks.act(self.networks, params, networks.policy_input(config, obs), noise)

        lengths = (config.episode_length, config.action_repeat)
        return Evaluator(self._eval_env, actor, config.num_eval_envs, *lengths)

    @functools.cached_property
    def deployment(self) -> Settings:
        is_dict = isinstance(self.obs_shapes, Mapping)
        key = self._config.network_factory.policy_obs_key if is_dict else None
        return deployment.describe(self._single_env, self._config, key, self.obs_shapes)

    def _wrapped(self, env: Env, eval_env: Env) -> tuple[Env, Env]:
        config, own, counter, recorder = self._config, self._own, self.counter, self._recorder
        options = self._algorithm.wrap_options(config) | {"on_incident": counter.on_incident}
        if self._algorithm.needs_gradients:
            on_dropped = functools.partial(counter.add, logs.DROPPED)
            options |= {"differentiable": True, "on_dropped": on_dropped}
        training = environments.for_training(env, config, own, record_faults=recorder, **options)
        evaluation = environments.for_evaluation(
            eval_env, config, own, record_faults=recorder, on_incident=counter.advise
        )
        count, history = resolution.envs_per_device(config), config.faults.history
        devices.require_room_for_envs(training, count, "num_envs or faults.history", history)
        devices.require_room_for_envs(evaluation, config.num_eval_envs, "num_eval_envs", history)
        return EpisodeStatistics(training), evaluation

    def _require_room_for_learning(self) -> None:
        """These are lower bounds, so nothing that could run is refused."""
        config = self._config
        obs_size = networks.size_of(networks.policy_shapes(config, self.obs_shapes))
        transition = (
            4 * (obs_size + 2) / resolution.device_count(config)
        )  # With an action and a reward.
        batch = max(
            self._algorithm.budget(config).steps_per_update // config.action_repeat,
            config.get("batch_size", 1) * config.get("grad_updates_per_step", 1),
        )
        replay = self._algorithm.replay_bytes(config, self.obs_shapes, self.env.action_size)
        for needed, what, keys in (
            (devices.bytes_of(self.abstract_params), "The networks' parameters", "the layer sizes"),
            (batch * transition, f"A batch of {batch:,} transitions", "the batch's sizes"),
            (replay / resolution.device_count(config), "The replay buffer", "max_replay_size"),
        ):
            devices.require_room(needed, what, keys)
        if self._algorithm.saves_replay_only_at_stops:  # It would fail only at the very end.
            devices.require_room_to_save(replay, config.max_replay_size)


def _recorder(config: ConfigDict, folder: Path) -> FaultRecorder | None:
    if not config.faults.records:
        return None
    # Only process 0 writes, but all must run one program: otherwise jax 0.12 hangs on CPUs, and a
    # checkpoint could not gather their envs.
    limit = config.faults.records if jax.process_index() == 0 else 0
    return FaultRecorder(folder / run_folder.FAULTS, limit, config.faults.history)


def _require_alike(config: ConfigDict, env: Env, obs_shapes: Shapes, eval_env: Env) -> None:
    eval_shapes = environments.shapes_of(environments.observation_types(eval_env, config.precision))
    ours, theirs = (
        (networks.size_of(networks.policy_shapes(config, shapes)), single.action_size)
        for shapes, single in ((obs_shapes, env), (eval_shapes, eval_env))
    )
    if ours != theirs:
        raise SurefootError(
            "eval_env has {} observations and {} actions, where env has {} and {}. One policy "
            "must fit both.".format(*theirs, *ours)
        )


def _same(first: object, second: object) -> bool:
    """As they would be stored, where a tuple is a list."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _describe_networks(config: ConfigDict, obs_shapes: Shapes) -> Iterator[tuple[str, str]]:
    section = config.network_factory
    has_critic = "value_obs_key" in section
    roles = {"policy": "policy", "critic": "value"} if has_critic else {"networks": "policy"}
    for role, whose in roles.items():
        key, read = networks.key_of(config, obs_shapes, whose), {"the observation": obs_shapes}
        if isinstance(obs_shapes, Mapping):
            images = filter(networks.is_image, obs_shapes) if config.get("vision") else ()
            read = {name: obs_shapes[name] for name in (*images, key) if name}
        inputs = " and ".join(f"{name} ({' x '.join(map(str, x))})" for name, x in read.items())
        layers = section.get(f"{whose}_hidden_layer_sizes", section.get("hidden_layer_sizes", ()))
        parts = [f"reads {inputs}", f"layers {_listed(layers)}", section.activation]
        if config.get("vision"):
            parts.insert(1, f"convolutions {_listed(section.cnn_output_channels)}")
        yield role, "; ".join(parts)


def _listed(sizes: tuple[int, ...]) -> str:
    return ", ".join(map(str, sizes)) or "none"
