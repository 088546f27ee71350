"""The machine as a graph: see it, place work on it, and bind memory and threads to it.

    from streamwire import topo

    machine = topo.Topology.live()
    memory = machine.nearest("gpu0", "memory")[0]

It needs no communicator. Placement (``ComputeGraph``, ``Topology.place`` and ``Plan``) is experimental.
"""

from ._compute import ComputeGraph, Impossible
from ._parts import Figure, Link, Node, Route
from ._plan import Buffer, Flow, GraphPlan, Lane, Plan, StagePlan, Transfer
from ._topology import Topology

__all__ = [
    "Buffer",
    "ComputeGraph",
    "Figure",
    "Flow",
    "GraphPlan",
    "Impossible",
    "Lane",
    "Link",
    "Node",
    "Plan",
    "Route",
    "StagePlan",
    "Topology",
    "Transfer",
]

# Pickles name a class by its module, and the private ones may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
