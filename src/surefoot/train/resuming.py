"""Puts what a checkpoint holds into a trainer's initial state."""

import itertools
import json
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from surefoot.algorithms.base import Algorithm, Job, TrainState
from surefoot.algorithms.networks import Params
from surefoot.config import resolution
from surefoot.config.sources import parsed
from surefoot.core import nested
from surefoot.core.env import Env, Lifetime, Shapes, with_info, without
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.nested import Settings
from surefoot.core.trees import T, from_storable, is_key, map_named, named_leaves, storable
from surefoot.envs import objects
from surefoot.envs.building import Changes
from surefoot.runs import checkpoints, imported, migrations
from surefoot.runs.checkpoints import Arrays, Checkpoint
from surefoot.train import devices, transfer
from surefoot.train.interface import Interface
from surefoot.upstream import envs, normalizers, rsl
from surefoot.wrappers.batch import MODEL
from surefoot.wrappers.velocity_tracking import SHAPED_STEPS

_ENV_SETTINGS = ("env_overrides", "physics.", "wrappers.", "faults.inject.")
_WRAPPER_SETTINGS = ("wrappers.", "faults.inject.", "faults.history", "faults.records")
_NO_REPLAY = "the buffer is saved only when a run ends or is asked to stop"
_FORMAT_1 = "a checkpoint in format 1 holds only the networks"


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """Every process must call this. At different steps, they would deadlock."""
    last = checkpoints.latest(folder)
    steps = devices.from_all_processes(np.array([last.step if last else -1]))[:, 0]
    if (steps != steps[0]).any():
        raise SurefootError(
            f"Process {np.argmax(steps != steps[0])} does not find the checkpoint that process 0 "
            f"does. To resume, every process must be able to read {folder}."
        )
    return last


def starting_params(
    algorithm: Algorithm,
    config: ConfigDict,
    last: Checkpoint | None,
    template: Params,
    interface: Interface,
) -> Params | None:
    """Those of the checkpoint to resume or of `init_from`, checked before anything compiles."""
    if last is None and config.init_from is None:
        return None
    source = last or checkpoints.to_start_from(config.init_from)
    left_out = () if last else algorithm.left_out_of_init_from(config)
    require_same_networks(algorithm, config, source, left_out)
    if last:
        _require_same_env(last, config.env)
        _refuse_another_start(changes(algorithm, config, last))
    interface.require_fit(source, "resume" if last else "init_from")
    if not last and interface.layout.differing(transfer.Layout.of(source)):

        def taken(shapes: Shapes) -> Params:
            nets = algorithm.make_networks(config, shapes, source.header.action_size)
            return without(algorithm.abstract_params(config, nets, shapes), left_out)

        source = transfer.carried_over(source, interface.layout, taken)
    template = without(template, left_out)
    if source.saved_by == "surefoot":
        return source.fill(template)
    saved = {name.partition("/")[0] for name in source.arrays()}
    params = source.fill({part: tree for part, tree in template.items() if part in saved})
    if source.saved_by == "rsl":
        # The mean of its learned noise is the default, and leaves each action its own.
        std = config.network_factory.init_noise_std
        is_default = std == nested.flatten(source.header.config)[imported.INIT_NOISE]
        return params if is_default else params | {"actor": rsl.with_noise(params["actor"], std)}
    if template.keys() - saved:
        message = f"Brax saved no critic in {source.path}, so that starts afresh."
        warnings.warn(message, SurefootWarning, stacklevel=1)
    normalizer = normalizers.in_mode_of(template["normalizer"], params["normalizer"])
    return params | {"normalizer": normalizer}


def networks_of_init_from(algorithm: Algorithm, settings: Settings) -> Settings:
    """The keys that the checkpoint's networks need, where no config could name them.

    One of Brax's or RSL-RL's has no config, and a default may differ between the devices.
    """
    path = parsed(settings.get("init_from"), "")
    if parsed(settings.get("init_from")) is None or not (isinstance(path, str) and path.strip()):
        return {}
    source = checkpoints.to_start_from(path)
    keys, stored = algorithm.keys, nested.flatten(source.header.config)
    if stored["algorithm"] != algorithm.name:
        return {}  # That is refused later.
    taken = [x for x in keys if keys[x].on_cpu] if source.saved_by == "surefoot" else keys
    return {name: x for name, x in stored.items() if name in taken and keys[name].shapes_policy}


