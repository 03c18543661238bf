"""What a user's subclass of one of Playground's envs inherits."""

import pytest
from commands import first_lines
from mujoco_playground import registry
from toys import physics_skipped

import surefoot
from surefoot import algorithms
from surefoot.envs.objects import NO_OBJECTS, Objects

pytestmark = pytest.mark.filterwarnings("ignore:.*placeholder meshes")
FLAT, ROUGH = "Go1JoystickFlatTerrain", "Go1JoystickRoughTerrain"
VARIANTS = """
from mujoco_playground._src.locomotion.go1 import joystick

class Plain(joystick.Joystick):
    pass

class Unsaid(Plain):
    def __init__(self, config=joystick.default_config(), config_overrides=None):
        super().__init__("rough_terrain", config, config_overrides)

class Rough(Unsaid):
    variant_of = "Go1JoystickRoughTerrain"

class Steady(joystick.Joystick):
    domain_randomize = None
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "variants.py").write_text(VARIANTS)
    return tmp_path / "variants.py"


def resolved(env, own=NO_OBJECTS, algorithm="ppo", **given):
    return algorithms.named(algorithm).resolve({"env": env, **given}, own)


def test_the_tuned_settings_and_the_randomizer_are_the_parents(file):
    ours, parents = resolved(f"{file}:Plain"), resolved(FLAT)
    assert ours.network_factory.value_obs_key == "privileged_state"
    assert ours.to_dict() == parents.to_dict() | {"env": f"{file}:Plain"}
    assert surefoot.envs.randomizer(f"{file}:Plain") is registry.get_domain_randomizer(FLAT)
    assert resolved(f"{file}:Steady").randomization == "off"


def length_of(env, own=NO_OBJECTS, **given):
    """Playground tunes RSL-RL's differently for Go1's two terrains."""
    return resolved(env, own, "rsl", **given).max_iterations


def test_the_parent_is_stated_or_follows_from_the_arguments(file):
    assert (
        length_of(f"{file}:Plain")
        == length_of(FLAT)
        != length_of(ROUGH)
        == length_of(f"{file}:Rough")
    )
    assert length_of(f"{file}:Plain", env_overrides={"task": "rough_terrain"}) == length_of(ROUGH)
    built = surefoot.envs.load(f"{file}:Rough", "jax", True)
    del built.surefoot_spec  # As if its constructor had been called by hand.
    own = Objects(surefoot.Wrapper(built))
    assert length_of("<object Rough>", own, impl="jax") == length_of(ROUGH)
    assert resolved("<object Rough>", own, impl="jax").randomization == "episode"
    file.write_text(VARIANTS.replace("RoughTerrain", "Rough"))
    with pytest.raises(surefoot.SurefootError, match=f"variant_of.*Did you mean '{ROUGH}'"):
        resolved(f"{file}:Rough")


def test_a_variant_that_does_not_say_inherits_only_what_its_class_s_envs_share(file):
    name = f"{file}:Unsaid"
    assert resolved(name).to_dict() == resolved(ROUGH).to_dict() | {"env": name}
    for robot in ("BerkeleyHumanoid", "G1", "Go1", "T1"):
        flat, rough = (f"{robot}Joystick{x}Terrain" for x in ("Flat", "Rough"))
        assert surefoot.envs.randomizer(flat) is surefoot.envs.randomizer(rough) is not None
    with pytest.raises(surefoot.SurefootError, match=f"{FLAT} and {ROUGH}.*variant_of"):
        length_of(name)
    assert length_of(name, max_iterations=3) == 3


def test_a_function_in_the_file_replaces_the_parents_randomizer(file):
    file.write_text(f"{VARIANTS}\ndef domain_randomize(model, rng):\n    return 'mine'\n")
    assert surefoot.envs.randomizer(f"{file}:Rough")(None, None) == "mine"
    assert surefoot.envs.randomizer(f"{file}:Steady") is None


def test_it_loads_offline_with_the_parents_buffers(file):
    envs = [
        surefoot.envs.load(x, "warp", True, num_envs=4, Kp=20) for x in (f"{file}:Unsaid", ROUGH)
    ]
    assert envs[0]._config.to_dict() == envs[1]._config.to_dict()
    assert envs[0].mj_model.nhfield == 1 and envs[0].mj_model.actuator_gainprm[0, 0] == 20


@pytest.mark.slow
def test_the_start_up_lines_say_what_is_in_force(file, tmp_path, capsys):
    flags = ["--config.placeholder_meshes", "--config.wrappers.observation_history=2", "--trial"]
    with physics_skipped():
        said = first_lines(["ppo", "--config", f"{file}:Plain", "--out", tmp_path, *flags], capsys)
    assert [" ".join(line.split()) for line in said.splitlines()[1:]] == [
        f"variant of {FLAT}",
        "randomization every episode, by Playground's domain_randomize",
        "policy reads state (96); layers 512, 256, 128; swish",
        "critic reads privileged_state (123); layers 512, 256, 128; swish",
        "wrappers ObservationHistory(length=2)",
    ]


def test_a_variant_without_a_config_leaves_playgrounds_default_as_it_is(file):
    file.write_text(f"{VARIANTS}\nclass Bare(Plain):\n    def __init__(self): super().__init__()\n")
    for count in (8, 4096):
        envs = [surefoot.envs.load(x, None, True, num_envs=count) for x in (f"{file}:Bare", FLAT)]
        assert envs[0]._config.naconmax == envs[1]._config.naconmax == 4 * count + 256


def test_an_argument_reaches_the_parent_through_kwargs(file):
    passing = "class Passing(Plain):\n    def __init__(self, **kw): super().__init__(**kw)\n"
    file.write_text(VARIANTS + passing)
    name, overrides = f"{file}:Passing", {"task": "rough_terrain"}
    assert surefoot.envs.load(name, "jax", True, **overrides).mj_model.nhfield == 1
    assert length_of(name, env_overrides=overrides) == length_of(ROUGH)


def test_a_files_function_that_is_for_something_else_is_named(file):
    for arguments in ("model, rng, masses", "m, seed, scale"):
        file.write_text(f"{VARIANTS}\ndef domain_randomize({arguments}): pass\n")
        with pytest.raises(surefoot.SurefootError, match="other arguments defaults"):
            surefoot.envs.randomizer(f"{file}:Plain")
    file.write_text(f"{VARIANTS}\ndef domain_randomize(image): pass\n")
    with pytest.warns(surefoot.SurefootWarning, match="variants.py is not used"):
        assert surefoot.envs.randomizer(f"{file}:Plain") is registry.get_domain_randomizer(FLAT)
    file.write_text(f"{VARIANTS}\ndef domain_randomize(model, rng): return model.wrong\n")
    with pytest.raises(surefoot.SurefootError, match=r"variants.py fails.*randomization=off"):
        surefoot.envs.randomizer(f"{file}:Plain")(None, rng=None)
