"""The computation to be placed."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

from .. import _native
from ._parts import Node, Nodes, ids_of

if TYPE_CHECKING:
    from ._topology import Topology

Predicate: TypeAlias = Callable[["Topology", Node], object]


class Impossible(ValueError):
    """No placement meets the constraints. The message names the one that failed."""


class ComputeGraph:
    """Stages, and the flows of data between them. Methods return the graph. It is experimental."""

    def __init__(self, name: str = "") -> None:
        self._graph = _native.TopoCompute(name)
        self._predicates: list[tuple[str, Predicate]] = []

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ComputeGraph":
        """Read a TOML file."""
        graph = cls()
        graph._graph = _native.TopoCompute.load(path)
        return graph

    @classmethod
    def parse(cls, text: str) -> "ComputeGraph":
        """Read the text of a TOML file."""
        graph = cls()
        graph._graph = _native.TopoCompute.parse(text)
        return graph

    def stage(
        self,
        name: str,
        work: float,
        *,
        memory: float = 0,
        requires: str | Iterable[str] = (),
        on: Nodes = (),
        split: bool = False,
        chunks: bool = True,
        only_if: Predicate | None = None,
    ) -> "ComputeGraph":
        """Add a stage of ``work`` operations, which keeps ``memory`` bytes on each of its devices.

        Those must have the features that it ``requires``, be among ``on`` if that names any, and pass
        ``only_if``. With ``split`` several may share its data. Without ``chunks`` it needs all data at once.
        """
        self._graph.stage(name, (work, _bytes(memory, "memory")), ids_of(requires), ids_of(on), split, chunks)
        return self if only_if is None else self.restrict(name, only_if)

    def flow(
        self, source: str, target: str, nbytes: float, *, item: int = 1, per_chunk: bool = False
    ) -> "ComputeGraph":
        """Add a flow between two stages, or between one and ``@host``, ``@network`` or ``@`` and an id.

        It is cut at multiples of ``item`` bytes, unless each chunk has all of its bytes (``per_chunk``).
        """
        self._graph.flow(source, target, _bytes(nbytes, "nbytes"), _bytes(item, "item"), per_chunk)
        return self

    def restrict(self, stage: str, predicate: Predicate) -> "ComputeGraph":
        """Add a test, ``predicate(topology, node)``, that the devices of a stage must pass."""
        self._predicates.append((stage, predicate))
        return self


def _bytes(count: float, name: str) -> int:
    if not (0 <= count < 2**63 and count == int(count)):
        raise ValueError(f"{name} must be a whole number of bytes, not {count!r}")
    return int(count)
