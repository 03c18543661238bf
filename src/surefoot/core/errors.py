"""Errors for users' mistakes, and the checks that raise them."""

import difflib
import importlib
import numbers
import shlex
import warnings
from collections.abc import Iterable
from types import ModuleType


class SurefootError(ValueError):
    """A problem that the user can fix. The message names the cause and the fix."""


class SurefootWarning(UserWarning):
    """Something that does not stop a run, but must not go unnoticed."""


def warn_of(error: Exception, consequence: str) -> None:
    """For an error that need not stop anything. `--traceback` shows where it arose."""
    warning = SurefootWarning(f"{consequence} ({one_line(error)}).")
    warning.__cause__ = error
    warnings.warn(warning, stacklevel=2)


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Returns a sentence that offers the valid choice nearest to `wrong`."""
    by_lowercase = {name.lower(): name for name in valid}
    if not by_lowercase:
        return "There are none to choose from."
    by_last_part = {name.rsplit(".", 1)[-1]: name for name in by_lowercase}
    wrong = wrong.lower()
    if wrong in by_last_part:
        nearest = by_last_part[wrong]
    else:
        (nearest,) = difflib.get_close_matches(wrong, by_lowercase, n=1, cutoff=0)
    return f"Did you mean {by_lowercase[nearest]!r}?"


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = tuple(choices)
    if value not in choices:
        raise SurefootError(
            f"{name} must be one of {', '.join(choices)}; got {value!r}. "
            + suggest(str(value), choices)
        )


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise SurefootError(f"{name} must be a whole number, {minimum} or more; got {value!r}.")


def require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise SurefootError(f"{name} must be a number above zero; got {value!r}.")


def one_line(error: BaseException) -> str:
    """Sums up another library's exception, to quote inside one of our messages."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def shown(name: object) -> str:
    """Safe to print on one line, and to paste into a shell."""
    return shlex.quote("".join(x if x.isprintable() else ascii(x)[1:-1] for x in str(name)))


def optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SurefootError(
            f"This needs {module.partition('.')[0]}. Install Surefoot with its `{extra}` extra: "
            f'in a checkout, pip install ".[{extra}]".'
        ) from error
