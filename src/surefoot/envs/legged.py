"""The base of any task for a legged robot: its physics, its starts and its senses."""

import copy
import dataclasses
import functools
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
from surefoot.core.mirror import Array, CheckedMirror, Reflection
from surefoot.core.nested import Settings, numbers_in
from surefoot.core.terms import ObservationTerm, observe
from surefoot.envs import curriculum, height_scan, scene, symmetry, variation
from surefoot.envs.ground import Ground
from surefoot.envs.terrain import Terrain, default_sizes
from surefoot.envs.terrain_kinds import KINDS, Kind, chosen_kinds
from surefoot.physics.buffers import DEFAULT_BATCH
from surefoot.robots import archives, metadata, mirror
from surefoot.robots.robot import KEYS, VELOCIMETER, Robot, read_robot
from surefoot.robots.starts import Linkages, valid_starts

Values = dict[str, jax.Array]
_FALLEN_TILT = math.radians(60)
_TERRAIN_KEYS = ("kinds", "step_height", "tread", "levels", "scan", "scan_size")
_AROUND = 0.35 * np.array([[0, 0], [1, 1], [1, -1], [-1, 1], [-1, -1]])  # A foot, in legs.
_MIRRORS: dict[str, str | tuple[int, ...]] = {
    "gyro": "base_rotation",
    "gravity": "base_vector",
    "joint_position": "joints",
    "joint_velocity": "joints",
    "last_action": "joints",
    "velocity": (1, -1, 1),
    "height": (1,),
    "feet": "foot_vectors",
    "clearance": "feet",
    "load": "feet",
}


