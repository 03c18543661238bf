"""Puts the robot that a run keeps in the place of the XML that it was trained on."""

from pathlib import Path

from surefoot.core.env import without
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.faults.env_spec import EnvSpec
from surefoot.robots import archives

_DERIVED = ("ctrl_dt", "action_scale", "gait.frequency")
_OF_THE_SCAN = ("terrain.scan", "terrain.scan_size")


def of_checkpoint(recorded: EnvSpec, run: Path, named_xml: object = None) -> EnvSpec:
    """With the robot's path for its name. If the user names the run's XML again, that is meant."""
    if "robot" not in recorded:
        return recorded
    if not archives.PACKED.fullmatch(str(recorded["robot"])):
        raise SurefootError(f"A checkpoint of {run} is damaged: its robot is no robot-*.mjz.")
    found = recorded | EnvSpec(robot=str(run / recorded["robot"]))
    if named_xml is not None and Path(str(named_xml)).expanduser().is_file():
        # The XML is then another file than the run's, and is left to the user's overrides.
        found["overrides"] = recorded["overrides"] | {"xml": found["robot"]}
    return found


def of_record(recorded: EnvSpec, run: Path) -> EnvSpec:
    """A fault record need not be in a run. An older one does not name its robot."""
    name = recorded.get("robot") or ("xml" in recorded.get("settings", {}) and only_one_in(run))
    if name and (run / name).is_file():
        return of_checkpoint(recorded | EnvSpec(robot=name), run)
    return EnvSpec(**without(recorded, ["robot"]))  # type: ignore[typeddict-item]


def for_another_env(recorded: EnvSpec | None, spec: EnvSpec) -> EnvSpec | None:
    """One with the run's `xml`, such as a subclass, gets its robot and its policy's settings."""
    if not (recorded and "robot" in recorded and "xml" in spec["overrides"]):
        return None
    robot = EnvSpec(env=spec["env"], overrides=recorded["overrides"], robot=recorded["robot"])
    return of_policy(recorded, spec, _DERIVED + _OF_THE_SCAN) | robot


def of_policy(recorded: EnvSpec, spec: EnvSpec, keys: tuple[str, ...] = _DERIVED) -> EnvSpec:
    """Another env's, with just what the policy depends on and a release may derive otherwise."""
    settings = recorded.get("settings", {}) if "robot" in recorded else {}
    kept = {key: x for key, x in settings.items() if key in keys}
    return EnvSpec(env=spec["env"], overrides=spec["overrides"], settings=kept)


def only_one_in(run: Path) -> str | None:
    names = [path.name for path in run.glob("robot-*.mjz") if archives.PACKED.fullmatch(path.name)]
    return names[0] if len(names) == 1 else None


def in_overrides(recorded: EnvSpec, overrides: Settings) -> Settings:
    """Unless they name another XML. `recorded` is from one of the functions above."""
    is_runs_own = "robot" in recorded and overrides.get("xml") == recorded["overrides"].get("xml")
    return overrides | {"xml": recorded["robot"]} if is_runs_own else overrides
