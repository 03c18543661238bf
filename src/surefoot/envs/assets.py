"""The robots' meshes: downloaded, from the user's folder, or stand-ins."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from mujoco_playground import MjxEnv

from surefoot.core.errors import SurefootError, SurefootWarning, one_line
from surefoot.envs import menagerie, stand_ins
from surefoot.envs.stand_ins import require_visual_only
from surefoot.upstream import envs, playground

_NOT_FOUND = re.compile("Error opening file|could not open|resource not found", re.IGNORECASE)


class _LacksAssets(SurefootError):
    pass


def robot_with_placeholders(name: str) -> str | None:
    """Returns the robot of an env whose meshes are known to be visual only."""
    registered = playground.registrations().get(name)
    robot = playground.robot_of(registered.cls) if registered else None
    return robot.partition(".")[2] if robot in stand_ins.ROBOTS else None


def build_variant(
    name: str,
    robot: str | None,
    build: Callable[[], MjxEnv],
    placeholder_meshes: bool,
    folder: str | os.PathLike | None,
) -> MjxEnv:
    """Builds a user's env, which may use a robot's assets or bring its own."""
    if placeholder_meshes:
        return _on_stand_ins(name, robot, build)
    if folder is None:
        try:
            return build()
        except (FileNotFoundError, ValueError) as error:
            if robot is None or not _is_missing_file(error):
                raise
    return build_with_assets(name, build, folder)


def for_looking_up(robot: str | None, folder: str | None) -> AbstractContextManager[None]:
    """Lets a randomizer load its robot again, as the hands' do to find bodies by name."""
    if folder is not None:
        return playground.menagerie_at(Path(folder).expanduser().absolute())
    known = stand_ins.ROBOTS.get(robot or "")
    if known is None or (playground.menagerie_folder() / known.folder).is_dir():
        return contextlib.nullcontext()
    return stand_ins.in_place()


def build_with_assets(
    name: str, build: Callable[[], MjxEnv], folder: str | os.PathLike | None
) -> MjxEnv:
    """Builds a robot on Menagerie's real assets, which are downloaded unless `folder` has them."""
    if folder is not None:
        return _build_from(Path(folder).expanduser(), name, build)
    path = playground.menagerie_folder()
    if not menagerie.is_unfinished(path):
        try:
            return _build_from(path, name, build)
        except _LacksAssets:
            if menagerie.is_pinned(path):
                raise
    try:
        menagerie.download(path, name)
    except playground.DOWNLOAD_ERRORS as error:
        message = f"Could not download MuJoCo Menagerie ({one_line(error)}). {_ways_out()}"
        raise SurefootError(message) from error
    return _build_from(path, name, build)


def _build_from(path: Path, name: str, build: Callable[[], MjxEnv]) -> MjxEnv:
    if not path.is_dir():
        raise SurefootError(f"The assets folder {path} does not exist. {_ways_out()}")
    try:
        with playground.menagerie_at(path.absolute()):
            env = build()
    except (FileNotFoundError, ValueError) as error:
        if not _is_missing_file(error):
            raise
        message = f"{path} lacks assets that {name} needs ({one_line(error)}). {_ways_out()}"
        raise _LacksAssets(message) from error
    if menagerie.commit_of(path) not in (None, pinned := playground.menagerie_commit()):
        warnings.warn(
            f"{path} is not at the commit of Menagerie that Playground pins, so the robot may "
            f"differ. Run `git checkout {pinned}` there.",
            SurefootWarning,
            stacklevel=1,
        )
    return env


def _is_missing_file(error: Exception) -> bool:
    """MuJoCo raises a ValueError for one, as for any other mistake in an XML."""
    is_mujocos = not isinstance(error, SurefootError) and bool(_NOT_FOUND.search(str(error)))
    return isinstance(error, FileNotFoundError) or is_mujocos


def _ways_out() -> str:
    return (
        f"Clone {playground.MENAGERIE_URL}, run `git checkout {playground.menagerie_commit()}` in "
        "it, and name that folder as `assets`; most robots also load with placeholder_meshes=True."
    )


def build_with_placeholders(name: str, build: Callable[[], MjxEnv]) -> MjxEnv:
    """Builds a robot with a tetrahedron for each mesh, and checks that physics ignores them."""
    return _on_stand_ins(name, playground.robot_of(playground.registrations()[name].cls), build)


def _on_stand_ins(name: str, robot: str | None, build: Callable[[], MjxEnv]) -> MjxEnv:
    if robot in stand_ins.WHY_NOT:
        raise SurefootError(
            f"{name} cannot load with placeholder_meshes: {stand_ins.WHY_NOT[robot]}. Turn it off "
            "to download the real assets, or name their folder as `assets`."
        )
    with stand_ins.in_place():
        env = build()
    model = envs.mj_model_of(env)
    if model is None or not model.nmesh:
        return env
    with stand_ins.in_place(scale=3):
        other = envs.mj_model_of(build())
    if stand_ins.are_used(model, other):
        require_visual_only(model, other)
        if envs.config_of(env).get("vision"):
            raise SurefootError(
                f"With vision=True, the policy would see the placeholder meshes of {name}. Use "
                "the real assets."
            )
        warnings.warn(
            f"{name} is using placeholder meshes. The physics is exact, and a video shows the "
            "collision shapes.",
            SurefootWarning,
            stacklevel=1,
        )
    return env
