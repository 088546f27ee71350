"""The cells of a table, and their arithmetic. Two figures are only ever compared within one run."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from .probes import Probe
from .results import Run

MISSING = "not measured"


@dataclass
class Figure:
    """In each run, the least of some probes' figures: a library gets its best settings."""

    sources: list[tuple[Probe, str]]

    def within(self, run: Run) -> float | None:
        values = (run.get(probe.name, {}).get(key) for probe, key in self.sources)
        return min((value for value in values if value is not None), default=None)

    def values(self, runs: Sequence[Run]) -> list[float]:
        return [value for value in map(self.within, runs) if value is not None]


def figure(probes: Probe | list[Probe], *keys: str) -> Figure:
    return Figure(
        [(probe, key) for probe in (probes if isinstance(probes, list) else [probes]) for key in keys]
    )


@dataclass
class Cell:
    figures: list[Figure]
    show: Callable[[Sequence[Run]], str]


def number(value: float) -> str:
    """Return at least three digits."""
    return f"{value:,.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"


def fraction(value: float) -> str:
    return f"{value:.{3 if abs(value) < 0.1 else 2}f}"


def time(of: Figure, unit: str = "") -> Cell:
    return Cell([of], lambda runs: number(median(values)) + unit if (values := of.values(runs)) else MISSING)


@dataclass
class Comparison:
    ours: Figure
    theirs: Figure
    # The difference in µs, and not the ratio.
    is_excess: bool = False

    def values(self, runs: Sequence[Run]) -> list[float]:
        compare = operator.sub if self.is_excess else operator.truediv
        pairs = ((self.ours.within(run), self.theirs.within(run)) for run in runs)
        return [compare(ours, theirs) for ours, theirs in pairs if ours is not None and theirs]

    @property
    def unit(self) -> str:
        return " µs more" if self.is_excess else ""

    def spread(self) -> Cell:
        """The median, and the range if there is more than one run."""

        def show(runs: Sequence[Run]) -> str:
            if not (values := self.values(runs)):
                return ""
            extremes = f" ({fraction(min(values))}–{fraction(max(values))})" if len(values) > 1 else ""
            return fraction(median(values)) + self.unit + extremes

        return Cell([self.ours, self.theirs], show)

    def verdict(self, target: float) -> Cell:
        def show(runs: Sequence[Run]) -> str:
            if not (values := self.values(runs)):
                return ""
            if median(values) <= target:
                return "yes"
            return "at the limit" if fraction(median(values)) == fraction(target) else "no"

        return Cell([self.ours, self.theirs], show)


def on_a_line(first: tuple[int, Figure], second: tuple[int, Figure], at: int, unit: str) -> Cell:
    """The value at `at` of the line through two figures."""
    rise = Comparison(second[1], first[1], is_excess=True)

    def show(runs: Sequence[Run]) -> str:
        if not (rises := rise.values(runs)):
            return MISSING
        return (
            number(median(first[1].values(runs)) + median(rises) * (at - first[0]) / (second[0] - first[0]))
            + unit
        )

    return Cell([first[1], second[1]], show)
