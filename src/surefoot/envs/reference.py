"""The base class of the small envs that come with Surefoot."""

from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.nested import Settings


class ReferenceEnv(playground.MjxEnv):
    """A Playground env around one XML file in `xmls/`, which needs no download."""

    xml_name: ClassVar[str]
    defaults: ClassVar[Settings]
    contacts_per_env: ClassVar[int]

    @classmethod
    def default_config(cls) -> ConfigDict:
        shared = {"impl": "jax", "action_repeat": 1, "naconmax": 256 * cls.contacts_per_env}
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
