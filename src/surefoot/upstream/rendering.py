"""Lets Warp's renderer, which is built for one number of worlds, draw a batch of any size.

A render context holds a BVH with room for `nworld` worlds, and reads that many whatever it is
given. But evaluation, the refill of starts and `observation_size` each have their own batch size.
"""

import functools
import types
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from mujoco import mjx

from surefoot.core.trees import PyTree
from surefoot.upstream.patching import private

_PURPOSE = "envs with vision"
_CONTEXTS = "mujoco.mjx.warp.render_context"
Buffers = list[jax.Array]  # Colour, depth, segmentation and Warp's token, with a world axis.
Draw = Callable[[Sequence[jax.Array]], Buffers]  # From the leaves of a model and its data.


def contexts_among(values: Iterable[object]) -> list[object]:
    """Goes by the class's module, so that an env without vision imports nothing of Warp's."""
    return [value for value in values if type(value).__module__ == _CONTEXTS]


@functools.cache
def repair() -> None:
    """Lasts for the process, because Brax and users also call the bare env."""
    refit = private("mujoco.mjx.warp.bvh:refit_bvh", _PURPOSE)
    render = private("mujoco.mjx.warp.render:render", _PURPOSE)
    context_of = private(f"{_CONTEXTS}:get", _PURPOSE)

    def refit_and_render(m: mjx.Model, d: mjx.Data, context: PyTree) -> Buffers:
        # Unless something is batched, Warp is handed one world and reads past it.
        qpos = d.qpos[None]
        leaves, structure = jax.tree.flatten((m, d.replace(qpos=qpos)))
        varies = [leaf is qpos for leaf in leaves]

        def draw(leaves: Sequence[jax.Array]) -> Buffers:
            m, d = jax.tree.unflatten(structure, leaves)
            return list(render(m, refit(m, d, context), context))

        batched = _for_any_batch(draw, context_of(context).nworld, 1, varies)
        return [buffer[0] for buffer in batched(leaves)]

    # Each part of a large batch needs the BVH fitted to it, so rendering does that itself.
    _replace_for_callers("bvh", refit_bvh=lambda _m, d, _context: d)
    _replace_for_callers("render", render=refit_and_render)


def _replace_for_callers(name: str, **functions: Callable[..., PyTree]) -> None:
    """The module itself keeps its functions, because their batching rules call them by name."""
    module = private(f"mujoco.mjx.warp.{name}", _PURPOSE)
    patched = types.SimpleNamespace(**vars(module) | functions)
    setattr(private("mujoco.mjx.warp", _PURPOSE), name, patched)


def _for_any_batch(draw: Draw, width: int, count: int, varies: Sequence[bool]) -> Draw:
    """Draws `count` worlds, from leaves that lead with that axis where they vary."""

    @jax.custom_batching.custom_vmap
    def batched(leaves: Sequence[jax.Array]) -> Buffers:
        axes = [0 if is_varied else None for is_varied in varies]
        draw_all = jax.vmap(draw, in_axes=(axes,))
        if count == width:
            return draw_all(leaves)

        def draw_part(rows: jax.Array) -> Buffers:
            return draw_all([x[rows] if v else x for x, v in zip(leaves, varies, strict=True)])

        parts = -(-count // width)  # The last is filled up with the first worlds.
        rows = (jnp.arange(parts * width) % count).reshape(parts, width)
        return [
            x.reshape(parts * width, *x.shape[2:])[:count] for x in jax.lax.map(draw_part, rows)
        ]

    @batched.def_vmap
    def _(
        size: int, is_mapped: Sequence[Sequence[bool]], leaves: Sequence[jax.Array]
    ) -> tuple[Buffers, list[bool]]:
        (mapped,) = is_mapped

        def merged(leaf: jax.Array, is_outer: bool, is_inner: bool) -> jax.Array:
            if not (is_outer or is_inner):
                return leaf
            leaf = leaf if is_outer else leaf[None]
            leaf = leaf if is_inner else leaf[:, None]
            rest = leaf.shape[2:]
            return jnp.broadcast_to(leaf, (size, count, *rest)).reshape(size * count, *rest)

        either = [a or b for a, b in zip(mapped, varies, strict=True)]
        whole = _for_any_batch(draw, width, size * count, either)
        buffers = whole(list(map(merged, leaves, mapped, varies)))
        return [x.reshape(size, count, *x.shape[1:]) for x in buffers], [True] * len(buffers)

    return batched
