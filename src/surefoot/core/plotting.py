"""Figures that need no display and touch none of Matplotlib's global state."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.core import storage
from surefoot.core.extras import optional

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    return optional("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:] or "png", dpi=100)
    storage.write_atomically(path, image.getvalue())


def legend(axes: "Axes", entries: Sequence[tuple["Artist", str]]) -> None:
    """Shows users' names as they are: `$` starts no formula, and a leading `_` hides nothing."""
    if not entries:
        return
    shown = axes.legend([line for line, _ in entries], ["x"] * len(entries), fontsize="small")
    for text, (_, label) in zip(shown.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)
