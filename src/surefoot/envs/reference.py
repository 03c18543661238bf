"""The small envs that come with Surefoot, and their base class."""

from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import State

from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.physics.buffers import DEFAULT_BATCH


class ReferenceEnv(playground.MjxEnv):
    """A Playground env around one XML file in `xmls/`, which needs no download."""

    xml_name: ClassVar[str]
    defaults: ClassVar[Settings]
    contacts_per_env: ClassVar[int]

    @classmethod
    def default_config(cls) -> ConfigDict:
        naconmax = DEFAULT_BATCH * cls.contacts_per_env
        shared = {"impl": "jax", "action_repeat": 1, "naconmax": naconmax}
        return ConfigDict(shared | cls.defaults)

    def __init__(
        self, config: ConfigDict | None = None, config_overrides: Settings | None = None
    ) -> None:
        super().__init__(config or self.default_config(), config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_path(self.xml_path)
        self._mj_model.opt.timestep = self.sim_dt
        self._mjx_model = mjx.put_model(self._mj_model, impl=self._config.impl)

    def _data_at(self, qpos: jax.Array, qvel: jax.Array) -> mjx.Data:
        config = self._config
        data = mjx.make_data(
            self.mj_model, impl=config.impl, naconmax=config.naconmax, njmax=config.njmax
        )
        return mjx.forward(self.mjx_model, data.replace(qpos=qpos, qvel=qvel))

    def _stepped(self, data: mjx.Data, action: jax.Array) -> mjx.Data:
        return playground.step(self.mjx_model, data, action, self.n_substeps)

    @staticmethod
    def _start(data: mjx.Data, obs: jax.Array, **info: jax.Array) -> playground.State:
        return playground.State(data, obs, jnp.zeros(()), jnp.zeros(()), {}, info)

    @property
    def xml_path(self) -> str:
        return str(Path(__file__).parent / "xmls" / self.xml_name)

    @property
    def action_size(self) -> int:
        return self._mj_model.nu

    @property
    def mj_model(self) -> mujoco.MjModel:
        return self._mj_model

    @property
    def mjx_model(self) -> mjx.Model:
        return self._mjx_model


_GAIN_STD = 0.42  # Of its logarithm. One draw in a hundred takes the gain from 150 past 400.
_SERVO_FIELDS = ("actuator_gainprm", "actuator_biasprm")


class Gantry(ReferenceEnv):
    """Move a carriage to a goal with two velocity servos.

    Euler's method holds a velocity servo only while `kv < 2 * mass / timestep`, which is 400 for
    the carriage. Under `domain_randomize`, about 1% of episodes are past that, and blow up over
    anything from two steps to dozens. The `implicitfast` integrator is the fix.
    """

    xml_name = "gantry.xml"
    contacts_per_env = 1
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.04,
        "sim_dt": 0.005,
        "episode_length": 50,
        "njmax": 1,
    }

    def reset(self, rng: jax.Array) -> State:
        start, goal = jax.random.uniform(rng, (2, 2), minval=-0.5, maxval=0.5)
        data = self._data_at(start, jnp.zeros(2))
        return self._start(data, self._observe(data, goal), goal=goal)

    def step(self, state: State, action: jax.Array) -> State:
        data, goal = self._stepped(state.data, action), state.info["goal"]
        reward = jnp.exp(-10 * jnp.sum((goal - data.qpos) ** 2))
        return state.replace(data=data, obs=self._observe(data, goal), reward=reward)

    @staticmethod
    def domain_randomize(model: mjx.Model, rng: jax.Array) -> tuple[mjx.Model, PyTree]:
        factors = jnp.exp(_GAIN_STD * jax.vmap(jax.random.normal)(rng))[:, None, None]
        drawn = {name: factors * getattr(model, name) for name in _SERVO_FIELDS}
        in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(drawn, 0))
        return model.tree_replace(drawn), in_axes

    def _observe(self, data: mjx.Data, goal: jax.Array) -> jax.Array:
        return jnp.concatenate([goal - data.qpos, data.qvel])


