"""Reads what the user gave: a Python or JSON config file, an env's name, and overrides."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from surefoot.core import nested, storage
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.core.python_files import existing_file, explained, import_file

FORMAT_VERSION = 1
_NOT_SETTINGS = ("format_version", "versions")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class Text(str):
    """A value from the command line, which is parsed once its key's type is known."""


def read_source(source: str) -> Settings:
    """Returns the settings, by dotted key, in a file or a shipped config, or that name an env."""
    if re.search(r"\.py:\w+$", source):
        return {"env": source}
    if Path(source).is_dir() and (Path(source) / "config.json").exists():
        return read_json(Path(source) / "config.json")
    if not Path(source).is_file() and (shipped := _shipped(source)):
        source = str(shipped)
    elif not Path(source).is_file() and not re.search(r"[./\\]", source):
        return {"env": source}
    path = existing_file(source)
    return read_json(path) if path.suffix.lower() == ".json" else _read_python(path)


def read_json(path: Path) -> Settings:
    """Reads a `config.json`, in any Unicode encoding and with any line endings."""
    contents = path.read_bytes()
    try:
        text = contents.decode(json.detect_encoding(contents))
    except UnicodeDecodeError as error:
        raise SurefootError(f"{path} is not Unicode text. Save it again as UTF-8.") from error
    try:
        stored = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise SurefootError(
            f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Look for a comma too "
            "many or too few, a comment, or a single backslash in a path (write / or \\\\)."
        ) from error
    if not isinstance(stored, dict):
        raise SurefootError(f"{path} must hold one JSON object, as a run's config.json does.")
    storage.require_format(path, {"format_version": FORMAT_VERSION} | stored, FORMAT_VERSION)
    settings = nested.flatten({k: v for k, v in stored.items() if k not in _NOT_SETTINGS})
    for key, value in settings.items():
        if isinstance(value, str) and re.search(r"[\b\f\n\r\t]", value):
            raise SurefootError(
                f"{path}: {key} is {value!r}, because JSON reads a single backslash as an escape. "
                "Write / or \\\\ in paths."
            )
    return settings


def split_overrides(arguments: list[str]) -> tuple[Settings, list[str]]:
    """Takes `--config.key=value` and its variants out of a command line; returns the rest too."""
    overrides: Settings = {}
    rest, pending = [], list(arguments)
    while pending:
        argument = pending.pop(0)
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if argument.startswith("--noconfig."):
            overrides[argument.removeprefix("--noconfig.")] = False
        elif not argument.startswith("--config."):
            rest.append(argument)
        elif equals:
            overrides[key] = Text(value)
        else:
            has_value = pending and not pending[0].startswith("--")
            overrides[key] = Text(pending.pop(0)) if has_value else True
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
        except (ValueError, SyntaxError, TypeError):
            continue
    if isinstance(example, tuple):
        return tuple(part.strip() for part in text.strip("()[]").split(",") if part.strip())
    return text


def _without_repeats(pairs: list[tuple[str, object]]) -> Settings:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise SurefootError(f"The config sets {key!r} twice. Remove one of them.")
    return dict(pairs)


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
    return nested.flatten(config)
