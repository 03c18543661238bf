"""What a stored policy takes for granted of its env, and the one comparison with today's env.

An env states it with `policy_depends_on`, the config keys that give its actions and observations
their meaning, beside `archive` and `observation_terms`. For any other env, it is inferred as for
the ONNX metadata. By now, `envs/building.py` has set back whatever it could.
"""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Literal

from ml_collections import ConfigDict

from surefoot.core import nested
from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, SurefootWarning, suggest
from surefoot.core.nested import Settings
from surefoot.core.terms import POLICY_KEY
from surefoot.envs import building, objects
from surefoot.envs.building import Changes
from surefoot.runs.checkpoints import Checkpoint
from surefoot.train.transfer import Layout, Terms, require_same_terms
from surefoot.upstream import envs

Use = Literal["act", "resume", "init_from"]

# Each fact's key in the ONNX metadata, where the env does not state it.
_INFERRED = {
    "joints": "joint_names",
    "pose": "default_pose",
    "action_offset": "action_offset",
    "action_scale": "action_scale",
    "control_period": "control_period",
    "kp": "kp",
    "kv": "kv",
}
_OFFSET = "the offset of "
_SET_BY = {"control_period": ["ctrl_dt", "action_repeat"], "pose": ["pose", "default_pose"]}
# These change how the robot answers, and not what the policy's numbers mean.
_OF_THE_PLANT = ("robot", "kp", "kv")


@dataclasses.dataclass(frozen=True)
class Interface:
    """Of a single env.

    Attributes:
        env: with the config's wrappers.
        config: from which it was built.
        layout: of its observation.
        describe: gives its ONNX metadata, which takes a compilation.
        is_handed_over: whether it is a program's own object.
    """

    env: Env
    config: ConfigDict
    layout: Layout
    describe: Callable[[], Settings]
    is_handed_over: bool

    def require_fit(self, checkpoint: Checkpoint, use: Use) -> None:
        """Refuses what would make the policy act otherwise, and names any other difference."""
        observations: Collection[str] = self.layout.terms
        if use == "act":
            policys = self.config.network_factory.policy_obs_key
            observations = [policys if isinstance(self.layout.shapes, Mapping) else POLICY_KEY]
        if use != "init_from":  # That carries the networks over to the new terms.
            require_same_terms(checkpoint, self.layout, observations)
        if checkpoint.saved_by != "surefoot":
            return

        before, now = self._stored(checkpoint, use), self._present(checkpoint)
        before |= _offsets(checkpoint.header.observation_terms, observations)
        now |= _offsets(self.layout.terms, observations)
        if use == "init_from":  # A scan may come or go, but its weights fit only their own points.
            now.pop("terrain.scan", None)
            if not (_has_scan(before) and _has_scan(now)):
                now.pop("terrain.scan_size", None)
        changes = {
            name: (before[name], value)
            for name, value in now.items()
            if name in before and not nested.is_close(before[name], value)
        }
        refused = {k: x for k, x in changes.items() if not self._may_differ(checkpoint, use, k, x)}
        if refused:
            raise SurefootError(self._refusal(checkpoint, refused))
        if changes:
            message = f"The env has changed since {checkpoint.path}: {building.listed(changes)}."
            warnings.warn(message, SurefootWarning, stacklevel=1)

    @property
    def _stated_keys(self) -> Collection[str]:
        return building.policy_keys(self.env)

    def _present(self, checkpoint: Checkpoint) -> Settings:
        settings = building.settings_of(self.env)
        facts = {}
        if "joints" not in self._stated_keys and _inferred(checkpoint.header.deployment):
            facts = _inferred(self.describe())
        for key in self._stated_keys:
            if key not in settings:
                raise SurefootError(
                    f"policy_depends_on names {key!r}, which is no key of the env's config. "
                    + suggest(key, settings)
                )
            facts[key] = settings[key]
        if archive := envs.description_of(self.env).archive:
            facts["robot"] = archive.name
        return facts | {"action_repeat": self.config.action_repeat}

    def _stored(self, checkpoint: Checkpoint, use: Use) -> Settings:
        header = checkpoint.header
        role = "eval_env" if use == "act" and self.config.eval_env else "env"
        recorded = header.snapshots.get(role, header.snapshots.get("env", {}))
        facts = _inferred(header.deployment)
        facts |= {k: x for k, x in recorded.get("settings", {}).items() if k in self._stated_keys}
        facts |= {"robot": recorded.get("robot"), "action_repeat": header.config["action_repeat"]}
        return {name: x for name, x in facts.items() if x is not None}

    def _may_differ(
        self, checkpoint: Checkpoint, use: Use, name: str, change: tuple[object, object]
    ) -> bool:
        if name in _OF_THE_PLANT:
            return True
        if name == "joints":  # Others may take their places, if the user has said which.
            is_said = name not in self._stated_keys or name in self.config.env_overrides
            return is_said and not _moves_a_joint(*change)
        if use == "init_from" or name in self._stated_keys:
            return False
        return self._is_asked_for(checkpoint, use, name)

    def _is_asked_for(self, checkpoint: Checkpoint, use: Use, name: str) -> bool:
        """Whether the difference follows from the user's settings, and not from an edit."""
        config, stored = self.config.to_dict(), checkpoint.header.config
        env_name = (use == "act" and config["eval_env"]) or config["env"]
        is_another = objects.short_name(env_name) != objects.short_name(stored["env"])
        ours, theirs = (
            nested.flatten(x.get("env_overrides", {})) | {"action_repeat": x["action_repeat"]}
            for x in (config, stored)
        )
        changed = {k for k in ours | theirs if not nested.is_close(ours.get(k), theirs.get(k))}
        if (is_another and not self.is_handed_over) or changed & set(_SET_BY.get(name, [name])):
            return True
        is_edited = building.changed_sources(checkpoint.header.snapshots.get("env", {}), self.env)
        return bool(changed or self.is_handed_over) and not is_edited

    def _refusal(self, checkpoint: Checkpoint, refused: Changes) -> str:
        # A term's offset follows from the rest.
        refused = {k: x for k, x in refused.items() if not k.startswith(_OFFSET)} or refused
        flags = [
            f"env_overrides.{name}={_typed(old)}"
            for name, (old, _) in refused.items()
            if name in self._stated_keys
        ]
        fix = f"Set {' '.join(flags)}" if flags else "Give the env what it had then"
        return (
            f"The policy in {checkpoint.path} would not act as it was trained to: "
            f"{building.listed(refused)}. {fix}, or train a new one."
        )


def _inferred(metadata: Settings | None) -> Settings:
    return {name: metadata[key] for name, key in _INFERRED.items() if metadata and key in metadata}


def _has_scan(settings: Settings) -> bool:
    return all(settings.get("terrain.scan_size", [0]))


def _offsets(terms: Terms, observations: Collection[str]) -> Settings:
    return {
        _OFFSET + term["name"]: term["offset"]
        for key in observations
        for term in terms.get(key, ())
    }


def _moves_a_joint(before: object, now: object) -> bool:
    """Whether a name that both lists have is in another place. An unnamed joint has None."""
    old, new = (list(x) if isinstance(x, list | tuple) else [x] for x in (before, now))
    return any(name and name in new and old.index(name) != new.index(name) for name in old)


def _typed(value: object) -> str:
    """As on the command line."""
    if isinstance(value, list | tuple):
        texts = [_typed(item) for item in value]
        return texts[0] if len(set(texts)) == 1 else ",".join(texts)
    return f"{value:g}" if isinstance(value, float) else str(value)
