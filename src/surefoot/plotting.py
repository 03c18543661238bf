"""Figures that need no display and touch none of Matplotlib's global state."""

import io
from pathlib import Path
from typing import Any

from surefoot import storage
from surefoot.extras import optional


def new_figure(width: float, height: float) -> Any:
    return optional("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def save_figure(figure: Any, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:] or "png", dpi=100)
    storage.write_atomically(path, image.getvalue())


def legend(axes: Any, entries: list[tuple[Any, str]]) -> None:
    """Shows users' names as they are: `$` starts no formula, and a leading `_` hides nothing."""
    if not entries:
        return
    shown = axes.legend([line for line, _ in entries], ["x"] * len(entries), fontsize="small")
    for text, (_, label) in zip(shown.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)
