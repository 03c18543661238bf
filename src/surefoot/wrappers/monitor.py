"""Tells the host about faults and overflows, and stays out of the way on healthy steps."""

import functools
import threading
import warnings
from collections.abc import Callable, Container
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, InfoKey, Lifetime, State, physics_of, with_info, without_info
from surefoot.core.errors import SurefootWarning
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.faults.events import EventBuffer, Incident, StepEvents
from surefoot.faults.recorder import HISTORY, START_KEY, FaultRecorder
from surefoot.physics import buffers
from surefoot.upstream import envs, warp
from surefoot.upstream.envs import traits_of
from surefoot.upstream.host_calls import call_when
from surefoot.upstream.xla import varying_like
from surefoot.wrappers.base import Wrapper
from surefoot.wrappers.batch import Batch

REPORTS_SENT = InfoKey("reports_sent", Lifetime.ENV)  # Of faults, and of overflows.
EVENTS = InfoKey("event_buffer", Lifetime.ENV)
_MOST_BUFFERED = 2**24  # Steps times envs.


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
        self.declare_info(InfoKey("episodes_ended", Lifetime.ENV), REPORTS_SENT, EVENTS)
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
        own = {
            key: state.info[key] for key in (REPORTS_SENT.name, EVENTS.name) if key in state.info
        }
        recorders = FaultRecorder.INFO_KEYS if self._recorder else ()
        new = with_info(super().step(without_info(state, *own, *recorders), action), **own)
        events = self._events(state, action, new)
        if self._recorder:
            new = with_info(new, **self._recorder.advance(state, action))
        is_incident = (events.fault | events.overflow).any()
        new = with_info(new, episodes_ended=jnp.where(is_incident, 0, events.episodes))
        if (buffer := own.get(EVENTS.name)) and buffer.fits(events):
            return with_info(new, **{EVENTS.name: buffer.add(events)})
        return self._send(new, events, lambda events: EventBuffer.init(events, 1).add(events))

    def begin_buffering(self, state: State, steps: int, episode_keys: Container[str]) -> State:
        """For at most `steps` steps, incidents wait on the device for `send_events`.

        Args:
            state: may hold the `info` entries of wrappers further out, beside `episode_keys`.
            steps: the length of the unroll.
            episode_keys: the entries of `info` that a start has.
        """
        rows, size = max(steps, 1) if self._listener else 1, len(state.done)
        actions = getattr(self, "action_size", None) if self._recorder else 0
        if rows * size > _MOST_BUFFERED or not isinstance(actions, Integral | int):
            return state
        known = self._traits.outliving_reset
        inner = without_info(
            state, *(x for x in state.info if x not in episode_keys and x not in known)
        )
        events = jax.eval_shape(self._events, inner, jnp.zeros((size, int(actions)), float), inner)
        buffer = varying_like(EventBuffer.init(events, rows), state.done)
        return with_info(state, **{EVENTS.name: buffer})

    def send_events(self, state: State) -> State:
        """Calls the host once, if anything was buffered."""
        if (buffer := state.info.get(EVENTS.name)) is None:
            return state
        return self._send(without_info(state, EVENTS.name), buffer)

    def _events(self, state: State, action: jax.Array, new: State) -> StepEvents:
        healthy, data = jnp.zeros_like(state.info["episodes_ended"]), physics_of(new)
        events = StepEvents(
            fault=new.info.get("fault", healthy),
            overflow=new.info.get("overflow", healthy),
            episodes=state.info["episodes_ended"] + (new.done != 0),
            demand=warp.demand_of(data) if warp.is_warp_data(data) else {},
            inputs=self._recorder.evidence(state, action, new, self._traits)
            if self._recorder
            else {},
        )
        return jax.lax.stop_gradient(events)

    def _send(
        self,
        state: State,
        events: StepEvents | EventBuffer,
        as_buffer: Callable[[PyTree], EventBuffer] = lambda buffer: buffer,
    ) -> State:
        is_news = jnp.stack([events.fault.any(), events.overflow.any()])
        if not self._listener:  # Each report of a fault fills a record, and one overflow is enough.
            sent = state.info[REPORTS_SENT.name]
            most = jnp.array([min(self._recorder.limit, 2**31 - 1) if self._recorder else 0, 1])
            is_news &= sent[0] < most
            state = with_info(state, reports_sent=sent + is_news)
        data = physics_of(state)
        capacity = warp.capacity_of(data) if warp.is_warp_data(data) else {}
        call_when(is_news.any(), functools.partial(self._receive, capacity), events, as_buffer)
        return state

    def _receive(self, capacity: dict[str, int], buffer: EventBuffer) -> None:
        demand = advice = None
        if (overflow := np.asarray(buffer.overflow)).any():
            demand = buffers.peak_demand(self.env, overflow, buffer.demand, capacity)
            if self._first_overflow.acquire(blocking=False):
                advice = buffers.advice(envs.mj_model_of(self.env), demand)
        if self._recorder:
            num_envs = overflow.shape[-1]
            self._recorder.save(self.env, self._settings, buffer.recorded(), num_envs, demand)
        if self._listener:
            for incident in buffer.incidents(advice):
                self._listener(incident)
        elif advice:
            warnings.warn(advice, SurefootWarning, stacklevel=1)
