"""Reads what the user gave: a Python or JSON config file, an env's name, and typed values."""

import ast
import collections
import json
import os
import re
from pathlib import Path
from typing import Any

from surefoot.core import nested, paths, storage
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.python_files import existing_file, explained, import_file

FORMAT_VERSION = 1
MAX_BYTES, MAX_KEYS, MAX_DEPTH = 2**24, 50_000, 64
_NOT_SETTINGS = ("format_version", "versions")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_PATH_KEYS = ("env", "eval_env", "randomization_fn", "assets", "init_from", "wrappers.own")


class Text(str):
    """A value from the command line, which is parsed once its key's type is known."""


def read_source(source: str) -> Settings:
    """Returns the settings, by dotted key, in a file or a shipped config, or that name an env."""
    if re.search(r"(?i)(\.py|^[\w.]{2,}):\w+$", source):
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
    path = Path(source).expanduser()
    if path.is_dir():
        return (path / "config.json").exists()
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    beside = ("env_config.json", "metrics.jsonl", "checkpoints", "faults")
    is_in_a_run = path.name == "config.json" and any(path.with_name(x).exists() for x in beside)
    return is_in_a_run or "versions" in json.loads(path.read_bytes())


def run_of(source: str) -> Path:
    """The folder of a config for which `is_a_runs`."""
    path = Path(source).expanduser()
    return path if path.is_dir() else path.parent


def read_json(path: Path) -> Settings:
    """Reads a `config.json`, in any Unicode encoding and with any line endings."""
    if path.stat().st_size > MAX_BYTES:
        raise SurefootError(f"{path} is larger than {MAX_BYTES:,} bytes, which is the limit.")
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
        raise _too_deep(str(path)) from error
    except SurefootError:
        raise
    except ValueError as error:
        raise SurefootError(f"{path} holds a number of thousands of digits.") from error
    if not isinstance(stored, dict):
        raise SurefootError(f"{path} must hold one JSON object, as a run's config.json does.")
    require_small(stored, str(path))
    storage.require_format(path, {"format_version": FORMAT_VERSION} | stored, FORMAT_VERSION)
    settings = nested.flatten({k: v for k, v in stored.items() if k not in _NOT_SETTINGS})
    settings = paths.located(settings, path.parent)
    for key in _PATH_KEYS:
        # A run's paths are absolute, whatever is in them.
        if isinstance(name := settings.get(key), str) and re.match(r"(?!/).*[\b\f\n\r\t]", name):
            raise SurefootError(
                f"{path}: {key} is {name!r}, because JSON reads a single backslash as an escape. "
                "Write / or \\\\ in paths."
            )
    return settings


def parsed(value: object, example: object = None) -> Any:
    """Turns command-line text into a value. Where text is expected, it stays as it was typed."""
    if not isinstance(value, Text):
        return value
    text = str(value)
    if isinstance(example, str):
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (ast.literal_eval, json.loads, float):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    if isinstance(example, tuple):
        return tuple(part.strip() for part in text.strip("()[]").split(",") if part.strip())
    return text


def of_python(settings: Settings) -> Settings:
    """By dotted key, with lists for arrays and text for paths."""
    return {key: _plain(value) for key, value in nested.flatten(settings).items()}


def require_small(settings: object, source: str = "The config") -> None:
    """Comes before any walk that recurses. It also ends on a dict that holds itself."""
    keys = 0
    pending: list[tuple[Any, int]] = [(settings, 0)]
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(source)
        if nested.is_section(value):
            keys += len(value)
            if keys > MAX_KEYS:
                raise SurefootError(
                    f"{source} has more than {MAX_KEYS:,} keys, which is the limit. Keep large "
                    "data in a file that the env reads."
                )
            pending += [(x, depth + 1 + str(key).count(".")) for key, x in value.items()]
        elif isinstance(value, list | tuple):
            pending += [(x, depth + 1) for x in value]


def _too_deep(source: str) -> SurefootError:
    return SurefootError(f"{source} is nested more than {MAX_DEPTH} deep, which is the limit.")


def _without_repeats(pairs: list[tuple[str, object]]) -> Settings | float:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise SurefootError(f"The config sets {key!r} twice. Remove one of them.")
    return storage.with_nan(dict(pairs))


def _shipped(source: str) -> Path | None:
    package = Path(__file__).parents[1]
    name = source.removeprefix("configs/").removesuffix(".py")
    folders = (package / "configs", package.parents[1] / "configs")  # A wheel, or a checkout.
    files = (folder / f"{name}.py" for folder in folders if name.isidentifier())
    return next((path for path in files if path.is_file()), None)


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
    require_small(config, str(path))
    return of_python(config)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [*map(_plain, value)] if isinstance(value, list) else (*map(_plain, value),)
    if hasattr(value, "tolist"):  # NumPy's or JAX's.
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
