"""Tries each fix on a recorded fault."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator

from surefoot.core.env import Env
from surefoot.core.errors import SurefootWarning, one_line
from surefoot.core.nested import Settings
from surefoot.diagnose import precisions
from surefoot.diagnose.replay import FAST, Outcome, Replay, Rollout
from surefoot.faults.records import FaultRecord
from surefoot.physics import buffers
from surefoot.upstream import envs, stepping
from surefoot.wrappers.in_c import on_backend
from surefoot.wrappers.tune import INTEGRATORS

_STEP_DIVISORS = (4, 16, 64)
_MANY_ITERATIONS = 50
_CANNOT_RUN = (NotImplementedError, TypeError, ValueError)
# A word of each fix's name. Float64 and RK4 are expensive, and a smaller step fixes the most.
_BY_COST = ("buffers", "float32", "iterations", "implicitfast", "smaller", "euler", "rk4", "64")


@dataclasses.dataclass(frozen=True)
class Fix:
    """One change, and what it did.

    Attributes:
        name: the change, in words.
        config: the config keys that make it.
        same_step: whether the recorded step became healthy, or for a growth that was still within
            bounds, whether it stopped. None if the change was not tried.
        whole_episode: whether the episode became healthy from its start. None if that replay has no
            fault to fix. It is the better test: the last healthy state is often already diverging.
        note: why it was not tried.
    """

    name: str
    config: Settings
    same_step: bool | None = None
    whole_episode: bool | None = None
    note: str | None = None

    @property
    def works(self) -> bool:
        return bool(self.same_step if self.whole_episode is None else self.whole_episode)


@dataclasses.dataclass(frozen=True)
class Trials:
    """Tries changes against `baseline`, the outcome of the unchanged replay.

    Attributes:
        within_bounds: the fault came before any bound of the physics, so the growth must stop.
        leaves_unstable: whether a gain is still out of range with these `TunePhysics` settings.
    """

    env: Env
    record: FaultRecord
    baseline: Outcome
    within_bounds: bool
    leaves_unstable: Callable[[Settings], bool]

    def of_precision(self) -> Iterator[Fix]:
        if envs.c_physics_of(self.env):
            yield Fix("float64 physics", {}, note="C MuJoCo already computes in float64")
            return
        name, config = "float32 matmuls", {"precision": "float32"}
        if envs.uses_warp(self.env):
            yield Fix(name, config, note="Warp has no TF32")
        elif self.record.precision != "default":
            yield Fix(name, config, note="already in force")
        else:
            yield self._try(name, config, self.env)

        name, config = "float64 physics", {"precision": "float64"}
        if self.record.precision == "float64":
            yield Fix(name, config, note="already in force")
        elif (twin := precisions.on_jax_backend(self.env)) is None:
            yield Fix(name, config, note="it needs this env on the JAX backend")
        else:
            yield self._try(name, config | ({} if twin is self.env else {"impl": "jax"}), twin)

    def of_physics(self) -> Iterator[Fix]:
        options, tuned = envs.model_of(self.env).opt, self.record.tuned_physics
        counts = {
            x: tuned.get(x, int(getattr(options, x))) for x in ("iterations", "ls_iterations")
        }
        more = {f"physics.{x}": max(_MANY_ITERATIONS, 2 * count) for x, count in counts.items()}
        yield self._try("more solver iterations", more, self.env)
        for divisor in _STEP_DIVISORS:
            substeps = {"physics.substeps": divisor * tuned.get("substeps", 1)}
            yield (fix := self._try(f"a time step {divisor} times smaller", substeps, self.env))
            if fix.works:
                break
        for name in INTEGRATORS:
            if name != tuned.get("integrator", stepping.integrator_name(options.integrator)):
                yield self._try(f"the {name} integrator", {"physics.integrator": name}, self.env)

    def of_buffers(self) -> Iterator[Fix]:
        if (demand := self.record.header.demand) and self.record.header.overflow:
            sizes = buffers.enough(envs.mj_model_of(self.env), demand)
            grown = {f"physics.{k}": size for k, size in sizes.items() if size > getattr(demand, k)}
            yield self._try("larger Warp buffers", grown, self.env)

    def is_healthy_in_c(self) -> bool | None:
        """Of the recorded step. None if the env is in C already, or cannot run there."""
        if envs.c_physics_of(self.env):
            return None
        with warnings.catch_warnings(action="ignore", category=SurefootWarning):  # On training.
            try:
                in_c = on_backend(self.env, "c")
            except _CANNOT_RUN:
                return None
            return self._try("C MuJoCo", {"precision": "float32"}, in_c).same_step

    def _try(self, name: str, config: Settings, env: Env) -> Fix:
        physics = _for_tune_physics(config, self.record)
        is_alike = env is self.env and not physics.keys() & {"naconmax", "njmax"}
        try:
            replay = Replay(env, self.record, config.get("precision"), **physics)
            outcome = replay.run(self.baseline.starts if is_alike else None)
        except _CANNOT_RUN as error:
            return Fix(name, config, note=f"this env cannot run so ({one_line(error)[:100]})")

        def is_healthy(rollout: Rollout) -> bool:
            # Limits and contacts can hold an unstable joint to a violent chatter, within bounds.
            is_fast = len(rollout.speeds) > 2 and max(rollout.speeds) > FAST
            return not rollout.fault and not (is_fast and self.leaves_unstable(physics))

        same_step = is_healthy(outcome.onward if self.within_bounds else outcome.step)
        whole = is_healthy(outcome.episode) if self.baseline.episode.fault else None
        return Fix(name, config, same_step, whole)


def cheapest(fixes: list[Fix]) -> Fix | None:
    """Among those that work."""
    return next((x for word in _BY_COST for x in fixes if x.works and word in x.name), None)


def in_python(config: Settings, record: FaultRecord) -> str:
    """The same change as a fix's config keys, to the env that `wrap` was given."""
    physics = _for_tune_physics(config, record)
    arguments = ", ".join(f"{name}={value!r}" for name, value in physics.items())
    parts = [f"env = surefoot.TunePhysics(env, {arguments})"] if physics else []
    if "impl" in config:
        parts.append(f"build the env with impl={config['impl']!r}")
    if config.get("precision") == "float64":
        parts.append("call jax.config.update('jax_enable_x64', True) before building it")
    if "precision" in config:
        parts.append(f"surefoot.wrap(env, precision={config['precision']!r})")
    return "; ".join(parts)


def _for_tune_physics(config: Settings, record: FaultRecord) -> Settings:
    physics = {k.removeprefix("physics."): v for k, v in config.items() if "physics." in k}
    if "substeps" in physics:  # The env already splits its steps as the record says.
        physics["substeps"] //= record.tuned_physics.get("substeps", 1)
    return physics
