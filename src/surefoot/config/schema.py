"""Reads config keys off dataclasses, and checks a value against its key.

A key is one field. Its annotation gives the type and the range, and the string below it the help:

    discounting: Fraction = 0.97
    '''For each action.'''

A field that is itself a dataclass is a section, and passes its annotations on to the keys in it.
A dict takes any keys inside it.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import math
import textwrap
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from surefoot.config.sources import Text, parsed
from surefoot.core import nested
from surefoot.core.errors import SurefootError, require_choice
from surefoot.core.nested import Settings


class Must(NamedTuple):
    """A condition on a number, or on each in a list. `be` ends the sentence "It must be"."""

    be: str
    holds: Callable[[float], bool]

    def require(self, subject: str, value: float) -> None:
        if not self.holds(value):
            raise SurefootError(f"{subject} must be {self.be}; got {value!r}.")


class OneOf(NamedTuple):
    """A `Literal` whose choices another module lists."""

    choices: tuple[str, ...]


class OnlyWith(NamedTuple):
    """The key does nothing unless another has this value, or with `...` any but its default."""

    key: str
    value: object = ...


class OnCPU(NamedTuple):
    """The default of a run that trains on a CPU."""

    value: object


class BareValue(NamedTuple):
    """The entry of a dict that holds a value given with no key. Setting it whole replaces it."""

    entry: str


AUTO = "auto"
OR_AUTO = "It may also be auto."
SHAPES_POLICY = "Saved parameters only work with the value that they were trained with."
RESTARTS_ENVS = "Saved envs would hide a new value, so a resumed run starts its envs afresh."

MAX_COUNT = 2**24  # An episode's steps are counted in float32, which stops here.
FINITE = Must("finite", math.isfinite)
ABOVE_ZERO = Must("above zero", lambda x: x > 0)
LIMIT = Must("above zero, or inf", lambda x: x > 0)
FITS_FLOAT32 = Must(f"at most {MAX_COUNT:,}", lambda x: x <= MAX_COUNT)
FITS_INT32 = Must(f"at most {2**31 - 1:,}", lambda x: x < 2**31)

Natural = Annotated[int, Must("0 or more", lambda x: x >= 0)]
Count = Annotated[int, Must("1 or more", lambda x: x >= 1)]
Size = Annotated[Count, FITS_FLOAT32]
Finite = Annotated[float, FINITE]
NonNegative = Annotated[float, Must("0 or more", lambda x: x >= 0), FINITE]
Positive = Annotated[float, ABOVE_ZERO, FINITE]
Limit = Annotated[float, LIMIT]
Fraction = Annotated[float, Must("from 0 to 1", lambda x: 0 <= x <= 1)]


@dataclasses.dataclass(frozen=True)
class Key:
    """A field, with its annotation taken apart."""

    default: Any
    kind: type  # Of the value, or of each item in a list.
    is_list: bool
    is_optional: bool
    notes: tuple[object, ...]
    declared_in: tuple[tuple[type, str], ...]  # Its class and name, and then those of its sections.

    @property
    def shapes_policy(self) -> bool:
        return SHAPES_POLICY in self.notes

    @property
    def restarts_envs(self) -> bool:
        return RESTARTS_ENVS in self.notes

    @property
    def only_with(self) -> OnlyWith | None:
        return next((x for x in self.notes if isinstance(x, OnlyWith)), None)

    @property
    def on_cpu(self) -> OnCPU | None:
        return next((x for x in self.notes if isinstance(x, OnCPU)), None)

    @property
    def type_name(self) -> str:
        name = "list of " * self.is_list + self.kind.__name__ + " or None" * self.is_optional
        return f"{name} or {AUTO}" if OR_AUTO in self.notes else name

    @property
    def help(self) -> str:
        texts = (_docstrings(x).get(name) for cls, name in self.declared_in for x in cls.__mro__)
        takes = [x.be for x in self.notes if isinstance(x, Must) and x is not FINITE]
        takes += [choice for x in self.notes if isinstance(x, OneOf) for choice in x.choices]
        text = next(filter(None, texts), "") + (f" Takes: {', '.join(takes)}." if takes else "")
        if self.on_cpu:
            text += f" On a CPU the default is {self.on_cpu.value}."
        if needed := self.only_with:
            text += f" Only with {needed.key}{'' if needed.value is ... else f'={needed.value}'}."
        return text

    def checked(self, name: str, value: object, bounded: bool = True) -> Any:
        """Returns the value in the key's own type, or refuses it. Ranges hold if `bounded`."""
        if self.is_optional and parsed(value) is None:
            return None
        if OR_AUTO in self.notes and isinstance(value, str) and value.strip() == AUTO:
            return AUTO
        if not self.is_list:
            return self._item(name, parsed(value, self.kind()), bounded)
        listed = parsed(Text(value), ()) if isinstance(value, str) else value  # Also in a file.
        items = nested.fitted(name, listed, ())
        return tuple(self._item(f"Each of {name}", x, bounded) for x in items)

    def is_set(self, value: object) -> bool:
        """A range whose two ends are the default, as in 0,0, is no other value."""
        return value != self.default and not (self.is_list and value == self.default * 2)

    def _item(self, subject: str, value: object, bounded: bool) -> Any:
        item = nested.fitted(subject, value, self.kind())
        for note in self.notes:
            if isinstance(note, OneOf):
                require_choice(subject, item, note.choices)
            elif isinstance(note, Must) and bounded:
                note.require(subject, item)
        return item


