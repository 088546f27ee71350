"""Measures streamwire beside its peers, and writes the tables and plots of docs/performance.md.

A *probe* is one run of one program, and gives named figures. A *section* is a table whose cells name
figures, so the sections that are asked for decide which probes run. The results file holds the figures.
"""

from pathlib import Path

PEERS = Path(__file__).resolve().parent.parent


class Error(Exception):
    """Something that the user can put right, and that ends the command."""


class Absent(Exception):
    """The machine lacks what a probe needs."""


class Failed(Exception):
    """A probe's program did not build, or did not give its figures."""
