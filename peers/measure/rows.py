"""What the sections' tables are made of."""

from dataclasses import dataclass, field

from .figures import Cell, Comparison, Figure, figure, time
from .plot import Plot, show_size
from .probes import SIZES, Probe, traced, untraced

Row = list[str | Cell]


@dataclass
class Section:
    header: list[str]
    rows: list[Row]
    plots: list[Plot] = field(default_factory=list)

    def sources(self) -> list[tuple[Probe, str]]:
        """Return each figure that it shows, as a probe and a name, in the order of its rows."""
        cells = [cell for row in self.rows for cell in row if isinstance(cell, Cell)]
        figures = [each for cell in cells for each in cell.figures]
        figures += [each for plot in self.plots for line in plot.lines.values() for each in line.values()]
        return [source for each in figures for source in each.sources]


def versus(
    case: str, ours: Figure, peer: str, theirs: Figure, target: float | None, excess: bool = False
) -> Row:
    comparison = Comparison(ours, theirs, excess)
    goal: Row = [f"{target}{comparison.unit}", comparison.verdict(target)] if target else ["", ""]
    return [case, time(ours), peer, time(theirs), comparison.spread(), *goal]


def beside(first: str) -> list[str]:
    return [first, "µs", "Peer", "Its µs", "Ratio", "Target", "Met"]


def hop(probes: Probe | list[Probe], size: int = 16, way: str = "plain") -> Figure:
    return figure(probes, f"{way} {size}")


def line(probes: Probe | list[Probe], way: str = "plain") -> dict[int, Figure]:
    return {size: hop(probes, size, way) for size in SIZES}


def by_size(
    case: str,
    ours: Probe,
    peer: str,
    theirs: Probe | list[Probe],
    targets: dict[int, float | None],
    way: str = "plain",
) -> list[Row]:
    return [
        versus(f"{case}, {show_size(size)}", hop(ours, size), peer, hop(theirs, size, way), target)
        for size, target in targets.items()
    ]


def cost_of_tracing(cases: dict[str, tuple[Probe, list[int]]]) -> Section:
    def row(case: str, probe: Probe, size: int) -> Row:
        off = Comparison(hop(probe, size), hop(untraced(probe), size))
        times = [time(off.theirs), time(off.ours)]
        return [
            f"{case}, {show_size(size)}",
            *times,
            off.spread(),
            "1.02",
            off.verdict(1.02),
            time(hop(traced(probe), size)),
        ]

    header = ["Hop", "µs without tracing", "With it off", "Ratio", "Target", "Met", "With it on"]
    return Section(
        header, [row(case, probe, size) for case, (probe, sizes) in cases.items() for size in sizes]
    )


THRESHOLD = ["Setting", "Hop", "µs below the threshold", "µs above it", "Ratio"]


def around(setting: str, probe: Probe, sizes: list[int]) -> list[Row]:
    """Compare the protocols on the two sides of a threshold, from `bench tune`."""

    def row(size: int) -> Row:
        below, above = (figure(probe, f"{setting} {size} {side}") for side in (0, 1))
        return [f"`{setting}`", show_size(size), time(below), time(above), Comparison(above, below).spread()]

    return [row(size) for size in sizes]
