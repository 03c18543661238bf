"""The `wrappers` section of a config, and the wrappers that it stands for."""

from collections.abc import Collection, Iterator

from ml_collections import ConfigDict

from surefoot.config.schema import COUNT, NON_NEGATIVE, Key
from surefoot.core import nested
from surefoot.core.errors import SurefootError, suggest
from surefoot.core.nested import Settings
from surefoot.core.recipe import AddedWrapper
from surefoot.envs import objects, user_files
from surefoot.wrappers import sim_to_real

_ORDER = ("delay", "noise", "history")
_DRAWN = "Two numbers, as in 0,3, are the least and the most,"
_KEYS = {
    "action_delay": Key((0,), f"In env steps. {_DRAWN} drawn for each episode.", NON_NEGATIVE),
    "observation_delay": Key((0,), "The same for the policy's observation.", NON_NEGATIVE),
    "observation_delay_keys": Key((), "The entries to delay, in place of the policy's."),
    "observation_noise": Key(
        {},
        "A standard deviation for the policy's observation. KEY chooses an entry or a slice, as "
        "in state[3:6].",
        without_key=sim_to_real.WHOLE,
    ),
    "observation_bias": Key(
        {},
        "The same for an offset of up to this much, for an episode.",
        without_key=sim_to_real.WHOLE,
    ),
    "observation_history": Key(
        1, "The policy reads this many observations, oldest first.", COUNT, shapes_policy=True
    ),
    "observation_history_keys": Key(
        (), "The entries to stack, in place of the policy's.", shapes_policy=True
    ),
    "observation_order": Key(_ORDER, "Of those three, innermost first.", _ORDER),
    "push_strength": Key((0.0,), f"In m/s. {_DRAWN} drawn for each push.", NON_NEGATIVE),
    "push_interval": Key(sim_to_real.INTERVAL, "The env steps between pushes.", COUNT),
    "push_body": Key(None, "The first that has a joint by default.", kind=str),
    "own": Key((), "Your wrappers, innermost first, each as path/to/file.py:Class."),
    "own_arguments": Key({}, "Their arguments, as in wrappers.own_arguments.Class.gain=2."),
}
KEYS = {f"wrappers.{name}": key for name, key in _KEYS.items()}
_ONLY_WITH = {
    "observation_delay_keys": "observation_delay",
    "observation_history_keys": "observation_history",
    "push_interval": "push_strength",
    "push_body": "push_strength",
}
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
    section.own = tuple(map(user_files.absolute_name, section.own))
    names = [objects.short_name(name) for name in section.own]
    for name, arguments in section.own_arguments.items():
        if name not in names or not isinstance(arguments, ConfigDict):
            raise SurefootError(
                f"wrappers.own_arguments.{name} must be a class in wrappers.own, followed by one "
                f"of its arguments. {suggest(name, names)}"
            )


def refuse_idle(config: ConfigDict, changed: Collection[str] | None = None) -> None:
    """Of an evaluation's `changed` keys, one may turn its wrapper off, as a sweep's first does."""
    for name, needed in _ONLY_WITH.items():
        is_judged = changed is None or (
            f"wrappers.{name}" in changed and f"wrappers.{needed}" not in changed
        )
        if is_judged and _is_set(config, name) and not _is_set(config, needed):
            raise SurefootError(f"wrappers.{name} does nothing until wrappers.{needed} is set.")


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
        if any(_is_set(config, key) for key in _ARGUMENTS[name] if key not in _ONLY_WITH):
            arguments = {argument: section[key] for key, argument in _ARGUMENTS[name].items()}
            if name in of_observations and not arguments.get("keys"):
                arguments["keys"] = None if policys in ("", sim_to_real.POLICY_KEY) else [policys]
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


def _is_set(config: ConfigDict, name: str) -> bool:
    value, default = config.wrappers[name], _KEYS[name].default
    if isinstance(value, ConfigDict):
        return bool(nested.flatten(value))
    return any(value) if default in ((0,), (0.0,)) else value != default
