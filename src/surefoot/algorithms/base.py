"""What the training loop, the checkpoints and the policies need of an algorithm."""

import abc
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
from ml_collections import ConfigDict

from surefoot.algorithms import ALGORITHMS
from surefoot.algorithms.networks import Networks, Params
from surefoot.config import keys, resolution, schema, sources
from surefoot.config.schema import Keys, Must, Positive, Size
from surefoot.core import nested
from surefoot.core.env import Env, Shapes, State
from surefoot.core.errors import SurefootError, require_choice
from surefoot.core.mirror import Mirror
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.upstream import playground
from surefoot.upstream.trainers import Programs

Metrics = dict[str, jax.Array]


class TrainState(NamedTuple):
    """All that changes as a run trains. Every leaf leads with an axis over the local devices."""

    learner: PyTree  # The parameters and the optimizer, the same on every device.
    envs: State
    keys: jax.Array
    replay: PyTree = None


class Budget(NamedTuple):
    """How a config spends env steps."""

    total_steps: int
    steps_per_update: int
    max_updates_per_epoch: int = 8  # A run can only report or stop between epochs.
    warmup_steps: int = 0  # Taken once, before the first update.


class Job(NamedTuple):
    """What an algorithm starts from."""

    env: Env  # Wrapped and batched.
    config: ConfigDict
    networks: Networks
    obs_shapes: Shapes
    seed: int
    updates_per_epoch: int
    params: Params | None  # Saved ones, which the loop puts in with `with_params` after `start`.
    programs: Programs  # Of earlier jobs that differed only in their seed and `params`.
    mirror: Mirror | None  # With whose image `networks` are averaged.
    terms: Mapping[str, list[Settings]]  # Of each observation.


class Trainer(NamedTuple):
    """An initial state, and the function that trains one epoch from a state and its step count.

    The result must not depend on where the epochs divide the updates. It may donate the state.
    """

    state: TrainState
    epoch: Callable[[TrainState, int], tuple[TrainState, Metrics]]


