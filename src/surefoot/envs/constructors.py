"""What an env's constructor takes, and how to call it without changing its defaults."""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Collection, Iterator

from ml_collections import ConfigDict

from surefoot.core import nested
from surefoot.core.env import Env

Builder = Callable[..., Env]  # An env's class, or a function that makes an env.


def parameters(
    cls: Builder, asked_for: Collection[str] = ()
) -> tuple[dict[str, inspect.Parameter], bool]:
    """The arguments that a class takes, through `**kwargs` too, and whether it takes any at all.

    Of a base class's, only a default config is sure not to be passed by the subclass itself. So
    the others are left out unless they are `asked_for`.
    """
    named: dict[str, inspect.Parameter] = {}
    for owner in getattr(cls, "__mro__", (cls, object))[:-1]:
        listed = inspect.signature(owner).parameters.values()
        starred = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        own = {p.name: p for p in listed if p.kind not in starred}
        inherited = {
            k: p for k, p in own.items() if k in asked_for or isinstance(p.default, ConfigDict)
        }
        named = (own if owner is cls else inherited) | named
        if not any(p.kind == p.VAR_KEYWORD for p in listed):
            return named, owner is not cls
    return named, True


def fitted(parameter: inspect.Parameter, value: object) -> object:
    """To Python, the text "no" is true."""
    stated = re.findall(r"\w+", str(parameter.annotation))
    is_switch = (isinstance(parameter.default, bool) or "bool" in stated) and not any(
        kind in stated for kind in ("str", "Literal")
    )
    return (
        nested.fitted(parameter.name, value, False)
        if is_switch and isinstance(value, str)
        else value
    )


@contextlib.contextmanager
def defaults_copied(cls: Builder) -> Iterator[None]:
    """Playground's envs keep the config that is their default argument, and write into it."""
    inits = (vars(owner).get("__init__") for owner in getattr(cls, "__mro__", ()))
    shared = {x: x.__defaults__ for x in inits if inspect.isfunction(x) and x.__defaults__}
    for init, defaults in shared.items():
        init.__defaults__ = tuple(
            copy.deepcopy(x) if isinstance(x, ConfigDict) else x for x in defaults
        )
    try:
        yield
    finally:
        for init, defaults in shared.items():
            init.__defaults__ = defaults