def require_same_networks(
    algorithm: Algorithm, config: ConfigDict, checkpoint: Checkpoint, but_for: Collection[str] = ()
) -> None:
    # Another trainer's checkpoint tells only some keys. RSL-RL's noise may be replaced.
    told = set(nested.flatten(checkpoint.header.config))
    but_for = [*but_for, "network_factory.symmetric"]  # `mirroring` compares what that came to.
    told -= {imported.INIT_NOISE} if checkpoint.saved_by == "rsl" else set()
    for name, (before, now) in without(changes(algorithm, config, checkpoint), but_for).items():
        is_known = checkpoint.saved_by == "surefoot" or name in told
        if name == "algorithm" or (is_known and algorithm.keys[name].shapes_policy):
            raise SurefootError(
                f"{checkpoint.path} was trained with {name}={before}, and this config has {now}. "
                "Its policy only works with the same value."
            )


def with_params(algorithm: Algorithm, job: Job, state: TrainState, params: Params) -> TrainState:
    """For a new run that starts from another's networks."""
    new = devices.first_replica(state.learner)
    learner = algorithm.with_params(job, new, algorithm.params(new) | params, step=0)
    return state._replace(learner=devices.replicated(learner, like=state.learner))


def resumed(
    algorithm: Algorithm, job: Job, state: TrainState, last: Checkpoint, params: Params
) -> TrainState:
    """Restores all that still fits, and says in one line what does not."""
    changed = changes(algorithm, job.config, last)
    afresh: dict[str, str] = {}  # The reason, by what starts afresh.

    new = devices.first_replica(state.learner)
    if (learner := _restored(new, last.learner())) is not None:
        learner = algorithm.with_changes(job.config, learner, changed)
    else:
        learner = algorithm.with_params(job, new, params, last.step)
        afresh["optimizer"] = "its settings changed" if last.learner() else _FORMAT_1
    state = state._replace(learner=devices.replicated(learner, like=state.learner))

    arrays, obstacle = _own_arrays(job.config, last)
    may_differ = _bookkeeping(job.env, state.envs.info, changed)
    # The keys go with the envs, so that a new seed takes effect.
    parts = [("envs", ["envs", "keys"], obstacle or _changed_envs(algorithm, job.config, changed))]
    if state.replay is not None:
        is_saved = any(name.startswith("replay/") for name in arrays)
        parts.append(("replay buffer", ["replay"], obstacle or (None if is_saved else _NO_REPLAY)))
    for part, fields, reason in parts:
        template = {field: getattr(state, field) for field in fields}
        own = {name: x for name, x in arrays.items() if name.partition("/")[0] in fields}
        if not reason and (restored := _restored(template, own, may_differ)):
            state = state._replace(**restored)
        else:
            afresh[part] = reason or f"the shapes of the {part} changed"

    if "envs" in afresh and SHAPED_STEPS.name in state.envs.info:  # The fade goes on.
        clock = state.envs.info[SHAPED_STEPS.name] * 0 + last.step // job.config.num_envs
        state = state._replace(envs=with_info(state.envs, **{SHAPED_STEPS.name: clock}))
    if "min_replay_size" in changed and "replay buffer" not in afresh:
        message = "min_replay_size does nothing here: the replay buffer is restored as it was."
        warnings.warn(message, SurefootWarning, stacklevel=1)
    if afresh and jax.process_index() == 0:
        kept = "networks" if "optimizer" in afresh else "networks and the optimizer"
        warnings.warn(
            f"Restored the {kept}, but starting the {' and the '.join(afresh)} afresh: "
            f"{'; '.join(dict.fromkeys(afresh.values()))}.",
            SurefootWarning,
            stacklevel=1,
        )
    return state


