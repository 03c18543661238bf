"""`surefoot check`: tries an env before a long run does."""

import dataclasses
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core.env import Env, State, physics_of, without
from surefoot.core.errors import SurefootError, one_line, require_count
from surefoot.core.nested import Settings
from surefoot.core.trees import PyTree
from surefoot.diagnose import explanation, gradients
from surefoot.diagnose.findings import Finding, Report
from surefoot.diagnose.precisions import compare, on_jax_backend
from surefoot.envs import building
from surefoot.physics import buffers, c_models, constants, corrections
from surefoot.physics.c_worlds import Worlds
from surefoot.physics.precision import matmul_precision
from surefoot.upstream import envs, stepping, warp
from surefoot.upstream.mjx_fields import STATE_FIELDS
from surefoot.wrappers import Fault, FaultRecorder, Precision, TerminateOnFault, wrap
from surefoot.wrappers.batch import MODEL, Batch
from surefoot.wrappers.in_c import on_backend

_HOLD = 10  # Extreme actions are held for this many steps, to build up speed.
_TIGHT = 0.9
_HISTORY = 20
_COMPARED = 4  # Steps of the random rollout, whose states C MuJoCo is given too.


# In the order in which they are worked out, each with the element that a row belongs to.
_SMOOTH = {
    **{"xpos": "body", "xmat": "body", "site_xpos": "site", "ten_length": "tendon"},
    **{"qfrc_bias": "dof", "qfrc_passive": "dof", "actuator_force": "actuator"},
    **{"qfrc_actuator": "dof", "qacc_smooth": "dof"},
}
_FIELDS = (*_SMOOTH, "qacc", "sensordata")
_OF_COLLISIONS = [
    int(getattr(mujoco.mjtSensor, f"mjSENS_{x}"))
    for x in ("GEOMDIST", "GEOMNORMAL", "GEOMFROMTO", "CONTACT")
]
_DERIVED = set(constants.ALL) - set(constants.OF_POSES)


class _Tolerance(NamedTuple):
    error: float  # As a fraction of the largest value, or of 1.
    states: float  # The fraction of them that may be beyond it, as on the edge of a shape.


_EXACT = _Tolerance(1e-2, 0.1)
_SOLVED = _Tolerance(0.25, 0.5)  # Each backend finds its own contacts, and stops its solver early.


def check(
    env: Env | str,
    *,
    num_envs: int = 16,
    steps: int = 100,
    gradient: bool = True,
    precisions: bool = True,
    on_finding: Callable[[Finding], None] | None = None,
    **options: Any,
) -> Report:
    """Examines an env. In a test: `report = surefoot.check(env); assert report.ok, report`.

    Args:
        env: a single env, or its name.
        num_envs: the size of the batched rollouts.
        steps: their length, under random actions and again under extreme ones.
        gradient: also try gradients: whether they are finite, how they grow, and what has none.
        precisions: also compare the precision policies.
        on_finding: called with each finding as it is made.
        **options: as you give them to `wrap`, such as `bounds` or `randomization_fn`.
    """
    require_count("num_envs", num_envs)
    require_count("steps", steps)
    if isinstance(env, str):
        env = building.build({"env": env, "num_envs": num_envs, "impl": options.get("impl")})
    env = on_backend(env, options.pop("impl", None))
    report = Report(on_finding=on_finding)
    if not _check_contract(env, report, num_envs, options):
        return report
    _check_rollouts(env, report, num_envs, steps, options)

    twin = on_jax_backend(env) if gradient or precisions else env
    if twin is None:
        report.add("gradient, precision", "note", "not tried: they need this env on impl='jax'")
        return report
    if gradient:
        gradients.add_findings(twin, report)
    if precisions and isinstance(envs.model_of(twin), mjx.Model):
        _compare_precisions(twin, report, num_envs, steps, options)
    return report


