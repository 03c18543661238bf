"""The envs of a run: built from its config as they were in training, and then wrapped."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import ConfigDict

from surefoot.config import keys, schema, wrappers
from surefoot.config.resolution import envs_per_device, randomizer_of
from surefoot.core import nested, storage
from surefoot.core.env import Env, Observation, Shapes
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.nested import Settings
from surefoot.envs import building, kept_robot, objects
from surefoot.envs.catalogue import parents_of
from surefoot.envs.loading import default_impl
from surefoot.envs.objects import NO_OBJECTS, Objects
from surefoot.faults.env_spec import EnvSpec
from surefoot.physics.precision import matmul_precision
from surefoot.physics.support import ignored_on_jax
from surefoot.runs import checkpoints, run_folder
from surefoot.upstream import envs
from surefoot.wrappers import Batch, Bounds, Episode, TunePhysics, wrap
from surefoot.wrappers.in_c import InC, on_backend
from surefoot.wrappers.velocity_tracking import MeasureTracking, ShapeReward

Recorded = dict[str, EnvSpec]  # In a checkpoint: of "env", and of any "eval_env".
_FEW_JOINTS = 3
_XML = "env_overrides.xml"


def build(config: ConfigDict, own: Objects, before: Recorded) -> tuple[Env, Env, str | None]:
    """The single envs to train and to evaluate on, and why `impl="auto"` left them on JAX."""

    def singles() -> list[Env]:
        env = single(spec(config, envs_per_device(config)), own.env, before)
        # Warp's contact buffer is sized by the batch.
        if own.eval_env is None and (config.eval_env or envs.uses_warp(env)):
            return [env, single_for_evaluation(config, own, before)]
        return [env]

    built, why_not_c = on_fastest(singles, config, own)
    if own.eval_env is not None:  # An object stays on the backend that it was built for.
        built.append(single_for_evaluation(config, own, before))
    return built[0], built[-1], why_not_c


def as_trained_on(config: ConfigDict, own: Objects, env: Env, before: Recorded) -> Env:
    """The single `env`, with what only the training envs have."""
    if not (switches := [key for key in keys.OF_TRAINING_ENVS if config[key]]):
        return env
    for key in switches:
        if own.env is not None or key not in envs.config_of(env):
            raise SurefootError(
                f"{key} is for an env such as Joystick, given by its name. Set it to false."
            )
    wanted = spec(config, envs_per_device(config))
    wanted["overrides"] |= dict.fromkeys(switches, True)
    with warnings.catch_warnings():  # Building `env` has given them.
        warnings.simplefilter("ignore", SurefootWarning)
        return single(wanted, None, before)


def spec(config: ConfigDict, num_envs: int) -> EnvSpec:
    """For `num_envs` envs on one device."""
    if config.faults.inject.growth and not config.faults.inject.rate:
        raise SurefootError("faults.inject.growth does nothing until faults.inject.rate is set.")
    return EnvSpec(
        env=config.env,
        impl=default_impl() if config.impl == "auto" else config.impl,
        placeholder_meshes=config.placeholder_meshes,
        assets=config.assets,
        num_envs=num_envs,
        largest_batch=max(envs_per_device(config), config.num_eval_envs),
        deterministic=config.xla.deterministic,
        overrides=config.env_overrides.to_dict(),
        physics=config.physics.to_dict(),
        wrappers=wrappers.listed(config),
        inject=config.faults.inject.to_dict(),
    )


def single(spec: EnvSpec, env: Env | None, recorded: Recorded | None = None) -> Env:
    """The env that was handed over, or else the one that is named, with the spec's wrappers."""
    name = spec["env"] or ""
    before = next((x for x in (recorded or {}).values() if building.is_of(x, name)), None)
    if env is None:
        before = before or kept_robot.for_another_env((recorded or {}).get("env"), spec)
        return on_backend(building.build(spec, before, strict=True))
    if before:
        building.warn_if_changed(before, env)
    env = building.with_additions(env, spec)
    return on_backend(env, "c") if spec["impl"] == "c" else env


def single_for_evaluation(config: ConfigDict, own: Objects, recorded: Recorded) -> Env:
    role, env = ("eval_env", own.eval_env) if config.eval_env else ("env", own.env)
    if env is None:
        objects.refuse(config[role], role)
    wanted = spec(config, config.num_eval_envs) | {"env": config[role]}
    if role == "eval_env" and env is not None:  # It is scored on the backend that it was built for.
        wanted["impl"] = None
    its_own_first = dict(sorted(recorded.items(), key=lambda item: item[0] != role))
    return single(wanted, env, its_own_first)


