"""Figures that need no display and touch none of Matplotlib's global state."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from surefoot.core import storage
from surefoot.core.errors import SurefootError, optional

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    return optional("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    kind = path.suffix[1:].lower() or "png"
    if path.is_dir():
        raise SurefootError(f"{path} is a folder. Name a file, such as {path / 'curves.png'}.")
    if kind not in figure.canvas.get_supported_filetypes():
        raise SurefootError(
            f"{path} ends in {path.suffix}, which is no picture format. Add .png, .pdf or .svg."
        )
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=100)
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(path, image.getvalue())


def legend(
    owner: "Axes | Figure",
    entries: Sequence[tuple["Artist", str]],
    place: Literal["best", "outside upper center"] = "best",
) -> None:
    """Shows users' names as they are: `$` starts no formula, and a leading `_` hides nothing."""
    if not entries:
        return
    lines = [line for line, _ in entries]
    shown = owner.legend(lines, ["x"] * len(entries), fontsize="small", loc=place)
    for text, (_, label) in zip(shown.get_texts(), entries, strict=True):
        text.set(text=printable(label), parse_math=False)


def printable(text: str) -> str:
    """A folder's name need not be Unicode, and the fonts take nothing else."""
    return text.encode(errors="replace").decode()
