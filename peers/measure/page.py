"""Turns results into Markdown, and puts it between the markers of docs/performance.md."""

import html
import re
import textwrap
from pathlib import Path

from . import Error
from .results import Results, replace
from .rows import Section
from .sections import SECTIONS

PAGE = "performance.md"


def plain(text: str) -> str:
    """Return text from a machine as one line that Markdown shows as it is."""
    return html.escape(re.sub(r"[\\`*_\[\]|~#$]", r"\\\g<0>", one_line(text)), quote=False)


def one_line(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def table(section: Section, results: Results) -> str:
    rows = [
        [cell if isinstance(cell, str) else cell.show(results.runs) for cell in row] for row in section.rows
    ]
    lines = [f"| {' | '.join(row)} |" for row in [section.header, *rows]]
    return "\n".join([lines[0], "|---" * len(section.header) + "|", *lines[1:]])


def hardware(results: Results) -> str:
    machine = results.machine
    gpu = f"{machine['gpu']} (driver {machine.get('driver')}) under MPS, " if "gpu" in machine else ""
    return one_line(gpu + machine["cpu"])


def conditions(section: Section, results: Results) -> str:
    """Return the paragraph that says where a table's figures come from, and which it lacks."""
    probes = dict.fromkeys(probe.name for probe, _ in section.sources())
    counts = {sum(probe in run for run in results.runs) for probe in probes} - {0}
    fewest, most = min(counts), max(counts)
    runs = f"{fewest} to {most} runs" if fewest < most else f"{most} run{'s' * (most != 1)}"
    rounds = f", with {results.rounds} rounds a batch" if results.rounds else ""
    text = f"From {runs} on {results.date}{rounds}: {hardware(results)}."
    text += f" Versions: {', '.join(f'{name} {version}' for name, version in results.versions.items())}."
    if lacks := dict.fromkeys(results.skipped[probe] for probe in probes if probe in results.skipped):
        text += f" Some rows were skipped: {'; '.join(lacks)}."
    if failed := [probe for probe in probes if probe in results.failed]:
        text += f" These failed in at least one run: {'; '.join(failed)}."
    # No line may start with what Markdown takes for a list or a rule, so those stay with the word before.
    glued = re.sub(r" (?=[-+=\d])", "\0", plain(text))
    return textwrap.fill(glued, 120, break_long_words=False, break_on_hyphens=False).replace("\0", " ")


def reason_to_keep(name: str, results: Results) -> str | None:
    """Return why a section's table should stay as it is, if it should."""
    probes = [probe for probe, _ in SECTIONS[name].sources()]
    measured = [probe for probe in probes if any(probe.name in run for run in results.runs)]
    # A peer's own program makes no row alone.
    if name not in results.sections or all(probe.program for probe in measured):
        return "it was not measured"
    return None


def between_markers(page: str, name: str) -> slice:
    start, end = f"<!-- measure: {name} -->\n", f"<!-- end: {name} -->"
    if page.count(start) == page.count(end) == 1:
        span = slice(page.index(start) + len(start), page.index(end))
        if span.start <= span.stop and not re.search("<!-- (measure|end): ", page[span]):
            return span
    raise Error(f"{PAGE} should have one `{start.strip()}` and then one `{end}`, with no marker between")


def write(results: Results, docs: Path) -> None:
    """Rewrite the measured sections. Nothing is written unless all their markers are in order."""
    page = (docs / PAGE).read_text(encoding="utf-8")
    pictures, report = {}, []
    for name, section in SECTIONS.items():
        if reason := reason_to_keep(name, results):
            report.append(f"Left the table of {name} as it is: {reason}.")
            continue
        parts = [table(section, results), conditions(section, results)]
        for plot in section.plots:
            if picture := plot.draw(results.runs, hardware(results)):
                pictures[plot.file] = picture
                parts.append(f"![{plot.title}]({plot.file})")
                report.append(f"Drew {docs / plot.file}.")
        span = between_markers(page, name)
        page = page[: span.start] + "\n" + "\n\n".join(parts) + "\n\n" + page[span.stop :]
        report.append(f"Wrote the table of {name}.")
    for file, text in {**pictures, PAGE: page}.items():
        replace(docs / file, text)
    print("\n".join(report))
