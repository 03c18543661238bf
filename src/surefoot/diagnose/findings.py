"""The report of `surefoot check` and `surefoot doctor`."""

import dataclasses
from typing import Any, Literal, NamedTuple

Status = Literal["ok", "note", "warning", "defect"]


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str


@dataclasses.dataclass
class Report:
    """`str()` gives the table.

    Attributes:
        findings: one for each thing that was examined.
        data: the measurements behind them.
    """

    findings: list[Finding] = dataclasses.field(default_factory=list)
    data: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return all(finding.status != "defect" for finding in self.findings)

    def __bool__(self) -> bool:
        """So that `assert surefoot.check(env)` can fail."""
        return self.ok

    def add(self, name: str, status: Status, detail: str) -> None:
        self.findings.append(Finding(name, status, detail))

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "findings": [x._asdict() for x in self.findings], **self.data}

    def __str__(self) -> str:
        width = max((len(finding.name) for finding in self.findings), default=0)
        return "\n".join(f"{x.status:<9}{x.name:<{width + 2}}{x.detail}" for x in self.findings)
