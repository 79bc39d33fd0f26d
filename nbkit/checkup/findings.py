"""What the checks found, as a table without secrets or the home folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nbkit.redaction import redact

Verdict = Literal["ok", "warn", "skip", "FAIL"]
Finding = tuple[Verdict, str]


@dataclass(frozen=True, repr=False)
class Checkup:
    findings: dict[str, Finding]

    @property
    def ok(self) -> bool:
        return all(verdict != "FAIL" for verdict, _ in self.findings.values())

    def __str__(self) -> str:
        return "\n".join(row(name, finding) for name, finding in self.findings.items())

    def __repr__(self) -> str:
        return "<nbkit.doctor: ready to train>" if self.ok else "<nbkit.doctor: see FAIL above>"


def row(name: str, finding: Finding) -> str:
    return f"{finding[0]:<5}{name:<11}" + finding[1].replace("\n", "\n" + " " * 16)


def safe_to_paste(text: str) -> str:
    home = Path.home()
    return redact(text).replace(str(home), "~") if home.name else redact(text)  # a container's home may be /


def combined(findings: list[Finding]) -> Finding:
    """A line for each, under the worst verdict."""
    verdict = max((verdict for verdict, _ in findings), key=["skip", "ok", "warn", "FAIL"].index)
    return verdict, "\n".join(text for _, text in findings)
