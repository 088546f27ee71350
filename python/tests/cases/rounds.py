"""Persistent and partitioned requests, and collectives."""

import asyncio
import time

import ml_dtypes
import numpy as np
import pytest

import streamwire as sw
from harness import BRIEF, LONG, CountingSelector, assert_same, case, eventually, values

WRITABLE = ("cpu-numpy", "cpu-torch", "gpu-cupy", "gpu-torch")


@case(*WRITABLE)
def persistent_requests_carry_each_round(comm, kit):
    for take in (lambda a: a, lambda a: a[:, 1]):
        data, out = kit.put(np.zeros((LONG, 2))), kit.put(np.zeros((LONG, 2)))
        requests = [comm.send_init(take(data), 1 - comm.rank), comm.recv_init(take(out), 1 - comm.rank)]
        sw.match(requests)
        assert sw.try_match(requests)
        for number in range(1, 5):
            data += 1
            sw.start_all(requests)
            assert requests[0].is_active
            with pytest.raises(ValueError, match="active"):
                requests[0].start()
            if number % 2:
                assert sw.wait_all(requests)[1].source == 1 - comm.rank
            else:
                assert [request.synchronize().tag for request in requests] == [0, 0]
            assert kit.get(out).sum() == number * take(np.zeros((LONG, 2))).size
        for request in requests:
            request.free()
        with pytest.raises(ValueError, match="freed"):
            requests[0].start()


@case(*WRITABLE)
def partitions_travel_one_by_one(comm, kit):
    for take in (lambda a: a, lambda a: a[:, ::2]):
        whole = kit.put(np.zeros((12, 10), "float32"))
        if comm.rank == 0:
            request = comm.send_init(take(whole), 1, partitions=4)
        else:
            request = comm.recv_init(take(whole), 0, partitions=3)
        for number in range(1, 4):
            whole += 1 - comm.rank
            request.start()
            if comm.rank == 0:
                request.prepare()
                request.pready_range(0, 2)
                with pytest.raises(ValueError, match="partition 4"):
                    request.pready(4)
                comm.barrier()
                request.pready_list([3, 2])
            else:
                while not request.parrived(0):
                    pass
                assert (take(kit.get(whole))[:4] == number).all()
                assert not request.has_arrived(2) and not request.test()
                comm.barrier()
            request.wait()
            assert (take(kit.get(whole)) == number).all()


@case("cpu-numpy", "gpu-cupy")
def persistent_requests_are_awaited(comm, kit):
    out = kit.put(np.zeros(3))
    requests = [comm.send_init(kit.put(np.ones(3)), 1 - comm.rank), comm.recv_init(out, 1 - comm.rank)]

    async def main():
        sw.start_all(requests)
        return [(await request).nbytes for request in requests]

    assert asyncio.run(main()) == [24, 24]
    assert kit.get(out).tolist() == [1, 1, 1]
    sw.start_all(requests)
    assert {sw.wait_any(requests), sw.wait_any(requests), sw.wait_any(requests)} == {0, 1, None}


@case(where=lambda kit: kit.mutable)
def collectives_take_any_array(comm, kit):
    narrow = [ml_dtypes.bfloat16] if "bfloat16" in kit.narrow_floats else []
    for dtype in ["int32", "float16", "float64", *narrow]:
        both = np.stack([values((5, 4), dtype, seed) for seed in range(2)])
        for op, combine in [("sum", np.add), ("min", np.minimum), ("max", np.maximum)]:
            comm.allreduce(data := kit.put(both[comm.rank]), op)
            assert_same(kit.get(data), combine(*both))
        comm.allgather(kit.put(both[comm.rank]), out := kit.put(np.zeros_like(both)))
        assert_same(kit.get(out), both)
        comm.broadcast(data := kit.put(both[comm.rank]), 1)
        assert_same(kit.get(data), both[1])
    data = kit.put(np.full((3, 2), comm.rank + 1.0))
    comm.allreduce(kit.view(data, lambda a: a[:, 1]))
    assert kit.get(data).tolist() == [[comm.rank + 1, 3]] * 3


