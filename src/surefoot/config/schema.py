"""What a config key is: its default, its range and its meaning."""

import dataclasses
import math
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

from surefoot.config import limits
from surefoot.config.sources import Text, parsed
from surefoot.core import nested
from surefoot.core.errors import SurefootError, require_choice
from surefoot.core.nested import Settings


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers that a key takes. Its limits are included, unless they are infinite."""

    text: str
    low: float = -math.inf
    high: float = math.inf
    takes_infinity: bool = False

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and (self.takes_infinity or abs(value) != math.inf)


ANY = Range("any number", takes_infinity=True)  # No limit holds for it.
FINITE = Range("finite")
COUNT = Range("1 or more", 1)
NON_NEGATIVE = Range("0 or more", 0)
POSITIVE = Range("above zero", math.ulp(0))
LIMIT = Range("above zero, or inf", math.ulp(0), takes_infinity=True)
SHARE = Range("from 0 to 1", 0, 1)
BELOW_ONE = Range("from 0 up to 1", 0, math.nextafter(1, 0))


@dataclasses.dataclass(frozen=True)
class Key:
    """One setting.

    Attributes:
        default: it also gives the type. A dict takes any keys inside it.
        help: what it means.
        takes: the range of a number or of each in a list, or the choices of text.
        kind: the type, where the default is None.
        only_with: another key and the value that it must have, for this one to do anything.
        only_warns: without that it is not refused, because released configs may set it.
        shapes_policy: saved parameters only work with the value that they were trained with.
        restarts_envs: saved envs would hide a new value, so a resumed run starts its envs afresh.
        without_key: where a dict holds a value that is given with no key. Such a dict is replaced,
            not added to, when it is set as a whole.
    """

    default: Any
    help: str
    takes: Range | tuple[str, ...] = FINITE
    kind: type | None = None
    only_with: tuple[str, object] | None = None
    only_warns: bool = False
    shapes_policy: bool = False
    restarts_envs: bool = False
    without_key: str | None = None

    def checked(self, name: str, value: object) -> Any:
        """Returns the value in the key's own type, or refuses it."""
        if self.kind and parsed(value) is None:
            return None
        example = self.kind() if self.kind else self.default
        if isinstance(example, tuple) and isinstance(value, str):  # In a file, as after a flag.
            value = Text(value)
        try:
            fitted = nested.fitted(name, parsed(value, example), example)
            if not isinstance(example, tuple):
                return self._within_range(name, fitted)
            each, item = f"Each of {name}", (*example, "")[0]
            return tuple(
                self._within_range(name, nested.fitted(each, x, item), each) for x in fitted
            )
        except OverflowError as error:
            raise SurefootError(f"{name} is too large: the limit is 1e308.") from error

    def without_range(self) -> "Key":
        return dataclasses.replace(self, takes=ANY) if isinstance(self.takes, Range) else self

    def describe(self, name: str) -> str:
        default = self.default if self.default not in ("", {}) else None
        notes = [self.help]
        if self.takes is not FINITE:
            takes = self.takes.text if isinstance(self.takes, Range) else ", ".join(self.takes)
            notes.append(f"Takes: {takes}.")
        if name in limits.ABOVE_ZERO:
            notes.append("Above zero.")
        if name in limits.MAXIMA:
            notes.append(f"At most {limits.MAXIMA[name]:,}.")
        if self.only_with:
            notes.append("Only with {}={}.".format(*self.only_with))
        suffix = "[.KEY]" if self.without_key else ".KEY" if isinstance(self.default, dict) else ""
        text = textwrap.indent(textwrap.fill(" ".join(notes), 94, break_on_hyphens=False), " " * 6)
        return f"  --config.{name}{suffix}  (default: {default})\n{text}"

    def _within_range(self, name: str, value: Any, subject: str | None = None) -> Any:
        subject = subject or name
        if not isinstance(self.takes, Range):
            require_choice(subject, value, self.takes)
        elif not isinstance(value, str | bool) and self.takes is not ANY:
            if value not in self.takes:
                raise SurefootError(f"{subject} must be {self.takes.text}; got {value!r}.")
            limits.require_within(name, value, subject)
        return value


@dataclasses.dataclass(frozen=True)
class Needs:
    """What an algorithm asks of the physics and of the machines."""

    gradients: bool = False
    one_host: bool = False


@dataclasses.dataclass(frozen=True)
class Schema:
    """All the settings of one algorithm.

    Attributes:
        algorithm: its name.
        keys: by dotted name, the shared ones included.
        trial: what `--trial` sets: small enough for any env to take a few updates on a CPU.
        needs: they settle `impl="auto"`, and are checked before anything compiles.
        not_keys: arguments of Brax's trainer that are no keys, and what takes their place.
    """

    algorithm: str
    keys: Mapping[str, Key]
    trial: Settings
    needs: Needs = Needs()
    not_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def defaults(self) -> Settings:
        return {name: key.default for name, key in self.keys.items()}

    def filled(self, stored: Mapping[str, Any]) -> Settings:
        """A stored config by key, with defaults for the keys that were added since."""
        values = self.grouped(nested.flatten(stored))
        return self.defaults | {
            k: tuple(v) if isinstance(v, list) else v for k, v in values.items()
        }

    def without_ranges(self, names: Collection[str]) -> "Schema":
        loose = {name: key.without_range() for name, key in self.keys.items() if name in names}
        return dataclasses.replace(self, keys={**self.keys, **loose})

    def require_types(self, values: Settings) -> None:
        """Of a run's `filled` config, whose numbers need not be within today's ranges."""
        for name, value in values.items():
            if any(key.startswith(f"{name}.") for key in self.keys):
                raise SurefootError(f"{name} is a section; got {value!r}.")
            if name in self.keys and not isinstance(self.keys[name].default, dict):
                self.keys[name].without_range().checked(name, value)
            elif name not in self.keys and name.rpartition(".")[0] in (
                *self.keys,
                "network_factory",
            ):
                raise SurefootError(f"There is no key {name}.")

    def grouped(self, given: Settings) -> Settings:
        """Gathers the dotted entries of each dict key, such as `env_overrides`, into that key."""
        grouped = dict(given)
        for name, key in self.keys.items():
            if not isinstance(key.default, dict):
                continue
            entries: Settings = {}
            for inner in [x for x in given if f"{x}.".startswith(f"{name}.")]:
                value = parsed(grouped.pop(inner))
                if inner != name:
                    value = {inner.removeprefix(f"{name}."): value}
                elif key.without_key:
                    entries = {}
                    if not isinstance(value, dict | None):
                        value = {key.without_key: value}
                elif not isinstance(value, dict | None):
                    raise SurefootError(f"Name a key inside {name}, as in {name}.KEY=VALUE.")
                entries |= nested.flatten(value or {})
            for entry in entries:
                if "." in entry and (parent := _first_parent_in(entries, entry)):
                    raise SurefootError(
                        f"{name}.{parent} is set as a value, and {name}.{entry} makes it a "
                        "section. Remove one of them."
                    )
            grouped[name] = nested.unflatten(entries)
        return grouped

    def describe(self) -> str:
        return "\n".join(key.describe(name) for name, key in self.keys.items())


def _first_parent_in(entries: Settings, key: str) -> str | None:
    parents = (key[:i] for i, letter in enumerate(key) if letter == ".")
    return next((parent for parent in parents if parent in entries), None)
