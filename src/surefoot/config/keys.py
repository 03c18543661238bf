"""The config keys that every algorithm has. Its own are in its file. `schema.py` has the form."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from surefoot.config.schema import (
    FITS_FLOAT32,
    FITS_INT32,
    LIMIT,
    OR_AUTO,
    RESTARTS_ENVS,
    SHAPES_POLICY,
    Count,
    Finite,
    Fraction,
    Must,
    Natural,
    NonNegative,
    OneOf,
    OnlyWith,
    Size,
    keys_of,
)
from surefoot.config.wrappers import Wrappers
from surefoot.core.nested import Settings
from surefoot.physics.precision import PrecisionPolicy
from surefoot.upstream.envs import IMPLS
from surefoot.upstream.xla import AUTOTUNER_FIXES
from surefoot.wrappers import Bounds
from surefoot.wrappers.autoreset import Refill, Starts
from surefoot.wrappers.inject import SOURCES
from surefoot.wrappers.terminate import OnFault
from surefoot.wrappers.tune import INTEGRATORS

NumEnvs = Annotated[Size, RESTARTS_ENVS]
_SHAPED = OnlyWith("shaping.steps")


@dataclass(frozen=True)
class Shaping:
    steps: Natural = 0
    """For a joystick env: train on a shaped reward, which fades into the env's own over the second
    half of this many steps. Evaluations always use the env's own."""
    alive: Annotated[NonNegative, _SHAPED] = 1.5
    """What that reward adds for each second without a fall."""
    speed: Annotated[NonNegative, _SHAPED] = 5.0
    """What it adds for each m/s less of speed error."""
    speed_steps: Annotated[Count, _SHAPED] = 4_500_000
    """That term fades over the second half of these."""


@dataclass(frozen=True)
class Inject:
    rate: Fraction = 0.0
    """Plant a NaN in this fraction of episodes."""
    growth: Annotated[Finite, Must("above 1", lambda x: x > 1)] | None = None
    """In place of the NaN, multiply the source by this at every step from then on."""
    source: Annotated[str, OneOf(SOURCES)] = "qvel"
    """Where it is planted."""
    within: Annotated[Count, FITS_INT32] = 100
    """In one of this many first steps. A shorter episode can escape it."""


@dataclass(frozen=True)
class FaultBounds(Bounds):
    runaway: Annotated[float, OnlyWith("faults.runaways", True)] = Bounds.runaway
    """The speed above which steady growth is a fault."""


@dataclass(frozen=True)
class Faults:
    on_fault: OnFault = "auto"
    """Unless it is truncate, the learner pays for a fault, so that going on is always better."""
    max_share: Fraction = 0.25
    """Stop if more of the recent episodes end in a fault: of the last num_envs, or of 100."""
    runaways: Annotated[bool, RESTARTS_ENVS] = True
    """End blow-ups while they grow, and mask their preceding steps and glitches in learning."""
    end_on_overflow: bool = True
    """Make a step on which Warp dropped something a fault."""
    records: Natural = 10
    """The most fault records to save."""
    history: Annotated[Natural, FITS_FLOAT32] = 0
    """The earlier steps in each record."""
    inject: Inject = Inject()
    bounds: Annotated[FaultBounds, LIMIT] = FaultBounds()
    """The largest healthy magnitude."""


@dataclass(frozen=True)
class Physics:
    iterations: Size | None = None
    """Of the solver. The env's by default."""
    ls_iterations: Size | None = None
    """Of its line search. The env's by default."""
    integrator: Annotated[str, OneOf(INTEGRATORS)] | None = None
    """The env's by default."""
    substeps: Size | None = None
    """Split each physics step into this many."""
    naconmax: Annotated[Count, FITS_INT32] | None = None
    """Warp's contacts on a device. It follows num_envs by default."""
    njmax: Size | None = None
    """Warp's constraint rows for each env."""


@dataclass(frozen=True)
class XLA:
    """These concern the whole process, and are applied before the rest is resolved."""

    autotuner_fix: Annotated[str, OneOf(AUTOTUNER_FIXES)] = "off"
    """For "results do not match the reference". Each includes those before it."""
    deterministic: bool = False
    """Ask XLA and Warp for deterministic GPU kernels, which are slower."""
    cache: bool = True
    """Keep compiled programs: in JAX's folder, or ~/.cache/surefoot/xla."""