class Linkage(ReferenceEnv):
    """Shuffle forward on two four-bar legs.

    Two equality constraints and twelve contacts at one solver iteration make this the kind of model
    on which low precision shows.
    """

    xml_name = "linkage.xml"
    contacts_per_env = 12
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.02,
        "sim_dt": 0.002,
        "episode_length": 250,
        "njmax": 64,
    }

    def reset(self, rng: jax.Array) -> State:
        height_key, velocity_key = jax.random.split(rng)
        # The joints start at zero, where the loops are closed.
        qpos = jnp.zeros(self.mj_model.nq).at[1].set(0.02 * jax.random.uniform(height_key))
        qvel = jnp.zeros(self.mj_model.nv).at[:3].set(0.1 * jax.random.normal(velocity_key, (3,)))
        data = self._data_at(qpos, qvel)
        return self._start(data, self._observe(data))

    def step(self, state: State, action: jax.Array) -> State:
        data = self._stepped(state.data, action)
        return state.replace(
            data=data,
            obs=self._observe(data),
            reward=0.1 + data.qvel[0] - 0.01 * jnp.sum(action**2),
            done=(jnp.abs(data.qpos[2]) > 1.0).astype(float),
        )

    def _observe(self, data: mjx.Data) -> jax.Array:
        return jnp.concatenate([data.qpos[1:], data.qvel])


_PADDLE, _PUCK = slice(0, 2), slice(2, 4)


class PushPuck(ReferenceEnv):
    """Push a puck over a table to a random goal, with a paddle that steers it by friction.

    The solver runs six iterations, so stock MJX has no reverse mode here. `metrics["success"]` is 1
    on the episode's last step if the puck is then within `tolerance` of the goal.
    """

    xml_name = "push.xml"
    contacts_per_env = 2
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.04,
        "sim_dt": 0.01,
        "episode_length": 50,
        "njmax": 8,
        "tolerance": 0.03,
    }

    def reset(self, rng: jax.Array) -> State:
        goal_key, puck_key = jax.random.split(rng)
        low, high = jnp.array([0.3, -0.12]), jnp.array([0.5, 0.12])
        goal = jax.random.uniform(goal_key, (2,), minval=low, maxval=high)
        puck = jax.random.uniform(puck_key, (2,), minval=-0.02, maxval=0.02)
        data = self._data_at(jnp.zeros(5).at[_PUCK].set(puck), jnp.zeros(5))
        state = self._start(data, self._observe(data, goal), goal=goal)
        return state.replace(metrics={"success": jnp.zeros(())})

    def step(self, state: State, action: jax.Array) -> State:
        data = self._stepped(state.data, action)
        goal = state.info["goal"]
        distance = _length(data.qpos[_PUCK] - goal)
        # A paddle that is not touching the puck gets no gradient from it, so it is drawn there.
        gap = data.qpos[_PUCK] - data.qpos[_PADDLE]
        is_last = jnp.abs(data.time / self.dt - self._config.episode_length) < 0.5
        success = is_last & (distance < self._config.tolerance)
        return state.replace(
            data=data,
            obs=self._observe(data, goal),
            reward=1 - 2 * distance - 0.1 * _length(gap),
            metrics=state.metrics | {"success": success.astype(float)},
        )

    def _observe(self, data: mjx.Data, goal: jax.Array) -> jax.Array:
        puck = data.qpos[_PUCK]
        # Scaled to about one, so that no running normalizer is needed.
        offsets = [8 * (goal - puck), 20 * (puck - data.qpos[_PADDLE])]
        return jnp.concatenate([*offsets, 3 * data.qvel[:4]])


def _length(vector: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(vector**2) + 1e-6)  # A plain norm has no gradient at zero.


class Starfish(ReferenceEnv):
    """Lift the tips of four arms, with twelve joints, off the floor to their goal heights.

    It uses CG with 6 iterations and 3 line-search steps, where an unrolled gradient explodes.
    """

    xml_name = "starfish.xml"
    contacts_per_env = 24
    defaults: ClassVar[Settings] = {
        "ctrl_dt": 0.02,
        "sim_dt": 0.01,
        "episode_length": 50,
        "njmax": 112,
    }

    def reset(self, rng: jax.Array) -> State:
        goal = jax.random.uniform(rng, (4,), minval=0.08, maxval=0.2)
        data = self._data_at(jnp.zeros(self.mj_model.nq), jnp.zeros(self.mj_model.nv))
        return self._start(data, self._observe(data, goal), goal=goal)

    def step(self, state: State, action: jax.Array) -> State:
        data = self._stepped(state.data, action)
        obs = self._observe(data, state.info["goal"])
        return state.replace(data=data, obs=obs, reward=1 - 10 * jnp.sum(obs[:4] ** 2))

    def _observe(self, data: mjx.Data, goal: jax.Array) -> jax.Array:
        return jnp.concatenate([goal - data.site_xpos[:, 2], data.qpos, 0.1 * data.qvel])
