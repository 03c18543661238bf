import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from commands import error_of
from toys import Counter, faults_of, rollout

import surefoot
from surefoot.faults import records
from surefoot.faults.recipes import recipe_of


def test_a_bad_start_is_recorded_with_the_model_that_made_it(tmp_path):
    class Scaled(Counter):
        def __init__(self):
            self.mjx_model = {"mass": jnp.ones(())}

        def reset(self, rng):
            return super().reset(rng).replace(obs=jnp.sqrt(self.mjx_model["mass"])[None])

    def randomize(model, rng):
        return {"mass": jnp.ones(len(rng)).at[-1].set(-1)}, {"mass": 0}

    assert faults_of(Scaled(), tmp_path, randomization_fn=randomize, randomize="episode") == 1
    record = records.read_record(tmp_path / "fault-0000.npz")
    assert record.group("info/randomized") == {"mass": -1}


def test_two_recorders_share_their_folders_limit(tmp_path):
    envs = [surefoot.wrap(Counter(), record_faults=tmp_path) for _ in range(2)]
    for env in envs:
        rollout(env, jnp.full((2, 4, 1), jnp.nan))
        jax.effects_barrier()
    assert len(list(tmp_path.glob("*.npz"))) == 10


def test_nested_physics_settings_are_recorded_as_they_act():
    inner = surefoot.TunePhysics(surefoot.envs.load("BoxDrop", "jax"), iterations=1, substeps=2)
    outer = surefoot.TunePhysics(inner, iterations=8, ls_iterations=5, substeps=3)
    assert recipe_of(outer)["physics"] == {"iterations": 8, "ls_iterations": 5, "substeps": 6}


def test_bad_records_are_refused(tmp_path, capsys):
    faults_of(Counter(), tmp_path, action=jnp.nan)
    record = records.read_record(tmp_path / "fault-0000.npz")
    newer = records.write_record(
        tmp_path, dataclasses.replace(record.header, format_version=2), record.arrays
    )
    assert "Upgrade Surefoot" in error_of(["explain", newer], capsys)
    record.path.write_bytes(record.path.read_bytes()[:99])
    assert "not a whole fault record" in error_of(["explain", record.path], capsys)
    np.savez(newer, header=np.array([{}], object))
    assert "allow_pickle=False" in error_of(["explain", newer], capsys)
