import json

import jax
import pytest

from surefoot.cli import main
from surefoot.core import storage
from surefoot.diagnose import doctor
from surefoot.diagnose.findings import Report


@pytest.mark.slow
def test_doctor_passes_here_and_fails_on_a_flag_that_kills_xla(monkeypatch, capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["jax"] == jax.__version__
    assert report["devices"][0]["kind"] == jax.devices()[0].device_kind
    assert report["repairs"]["jax.device_put_replicated, for Brax's trainers"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag=1")
    assert main(["doctor"]) == 1
    assert "xla_no_such_flag=1 Remove it" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changed", "plugin", "driver", "ok", "expected"),
    [
        ({}, None, "580.1", True, "pip install 'jax[cuda13]'"),
        ({}, "0.4.1", "580.1", False, "but jaxlib is"),
        ({}, jax.__version__, "550.2", False, "needs driver 580"),
        ({"mujoco-mjx": "3.2.0"}, None, None, False, "pip install 'mujoco-mjx>=4.2,<4.3'"),
        ({"brax": "0.15.0"}, None, None, True, "0.15.0 is newer than Surefoot supports"),
        ({"brax": None}, None, None, False, "missing"),
    ],
)
def test_mismatches_come_with_their_fix(changed, plugin, driver, ok, expected):
    report = Report()
    plugins = {"13": plugin} if plugin else {}
    doctor.check_versions(report, storage.versions() | changed, plugins, driver)
    assert report.ok == ok and expected in str(report)
