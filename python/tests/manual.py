"""Reads the README and the manual: their code blocks, links and anchors."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *(```+|~~~+)(.*?)\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    code: str

    def __str__(self) -> str:
        return f"{self.page.name}:{self.line}"


def blocks(*languages: str) -> list[Block]:
    """Return the blocks in these languages, or all."""
    found = [
        Block(page, fence.string.count("\n", 0, fence.start()) + 1, fence[2], textwrap.dedent(fence[3]))
        for page in PAGES
        for fence in FENCE.finditer(page.read_text())
    ]
    return [block for block in found if not languages or block.language in languages]


def links(page: Path) -> list[str]:
    """Return the targets of a page's links and images that are not on the web."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    targets = re.findall(r'(?:\]\(|^\[[^]]+\]: |\b(?:src|srcset|href)=")([^\s)"]+)', prose, re.MULTILINE)
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(page: Path) -> set[str]:
    """Return the names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    names = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{n}" if (n := names[:at].count(name)) else name for at, name in enumerate(names)}
