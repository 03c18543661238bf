"""What the training loop, the checkpoints and the policies need of an algorithm."""

import abc
from collections.abc import Callable, Collection
from typing import ClassVar, NamedTuple

import jax
from ml_collections import ConfigDict

from surefoot.algorithms import ALGORITHMS
from surefoot.algorithms.networks import Networks, Params
from surefoot.config import resolution, sizes
from surefoot.config.schema import Schema
from surefoot.core import nested
from surefoot.core.env import Env, Shapes, State
from surefoot.core.errors import SurefootError, require_choice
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


class Trainer(NamedTuple):
    """An initial state, and the function that trains one epoch from a state and its step count.

    The result must not depend on where the epochs divide the updates. It may donate the state.
    With `lower`, which traces the epoch's program, that compiles during the first evaluation.
    """

    state: TrainState
    epoch: Callable[[TrainState, int], tuple[TrainState, Metrics]]
    lower: Callable[[TrainState], jax.stages.Lowered] | None = None


class Algorithm(abc.ABC):
    """It has no state of its own. `learner` below is one device's, without the device axis."""

    schema: ClassVar[Schema]
    budget_key: ClassVar[str]  # The key that makes a run longer.
    short_run: ClassVar[float] = 10_000  # The largest value of that key for which `is_short`.

    def is_short(self, given: Settings) -> bool:
        """Whether these settings make a run that gains more from compiling soon than it loses."""
        key, tuned = self.budget_key, playground.tuned(self.schema.algorithm, str(given.get("env")))
        own = self.schema.keys[key]
        return own.checked(key, given.get(key, tuned.get(key, own.default))) <= self.short_run

    def resolve(
        self,
        given: Settings,
        own: Objects = NO_OBJECTS,
        trains: bool = True,
        as_trained: Collection[str] = (),
    ) -> ConfigDict:
        """Returns the checked config. Sizes need only fit the devices if it `trains`.

        The keys in `as_trained` have a resumed run's own values, which an earlier release accepted.
        """
        require_choice("algorithm", given.get("algorithm", self.schema.algorithm), ALGORITHMS)
        config = resolution.resolve(self.schema.without_ranges(as_trained), given, own)
        self.settle(config)
        resolution.refuse_idle_keys(self.schema, config)
        if trains:
            if self.schema.needs.one_host and jax.process_count() > 1:
                name = self.schema.algorithm.upper()
                raise SurefootError(f"{name} runs on one host only. Start a single process.")
            sizes.require_shared_evenly(config, "num_envs")
            self.check_training(config)
            self.check_sizes(config)
        return config

    def stored(self, config: Settings) -> ConfigDict:
        """Opens a checkpoint's config, with the keys that were added since at their defaults."""
        try:
            values = self.schema.filled(config)
            self.schema.require_types(values)
        except SurefootError as error:
            raise SurefootError(
                f"The config in this checkpoint.json is damaged: {error} Move the checkpoint out "
                "of the run to use the one before."
            ) from error
        opened = ConfigDict(nested.unflatten(values))
        self.settle(opened)
        return opened

    def settle(self, config: ConfigDict) -> None:  # noqa: B027
        """Settles and checks the keys that depend on each other."""

    def check_training(self, config: ConfigDict) -> None:  # noqa: B027
        """Refuses settings with which it cannot learn. A run that had them still opens."""

    def check_sizes(self, config: ConfigDict) -> None:  # noqa: B027
        """Refuses batch sizes that do not fit each other or the devices."""

    def check_env(self, config: ConfigDict, env: Env, obs_shapes: Shapes) -> None:  # noqa: B027
        """Refuses settings that this single env cannot honour."""

    @abc.abstractmethod
    def budget(self, config: ConfigDict) -> Budget: ...

    @abc.abstractmethod
    def wrap_options(self, config: ConfigDict) -> Settings:
        """Its own arguments of `wrap`, for the training envs, beside those that `needs` implies."""

    @abc.abstractmethod
    def make_networks(
        self, config: ConfigDict, obs_shapes: Shapes, action_size: int
    ) -> Networks: ...

    @abc.abstractmethod
    def blank_params(self, config: ConfigDict, nets: Networks, obs_shapes: Shapes) -> Params:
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
