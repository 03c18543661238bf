"""Builds the wrappers that a config or a fault record names: Surefoot's, and the user's own."""

import inspect
from collections.abc import Iterable

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.python_files import explained
from surefoot.core.recipe import AddedWrapper
from surefoot.envs import constructors, objects, user_files
from surefoot.upstream import envs
from surefoot.wrappers.base import Wrapper
from surefoot.wrappers.sim_to_real import WRAPPERS


class Named(Wrapper, builtin=True):
    """Marks the layers between itself and `wrapped` as the work of one function or class."""

    def __init__(self, env: Env, wrapped: Env, added: AddedWrapper) -> None:
        super().__init__(env)
        own = sum(1 for _ in envs.layers(env)) - sum(1 for _ in envs.layers(wrapped))
        self.surefoot_recipe = {"wrappers": [added]}
        self.surefoot_own_layers = own


def around(env: Env, wrappers: Iterable[AddedWrapper]) -> Env:
    """The first goes innermost."""
    for added in wrappers:
        if added["name"] in WRAPPERS:
            env = WRAPPERS[added["name"]](env, **added["arguments"])
        else:
            env = Named(_users(env, added), env, added)
    return env


def peeled(env: Env) -> tuple[Env, list[AddedWrapper]]:
    """Takes off the sim-to-real wrappers that are outermost, and lists them for `around`."""
    if type(env) not in WRAPPERS.values():
        return env, []
    inner, wrappers = peeled(vars(env)["env"])
    return inner, [*wrappers, *vars(env)["surefoot_recipe"]["wrappers"]]


def _users(env: Env, added: AddedWrapper) -> Env:
    name, arguments = added["name"], added["arguments"]
    make, short = user_files.find_class(name), objects.short_name(name)
    signature = inspect.signature(make)
    try:
        signature.bind(env, **arguments)
    except TypeError as error:
        unknown = [key for key in arguments if key not in signature.parameters]
        hint = suggest(unknown[0], list(signature.parameters)[1:]) if unknown else ""
        raise SurefootError(
            f"Cannot call {short}(env, ...): {error}. Its arguments are the keys in "
            f"wrappers.own_arguments.{short}. {hint}".strip()
        ) from error
    named = signature.parameters
    arguments = {
        k: constructors.fitted(named[k], x) if k in named else x for k, x in arguments.items()
    }
    with explained(f"Could not build {name}", name.rpartition(":")[0]):
        wrapped = make(env, **arguments)
    objects.require_single_env(f"What {short} returns", wrapped)
    if not any(layer is env for layer in envs.layers(wrapped)):
        raise SurefootError(f"{short} must keep the env that it wraps as its attribute `env`.")
    return wrapped