@dataclass(frozen=True)
class Log:
    tensorboard: bool = False
    """Copy the log to RUN/tensorboard."""
    wandb_project: str | None = None
    """Copy the log to this Weights & Biases project."""


@dataclass(frozen=True)
class Config:
    env: str = ""
    """A name from `surefoot envs`, or path/to/file.py:Class."""
    eval_env: str | None = None
    """Another env to evaluate on, built with the same settings."""
    env_overrides: Settings = field(default_factory=dict)
    """The env's own config, such as env_overrides.sim_dt=0.002."""
    impl: Annotated[str, OneOf(("auto", *IMPLS)), RESTARTS_ENVS] = "auto"
    """The physics backend. Warp on a GPU, and otherwise C MuJoCo where that is faster than JAX.
    Gradients, float64 and Brax's envs get JAX."""
    placeholder_meshes: bool = False
    """Load a robot offline, with placeholders for its meshes."""
    assets: str | None = None
    """A clone of MuJoCo Menagerie. Without it, one is downloaded."""
    precision: Annotated[PrecisionPolicy, RESTARTS_ENVS] = "float32"
    """Of the physics."""
    cheap_physics: Annotated[bool, OR_AUTO, RESTARTS_ENVS] = False
    """Train a legged robot on cheaper solver settings. Evaluations keep the env's own. Auto does so
    where it can."""
    frequent_commands: Annotated[bool, OR_AUTO] = False
    """Train a Joystick on commands that change three times as often, and are more often zero.
    Evaluations keep the env's own. Auto does so for a biped."""
    terrain_curriculum: Annotated[bool, OR_AUTO, RESTARTS_ENVS] = False
    """Train on steps that grow as the robot gets over them. Evaluations keep fixed levels. Auto
    does so on endless terrain."""

    randomization: Annotated[Literal["auto", "off", "once", "episode"], RESTARTS_ENVS] = "auto"
    """When each env draws a model. For every episode, where the env has a randomizer."""
    randomization_fn: Annotated[str | None, RESTARTS_ENVS] = None
    """A randomizer in place of the env's own, as path/to/file.py:function."""
    recompute: Annotated[bool, RESTARTS_ENVS] = True
    """Derive the constants that follow randomized fields, as the compiler would."""

    keep: tuple[str, ...] = ()
    """The `info` keys that survive a reset."""
    starts: Annotated[Starts, RESTARTS_ENVS] = "fresh"
    """A new start for every episode, or each env's first again."""
    episode_length: Size | None = None
    """Of evaluation episodes. The env's by default."""
    train_episode_length: Annotated[Count, FITS_INT32] | None = None
    """Of training episodes. The same by default."""
    action_repeat: Size | None = None
    """Env steps for each action. The env's by default."""

    seed: Annotated[Natural, RESTARTS_ENVS] = 0
    """Of all random numbers. Several, as in 0,1,2, train one run each, in RUN/seed0 and so on."""
    num_evals: Annotated[Count, OR_AUTO] = 10
    """Evenly spaced. With more than one, the first is of the policy before training. Auto keeps
    them to a small part of a PPO run."""
    num_eval_envs: Size = 128
    """Episodes in each evaluation."""
    deterministic_eval: bool = True
    """Evaluate without exploration noise."""
    normalize_observations: Annotated[bool, SHAPES_POLICY] = True
    """By their running mean and std."""
    max_devices_per_host: Count | None = None
    """All local devices by default."""
    target_return: Finite | None = None
    """Stop at the first evaluation that reaches it."""
    init_from: str | None = None
    """Start from the networks of this run or checkpoint."""
    keep_checkpoints: Count = 3
    """How many of the latest stay, beside the best."""

    wrappers: Wrappers = field(default_factory=Wrappers)
    shaping: Shaping = Shaping()
    faults: Faults = Faults()
    physics: Physics = Physics()
    xla: XLA = XLA()
    log: Log = Log()


@dataclass(frozen=True)
class Staggering:
    stagger: Annotated[bool, RESTARTS_ENVS] = True
    """Cut each env's first episode at a random time."""


@dataclass(frozen=True)
class Unrolling(Staggering):
    refill: Refill = "auto"
    """Make starts and report faults in the step, or between unrolls. Auto does so between unrolls,
    unless they are longer than an episode."""


# Each turns on the env's key of that name, in the training envs alone.
OF_TRAINING_ENVS = ("cheap_physics", "frequent_commands", "terrain_curriculum")
SHARED = keys_of(Config)
