"""The whole stack."""

import dataclasses
import functools
import importlib
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

from surefoot.core.env import Env, RandomizationFn, without
from surefoot.core.errors import SurefootError
from surefoot.faults.detection import Bounds, checked_bounds
from surefoot.faults.events import Incident
from surefoot.faults.recorder import FaultRecorder
from surefoot.physics.precision import PrecisionPolicy
from surefoot.physics.support import require_whole_model
from surefoot.upstream import envs, patches
from surefoot.upstream.envs import traits_of
from surefoot.wrappers.autoreset import AutoReset, Refill, Starts
from surefoot.wrappers.batch import Batch, Randomize
from surefoot.wrappers.differentiable import Differentiable
from surefoot.wrappers.episode import Episode
from surefoot.wrappers.in_c import on_backend
from surefoot.wrappers.monitor import Monitor
from surefoot.wrappers.overflow import ReportOverflow
from surefoot.wrappers.precision import Precision
from surefoot.wrappers.sanitize import Sanitize
from surefoot.wrappers.terminate import OnFault, TerminateOnFault

_SET_BY_STAGGERED = ("environment", "eval_env", "wrap_env", "wrap_env_fn")


def wrap(
    env: Env,
    episode_length: int | None = None,
    action_repeat: int | None = None,
    randomization_fn: RandomizationFn | None = None,
    *,
    impl: str | None = None,
    keep: Iterable[str] = (),
    starts: Starts = "fresh",
    refill: Refill = "auto",
    stagger: bool = False,
    randomize: Randomize = "once",
    recompute: bool = True,
    precision: PrecisionPolicy = "float32",
    bounds: Bounds | None = None,
    on_fault: OnFault = "auto",
    runaways: bool = True,
    end_on_overflow: bool = True,
    metrics_by_source: bool = False,
    record_faults: str | os.PathLike[str] | FaultRecorder | None = None,
    on_incident: Callable[[Incident], None] | None = None,
    differentiable: bool = False,
    max_cotangent_norm: float | None = None,
    remat: bool = False,
    on_dropped: Callable[[int], None] | None = None,
) -> AutoReset:
    """Makes a Playground or Brax env safe to train on. Pass it to Brax as `wrap_env_fn`.

    The first call also restores `jax.device_put_replicated` for Brax, where JAX has removed it.

    Args:
        env: a single env, with any wrappers of your own.
        episode_length: the time limit, in steps of `env`. By default its own, or else 1,000.
        action_repeat: steps of `env` for each action. By default its own, or else 1.
        randomization_fn: Brax's `model -> (batched model, in_axes)`.
        impl: "c" runs the physics in C MuJoCo, on every core. By default it is the env's own.
        keep: `info` keys that survive a reset.
        starts: "fresh" for a new start every episode, or "cached" to replay each env's first.
        refill: make starts and report incidents around each "unroll", whose steps then have no
            branch, or in the "step" that needs it, which never reuses a start. "auto" is "unroll",
            unless that is longer than an episode.
        stagger: end the first episodes at spread-out times. For training only; see `staggered`.
        randomize: draw each env's model "once", or for every "episode".
        recompute: derive the constants that follow randomized fields, as the compiler would.
        precision: "float32" matmuls in the physics, the device's "default", or "float64" physics.
        bounds: the largest magnitudes that count as healthy.
        on_fault: whether a fault should "terminate" or "truncate" its episode. "auto" truncates
            once an env has had a negative reward. Unless it is "truncate", Brax's trainers get a
            termination with a penalty, so that a fault never pays.
        runaways: end blow-ups while they grow, and mask glitches and the steps before a blow-up.
        end_on_overflow: treat a step on which Warp dropped contacts or constraints as a fault.
        metrics_by_source: add a metric for each source of faults.
        record_faults: a folder, or a `FaultRecorder`, for records that `surefoot explain` replays.
        on_incident: called on the host for each step with a fault or an overflow.
        differentiable: implicit solver gradients, isolated env by env.
        max_cotangent_norm: bound each env's cotangent at every step.
        remat: recompute steps in the backward pass, to save memory.
        on_dropped: called on the host with the number of envs whose gradient was dropped.

    Returns:
        A batched env. Its `reset` takes one key for each env.
    """
    envs.refuse_own_episodes(env)
    if not differentiable and (max_cotangent_norm is not None or remat or on_dropped):
        raise SurefootError("max_cotangent_norm, remat and on_dropped need differentiable=True.")
    if isinstance(record_faults, str | os.PathLike):
        record_faults = FaultRecorder(record_faults)
    elif record_faults is True:
        raise SurefootError('record_faults takes a folder, such as "faults", or a FaultRecorder.')
    patches.restore_device_put_replicated()

    env = on_backend(env, impl)
    require_whole_model(env)
    env = Precision(env, precision)
    env = ReportOverflow(env)
    if differentiable:
        env = Differentiable(
            env, max_cotangent_norm=max_cotangent_norm, remat=remat, on_dropped=on_dropped
        )
    env = TerminateOnFault(
        env,
        bounds,
        on_fault,
        end_on_overflow=end_on_overflow,
        metrics_by_source=metrics_by_source,
        runaways=runaways,
    )
    env = Sanitize(env, bounds)
    env = episode = Episode(env, episode_length, action_repeat, stagger=stagger)
    env = Batch(env, randomization_fn, randomize, recompute=recompute)
    if record_faults or on_incident or traits_of(env).uses_warp:
        settings = {
            "precision": precision,
            "action_repeat": episode.action_repeat,
            "runaways": runaways,
            "bounds": dataclasses.asdict(checked_bounds(bounds)),
        }
        env = Monitor(env, on_incident, record_faults, settings)
    return AutoReset(env, keep, starts, runaways=runaways, refill=refill)