def record(
    config: ConfigDict, own: Objects, env: Env, eval_env: Env
) -> tuple[Recorded, dict[str, bytes]]:
    """For the checkpoints of a run that has these single envs, and the files that it is to keep.

    The config holds their wrappers.
    """
    randomizer = None if config.randomization == "off" else randomizer_of(config, own)
    recorded, files = {}, {}
    for role, built in {"env": env, "eval_env": eval_env}.items():
        if name := config[role]:
            overrides = {} if objects.is_label(name) else config.env_overrides.to_dict()
            resolved = building.as_it_is(built, getattr(randomizer, "func", randomizer))
            recorded[role] = EnvSpec(env=name, overrides=overrides) | resolved
            if archive := envs.description_of(built).archive:
                files[archive.name] = archive.contents
    return recorded, files


def recorded_in(checkpoint: checkpoints.Checkpoint, asked: Settings | None = None) -> Recorded:
    """A checkpoint with no env spec gets one from `env_config.json`, which is of the latest.

    `asked` are the user's dotted settings. If they name the run's XML again, that file is meant.
    """
    if snapshots := checkpoint.header.snapshots:
        xml = schema.grouped(keys.SHARED, asked or {})["env_overrides"].get("xml")
        return {k: kept_robot.of_checkpoint(x, checkpoint.run, xml) for k, x in snapshots.items()}
    try:
        stored = storage.decode_json((checkpoint.run / run_folder.ENV_CONFIG).read_bytes())
        config = checkpoints.find(checkpoint.run).header.config
    except (OSError, ValueError):
        return {}
    flat = nested.flatten(stored) if isinstance(stored, dict) else {}
    # That file has an array as the text that NumPy prints, from which it cannot be restored.
    settings = {
        key: x
        for key, x in flat.items()
        if not (isinstance(x, str) and re.fullmatch(r"(?s)[\[<].*|[-+.\de]+", x))
    }
    overrides = config.get("env_overrides", {})
    return {"env": EnvSpec(env=config["env"], overrides=overrides, settings=settings)}


def with_kept_robot(settings: Settings, run: Path) -> Settings:
    """The dotted settings from that run's `config.json`, for use outside the run."""
    if not (xml := settings.get(_XML)):
        return settings
    name = kept_robot.only_one_in(run)
    if last := checkpoints.latest(run):
        recorded = last.header.snapshots.get("env", {})
        is_edited = xml != recorded.get("overrides", {}).get("xml")
        name = None if is_edited else recorded.get("robot")
    return settings | {_XML: str(run.absolute() / name)} if name else settings


def for_resuming(
    checkpoint: checkpoints.Checkpoint, config: ConfigDict, asked: Settings
) -> Recorded:
    """A resumed run's env is the same env, also if it is now named in a copy of its file."""
    recorded = {role: before.copy() for role, before in recorded_in(checkpoint, asked).items()}
    for role, before in recorded.items():
        if objects.short_name(config.get(role) or "") == objects.short_name(before["env"] or ""):
            before["env"] = config[role]
    return recorded


def for_starting_from(checkpoint: checkpoints.Checkpoint, config: ConfigDict) -> Recorded:
    """Of `init_from`, whose env is new but for that."""
    recorded = kept_robot.of_policy(checkpoint.header.snapshots.get("env", {}), spec(config, 1))
    return {"env": recorded} if recorded["settings"] else {}


def on_fastest(
    build: Callable[[], list[Env]], config: ConfigDict, own: Objects
) -> tuple[list[Env], str | None]:
    """Returns the single envs that `build` makes of the config, and why if they stay on JAX."""
    try:
        singles = build()
    except (NotImplementedError, SurefootError) as error:
        if config.impl != "auto" or not isinstance(error.__cause__ or error, NotImplementedError):
            raise
        config.impl = "c"  # MJX refuses the model.
        return build(), None
    if config.impl != "auto":
        return singles, None
    try:
        return [_in_c(env, config, own) for env in singles], None
    # Where the env itself is at fault, that shows again on JAX.
    except (AttributeError, KeyError, TypeError, ValueError, SurefootWarning) as reason:
        return singles, str(reason)


def _is_faster_in_c(model: mujoco.MjModel) -> bool:
    """MJX vectorizes a few joints well, and contacts badly."""
    switched_off = model.opt.disableflags & int(
        mujoco.mjtDisableBit.mjDSBL_CONTACT | mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    )
    collides = model.npair or (model.geom_contype.any() and model.geom_conaffinity.any())
    return bool(collides and not switched_off) or model.nv > _FEW_JOINTS


