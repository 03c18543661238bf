import dataclasses
import io
import shutil
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import ROOT, error_of
from planted import Rig
from toys import Counter, faults_of, physics_skipped, rollout

import surefoot
from surefoot.core.trees import map_named, named_leaves
from surefoot.faults import records
from surefoot.faults.env_spec import spec_of

RELEASED = ROOT / "tests/fixtures/run_v1/faults"


@pytest.mark.parametrize("folder", [RELEASED, ROOT / "tests/fixtures/faults_v2"], ids=["1", "2"])
@physics_skipped()
def test_each_stored_format_replays(folder, tmp_path):
    report = surefoot.explain(shutil.copytree(folder, tmp_path / "faults"))
    assert report.reproduced and report.origin.file.endswith("inject.py")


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


def test_a_record_holds_the_controls_that_a_motor_has_yet_to_get(tmp_path):
    rig = Rig("""<worldbody><body><joint name="j" type="slide"/><geom size=".1"/></body></worldbody>
      <actuator><motor joint="j" delay=".01" nsample="8"/></actuator>""")
    env = surefoot.wrap(rig, impl="c", record_faults=tmp_path)
    _, pending = rollout(
        env, jnp.array([0.25, 0.5, jnp.nan])[:, None, None], view=lambda x: x.data.history[0]
    )
    jax.effects_barrier()
    recorded = records.read_record(tmp_path / "fault-0000.npz").arrays["physics/history"]
    assert 0.5 in recorded and recorded.tolist() == pending[1].tolist()


def test_two_recorders_share_their_folders_limit(tmp_path):
    envs = [surefoot.wrap(Counter(), record_faults=tmp_path) for _ in range(2)]
    for env in envs:
        rollout(env, jnp.full((2, 4, 1), jnp.nan))
        jax.effects_barrier()
    assert len(list(tmp_path.glob("*.npz"))) == 10


def test_nested_physics_settings_are_recorded_as_they_act():
    inner = surefoot.TunePhysics(surefoot.envs.load("BoxDrop", "jax"), iterations=1, substeps=2)
    outer = surefoot.TunePhysics(inner, iterations=8, ls_iterations=5, substeps=3)
    assert spec_of(outer)["physics"] == {"iterations": 8, "ls_iterations": 5, "substeps": 6}


def test_bad_records_are_refused(tmp_path, capsys):
    faults_of(Counter(), tmp_path, action=jnp.nan)
    record = records.read_record(tmp_path / "fault-0000.npz")
    newer = records.write_record(
        tmp_path, dataclasses.replace(record.header, format_version=3), record.arrays
    )
    assert "Upgrade Surefoot" in error_of(["explain", newer], capsys)
    record.path.write_bytes(record.path.read_bytes()[:99])
    assert "not a whole fault record" in error_of(["explain", record.path], capsys)
    np.savez(newer, header=np.array([{}], object))
    assert "allow_pickle=False" in error_of(["explain", newer], capsys)


class Hoarder(Counter):
    """Its reward is NaN only if every one of these entries has its own value of the third step."""

    RATES = (1, 2, 3, 1, -1)

    def reset(self, rng):
        state = super().reset(rng)
        state.info["hoard"] = {
            "a": {"b": jnp.zeros(2)},
            "a/b": jnp.zeros(()),
            "brain": jnp.zeros((), jnp.bfloat16),
            "eighth": jnp.zeros((), jnp.float8_e5m2),
            "small": jnp.zeros((), jnp.int8),
        }
        return state

    def step(self, state, action):
        leaves, structure = jax.tree.flatten(state.info["hoard"])
        pairs = list(zip(leaves, self.RATES, strict=True))
        due = jnp.stack([(x == 2 * rate).all() for x, rate in pairs]).all()
        state.info["hoard"] = structure.unflatten(x + rate for x, rate in pairs)
        return super().step(state, action).replace(reward=jnp.sqrt(1.0 - 2 * due))


