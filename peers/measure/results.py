"""The results file, which is all that passes from measuring to writing."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import Error

# Each probe's figures, by their names.
Run = dict[str, dict[str, float]]


@dataclass
class Results:
    date: str
    machine: dict[str, str]
    versions: dict[str, str]
    # If set, it replaced the usual numbers of rounds.
    rounds: int | None = None
    # The sections that were gone through, and the seconds that each time took.
    sections: dict[str, list[float]] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    # By probe: its command line, what it lacked, and how it last failed.
    commands: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        replace(path, json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n")


def load(path: Path) -> Results:
    try:
        results = Results(**json.loads(path.read_text(encoding="utf-8")))
        values = [value for run in results.runs for figures in run.values() for value in figures.values()]
        if not all(map(math.isfinite, values)):
            raise ValueError("a figure is not a number")
        tables = results.machine, results.versions, results.skipped, results.failed
        texts = [results.date, results.machine["cpu"], *(text for table in tables for text in table.values())]
        if not all(isinstance(text, str) for text in texts) or not isinstance(results.sections, dict):
            raise ValueError("a field has the wrong type")
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise Error(f"{path} is not a results file of this command: {error}") from None
    return results


def replace(path: Path, text: str) -> None:
    """Write a file whole, or leave it as it was."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
