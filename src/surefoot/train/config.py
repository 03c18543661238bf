"""Resolves a config from its layers, and checks it before anything compiles."""

import json
import math
from typing import Any, get_args

import jax
from ml_collections import ConfigDict

from surefoot import nested
from surefoot.envs import loading, randomizer, user_files
from surefoot.envs.catalogue import look_up
from surefoot.errors import SurefootError, require_choice, require_count, require_positive, suggest
from surefoot.physics.precision import require_possible
from surefoot.python_files import found_path
from surefoot.train import defaults
from surefoot.train.config_sources import parsed
from surefoot.upstream import envs, playground
from surefoot.wrappers.autoreset import Starts
from surefoot.wrappers.terminate import OnFault

_CHOICES = {
    "impl": ("auto", *loading.IMPLS),
    "randomization": ("auto", "off", "once", "episode"),
    "starts": get_args(Starts),
    "faults.on_fault": get_args(OnFault),
    "learning_rate_schedule": ("NONE", "ADAPTIVE_KL"),
    "network_factory.activation": ("elu", "relu", "sigmoid", "softplus", "swish", "tanh"),
    "network_factory.distribution_type": ("tanh_normal", "normal"),
    "network_factory.noise_std_type": ("scalar", "log"),
}
_MAY_BE_ZERO = ("seed", "faults.records", "faults.history")
_MAY_BE_INFINITE = ("faults.bounds.", "max_gradient_norm")
_POSITIVE = ("learning_rate", "schedule_decay", "max_grad_norm", "max_gradient_norm")
_SHARES = ("discounting", "gae_lambda", "faults.max_share", "faults.inject.rate")
# Playground resets every env between epochs to make up for its cached starts. Ours are fresh, and
# that would wipe kept state. The episode length is left to the env, so that overrides reach it.
_NOT_TAKEN_FROM_PLAYGROUND = ("num_resets_per_eval", "episode_length")


def resolve(algorithm: str, given: dict[str, Any], check_sizes: bool = True) -> ConfigDict:
    """Lays the user's dotted settings over Playground's tuned ones and the defaults."""
    given = dict(given)
    written_for = given.pop("algorithm", algorithm)
    require_choice("algorithm", written_for, defaults.ALGORITHMS)
    schema = defaults.schema(algorithm)
    if written_for != algorithm:
        raise SurefootError(f"This config is for {written_for}. Run `surefoot {written_for}`.")
    if given.get("num_resets_per_eval") == 0:
        del given["num_resets_per_eval"]
    overrides = _env_overrides(given)

    values = defaults.values(algorithm)
    if algorithm == "ppo":
        tuned = nested.flatten(playground.tuned_ppo(str(given.get("env"))))
        skipped = {*_NOT_TAKEN_FROM_PLAYGROUND, *({"action_repeat"} & set(overrides))}
        given = {key: value for key, value in tuned.items() if key not in skipped} | given
    values |= {key: _typed(key, value, schema) for key, value in given.items()}
    _check_values(values)

    config = ConfigDict(nested.unflatten(values) | {"algorithm": algorithm})
    config.env_overrides = nested.unflatten(overrides)
    _settle_choices(config)
    if check_sizes:
        _check_sizes(config)
    return config.lock()


def settle_from_env(config: ConfigDict, env: Any) -> None:
    """Fills in the keys that are left to the env."""
    own = envs.config_of(env)
    config.impl = envs.impl_of(env)
    config.episode_length = config.episode_length or int(own.get("episode_length", 1000))
    config.train_episode_length = config.train_episode_length or config.episode_length
    config.action_repeat = config.action_repeat or int(own.get("action_repeat", 1))
    if config.algorithm == "apg" and config.horizon_length % config.action_repeat:
        nearest = _nearest_multiple(config.horizon_length, config.action_repeat)
        raise SurefootError(
            f"action_repeat={config.action_repeat} must divide horizon_length="
            f"{config.horizon_length}. The nearest that works is horizon_length={nearest}."
        )


def device_count(config: ConfigDict) -> int:
    local = min(jax.local_device_count(), config.max_devices_per_host or jax.local_device_count())
    return local * jax.process_count()