class Algorithm(abc.ABC):
    """It has no state of its own. `learner` below is one device's, without the device axis."""

    name: ClassVar[str]
    Config: ClassVar[type]  # A dataclass that extends `keys.Config`.
    trial: ClassVar[Settings] = {  # What `--trial` sets, for a few updates of any env on a CPU.
        "num_envs": 8,
        "num_eval_envs": 8,
        "num_evals": 2,
        "episode_length": 20,
        "train_episode_length": 20,
    }
    not_keys: ClassVar[Mapping[str, str]] = {}  # Its library's arguments, and what replaces them.
    needs_gradients: ClassVar[bool] = False
    needs_one_host: ClassVar[bool] = False
    saves_replay_only_at_stops: ClassVar[bool] = False  # For a buffer that is soon filled again.
    budget_key: ClassVar[str]  # The key that makes a run longer.
    short_run: ClassVar[float] = 10_000  # The largest value of that key for which `is_short`.

    @property
    def keys(self) -> Keys:
        return schema.keys_of(self.Config)

    @property
    def defaults(self) -> Settings:
        return {name: key.default for name, key in self.keys.items()}

    def is_short(self, given: Settings) -> bool:
        """Whether these settings make a run that gains more from compiling soon than it loses."""
        key, tuned = self.budget_key, playground.tuned(self.name, str(given.get("env")))
        budget = self.keys[key].checked(key, (self.defaults | tuned | given)[key])
        return budget == schema.AUTO or budget <= self.short_run

    def resolve(
        self,
        given: Settings,
        own: Objects = NO_OBJECTS,
        trains: bool = True,
        stored: Mapping[str, Any] | None = None,
    ) -> ConfigDict:
        """Returns the checked config. Sizes need only fit the devices if it `trains`.

        `stored` is the config of the run that it resumes, which may keep any value that it has.
        """
        before = nested.flatten(stored or {})
        kept = {name for name, x in before.items() if sources.parsed(given.get(name)) == x}
        config = self._resolve(given, own, self.needs_gradients, unbounded=kept)
        schema.refuse_idle(
            self.keys, self.filled(config.to_dict()), lambda *pair: not kept.issuperset(pair)
        )
        if trains:
            resolution.refuse_idle_ranges(config, own, given.keys() - kept)
            if self.needs_one_host and jax.process_count() > 1:
                name = self.name.upper()
                raise SurefootError(f"{name} runs on one host only. Start a single process.")
            self.check_training(config)
        return config

    def resolve_evaluation(self, settings: Settings, given: Settings, own: Objects) -> ConfigDict:
        """Of a run's `settings`, with the user's `given` changes among them.

        An evaluation needs no gradients, and takes whatever numbers the run was trained with.
        """
        config = self._resolve(settings, own, False, unbounded=self.keys.keys() - keys.SHARED)

        def is_checked(name: str, other: str) -> bool:
            """A change may turn a wrapper off, as a sweep's first value does."""
            return name.startswith("wrappers.") and name in given and other not in given

        schema.refuse_idle(self.keys, self.filled(config.to_dict()), is_checked)
        resolution.refuse_idle_ranges(config, own, given)
        return config

    def _resolve(
        self, given: Settings, own: Objects, needs_gradients: bool, unbounded: Collection[str]
    ) -> ConfigDict:
        sources.require_small(given)
        given = dict(given)
        require_choice("algorithm", written_for := given.pop("algorithm", self.name), ALGORITHMS)
        if written_for != self.name:
            raise SurefootError(f"This config is for {written_for}. Run `surefoot {written_for}`.")
        if sources.parsed(given.get("num_resets_per_eval")) == 0:
            del given["num_resets_per_eval"]  # The default, and what those without the key do.
        for name in (x for x in given if x in self.not_keys and x not in self.keys):
            raise SurefootError(f"Remove {name}: {self.not_keys[name]}.")
        config = resolution.resolve(self.name, self.keys, given, own, needs_gradients, unbounded)
        self.settle(config)
        return config

    def filled(self, stored: Mapping[str, Any]) -> Settings:
        """A stored config by dotted key, with defaults for the keys that were added since."""
        values = schema.grouped(self.keys, nested.flatten(stored))
        return self.defaults | {k: (*x,) if isinstance(x, list) else x for k, x in values.items()}

    def stored(self, config: Settings) -> ConfigDict:
        """Opens a checkpoint's config, whose numbers need not be within the keys' ranges."""
        try:
            values = self.filled(config)
            known = {name.partition(".")[0] for name in self.keys}
            for name, value in values.items():
                if name.partition(".")[0] in known:
                    resolution.checked(self.keys, name, value, bounded=False)
        except SurefootError as error:
            raise SurefootError(
                f"The config in this checkpoint.json is damaged: {error} Move the checkpoint out "
                "of the run to use the one before."
            ) from error
        opened = nested.as_config(nested.unflatten(values))
        self.settle(opened)
        return opened

    def settle(self, config: ConfigDict) -> None:  # noqa: B027
        """Settles and checks the keys that depend on each other."""

    def check_training(self, config: ConfigDict) -> None:
        """Refuses settings with which it cannot train here. A run that had them still opens."""
        resolution.require_shared_evenly(config, "num_envs")

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:  # noqa: B027
        """Refuses settings that this single env cannot honour."""

    def replay_bytes(self, config: ConfigDict, obs_shapes: Shapes, action_size: int) -> int:
        """The least that its replay buffer takes, on all devices together."""
        return 0

    @abc.abstractmethod
    def budget(self, config: ConfigDict) -> Budget: ...

    @abc.abstractmethod
    def wrap_options(self, config: ConfigDict) -> Settings:
        """Its own arguments of `wrap`, for the training envs, beside `differentiable`."""

    @abc.abstractmethod
    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> Networks: ...

    @abc.abstractmethod
    def abstract_params(self, config: ConfigDict, nets: Networks, obs_shapes: Shapes) -> Params:
        """The structure of `params`, for a checkpoint to fill."""

    @abc.abstractmethod
    def start(self, job: Job) -> Trainer: ...

    @abc.abstractmethod
    def params(self, learner: PyTree) -> Params: ...

    @abc.abstractmethod
    def with_params(self, job: Job, learner: PyTree, params: Params, step: int) -> PyTree:
        """Puts parameters into a new learner, for a run that has taken `step` steps."""

    def left_out_of_init_from(self, config: ConfigDict) -> Collection[str]:
        """The entries of `params` that a new run does not take from another, and their keys."""
        return ()

    def with_changes(self, config: ConfigDict, learner: PyTree, changed: Collection[str]) -> PyTree:
        """Applies the `changed` keys of a resumed run whose old values live on in its learner."""
        return learner

    def own_files(
        self, config: ConfigDict, obs_shapes: Shapes, learner: PyTree, step: int
    ) -> dict[str, bytes]:
        """Copies for other programs, by name, to go in each checkpoint. They are never read."""
        return {}


@dataclass(frozen=True)
class HorizonConfig:
    horizon_length: Size = 32
    """Env steps that each gradient passes through."""
    adam_b: tuple[Annotated[float, Must("from 0 up to 1", lambda x: 0 <= x < 1)], ...] = (0.7, 0.95)
    """Adam's two decay rates."""
    max_cotangent_norm: Positive | None = None
    """Bound each env's cotangent at every step."""
    remat: bool = False
    """Recompute steps in the backward pass, to save memory."""


class HorizonAlgorithm(Algorithm):
    """One that follows a gradient through a horizon of steps. It has a `HorizonConfig`."""

    needs_gradients = True
    short_run = math.inf  # Compiling sooner does not slow a gradient through the physics.

    def settle(self, config: ConfigDict) -> None:
        if len(config.adam_b) != 2:
            raise SurefootError(f"adam_b must be two numbers; got {config.adam_b}.")

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:
        if config.horizon_length % config.action_repeat:
            nearest = resolution.nearest_multiple(config.horizon_length, config.action_repeat)
            raise SurefootError(
                f"action_repeat={config.action_repeat} must divide horizon_length="
                f"{config.horizon_length}. The nearest that works is horizon_length={nearest}."
            )

    def wrap_options(self, config: ConfigDict) -> Settings:
        return {"max_cotangent_norm": config.max_cotangent_norm, "remat": config.remat}
