"""Matching, requests, CPU streams and errors."""

import asyncio
import math
import threading
import time

import numpy as np
import pytest

import streamwire as sw
from harness import BRIEF, LONG, assert_same, case, values

USUAL = ("cpu-numpy", "gpu-cupy")


@case(*USUAL)
def wildcards_probes_and_the_null_peer(comm, kit):
    peer, out = 1 - comm.rank, kit.put(np.zeros(4, "int32"))
    assert comm.try_probe(sw.ANY, sw.ANY) is None
    comm.barrier()
    for tag in (3, 2**32 - 1):
        comm.send(kit.put(np.int32([tag % 7])), peer, tag)
    assert comm.probe(sw.ANY, sw.ANY).nbytes == 4
    assert comm.recv(out, peer, 2**32 - 1).tag == 2**32 - 1
    status = comm.recv(out, sw.ANY, sw.ANY)
    assert (status.source, status.tag, kit.get(out).tolist()) == (peer, 3, [3, 0, 0, 0])
    comm.send(out, sw.NULL)
    assert comm.recv(out, sw.NULL).source is sw.NULL
    assert comm.path(peer).link == ("shared memory" if kit.local else "UCX")
    route = comm.path(peer).route("host", "host", 8)
    assert route.send_first == route.receive_first == ("inline" if kit.local else "staged (link is ucx)")


@case("cpu-numpy")
def wrong_arguments_name_their_cause(comm, kit):
    data = np.zeros(2)
    wrong = [
        (ValueError, "peer", lambda: comm.send(data, -1)),
        (ValueError, "no rank 2", lambda: comm.recv(data, 2)),
        (ValueError, "ANY", lambda: comm.send(data, sw.ANY)),
        (ValueError, "ANY", lambda: comm.recv_init(data, 0, sw.ANY)),
        (ValueError, "tag", lambda: comm.send(data, 0, -1)),
        (ValueError, "tag", lambda: comm.recv(data, 0, 2**70)),
        (ValueError, "timeout", lambda: comm.recv(data, 0, timeout=-1)),
        (ValueError, "timeout", lambda: comm.recv(data, 0, timeout=math.nan)),
        (ValueError, "uses none", lambda: comm.send(data, 0, stream=0)),
        (ValueError, "overlaps", lambda: comm.exchange([(data, 0)], [(data[1:], 0)])),
        (TypeError, "peer", lambda: comm.send(data, None)),
        (TypeError, "stream", lambda: comm.send(data, 0, stream="default")),
        (TypeError, "tuple", lambda: comm.exchange([data])),
        (TypeError, "request", lambda: sw.wait_any([data])),
    ]
    for kind, names, call in wrong:
        with pytest.raises(kind, match=names):
            call()
    comm.barrier()
    assert comm.try_probe(sw.ANY, sw.ANY) is None


@case("cpu-numpy")
def failures_have_kinds(comm, kit):
    peer, out = 1 - comm.rank, np.zeros(2)
    with pytest.raises(sw.Timeout, match=f"recv from rank {peer} with tag 4") as raised:
        comm.recv(out, peer, 4, timeout=BRIEF)
    assert (raised.value.peer, raised.value.tag, isinstance(raised.value, TimeoutError)) == (peer, 4, True)
    with pytest.raises(sw.Timeout):
        comm.irecv(out, peer, 4).wait(timeout=BRIEF)
    comm.send(np.ones(3), peer)
    with pytest.raises(sw.Truncated):
        comm.recv(out, peer)
    assert not out.any()
    derived = comm.dup()
    channel = derived.channel(peer)
    derived.close()
    for call in (lambda: derived.send(out, peer), derived.barrier, channel.recv, lambda: channel.send(1)):
        with pytest.raises(sw.Closed, match="closed"):
            call()


@case(*USUAL)
def a_failure_on_a_stream_is_raised_later(comm, kit):
    stream, out = None if kit.gpu else sw.CpuStream(), kit.put(np.zeros(2))
    comm.recv(out, 1 - comm.rank, stream=stream, timeout=BRIEF)
    with pytest.raises(sw.Timeout):
        kit.synchronize() if kit.gpu else stream.synchronize()
        comm.check()


