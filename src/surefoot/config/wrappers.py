"""The `wrappers` section of a config, and the wrappers that it stands for."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, get_args

from ml_collections import ConfigDict

from surefoot.config.schema import (
    OR_AUTO,
    SHAPES_POLICY,
    BareValue,
    Count,
    Natural,
    NonNegative,
    OnlyWith,
    keys_of,
)
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.nested import Settings
from surefoot.core.python_files import absolute_name
from surefoot.core.terms import POLICY_KEY
from surefoot.envs import objects
from surefoot.faults.env_spec import AddedWrapper
from surefoot.wrappers import sim_to_real

_Kind = Literal["delay", "noise", "history"]
_Levels = Annotated[Settings, BareValue(sim_to_real.WHOLE)]
_ORDER = get_args(_Kind)
_PUSHED = OnlyWith("wrappers.push_strength")


@dataclass(frozen=True)
class Wrappers:
    action_delay: tuple[Natural, ...] = (0,)
    """In env steps. Two numbers, as in 0,3, are the least and the most, drawn for each episode."""
    observation_delay: tuple[Natural, ...] = (0,)
    """The same for the policy's observation."""
    observation_delay_keys: Annotated[tuple[str, ...], OnlyWith("wrappers.observation_delay")] = ()
    """The entries or the terms to delay, in place of the policy's sensors."""
    observation_noise: _Levels = field(default_factory=dict)
    """A standard deviation for the policy's observation. To choose an entry, a term or a slice,
    add it to the key, as in observation_noise.gyro or observation_noise.state[3:6]."""
    observation_bias: _Levels = field(default_factory=dict)
    """The same for an offset of up to this much, for an episode."""
    observation_history: Annotated[Count, SHAPES_POLICY] = 1
    """The policy reads this many observations, oldest first."""
    observation_history_keys: Annotated[
        tuple[str, ...], OnlyWith("wrappers.observation_history"), SHAPES_POLICY
    ] = ()
    """The entries to stack, in place of the policy's."""
    observation_order: tuple[_Kind, ...] = _ORDER
    """Of those three, innermost first."""
    push_strength: Annotated[tuple[NonNegative, ...], OR_AUTO] = (0.0,)
    """In m/s. Two numbers, as in 0,3, are the least and the most, drawn for each push. Auto is
    0.1,0.5, or less for a legged robot with short legs."""
    push_interval: Annotated[tuple[Count, ...], _PUSHED] = sim_to_real.INTERVAL
    """The env steps between pushes."""
    push_body: Annotated[str | None, _PUSHED] = None
    """The robot's base by default."""
    own: tuple[str, ...] = ()
    """Your wrappers, innermost first, each as path/to/file.py:Class."""
    own_arguments: Settings = field(default_factory=dict)
    """Their arguments, as in wrappers.own_arguments.Class.gain=2."""


_KEYS = keys_of(Wrappers)
# Each wrapper's arguments, by the keys that hold them.
_ARGUMENTS = {
    "Pushes": {"push_strength": "strength", "push_interval": "interval", "push_body": "body"},
    "ActionDelay": {"action_delay": "steps"},
    "ObservationDelay": {"observation_delay": "steps", "observation_delay_keys": "keys"},
    "ObservationNoise": {"observation_noise": "noise", "observation_bias": "bias"},
    "ObservationHistory": {"observation_history": "length", "observation_history_keys": "keys"},
}


def settle(config: ConfigDict) -> None:
    """Checks what needs no env, and makes the files' names hold from any working folder."""
    section = config.wrappers
    for name in ("action_delay", "observation_delay", "observation_history"):
        sim_to_real.steps_range(f"wrappers.{name}", section[name])
    sim_to_real.steps_range(
        "wrappers.push_interval", section.push_interval, 1, sim_to_real.LONGEST_INTERVAL
    )
    sim_to_real.sizes_range("wrappers.push_strength", section.push_strength)
    for name in ("observation_noise", "observation_bias"):
        sim_to_real.checked_levels(f"wrappers.{name}", section[name].to_dict())
    if sorted(section.observation_order) != sorted(_ORDER):
        raise SurefootError(f"wrappers.observation_order must have each of {','.join(_ORDER)}.")
    for name in section.own:
        if ":" not in name:
            raise SurefootError(f"wrappers.own takes path/to/file.py:Class; got {name!r}.")
    section.own = tuple(map(absolute_name, section.own))
    names = [objects.short_name(name) for name in section.own]
    for name, arguments in section.own_arguments.items():
        if name not in names or not isinstance(arguments, ConfigDict):
            raise SurefootError(
                f"wrappers.own_arguments.{name} must be a class in wrappers.own, followed by one "
                f"of its arguments. {suggest(name, names)}"
            )


def without_stale_arguments(stored: Settings, own: object) -> Settings:
    """Drops a run's arguments for those of its own wrappers that are no longer in `own`."""
    names = map(objects.short_name, _KEYS["own"].checked("wrappers.own", own))
    section = "wrappers.own_arguments."
    kept = tuple(f"{section}{name}." for name in names)
    return {k: x for k, x in stored.items() if not k.startswith(section) or k.startswith(kept)}


def listed(config: ConfigDict) -> list[AddedWrapper]:
    """Innermost first."""
    section = config.wrappers.to_dict()
    found = [
        AddedWrapper(name=x, arguments=section["own_arguments"].get(objects.short_name(x), {}))
        for x in section["own"]
    ]
    of_observations = [f"Observation{kind.title()}" for kind in section["observation_order"]]
    policys = config.network_factory.policy_obs_key
    for name in ("Pushes", "ActionDelay", *of_observations):
        switches = [key for key in _ARGUMENTS[name] if not _KEYS[key].only_with]
        if any(_KEYS[key].is_set(section[key]) for key in switches):
            arguments = {argument: section[key] for key, argument in _ARGUMENTS[name].items()}
            if name in of_observations and not arguments.get("keys"):
                arguments["keys"] = None if policys in ("", POLICY_KEY) else [policys]
            found.append(AddedWrapper(name=name, arguments=arguments))
    return found


def as_settings(wrappers: list[AddedWrapper]) -> Settings | None:
    """The dotted keys that give these sim-to-real wrappers. None if one of them comes twice."""
    names = [added["name"] for added in wrappers]
    if len(set(names)) < len(names):
        return None
    section = dict(pair for added in wrappers for pair in _keys_of(added))
    order = [x.removeprefix("Observation").lower() for x in names if x.startswith("Observation")]
    if order != [kind for kind in _ORDER if kind in order]:
        section["observation_order"] = (*order, *(kind for kind in _ORDER if kind not in order))
    return {f"wrappers.{name}": value for name, value in section.items()}


def _keys_of(added: AddedWrapper) -> Iterator[tuple[str, object]]:
    arguments = added["arguments"]
    for key, argument in _ARGUMENTS[added["name"]].items():
        value = arguments[argument]
        if isinstance(value, dict) and arguments["keys"]:  # Its levels, with the keys written out.
            bare = {selector: x for selector, x in value.items() if selector.startswith("[")}
            keyed = {k + selector: x for k in arguments["keys"] for selector, x in bare.items()}
            value = keyed | {selector: x for selector, x in value.items() if selector not in bare}
        if value is not None:
            yield key, value