def recipe(config: ConfigDict, num_envs: int) -> dict[str, Any]:
    """What `surefoot.envs.recipes.build` needs for `num_envs` envs on one device."""
    return {
        "env": config.env,
        "impl": config.impl,
        "placeholder_meshes": config.placeholder_meshes,
        "assets": config.assets,
        "num_envs": num_envs,
        "largest_batch": max(config.num_envs // device_count(config), config.num_eval_envs),
        "overrides": config.env_overrides.to_dict(),
        "physics": config.physics.to_dict(),
        "inject": config.faults.inject.to_dict(),
    }


def _env_overrides(given: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of `given`. Their keys are checked when the env is loaded."""
    overrides: dict[str, Any] = {}
    for key in [key for key in given if key.partition(".")[0] == "env_overrides"]:
        value = parsed(given.pop(key))
        if key == "env_overrides" and not isinstance(value, dict | None):
            raise SurefootError(
                "Name a key inside env_overrides, as in env_overrides.sim_dt=0.002."
            )
        if key != "env_overrides":
            overrides |= nested.flatten({key.partition(".")[2]: value})
        elif value:
            overrides |= nested.flatten(value)
    for key in ("impl", "placeholder_meshes", "assets", "num_envs", "name"):
        if key in overrides:
            top_level = "env" if key == "name" else key
            raise SurefootError(f"Set {top_level} at the top of the config, not in env_overrides.")
    for key, value in overrides.items():
        try:
            json.dumps(value)
        except TypeError as error:
            raise SurefootError(
                f"env_overrides.{key} must be a number, text or a list, so that config.json can "
                f"hold it; got {value!r}."
            ) from error
    return overrides


def _typed(key: str, value: Any, schema: dict[str, Any]) -> Any:
    if key == "num_resets_per_eval":
        raise SurefootError("Remove num_resets_per_eval: every episode already starts fresh.")
    if key not in schema:
        choices = [*schema, "env_overrides"]
        if key.count(".") and key.split(".")[0] not in {name.split(".")[0] for name in choices}:
            choices += [f"env_overrides.{key.partition('.')[2]}"]
        raise SurefootError(f"The config has no key {key!r}. {suggest(key, choices)}")
    example = schema[key]
    if isinstance(example, defaults.Maybe):
        if parsed(value) is None:
            return None
        example = example.example
    value = nested.fitted(key, parsed(value, example), example)
    if isinstance(example, tuple):
        value = tuple(nested.fitted(f"Each of {key}", x, (*example, "")[0]) for x in value)
    return value


def _check_values(values: dict[str, Any]) -> None:
    if not values["env"]:
        raise SurefootError("The config names no env. Set `env`; `surefoot envs` lists them.")
    for key, value in values.items():
        if value is None:
            continue
        if key in _CHOICES:
            require_choice(key, value, _CHOICES[key])
        elif type(value) is int:
            require_count(key, value, minimum=0 if key in _MAY_BE_ZERO else 1)
        elif value in (math.inf, -math.inf) and not key.startswith(_MAY_BE_INFINITE):
            raise SurefootError(f"{key} must be finite; got {value}.")
        elif key in _POSITIVE:
            require_positive(key, value)
        elif key in _SHARES and not 0 <= value <= 1:
            raise SurefootError(f"{key} must be from 0 to 1; got {value}.")
        elif key == "adam_b" and not (len(value) == 2 and all(0 <= b < 1 for b in value)):
            raise SurefootError(f"adam_b must be two numbers from 0 up to 1; got {value}.")
        elif key.endswith("layer_sizes"):
            for size in value:
                require_count(f"Each of {key}", size)


def _settle_choices(config: ConfigDict) -> None:
    if config.impl == "auto":
        needs_jax = config.algorithm == "apg" or config.precision == "float64"
        is_brax = not user_files.is_file_name(config.env) and look_up(config.env).suite == "brax"
        config.impl = "jax" if needs_jax or is_brax else loading.default_impl()
    require_possible(config.precision, config.impl)
    if config.algorithm == "apg" and config.impl == "warp":
        raise SurefootError('APG needs gradients, and Warp has none. Use impl="jax".')
    # So that the run opens from any working folder.
    config.env = user_files.absolute_name(config.env)
    for key in ("assets", "init_from"):
        config[key] = config[key] and str(found_path(config[key]).absolute())

    has_randomizer = randomizer(config.env) is not None
    if config.randomization == "auto":
        config.randomization = "episode" if has_randomizer else "off"
    elif config.randomization != "off" and not has_randomizer:
        raise SurefootError(
            f"{config.env} has no randomizer. Set randomization=off, or give your env's class a "
            "static method `domain_randomize(model, rng)`."
        )


def _check_sizes(config: ConfigDict) -> None:
    devices = device_count(config)
    if config.algorithm == "apg" and jax.process_count() > 1:
        raise SurefootError("Brax's APG runs on one host only. Start a single process.")
    if config.num_envs % devices:
        raise SurefootError(
            f"num_envs={config.num_envs} does not divide among {devices} devices. The nearest that "
            f"does is num_envs={_nearest_multiple(config.num_envs, devices)}."
        )
    if config.algorithm != "ppo":
        return
    rollouts = config.batch_size * config.num_minibatches
    if rollouts % config.num_envs or config.batch_size % devices:
        unit = math.lcm(
            config.num_envs // math.gcd(config.num_envs, config.num_minibatches), devices
        )
        fixes = [f"batch_size={_nearest_multiple(config.batch_size, unit)}"]
        if config.batch_size % devices:
            problem = f"batch_size={config.batch_size} does not divide among {devices} devices"
        else:
            problem = (
                f"num_envs={config.num_envs} does not divide batch_size * num_minibatches = "
                f"{config.batch_size} * {config.num_minibatches} = {rollouts}"
            )
            divisors = [n for n in range(devices, rollouts + 1, devices) if rollouts % n == 0]
            fixes.insert(0, f"num_envs={min(divisors, key=lambda n: abs(n - config.num_envs))}")
        raise SurefootError(f"{problem}. The nearest that works is {' or '.join(fixes)}.")


def _nearest_multiple(value: int, unit: int) -> int:
    return unit * max(1, round(value / unit))
