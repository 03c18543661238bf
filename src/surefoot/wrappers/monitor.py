"""Tells the host about faults and overflows, and stays out of the way on healthy steps."""

import functools
import threading
import warnings
from collections.abc import Callable, Container
from numbers import Integral
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, InfoKey, Lifetime, State, physics_of, with_info, without_info
from surefoot.core.errors import SurefootWarning
from surefoot.core.nested import Settings
from surefoot.faults.incidents import Incident, merged
from surefoot.faults.recorder import HISTORY, START_KEY, FaultRecorder
from surefoot.physics import buffers
from surefoot.upstream import envs, warp
from surefoot.upstream.envs import traits_of
from surefoot.upstream.host_calls import call_when
from surefoot.upstream.xla import varying_like
from surefoot.wrappers import held_reports
from surefoot.wrappers.base import HostCall, Wrapper
from surefoot.wrappers.batch import Batch
from surefoot.wrappers.held_reports import Facts, HeldReports

__all__ = ["HELD", "Incident", "Monitor"]

REPORTS_SENT = InfoKey("reports_sent", Lifetime.ENV)  # Of faults, and of overflows.
HELD = InfoKey("held_reports", Lifetime.ENV)
_MOST_HELD = 2**24  # Steps times envs.


class Monitor(Wrapper, builtin=True):
    """Reports incidents from inside compiled code. It goes between `Batch` and `AutoReset`.

    Args:
        env: a batched env, with `TerminateOnFault` and `ReportOverflow` inside.
        listener: called on the host with each `Incident`. Without one, the first overflow gives a
            warning, and the host hears no more than the records have room for.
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
        self._listener, self.has_listener = listener, listener is not None
        self._recorder = recorder
        self._settings = settings or {}
        self._first_overflow = threading.Lock()
        self.declare_info(InfoKey("episodes_ended", Lifetime.ENV), REPORTS_SENT, HELD)
        if recorder:
            self.declare_info(START_KEY, HISTORY)

    def reset(self, rng: jax.Array) -> State:
        state = super().reset(rng)
        self._refuse_envs_own(state)
        if self._recorder:
            state = with_info(state, **self._recorder.begin(state, rng, self.env))
        if not self._listener:
            state = with_info(state, reports_sent=jnp.zeros((len(rng), 2), jnp.int32))
        return with_info(state, episodes_ended=jnp.zeros(len(rng), jnp.int32))

    def step(self, state: State, action: jax.Array) -> State:
        state, report = self.step_unreported(state, action)
        if report:
            report.send()
        return state

    def step_unreported(self, state: State, action: jax.Array) -> tuple[State, HostCall | None]:
        """Steps, and leaves it to the caller to send the report, once. A held one is not given."""
        own = {key: state.info[key] for key in (REPORTS_SENT.name, HELD.name) if key in state.info}
        recorders = FaultRecorder.INFO_KEYS if self._recorder else ()
        new = with_info(super().step(without_info(state, *own, *recorders), action), **own)
        facts = self._facts(state, action, new)
        if self._recorder:
            new = with_info(new, **self._recorder.advance(state, action))
        is_incident = (facts["fault"] | facts["overflow"]).any()
        new = with_info(new, episodes_ended=jnp.where(is_incident, 0, facts["episodes"]))

        if (held := own.get(HELD.name)) and held.has_room_for(facts):
            return with_info(new, **{HELD.name: held.with_step(facts)}), None
        new, due = self._due(new, facts["fault"], facts["overflow"])
        receive = functools.partial(self._receive_step, _capacity(new))
        send = functools.partial(call_when, due, receive, facts, self._condensed)
        return new, HostCall(due, send)

    def hold_reports(
        self, state: State, steps: int, episode_keys: Container[str], step_by_step: bool
    ) -> State:
        """For at most `steps` steps, incidents wait on the device for `send_reports`.

        Args:
            state: may hold the `info` entries of wrappers further out, beside `episode_keys`.
            steps: the length of the unroll.
            episode_keys: the entries of `info` that a start has.
            step_by_step: the listener gets each step's `Incident`, in place of one for them all.
        """
        rows, size = max(steps, 1) if self._listener else 1, len(state.done)
        if rows * size > _MOST_HELD:
            return state
        known = self._traits.outliving_reset
        foreign = [key for key in state.info if key not in episode_keys and key not in known]
        inner = without_info(state, *foreign)
        actions = getattr(self, "action_size", None)
        if self._recorder and not isinstance(actions, Integral):
            return state
        action = jnp.zeros((size, cast(int, actions) if self._recorder else 0), float)
        facts = jax.eval_shape(self._facts, inner, action, inner)
        held = held_reports.blank(facts, rows, FaultRecorder.PER_UNROLL, step_by_step)
        return with_info(state, **{HELD.name: varying_like(held, state.done)})

    def send_reports(self, state: State) -> State:
        """Calls the host once, if anything was held."""
        if (held := state.info.get(HELD.name)) is None:
            return state
        state, due = self._due(without_info(state, HELD.name), held.fault, held.overflow)
        call_when(due, functools.partial(self._receive_unroll, _capacity(state)), held)
        return state

    def _facts(self, state: State, action: jax.Array, new: State) -> Facts:
        healthy = jnp.zeros_like(state.info["episodes_ended"])
        facts: Facts = {key: new.info.get(key, healthy) for key in ("fault", "overflow")}
        facts["episodes"] = state.info["episodes_ended"] + (new.done != 0)
        data = physics_of(new)
        facts["demand"] = warp.demand_of(data) if warp.is_warp_data(data) else {}
        if self._recorder:
            facts["evidence"] = self._recorder.evidence(state, action, new, self._traits)
        return jax.lax.stop_gradient(facts)

    def _due(self, state: State, fault: jax.Array, overflow: jax.Array) -> tuple[State, jax.Array]:
        happened = jnp.stack([fault.any(), overflow.any()])
        if self._listener:
            return state, happened.any()
        # Each report of a fault fills a record, and one overflow is enough for the advice.
        sent = state.info[REPORTS_SENT.name]
        most = jnp.array([min(self._recorder.limit, 2**31 - 1) if self._recorder else 0, 1])
        is_news = happened & (sent[0] < most)
        return with_info(state, reports_sent=sent + is_news), is_news.any()

    def _condensed(self, facts: Facts) -> Facts:
        """Runs on the device, so that only a few envs' states travel to the host."""
        if not self._recorder:
            return facts
        load = held_reports.load_of(facts)
        interest = jnp.where(facts["fault"] != 0, jnp.iinfo(jnp.int32).max, load)
        index = jax.lax.top_k(interest, min(len(interest), self._recorder.PER_STEP))[1]
        evidence = jax.tree.map(lambda x: x[index], facts["evidence"])
        return facts | {"index": index, "evidence": evidence}

    def _receive_step(self, capacity: dict[str, int], facts: Facts) -> None:
        demand, advice = self._demand_and_advice(facts["overflow"], facts["demand"], capacity)
        if self._recorder:
            self._recorder.save(self.env, self._settings, facts, demand)
        if self._listener:
            episodes = int(facts["episodes"].sum())
            self._listener(Incident(facts["fault"], facts["overflow"], episodes, advice))

    def _receive_unroll(self, capacity: dict[str, int], held: HeldReports) -> None:
        demand, advice = self._demand_and_advice(np.asarray(held.overflow), held.demand, capacity)
        if self._recorder and held.suspects:
            for report in held.suspects.reports(held.masks.shape[-1]):
                own_demand = demand if report["overflow"].any() else None
                self._recorder.save(self.env, self._settings, report, own_demand)
        if self._listener:
            steps = held.incidents(advice)
            for incident in steps if held.step_by_step else [merged(steps)]:
                self._listener(incident)

    def _demand_and_advice(
        self, overflow: np.ndarray, asked: Facts, capacity: dict[str, int]
    ) -> tuple[buffers.Demand | None, str | None]:
        if not overflow.any():
            return None, None
        demand = buffers.peak_demand(self.env, overflow, asked, capacity)
        if not self._first_overflow.acquire(blocking=False):
            return demand, None
        advice = buffers.advice(envs.mj_model_of(self.env), demand)
        if not self._listener:
            warnings.warn(advice, SurefootWarning, stacklevel=1)
        return demand, advice


def _capacity(state: State) -> dict[str, int]:
    data = physics_of(state)
    return warp.capacity_of(data) if warp.is_warp_data(data) else {}
