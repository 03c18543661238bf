import codecs
import json

import jax.monitoring
import pytest
from commands import ROOT, SLIDER, error_of
from hypothesis import given
from hypothesis import strategies as st

import surefoot
from surefoot.config import resolution as configs
from surefoot.config.sources import read_source, split_overrides
from surefoot.train.supervisor import Schedule


def resolved(source, *flags, algorithm="ppo"):
    return configs.resolve(algorithm, read_source(str(source)) | split_overrides(list(flags))[0])


def test_an_envs_name_brings_playgrounds_tuned_settings():
    config = resolved("Go1JoystickFlatTerrain")
    assert (config.num_envs, config.discounting) == (8192, 0.97)
    assert config.network_factory.value_obs_key == "privileged_state"
    assert config.randomization == "episode"
    assert config.impl == ("warp" if jax.default_backend() == "gpu" else "jax")
    assert resolved("CheetahRun").randomization == "off"


def test_every_env_and_every_shipped_config_resolves():
    for name in surefoot.envs.catalogue():
        assert resolved(name).env == name
    for path in (ROOT / "configs").glob("*.py"):
        algorithm = path.stem.rpartition("_")[2]
        assert resolved(path, algorithm=algorithm) == resolved(path.stem, algorithm=algorithm)


def test_overrides_take_their_keys_types():
    config = resolved(
        ROOT / "configs/cartpole_ppo.py",
        *("--config.seed", "3", "--config.num_timesteps=1e6", "--noconfig.stagger"),
        *(
            "--config.keep=level,goal",
            "--config.max_grad_norm=None",
            "--config.log.wandb_project=2024",
        ),
        "--config.network_factory.policy_hidden_layer_sizes=(8, 8)",
        "--config.env_overrides.reward_config.scales.pose=0.5",
    )
    assert (config.seed, config.num_timesteps, config.stagger) == (3, 10**6, False)
    assert (config.keep, config.max_grad_norm) == (("level", "goal"), None)
    assert config.log.wandb_project == "2024"
    assert config.network_factory.policy_hidden_layer_sizes == (8, 8)
    assert config.env_overrides.reward_config.scales.pose == 0.5


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--config CartpoleBalanse", "Did you mean 'CartpoleBalance'"),
        (f"--config {ROOT}/configs/cartpole_pop.py", "cartpole_ppo.py'?"),
        ("--config cartpole_ppo --config.sede=3", "Did you mean 'seed'"),
        ("--config cartpole_ppo --config.max_share=1", "Did you mean 'faults.max_share'"),
        ("--config cartpole_ppo --config.seed=many", "seed must be a whole number"),
        ("--config cartpole_ppo --config.num_envs=0", "num_envs must be"),
        ("--config cartpole_ppo --config.discounting=2", "from 0 to 1"),
        ("--config cartpole_ppo --config.impl=wrap", "Did you mean 'warp'"),
        ("--config cartpole_ppo --config.num_envs=250", "num_envs=256 or batch_size=125"),
        ("--config cartpole_ppo --config.randomization=once", "has no randomizer"),
        ("--config cartpole_ppo --config.env_overrides.simdt=1", "Did you mean 'sim_dt'"),
        ("--config cartpole_ppo --config.env_overrides.vision=true", "not supported"),
        ("--config cartpole_ppo --resum", "Did you mean '--resume'"),
        ("--config cartpole_ppo --coordinator localhost:1", "go together"),
        ("--config missing.py:Env", "There is no file missing.py"),
        (f"--config {SLIDER}s", "Did you mean 'Slider'"),
        (f"--config {SLIDER} --config.env_overrides.defekt=1", "Did you mean 'defect'"),
        (f"--config {SLIDER} --config.bootstrap_on_timeout", 'needs info["time_out"]'),
        ("", "Give --config"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_compiles(flags, expected, tmp_path, capsys):
    compiles = []

    def listener(event, *_, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        line = error_of(["ppo", *flags.split(), "--out", tmp_path / "run"], capsys)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert expected in line
    assert not compiles and not (tmp_path / "run").exists()


def test_impossible_backends_are_refused():
    with pytest.raises(surefoot.SurefootError, match="float32 only"):
        resolved("cartpole_ppo", "--config.impl=warp", "--config.precision=float64")
    with pytest.raises(surefoot.SurefootError, match='Use impl="jax"'):
        resolved("CartpoleBalance", "--config.impl=warp", algorithm="apg")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_json_as_windows_saves_it(encode, tmp_path):
    config = resolved("cartpole_ppo", "--config.assets=Müller")
    text = json.dumps(config.to_dict(), indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(encode(text))
    assert resolved(tmp_path / "config.json") == config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"env": "BoxDrop",\n"seed": 1,\n}', r"line \d, is not valid JSON"),
        (r'{"env": "BoxDrop", "init_from": "C:\runs\new"}', "single backslash"),
        ('{"env": "BoxDrop", "seed": 1, "seed": 2}', "'seed' twice"),
        ('{"env": "BoxDrop", "format_version": 99}', "Upgrade Surefoot"),
        ('{"env": "BoxDrop", "algorithm": "apg"}', "surefoot apg"),
    ],
)
def test_broken_json_is_explained(text, expected, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(surefoot.SurefootError, match=expected):
        resolved(tmp_path / "config.json")


@given(st.integers(1, 3000), st.integers(1, 50), st.integers(1, 12))
def test_a_schedule_reaches_the_total_and_ends_on_an_evaluation(total, per_update, num_evals):
    schedule = Schedule(0, total, per_update, num_evals)
    steps = [schedule.steps_per_epoch * i for i in range(schedule.epochs + 1)]
    assert steps[-2] < total <= steps[-1]
    assert schedule.evaluates_at(steps[-1])
    assert sum(map(schedule.evaluates_at, steps)) == min(num_evals, len(steps))
