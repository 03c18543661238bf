"""Any legged robot's MJCF, as the task of following a velocity command."""

import math
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
import numpy as np
from jax.scipy.spatial.transform import Rotation
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import State

from surefoot.core.env import Info
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings, numbers_in
from surefoot.core.terms import ObservationTerm, observe
from surefoot.core.trees import PyTree
from surefoot.envs import gait, legged, mjcf
from surefoot.physics.buffers import DEFAULT_BATCH

Values = dict[str, jax.Array]
_FALLEN_TILT = math.radians(60)
_CLOCK = "sine and cosine of 2 pi * clock_frequency * seconds; zeros while the command is all zero"
_ALL_ZERO, _PART_ZERO = 0.1, 0.3  # The chances that a command is, and that each part of it is.


class Joystick(playground.MjxEnv):
    """Follow a command of forward speed, sideways speed and turn rate, with any legged robot.

    Lengths, speeds and times are in units of the robot's leg, so one set of weights suits any size.

    Attributes:
        archive: the model's files, which a run keeps and hands back as `xml`.
        robot: what was read from the model.
        observation_terms: of "state", which a robot can sense, and of the critic's
            "privileged_state". To add one, append it and give it a value in `readings`.
    """

    contacts_per_env = 48
    # With `archive` and `observation_terms`, all that a stored policy takes for granted.
    policy_depends_on = (
        *("joints", "pose", "forward", "action_scale", "kp", "kv"),
        *("ctrl_dt", "gait.frequency"),
    )
    reward_weights: ClassVar[dict[str, float]] = {
        "alive": 5.0,
        "speed": 2.5,
        "speed_error": -5.0,
        "turn": 1.0,
        "turn_error": -1.0,
        "lift": -5.0,
        "tuck": -2.0,
        "unload": -5.0,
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
        """What is None follows from the model."""
        return ConfigDict(
            {
                "xml": "",
                **dict.fromkeys(("base", "joints", "pose", "feet", "forward")),
                **dict.fromkeys(("kp", "kv", "torque_limit", "no_load_speed")),
                "action_scale": None,
                "noise_level": 1.0,
                "command": {"limits": None, "seconds": 6.0},
                "gait": dict.fromkeys(("frequency", "step_height", "offsets")),
                "reward_weights": dict(cls.reward_weights),
                "ctrl_dt": 0.02,
                "sim_dt": None,
                "episode_length": 1000,
                "action_repeat": 1,
                "impl": "jax",
                "naconmax": DEFAULT_BATCH * cls.contacts_per_env,
                "njmax": 256,
            }
        )

    def __init__(
        self, config: ConfigDict | None = None, config_overrides: Settings | None = None
    ) -> None:
        super().__init__(config or self.default_config(), config_overrides)
        config = self._config
        _require_valid(config)
        self._path = Path(config.xml).expanduser().absolute()
        self.archive = mjcf.archived(self._path)
        self.robot = robot = legged.read_robot(self.archive.spec(), config)
        try:
            self._mjx_model = mjx.put_model(robot.model, impl=config.impl)
        except NotImplementedError as error:
            message = f'impl="{config.impl}" lacks a part of this model: {error}. Use impl="c".'
            raise SurefootError(message) from error
        self._settle(config)

        model, joints = robot.model, [servo.joint for servo in robot.driven]
        self._actuators = np.array([servo.actuator for servo in robot.driven])
        self._qpos, self._qvel = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self._base_qpos = model.jnt_qposadr[model.body_jntadr[robot.base]] + np.arange(7)
        self._base_qvel = model.body_dofadr[robot.base] + np.arange(6)
        self.base_body, self.default_pose = robot.base, robot.qpos[self._qpos]
        self.command_limits = np.array(config.command.limits)

        n, base, term = len(joints), model.body(robot.base).name or "base", ObservationTerm
        level, pose = config.noise_level, config.pose
        rad = "rad" if (robot.units == 1).all() else "(rad or m)"
        sensed = [
            term("gyro", 3, "rad/s", base, scale=0.25, noise=0.1 * level),
            term("gravity", 3, "", base, noise=0.025 * level, meaning="a unit vector, downwards"),
            term("joint_position", n, rad, noise=0.01 * level, offset=pose),
            term("joint_velocity", n, f"{rad}/s", scale=0.05, noise=0.5 * level),
            term("last_action", n, meaning="as the policy gave it; zeros at first"),
            term("command", 3, "m/s, m/s, rad/s", "command_axes", meaning="vx, vy, yaw rate"),
            term("clock", 2, meaning=_CLOCK),
        ]
        unsensed = [
            term("velocity", 3, "m/s", "command_axes"),
            term("height", 1, "m", meaning="above the lowest foot, less that as it stands"),
            term("feet", 3 * len(robot.feet), "m", "command_axes"),
            term("clearance", len(robot.feet), "m", meaning="of each foot, above the lowest"),
            term("load", len(robot.feet), meaning="on each foot, over its share of the weight"),
        ]
        self.observation_terms = {"state": sensed, "privileged_state": sensed + unsensed}

    def _settle(self, config: ConfigDict) -> None:
        """Writes what follows from the model into the config, where a run records it."""
        robot = self.robot
        # A biped has its balance to keep.
        self._speed = speed = robot.speed * (1.0 if len(robot.feet) > 2 else 0.6)
        stiffest = max(robot.choices["kp"] * robot.units**2)
        softness = legged.STIFFNESS * robot.load * robot.length / stiffest
        self._torque = robot.load * robot.length / min(softness, 1)  # Stiff joints take more.
        units = robot.units if np.ptp(robot.units) else robot.units[:1]
        defaults = {
            "action_scale": np.clip(0.5 * softness ** (1 / 3), 0.4, 1) * units,
            "command.limits": [0.6 * speed, 0.35 * speed, 0.2 / robot.time],
            "gait.frequency": [0.48 / robot.time],
            "gait.step_height": [0.17 * robot.length],
            "gait.offsets": gait.alternating(robot.footprint),
        }
        settled = dict(robot.choices)
        for key, default in defaults.items():
            given = [float(f"{x:.2g}") for x in default] if config[key] is None else config[key]
            count = len(default)
            values = numbers_in(key, given, count, "0 or more" if count > 1 else "above 0")
            settled[key] = values if values[1:] else values[0]
        with config.ignore_type():
            config.update_from_flattened_dict(settled)
        self._sim_dt = config.sim_dt

    def reset(self, rng: jax.Array) -> State:
        rng, for_pose, for_speed, for_command, for_noise = jax.random.split(rng, 5)
        config, robot = self._config, self.robot
        bend = 0.1 * robot.units * jax.random.uniform(for_pose, self._qpos.shape, minval=-1)
        shove = 0.15 * robot.speed * jax.random.uniform(for_speed, (2,), minval=-1)
        qpos = jnp.array(robot.qpos).at[self._base_qpos[2]].add(0.05 * robot.length)
        data = mjx.make_data(
            robot.model, impl=config.impl, naconmax=config.naconmax, njmax=config.njmax
        ).replace(
            qpos=qpos.at[self._qpos].add(bend),
            qvel=jnp.zeros(robot.model.nv).at[self._base_qvel[:2]].set(shove),
            ctrl=jnp.array(robot.ctrl),
            act=jnp.array(robot.act),
        )
        data = mjx.forward(self.mjx_model, data)
        info = {"rng": rng, "last_action": jnp.zeros(self.action_size)}
        info |= self._new_command(for_command)
        metrics = {f"reward/{name}": jnp.zeros(()) for name in config.reward_weights}
        obs = self._observe(data, info, for_noise)
        return State(data, obs, jnp.zeros(()), jnp.zeros(()), metrics, info)

    def step(self, state: State, action: jax.Array) -> State:
        robot, weights = self.robot, self._config.reward_weights
        targets = self.default_pose + np.array(self._config.action_scale) * action
        ctrl = jnp.array(robot.ctrl).at[self._actuators].set(targets)
        data = playground.step(self.mjx_model, state.data, ctrl, self.n_substeps)

        readings = self.readings(data, state.info)
        terms = self.reward_terms(data, readings, action)
        for name in terms.keys() ^ set(weights):
            raise SurefootError(f"{name!r} must be in both reward_weights and reward_terms.")
        rewards = {f"reward/{name}": weights[name] * term for name, term in terms.items()}
        has_tipped = -readings["gravity"] @ robot.axes[:, 2] < math.cos(_FALLEN_TILT)
        has_fallen = has_tipped | (readings["height"] < -robot.drop)

        rng, for_command, for_noise = jax.random.split(state.info["rng"], 3)
        info = state.info | {"rng": rng, "last_action": action}
        info["steps_until_next_cmd"] = left = info["steps_until_next_cmd"] - 1
        info |= {k: jnp.where(left, info[k], x) for k, x in self._new_command(for_command).items()}
        return state.replace(
            data=data,
            obs=self._observe(data, info, for_noise),
            reward=self.dt * sum(rewards.values()),
            done=has_fallen.astype(state.done.dtype),
            metrics=state.metrics | rewards,
            info=info,
        )

    def readings(self, data: mjx.Data, info: Info) -> Values:
        """The value of each observation term, without noise."""
        robot, velocity = self.robot, data.qvel[self._base_qvel]
        rotation = Rotation.from_quat(jnp.roll(data.qpos[self._base_qpos[3:]], -1)).as_matrix()
        feet = data.site_xpos[robot.feet] - data.xpos[robot.base]
        rise = feet[:, 2] - robot.footprint[:, 2]
        phase = 2 * jnp.pi * self._config.gait.frequency * data.time
        return {
            "gyro": velocity[3:],
            "gravity": -rotation[2],
            "joint_position": data.qpos[self._qpos],
            "joint_velocity": data.qvel[self._qvel],
            "last_action": info["last_action"],
            "command": info["command"],
            "clock": jnp.stack([jnp.sin(phase), jnp.cos(phase)]) * info["command"].any(),
            "velocity": velocity[:3] @ rotation @ robot.axes,
            "height": -rise.min(),
            "feet": feet @ data.xmat[robot.base] @ robot.axes,
            "load": data.sensordata[-len(robot.feet) :] / robot.load,
            "clearance": rise - rise.min(),  # Above the lowest foot, so it holds on any ground.
        }

    def reward_terms(self, data: mjx.Data, readings: Values, action: jax.Array) -> Values:
        """Each is multiplied by its entry in `reward_weights`, and by the seconds in a step."""
        robot, config, square = self.robot, self._config.gait, jnp.square
        command, velocity, feet = (readings[name] for name in ("command", "velocity", "feet"))
        spin, down = (readings[name] @ robot.axes for name in ("gyro", "gravity"))
        speed_error = (velocity[:2] - command[:2]) / self._speed
        turn_error = (spin[2] - command[2]) * robot.time / 0.2

        cycles = config.frequency * data.time + np.array(config.offsets)
        is_moving = command.any()
        aim = is_moving * gait.within_reach(command[:2], velocity[:2], 0.25 * robot.speed)
        strides = gait.strides(cycles, config.frequency, robot.footprint[:, :2], aim, command[2])
        lifts, rise = is_moving * gait.lifts(cycles), feet[:, 2] - robot.footprint[:, 2]
        torques = data.actuator_force[self._actuators]
        return {
            "alive": jnp.ones(()),
            "speed": jnp.exp(-square(speed_error / 0.13).sum()),
            "speed_error": gait.smooth_norm(speed_error, 0.02),
            "turn": jnp.exp(-square(turn_error / 0.35)),
            "turn_error": gait.smooth_norm(turn_error, 0.05),
            "lift": square(readings["clearance"] / config.step_height - lifts).clip(max=1).mean(),
            # The same in the base's frame, which pays a biped before it can shift its weight.
            "tuck": square((rise - rise.min()) / config.step_height - lifts).clip(max=1).mean(),
            "unload": (readings["load"].clip(max=2) * jnp.sqrt(lifts)).mean(),
            "stride": square((feet[:, :2] - strides) / robot.length).sum(axis=1).mean(),
            "tilt": square(down[:2]).sum(),
            "height": square(readings["height"] / robot.length),
            "bounce": square(velocity[2] / robot.speed),
            "wobble": square(spin[:2] * robot.time).sum(),
            "pose": square(readings["joint_position"] - self.default_pose).mean(),
            "action_rate": square(action - readings["last_action"]).mean(),
            "torque": square(torques * robot.units / self._torque).mean(),
        }

    def _observe(self, data: mjx.Data, info: Info, key: jax.Array) -> Values:
        readings = self.readings(data, info)
        return {
            name: observe(terms, readings, key if name == "state" else None)
            for name, terms in self.observation_terms.items()
        }

    def _new_command(self, key: jax.Array) -> Values:
        draws = jax.random.uniform(key, (8,))
        is_on = (draws[3:6] > _PART_ZERO) & (draws[6] > _ALL_ZERO)
        steps = jnp.ceil((0.5 + draws[7]) * self._config.command.seconds / self.dt)
        return {
            "command": is_on * (2 * draws[:3] - 1) * self.command_limits,
            "steps_until_next_cmd": steps.astype(jnp.int32),
        }

    @staticmethod
    def domain_randomize(model: mjx.Model, rng: jax.Array) -> tuple[mjx.Model, PyTree]:
        """Draws friction, every body's mass, a payload, its centre of mass, and the gains."""
        sensor = mjx.name2id(model, mujoco.mjtObj.mjOBJ_SENSOR, legged.VELOCIMETER)
        of_base = model.body_weldid == model.site_bodyid[model.sensor_objid[sensor]]
        trunk = jnp.argmax(of_base * model.body_mass)
        radius = jnp.sqrt(model.body_inertia[trunk].sum() / 2 / model.body_mass[trunk])
        # A position servo has its gains at 0 and in its bias, and a DC motor at 4 and 6.
        at = np.arange(model.actuator_gainprm.shape[1])
        has_curve = model.actuator_gaintype[:, None] == int(mujoco.mjtGain.mjGAIN_DCMOTOR)

        def draw(key: jax.Array) -> Values:
            keys = iter(jax.random.split(key, 6))

            def uniform(low: float, high: float, *shape: int) -> jax.Array:
                return jax.random.uniform(next(keys), shape, minval=low, maxval=high)

            friction = uniform(0.4, 1.2)
            heavier = uniform(0.9, 1.1, model.nbody).at[trunk].mul(uniform(0.9, 1.2))
            kp, kv = uniform(0.85, 1.15, model.nu, 1), uniform(0.7, 1.3, model.nu, 1)
            gains = kp ** (at == np.where(has_curve, 4, 0)) * kv ** (has_curve & (at == 6))
            drawn = {
                "geom_friction": model.geom_friction.at[:, 0].set(friction),
                "pair_friction": model.pair_friction.at[:, :2].set(friction),
                "body_mass": model.body_mass * heavier,
                "body_inertia": model.body_inertia * heavier[:, None],
                "body_ipos": model.body_ipos.at[trunk].add(radius * uniform(-0.15, 0.15, 3)),
                "actuator_gainprm": model.actuator_gainprm * gains,
                "actuator_biasprm": model.actuator_biasprm * kp ** (at == 1) * kv ** (at == 2),
            }
            return {name: values for name, values in drawn.items() if values.size}

        drawn = jax.vmap(draw)(rng)
        in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(drawn, 0))
        return model.tree_replace(drawn), in_axes

    @property
    def summary(self) -> dict[str, str]:
        """For a run's first lines."""
        steps, limits = self._config.gait, self.command_limits
        return self.robot.report | {
            "gait": f"{steps.frequency:g} Hz, {steps.step_height:g} m high, with the feet at "
            f"{', '.join(f'{x:g}' for x in steps.offsets)} of the cycle",
            "commands": "up to {:g} m/s ahead, {:g} m/s sideways and {:g} rad/s".format(*limits),
        }

    @property
    def onnx_metadata(self) -> Settings:
        """What a controller needs, beyond the observation terms and the actuators."""
        robot, model = self.robot, self.robot.model
        is_own = model.body_rootid[model.jnt_bodyid] == robot.base
        end = np.append(model.jnt_qposadr, model.nq)[np.flatnonzero(is_own)[-1] + 1]
        return {
            "clock_frequency": self._config.gait.frequency,
            "command_limits": self._config.command.limits,
            "command_axes": robot.axes.T.tolist(),
            "standing_qpos": robot.qpos[self._base_qpos[0] : end].tolist(),
            "held_joints": {
                model.joint(x.joint).name: {
                    "target": robot.ctrl[x.actuator],
                    "kp": x.kp,
                    "kv": x.kv,
                }
                for x in robot.held
            },
        }

    @property
    def xml_path(self) -> str:
        return str(self._path)

    @property
    def action_size(self) -> int:
        return len(self.robot.driven)

    @property
    def mj_model(self) -> mujoco.MjModel:
        return self.robot.model

    @property
    def mjx_model(self) -> mjx.Model:
        return self._mjx_model


def _require_valid(config: ConfigDict) -> None:
    if not config.xml:
        raise SurefootError("Joystick needs a robot: --config.env_overrides.xml=my_robot.xml")
    for key in ("command.seconds", "ctrl_dt"):
        numbers_in(key, config[key], 1)
    numbers_in("noise_level", config.noise_level, 1, "0 or more")
    if config.sim_dt is None:
        return
    substeps = config.ctrl_dt / numbers_in("sim_dt", config.sim_dt, 1)[0]
    if not math.isclose(substeps, round(substeps)):
        raise SurefootError(
            f"ctrl_dt={config.ctrl_dt} must be a multiple of sim_dt={config.sim_dt}."
        )