def _restored(
    new: T, saved: Arrays, may_differ: Callable[[str], bool] = lambda _: False
) -> T | None:
    """Matches leaves by name and shape. Returns None if one differs that may not."""
    wanted = {(name, storable(leaf).shape) for name, leaf in named_leaves(new).items()}
    differing = {name for name, _ in wanted ^ {(name, x.shape) for name, x in saved.items()}}
    if not all(map(may_differ, differing)):
        return None

    def restored(name: str, leaf: jax.Array) -> jax.Array | np.ndarray:
        if name in differing:
            return leaf
        return from_storable(saved[name], leaf) if is_key(leaf) else saved[name].astype(leaf.dtype)

    return map_named(restored, new)


def _bookkeeping(env: Env, info: Collection[str], changed: Changes) -> Callable[[str], bool]:
    """Tells the leaves that the envs can go on without: those that releases add, drop or reshape.

    They are in the `info` entries that Surefoot's wrappers declare, or in one that nothing reads.
    """
    own = set()
    for outer, inner in itertools.pairwise(envs.layers(env)):
        if type(outer).__module__.startswith("surefoot."):
            own |= set(envs.traits_of(outer).info_keys) - set(envs.traits_of(inner).info_keys)
    # New settings for the wrappers are a real change to what an episode remembers.
    is_rewrapped = any(name.startswith(_WRAPPER_SETTINGS) for name in changed)
    entries = {x.name for x in own if not (is_rewrapped and x.lifetime == Lifetime.EPISODE)}

    def may_differ(name: str) -> bool:
        entry = name.removeprefix("envs/info/").partition("/")[0]
        if not name.startswith("envs/info/") or entry == MODEL:
            return False
        return entry in entries or not (is_rewrapped or any(entry == x.split("/")[0] for x in info))

    return may_differ


def changes(algorithm: Algorithm, config: ConfigDict, checkpoint: Checkpoint) -> Changes:
    stored = checkpoint.header.config
    if stored["algorithm"] != algorithm.name:
        return {"algorithm": (stored["algorithm"], algorithm.name)}
    before, now = algorithm.filled(algorithm.stored(stored)), algorithm.filled(config)
    return {name: (before[name], x) for name, x in now.items() if _differ(before[name], x)}


def _differ(before: object, now: object) -> bool:
    """In JSON a tuple is a list, and NaN is like itself."""
    return before != now and json.dumps(before, sort_keys=True) != json.dumps(now, sort_keys=True)


def _refuse_another_start(changed: Changes) -> None:
    before, now = changed.get("init_from", (None, None))
    has_moved = before is not None and Path(str(before)).name == Path(str(now)).name
    is_new = now is not None and not has_moved
    if is_new or "restore_value_fn" in changed:
        raise SurefootError(
            f"{'init_from' if is_new else 'restore_value_fn'} is for a new run, and this one goes "
            "on from its own checkpoint. Remove it, or choose another --out."
        )


def _require_same_env(last: Checkpoint, env: str) -> None:
    before = last.header.config["env"]
    names_the_object = objects.is_label(before) and not objects.is_label(env)
    if objects.short_name(before) != objects.short_name(env) and not names_the_object:
        raise SurefootError(
            f"This run trains {before}, not {env}. To carry its policy over, start a new run with "
            f"--config.init_from={last.run}"
        )


def _own_arrays(config: ConfigDict, last: Checkpoint) -> tuple[dict[str, np.ndarray], str | None]:
    """This process's part of the rollout state, or else why there is none."""
    if (saved := last.rollout_state()) is None:
        return {}, "only a run's latest checkpoint holds them" if last.learner() else _FORMAT_1
    before = (len(saved.by_process), saved.leaves["keys"].shape[0])
    now = (jax.process_count(), resolution.local_device_count(config))
    if before != now:
        return {}, "processes x devices changed from {} x {} to {} x {}".format(*before, *now)
    return migrations.rollout_arrays(saved.arrays_of(jax.process_index())), None


def _changed_envs(algorithm: Algorithm, config: ConfigDict, changed: Changes) -> str | None:
    # Fresh starts take up a change to the env within a few episodes. These never would.
    is_made_once = config.starts == "cached" or config.randomization == "once"
    for name, (before, now) in changed.items():
        is_hidden = is_made_once and name.startswith(_ENV_SETTINGS)
        if algorithm.keys[name].restarts_envs or is_hidden:
            return f"{name} changed from {before} to {now}"
    return None
