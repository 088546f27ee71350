"""Reports, counters, cancelling and reclaiming."""

import json
import time

import numpy as np
import pytest

import streamwire as sw
from harness import LONG, case

USUAL = ("cpu-numpy", "gpu-cupy", "gpu-torch")


@case(*USUAL)
def a_wrong_tag_is_found(comm, kit):
    data = kit.put(np.zeros(4, "int32"))
    comm.barrier()
    if comm.rank == 0:
        comm.recv(data, 1, 3)
        kit.synchronize()
        comm.recv(data, 1, 4)
        return
    comm.send(np.zeros(4, "int32"), 0, 4)
    deadline = time.monotonic() + 20
    while not (report := comm.report()).findings and time.monotonic() < deadline:
        time.sleep(0.05)
    comm.send(data, 0, 3)
    assert report.findings[0].startswith("rank 0 waits for tag 3 from rank 1 on communicator")
    assert report.findings[0].endswith("which has sent tag 4") and report.findings[0] in str(report)
    assert json.loads(report.to_json())["ranks"][0]["waits"][0]["bytes"] == 16


@case(*USUAL)
def a_cancelled_receive_leaves_its_message(comm, kit):
    peer = 1 - comm.rank
    first, second, mine = (kit.put(np.full(LONG, value, "uint8")) for value in (0, 0, 1))
    request = comm.irecv(first, peer, 5)
    assert request.cancel() and not request.cancel()
    with pytest.raises(sw.Cancelled, match="with tag 5"):
        request.wait()
    comm.barrier()
    requests = [comm.irecv(second, peer, 5), comm.isend(mine, peer, 5)]
    comm.barrier()
    assert not any(request.cancel() for request in requests)
    sw.wait_all(requests)
    assert (kit.get(first).max(), kit.get(second).min()) == (0, 1)


@case("cpu-numpy")
def a_reclaimed_array_gets_no_late_write(comm, kit):
    array = np.full(LONG, comm.rank, "uint8")
    if comm.rank == 0:
        with pytest.raises(sw.Timeout):
            comm.irecv(array, 1, 6).wait(timeout=0.01)
        comm.reclaim(timeout=20)
    comm.barrier()
    if comm.rank == 0:
        comm.recv(other := np.zeros_like(array), 1, 6)
        assert other.all() and not array.any()
    else:
        comm.send(array, 0, 6)


@case("cpu-numpy")
def a_wait_that_was_given_up_is_no_longer_reported(comm, kit):
    def states():
        return [wait["state"] for wait in json.loads(comm.report().to_json())["ranks"][comm.rank]["waits"]]

    request = comm.irecv(np.zeros(1), 1 - comm.rank, 9)
    with pytest.raises(sw.Timeout):
        sw.wait_any([request], timeout=0.05)
    deadline = time.monotonic() + 20
    while states() != ["open"] and time.monotonic() < deadline:
        time.sleep(0.1)
    assert states() == ["open"] and request.cancel()


@case("cpu-numpy")
def counters_follow_the_messages(comm, kit):
    def sent():
        return np.sum(
            [(one.sent, one.sent_bytes) for one in comm.counters() if one.peer != comm.rank], axis=0
        )

    comm.barrier()
    before, peer = sent(), 1 - comm.rank
    comm.exchange(sends=[(np.zeros(LONG, "uint8"), peer, 0)], recvs=[(np.zeros(LONG, "uint8"), peer, 0)])
    assert (sent() - before).tolist() == [1, LONG]
    assert ("direct" in {one.path for one in comm.counters()}) == kit.local
