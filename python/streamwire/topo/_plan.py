"""What placement gives. Nodes are named by their ids."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from .. import _native


@dataclass(frozen=True)
class Buffer:
    """Room in a memory for ``slots`` pieces of ``nbytes``. A lane's buffers of one ``block`` share it."""

    memory: str
    nbytes: int
    slots: int
    block: int


@dataclass(frozen=True)
class Transfer:
    """How one flow travels in one lane: from the buffer that is written, by any stops, to the one read."""

    route: tuple[str, ...]
    bandwidth: float | None
    source: Buffer | None
    stops: tuple[Buffer, ...]
    target: Buffer | None


@dataclass(frozen=True)
class Lane:
    """A run of chunks, with a device for each stage and a transfer for each flow."""

    chunks: range
    devices: tuple[str, ...]
    transfers: tuple[Transfer, ...]


@dataclass(frozen=True)
class StagePlan:
    """Where a stage runs, and why."""

    name: str
    devices: tuple[str, ...]
    why: str


@dataclass(frozen=True)
class Flow:
    """A flow, as ``ComputeGraph.flow`` takes it."""

    source: str
    target: str
    nbytes: int
    item: int
    per_chunk: bool


@dataclass(frozen=True)
class GraphPlan:
    """One graph's predicted seconds, and its chunks with their reason. Stages are in running order."""

    name: str
    time: float
    chunks: int
    why: str
    stages: tuple[StagePlan, ...]
    flows: tuple[Flow, ...]
    lanes: tuple[Lane, ...]


class Plan:
    """Where some graphs run, the predicted seconds, and what sets those. It prints as a report."""

    def __init__(self, plan: _native.TopoPlan, topology: _native.TopoGraph) -> None:
        self._plan, self._topology = plan, topology
        record = json.loads(self.format("json"))
        self.time: float = record["time"]
        self.why: tuple[str, ...] = tuple(record["why"])
        self.graphs: tuple[GraphPlan, ...] = tuple(map(_graph, record["graphs"]))

    def format(self, format: Literal["text", "json", "svg"]) -> str:
        """Return what ``streamwire place --format`` prints."""
        return self._plan.format(self._topology, format)

    def __str__(self) -> str:
        return self.format("text")


def _buffer(record: dict[str, Any]) -> Buffer:
    return Buffer(record["memory"], record["bytes"], record["slots"], record["block"])


def _transfer(record: dict[str, Any]) -> Transfer:
    source, target = (_buffer(record[end]) if record[end] else None for end in ("source", "target"))
    return Transfer(
        tuple(record["route"]), record["bandwidth"], source, tuple(map(_buffer, record["stops"])), target
    )


def _lane(record: dict[str, Any]) -> Lane:
    chunks = range(record["chunks"]["start"], record["chunks"]["end"])
    return Lane(chunks, tuple(record["devices"]), tuple(map(_transfer, record["transfers"])))


def _graph(record: dict[str, Any]) -> GraphPlan:
    stages = tuple(StagePlan(one["name"], tuple(one["devices"]), one["why"]) for one in record["stages"])
    flows = tuple(
        Flow(one["from"], one["to"], one["bytes"], one["item"], one["per_chunk"]) for one in record["flows"]
    )
    lanes = tuple(map(_lane, record["lanes"]))
    return GraphPlan(record["name"], record["time"], record["chunks"], record["why"], stages, flows, lanes)