Keys = Mapping[str, Key]  # By dotted name.


@functools.cache
def keys_of(config: type) -> Keys:
    return dict(_keys(config(), "", (), ()))


def grouped(keys: Keys, given: Settings) -> Settings:
    """Gathers the dotted entries of each dict key, such as `env_overrides`, into that key."""
    values = dict(given)
    for name, key in keys.items():
        if key.kind is not dict:
            continue
        bare = next((x.entry for x in key.notes if isinstance(x, BareValue)), None)
        entries: Settings = {}
        for inner in [x for x in given if f"{x}.".startswith(f"{name}.")]:
            value = parsed(values.pop(inner))
            if inner != name:
                value = {inner.removeprefix(f"{name}."): value}
            elif bare:
                entries, value = {}, value if isinstance(value, dict | None) else {bare: value}
            elif not isinstance(value, dict | None):
                raise SurefootError(f"Name a key inside {name}, as in {name}.KEY=VALUE.")
            entries |= nested.flatten(value or {})
        values[name] = nested.unflatten(entries, f"{name}.")
    return values


def refuse_idle(keys: Keys, values: Settings, is_checked: Callable[[str, str], bool]) -> None:
    """Refuses a key that would do nothing without another, if `is_checked` by their two names."""
    for name, key in keys.items():
        if not (key.only_with and is_checked(name, key.only_with.key) and key.is_set(values[name])):
            continue
        other, needed = key.only_with
        if needed is ... and not keys[other].is_set(values[other]):
            raise SurefootError(f"{name} does nothing until {other} is set.")
        if needed is not ... and values[other] != needed:
            raise SurefootError(
                f"{name} does nothing with {other}={values[other]}. Set {other}={needed}, or leave "
                f"{name} at {key.default}."
            )


def _keys(
    section: Any, prefix: str, notes: tuple[object, ...], outer: tuple[tuple[type, str], ...]
) -> Iterator[tuple[str, Key]]:
    for field in dataclasses.fields(section):
        name, default = prefix + field.name, getattr(section, field.name)
        declared_in = ((type(section), field.name), *outer)
        key = _unwrapped(field.type, Key(default, object, False, False, notes, declared_in))
        if dataclasses.is_dataclass(default):
            yield from _keys(default, f"{name}.", key.notes, declared_in)
        else:
            yield name, key


def _unwrapped(hint: Any, key: Key) -> Key:
    origin, arguments, changed = get_origin(hint), get_args(hint), dataclasses.replace
    if origin is Annotated:
        return _unwrapped(arguments[0], changed(key, notes=(*arguments[1:], *key.notes)))
    if origin in (Union, types.UnionType):
        return _unwrapped(arguments[0], changed(key, is_optional=True))
    if origin is tuple:
        return _unwrapped(arguments[0], changed(key, is_list=True))
    if origin is Literal:
        return changed(key, kind=str, notes=(OneOf(arguments), *key.notes))
    return changed(key, kind=origin or hint)


@functools.cache
def _docstrings(cls: type) -> dict[str, str]:
    """Python keeps no string that follows a field, so this reads the source."""
    if not dataclasses.is_dataclass(cls):
        return {}
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for field, below in itertools.pairwise(ast.iter_child_nodes(tree))
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
