"""The outcome of checking a model file against its source."""

from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from refllm.quant.display import Table, printable

JSON_VERSION = 1
FAULTS_SHOWN = 4  # of each part


@dataclass(frozen=True)
class FileCheck:
    """One thing that was compared."""

    part: str  # metadata, tokenizer, chat template, end tokens, weights or behaviour
    name: str  # the key, text or tensor
    passed: bool
    detail: str
    cause: str | None = None  # a mistake that makes the check pass


@dataclass(frozen=True, repr=False)
class FileReport:
    """True if the file agrees with its source."""

    file: str
    source: str
    checks: tuple[FileCheck, ...]
    blind_spots: tuple[str, ...]  # what could have been missed

    @property
    def faults(self) -> list[FileCheck]:
        return [check for check in self.checks if not check.passed]

    @property
    def first_fault(self) -> FileCheck | None:
        return next(iter(self.faults), None)

    @property
    def agrees(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.agrees

    @property
    def verdict(self) -> str:
        if fault := self.first_fault:
            text = f"DIFFER: {self.file} departs from {self.source} in its {fault.part}: "
            text += f"{fault.name} {_explained(fault)}"
        else:
            text = f"AGREE: {self.file} passes all {len(self.checks)} checks against {self.source}"
        return printable(f"{text}. It could have missed {'; '.join(self.blind_spots)}")

    def table(self, everything: bool = False) -> Table:
        """For each part its first faults; failing those, its first check, which sums it up."""
        shown = []
        for part in dict.fromkeys(check.part for check in self.checks):
            checks = [check for check in self.checks if check.part == part]
            faults = [check for check in checks if not check.passed]
            shown += checks if everything else faults[:FAULTS_SHOWN] or checks[:1]
        rows = [(c.part, "ok" if c.passed else "FAIL", f"{c.name} {_explained(c)}") for c in shown]
        caption = f"{len(self.faults)} of {len(self.checks)} checks fail" if self.faults else ""
        return Table(caption, ("part", "", "finding"), rows)

    def text(self, everything: bool = False) -> str:
        return f"{self.table(everything)!r}\n\n{self.verdict}"

    def to_json(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "agrees": self.agrees,
            "verdict": self.verdict,
            "file": self.file,
            "source": self.source,
            "first_fault": self.first_fault and asdict(self.first_fault),
            "blind_spots": list(self.blind_spots),
            "checks": [asdict(check) for check in self.checks],
        }

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self.verdict)}</b></p>{self.table()._repr_html_()}"


def _explained(check: FileCheck) -> str:
    return f"{check.detail}. It matches {check.cause}" if check.cause else check.detail
