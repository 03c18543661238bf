"""Tools to read and replace other libraries' private parts. `patches.py` lists their uses."""

import contextlib
import contextvars
import functools
import importlib
import importlib.metadata
import inspect
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax

from surefoot.core import storage
from surefoot.core.errors import SurefootError


def private(path: str, needed_for: str) -> Any:
    """Returns the object at "module:name", or the module itself."""
    found = find(path)
    if found is None:
        library = path.partition(":")[0].partition(".")[0]
        packages = importlib.metadata.packages_distributions().get(library, [library])
        installed = ", ".join(f"{x} {storage.version_of(x)}" for x in sorted(set(packages)))
        raise SurefootError(
            f"Surefoot needs {path.replace(':', '.')} for {needed_for}, and it is not in "
            f"{installed}. Install a version that Surefoot supports; `surefoot doctor` names them."
        )
    return found


def find(path: str) -> Any:
    """Like `private`, but returns None if the name is gone."""
    module, _, name = path.partition(":")
    try:
        owner: object = importlib.import_module(module)
    except ImportError:
        return None
    for part in filter(None, name.split(".")):
        owner = getattr(owner, part, None)
    return owner


T = TypeVar("T")
_ABSENT = object()
_Target = tuple[object, str, Callable[..., Any]]
_HOOKING = threading.Lock()


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets `owner.name` for the length of a block."""
    previous = vars(owner).get(name, _ABSENT)
    vars_only = not isinstance(owner, type)  # Frozen dataclasses refuse setattr.
    if vars_only:
        vars(owner)[name] = value
    else:
        setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is _ABSENT:
            del vars(owner)[name]
        elif vars_only:
            vars(owner)[name] = previous
        else:
            setattr(owner, name, previous)


@contextlib.contextmanager
def assigned(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Sets a context variable for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def hook_in_place(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """From now on, a call of that function is one of `hook(original, ...)`.

    The function itself changes, so it makes no difference who has imported it by name, or when.
    """

    def hooked(*args: Any, surefoot_hook: Callable[..., Any], **kwargs: Any) -> Any:
        return surefoot_hook(*args, **kwargs)

    with _HOOKING:
        function = original = inspect.unwrap(getattr(owner, name))
        if "surefoot_hook" in (getattr(function, "__kwdefaults__", None) or {}):
            return
        if inspect.isfunction(function) and not function.__closure__:
            original = types.FunctionType(
                function.__code__, function.__globals__, None, function.__defaults__
            )
            original.__kwdefaults__ = function.__kwdefaults__
        else:  # The program has put something of its own there, which stays as it is.
            setattr(owner, name, function := hooked)
        vars(function)["__signature__"] = inspect.signature(original)
        function.__kwdefaults__ = {"surefoot_hook": functools.partial(hook, original)}
        function.__code__ = hooked.__code__


class TracePatch:
    """Replaces functions for the code that one thread traces inside a block.

    JAX caches traces by function identity, so a plain patch would leak into later traces, or be
    missed after earlier ones. The block is therefore part of JAX's cache key.
    """

    def __init__(self, *targets: _Target, needed_for: str = "") -> None:
        """Takes `(owner, name, replacement)`; a replacement gets the original function first.

        An owner that is a private module is given by its name, and is read only inside a block.
        """
        self._targets, self._needed_for = targets, needed_for
        self._setting = jax.make_user_context(None)
        self._lock = threading.Lock()
        self._depth = 0
        self._installed = contextlib.ExitStack()

    @property
    def setting(self) -> Any:
        """What the innermost block of this thread was opened with, or None outside one."""
        return self._setting.value

    @contextlib.contextmanager
    def __call__(self, setting: Hashable = True) -> Iterator[None]:
        with self._lock:
            if self._depth == 0:
                for owner, name, replacement in [self._found(*x) for x in self._targets]:
                    dispatch = self._dispatcher(getattr(owner, name), replacement)
                    self._installed.enter_context(replaced(owner, name, dispatch))
            self._depth += 1
        try:
            with self._setting(setting):
                yield
        finally:
            with self._lock:
                self._depth -= 1
                if self._depth == 0:
                    self._installed.close()

    def _found(self, owner: object, name: str, replacement: Callable[..., Any]) -> _Target:
        if isinstance(owner, str):
            private(f"{owner}:{name}", self._needed_for)
            owner = private(owner, self._needed_for)
        return owner, name, replacement

    def _dispatcher(
        self, original: Callable[..., Any], replacement: Callable[..., Any]
    ) -> Callable[..., Any]:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if self.setting is None:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        dispatch.__name__ = original.__name__  # MJX names its profiler scopes after it.
        return dispatch
