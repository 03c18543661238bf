"""Decides whether a run's networks respect its env's left-right mirror, and says why."""

import warnings

from ml_collections import ConfigDict

from surefoot.core.env import Env, without
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.core.mirror import CheckedMirror, Mirror, NoMirror
from surefoot.runs.checkpoints import Checkpoint
from surefoot.train.transfer import Terms
from surefoot.upstream import envs


def chosen(
    config: ConfigDict, env: Env, terms: Terms, source: Checkpoint | None
) -> tuple[Mirror | None, str]:
    """The mirror, if any, and the summary's row. `source` has the networks to start from."""
    wanted = config.network_factory.get("symmetric", False)
    if source:
        return _inherited(wanted, env, terms, source)
    if wanted is False or (wanted == "auto" and not envs.description_of(env).find_mirror):
        return None, ""
    try:
        mirror, holds, finding = _found(env)
        if lacking := _lacking(mirror, terms):
            raise NoMirror(f"the observation term {lacking[0]} declares no mirror")
    except NoMirror as reason:
        if wanted == "auto":
            return None, f"none: {reason}"
        message = f'The networks cannot be symmetric: {reason}. Set it to "auto" or false.'
        raise SurefootError(f"network_factory.symmetric is true. {message}") from reason
    if holds:
        return mirror, finding
    if wanted == "auto":
        return None, f"none: {finding}. network_factory.symmetric=true would use it anyway"
    return mirror, f"as asked, although {finding}"


def _found(env: Env) -> CheckedMirror:
    if not (find := envs.description_of(env).find_mirror):
        raise NoMirror("the env is no `Legged`")
    found = find()
    for layer in list(envs.layers(env))[:-1]:
        if not type(layer).__module__.startswith("surefoot."):
            finding = f"the wrapper {type(layer).__name__} cannot be checked"
            return found._replace(holds=False, finding=finding)
    return found


def _inherited(
    wanted: str | bool, env: Env, terms: Terms, source: Checkpoint
) -> tuple[Mirror | None, str]:
    """The same weights would act otherwise under another mirror, so only new terms may join."""
    if not source.header.mirror:
        if wanted is True:
            raise SurefootError(
                f"{source.path} was trained without a mirror, and its policy only works the same "
                'way. Set network_factory.symmetric to "auto".'
            )
        is_possible = wanted and envs.description_of(env).find_mirror
        return None, "none, as in the policy that it starts from" if is_possible else ""
    if wanted is False:
        _warn(f"{source.path} was trained with a mirror. Without it, its policy acts otherwise.")
        return None, ""

    mirror = Mirror.from_json(source.header.mirror)
    try:
        own, holds, finding = _found(env)
    except NoMirror as reason:
        own, holds, finding = mirror, False, str(reason)
    known = {x["name"] for listed in source.header.observation_terms.values() for x in listed}
    mirror.terms.update(without(own.terms, known))
    if changed := [name for name, x in mirror.terms.items() if own.terms.get(name, x) != x]:
        holds, finding = False, f"{changed[0]} now has another"
    if not holds and wanted == "auto":
        _warn(
            f"The policy in {source.path} keeps its mirror, although {finding}. If that holds "
            "learning back, set network_factory.symmetric=false."
        )
    row = "that of the policy that it starts from"
    if lacking := _lacking(mirror, terms):
        row += f". Its image leaves out {', '.join(lacking)}, for want of a mirror"
    return mirror, row


def _warn(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)


def _lacking(mirror: Mirror, terms: Terms) -> list[str]:
    names = dict.fromkeys(term["name"] for listed in terms.values() for term in listed)
    return [name for name in names if name not in mirror.terms]