def _check_contract(env: Env, report: Report, num_envs: int, options: Settings) -> bool:
    def trace(keys: jax.Array) -> State:
        return wrapped.step(wrapped.reset(keys), jnp.zeros((num_envs, env.action_size)))

    attributes = [dict(vars(layer)) for layer in envs.layers(env)]
    try:
        wrapped, keys = wrap(env, **options), jax.random.split(jax.random.PRNGKey(0), num_envs)
        state = jax.eval_shape(trace, keys)
        if leaked := _attributes_with_tracers(env):
            raise SurefootError(f"a tracer leaked into {leaked}. Keep per-env state in `info`.")
        # Looking for other leaks turns off JAX's caches, and MJX would then take minutes to trace.
        no_step, no_forward = (stepping.around(name, _skipped) for name in ("step", "forward"))
        with no_step, no_forward, jax.checking_leaks():
            jax.eval_shape(lambda keys: trace(keys), keys)
        for name in ("reward", "done"):
            if shape := getattr(state, name).shape[1:]:
                raise SurefootError(f"{name} must be a scalar; it has shape {shape}.")
        sizes = jax.tree.leaves(getattr(env, "observation_size", None))
        actual = [size for leaf in jax.tree.leaves(state.obs) for size in leaf.shape[1:]]
        if sizes and sizes != actual and isinstance(state.obs, jax.ShapeDtypeStruct):
            raise SurefootError(f"observation_size is {sizes}, but obs has shape {actual}.")
    except Exception as error:  # Whatever the env raises is a finding.
        for layer, saved in zip(envs.layers(env), attributes, strict=True):
            vars(layer).clear()
            vars(layer).update(saved)
        detail = str(error) if isinstance(error, SurefootError) else _with_place(error, env)
        report.add("contract", "defect", detail)
        return False
    report.add("contract", "ok", "reset and step agree in structure and dtypes; no tracer leaks")
    return True


def _attributes_with_tracers(env: Env) -> str:
    return ", ".join(
        f"self.{name}"
        for layer in envs.layers(env)
        for name, value in vars(layer).items()
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
    )


def _skipped(_physics: stepping.PhysicsFn, _model: mjx.Model, data: mjx.Data) -> mjx.Data:
    return data


def _with_place(error: Exception, env: Env) -> str:
    names = {type(layer).__module__ for layer in envs.layers(env)}
    frames = traceback.walk_tb(error.__traceback__)
    own = [
        (f.f_code.co_filename, line) for f, line in frames if f.f_globals.get("__name__") in names
    ]
    return one_line(error) + (f" ({own[-1][0]}:{own[-1][1]})" if own else "")


