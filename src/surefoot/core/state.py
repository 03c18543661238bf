"""Reads and replaces the parts of Playground's and Brax's `State`."""

from collections.abc import Container, Mapping
from typing import TypeVar

from surefoot.core.env import State
from surefoot.core.trees import PyTree

V = TypeVar("V")


def physics_of(state: State) -> PyTree:
    """Usually an `mjx.Data`, but an env may keep any pytree there."""
    return getattr(state, _physics_field(state))


def with_physics(state: State, physics: PyTree) -> State:
    return state.replace(**{_physics_field(state): physics})


def with_info(state: State, **entries: PyTree) -> State:
    return state.replace(info={**state.info, **entries})


def without_info(state: State, *keys: str) -> State:
    return state.replace(info=without(state.info, keys))


def without(mapping: Mapping[str, V], keys: Container[str]) -> dict[str, V]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _physics_field(state: State) -> str:
    return "data" if hasattr(state, "data") else "pipeline_state"