def staggered(
    env: Env,
    episode_length: int | None = None,
    action_repeat: int | None = None,
    randomization_fn: RandomizationFn | None = None,
    *,
    train_episode_length: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Returns Brax's env arguments for staggered training and whole evaluation episodes.

    Use it as `ppo.train(**surefoot.staggered(env, 1000), num_timesteps=...)`. Leave the `rng` of
    `randomization_fn` unbound. `options` go to `wrap`, except for the arguments of Brax's PPO and
    SAC, which are handed back: `ppo.train(**surefoot.staggered(env, **tuned_settings))`.
    """
    for_brax = {name: options[name] for name in options if _is_only_braxs(name)}
    options = without(options, for_brax)
    # Brax evaluates only each env's first episode, so later starts need not be made.
    eval_options: dict[str, Any] = options | {"starts": "cached"}
    for_evaluation = functools.partial(wrap, env, episode_length, action_repeat, **eval_options)
    evaluation = for_evaluation(randomization_fn=randomization_fn)
    length = evaluation.episode_length if train_episode_length is None else train_episode_length
    for_training = functools.partial(wrap, env, length, action_repeat, stagger=True, **options)
    own = randomization_fn

    def as_wrapped(given: Env, randomization_fn: RandomizationFn | None = None, **_: int) -> Env:
        """Brax's SAC fails with `wrap_env=False`, and its PPO then drops `randomization_fn`."""
        if randomization_fn is None:
            return given
        if own is not None:
            raise SurefootError("Both staggered and Brax got a randomization_fn. Remove one.")
        return (for_evaluation if given is evaluation else for_training)(
            randomization_fn=randomization_fn
        )

    return {
        "environment": for_training(randomization_fn=randomization_fn),
        "eval_env": evaluation,
        "wrap_env_fn": as_wrapped,
        "episode_length": evaluation.episode_length,
        "action_repeat": evaluation.action_repeat,
    } | for_brax


def _is_only_braxs(name: str) -> bool:
    if name in inspect.signature(wrap).parameters or name in _SET_BY_STAGGERED:
        return False
    trainers = (importlib.import_module(f"brax.training.agents.{x}.train") for x in ("ppo", "sac"))
    return any(name in inspect.signature(module.train).parameters for module in trainers)
