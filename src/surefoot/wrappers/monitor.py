"""Tells the host about faults and overflows, and stays out of the way on healthy steps."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, State
from surefoot.core.errors import SurefootWarning
from surefoot.core.host import call_when
from surefoot.core.info import InfoKey, Lifetime
from surefoot.core.nested import Settings
from surefoot.core.state import physics_of, with_info, without_info
from surefoot.core.trees import PyTree
from surefoot.faults.recorder import HISTORY, START_KEY, FaultRecorder
from surefoot.physics import buffers
from surefoot.upstream import envs, warp
from surefoot.upstream.traits import traits_of
from surefoot.wrappers.base import HostCall, Wrapper
from surefoot.wrappers.batch import Batch


class Incident(NamedTuple):
    """A step on which some env of one device had a fault or an overflow."""

    fault: np.ndarray  # Each env's `Fault` mask.
    overflow: np.ndarray  # Each env's overflow mask.
    episodes: int  # Episodes that ended on this device since its last incident, these included.
    advice: str | None  # With the first overflow: the sizes that would be enough.


class Monitor(Wrapper, builtin=True):
    """Reports incidents from inside compiled code. It goes between `Batch` and `AutoReset`.

    Args:
        env: a batched env, with `TerminateOnFault` and `ReportOverflow` inside.
        listener: called on the host with each `Incident`. Without one, the first overflow gives a
            warning.
        recorder: saves what is needed to replay faults.
        settings: how the env is wrapped, for the records.
    """

    def __init__(
        self,
        env: Env,
        listener: Callable[[Incident], None] | None = None,
        recorder: FaultRecorder | None = None,
        settings: Settings | None = None,
    ) -> None:
        super().__init__(env if traits_of(env).is_batched else Batch(env))
        self._listener = listener
        self._recorder = recorder
        self._settings = settings or {}
        self._first_overflow = threading.Lock()
        self.declare_info(InfoKey("episodes_ended", Lifetime.ENV))
        if recorder:
            self.declare_info(START_KEY, HISTORY)

    def reset(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        self._refuse_envs_own(state)
        if self._recorder:
            state = with_info(state, **self._recorder.begin(state, rng, self.env))
        return with_info(state, episodes_ended=jnp.zeros(len(rng), jnp.int32))

    def step(self, state: State, action: jax.Array) -> State:
        state, report = self.step_unreported(state, action)
        report.send()
        return state

    def step_unreported(self, state: State, action: jax.Array) -> tuple[State, HostCall]:
        """Steps, and leaves it to the caller to send the report, once."""
        own = FaultRecorder.INFO_KEYS if self._recorder else ()
        new = super().step(without_info(state, *own), action)
        healthy = jnp.zeros_like(state.info["episodes_ended"])
        fault, overflow = (new.info.get(key, healthy) for key in ("fault", "overflow"))
        due = (overflow | (fault if self._listener or self._recorder else 0)).any()
        episodes = state.info["episodes_ended"] + (new.done != 0)

        data = physics_of(new)
        on_warp = warp.is_warp_data(data)
        facts: dict[str, PyTree] = {"fault": fault, "overflow": overflow, "episodes": episodes}
        facts["demand"] = warp.demand_of(data) if on_warp else {}
        if self._recorder:
            facts["evidence"] = self._recorder.evidence(state, action, new, self._traits)
            new = with_info(new, **self._recorder.advance(state, action))
        receive = functools.partial(self._receive, warp.capacity_of(data) if on_warp else {})
        facts = jax.lax.stop_gradient(facts)
        send = functools.partial(call_when, due, receive, facts, self._condensed)
        return with_info(new, episodes_ended=jnp.where(due, 0, episodes)), HostCall(due, send)

    def _condensed(self, facts: dict[str, PyTree]) -> dict[str, PyTree]:
        """Runs on the device, so that only a few envs' states travel to the host."""
        if not self._recorder:
            return facts
        # A full contact buffer marks every env, so the busiest is the one worth keeping.
        load = jnp.where(facts["overflow"] != 0, 1 + facts["demand"].get("rows", 0), 0)
        interest = jnp.where(facts["fault"] != 0, jnp.iinfo(jnp.int32).max, load)
        index = jax.lax.top_k(interest, min(len(interest), self._recorder.PER_STEP))[1]
        evidence = jax.tree.map(lambda x: x[index], facts["evidence"])
        return facts | {"index": index, "evidence": evidence}

    def _receive(self, capacity: dict[str, int], facts: dict[str, PyTree]) -> None:
        demand = advice = None
        if facts["overflow"].any():
            demand = buffers.peak_demand(self.env, facts["overflow"], facts["demand"], capacity)
            if self._first_overflow.acquire(blocking=False):
                advice = buffers.advice(envs.mj_model_of(self.env), demand)
        if self._recorder:
            self._recorder.save(self.env, self._settings, facts, demand)
        if self._listener:
            episodes = int(facts["episodes"].sum())
            self._listener(Incident(facts["fault"], facts["overflow"], episodes, advice))
        elif advice:
            warnings.warn(advice, SurefootWarning, stacklevel=1)
