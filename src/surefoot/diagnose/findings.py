"""The report of `surefoot check` and `surefoot doctor`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Status = Literal["ok", "note", "warning", "defect"]
_NAME_WIDTH = len("extreme actions, unbatched")  # For rows shown before the rest are known.


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str

    def row(self, width: int = _NAME_WIDTH) -> str:
        return f"{self.status:<9}{self.name:<{width}}  {self.detail}"


@dataclasses.dataclass
class Report:
    """`str()` gives the table.

    Attributes:
        findings: one for each thing that was examined.
        data: the measurements behind them.
        on_finding: called with each finding as it is added.
    """

    findings: list[Finding] = dataclasses.field(default_factory=list)
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    on_finding: Callable[[Finding], None] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    @property
    def ok(self) -> bool:
        return all(finding.status != "defect" for finding in self.findings)

    def __bool__(self) -> bool:
        """So that `assert surefoot.check(env)` can fail."""
        return self.ok

    def add(self, name: str, status: Status, detail: str) -> None:
        self.findings.append(Finding(name, status, detail))
        if self.on_finding:
            self.on_finding(self.findings[-1])

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "findings": [x._asdict() for x in self.findings], **self.data}

    def __str__(self) -> str:
        width = max((len(finding.name) for finding in self.findings), default=0)
        return "\n".join(x.row(width) for x in self.findings)
