"""Latency, in whole steps of the env."""

import jax
import jax.numpy as jnp

from surefoot.core.env import Env, State
from surefoot.upstream import envs
from surefoot.wrappers.sim_to_real.base import (
    Entries,
    Keys,
    ObservationWrapper,
    SimToReal,
    Steps,
    drawn_steps,
    enqueued,
    filled_queue,
    showing,
    steps_range,
)
from surefoot.wrappers.sim_to_real.two_actions import first_twins, step_with_both


class ActionDelay(SimToReal):
    """Hands the physics each action some steps late, and zeros until the first arrives.

    The env's observation, reward and `info` have the action as it was chosen, as a robot's would.

    Args:
        env: a single env.
        steps: the delay, or `(least, most)` to draw one for each episode, both ends included.
    """

    memory_name = "delayed_actions"

    def __init__(self, env: Env, steps: Steps) -> None:
        self.steps = steps_range("The action delay", steps)
        super().__init__(env, steps=list(self.steps))

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        queue = jnp.zeros((self.steps[1], self.action_size), state.reward.dtype)
        delay = drawn_steps(self._own_key(rng), self.steps)
        return self._remembering(state, delay=delay, queue=queue, twins=first_twins(state))

    def step(self, state: State, action: jax.Array) -> State:
        delay, queue, twins = (state.info[self._memory][x] for x in ("delay", "queue", "twins"))
        sent = jnp.concatenate([queue, action[None]])
        late = sent[len(queue) - delay]
        state, twins = step_with_both(
            super().step, state, twins, sent[-1], late, envs.impl_of(self)
        )
        return self._remembering(
            state, delay=delay, queue=sent[1:].astype(queue.dtype), twins=twins
        )


class ObservationDelay(ObservationWrapper):
    """Shows each observation some steps late, and the episode's first until the next arrives.

    Args:
        env: a single env.
        steps: the delay, or `(least, most)` to draw one for each episode, both ends included.
        keys: the entries of a dict observation to delay: "state" and "pixels/*" by default.
    """

    memory_name = "delayed_observations"

    def __init__(self, env: Env, steps: Steps, keys: Keys = None) -> None:
        self.steps = steps_range("The observation delay", steps)
        super().__init__(env, keys, steps=list(self.steps))

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        queues = jax.tree.map(lambda x: filled_queue(x, self.steps[1] + 1), self._chosen(state.obs))
        return self._delayed(state, drawn_steps(self._own_key(rng), self.steps), queues)

    def step(self, state: State, action: jax.Array) -> State:
        delay, queues = (state.info[self._memory][name] for name in ("delay", "queues"))
        state = super().step(showing(state, {key: x[-1] for key, x in queues.items()}), action)
        return self._delayed(state, delay, jax.tree.map(enqueued, queues, self._chosen(state.obs)))

    def _delayed(self, state: State, delay: jax.Array, queues: Entries) -> State:
        late = {key: queue[self.steps[1] - delay] for key, queue in queues.items()}
        return self._remembering(showing(state, late), delay=delay, queues=queues)
