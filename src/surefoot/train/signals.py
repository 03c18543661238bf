"""Turns Ctrl-C and SIGTERM into a request to stop after the epoch."""

import contextlib
import signal
import threading
from types import FrameType
from typing import Self


class StopRequest(contextlib.ExitStack):
    """Listens inside its block. A second Ctrl-C stops at once.

    Attributes:
        number: the signal that arrived, or 0.
    """

    number = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, self._on_signal)
                self.callback(
                    signal.signal, number, signal.SIG_DFL if previous is None else previous
                )
        return self

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
