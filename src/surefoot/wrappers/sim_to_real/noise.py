"""Sensor noise and bias."""

import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.env import Env, Observation, State
from surefoot.core.errors import SurefootError
from surefoot.core.trees import is_float
from surefoot.wrappers.sim_to_real.base import (
    Entries,
    Keys,
    ObservationWrapper,
    plain,
    require_size,
    showing,
)

Level = float | Sequence[float]  # For all the chosen values, or for each.
Levels = Level | Mapping[str, Level]
WHOLE = "[:]"
_SELECTOR = re.compile(r"(?P<key>[^\[\]]*)(\[\s*(?P<start>-?\d+)?\s*(:\s*(?P<stop>-?\d+)?\s*)?\])?")


class ObservationNoise(ObservationWrapper):
    """Adds Gaussian noise at every step, and a bias that holds for the episode.

    Each level is a number, a list with one for each value, or a dict of those by key and slice:
    `{"state": 0.01, "state[3:6]": 0.2, "[0]": 0}`. Where two overlap, the narrower holds.

    Args:
        env: a single env.
        noise: the standard deviation.
        bias: each value's is drawn evenly from plus or minus this.
        keys: the entries that a level without a key is for: "state" and "pixels/*" by default.
    """

    memory_name = "noisy_observations"

    def __init__(self, env: Env, noise: Levels = 0, bias: Levels = 0, keys: Keys = None) -> None:
        self.noise = checked_levels("The observation noise", noise)
        self.bias = checked_levels("The observation bias", bias)
        super().__init__(env, keys, noise=self.noise, bias=self.bias)

    def reset(self, rng: jax.Array) -> State:
        state = self._start(rng)
        key, for_bias = jax.random.split(self._own_key(rng))
        bias = {
            name: x * jax.random.uniform(jax.random.fold_in(for_bias, i), x.shape, x.dtype, -1, 1)
            for i, (name, x) in enumerate(self._spread(self.bias, state.obs).items())
        }
        return self._disturbed(state, key, bias)

    def step(self, state: State, action: jax.Array) -> State:
        memory = state.info[self._memory]
        state = super().step(showing(state, memory["clean"]) if memory["clean"] else state, action)
        return self._disturbed(state, memory["key"], memory["bias"])

    def _disturbed(self, state: State, key: jax.Array, bias: Entries) -> State:
        key, for_noise = jax.random.split(key)
        noise = {
            name: x * jax.random.normal(jax.random.fold_in(for_noise, i), x.shape, x.dtype)
            for i, (name, x) in enumerate(self._spread(self.noise, state.obs).items())
        }
        clean = {name: self._entry(state.obs, name) for name in noise | bias}
        seen = {name: x + noise.get(name, 0) + bias.get(name, 0) for name, x in clean.items()}
        state = showing(state, seen) if seen else state
        return self._remembering(state, key=key, bias=bias, clean=clean)

    def _spread(self, levels: Mapping[str, Level], obs: Observation) -> Entries:
        """The level of every value, for each entry that has any."""
        parts = []
        for selector, level in levels.items():
            key = _parsed(selector)["key"]
            for name, entry in ({key: self._entry(obs, key)} if key else self._chosen(obs)).items():
                if not is_float(entry):
                    raise SurefootError(f"Noise needs floats, and {name!r} is {entry.dtype}.")
                indices = _indices(selector, entry.shape[-1], level)
                parts.append((-len(indices), bool(key), selector, name, indices, level))
        rows: dict[str, np.ndarray] = {}
        for *_, name, indices, level in sorted(parts, key=lambda part: part[:4]):
            rows.setdefault(name, np.zeros(self._entry(obs, name).shape[-1]))[indices] = level
        return {name: jnp.full_like(self._entry(obs, name), rows[name]) for name in sorted(rows)}


def checked_levels(name: str, levels: Levels) -> dict[str, Level]:
    """By selector, as plain data."""
    if not isinstance(levels, Mapping):
        checked = checked_levels(name, {WHOLE: levels})
        return {} if checked[WHOLE] == 0 else checked
    checked = {}
    for selector, level in levels.items():
        _parsed(selector)
        if isinstance(level := plain(level), list | tuple):
            checked[selector] = [require_size(name, x) for x in level]
        else:
            checked[selector] = require_size(name, level)
    return checked


def _parsed(selector: str) -> re.Match[str]:
    if not (found := isinstance(selector, str) and _SELECTOR.fullmatch(selector)) or (
        selector == "" or selector.endswith("[]")
    ):
        raise SurefootError(
            f'{selector!r} chooses no part of an observation. Write "state", "state[3:6]" or "[0]".'
        )
    return found


def _indices(selector: str, size: int, level: Level) -> list[int]:
    found = _parsed(selector)
    start, stop = (None if found[end] is None else int(found[end]) for end in ("start", "stop"))
    is_one = start is not None and ":" not in selector[found.end("key") :]
    indices = list(range(size))[start:stop][: 1 if is_one else None]
    if not indices or any(abs(end) > size for end in (start, stop) if end is not None):
        raise SurefootError(f"{selector!r} is not within the observation's {size} values.")
    if isinstance(level, list) and len(level) != len(indices):
        raise SurefootError(f"{selector!r} has {len(indices)} values, and {len(level)} levels.")
    return indices
