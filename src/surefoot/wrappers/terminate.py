"""Ends an episode on the step where a bad value appears."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from mujoco import mjx

from surefoot.core.env import Env, Info, InfoKey, Lifetime, State, physics_of, with_info, without
from surefoot.core.errors import require_choice
from surefoot.core.trees import is_float
from surefoot.faults import detection
from surefoot.faults.detection import Bounds, Fault, checked_bounds, find_faults, flag
from surefoot.faults.penalties import HAS_COSTS
from surefoot.physics.worlds import filled_from, per_world, select
from surefoot.upstream.contract import require_same_obs
from surefoot.wrappers.base import SingleEnvWrapper
from surefoot.wrappers.overflow import OVERFLOW

OnFault = Literal["auto", "terminate", "truncate"]

FAULT = InfoKey("fault", Lifetime.STEP)
START_FAULT = InfoKey("start_fault", Lifetime.EPISODE, identifies_start=True)
_SOURCE_METRICS = {f"fault/{Fault.names(source)[0]}": source for source in Fault}


class TerminateOnFault(SingleEnvWrapper, builtin=True):
    """Sets `done` where a value is not finite or is beyond `bounds`, or the speed runs away.

    That step has reward 0, metrics of 0 and the last healthy observation, and `info["fault"]` says
    what went bad. The physics state is left for `AutoReset` to replace.

    Args:
        env: a single env.
        bounds: the largest healthy magnitudes.
        on_fault: "truncate" also sets `info["truncation"]`. "auto" does so once the env has had a
            negative reward, since a termination would then pay for breaking the simulator. Under
            `AutoReset`, Brax's trainers get a termination with a penalty instead.
        end_on_overflow: treat `info["overflow"]`, from `ReportOverflow`, as a fault. It is always
            a truncation: a full buffer is not the policy's doing.
        metrics_by_source: beside `metrics["fault"]`, add `metrics["fault/qpos"]` and so on.
        runaways: also end an episode whose speed has multiplied for several steps, once it is
            above `bounds.runaway`.
    """

    def __init__(
        self,
        env: Env,
        bounds: Bounds | None = None,
        on_fault: OnFault = "auto",
        *,
        end_on_overflow: bool = True,
        metrics_by_source: bool = False,
        runaways: bool = True,
    ) -> None:
        super().__init__(env)
        require_choice("on_fault", on_fault, get_args(OnFault))
        self._bounds = checked_bounds(bounds)
        self._on_fault = on_fault
        self._ends_on_overflow = end_on_overflow
        self._metrics_by_source = metrics_by_source
        self._ends_runaways = runaways
        self._is_nested = FAULT in self._traits.info_keys
        self.declare_info(FAULT, START_FAULT, *[HAS_COSTS] * (on_fault == "auto"))
        if runaways:
            self.declare_info(detection.GROWTH, detection.USUAL_SPEED)

    def reset(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        self._refuse_envs_own(state)
        fault = self._faults_in(state)
        fault = jnp.where(fault != 0, fault | int(Fault.RESET), 0)
        metrics = self._metrics(0 * fault, state.reward.dtype)
        if not self._is_nested:
            self._refuse_envs_metrics(state, metrics)
        state = state.replace(metrics=state.metrics | metrics)
        if self._ends_runaways:
            state = with_info(state, **detection.at_rest(self._bounds.runaway))
        if self._on_fault == "auto":
            state = with_info(state, **{HAS_COSTS.name: jnp.zeros_like(state.done, bool)})
        state = with_info(state, truncation=jnp.zeros_like(state.done))
        # Trainers only look at steps, so a bad start is reported again by its first one.
        return with_info(state, fault=fault, start_fault=jnp.copy(fault))

    def step(self, state: State, action: jax.Array) -> State:
        # Warp turns a NaN action into a control limit, and MJX silently skips a NaN warm start.
        fault = flag(Fault.ACTION, action, self._bounds)
        action = select(fault, jax.tree.map(jnp.zeros_like, action), action)
        if isinstance(physics := physics_of(state), mjx.Data):
            fault |= flag(Fault.QACC_WARMSTART, physics.qacc_warmstart, self._bounds)
        state = with_info(state, truncation=jnp.zeros_like(state.info["truncation"]))

        new = super().step(state, action)
        require_same_obs(new, state)
        fault |= self._faults_in(new) | state.info["start_fault"]
        if self._ends_on_overflow and "overflow" in new.info:
            fault |= jnp.where(new.info["overflow"] != 0, jnp.int32(Fault.OVERFLOW), 0)
        watched: Info = {}
        if self._ends_runaways:
            is_runaway, watched = detection.watch(state, new, self._bounds.runaway)
            fault |= jnp.where(is_runaway, jnp.int32(Fault.RUNAWAY), 0)

        faulted = fault != 0
        reward, metrics = jax.tree.map(
            lambda x: jnp.where(faulted, 0, x), (new.reward, new.metrics)
        )
        truncates: jax.Array | bool = self._on_fault == "truncate"
        if self._on_fault == "auto":
            truncates = watched[HAS_COSTS.name] = state.info[HAS_COSTS.name] | (reward < 0).any()
        truncates |= fault == int(Fault.OVERFLOW)
        watched["truncation"] = jnp.where(faulted, truncates, new.info["truncation"])
        metrics |= {name: new.metrics[name] for name in self._incident_metrics(new)}
        return new.replace(
            obs=select(faulted, state.obs, new.obs),
            reward=reward,
            done=jnp.where(faulted, 1, new.done),
            metrics=metrics | self._metrics(fault, reward.dtype),
            info=self._info(new.info, state.info, fault) | watched,
        )

    def is_healthy(self, action: jax.Array) -> jax.Array:
        """Whether one env's action would reach the physics."""
        return flag(Fault.ACTION, action, self._bounds) == 0

    def _faults_in(self, state: State) -> jax.Array:
        """A guard further in has already hidden the values that it found."""
        fault = find_faults(state, self._traits, self._bounds)
        return fault | state.info["fault"] if self._is_nested else fault

    def _incident_metrics(self, state: State) -> list[str]:
        """Those of the wrappers further in, which count the very steps that have a fault."""
        names = [*_SOURCE_METRICS] if self._is_nested else []
        if self._traits.uses_warp and OVERFLOW in self._traits.info_keys:
            names.append("overflow")
        return [name for name in names if name in state.metrics]

    def _info(self, new: Info, old: Info, fault: jax.Array) -> Info:
        faulted = fault != 0

        def restore(after: jax.Array, before: jax.Array) -> jax.Array:
            return jnp.where(faulted, before, after) if is_float(after) else after

        # Kept entries outlive the reset, and a wild value in one would end every later step.
        own, previous = (without(x, self._traits.outliving_reset) for x in (new, old))
        info = new | filled_from(jax.tree.map(restore, per_world(own), per_world(previous)), own)
        if "time_out" in info:  # Brax would add the critic's value to the reward.
            info["time_out"] = select(faulted, jnp.zeros_like(info["time_out"]), info["time_out"])
        return info | {"fault": fault, "start_fault": jnp.zeros_like(fault)}

    def _metrics(self, fault: jax.Array, dtype: DTypeLike) -> dict[str, jax.Array]:
        flags = {"fault": fault}
        if self._metrics_by_source:
            flags |= {name: fault & int(source) for name, source in _SOURCE_METRICS.items()}
        return {name: (value != 0).astype(dtype) for name, value in flags.items()}
