"""Envs and randomizers that a program hands over as objects, where a config has only names.

An env that `load` made, and that has not been changed since, is stored as its name. Any other is
stored as a label, such as "<object Slider>", which tells the commands what they are missing.
"""

import re
from typing import NamedTuple

from surefoot.core import nested
from surefoot.core.env import Env, RandomizationFn
from surefoot.core.errors import SurefootError
from surefoot.faults.env_spec import loaded_spec
from surefoot.upstream import envs
from surefoot.upstream.envs import traits_of


class Objects(NamedTuple):
    """Each takes the place of the config key of its name."""

    env: Env | None = None
    eval_env: Env | None = None
    randomization_fn: RandomizationFn | None = None


NO_OBJECTS = Objects()


def label(value: object) -> str:
    value = getattr(value, "func", value)  # Of a `functools.partial`.
    return f"<object {getattr(value, '__name__', type(value).__name__)}>"


def env_label(env: Env) -> str:
    """Such as "<object Delay(CartpoleBalance)>", for a user's wrapper around a loaded env."""
    *outer, base = envs.layers(env)
    own = short_name(loaded_spec(base).get("env") or type(base).__name__)
    names = [*(type(layer).__name__ for layer in outer), own]
    return f"<object {'('.join(names)}{')' * len(outer)}>"


def is_label(name: str | None) -> bool:
    return bool(name and name.startswith("<object "))


def short_name(name: str) -> str:
    """A name without its file, or a label without its brackets."""
    return re.sub(r"^<object (.*)>$", r"\1", name).rpartition(":")[2]


def refuse(name: str, key: str = "env") -> None:
    """Says what is needed in place of a label."""
    if not is_label(name):
        return
    ways = {
        "env": "name it, as in --config.env=path/to/file.py:Class",
        "eval_env": "set --config.eval_env to its name, or to None for the training env",
        "randomization_fn": "set --config.randomization_fn=path/to/file.py:function, or "
        "--config.randomization=off",
    }
    raise SurefootError(
        f"This run's {key} is a Python object, {short_name(name)}, which cannot be rebuilt from a "
        f"config. Hand it to surefoot.fit or surefoot.evaluate, or {ways[key]}."
    )


def require_single_env(name: str, env: Env) -> None:
    if isinstance(env, type) or not all(hasattr(env, x) for x in ("reset", "step", "action_size")):
        raise SurefootError(
            f"{name} must be an env's name, or an object with reset, step and action_size; got "
            f"{env!r}."
        )
    if traits_of(env).is_batched:
        raise SurefootError(f"{name} is already batched. Pass the single env, without `wrap`.")


def note_as_loaded(env: Env) -> None:
    vars(env)["_surefoot_as_loaded"] = (dict(vars(env)), _config_text(env))


def is_as_loaded(env: Env) -> bool:
    """Whether `load` made this very env, and its attributes and config are still those."""
    now = dict(envs.attributes_of(env))
    loaded, config = now.pop("_surefoot_as_loaded", ({}, None))
    is_same = now.keys() == loaded.keys() and all(x is loaded[name] for name, x in now.items())
    return is_same and _config_text(env) == config


def _config_text(env: Env) -> str:
    return repr(nested.flatten(envs.config_of(env)))
