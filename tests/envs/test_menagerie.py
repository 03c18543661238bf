"""Downloading Menagerie, with Playground's own code, from a small local repository."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from mujoco_playground._src import mjx_env

from surefoot import SurefootError, SurefootWarning
from surefoot.envs import assets, menagerie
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


def robot(named=None):
    return assets.build_with_assets(
        "Bot", lambda: (mjx_env.MENAGERIE_PATH / "mesh").read_text(), named
    )


def test_one_downloads_and_the_other_waits(folder, monkeypatch):
    clones, waiting = [], threading.Event()

    def clone(*arguments):
        clones.append(arguments)
        assert waiting.wait(60)
        CLONE(*arguments)
        assert not folder.exists()

    monkeypatch.setattr(mjx_env, "_clone_with_progress", clone)
    monkeypatch.setattr(menagerie, "_say", lambda text: "Waiting" in text and waiting.set())
    with ThreadPoolExecutor(2) as pool:  # Each opens the lock's file anew, as a process would.
        list(pool.map(menagerie.download, [folder] * 2, "ab"))
    assert robot() == "pinned" and len(clones) == 1


@pytest.mark.parametrize("left", ["an empty folder", "no checkout", "some files", "a partial"])
def test_a_half_finished_clone_is_replaced_and_nothing_is_lost(left, folder):
    target = folder.with_name(".partial-menagerie") if left == "a partial" else folder
    target.mkdir(parents=True)
    if left in ("no checkout", "a partial"):
        git(target, "clone", "--no-checkout", playground.MENAGERIE_URL, ".")
        (target / "mesh").write_text("half")
    elif left == "some files":
        (target / "mine").write_text("")
    assert robot() == "pinned"
    aside = folder.with_name("menagerie.incomplete-1")
    assert aside.exists() == (left in ("no checkout", "some files"))


def test_advice_names_the_pinned_commit(folder, monkeypatch):
    advice = f"git checkout {mjx_env.MENAGERIE_COMMIT_SHA}"
    with pytest.warns(SurefootWarning, match=advice):
        assert robot(playground.MENAGERIE_URL) == "newer"
    monkeypatch.setattr(playground, "MENAGERIE_URL", str(folder.with_name("gone")))
    with pytest.raises(SurefootError, match=f"Could not download.*{advice}"):
        robot()
    assert not folder.exists()
