"""Placeholder meshes, and Menagerie, which is cloned here from a small local repository."""

import shutil
import subprocess

import mujoco
import pytest
from mujoco_playground._src import mjx_env
from mujoco_playground._src.locomotion.go1 import joystick

from surefoot import SurefootError, SurefootWarning
from surefoot.envs import load
from surefoot.upstream import playground

CLONE = mjx_env._clone_with_progress


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", "-C", folder, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def folder(tmp_path, monkeypatch, no_downloads):
    """Where the clone goes. Playground pins the first of the origin's two commits."""
    origin = tmp_path / "origin"
    git(tmp_path, "init", origin)
    for version in ("pinned", "newer"):
        (origin / "mesh").write_text(version)
        git(origin, "add", "mesh")
        git(origin, "commit", "-m", version)
    monkeypatch.setattr(playground, "MENAGERIE_URL", str(origin))
    monkeypatch.setattr(mjx_env, "MENAGERIE_COMMIT_SHA", git(origin, "rev-parse", "HEAD~"))
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "deps/menagerie")
    monkeypatch.setattr(mjx_env, "_clone_with_progress", CLONE)
    return tmp_path / "deps/menagerie"


class Bot(joystick.Joystick):
    def __init__(self):
        self.mesh = (mjx_env.MENAGERIE_PATH / "mesh").read_text()
        self._mj_model = self._mjx_model = None


def robot(assets=None):
    return load(Bot, assets=assets).mesh


@pytest.mark.parametrize("is_there", [False, True])
def test_the_first_robot_announces_a_download(is_there, folder, capsys):
    if is_there:
        folder.mkdir(parents=True)
    assert robot() == robot() == "pinned"
    assert capsys.readouterr().err.count("downloading it") == 1


def test_two_processes_may_download_at_once(folder, monkeypatch):
    def overtaken(*arguments):
        CLONE(*arguments)
        assert not folder.exists()
        monkeypatch.setattr(mjx_env, "_clone_with_progress", CLONE)
        assert robot() == "pinned"

    monkeypatch.setattr(mjx_env, "_clone_with_progress", overtaken)
    assert robot() == "pinned" and list(folder.parent.iterdir()) == [folder]


def test_a_half_finished_clone_is_named_and_nothing_is_lost(folder):
    folder.mkdir(parents=True)
    (folder / "mine").touch()
    with pytest.raises(SurefootError, match=r"lacks assets.*delete it"):
        robot()
    assert (folder / "mine").exists()


def test_advice_names_the_pinned_commit(folder, monkeypatch):
    advice = f"git checkout {mjx_env.MENAGERIE_COMMIT_SHA}"
    with pytest.warns(SurefootWarning, match=advice):
        assert robot(playground.MENAGERIE_URL) == "newer"
    monkeypatch.setattr(playground, "MENAGERIE_URL", str(folder.with_name("gone")))
    with pytest.raises(SurefootError, match=f"Could not download.*{advice}.*placeholder_meshes"):
        robot()
    assert not folder.exists()


def test_a_real_robot_takes_its_meshes_from_a_named_folder(tmp_path):
    class Copying(joystick.Joystick):
        def __init__(self):
            meshes = mjx_env.MENAGERIE_PATH / "unitree_go1"
            shutil.copytree(meshes, clone / "unitree_go1", dirs_exist_ok=True)
            self._mj_model = self._mjx_model = None

    (clone := tmp_path / "clone[1]").mkdir()  # Playground globs the whole path.
    with pytest.raises(SurefootError, match="lacks assets"):
        load("Go1Getup", "jax", assets=clone)
    load(Copying, placeholder_meshes=True)
    assert load("Go1Getup", "jax", assets=clone).action_size == 12
    with pytest.raises(SurefootError, match="its XML is in Menagerie"):
        load("PandaPickCube", placeholder_meshes=True)


@pytest.mark.parametrize("role", ['contype="1" density="0"', 'contype="0" conaffinity="0"'])
def test_meshes_that_collide_or_weigh_are_no_placeholders(role):
    class Meshed:
        def __init__(self):
            mesh = f'<mesh name="m" file="{mjx_env.MENAGERIE_PATH}/unitree_go1/assets/trunk.stl"/>'
            body = f'<body><freejoint/><geom size="1"/><geom type="mesh" mesh="m" {role}/></body>'
            xml = f"<mujoco><asset>{mesh}</asset><worldbody>{body}</worldbody></mujoco>"
            self.mj_model = mujoco.MjModel.from_xml_string(xml)

    with pytest.raises(SurefootError, match="geom 1" if "density" in role else "body_mass"):
        load(Meshed, placeholder_meshes=True)


def test_a_constructors_own_error_is_not_taken_for_a_missing_mesh():
    class Failing(joystick.Joystick):
        def __init__(self):
            raise ValueError("unknown gait profile")

    with pytest.raises(SurefootError, match=r"ValueError: unknown gait profile$"):
        load(Failing)