def _in_c(env: Env, config: ConfigDict, own: Objects) -> Env:
    if envs.uses_warp(env):
        raise SurefootError("The env chooses its own backend.")
    model = envs.mj_model_of(env)
    if model is not None and not (_is_faster_in_c(model) or any(ignored_on_jax(model))):
        raise SurefootError("A model this small is slower in C MuJoCo.")
    with warnings.catch_warnings():
        # With MJX working beside it, C is no faster.
        warnings.filterwarnings("error", "The env reads private fields", SurefootWarning)
        env = on_backend(env, "c")
    if randomize := task_options(config, own).get("randomization_fn"):
        batch = Batch(Episode(env), randomize, config.randomization)
        size = envs_per_device(config)
        state = jax.eval_shape(batch.reset, jax.ShapeDtypeStruct((size, 2), jnp.uint32))
        jax.eval_shape(batch.step, state, jnp.zeros((size, env.action_size)))
    return env


def observation_types(env: Env, precision: str = "default") -> Observation:
    with matmul_precision(precision):  # As later, so that JAX's inner traces are reused.
        return jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0))).obs


def shapes_of(obs: Observation) -> Shapes:
    return jax.tree.map(lambda leaf: leaf.shape, obs)


def is_integer(obs: Observation, config: ConfigDict) -> bool:
    """Of the entry that the policy reads, if it reads any but images."""
    own = obs.get(config.network_factory.policy_obs_key) if isinstance(obs, Mapping) else obs
    return own is not None and not jnp.issubdtype(own.dtype, jnp.floating)


def guard_options(config: ConfigDict) -> Settings:
    """The arguments of `TerminateOnFault`."""
    return {
        "bounds": Bounds(**config.faults.bounds),
        "on_fault": config.faults.on_fault,
        "runaways": config.faults.runaways,
        "end_on_overflow": config.faults.end_on_overflow,
    }


def task_options(config: ConfigDict, own: Objects = NO_OBJECTS) -> Settings:
    """The arguments of `wrap` that training, evaluation and `check` share."""
    shared = ("action_repeat", "keep", "precision", "recompute")
    options = guard_options(config) | {key: config[key] for key in shared}
    if config.randomization != "off":
        options["randomization_fn"] = randomizer_of(config, own)
        options["randomize"] = config.randomization
    return options


def shaping_options(config: ConfigDict) -> Settings:
    """The arguments of `ShapeReward`, which counts one env's steps."""
    options = config.shaping.to_dict()
    return options | {name: options[name] / config.num_envs for name in ("steps", "speed_steps")}


def for_training(env: Env, config: ConfigDict, own: Objects, **options: Any) -> Env:
    options |= task_options(config, own)
    if config.shaping.steps:
        env = ShapeReward(env, **shaping_options(config))
    return wrap(env, config.train_episode_length, starts=config.starts, **options)


def for_evaluation(env: Env, config: ConfigDict, own: Objects, **options: Any) -> Env:
    options |= task_options(config, own)
    env = MeasureTracking(env)
    # Only each env's first episode counts, so later starts need not be made.
    return wrap(env, config.episode_length, starts="cached", metrics_by_source=True, **options)


def describe(config: ConfigDict, own: Objects, env: Env) -> dict[str, str]:
    """For a run's first lines. A text is empty where there is nothing to say."""
    named = config.env if own.env is None else own.env
    parents = " or ".join(
        x for x in parents_of(named, config.env_overrides.to_dict()) if x != config.env
    )
    randomization = "off"
    if config.randomization != "off":
        randomize = randomizer_of(config, own)
        module = getattr(getattr(randomize, "func", randomize), "__module__", None) or ""
        whose = "Playground's " if module.startswith("mujoco_playground") else ""
        when = "every episode" if config.randomization == "episode" else "once for each env"
        randomization = f"{when}, by {whose}{objects.short_name(objects.label(randomize))}"
    return {
        "variant of" if own.env is None else "tuned as": parents,
        **envs.description_of(env).summary,
        "randomization": randomization,
        "wrappers": ", ".join(reversed(list(_wrappers(env)))) or "none",
    }


def _wrappers(env: Env) -> Iterator[str]:
    """Outermost first. Warp's buffers are sized by a `TunePhysics` that nobody asked for."""
    layers = iter(list(envs.layers(env))[:-1])
    for layer in layers:
        attributes = envs.attributes_of(layer)
        for _ in range(attributes.get("surefoot_own_layers", 0)):
            next(layers)
        part: EnvSpec = attributes.get("surefoot_spec", {})
        name, arguments = type(layer).__name__, part.get("physics") or part.get("inject", {})
        for added in part.get("wrappers", ()):
            name, arguments = objects.short_name(added["name"]), added["arguments"]
        given = ", ".join(f"{key}={x!r}" for key, x in arguments.items() if x not in (None, {}))
        if given or not isinstance(layer, TunePhysics | InC):
            yield f"{name}({given})" if given else name