def test_narrow_types_and_names_that_read_alike_replay(tmp_path):
    assert faults_of(Hoarder(), tmp_path)
    report = surefoot.explain(tmp_path, Hoarder())
    assert report.reproduced and "jnp.sqrt(1.0 - 2 * due)" in report.origin.code

    record = records.read_record(report.record)  # As 0.1.0 wrote a bfloat16: as bare bytes.
    bare = record.arrays["info/hoard/brain"].astype(jnp.bfloat16).view("V2")
    older = records.write_record(
        tmp_path, record.header, record.arrays | {"info/hoard/brain": bare}
    )
    assert surefoot.explain(older, Hoarder()).reproduced


def test_every_leaf_has_its_own_name_and_a_plain_one_where_it_can():
    tree = {"a": {"b": 1, "c": [2]}, "a/b": 3, "a/b~": 4, "a/c/0": 5, "reward/effort": 6}
    named = named_leaves(tree)
    assert list(named.values()) == jax.tree.leaves(tree)
    assert [named[x] for x in ("a/b", "a/b~", "a/c/0", "reward/effort")] == [3, 4, 5, 6]
    assert map_named(lambda name, _: named[name], tree) == tree


def test_no_flipped_byte_changes_what_a_record_says(tmp_path):
    released = records.read_record(RELEASED / "fault-0000.npz")
    few = {name: released.arrays[name] for name in ("info/start_key", "action", "physics/qpos")}
    path = records.write_record(tmp_path, released.header, few)
    whole, refused = path.read_bytes(), 0
    for index in range(len(whole)):
        for bits in (0xFF, 1 << index % 8):
            path.write_bytes(whole[:index] + bytes([whole[index] ^ bits]) + whole[index + 1 :])
            try:
                record = records.read_record(path)
            except surefoot.SurefootError as error:
                refused += "is not a whole fault record" in str(error)
            else:  # A date, say.
                assert record.header == released.header
                np.testing.assert_equal(record.arrays, few)
    assert refused > 1.5 * len(whole)


@pytest.mark.parametrize("shape", [(10**12,), (2**27,)])
def test_a_declared_shape_is_held_to_the_bytes(shape, tmp_path, capsys):
    path = shutil.copy(RELEASED / "fault-0000.npz", tmp_path)
    member = io.BytesIO()
    declared = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(member, declared)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("info/large.npy", member.getvalue())
    assert "not a whole fault record" in error_of(["explain", path], capsys)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fault": "qvel"}, "fault must be a whole number"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"settings": {"action_repeat": 10**12}}, "the limit is 100,000"),
        ({"settings": {"bounds": {"speed": 1}}}, "speed"),
        ({"recipe": {}}, "it lacks env"),
        ({"versions": []}, "list"),
        ({"model": "../model.mjb.gz"}, "beside it"),
    ],
)
def test_a_header_that_makes_no_sense_is_refused(change, cause, tmp_path):
    record = records.read_record(RELEASED / "fault-0000.npz")
    header = dataclasses.replace(record.header, **change)
    with pytest.raises(surefoot.SurefootError, match=f"not a whole fault record.*{cause}"):
        records.read_record(records.write_record(tmp_path, header, record.arrays))


def test_a_record_or_a_model_that_is_too_large_or_damaged_is_refused(tmp_path, monkeypatch):
    record = records.read_record(shutil.copy(RELEASED / "fault-0000.npz", tmp_path))
    whole = (RELEASED / record.header.model).read_bytes()
    for index in (12, len(whole) // 2):
        damaged = whole[:index] + bytes([whole[index] ^ 0xFF]) + whole[index + 1 :]
        (tmp_path / record.header.model).write_bytes(damaged)
        with pytest.raises(surefoot.SurefootError, match="Cannot load"):
            record.saved_model()
    monkeypatch.setattr(records, "MAX_BYTES", 1000)
    with pytest.raises(surefoot.SurefootError, match="the limit is 1,000"):
        records.read_record(record.path)
