"""What "auto" comes to in the keys that follow the device and the robot."""

import jax

from surefoot.config.keys import OF_TRAINING_ENVS
from surefoot.config.schema import AUTO
from surefoot.core.env import Env
from surefoot.core.nested import Settings
from surefoot.envs import Joystick, Legged, loading
from surefoot.envs.catalogue import class_of
from surefoot.envs.terrain import Terrain
from surefoot.robots.robot import Robot
from surefoot.upstream import envs

MOST_STEPS = 14_700_000  # On a CPU.
_STEPS_TO_CLIMB = {"cpu": 19_600_000, "gpu": 24_500_000}
# A CPU gains nothing from more envs. A GPU runs three times as fast with its own number, and then
# needs more samples.
_ENVS_ON_A_CPU, _ENVS_ON_A_GPU, _MORE_SAMPLES = 256, 1024, 1.5
_TRAINING_PER_EVALUATION, _MOST_EVALUATIONS = 3, 11
_PUSH = "wrappers.push_strength"
# A climb pays later than a stride does, and takes more exploring. A biped's noise would only grow.
_TO_WALK = {"discounting": 0.97, "entropy_cost": 0.002}
_TO_CLIMB = {"discounting": 0.98, "entropy_cost": 0.004}
_OF_THE_ROBOT = ("num_timesteps", _PUSH, *_TO_WALK, *OF_TRAINING_ENVS)
KEYS = ("num_envs", "batch_size", "num_evals", *_OF_THE_ROBOT)


def sized(values: Settings, env: Env | None) -> Settings:
    """The dotted `values`, with none of those left. `env` is the user's own object, if any."""
    values, is_on_a_cpu = dict(values), jax.default_backend() == "cpu"
    if values["num_envs"] == AUTO:
        values["num_envs"] = _ENVS_ON_A_CPU if is_on_a_cpu else _ENVS_ON_A_GPU
    if values.get("batch_size") == AUTO:  # An unroll of each env.
        unrolls = max(values["num_envs"], _ENVS_ON_A_CPU)
        values["batch_size"] = max(unrolls // values["num_minibatches"], 1)
    if values["cheap_physics"] == AUTO:
        can_be = env is None and _is_a(Legged, values["env"])
        values["cheap_physics"] = can_be and not values["physics.substeps"]

    legged = _legged(values, env) if AUTO in map(values.get, _OF_THE_ROBOT) else None
    robot, ground = (legged.robot, legged.ground) if legged else (None, None)
    is_uneven = ground is not None and not ground.is_level
    learning = _TO_CLIMB if is_uneven and robot and len(robot.feet) > 2 else _TO_WALK
    values |= {key: x for key, x in learning.items() if values.get(key) == AUTO}
    if values["terrain_curriculum"] == AUTO:
        values["terrain_curriculum"] = env is None and isinstance(ground, Terrain)
    if values["frequent_commands"] == AUTO:  # They teach a quadruped only to overshoot.
        can_be = env is None and _is_a(Joystick, values["env"])
        values["frequent_commands"] = can_be and robot is not None and robot.is_biped
    if values[_PUSH] == AUTO:  # Legs of 0.3 m or more get the strongest.
        strongest = min(0.3 * robot.speed, 0.5) if robot else 0.5
        values[_PUSH] = (round(strongest / 5, 2), round(strongest, 2))
    if values.get("num_timesteps") == AUTO:
        if is_uneven:
            values["num_timesteps"] = _STEPS_TO_CLIMB["cpu" if is_on_a_cpu else "gpu"]
        else:
            values["num_timesteps"] = int(_steps(robot) * (1 if is_on_a_cpu else _MORE_SAMPLES))
    if values["num_evals"] == AUTO:
        # On a GPU, an evaluation takes as long as an episode of all the training envs.
        steps = max(values["num_envs"], _ENVS_ON_A_CPU) * (values["episode_length"] or 1000)
        intervals = values.get("num_timesteps", 0) // (_TRAINING_PER_EVALUATION * steps)
        values["num_evals"] = min(1 + max(intervals, 1), _MOST_EVALUATIONS)
    return values


def _steps(robot: Robot | None) -> int:
    """Balance takes far longer to learn than a gait, and more joints take longer too."""
    if robot is None:
        return 6_000_000
    joints = max(len(robot.driven), 12)
    return min(
        144_000 * joints if len(robot.feet) > 2 else 6_000_000 + 300_000 * joints, MOST_STEPS
    )


def _is_a(cls: type, name: str) -> bool:
    return cls in getattr(class_of(name), "__mro__", ())


def _legged(values: Settings, env: Env | None) -> Legged | None:
    if env is None and _is_a(Legged, values["env"]):
        files = (values["placeholder_meshes"], values["assets"])
        env = loading.construct(values["env"], "c", *files, None, values["env_overrides"])
    base = None if env is None else envs.innermost(env)
    return base if isinstance(base, Legged) else None