@case(*USUAL)
def requests_are_tested_and_waited_for(comm, kit):
    peer, outs = 1 - comm.rank, [kit.put(np.zeros((3, 2))) for _ in range(3)]
    requests = [comm.irecv(out[:, 0], peer, tag) for tag, out in enumerate(outs)]
    assert not any(request.test() for request in requests)
    with pytest.raises(sw.Timeout):
        sw.wait_any(requests, timeout=BRIEF)
    for tag in (2, 0, 1):
        comm.barrier()
        comm.send(np.full(3, tag + 1.0), peer, tag)
        assert sw.wait_any(requests) == tag
        assert requests[tag].test()
        assert kit.get(outs[tag]).tolist() == [[tag + 1, 0]] * 3
    assert sw.wait_any(requests) is None
    assert [status.tag for status in sw.wait_all(requests)] == [0, 1, 2]


@case(*USUAL)
def a_request_is_over_only_when_its_view_is_filled(comm, kit):
    stream, out = None if kit.gpu else sw.CpuStream(), kit.put(np.zeros((LONG, 2)))
    request = comm.irecv(out[:, 1], 1 - comm.rank, stream=stream)
    sent = comm.isend(kit.put(np.ones(LONG)), 1 - comm.rank, stream=stream)
    sw.wait_all([request, sent])
    assert request.synchronize().nbytes == 8 * LONG
    assert kit.get(out).sum(0).tolist() == [0, LONG]


@case("cpu-numpy")
def cpu_streams_order_functions_and_transfers(comm, kit):
    stream, other, seen = sw.CpuStream(), sw.CpuStream(), []
    data, out = np.zeros((LONG, 2)), np.zeros((2, LONG))
    stream.run(time.sleep, BRIEF)
    stream.run(data.fill, comm.rank + 1)
    comm.exchange([(data, 1 - comm.rank)], [(out.T, 1 - comm.rank)], stream=stream)
    comm.host_task(stream, other, lambda: seen.append(out.sum()))
    comm.barrier(stream=stream)
    comm.wait_for(other, stream)
    other.synchronize()
    assert seen == [2 * LONG * (2 - comm.rank)]
    stream.run(lambda: 1 / 0)
    with pytest.raises(sw.Aborted, match="ZeroDivisionError"):
        stream.synchronize()


@case("cpu-numpy")
def a_blocked_call_lets_other_threads_run(comm, kit):
    out = np.zeros(1)
    thread = threading.Thread(target=comm.recv, args=(out, comm.rank))
    thread.start()
    time.sleep(BRIEF)
    comm.send(np.ones(1), comm.rank)
    thread.join()
    assert out[0] == 1


@case(*USUAL)
def requests_are_awaited(comm, kit):
    peer, outs = 1 - comm.rank, [kit.put(np.zeros(LONG, "float32")) for _ in range(20)]
    data = [kit.put(values(LONG, seed=tag)) for tag in range(20)]

    async def receive(request):
        return (await request).tag

    async def main():
        requests = [comm.irecv(out, peer, tag) for tag, out in enumerate(outs)]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receive(requests[0]), BRIEF)
        tasks = asyncio.gather(*map(receive, requests + requests[:1]))
        await asyncio.to_thread(comm.barrier)
        await asyncio.gather(*(receive(comm.isend(data[tag], peer, tag)) for tag in reversed(range(20))))
        assert await tasks == [*range(20), 0]
        with pytest.raises(sw.Timeout):
            await comm.irecv(np.zeros(1), peer, timeout=BRIEF)

    asyncio.run(main())
    for tag, out in enumerate(outs):
        assert_same(kit.get(out), values(LONG, seed=tag))


@case("cpu-numpy")
def a_dropped_receive_that_is_over_fills_its_view(comm, kit):
    out = np.zeros((4, 2))
    request = comm.irecv(out[:, 1], 1 - comm.rank)
    comm.send(np.ones(4), 1 - comm.rank)
    comm.barrier()
    del request
    assert out.tolist() == [[0, 1]] * 4
