"""The graph, its queries, and binding."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, get_args

from .. import _native
from ._compute import ComputeGraph, Predicate
from ._parts import Kind, Link, Node, Nodes, Route, id_of, ids_of, read_link, read_node
from ._plan import Plan

Policy: TypeAlias = Literal["strict", "preferred", "interleaved"]


class Topology:
    """A machine or a cluster. Make one with ``live``, ``load``, ``parse`` or ``join``.

    Methods take a node or its id. ``notes`` say what the source lacked. It prints as an outline, and pickles.
    """

    nodes: tuple[Node, ...]
    links: tuple[Link, ...]
    notes: tuple[str, ...]

    def __init__(self, graph: _native.TopoGraph) -> None:
        self._become(graph)

    def _become(self, graph: _native.TopoGraph) -> None:
        record = json.loads(graph.format("json"))
        self._graph, self.notes = graph, tuple(record.get("notes", ()))
        self.nodes, self.links = (
            tuple(map(read_node, record["nodes"])),
            tuple(map(read_link, record["links"])),
        )

    @classmethod
    def live(cls) -> "Topology":
        """Read this machine, through hwloc and NVML if they are installed. It does not start CUDA."""
        return cls(_native.TopoGraph.live())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Topology":
        """Read hwloc's XML of versions 1 to 3, NCCL's topology XML, or the JSON of ``format``."""
        return cls(_native.TopoGraph.load(path))

    @classmethod
    def parse(cls, text: str) -> "Topology":
        """Like ``load``, for the file's text."""
        return cls(_native.TopoGraph.parse(text))

    @classmethod
    def join(cls, hosts: Mapping[str, "Topology"]) -> "Topology":
        """Join hosts through their NICs. ``gpu0`` of the host ``a`` becomes ``a/gpu0``."""
        return cls(_native.TopoGraph.join([(name, host._graph) for name, host in hosts.items()]))

    def refresh(self) -> None:
        """Read a live graph's machine again. Measured figures stay."""
        self._become(self._graph.refreshed())

    def measure(self) -> None:
        """Time a live graph's links. It starts CUDA."""
        self._become(self._graph.measured())

    def format(self, format: Literal["text", "json", "dot", "svg"]) -> str:
        """Return what ``streamwire topo --format`` prints."""
        return self._graph.format(format)

    def __str__(self) -> str:
        return self.format("text")

    def __reduce__(self) -> tuple[Callable[[str], "Topology"], tuple[str]]:
        return Topology.parse, (self.format("json"),)

    def node(self, id: str) -> Node:
        """Return the node with this id."""
        return self.nodes[self._graph.index(id)]

    def all(self, kind: Kind) -> list[Node]:
        """Return the nodes of one kind."""
        if kind not in get_args(Kind):
            raise ValueError(f"unknown kind {kind!r}: use one of {', '.join(get_args(Kind))}")
        return [node for node in self.nodes if node.kind == kind]

    def nearest(self, node: Node | str, kind: Kind) -> list[Node]:
        """Return the other nodes of one kind on the same host, from the best route to the worst."""
        return [self.node(id) for id in self._graph.nearest(id_of(node), kind)]

    def route(self, source: Node | str, target: Node | str) -> Route:
        """Return the route with the most bandwidth, and of those the one with the least latency."""
        route = self._graph.route(id_of(source), id_of(target))
        nodes, links, bandwidth, latency = route.parts()
        ids = tuple(self.nodes[node].id for node in nodes)
        shares = tuple((self.links[link], share) for link, share in links)
        return Route(
            nodes=ids, links=shares, bandwidth=bandwidth, latency=latency, _route=route, _graph=self._graph
        )

    def shared_links(self, routes: Iterable[Route]) -> list[tuple[Link, list[int]]]:
        """Return each link that several of the routes use, with the positions of those routes."""
        routes = list(routes)
        if any(route._graph is not self._graph for route in routes):
            raise ValueError("a route is of another graph, or from before this one was refreshed or measured")
        shared = self._graph.shared_links([route._route for route in routes])
        return [(self.links[link], users) for link, users in shared]

    def bind(self, array: Any, memories: Nodes, policy: Policy = "strict") -> None:
        """Say where the pages of a contiguous array are to come from when they are first written.

        ``strict`` fills the memories in turn, ``preferred`` then goes on to any other, and ``interleaved``
        deals pages to each in turn. Only managed memory can be bound to a GPU's.
        """
        self._graph.bind(array, ids_of(memories), policy, False)

    def migrate(self, array: Any, memories: Nodes, policy: Policy = "strict") -> None:
        """Like ``bind``, and also move the pages that exist."""
        self._graph.bind(array, ids_of(memories), policy, True)

    def locate(self, array: Any) -> list[tuple[Node | None, int]]:
        """Return an array's runs of bytes in order, each with its memory, or None if it has no pages yet."""
        return [(None if id is None else self.node(id), nbytes) for id, nbytes in self._graph.locate(array)]

    def pin(self, nodes: Nodes) -> list[int]:
        """Pin the calling thread to some CPUs, or to those nearest to other nodes. Return its affinity."""
        return self._graph.pin(ids_of(nodes))

    def place(self, *graphs: ComputeGraph) -> Plan:
        """Find the plan with which the graphs, running together, finish soonest. It is experimental."""

        def by_id(predicate: Predicate) -> Callable[[str], object]:
            return lambda id: predicate(self, self.node(id))

        given = [(one._graph, [(stage, by_id(test)) for stage, test in one._predicates]) for one in graphs]
        return Plan(self._graph.place(given), self._graph)
