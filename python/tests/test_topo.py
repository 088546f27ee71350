"""streamwire.topo."""

import json
import mmap
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import streamwire as sw
from streamwire import topo

ROOT = Path(__file__).parents[2]
SERVER = ROOT / "crates/streamwire-topo/tests/samples/server.xml"
MIB = 1 << 20


@pytest.fixture
def server():
    return topo.Topology.load(SERVER)


@pytest.fixture
def live():
    return topo.Topology.live()


def own_cpu(live):
    return next(cpu for cpu in live.all("cpu") if cpu.cores)


def test_nodes_and_links_are_those_of_the_json(server):
    assert [gpu.id for gpu in server.all("gpu")] == ["gpu0", "gpu1", "gpu2"]
    gpu, memory = server.node("gpu0"), server.node("numa1")
    assert gpu.has("gpu") and gpu.has("cuda") and gpu.speed.source == "assumed" and gpu.capacity is None
    assert (memory.memory, memory.numa, memory.capacity.source) == ("dram", 1, "reported")
    assert (
        gpu.can_reach(memory)
        and not server.node("cpu0").can_reach("gpu0.mem")
        and not memory.can_reach(memory)
    )
    links = [
        (link["from"], link["to"], link["bandwidth"]) for link in json.loads(server.format("json"))["links"]
    ]
    assert [(link.source, link.target, link.bandwidth.value) for link in server.links] == links
    assert "digraph" in server.format("dot") and "<svg" in server.format("svg") and "3 GPUs" in str(server)


def test_a_graph_travels_and_joins_others(server):
    copy = pickle.loads(pickle.dumps(server))
    assert (copy.nodes, copy.links, copy.notes) == (server.nodes, server.links, server.notes)
    cluster = topo.Topology.join({"a": server, "b": copy})
    assert cluster.node("b/gpu2").host == "b" and "network" in cluster.route("a/gpu0", "b/gpu0").nodes


def test_queries(server):
    assert [cpu.id for cpu in server.nearest(server.node("gpu2"), "cpu")] == ["cpu1", "cpu0"]
    routes = [
        server.route(*ends) for ends in [("numa0", "gpu0.mem"), ("numa1", "gpu2.mem"), ("numa0", "gpu1.mem")]
    ]
    assert routes[0].nodes == ("numa0", *(link.target for link, _ in routes[0].links))
    assert routes[0].bandwidth == min(link.bandwidth.value for link, _ in routes[0].links)
    shared = {link.source: users for link, users in server.shared_links(routes)}
    assert shared == {"numa0": [0, 2], "cpu0": [0, 2]}
    with pytest.raises(ValueError, match="another graph"):
        topo.Topology.load(SERVER).shared_links(routes)


def test_a_plan_follows_a_predicate(server):
    asked = []

    def beside_the_second_cpu(machine, node):
        asked.append(node.id)
        return machine.nearest(node, "cpu")[0].id == "cpu1"

    mine = topo.ComputeGraph("mine").stage("work", 1e13, requires="gpu", only_if=beside_the_second_cpu)
    plan = server.place(
        mine.flow("@host", "work", 1e9), topo.ComputeGraph.load(ROOT / "examples/search.toml")
    )
    mine, search = plan.graphs
    assert asked == ["gpu0", "gpu1", "gpu2"] and mine.stages[0].devices == ("gpu2",)
    assert mine.flows == (topo.Flow(source="@host", target="work", nbytes=10**9, item=1, per_chunk=False),)
    load = mine.lanes[0].transfers[0]
    assert (load.route[0], load.source) == ("numa0", None)
    assert load.target == topo.Buffer(memory="gpu2.mem", nbytes=10**9, slots=1, block=0)
    assert [chunk for lane in search.lanes for chunk in lane.chunks] == list(range(search.chunks))
    assert plan.time >= search.time > 0 and plan.why[0] in str(plan) and "mine/work" in plan.format("svg")


def test_what_a_predicate_raises_comes_out(server):
    graph = topo.ComputeGraph().stage("work", 1, only_if=lambda _, node: node.id == "gpu0" or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        server.place(graph)


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda _: topo.Topology.load("absent.xml"), OSError, "absent.xml"),
        (lambda _: topo.Topology.parse('{"nodes": [],\n"links": [3]}'), ValueError, "line 2"),
        (lambda _: topo.Topology.parse("<a>" * 200 + "</a>" * 200), sw.Limit, "128"),
        (lambda _: topo.ComputeGraph.parse("[[stage]]\nname = 'a'\nwrok = 1"), ValueError, "line 3.*wrok"),
        (lambda _: topo.ComputeGraph().flow("a", "b", -1), ValueError, "whole number of bytes"),
        (lambda server: server.node("gpu9"), ValueError, "gpu9"),
        (lambda server: server.all("tpu"), ValueError, "tpu"),
        (lambda server: server.nearest("gpu0", "tpu"), ValueError, "tpu"),
        (lambda server: server.format("png"), ValueError, "png"),
        (lambda server: server.refresh(), ValueError, "only the live graph"),
        (lambda server: server.locate(np.zeros(8)[::2]), ValueError, "not contiguous"),
        (lambda server: server.locate(3), TypeError, "int"),
        (
            lambda server: server.place(topo.ComputeGraph().stage("a", 1).flow("a", "b", 1)),
            ValueError,
            "no stage",
        ),
        (
            lambda server: server.place(topo.ComputeGraph().stage("a", 1, requires=["fp4"])),
            topo.Impossible,
            "fp4",
        ),
    ],
)
def test_a_mistake_names_its_cause(server, call, kind, text):
    with pytest.raises(kind, match=text):
        call(server)


def test_a_thread_is_pinned(live):
    cpu, before = own_cpu(live), os.sched_getaffinity(0)
    with ThreadPoolExecutor(1) as pool:
        threads, allowed = pool.submit(lambda: (live.pin(cpu), os.sched_getaffinity(0))).result()
    assert set(threads) == allowed == {thread for core in cpu.cores for thread in core}
    assert os.sched_getaffinity(0) == before


def test_pages_go_where_they_are_bound(live):
    memory, pages = live.nearest(own_cpu(live), "memory")[0], mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    try:
        live.bind(array, memory)
    except OSError as error:
        pytest.skip(str(error))
    array[: 4 * MIB] = 7
    live.migrate(array, [memory.id], "interleaved")
    assert live.locate(pages) == [(memory, 4 * MIB), (None, 4 * MIB)] and (array[: 4 * MIB] == 7).all()


def test_measured_figures_outlast_a_refresh(live):
    live.measure()
    measured = [link for link in live.links if link.bandwidth.source == "measured"]
    live.refresh()
    assert measured and set(measured) <= set(live.links)


def test_managed_memory_moves_to_a_gpu(live):
    cupy = pytest.importorskip("cupy")
    if not live.all("gpu"):
        pytest.skip("there is no GPU")
    array = cupy.ndarray(8 * MIB, cupy.uint8, cupy.cuda.malloc_managed(8 * MIB))
    array.fill(7)
    address = cupy.cuda.Device().pci_bus_id.lower()
    memory = live.nearest(next(gpu for gpu in live.all("gpu") if gpu.pci == address), "memory")[0]
    live.migrate(array, memory)
    assert live.locate(array) == [(memory, 8 * MIB)] and (array == 7).all()


@pytest.mark.parametrize("page", ["topology", "placement"])
def test_the_manual(page):
    programs = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert programs
    for program in programs:
        subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
