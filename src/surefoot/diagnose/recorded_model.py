"""An env made of a record's own model, for when the real env's code is not at hand."""

import contextlib

import jax
import jax.numpy as jnp
import mujoco_playground as playground
from mujoco import mjx

from surefoot.core.env import State, physics_of
from surefoot.diagnose.c_mujoco import saved_model
from surefoot.faults.records import FaultRecord
from surefoot.physics import c_backend


class RecordedModel:
    """Steps the saved model under the controls that the env applied. It has no reward."""

    def __init__(self, record: FaultRecord) -> None:
        self.mj_model = saved_model(record)
        in_c = record.header.recipe["impl"] == "c"
        self._impl = "jax" if in_c else record.header.recipe["impl"]
        self._record = record
        self.action_size = len(record.action)
        with c_backend.building() if in_c else contextlib.nullcontext():
            self.mjx_model = mjx.put_model(self.mj_model, impl=self._impl)
        if in_c:
            c_backend.move_to_c(self)

    def reset(self, rng: jax.Array) -> State:
        data = mjx.make_data(self.mj_model, impl=self._impl)
        return playground.State(data, {}, jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state: State, action: jax.Array) -> State:
        ctrl = jnp.asarray(
            self._record.arrays.get("applied_ctrl", ()), physics_of(state).ctrl.dtype
        )
        substeps = self._record.header.substeps
        return state.replace(
            data=playground.step(self.mjx_model, physics_of(state), ctrl, substeps)
        )
