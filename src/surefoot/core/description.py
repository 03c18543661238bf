"""What an env tells the rest of Surefoot about itself."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax.typing import ArrayLike

from surefoot.core.mirror import CheckedMirror
from surefoot.core.nested import Settings
from surefoot.core.terms import ObservationTerm


class Archive(NamedTuple):
    """An XML with its includes and meshes. An `.mjb` would open in only one release of MuJoCo."""

    name: str
    contents: bytes


@dataclasses.dataclass(frozen=True)
class Description:
    """An env states any of these as an attribute of that name. The rest are inferred, or left out.

    Attributes:
        observation_terms: the parts of each entry of the observation, in order. For a flat one,
            state just the list.
        action_scale: how far an action of 1 moves each control.
        default_pose: the controls of a zero action.
        onnx_metadata: more keys for an exported policy, as plain values.
        policy_depends_on: the config keys that give actions and observations their meaning.
        command_limits: of each part of `info["command"]`, for the sliders of `play`.
        base_body: the id of the body that is pushed. By default, the robot's first with a joint.
        velocity_sensor: the name of the velocimeter behind `eval/tracking_error`.
        contacts_per_env: its share of Warp's contact buffer.
        archive: its model's files, which a run keeps and hands back as `xml`.
        summary: rows for a run's first lines, by their titles.
        find_mirror: gives its left-right mirror, or raises `NoMirror`.
    """

    observation_terms: Mapping[str, Sequence[ObservationTerm]]
    action_scale: ArrayLike | None
    default_pose: ArrayLike | None
    onnx_metadata: Settings
    policy_depends_on: Sequence[str]
    command_limits: ArrayLike | None
    base_body: int | None
    velocity_sensor: str | None
    contacts_per_env: int
    archive: Archive | None
    summary: Mapping[str, str]
    find_mirror: Callable[[], CheckedMirror] | None
