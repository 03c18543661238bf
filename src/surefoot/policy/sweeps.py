"""Evaluates a policy at several values of one setting."""

import re
from collections.abc import Iterator
from typing import NamedTuple, Self

from surefoot.config.sources import Text
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings
from surefoot.policy import evaluation
from surefoot.policy.evaluation import Evaluation
from surefoot.runs.checkpoints import Checkpoint

MAX_VALUES = 100


class Sweep(NamedTuple):
    key: str
    values: list[str]  # As they were typed.

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `KEY=a,b,c`. A value that is itself a list has brackets."""
        key, _, listed = text.partition("=")
        key = key.strip().removeprefix("--").removeprefix("config.")
        values = [x.strip() for x in _split(listed.strip().removesuffix(","))]
        if not (key and all(values)):
            raise SurefootError(
                f"--sweep takes KEY=a,b,c, as in wrappers.action_delay=0,1,2; got {text!r}."
            )
        if len(values) > MAX_VALUES:
            raise SurefootError(f"--sweep takes at most {MAX_VALUES} values; got {len(values):,}.")
        return cls(key, values)

    def evaluate(self, checkpoint: Checkpoint, overrides: Settings) -> Iterator[Evaluation]:
        """Checks every value at once, and then yields their reports one by one."""
        if self.key in overrides:
            raise SurefootError(f"{self.key} is both swept and set. Remove one of the two.")
        variants = [overrides | {self.key: Text(value)} for value in self.values]
        for variant in variants:
            evaluation.require_possible(checkpoint, variant)
        return (evaluation.evaluate_checkpoint(checkpoint, variant) for variant in variants)

    def header(self) -> str:
        return f"{self.key:<{self._width}}{'return':>10}{'+-':>9}{'length':>9}{'faults':>8}"

    def row(self, value: str, report: Evaluation) -> str:
        numbers = "{return_mean:>10.1f}{return_std:>9.1f}{length_mean:>9.1f}{faults:>8}"
        return f"{value:<{self._width}}{numbers.format(**report)}"

    @property
    def _width(self) -> int:
        return max(map(len, (self.key, *self.values)))


def _split(text: str) -> Iterator[str]:
    depth = start = 0
    for mark in re.finditer(r"[][(){},]", text):
        depth += (mark[0] in "[({") - (mark[0] in "])}")
        if mark[0] == "," and depth == 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]
