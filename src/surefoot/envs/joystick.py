"""The task of following a velocity command, for any legged robot."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.env import Info
from surefoot.core.nested import Bound, Settings, numbers_in
from surefoot.core.terms import ObservationTerm
from surefoot.envs import gait
from surefoot.envs.legged import Legged, Values
from surefoot.robots.robot import two_digits

_CLOCK = "sine and cosine of 2 pi * clock_frequency * seconds; zeros while the command is all zero"
_ALL_ZERO, _PART_ZERO = 0.1, 0.3  # The chances that a command is, and that each part of it is.


class Joystick(Legged):
    """Follow a command of forward speed, sideways speed and turn rate, with any legged robot.

    Lengths, speeds and times are in units of the robot's leg, so one set of weights suits any size.
    """

    policy_depends_on = (*Legged.policy_depends_on, "gait.frequency")
    reward_weights: ClassVar[dict[str, float]] = {
        "alive": 20.0,
        "speed": 6.0,
        "speed_error": -16.0,
        "turn": 2.0,
        "turn_error": -2.0,
        "lift": -12.0,
        "tuck": -4.0,
        "unload": -10.0,
        "stride": -12.0,
        "tilt": -15.0,
        "height": -10.0,
        "bounce": -8.0,
        "wobble": -2.0,
        "pose": -1.0,
        "action_rate": -0.5,
        "torque": -0.2,
    }

    @classmethod
    def default_config(cls) -> ConfigDict:
        config = super().default_config()
        config.command = {"limits": None, "seconds": 6.0}
        config.frequent_commands = False
        config.gait = dict.fromkeys(("frequency", "step_height", "offsets", "inward"))
        config.gait.standing_weight = 0.2  # So that a robot that stands may step to catch itself.
        return config

    def __init__(
        self, config: ConfigDict | None = None, config_overrides: Settings | None = None
    ) -> None:
        super().__init__(config, config_overrides)
        config, robot = self._config, self.robot
        (self._seconds,) = numbers_in("command.seconds", config.command.seconds, 1)
        numbers_in("gait.standing_weight", config.gait.standing_weight, 1, "0 or more")
        self._all_zero, self._part_zero = _ALL_ZERO, np.full(3, _PART_ZERO)
        self._negative = np.full(3, 0.5)  # The chance that each part is.
        if config.terrain_curriculum:  # A robot that goes in circles seldom meets a whole flight.
            self._part_zero = np.array([0.15, 0.5, 0.6])
            self._negative[0] = 0.5 if robot.is_biped else 0.25
        if config.frequent_commands:  # A biped falls as it stops, unless it has often done so.
            self._seconds, self._all_zero = self._seconds / 3, 2.5 * _ALL_ZERO
        # A biped has its balance to keep, and sways less with its feet close together.
        self._speed = speed = robot.speed * (0.6 if robot.is_biped else 1.0)
        inward = min(0.35 * np.ptp(robot.footprint[:, 1]), robot.gap - 0.08 * robot.length) / 2
        # A foot needs time and height to get up a step. A biped's steps are low for its legs.
        pace, lift = (0.6, 0.17) if robot.is_biped or self.ground.is_level else (0.44, 0.28)
        defaults = {
            "command.limits": [0.6 * speed, 0.35 * speed, 0.2 / robot.time],
            "gait.frequency": [pace / robot.time],
            "gait.step_height": [lift * robot.length],
            "gait.inward": [max(inward, 0) if robot.is_biped else 0],
            "gait.offsets": gait.alternating(robot.footprint),
        }
        for key, default in defaults.items():
            given = [two_digits(x) for x in default] if config[key] is None else config[key]
            if len(default) == 1:
                bound: Bound = "0 or more" if key == "gait.inward" else "above 0"
                self.settle({key: numbers_in(key, given, 1, bound)[0]})
            else:
                self.settle({key: numbers_in(key, given, len(default), "0 or more")})
        self.command_limits = np.array(config.command.limits)

        units, meaning = "m/s, m/s, rad/s", "vx, vy, yaw rate"
        command = ObservationTerm(
            "command", 3, units, "command_axes", meaning=meaning, mirror=(1, -1, -1)
        )
        # In a walk or a trot, left and right are half a cycle apart. In a bound they are together.
        lag = gait.lag(robot.footprint, config.gait.offsets)
        self.mirror_delay = lag / config.gait.frequency
        clock = ObservationTerm("clock", 2, meaning=_CLOCK, mirror=(-1, -1) if lag else (1, 1))
        after_sensed = sum(term.name != "scan" for term in self.observation_terms["state"])
        for terms in self.observation_terms.values():
            terms[after_sensed:after_sensed] = command, clock

        steps, limits = config.gait, config.command.limits
        self.summary |= {
            "gait": f"{steps.frequency:g} Hz, {steps.step_height:g} m high, with the feet at "
            f"{', '.join(f'{x:g}' for x in steps.offsets)} of the cycle",
            "commands": "up to {:g} m/s ahead, {:g} m/s sideways and {:g} rad/s".format(*limits),
        }
        if config.frequent_commands:
            self.summary["commands"] += f". In training they last about {self._seconds:.2g} s"

    def first_info(self, rng: jax.Array) -> Info:
        return self._new_command(rng)

    def next_info(self, info: Info, rng: jax.Array) -> Info:
        left = info["steps_until_next_cmd"] - 1
        same = {"command": info["command"], "steps_until_next_cmd": left}
        return {k: jnp.where(left, same[k], new) for k, new in self._new_command(rng).items()}

    def readings(self, data: mjx.Data, info: Info) -> Values:
        phase = 2 * jnp.pi * self._config.gait.frequency * data.time
        clock = jnp.stack([jnp.sin(phase), jnp.cos(phase)]) * info["command"].any()
        return super().readings(data, info) | {"command": info["command"], "clock": clock}

    def reward_terms(self, data: mjx.Data, readings: Values, action: jax.Array) -> Values:
        robot, config, square = self.robot, self._config.gait, jnp.square
        command, velocity, feet = (readings[name] for name in ("command", "velocity", "feet"))
        spin, down = (readings[name] @ robot.axes for name in ("gyro", "gravity"))
        speed_error = (velocity[:2] - command[:2]) / self._speed
        turn_error = (spin[2] - command[2]) * robot.time / 0.2

        cycles = config.frequency * data.time + np.array(config.offsets)
        is_moving = command.any()
        aim = is_moving * gait.within_reach(command[:2], velocity[:2], 0.25 * robot.speed)
        strides = gait.strides(cycles, config.frequency, robot.footprint[:, :2], aim, command[2])
        strides -= is_moving * (np.sign(robot.footprint[:, :2]) * [0, config.inward])
        lifts, rise = is_moving * gait.lifts(cycles), feet[:, 2] - robot.footprint[:, 2]
        gait_terms = {
            "lift": square(readings["clearance"] / config.step_height - lifts).clip(max=1).mean(),
            # The same in the base's frame, which pays a biped before it can shift its weight.
            "tuck": square((rise - rise.min()) / config.step_height - lifts).clip(max=1).mean(),
            "unload": (readings["load"].clip(max=2) * jnp.sqrt(lifts)).mean(),
            "stride": square((feet[:, :2] - strides) / robot.length).sum(axis=1).mean(),
        }
        terms = gait_terms | {
            "alive": jnp.ones(()),
            "speed": jnp.exp(-square(speed_error / 0.13).sum()),
            "speed_error": gait.smooth_norm(speed_error, 0.02),
            "turn": jnp.exp(-square(turn_error / 0.35)),
            "turn_error": gait.smooth_norm(turn_error, 0.05),
            "tilt": square(down[:2]).sum(),
            "height": square(readings["height"] / robot.length),
            "bounce": square(velocity[2] / robot.speed),
            "wobble": square(spin[:2] * robot.time).sum(),
            "pose": square(readings["joint_position"] - self.default_pose).mean(),
            "action_rate": square(action - readings["last_action"]).mean(),
            "torque": square(readings["joint_torque"] * robot.units / robot.torque).mean(),
        }
        if not self.ground.is_level:
            terms |= self._on_uneven_ground(terms, readings, lifts)
        weight = jnp.where(is_moving, 1, config.standing_weight)
        return terms | {name: weight * terms[name] for name in gait_terms}

    def _on_uneven_ground(self, terms: Values, readings: Values, lifts: jax.Array) -> Values:
        """What the ground asks of the robot is not charged. On a level patch, little changes."""
        robot, ground, step = self.robot, readings["ground"], self._config.gait.step_height
        edges = readings["ground_near"] - ground
        # A swinging foot must clear the edges near it, and may go higher. Any other must be down.
        lifted = readings["clearance"] / (step + edges)
        amiss = jnp.where(lifts > 0, lifts - lifted, readings["clearance"] / step)
        # The trunk leans with the ground, or short legs could not reach the next step. It may lean
        # more as the lower legs sag. A biped stays upright.
        slope = np.linalg.pinv(robot.footprint[:, :2]) @ ground * (not robot.is_biped)
        down = (readings["gravity"] @ robot.axes)[:2]
        allowed = down.clip(*jnp.sort(-np.array([[0.7], [2]]) * slope, axis=0))
        unevenness = (readings["ground_near"].max() - ground.min()) / robot.length
        asked = gait.smooth_norm(readings["command"][:2] / self._speed, 0.02)
        headway = (1 - terms["speed_error"] / asked).clip(min=0) * (not robot.is_biped)
        eased = {name: terms[name] for name in ("bounce", "pose", "wobble", "stride")}
        eased["tilt"] = jnp.square(down - allowed).sum()
        return {name: x / (1 + 4 * unevenness) for name, x in eased.items()} | {
            # Without this it pays to stall at a tall step. A biped's steps are low.
            "speed": terms["speed"] + 3 * unevenness.clip(max=1) * headway,
            "lift": jnp.square(amiss.clip(0, 1)).mean(),
            "tuck": terms["tuck"] * (1 - unevenness / 0.17).clip(min=0),
            # It may stand tall to clear an edge.
            "height": terms["height"] / (1 + 20 * unevenness * (readings["height"] > 0)),
        }

    def _new_command(self, key: jax.Array) -> Values:
        draws = jax.random.uniform(key, (8,))
        is_on = (draws[3:6] > self._part_zero) & (draws[6] > self._all_zero)
        steps = jnp.ceil((0.5 + draws[7]) * self._seconds / self.dt)
        shares = draws[:3] - self._negative
        shares /= jnp.where(shares < 0, self._negative, 1 - self._negative)
        return {
            "command": is_on * shares * self.command_limits,
            "steps_until_next_cmd": steps.astype(jnp.int32),
        }

    @property
    def onnx_metadata(self) -> Settings:
        return super().onnx_metadata | {
            "clock_frequency": self._config.gait.frequency,
            "command_limits": self._config.command.limits,
        }
