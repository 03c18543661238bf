"""What `explain` found, and how it reads."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from surefoot.core.nested import Settings
from surefoot.diagnose import stages
from surefoot.diagnose.ablation import Culprit, Removal
from surefoot.diagnose.cures import Cure
from surefoot.diagnose.onset import Growth
from surefoot.diagnose.provenance import Origin

_VERDICTS = {True: "healthy", False: "still bad", None: "-"}


@dataclasses.dataclass
class Explanation:
    """What `explain` found. `str()` gives the report.

    Attributes:
        record: the record's file.
        sources: the fault's sources, as recorded.
        reproduced: whether the replay went bad too.
        cause: "action", "physics", "env", "overflow", or "unknown" if it was not reproduced.
        where: the same, in a sentence or two.
        origin: for the env's own code, the operation and its source line.
        failure: for the physics, the substep, the stage and the part of the model.
        cures: every change that was considered.
        c_mujoco_is_healthy: whether C MuJoCo gets through the same physics steps.
        fix: the config keys to change, if a cure works.
        files: the state for MuJoCo's viewer, and the plot of the lead-up.
        notes: what else the reader should know.
        growth: when the blow-up began to grow, and how fast.
        removals: for the physics, each kind of force, and whether it is healthy without.
        culprit: the elements that cause it, and the stable range of their gains.
        fix_in_python: `fix`, for a script.
    """

    record: Path
    sources: list[str]
    reproduced: bool = False
    cause: str = "unknown"
    where: str = ""
    origin: Origin | None = None
    failure: stages.Failure | None = None
    cures: list[Cure] = dataclasses.field(default_factory=list)
    c_mujoco_is_healthy: bool | None = None
    fix: Settings = dataclasses.field(default_factory=dict)
    files: list[Path] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    growth: Growth | None = None
    removals: list[Removal] = dataclasses.field(default_factory=list)
    culprit: Culprit | None = None
    fix_in_python: str = ""

    @property
    def summary(self) -> str:
        """The cause and the stable ranges, on one line."""
        ranges = self.culprit.ranges if self.culprit else []
        return " ".join([*self.where.splitlines(), *(f"{x}." for x in ranges)])

    def sections(self) -> list[list[str]]:
        """The report's paragraphs, in the order in which they are found."""
        symptom, *cause = self.where.splitlines() or [""]
        removals = [f"{kind:<32}{_VERDICTS[cures]}" for kind, cures in self.removals]
        flags = " ".join(f"--config.{key}={value}" for key, value in self.fix.items())
        return [
            [f"{self.record}: {', '.join(self.sources)}"],
            [str(line) for line in (symptom, self.growth) if line],
            [f"{'Without':<32}From where it began", *removals] if removals else [],
            cause + (self.culprit.range_lines() if self.culprit else []),
            self._cure_table(),
            [f"Change: {flags}", f"In Python: {self.fix_in_python}"] if self.fix else [],
            [*self.notes, *(f"Saved {x}" for x in self.files)],
        ]

    def _cure_table(self) -> list[str]:
        lines = [f"{'Cure':<32}{'Same step':<12}Whole episode"] if self.cures else []
        for cure in self.cures:
            result = f"{_VERDICTS[cure.same_step]:<12}{_VERDICTS[cure.whole_episode]}"
            lines.append(f"{cure.name:<32}{f'not tried: {cure.note}' if cure.note else result}")
        if self.c_mujoco_is_healthy is not None:
            lines.append(f"{'C MuJoCo, for comparison':<32}{_VERDICTS[self.c_mujoco_is_healthy]}")
        return lines

    def __str__(self) -> str:
        return "\n\n".join("\n".join(lines) for lines in self.sections() if lines)


class Narrator:
    """Passes on each line of a report once, while the report is still being filled in."""

    def __init__(self, report: Explanation, on_line: Callable[[str], None] | None) -> None:
        self._report, self._on_line = report, on_line
        self._told = [0] * len(report.sections())
        self._last_section = 0

    def __call__(self) -> None:
        if self._on_line is None:
            return
        for section, lines in enumerate(self._report.sections()):
            for line in lines[self._told[section] :]:
                if section != self._last_section:
                    self._on_line("")
                self._on_line(line)
                self._last_section = section
            self._told[section] = len(lines)
