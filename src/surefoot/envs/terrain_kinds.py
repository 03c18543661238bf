"""The kinds of endless terrain, and the config's choice among them.

A kind gives the height of a cell's middle, in steps. `x` and `y` count cells from the platform on
which the robot starts. The cell tilts with the function's slope, so round them for a level one.
`random(*whole_numbers)` is from 0 to 1, and is the same for the same numbers throughout an episode.
"""

import re
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from surefoot.core.errors import SurefootError, require_choice

Random = Callable[..., jax.Array]
Kind = Callable[[jax.Array, jax.Array, Random], jax.Array]
_LANDING = 3
_WEIGHTS = {"stairs_up": 4, "stairs_down": 2}  # Of "auto". These take the longest to learn.


def stairs_up(x: jax.Array, y: jax.Array, random: Random) -> jax.Array:
    """Flights of six to nine steps between landings, both ways along x."""
    steps, cells = 6 + jnp.floor(4 * random()), jnp.abs(jnp.round(x))
    flights = jnp.floor((cells + 0.5) / (steps + _LANDING))
    return jnp.minimum(cells - flights * _LANDING, (flights + 1) * steps)


def stairs_down(x: jax.Array, y: jax.Array, random: Random) -> jax.Array:
    return -stairs_up(x, y, random)


def blocks(x: jax.Array, y: jax.Array, random: Random) -> jax.Array:
    return random(x, y)


def slopes(x: jax.Array, y: jax.Array, random: Random) -> jax.Array:
    """Ridges or troughs, half as steep as the stairs."""
    waves = (jnp.abs(x) + 0.5) / 16
    from_the_foot = 16 * jnp.abs(waves - jnp.round(waves))
    return jnp.where(random() < 0.5, 0.5, -0.5) * jnp.clip(from_the_foot, 1, 7)


def flat(x: jax.Array, y: jax.Array, random: Random) -> jax.Array:
    return jnp.zeros_like(x)


KINDS: dict[str, Kind] = {x.__name__: x for x in (stairs_up, stairs_down, blocks, slopes, flat)}


def chosen_kinds(stated: object, known: Mapping[str, Kind]) -> list[str]:
    """The names in `terrain.kinds`. One that is there twice is drawn twice as often."""
    if stated == "auto":
        return [x for x in known for _ in range(_WEIGHTS.get(x, 1))]
    names = re.findall(r"[^][(),'\"\s]+", stated) if isinstance(stated, str) else stated
    if not isinstance(names, list | tuple | None):
        raise SurefootError(
            f'terrain.kinds must be "auto" or names from {list(known)}; got {stated!r}.'
        )
    for name in names or ():
        require_choice("terrain.kinds", name, known)
    return list(names or ())


def random_of(seed: jax.Array) -> Random:
    """A hash, since JAX's own generator would take longer than the physics."""

    def random(*whole_numbers: jax.Array | int) -> jax.Array:
        bits = seed.astype(jnp.uint32)
        for number in (0, *whole_numbers):
            bits += jnp.round(number).astype(jnp.int32).astype(jnp.uint32)
            for factor in (0x7FEB352D, 0x846CA68B):
                bits = (bits ^ bits >> 16) * jnp.uint32(factor)
        return (bits >> 8) / 2**24

    return random
