"""An env's XML, for the changes that a compiled model cannot take."""

from pathlib import Path

import mujoco
from mujoco_playground import MjxEnv

from surefoot.upstream import envs


def spec_of(env: MjxEnv) -> mujoco.MjSpec | None:
    """None if the env has no `xml_path`, or if that does not compile by itself."""
    try:
        if assets := envs.assets_of(env):
            included = {name: x for name, x in assets.items() if name.endswith(".xml")}
            spec = mujoco.MjSpec.from_string(Path(env.xml_path).read_text(), included, assets)
        else:
            spec = mujoco.MjSpec.from_file(env.xml_path)
        spec.compile()
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return None
    return spec
