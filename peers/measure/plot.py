"""Draws the hop against the size of the message, on logarithmic axes, as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from .figures import Figure
from .results import Run

WIDTH, HEIGHT = 760, 420
LEFT, RIGHT, TOP, BOTTOM = 76, 560, 64, 364
# Okabe and Ito's colours, with a dash for each, so that no reader depends on colour.
STYLES = [
    ("#0072b2", "none"),
    ("#d55e00", "8 4"),
    ("#009e73", "2 3"),
    ("#555555", "8 3 2 3"),
    ("#56b4e9", "14 3"),
]


def show_size(size: int) -> str:
    unit, scale = next((unit, scale) for unit, scale in (("MiB", 20), ("KiB", 10), ("B", 0)) if size >> scale)
    return f"{size >> scale} {unit}"


@dataclass
class Plot:
    file: str
    title: str
    # Each line's name, and its figure at each size. The first is the one that the plot is about.
    lines: dict[str, dict[int, Figure]]

    def draw(self, runs: Sequence[Run], caption: str) -> str | None:
        """Return the picture, or None if its first line was not measured. A bar is a point's range."""
        lines = [
            {
                size: values
                for size, figure in line.items()
                if (values := [v for v in figure.values(runs) if v > 0])
            }
            for line in self.lines.values()
        ]
        if not lines[0]:
            return None
        sizes = sorted({size for line in self.lines.values() for size in line})
        times = [time for line in lines for values in line.values() for time in values]
        low, high = math.floor(math.log10(min(times))), math.floor(math.log10(max(times))) + 1

        def x(size: int) -> float:
            return round(LEFT + 16 + (RIGHT - LEFT - 32) * math.log(size / sizes[0], sizes[-1] / sizes[0]), 1)

        def y(time: float) -> float:
            return round(BOTTOM - (BOTTOM - TOP) * (math.log10(time) - low) / (high - low), 1)

        svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img")
        svg.attrib |= {"width": str(WIDTH), "font-family": "sans-serif", "font-size": "13"}
        add(svg, "title", self.title)
        add(svg, "rect", width=WIDTH, height=HEIGHT, fill="white")
        add(svg, "text", self.title, x=LEFT, y=26, font_size=16, font_weight="bold")
        add(svg, "text", caption, x=LEFT, y=46, fill="#555555", font_size=12)
        for power in range(low, high + 1):
            level = y(10.0**power)
            add(svg, "line", x1=LEFT, x2=RIGHT, y1=level, y2=level, stroke="#dddddd")
            add(svg, "text", f"{10.0**power:,.{max(0, -power)}f}", x=LEFT - 6, y=level + 4, text_anchor="end")
        for size in sizes:
            add(svg, "text", show_size(size), x=x(size), y=BOTTOM + 20, text_anchor="middle")
        add(svg, "text", "Size of the message", x=(LEFT + RIGHT) / 2, y=BOTTOM + 44, text_anchor="middle")
        turned = f"translate(16 {(TOP + BOTTOM) / 2}) rotate(-90)"
        add(svg, "text", "µs per hop (lower is better)", transform=turned, text_anchor="middle")

        drawn = [each for each in zip(self.lines, lines, STYLES, strict=False) if each[1]]
        # The first line goes on top.
        for index, (name, line, (colour, dash)) in reversed(list(enumerate(drawn))):
            pen = {"stroke": colour, "stroke_width": "2" if index else "3", "stroke_dasharray": dash}
            points = " ".join(f"{x(size)},{y(median(values))}" for size, values in line.items())
            add(svg, "polyline", None, points=points, fill="none", **pen)
            for size, values in line.items():
                add(svg, "line", x1=x(size), x2=x(size), y1=y(min(values)), y2=y(max(values)), stroke=colour)
                add(svg, "circle", cx=x(size), cy=y(median(values)), r=3, fill=colour)
            level = TOP + 10 + 24 * index
            add(svg, "line", None, x1=RIGHT + 12, x2=RIGHT + 44, y1=level, y2=level, **pen)
            add(svg, "text", name, x=RIGHT + 50, y=level + 4)
        indent(svg)
        return tostring(svg, encoding="unicode") + "\n"


def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    SubElement(
        parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    ).text = text
