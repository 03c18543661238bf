"""The config keys that every algorithm has. Each algorithm's own are in its file."""

import dataclasses
import math
from typing import get_args

from surefoot.config import wrappers
from surefoot.config.schema import COUNT, LIMIT, NON_NEGATIVE, SHARE, Key, Range
from surefoot.physics.precision import POLICIES
from surefoot.upstream.envs import IMPLS
from surefoot.upstream.xla import AUTOTUNER_FIXES
from surefoot.wrappers import Bounds
from surefoot.wrappers.autoreset import Refill, Starts
from surefoot.wrappers.inject import SOURCES
from surefoot.wrappers.terminate import OnFault
from surefoot.wrappers.tune import INTEGRATORS

_ENV = {
    "env": Key("", "A name from `surefoot envs`, or path/to/file.py:Class."),
    "eval_env": Key(None, "Another env to evaluate on, built with the same settings.", kind=str),
    "env_overrides": Key({}, "The env's own config, such as env_overrides.sim_dt=0.002."),
    "impl": Key(
        "auto",
        "The physics backend. Warp on a GPU, and otherwise C MuJoCo where that is faster than JAX. "
        "Gradients, float64 and Brax's envs get JAX.",
        ("auto", *IMPLS),
        restarts_envs=True,
    ),
    "placeholder_meshes": Key(False, "Load a robot offline, with stand-ins for its meshes."),
    "assets": Key(None, "A clone of MuJoCo Menagerie. Without it, one is downloaded.", kind=str),
    "precision": Key("float32", "Of the physics.", POLICIES, restarts_envs=True),
    "randomization": Key(
        "auto",
        "When each env draws a model. For every episode, where the env has a randomizer.",
        ("auto", "off", "once", "episode"),
        restarts_envs=True,
    ),
    "randomization_fn": Key(
        None,
        "A randomizer in place of the env's own, as path/to/file.py:function.",
        kind=str,
        restarts_envs=True,
    ),
    "recompute": Key(
        True,
        "Derive the constants that follow randomized fields, as the compiler would.",
        restarts_envs=True,
    ),
    "keep": Key((), "The `info` keys that survive a reset."),
    "starts": Key(
        "fresh",
        "A new start for every episode, or each env's first again.",
        get_args(Starts),
        restarts_envs=True,
    ),
    "episode_length": Key(None, "Of evaluation episodes. The env's by default.", COUNT, int),
    "train_episode_length": Key(None, "Of training episodes. The same by default.", COUNT, int),
    "action_repeat": Key(None, "Env steps for each action. The env's by default.", COUNT, int),
}

_RUN = {
    "seed": Key(
        0,
        "Of all random numbers. Several, as in 0,1,2, train one run each, in RUN/seed0 and so on.",
        NON_NEGATIVE,
        restarts_envs=True,
    ),
    "num_evals": Key(10, "Evenly spaced. With more than one, the first is before training.", COUNT),
    "num_eval_envs": Key(128, "Episodes in each evaluation.", COUNT),
    "deterministic_eval": Key(True, "Evaluate without exploration noise."),
    "normalize_observations": Key(True, "By their running mean and spread.", shapes_policy=True),
    "max_devices_per_host": Key(None, "All local devices by default.", COUNT, int),
    "target_return": Key(None, "Stop at the first evaluation that reaches it.", kind=float),
    "init_from": Key(None, "Start from the networks of this run or checkpoint.", kind=str),
    "keep_checkpoints": Key(3, "How many of the latest stay, beside the best.", COUNT),
}

SHAPING = {
    "shaping.steps": Key(
        0,
        "For a joystick env: train on a shaped reward, which fades into the env's own over the "
        "second half of this many steps. Evaluations always use the env's own.",
        NON_NEGATIVE,
    ),
    "shaping.alive": Key(
        1.5, "What that reward adds for each second without a fall.", NON_NEGATIVE
    ),
    "shaping.speed": Key(5.0, "What it adds for each m/s less of speed error.", NON_NEGATIVE),
    "shaping.speed_steps": Key(4_500_000, "That term fades over the second half of these.", COUNT),
}

