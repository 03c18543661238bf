"""Settings that are given by joint name or glob, as in `{"*_knee": 60, "*": 40}`."""

import fnmatch
import warnings
from collections.abc import Iterable, Sequence

from surefoot.core import nested
from surefoot.core.errors import SurefootError, SurefootWarning, suggest
from surefoot.core.nested import Bound, Settings


def numbers(
    key: str,
    stated: Settings | Sequence[float] | float | None,
    driven: Sequence[str],
    held: Sequence[str] = (),
    bound: Bound = "above 0",
) -> dict[str, float]:
    """For the joints that the setting covers. One number, or a list, is for the driven ones."""
    if stated is None:
        return {}
    if isinstance(stated, str):
        raise SurefootError(
            f"{key} must be a number, a list, or numbers by joint name; got {stated!r}. On a "
            f"""command line, put it in quotes, as in '{{"*_knee": 60, "*": 40}}'."""
        )
    if not nested.is_section(stated):
        return dict(zip(driven, nested.numbers_in(key, stated, len(driven), bound), strict=True))
    patterns = nested.flatten(stated)
    values = {k: nested.numbers_in(f"{key}.{k}", x, 1, bound)[0] for k, x in patterns.items()}
    return {name: values[x] for name, x in _first_matches(key, values, [*driven, *held]).items()}


def chosen(stated: Settings | Sequence[str] | str, joints: Sequence[str]) -> list[str]:
    """Of `joints`, in the order of its patterns. In a dict, false leaves a pattern's joints out."""
    if nested.is_section(stated):
        entries = nested.flatten(stated).items()
        is_wanted = {k: nested.fitted(f"joints.{k}", x, True) for k, x in entries}
    else:
        is_wanted = dict.fromkeys(names_in("joints", stated), True)
    found = [k for k, x in _first_matches("joints", is_wanted, joints).items() if is_wanted[x]]
    if not found:
        raise SurefootError('joints leaves no joint to drive. End it with "*": True.')
    return found


def names_in(key: str, value: object) -> list[str]:
    given = value if isinstance(value, list | tuple) else str(value).split(",")
    names = [str(name).strip() for name in given]
    if not names or len(set(names)) < len(names):
        raise SurefootError(f"{key} must be a list of different names; got {value!r}.")
    return names


def _first_matches(key: str, patterns: Iterable[str], joints: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pattern in patterns:
        # A name may have brackets in it.
        matches = [x for x in joints if x == pattern or fnmatch.fnmatchcase(x, pattern)]
        if not matches:
            raise SurefootError(
                f"{key}: the robot has no actuated joint {pattern!r}. {suggest(pattern, joints)}"
            )
        if all(name in found for name in matches):
            message = f"{key}: {pattern!r} does nothing after {found[matches[0]]!r}. Put it first."
            warnings.warn(message, SurefootWarning, stacklevel=1)
        for name in matches:
            found.setdefault(name, pattern)
    return found