def _check_rollouts(env: Env, report: Report, num_envs: int, steps: int, options: Settings) -> None:
    random = np.random.default_rng(0)
    shape = (steps, num_envs, env.action_size)
    signs = random.choice([-1.0, 1.0], shape)[np.arange(steps) // _HOLD]
    actions = {"random": random.uniform(-1, 1, shape), "extreme": signs}
    actions = {kind: values.astype(np.float32) for kind, values in actions.items()}
    keys = jax.random.split(jax.random.PRNGKey(0), num_envs)
    single = TerminateOnFault(
        Precision(env, options.get("precision", "float32")), **_guard_options(options)
    )
    compared: list[State] = []
    batched, alone = [], jax.jit(single.step)

    with tempfile.TemporaryDirectory() as folder:
        own = {
            "record_faults": FaultRecorder(folder, limit=1, history=_HISTORY),
            "on_incident": lambda _: None,
            "starts": "cached",  # It spares compiling the reset a second time.
        }
        settings: Settings = {"episode_length": steps} | options | own
        wrapped = wrap(env, **settings)
        first, step = jax.jit(wrapped.reset)(keys), jax.jit(wrapped.step)
        for kind, sequence in actions.items():
            state, masks, ended = first, [], 0
            for number, action in enumerate(sequence):
                state = step(state, action)
                if kind == "random" and number % -(-steps // _COMPARED) == 0:
                    compared.append(state)
                masks.append(np.asarray(state.info["fault"]))
                ended += int(np.sum(state.done))
                if warp.is_warp_data(data := physics_of(state)):
                    batched.append(jax.device_get((state.info["overflow"], warp.demand_of(data))))
            _add_faults(report, f"{kind} actions, batched", np.array(masks), ended)
        jax.effects_barrier()
        if not report.ok and explanation.find_records(folder):
            report.add("cause", "note", explanation.locate(folder, env).summary)

    first = jax.jit(single.reset)(keys[0])
    for kind, sequence in actions.items():
        state, masks, ended = first, [], 1
        for action in sequence[:, 0]:
            state = alone(state, action)
            masks.append(np.asarray(state.info["fault"]))
            if state.done:
                state, ended = first, ended + 1
        _add_faults(report, f"{kind} actions, unbatched", np.array(masks), ended)
    if batched:
        _add_headroom(env, report, batched, warp.capacity_of(data))
    _compare_with_c(wrapped, compared, report)


def _guard_options(options: Settings) -> Settings:
    return {name: options[name] for name in ("bounds", "runaways") if name in options}


def _add_faults(report: Report, name: str, masks: np.ndarray, episodes: int) -> None:
    if not masks.any():
        report.add(name, "ok", f"no fault in {masks.size} steps")
        return
    sources = ", ".join(Fault.names(np.bitwise_or.reduce(masks.ravel())))
    report.add(name, "defect", f"{np.count_nonzero(masks)} of {episodes} episodes: bad {sources}")


def _add_headroom(env: Env, report: Report, seen: list[PyTree], capacity: dict[str, int]) -> None:
    masks, asked = jax.tree.map(lambda *steps: np.stack(steps), *seen)
    demand = buffers.peak_demand(env, masks, asked, capacity)
    report.data["warp_buffers"] = dataclasses.asdict(demand)
    detail = (
        f"the peak was {demand.contacts} contacts of {demand.naconmax} for {demand.num_envs} envs, "
        f"and {demand.rows} constraint rows of {demand.njmax}"
    )
    if demand.overflow:
        report.add("Warp buffers", "defect", buffers.advice(envs.mj_model_of(env), demand))
    else:
        tight = demand.contacts > _TIGHT * demand.naconmax or demand.rows > _TIGHT * demand.njmax
        report.add("Warp buffers", "warning" if tight else "ok", detail)


def _compare_precisions(
    env: Env, report: Report, num_envs: int, steps: int, options: Settings
) -> None:
    try:
        results = compare(env, num_envs, steps, **_guard_options(options))
    except SurefootError as error:
        report.add("precision", "warning", str(error))
        return
    except (TypeError, ValueError) as error:
        report.add("precision", "warning", f"the comparison failed: {_with_place(error, env)}")
        return
    for result in results:
        detail = f"{result.label}: drift {result.drift:.1e}, faults in {result.fault_rate:.0%}"
        report.add(f"precision={result.policy}", "ok" if result.holds else "note", detail)
    # An emulation can rule TF32 out, but cannot vouch for it.
    choice = next((x.policy for x in results if x.holds and not x.is_emulated), "float64")
    detail = f"--config.precision={choice} is the cheapest that holds"
    if any(result.holds and result.is_emulated for result in results):
        detail += " here. Only a check on a GPU with TF32 can vouch for that"
    report.add("recommended", "note", detail)
    report.data["precisions"] = [dataclasses.asdict(result) for result in results]
    report.data["recommended_precision"] = choice


def _compare_with_c(wrapped: Env, states: Sequence[State], report: Report) -> None:
    """Field by field and sensor by sensor, in some `states` that `wrapped` has returned."""
    compiled = envs.mj_model_of(wrapped)
    if compiled is None or not (
        envs.runs_on_mjx(wrapped) and isinstance(physics_of(states[0]), mjx.Data)
    ):
        return
    pairs = list(_both_results(wrapped, compiled, states))
    if not pairs:
        report.add("against C MuJoCo", "note", "not tried: C MuJoCo could take none of the states")
        return
    own, in_c = jax.tree.map(lambda *rows: np.stack(rows), *pairs)

    def difference(what: str, field: str, part: slice, tolerance: _Tolerance) -> Iterator[str]:
        ours, theirs = own[field][:, part], in_c[field][:, part]
        errors = np.nan_to_num(abs(ours - theirs), nan=np.inf)
        scale = np.maximum(abs(theirs).max(axis=1, initial=0), 1)
        is_off = errors.max(axis=1, initial=0) > tolerance.error * scale
        if is_off.mean() > tolerance.states:
            state, index = np.unravel_index(errors.argmax(), errors.shape)
            where = _element(compiled, field, int(index), errors.shape[1])
            yield (
                f"{what}{where} differs in {is_off.sum()} of {len(is_off)} states, as in "
                f"{ours[state, index]:.4g} here and {theirs[state, index]:.4g} in C"
            )

    defects = [
        x for name in _SMOOTH if name in own for x in difference(name, name, slice(None), _EXACT)
    ][:1]
    doubts = list(difference("qacc", "qacc", slice(None), _SOLVED)) if "qacc" in own else []
    for i in range(compiled.nsensor):
        sensor = compiled.sensor(i)
        part = slice(sensor.adr[0], sensor.adr[0] + sensor.dim[0])
        is_solved = (
            sensor.needstage[0] == int(mujoco.mjtStage.mjSTAGE_ACC)
            or sensor.type[0] in _OF_COLLISIONS
        )
        found, tolerance = (doubts, _SOLVED) if is_solved else (defects, _EXACT)
        found += difference(f"sensor {sensor.name or i!r}", "sensordata", part, tolerance)
    if defects:
        report.add("against C MuJoCo", "defect", "; ".join(defects[:4]))
    elif doubts:
        report.add(
            "against C MuJoCo", "warning", f"after contacts and the solver, {'; '.join(doubts[:4])}"
        )
    else:
        report.add(
            "against C MuJoCo", "ok", f"poses, forces and sensors agree in {len(pairs)} states"
        )


def _both_results(
    wrapped: Env, compiled: mujoco.MjModel, states: Sequence[State]
) -> Iterator[tuple[PyTree, PyTree]]:
    def forward(m: mjx.Model, d: mjx.Data) -> dict[str, jax.Array]:
        with matmul_precision("float32"), corrections.applied():
            d = mjx.forward(m, d)
        return {name: x.ravel() for name in _FIELDS if (x := getattr(d, name)).size}

    batch = next(x for x in envs.layers(wrapped) if isinstance(x, Batch))
    results_of = jax.jit(lambda state: physics_of(batch.map_physics(forward, state)))
    shared, _ = c_models.differences(batch.shared_model, compiled)
    for state in states:
        data = physics_of(state)
        inputs = {name: x for name in STATE_FIELDS if (x := getattr(data, name)).size}
        own, inputs, drawn = jax.device_get((results_of(state), inputs, state.info.get(MODEL, {})))
        for i in range(len(state.done)):
            values = without(shared | {name: x[i] for name, x in drawn.items()}, _DERIVED)
            in_c = {name: np.empty((1, x.shape[1])) for name, x in own.items()}
            rows = {name: x[i].reshape(1, -1) for name, x in inputs.items()}
            Worlds(c_models.with_values(compiled, values), 1).run(0, rows, {}, in_c)
            if all(np.isfinite(x).all() for x in in_c.values()):
                yield {k: x[i] for k, x in own.items()}, {k: x[0] for k, x in in_c.items()}


def _element(m: mujoco.MjModel, field: str, index: int, size: int) -> str:
    if field == "sensordata":
        return ""
    kind = _SMOOTH.get(field, "dof")
    if kind == "dof":
        kind, row = "joint", int(m.dof_jntid[index])
    else:
        row = index * getattr(m, "nu" if kind == "actuator" else f"n{kind}") // size
    return f" of {kind} {getattr(m, kind)(row).name or row!r}"
