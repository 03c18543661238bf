"""Dotted keys over nested mappings, and values that must fit a default's type."""

import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any, Literal

from ml_collections import ConfigDict

from surefoot.core.errors import SurefootError

Settings = dict[str, Any]  # Config values by key, each of the type that its key takes.
Bound = Literal["above 0", "0 or more", "finite"]
_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(
    ("false", "no", "off"), False
)


def is_section(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "to_dict")  # Or a `ConfigDict`.


def flatten(mapping: Any, prefix: str = "") -> Settings:
    """Turns `{"a": {"b": 1}}` into `{"a.b": 1}`, in the order in which it was written."""
    flat: Settings = {}
    for key in getattr(mapping, "_fields", mapping):  # A `ConfigDict` would sort its keys.
        x = mapping[key]
        entries = flatten(x, f"{prefix}{key}.") if is_section(x) else {f"{prefix}{key}": x}
        for name in (name for name in entries if name in flat):
            raise SurefootError(f"The config sets {name!r} twice, once nested. Remove one of them.")
        flat |= entries
    return flat


def unflatten(flat: Mapping[str, Any], prefix: str = "") -> Settings:
    """Undoes `flatten`. `prefix` goes before the keys in an error."""
    nested: Settings = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        level, path = nested, ""
        for parent in parents:
            if path + parent in flat and not is_section(flat[path + parent]):
                raise SurefootError(
                    f"{prefix}{path}{parent} is set as a value, and {prefix}{key} makes it a "
                    "section. Remove one of them."
                )
            level, path = level.setdefault(parent, {}), f"{path}{parent}."
        level[name] = value
    return nested


def as_config(nested: Settings) -> ConfigDict:
    """One whose sections stay in their order, on which it depends which glob matches first."""
    entries = {key: as_config(x) if isinstance(x, dict) else x for key, x in nested.items()}
    return ConfigDict(entries, sort_keys=False)


def is_switch(value: object) -> bool:
    return _as_switch(value) in (True, False)


def is_on(value: object) -> bool:
    return bool(_as_switch(value))


def _as_switch(value: object) -> object:
    """To Python, the text "off" is true."""
    return _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value


def fitted(key: str, value: Any, example: Any) -> Any:
    """Converts `value` to the type of `example` where nothing is lost, and refuses it otherwise."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and isinstance(value, int) and abs(value) > sys.float_info.max:
        raise SurefootError(f"{key} is too large: the limit is 1e308.")
    if isinstance(example, bool):
        value = _as_switch(value)
        kind, fits = "true or false", value in (True, False)
    elif isinstance(example, numbers.Integral):
        kind, fits = "a whole number", is_number and float(value).is_integer()
    elif isinstance(example, numbers.Real):
        kind, fits = "a number", is_number and value == value
    elif isinstance(example, str):
        kind, fits = "text", isinstance(value, str)
    elif isinstance(example, list | tuple):
        value = [value] if is_number or isinstance(value, str) else value
        kind, fits = "a list", isinstance(value, list | tuple)
    else:
        return value
    if not fits:
        raise SurefootError(f"{key} must be {kind}; got {value!r}.")
    return type(example)(value)


def numbers_in(key: str, value: Any, count: int, bound: Bound = "above 0") -> list[float]:
    """Of a setting that is `count` numbers, or one for them all."""
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, list | tuple) else [value]

    def fits(x: Any) -> bool:
        is_finite = type(x) in (int, float) and abs(x) <= sys.float_info.max
        return is_finite and (bound == "finite" or x > 0 or (x == 0 and bound == "0 or more"))

    if len(values) not in (1, count) or not all(map(fits, values)):
        kind = "a number" if count == 1 else f"a number or a list of {count}"
        raise SurefootError(f"{key} must be {kind}, {bound}; got {value!r}.")
    return [float(x) for x in values] * (count // len(values))


def is_close(first: object, second: object) -> bool:
    """Whether two settings are the same to six digits. A number stands for a list of its like."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_close, first, second))
    if isinstance(first, list | tuple):
        return bool(first) and all(is_close(item, second) for item in first)
    if isinstance(second, list | tuple):
        return is_close(second, first)
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=2e-5, abs_tol=1e-12)
    return first == second
