"""What placement gives. Nodes are named by their ids."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from .. import _native


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """Room in a memory for ``slots`` pieces of ``nbytes``. A lane's buffers of one ``block`` share it."""

    memory: str
    nbytes: int
    slots: int
    block: int


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """How one flow travels in one lane: from the buffer that is written, by any stops, to the one read."""

    route: tuple[str, ...]
    bandwidth: float | None
    source: Buffer | None
    stops: tuple[Buffer, ...]
    target: Buffer | None


@dataclass(frozen=True, kw_only=True)
class Lane:
    """A run of chunks, with a device for each stage and a transfer for each flow."""

    chunks: range
    devices: tuple[str, ...]
    transfers: tuple[Transfer, ...]


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    """Where a stage runs, and why."""

    name: str
    devices: tuple[str, ...]
    why: str


@dataclass(frozen=True, kw_only=True)
class Flow:
    """A flow, as ``ComputeGraph.flow`` takes it."""

    source: str
    target: str
    nbytes: int
    item: int
    per_chunk: bool


@dataclass(frozen=True, kw_only=True)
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
    return Buffer(
        memory=record["memory"], nbytes=record["bytes"], slots=record["slots"], block=record["block"]
    )


def _transfer(record: dict[str, Any]) -> Transfer:
    source, target = (_buffer(record[end]) if record[end] else None for end in ("source", "target"))
    route, stops = tuple(record["route"]), tuple(map(_buffer, record["stops"]))
    return Transfer(route=route, bandwidth=record["bandwidth"], source=source, stops=stops, target=target)


def _lane(record: dict[str, Any]) -> Lane:
    return Lane(
        chunks=range(record["chunks"]["start"], record["chunks"]["end"]),
        devices=tuple(record["devices"]),
        transfers=tuple(map(_transfer, record["transfers"])),
    )


def _stage(record: dict[str, Any]) -> StagePlan:
    return StagePlan(name=record["name"], devices=tuple(record["devices"]), why=record["why"])


def _flow(record: dict[str, Any]) -> Flow:
    cuts = {key: record[key] for key in ("item", "per_chunk")}
    return Flow(source=record["from"], target=record["to"], nbytes=record["bytes"], **cuts)


def _graph(record: dict[str, Any]) -> GraphPlan:
    return GraphPlan(
        stages=tuple(map(_stage, record["stages"])),
        flows=tuple(map(_flow, record["flows"])),
        lanes=tuple(map(_lane, record["lanes"])),
        **{key: record[key] for key in ("name", "time", "chunks", "why")},
    )