@case("cpu-numpy")
def a_wrong_collective_fails_every_rank(comm, kit):
    wrong = [
        lambda: comm.allreduce(np.ones(2), "mean"),
        lambda: comm.allreduce(np.ones(2), np.add),
        lambda: comm.allreduce(np.ones(2, "U1")),
        lambda: comm.allreduce(np.ones(2), stream="default"),
        lambda: comm.broadcast(np.ones(2), 0, timeout=-1),
        lambda: comm.dup(timeout=-1),
        lambda: comm.split(0, key="first"),
        lambda: comm.allgather(np.ones(2), np.ones(4, "int64")),
    ]
    for call in wrong:
        with pytest.raises((ValueError, TypeError) if comm.rank == 0 else sw.Error) as raised:
            call() if comm.rank == 0 else comm.allreduce(np.ones(2))
        assert not isinstance(raised.value, sw.Timeout)
    comm.allreduce(total := np.array(1 + 1j))
    assert total == 2 + 2j
    alone = comm.split(comm.rank)
    assert (alone.rank, alone.size, comm.split(None)) == (0, 1, None)
    assert comm.split(0, -comm.rank).rank == 1 - comm.rank


@case("cpu-numpy", "gpu-cupy")
def awaits_of_rounds_take_no_threads_and_can_be_cancelled(comm, kit):
    arrays = [kit.put(np.full(LONG, 1 - comm.rank, "int8")) for _ in range(40)]
    make, selector = comm.recv_init if comm.rank else comm.send_init, CountingSelector()
    requests = [make(one, 1 - comm.rank, tag) for tag, one in enumerate(arrays)]
    if comm.rank == 0:
        for some in (requests[-1:], requests[:-1]):
            comm.barrier()
            time.sleep(0.3)
            sw.start_all(some)
            sw.wait_all(some)
        return

    async def tag_of(request):
        return (await request).tag

    async def main():
        sw.start_all(requests)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(tag_of(requests[0]), BRIEF)
        tasks = [asyncio.create_task(tag_of(request)) for request in requests[:1] + requests]
        comm.barrier()
        selector.selects = 0
        assert await tasks[-1] == 39 and not tasks[0].done()
        assert kit.gpu or selector.selects < 25, "the loop is polling"
        comm.barrier()
        assert await asyncio.gather(*tasks) == [0, *range(40)]

    loop = asyncio.SelectorEventLoop(selector)
    loop.run_until_complete(main())
    loop.close()
    assert all(kit.get(one).all() for one in arrays)


@case("cpu-numpy", "gpu-cupy")
def refused_calls_leave_a_view_as_it_was(comm, kit):
    data, out = kit.put(np.zeros((4, 2))), kit.put(np.zeros((4, 2)))
    send, recv = (
        comm.send_init(data[:, 0], 1 - comm.rank, 0, 2),
        comm.recv_init(out[:, 0], 1 - comm.rank, 0, 2),
    )
    out += 1
    send.start()
    with pytest.raises(ValueError, match="active"):
        sw.start_all([recv, send])
    recv.wait()
    assert kit.get(out).all()
    with pytest.raises(ValueError, match="partition 5"):
        send.pready_list([0, 5])
    data += 3
    recv.start()
    send.pready_list([0, 1])
    sw.wait_all([send, recv])
    assert kit.get(out).tolist() == [[3, 1]] * 4


@case("cpu-numpy")
def a_send_is_prepared_once_its_receive_has_started(comm, kit):
    data = np.full(LONG, 1 - comm.rank, "int8")
    request = (comm.recv_init if comm.rank else comm.send_init)(data, 1 - comm.rank)
    if comm.rank == 0:
        request.start()
        assert not sw.try_prepare_all([request])
    comm.barrier()
    if comm.rank == 0:
        eventually(lambda: sw.try_prepare_all([request]))
    else:
        request.start()
    request.wait()
    assert data.all()