_FAULTS = {
    "faults.on_fault": Key(
        "auto", "Auto truncates once an env has had a negative reward.", get_args(OnFault)
    ),
    "faults.max_share": Key(
        0.25,
        "Stop if more of the recent episodes end in a fault: of the last num_envs, or of 100.",
        SHARE,
    ),
    "faults.runaways": Key(
        True,
        "End blow-ups while they grow, and leave their lead-up and glitches out of learning.",
        restarts_envs=True,
    ),
    "faults.end_on_overflow": Key(True, "Make a step on which Warp dropped something a fault."),
    "faults.records": Key(10, "The most fault records to save.", NON_NEGATIVE),
    "faults.history": Key(0, "The earlier steps in each record.", NON_NEGATIVE),
    "faults.inject.rate": Key(0.0, "Plant a NaN in this share of episodes.", SHARE),
    "faults.inject.growth": Key(
        None,
        "In place of the NaN, multiply the source by this at every step from then on.",
        Range("above 1", math.nextafter(1, 2)),
        float,
    ),
    "faults.inject.source": Key("qvel", "Where it is planted.", SOURCES),
    "faults.inject.within": Key(
        100, "In one of this many first steps. A shorter episode can escape it.", COUNT
    ),
}

_BOUNDS = {
    f"faults.bounds.{name}": Key(bound, f"The largest healthy magnitude in {name}.", LIMIT)
    for name, bound in dataclasses.asdict(Bounds()).items()
} | {
    "faults.bounds.runaway": Key(
        Bounds().runaway,
        "The speed above which steady growth is a fault.",
        LIMIT,
        only_with=("faults.runaways", True),
    )
}

_PHYSICS = {
    "physics.iterations": Key(None, "Of the solver. The env's by default.", COUNT, int),
    "physics.ls_iterations": Key(None, "Of its line search. The env's by default.", COUNT, int),
    "physics.integrator": Key(None, "The env's by default.", INTEGRATORS, str),
    "physics.substeps": Key(None, "Split each physics step into this many.", COUNT, int),
    "physics.naconmax": Key(
        None, "Warp's contacts on a device. It follows num_envs by default.", COUNT, int
    ),
    "physics.njmax": Key(None, "Warp's constraint rows for each env.", COUNT, int),
}

# These concern the whole process, and are applied before the rest is resolved.
PROCESS = {
    "xla.autotuner_fix": Key(
        "off",
        'For "results do not match the reference". Each includes those before it.',
        AUTOTUNER_FIXES,
    ),
    "xla.deterministic": Key(False, "Ask XLA for deterministic GPU kernels, which are slower."),
    "xla.cache": Key(True, "Keep compiled programs: in JAX's folder, or ~/.cache/surefoot/xla."),
}

_LOG = {
    "log.tensorboard": Key(False, "Copy the log to RUN/tensorboard."),
    "log.wandb_project": Key(None, "Copy the log to this Weights & Biases project.", kind=str),
}

SHARED: dict[str, Key] = (
    _ENV | wrappers.KEYS | _RUN | SHAPING | _FAULTS | _BOUNDS | _PHYSICS | PROCESS | _LOG
)
STAGGER = Key(True, "Cut each env's first episode at a random time.", restarts_envs=True)
REFILL = Key(
    "auto",
    "Make starts and report faults in the step, or around each unroll, as on a GPU by default.",
    get_args(Refill),
)
TRIAL = {
    "num_envs": 8,
    "num_eval_envs": 8,
    "num_evals": 2,
    "episode_length": 20,
    "train_episode_length": 20,
}


def num_envs(default: int) -> Key:
    return Key(default, "Training envs, over all devices.", COUNT, restarts_envs=True)
