"""Tries each cure on a recorded fault."""

import dataclasses
from collections.abc import Callable, Iterator

from surefoot.core.env import Env
from surefoot.core.errors import one_line
from surefoot.core.nested import Settings
from surefoot.diagnose import onset, variants
from surefoot.diagnose.replay import Outcome, Replay, Starts, Trace
from surefoot.faults.records import FaultRecord
from surefoot.physics import buffers
from surefoot.upstream import envs, stepping
from surefoot.wrappers.tune import INTEGRATORS

_STEP_DIVISORS = (4, 16, 64)
_MANY_ITERATIONS = 50


@dataclasses.dataclass(frozen=True)
class Cure:
    """One change, and what it did.

    Attributes:
        name: the change, in words.
        config: the config keys that make it.
        same_step: whether the recorded step became healthy, or for a growth that was still within
            bounds, whether it stopped. None if the change was not tried.
        whole_episode: whether the episode became healthy from its start. None if that replay has no
            fault to cure. It is the better test: the last healthy state is often already diverging.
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


class Trials:
    """Tries changes against the outcome of the unchanged replay.

    Args:
        by_growth: the fault came before any bound of the physics, so a cure must stop the growth.
        leaves_unstable: whether a gain is still out of range with these `TunePhysics` settings.
    """

    def __init__(
        self,
        env: Env,
        record: FaultRecord,
        starts: Starts,
        baseline: Outcome,
        by_growth: bool,
        leaves_unstable: Callable[[Settings], bool],
    ) -> None:
        self._by_growth, self._leaves_unstable = by_growth, leaves_unstable
        self._env, self._record = env, record
        self._starts, self._baseline = starts, baseline

    def of_precision(self) -> Iterator[Cure]:
        if envs.c_physics_of(self._env):
            yield Cure("float64 physics", {}, note="C MuJoCo already computes in float64")
            return
        current = self._record.header.settings.get("precision", "float32")
        name, config = "float32 matmuls", {"precision": "float32"}
        if envs.uses_warp(self._env):
            yield Cure(name, config, note="Warp has no TF32")
        elif current != "default":
            yield Cure(name, config, note="already in force")
        else:
            yield self._try(name, config)

        name, config = "float64 physics", {"precision": "float64"}
        if current == "float64":
            yield Cure(name, config, note="already in force")
        elif (twin := variants.on_jax_backend(self._env)) is None:
            yield Cure(name, config, note="it needs this env on the JAX backend")
        else:
            yield self._try(name, config | ({} if twin is self._env else {"impl": "jax"}), twin)

    def of_physics(self) -> Iterator[Cure]:
        options = envs.model_of(self._env).opt
        tuned = self._record.header.recipe.get("physics", {})
        counts = {
            f"physics.{name}": max(
                _MANY_ITERATIONS, 2 * tuned.get(name, int(getattr(options, name)))
            )
            for name in ("iterations", "ls_iterations")
        }
        yield self._try("more solver iterations", counts)
        for divisor in _STEP_DIVISORS:
            substeps = {"physics.substeps": divisor * tuned.get("substeps", 1)}
            yield (cure := self._try(f"a time step {divisor} times smaller", substeps))
            if cure.works:
                break
        for name in INTEGRATORS:
            if name != tuned.get("integrator", stepping.integrator_name(options.integrator)):
                yield self._try(f"the {name} integrator", {"physics.integrator": name})

    def of_buffers(self) -> Iterator[Cure]:
        name, demand = "larger Warp buffers", self._record.header.demand
        if not (demand and self._record.header.overflow):
            yield Cure(name, {}, note="nothing overflowed")
            return
        sizes = buffers.enough(envs.mj_model_of(self._env), demand)
        grown = {
            f"physics.{key}": size for key, size in sizes.items() if size > getattr(demand, key)
        }
        yield self._try(name, grown, reuse=False)

    def _try(self, name: str, config: Settings, env: Env | None = None, reuse: bool = True) -> Cure:
        env = env or self._env
        physics = _as_tune_physics(config, self._record)
        try:
            replay = Replay(env, self._record, config.get("precision"), **physics)
            outcome = replay.run(self._starts if reuse and env is self._env else None)
        except (NotImplementedError, TypeError, ValueError) as error:
            return Cure(name, config, note=f"this env cannot run so ({one_line(error)[:100]})")

        def is_healthy(trace: Trace) -> bool:
            # Limits and contacts can hold an unstable joint to a violent chatter, within bounds.
            is_fast = len(trace.sizes) > 2 and max(trace.sizes) > onset.FAST
            return not trace.fault and not (is_fast and self._leaves_unstable(physics))

        whole = is_healthy(outcome.episode) if self._baseline.episode.fault else None
        return Cure(
            name, config, is_healthy(outcome.onward if self._by_growth else outcome.step), whole
        )


def in_python(fix: Settings, record: FaultRecord) -> str:
    """The same change as a fix's config keys, to the env that `wrap` was given."""
    physics = _as_tune_physics(fix, record)
    arguments = ", ".join(f"{name}={value!r}" for name, value in physics.items())
    parts = [f"env = surefoot.TunePhysics(env, {arguments})"] if physics else []
    if "impl" in fix:
        parts.append(f"build the env with impl={fix['impl']!r}")
    if fix.get("precision") == "float64":
        parts.append("call jax.config.update('jax_enable_x64', True) before building it")
    if "precision" in fix:
        parts.append(f"surefoot.wrap(env, precision={fix['precision']!r})")
    return "; ".join(parts)


def _as_tune_physics(config: Settings, record: FaultRecord) -> Settings:
    physics = {k.removeprefix("physics."): v for k, v in config.items() if "physics." in k}
    if "substeps" in physics:  # The env already splits its steps as the record says.
        physics["substeps"] //= record.header.recipe.get("physics", {}).get("substeps", 1)
    return physics


def best(cures: list[Cure]) -> Cure | None:
    """The cheapest that works: float64 and RK4 are dear, and a smaller step cures the most."""
    order = ("buffers", "float32", "iterations", "implicitfast", "smaller", "euler", "rk4", "64")
    working = [cure for cure in cures if cure.works]
    return min(working, key=lambda c: [word in c.name for word in order].index(True), default=None)