class Legged(playground.MjxEnv):
    """A legged robot from its MJCF or URDF, on the ground, with no task yet.

    A task gives `reward_weights` and `reward_terms`. It may also replace `start_pose`,
    `has_failed`, `first_info` and `next_info`, and add to `readings`.

    Attributes:
        robot: what was read from the model.
        observation_terms: of "state", which a robot can sense, and of the critic's
            "privileged_state". To add one, append it and give it a value in `readings`.
        mirror_delay: the seconds after which the task is its own mirror image, as a trot is after
            half a cycle.
        ground: the scene's own, or endless terrain. Either has `heights(points, info)`.
        terrain_kinds: by name, the height functions that `terrain.kinds` chooses from.
    """

    reward_weights: ClassVar[dict[str, float]] = {}
    terrain_kinds: ClassVar[dict[str, Kind]] = KINDS
    mirror_delay = 0.0
    domain_randomize = staticmethod(variation.domain_randomize)
    # These, and several attributes below, are its `Description`.
    contacts_per_env = 48
    velocity_sensor = VELOCIMETER
    policy_depends_on: ClassVar[tuple[str, ...]] = (
        *("joints", "pose", "forward", "action_scale", "kp", "kv", "ctrl_dt"),
        *("terrain.scan", "terrain.scan_size"),
    )

    @classmethod
    def default_config(cls) -> ConfigDict:
        """What is None follows from the model."""
        return ConfigDict(
            {
                "xml": "",
                **dict.fromkeys(KEYS),
                "terrain": dict.fromkeys(_TERRAIN_KEYS),
                "terrain_curriculum": False,
                "noise_level": 1.0,
                "randomize": variation.RANGES,
                "reward_weights": {name: float(x) for name, x in cls.reward_weights.items()},
                "positive_reward": True,
                "ctrl_dt": None,
                "sim_dt": None,
                "cheap_physics": False,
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
        self.archive = archives.archived(self._path)
        spec = archives.spec_of(self.archive)
        self.copy_of_spec = lambda: spec.copy()  # The spec itself would stop a `deepcopy`.
        robot = read_robot(spec, config)
        variation.add_ranges(spec, config.randomize)
        own = Ground(spec, robot)
        self._in_its_scene = dataclasses.replace(robot, qpos=own.qpos)
        self.ground = self._chosen_ground(spec, robot, own)
        size = config.terrain.scan_size
        self._scan = height_scan.HeightScan(robot, *size) if all(size) else None
        self.surefoot_keep = [curriculum.KEPT] if config.terrain_curriculum else []
        self.robot = robot = dataclasses.replace(robot, qpos=self.ground.qpos)
        self._ctrl_dt = _control_period(robot, config)
        model, changes = scene.compiled(spec, robot, self._ctrl_dt, config.sim_dt)
        periods = {"ctrl_dt": self._ctrl_dt, "sim_dt": model.opt.timestep}
        if config.cheap_physics:
            substeps = 1 if config.sim_dt else round(self._ctrl_dt / model.opt.timestep)
            model, changes["cheap physics"] = scene.cheaper(robot, model, substeps)
        self._mj_model = model
        try:
            self._mjx_model = mjx.put_model(model, impl=config.impl)
        except NotImplementedError as error:
            message = f'impl="{config.impl}" lacks a part of this model: {error}. Use impl="c".'
            raise SurefootError(message) from error
        self._sim_dt = model.opt.timestep
        self.settle(robot.choices | periods)

        joints = [servo.joint for servo in robot.driven]
        self._actuators = np.array([servo.actuator for servo in robot.driven])
        self._qpos, self._qvel = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self._base_qvel = model.body_dofadr[robot.base] + np.arange(6)
        self._standing = scene.standing_data(robot, model)
        lifted = robot.qpos.copy()
        lifted[robot.base_qpos[2]] += 0.05 * robot.length
        linkages = Linkages(model, robot.base, joints + [servo.joint for servo in robot.held])
        starts = valid_starts(model, linkages, lifted, joints, 0.1 * robot.units)
        self._starts = self.ground.spread(starts)

        self.base_body, self.default_pose = robot.base, robot.qpos[self._qpos]
        self.observation_terms = self._terms()
        self.summary = robot.report | changes
        self.summary["robot"] += f", on {self.ground.name}"

    def _chosen_ground(self, spec: mujoco.MjSpec, robot: Robot, own: Ground) -> Ground | Terrain:
        config = self._config.terrain
        kinds = chosen_kinds(config.kinds, self.terrain_kinds)
        if config.kinds == "auto" and not own.is_level:
            kinds = []
        self.settle(height_scan.settings(config, is_uneven=bool(kinds) or not own.is_level))
        if kinds:
            own.require_nothing_loose()
            terrain = Terrain(spec, own, robot, kinds, self.terrain_kinds, config)
            self.settle({f"terrain.{key}": x for key, x in terrain.settings.items()})
            return terrain
        idle = [f"terrain.{k}" for k in default_sizes(robot, config) if config[k] is not None]
        if self._config.terrain_curriculum:
            idle.append("terrain_curriculum")
        if idle:
            raise SurefootError(
                f"{idle[0]} is for endless terrain, and the robot is on {own.name}. Turn it off, "
                f"or choose terrain.kinds from {', '.join(self.terrain_kinds)}."
            )
        return own

    def settle(self, values: Settings) -> None:
        """Writes what follows from the model into the config, where a run records it."""
        with self._config.ignore_type():
            self._config.update_from_flattened_dict(values)

    def start_pose(self, rng: jax.Array) -> jax.Array:
        """The `qpos` of an episode's start: just above the ground, with its joints a little off."""
        return jax.random.choice(rng, jnp.array(self._starts))

    def first_info(self, rng: jax.Array) -> Info:
        """The task's own entries of `info`, such as a command."""
        return {}

    def next_info(self, info: Info, rng: jax.Array) -> Info:
        """Those that change after a step."""
        return {}

    def readings(self, data: mjx.Data, info: Info) -> Values:
        """The value of each observation term, without noise."""
        robot, gravity = self.robot, self.mjx_model.opt.gravity
        rotation = Rotation.from_quat(jnp.roll(data.qpos[robot.base_qpos[3:]], -1)).as_matrix()
        velocity, spin = data.qvel[self._base_qvel].reshape(2, 3)
        centre = data.xpos[robot.base] + data.xmat[robot.base] @ robot.centre
        feet = data.site_xpos[robot.feet] - centre
        readings = {
            "gyro": spin,
            "gravity": gravity @ rotation / jnp.linalg.norm(gravity),
            "joint_position": data.qpos[self._qpos],
            "joint_velocity": data.qvel[self._qvel],
            "joint_torque": data.actuator_force[self._actuators],
            "last_action": info["last_action"],
            "velocity": (velocity @ rotation + jnp.cross(spin, robot.centre)) @ robot.axes,
            "feet": feet @ data.xmat[robot.base] @ robot.axes,
            "load": jnp.stack([data.sensordata[at].sum() for at in robot.touch]) / robot.load,
        }
        if self._scan:
            places = self._scan.places(centre, data.xmat[robot.base] @ robot.axes[:, 0])
            depths = centre[2] - self.ground.heights(places, info)
            readings["scan"] = depths.clip(*self._scan.range)
        if self.ground.is_level:  # The lowest foot stands for the floor.
            rise = feet[:, 2] - robot.footprint[:, 2]
            return readings | {"height": -rise.min(), "clearance": rise - rise.min()}

        around = (centre[:2] + feet[:, None, :2] + robot.length * _AROUND).reshape(-1, 2)
        heights = self.ground.heights(jnp.vstack([centre[:2], around]), info) - centre[2]
        near = heights[1:].reshape(len(feet), -1)
        # What is above a foot, such as a table's top, is not what it stands on.
        under, standing = jnp.minimum(near[:, 0], feet[:, 2]), robot.footprint[:, 2].mean()
        is_step = near < under[:, None] + robot.length  # And not a wall.
        return readings | {
            "height": standing - under.mean(),
            # A foot that swings over the next step does not bring the ground nearer to the base.
            "sag": jnp.minimum(under.mean(), heights[0]) - standing,
            # A foot that rests on an edge may have its middle over the step below.
            "clearance": (readings["load"] < 0.1) * (feet[:, 2] - under),
            "ground": under - under.mean(),
            "ground_near": jnp.where(is_step, near, under[:, None]).max(axis=1) - under.mean(),
        }

    def reward_terms(self, data: mjx.Data, readings: Values, action: jax.Array) -> Values:
        """Each is multiplied by its entry in `reward_weights`, and by the seconds in a step."""
        return {}

    def has_failed(self, data: mjx.Data, readings: Values) -> jax.Array | bool:
        """Whether the episode ends here. By default, on a fall."""
        has_tipped = -readings["gravity"] @ self.robot.axes[:, 2] < math.cos(_FALLEN_TILT)
        return has_tipped | (readings.get("sag", -readings["height"]) > self.robot.drop)

    def reset(self, rng: jax.Array) -> State:
        rng, for_pose, for_speed, for_task, for_noise = jax.random.split(rng, 5)
        config, model, standing = self._config, self._mj_model, self._standing
        shove = 0.15 * self.robot.speed * jax.random.uniform(for_speed, (2,), minval=-1)
        data = mjx.make_data(model, impl=config.impl, naconmax=config.naconmax, njmax=config.njmax)
        data = data.replace(
            qpos=self.start_pose(for_pose),
            qvel=jnp.zeros(model.nv).at[self._base_qvel[:2]].set(shove),
            ctrl=jnp.array(standing.ctrl),
            act=jnp.array(standing.act),
            history=jnp.array(standing.history),
        )
        data = self._as_in_the_file(mjx.forward(self.mjx_model, data))
        info = {"rng": rng, "last_action": jnp.zeros(self.action_size)} | self.first_info(for_task)
        metrics = {f"reward/{name}": jnp.zeros(()) for name in config.reward_weights}
        info = self.ground.first_info(jax.random.fold_in(for_task, 1)) | info
        if config.terrain_curriculum and isinstance(self.ground, Terrain):
            info |= curriculum.first_info(self.ground, jax.random.fold_in(for_task, 2))
            metrics[curriculum.METRIC] = jnp.zeros(())
        data = self.ground.follow(data, info)
        if self.ground.has_edges:
            info["truncation"] = jnp.zeros(())
        obs = self._observe(data, info, for_noise)
        return State(data, obs, jnp.zeros(()), jnp.zeros(()), metrics, info)

    def step(self, state: State, action: jax.Array) -> State:
        ctrl = jnp.array(self.robot.ctrl).at[self._actuators].set(self.targets(action))
        data = playground.step(self.mjx_model, state.data, ctrl, self.n_substeps)
        info = state.info
        if self._config.terrain_curriculum:
            info = info | curriculum.at_its_level(state.data, info)
        data = self.ground.follow(self._as_in_the_file(data), info)

        readings, weights = self.readings(data, info), self._config.reward_weights
        terms = self.reward_terms(data, readings, action)
        if unmatched := sorted(terms.keys() ^ set(weights)):
            raise SurefootError(
                f"{unmatched[0]!r} must be in both reward_weights and reward_terms."
            )
        rewards = {f"reward/{name}": weights[name] * term for name, term in terms.items()}
        total = plain_sum = sum(rewards.values(), jnp.zeros(()))
        if self._config.positive_reward and weights.get("alive", 0) > 0:  # So a fall never pays.
            total = _above_zero(plain_sum, weights["alive"] / 5)
            rewards["reward/alive"] += total - plain_sum
        done = jnp.asarray(self.has_failed(data, readings), bool)

        rng, for_task, for_noise = jax.random.split(info["rng"], 3)
        info = info | {"rng": rng, "last_action": action}
        info |= self.next_info(info, for_task)
        if self._config.terrain_curriculum and isinstance(self.ground, Terrain):
            info |= curriculum.next_info(self.ground, state.data, data, info, done)
            rewards[curriculum.METRIC] = info[curriculum.KEPT][info["terrain_kind"]]
        if isinstance(self.ground, Ground) and self.ground.has_edges:
            # The robot cannot see them, so going past one is no failure.
            has_left = self.ground.has_left(data.site_xpos[self.robot.feet])
            info["truncation"], done = has_left.astype(state.done.dtype), done | has_left
        return state.replace(
            data=data,
            obs=self._observe(data, info, for_noise),
            reward=self.dt * total,
            done=done.astype(state.done.dtype),
            metrics=state.metrics | rewards,
            info=info,
        )

    def targets(self, action: Array) -> Array:
        return action * np.array(self._config.action_scale) + self.default_pose

    @functools.cached_property
    def reflections(self) -> dict[str, Reflection]:
        """By the names that a term's `mirror` may give. It raises `NoMirror` if there are none."""
        return mirror.reflections(self.robot, self._mj_model)

    def find_mirror(self) -> CheckedMirror:
        found = symmetry.checked_mirror(self._levelled(), self._config.reward_weights)
        if type(self).step is not Legged.step:
            return found._replace(holds=False, finding="the env's own `step` cannot be checked")
        return found

    def _levelled(self) -> "Legged":
        """For trials in plain MuJoCo, since a scene's own uneven ground is not its mirror image."""
        if isinstance(self.ground, Terrain) or self.ground.is_level:
            return self
        level, spec = copy.copy(self), self.copy_of_spec()
        archives.compiled(spec)  # This gives its geoms their ids.
        sizes = ConfigDict(dict(self._config.terrain, tread=self.robot.length))
        level.ground = Terrain(spec, self.ground, self.robot, ["flat"], KINDS, sizes)
        level.robot = dataclasses.replace(self.robot, qpos=level.ground.qpos)
        level._mj_model = archives.compiled(spec)
        return level

    def _as_in_the_file(self, data: mjx.Data) -> mjx.Data:
        return data.replace(sensordata=data.sensordata * self.robot.sensor_scales)

    def _terms(self) -> dict[str, list[ObservationTerm]]:
        robot, level, term = self.robot, self._config.noise_level, ObservationTerm
        joints, feet = len(robot.driven), len(robot.feet)
        base = self._mj_model.body(robot.base).name or "base"
        rad = "rad" if (robot.units == 1).all() else "(rad or m)"
        sensed = [
            term("gyro", 3, "rad/s", base, scale=0.25, noise=0.1 * level),
            term("gravity", 3, "", base, noise=0.025 * level, meaning="a unit vector, downwards"),
            term("joint_position", joints, rad, noise=0.01 * level, offset=self._config.pose),
            term("joint_velocity", joints, f"{rad}/s", scale=0.05, noise=0.5 * level),
            term("last_action", joints, meaning="as the policy gave it; zeros at first"),
        ]
        datum = "the lowest" if self.ground.is_level else "the ground under each"
        unsensed = [
            term("velocity", 3, "m/s", "command_axes"),
            term("height", 1, "m", meaning=f"above {datum} foot, less that as it stands"),
            term("feet", 3 * feet, "m", "command_axes"),
            term("clearance", feet, "m", meaning=f"of each foot, above {datum}"),
            term("load", feet, meaning="on each foot, over its share of the weight"),
        ]
        every = [dataclasses.replace(x, mirror=_MIRRORS[x.name]) for x in sensed + unsensed]
        scan = [self._scan.term(level)] if self._scan else []
        seen = scan if self._config.terrain.scan else []
        return {"state": every[: len(sensed)] + seen, "privileged_state": every + scan}

    def _observe(self, data: mjx.Data, info: Info, key: jax.Array) -> Values:
        readings = self.readings(data, info)
        return {
            name: observe(terms, readings, key if name == "state" else None)
            for name, terms in self.observation_terms.items()
        }

    @property
    def onnx_metadata(self) -> Settings:
        of_scan = self._scan.metadata if self._scan and self._config.terrain.scan else {}
        return metadata.of(self._in_its_scene, self._mj_model) | of_scan

    @property
    def xml_path(self) -> str:
        return str(self._path)

    @property
    def action_size(self) -> int:
        return len(self.robot.driven)

    @property
    def mj_model(self) -> mujoco.MjModel:
        return self._mj_model

    @property
    def mjx_model(self) -> mjx.Model:
        return self._mjx_model


def _above_zero(x: jax.Array, knee: float) -> jax.Array:
    """`x` itself above the knee. Unlike a clip, it still tells a bad step from a worse one."""
    return jnp.where(x > knee, x, knee**2 / (2 * knee - jnp.minimum(x, knee)))


def _require_valid(config: ConfigDict) -> None:
    if not config.xml:
        raise SurefootError("The env needs a robot: --config.env_overrides.xml=my_robot.xml")
    numbers_in("noise_level", config.noise_level, 1, "0 or more")
    for key in ("ctrl_dt", "sim_dt"):
        if config[key] is not None:
            numbers_in(key, config[key], 1)


def _control_period(robot: Robot, config: ConfigDict) -> float:
    """20 ms, or less for short legs, so that a stride has a dozen actions or more."""

    def fits(period: float) -> bool:
        substeps = period / (config.sim_dt or period)
        return math.isclose(substeps, round(substeps))

    period = config.ctrl_dt or 0.02
    if not fits(period):
        raise SurefootError(f"ctrl_dt={period} must be a multiple of sim_dt={config.sim_dt}.")
    while config.ctrl_dt is None and period > robot.time / 7 and fits(period / 2):
        period /= 2
    return period
