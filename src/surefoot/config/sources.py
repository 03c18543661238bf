"""Reads what the user gave: a Python or JSON config file, an env's name, and overrides."""

import ast
import collections
import json
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from surefoot.config import limits
from surefoot.core import nested, storage, strict_json
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.nested import Settings
from surefoot.core.python_files import existing_file, explained, found_path, import_file

FORMAT_VERSION = 1
_NOT_SETTINGS = ("format_version", "versions")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_PATH_KEYS = ("env", "eval_env", "randomization_fn", "assets", "init_from", "wrappers.own")
_ESCAPE = r"[\b\f\n\r\t]"
_LIKE_A_PATH = rf"[A-Za-z]:{_ESCAPE}\S.*|[^ ]*\.[A-Za-z]{{2,4}}"


class Text(str):
    """A value from the command line, which is parsed once its key's type is known."""


def read_source(source: str) -> Settings:
    """Returns the settings, by dotted key, in a file or a shipped config, or that name an env."""
    if re.search(r"(\.py|^[\w.]{2,}):\w+$", source):
        return {"env": source}
    if Path(source).is_dir() and (Path(source) / "config.json").exists():
        return read_json(Path(source) / "config.json")
    if not Path(source).is_file() and (shipped := _shipped(source)):
        source = str(shipped)
    elif not Path(source).is_file() and not re.search(r"[./\\]", source):
        return {"env": source}
    path = existing_file(source)
    if path.suffix.lower() not in (".json", ".py"):
        raise SurefootError(
            f"{path} is not a config file. Write it as JSON (.json) or Python (.py)."
        )
    return read_json(path) if path.suffix.lower() == ".json" else _read_python(path)


def is_a_runs(source: str) -> bool:
    """Whether a run wrote this config, so that it also holds the values that were worked out.

    It must have been read before.
    """
    path = found_path(source)
    if path.is_dir():
        return (path / "config.json").exists()
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    beside = ("env_config.json", "metrics.jsonl", "checkpoints", "faults")
    is_in_a_run = path.name == "config.json" and any(path.with_name(x).exists() for x in beside)
    return is_in_a_run or "versions" in json.loads(path.read_bytes())


def read_json(path: Path) -> Settings:
    """Reads a `config.json`, in any Unicode encoding and with any line endings."""
    if path.stat().st_size > limits.MAX_BYTES:
        raise SurefootError(
            f"{path} is larger than {limits.MAX_BYTES:,} bytes, which is the limit."
        )
    contents = path.read_bytes()
    try:
        stored = json.loads(contents, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise SurefootError(f"{path} is not Unicode text. Save it again as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise SurefootError(
            f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Look for a comma too "
            "many or too few, a comment, or a single backslash in a path (write / or \\\\)."
        ) from error
    except RecursionError as error:
        raise limits.too_deep(str(path)) from error
    except SurefootError:
        raise
    except ValueError as error:
        raise SurefootError(f"{path} holds a number of thousands of digits.") from error
    if not isinstance(stored, dict):
        raise SurefootError(f"{path} must hold one JSON object, as a run's config.json does.")
    limits.require_small(stored, str(path))
    storage.require_format(path, {"format_version": FORMAT_VERSION} | stored, FORMAT_VERSION)
    settings = nested.flatten({k: v for k, v in stored.items() if k not in _NOT_SETTINGS})
    _check_backslashes(path, settings)
    return settings


def split_overrides(
    arguments: list[str], is_switch: Callable[[str], bool] = lambda _key: False
) -> tuple[Settings, list[str]]:
    """Takes `--config.key=value` and its variants out of a command line; returns the rest too.

    A key that `is_switch` takes the next word only if that is true or false.
    """
    overrides: Settings = {}
    rest, pending = [], collections.deque(arguments)
    while pending:
        argument = pending.popleft()
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if argument.startswith("--noconfig."):
            overrides[argument.removeprefix("--noconfig.")] = False
        elif not argument.startswith("--config."):
            rest.append(argument)
        elif equals:
            overrides[key] = Text(value)
        elif not pending or pending[0].startswith("--"):
            overrides[key] = True
        else:
            has_value = parsed(Text(pending[0])) in (True, False) or not is_switch(key)
            overrides[key] = Text(pending.popleft()) if has_value else True
    return overrides, rest


def parsed(value: object, example: object = None) -> Any:
    """Turns command-line text into a value. Where text is expected, it stays as it was typed."""
    if not isinstance(value, Text):
        return value
    text = str(value)
    if isinstance(example, str):
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (ast.literal_eval, float):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    if isinstance(example, tuple):
        return tuple(part.strip() for part in text.strip("()[]").split(",") if part.strip())
    return text


def _without_repeats(pairs: list[tuple[str, object]]) -> Settings | float:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise SurefootError(f"The config sets {key!r} twice. Remove one of them.")
    return strict_json.with_nan(dict(pairs))


def _check_backslashes(path: Path, settings: Settings) -> None:
    """A newline or a tab is refused only in a path. Elsewhere it may well be meant."""
    for key, value in settings.items():
        if not (isinstance(value, str) and re.search(_ESCAPE, value)):
            continue
        message = (
            f"{path}: {key} is {value!r}, because JSON reads a single backslash as an escape. "
            "Write / or \\\\ in paths."
        )
        if key not in _PATH_KEYS:
            if re.fullmatch(_LIKE_A_PATH, value, re.DOTALL):
                warnings.warn(message, SurefootWarning, stacklevel=1)
        elif not value.startswith("/"):  # A run writes absolute paths, whatever is in them.
            raise SurefootError(message)


def _shipped(source: str) -> Path | None:
    package = Path(__file__).parents[1]
    name = source.removeprefix("configs/").removesuffix(".py")
    folders = (package / "configs", package.parents[1] / "configs")  # A wheel, or a checkout.
    paths = (folder / f"{name}.py" for folder in folders if name.isidentifier())
    return next((path for path in paths if path.is_file()), None)


def _read_python(path: Path) -> Settings:
    get_config = getattr(import_file(path), "get_config", None)
    if get_config is None:
        raise SurefootError(
            f"{path} has no get_config(). If it holds an env, name it as {path}:Class."
        )
    with explained(f"get_config() failed in {path}", str(path)):
        config = get_config()
    if not hasattr(config, "items"):
        raise SurefootError(f"get_config() in {path} must return a ConfigDict; got {config!r}.")
    limits.require_small(config, str(path))
    return of_python(config)


def of_python(settings: Settings) -> Settings:
    """By dotted key, with lists for arrays and text for paths."""
    return {key: _plain(value) for key, value in nested.flatten(settings).items()}


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [*map(_plain, value)] if isinstance(value, list) else (*map(_plain, value),)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
