"""What a start holds, and how it replaces the episode that ended."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from surefoot.core.env import State
from surefoot.core.state import physics_of, with_info, with_physics, without
from surefoot.core.trees import PyTree, is_float
from surefoot.physics.worlds import filled_from, per_world, rows, select
from surefoot.upstream.traits import Traits
from surefoot.wrappers.autoreset import stored
from surefoot.wrappers.autoreset.kept import is_random_key


def start_of(state: State, traits: Traits) -> dict[str, PyTree]:
    """The part of a freshly reset state that a new episode takes. No gradient flows into it."""
    start = {
        "physics": physics_of(state),
        "obs": state.obs,
        "info": without(state.info, traits.outliving_reset),
        "reward": state.reward,
        "metrics": state.metrics,
    }
    return jax.lax.stop_gradient(per_world(start))


def restarted(
    state: State, start: PyTree, done: jax.Array, keep: Collection[str], hook_keys: Collection[str]
) -> State:
    """Gives each env that is done its row of `start`, but for the `info` entries in `keep`.

    Those among them that a curriculum's hook has set come from the start, unless that is bad.
    """
    physics = stored.restored(done, start["physics"], physics_of(state))
    info = {key: state.info[key] for key in start["info"]}
    fresh = filled_from((start["obs"], start["info"]), (state.obs, info))
    obs, new_info = select(done, fresh, (state.obs, info))
    spoiled = start["info"].get("start_fault", 0) != 0
    for key in sorted(set(keep) & set(info)):
        kept = jax.tree.map(_unless_nan, jax.lax.stop_gradient(info[key]), new_info[key])
        kept = select(done, kept, info[key])
        new_info[key] = select(spoiled, kept, new_info[key]) if key in hook_keys else kept
    return with_physics(state, physics).replace(obs=obs, info=state.info | new_info)


def with_own_keys(start: PyTree, state: State, traits: Traits) -> PyTree:
    """A replayed start goes on with the env's random keys, or it would replay its noise too."""
    own = without(start["info"], traits.identifying_start)
    current = per_world({key: state.info[key] for key in own})
    info = jax.tree.map(lambda old, new: new if is_random_key(old) else old, own, current)
    return start | {"info": start["info"] | info}


def as_the_env_expects(state: State, starts: PyTree, slots: jax.Array, traits: Traits) -> State:
    """Finishes the last step's resets, in the fields that had to describe the ended episode.

    Most envs overwrite their reward and metrics without reading them, and XLA then drops this.
    """
    is_new = slots >= 0
    current = (state.reward, {key: state.metrics[key] for key in starts["metrics"]})
    fresh = filled_from(rows((starts["reward"], starts["metrics"]), slots), current)
    reward, metrics = select(is_new, fresh, current)
    cleared = {
        key: select(is_new, jnp.zeros_like(state.info[key]), state.info[key])
        for key in sorted(traits.restarting_at_zero)
        if key in state.info
    }
    return with_info(state, **cleared).replace(
        reward=reward, done=jnp.zeros_like(state.done), metrics=state.metrics | metrics
    )


def _unless_nan(leaf: jax.Array, fallback: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(leaf), fallback, leaf) if is_float(leaf) else leaf
