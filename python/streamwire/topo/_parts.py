"""What a graph is made of."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .. import _native

Kind: TypeAlias = Literal["cpu", "gpu", "nic", "memory", "bridge", "switch"]


@dataclass(frozen=True, kw_only=True)
class Figure:
    """A number, and how far to trust it."""

    value: float
    source: Literal["reported", "measured", "assumed"]


@dataclass(frozen=True, kw_only=True)
class Node:
    """A part of a machine. Its fields are those of the JSON format."""

    id: str
    kind: Kind
    host: str | None
    model: str | None
    pci: str | None
    uuid: str | None
    names: tuple[str, ...]
    features: tuple[str, ...]
    cores: tuple[tuple[int, ...], ...]
    speed: Figure | None
    memory: Literal["dram", "hbm", "cxl", "persistent", "device"] | None
    numa: int | None
    capacity: Figure | None
    free: int | None
    reaches: tuple[str, ...] | None

    def has(self, feature: str) -> bool:
        """Say whether ``feature`` is among its features, or is its kind."""
        return feature == self.kind or feature in self.features

    def can_reach(self, memory: "Node | str") -> bool:
        """Say whether it can read and write a memory by itself."""
        return self.kind in ("cpu", "gpu", "nic") and (self.reaches is None or id_of(memory) in self.reaches)


@dataclass(frozen=True, kw_only=True)
class Link:
    """A connection from one node's id to another's, in bytes a second and seconds."""

    source: str
    target: str
    kind: Literal["memory", "cpu", "pcie", "nvlink", "network", "other"]
    bandwidth: Figure
    latency: Figure


@dataclass(frozen=True, kw_only=True)
class Route:
    """The ids of the nodes on a way, and its links, each with the share of the data that takes it."""

    nodes: tuple[str, ...]
    links: tuple[tuple[Link, float], ...]
    bandwidth: float
    latency: float
    _route: _native.TopoRoute = field(repr=False, compare=False)
    _graph: _native.TopoGraph = field(repr=False, compare=False)


Nodes: TypeAlias = Node | str | Iterable[Node | str]


def id_of(node: Node | str) -> str:
    return node.id if isinstance(node, Node) else node


def ids_of(nodes: Nodes) -> list[str]:
    return [id_of(node) for node in ([nodes] if isinstance(nodes, Node | str) else nodes)]


def _figure(record: dict[str, Any], name: str) -> Figure:
    return Figure(value=record[name], source=record[f"{name}_source"])


def read_node(record: dict[str, Any]) -> Node:
    plain: dict[str, Any] = {
        key: record.get(key) for key in ("host", "model", "pci", "uuid", "memory", "numa", "free")
    }
    return Node(
        id=record["id"],
        kind=record["kind"],
        names=tuple(record.get("names", ())),
        features=tuple(record.get("features", ())),
        cores=tuple(map(tuple, record.get("cores", ()))),
        speed=_figure(record, "speed") if "speed" in record else None,
        capacity=_figure(record, "capacity") if "capacity" in record else None,
        reaches=tuple(record["reaches"]) if "reaches" in record else None,
        **plain,
    )


def read_link(record: dict[str, Any]) -> Link:
    return Link(
        source=record["from"],
        target=record["to"],
        kind=record["kind"],
        bandwidth=_figure(record, "bandwidth"),
        latency=_figure(record, "latency"),
    )
