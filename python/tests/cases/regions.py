"""Regions: put, get and signals."""

import gc
import pickle
import time
import weakref

import numpy as np
import pytest

import streamwire as sw
from cases.gpu import is_busy, warm
from harness import BRIEF, LONG, assert_same, case, eventually, values

STREAMED = ("gpu-cupy", "gpu-torch-native", "gpu-torch-expandable")
SHAREABLE = ("cpu-numpy", "cpu-torch", *STREAMED)


def link(comm, array, *signals, **options):
    """Register an array, and attach the peer's."""
    region, channel = comm.register(array, *signals, **options), comm.channel(1 - comm.rank)
    channel.send(region.key)
    remote = comm.attach(channel.recv())
    comm.barrier()
    return region, remote


@case(*SHAREABLE)
def puts_and_gets_reach_a_region(comm, kit):
    for count in (3, 10 * LONG):
        own, theirs = (values(count, seed=seed) for seed in (comm.rank, 1 - comm.rank))
        board, data, back = kit.put(np.zeros(count + 2, "float32")), kit.put(own), kit.put(own * 0)
        region, remote = link(comm, board)
        assert (region.nbytes, region.signals, region.permission) == (4 * count + 8, 1, "rw")
        assert (remote.owner, remote.nbytes, remote.on_device) == (1 - comm.rank, region.nbytes, kit.gpu)
        assert not kit.gpu or (remote.path == "direct") == kit.local, remote.path
        with region, remote:
            remote.put(data, 4, signal=0)
            region.wait()
            assert_same(kit.get(board), np.pad(theirs, 1))
            remote.get(back, offset=4)
            assert_same(kit.get(back), own)
            remote.get(host := own * 0, 4)
            assert_same(host, own)
            comm.barrier()
            remote.put(np.float32([7]))
            remote.flush()
            comm.barrier()
            assert kit.get(board)[0] == 7


@case(*SHAREABLE)
def signals_are_counted_and_told_apart(comm, kit):
    region, remote = link(comm, kit.put(np.zeros(1)), 3)
    assert not region.test() and region.test_any() is None
    with pytest.raises(sw.Timeout):
        region.wait_any(timeout=BRIEF)
    comm.barrier()
    for signal in (2, 1, 1, 1):
        remote.signal(signal)
    assert region.wait_any([0, 1], take=2, peer=1 - comm.rank) == 1
    assert region.wait_any([1]) == 1
    assert not region.test(1) and not region.test(2, take=2)
    assert region.test_any(range(3)) == 2 and region.test_any() is None
    region.wait(0, peer=sw.NULL)
    comm.barrier()


@case("cpu-numpy")
def a_signal_follows_the_puts_and_gets_of_a_cpu_stream(comm, kit):
    board, stream, worker, seen = np.zeros(LONG), sw.CpuStream(), sw.CpuStream(), []
    region, remote = link(comm, board)
    signals = [remote.signal, lambda: remote.put(b"", signal=0), lambda: remote.signal(stream=stream)]
    for number, signal in enumerate(signals, 1):
        region.wait(stream=worker)
        worker.run(lambda: seen.append(board.sum() / LONG))
        stream.run(time.sleep, BRIEF)
        remote.put(np.full(LONG, float(number)), stream=stream)
        signal()
        worker.synchronize()
        comm.barrier()
    assert seen == [1, 2, 3]
    stream.run(time.sleep, BRIEF)
    remote.get(back := np.zeros(LONG), stream=stream)
    remote.signal()
    region.wait()
    board[:] = 0
    remote.flush(stream=stream)
    stream.synchronize()
    assert back.sum() == 3 * LONG


@case(*SHAREABLE)
def a_wrong_access_changes_nothing(comm, kit):
    board, data = kit.put(np.zeros(8, "uint8")), kit.put(np.ones(4, "uint8"))
    region, remote = link(comm, board)
    readable, writable = (link(comm, board, 0, permission=name) for name in "rw")
    damaged = bytes([region.key[0] ^ 1]) + region.key[1:]
    wrong = [
        ("out of bounds", lambda: remote.put(data, 5, 0)),
        ("out of bounds", lambda: remote.get(data, 2**63 - 1)),
        ("offset", lambda: remote.put(data, -1)),
        ("offset", lambda: remote.get(data, 2**64)),
        ("signal", lambda: remote.put(data, 0, 1)),
        ("from 0 up", lambda: remote.signal(-1)),
        ("signal", lambda: region.wait(1)),
        ("take", lambda: region.wait(0, -1)),
        ("rank", lambda: region.wait(peer=2)),
        ("empty", lambda: region.wait_any([])),
        ("overlaps", lambda: remote.put(data, layout=sw.Layout.indexed([0, 1], 2))),
        ("layout", lambda: remote.put(data, layout=sw.Layout.indexed([0, 4], 3))),
        ("out of bounds", lambda: remote.put(data, 3, layout=sw.Layout.indexed([4, 0], 2))),
        ("permission to write", lambda: readable[1].put(data)),
        ("permission to read", lambda: writable[1].get(data)),
        ("read-only", lambda: remote.get(b"four")),
        ("key", lambda: comm.attach(damaged)),
        ("key", lambda: comm.attach(b"")),
        ("contiguous", lambda: comm.register(board[::2])),
        ("permission", lambda: comm.register(board, permission="x")),
        ("signals", lambda: comm.register(board, 2**40)),
        ("permission='r'", lambda: comm.register(b"constant")),
    ]
    for names, call in wrong:
        with pytest.raises(ValueError, match=names):
            call()
    mistyped = [
        lambda: comm.attach(region.key.hex()),
        lambda: comm.attach(len(region.key)),
        lambda: comm.attach(region),
        lambda: comm.register([1, 2]),
        lambda: remote.put(data, 1.5),
        lambda: remote.put(data, layout=[0, 4]),
        lambda: region.wait_any(0),
    ]
    for call in mistyped:
        with pytest.raises(TypeError):
            call()
    remote.flush()
    comm.barrier()
    assert not kit.get(board).any() and kit.get(data).all() and not region.test()
    comm.barrier()
    remote.put(data, 4, 0)
    region.wait()
    assert kit.get(board).tolist() == [0] * 4 + [1] * 4
    comm.barrier()


@case("cpu-numpy")
def read_only_and_allocated_memory_is_registered(comm, kit):
    region, remote = link(comm, b"constant", permission="r")
    remote.get(out := bytearray(5), 3)
    assert (out, remote.permission) == (b"stant", "r")
    comm.barrier()
    region, remote = link(comm, memory := comm.alloc(4))
    remote.put(b"abcd", signal=0)
    region.wait()
    assert np.asarray(memory).tobytes() == b"abcd" and (remote.path == "direct") == kit.local
    comm.attach(memoryview(pickle.loads(pickle.dumps(region.key)))).put(b"own", 1, 0)
    region.wait(peer=comm.rank)
    assert np.asarray(memory).tobytes() == b"aown"
    comm.barrier()


@case(*SHAREABLE)
def closing_revokes_the_key_and_lets_go_of_the_array(comm, kit):
    board, data = kit.put(np.zeros(LONG)), kit.put(np.ones(LONG))
    alive = weakref.ref(board.untyped_storage() if kit.library == "torch" else board)
    region, remote = link(comm, board)
    del board
    gc.collect()
    remote.put(data, signal=0)
    assert region.wait_any() == 0 and alive() is not None
    remote.flush()
    comm.barrier()
    region.close()
    region.close()
    eventually(lambda: comm.check() or alive() is None)
    comm.barrier()
    for call in (lambda: remote.put(data), lambda: comm.attach(region.key)):
        with pytest.raises(sw.Closed, match="revoked|closed"):
            call()
    remote.close()
    remote.close()
    for call in (region.wait, region.test, region.device_handle, remote.signal, remote.flush):
        with pytest.raises(sw.Closed, match="is closed"):
            call()


@case("cpu-numpy")
def a_region_that_is_dropped_or_left_by_an_exception_closes(comm, kit):
    arrays = [np.zeros(LONG), np.zeros(LONG)]
    alive = [weakref.ref(array) for array in arrays]
    link(comm, arrays.pop())
    region, remote = link(comm, arrays.pop())
    with pytest.raises(KeyError), region, remote:
        raise KeyError
    eventually(lambda: not any(one() is not None for one in alive))
    with pytest.raises(ValueError, match="device memory"):
        comm.register(np.zeros(1)).device_handle()


@case("cpu-torch", "gpu-torch-native")
def autograd_notices_a_signal(comm, kit):
    saved, weight = kit.put(np.ones(2)), kit.put(np.ones(2)).requires_grad_()
    region, remote = link(comm, saved)
    loss = (weight * saved).sum()
    kit.synchronize()
    remote.put(np.zeros(2), signal=0)
    region.wait()
    kit.synchronize()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="copy"):
        comm.register(kit.put(np.complex64([1j])).conj(), permission="r")
    comm.barrier()


@case(*STREAMED)
def region_calls_go_on_the_current_stream(comm, kit):
    data, board, out = (warm(kit, kit.put(np.zeros(LONG))) for _ in range(3))
    stream, other = kit.stream(), kit.stream()
    with kit.using(stream):
        kit.delay(0.2)
        board += 5
        region, remote = link(comm, board)
        remote.get(out)
        assert kit.get(out).sum() == 5 * LONG, "it was attached before its stream had filled it"
        for number, named in enumerate([None, other], 1):
            comm.barrier()
            if comm.rank == 0:
                kit.delay(0.5)
                data += 1
                remote.put(data, stream=named)
                remote.signal()
                assert named or is_busy(stream)
                kit.synchronize()
            else:
                region.wait()
                assert is_busy(stream)
                assert kit.get(board).sum() == number * LONG
    comm.barrier()


@case(*STREAMED)
def region_calls_are_captured(comm, kit):
    data = warm(kit, kit.put(np.zeros((LONG, 2), "float32")))
    board, total = (kit.put(np.zeros(LONG, "float32")) for _ in range(2))
    total += board
    kit.synchronize()
    region, remote = link(comm, board, 2)

    def body():
        data.__iadd__(1)
        remote.put(data[:, 1])
        remote.signal(0)
        region.wait(0)
        total.__iadd__(board)
        remote.signal(1)
        region.wait(1)
        remote.flush()

    replay = kit.capture(body)
    comm.barrier()
    for _ in range(10):
        replay()
    kit.synchronize()
    assert set(kit.get(total).tolist()) == {55}
    comm.barrier()


@case("gpu-cupy", "gpu-torch-async")
def memory_that_cannot_be_shared_is_refused(comm, kit):
    if kit.library == "torch":
        refused = {"cudaMallocAsync": kit.put(np.zeros(LONG))}
    else:
        import cupy

        allocators = {
            "cudaMallocAsync": cupy.cuda.malloc_async,
            "cudaMallocManaged": cupy.cuda.malloc_managed,
        }
        refused = {name: cupy.ndarray(LONG, "uint8", allocate(LONG)) for name, allocate in allocators.items()}
    for name, array in refused.items():
        with pytest.raises(ValueError, match=f"{name}.*use alloc"):
            comm.register(array)
    region, remote = link(comm, memory := comm.alloc(8 * LONG, device=True))
    remote.put(kit.put(np.ones(LONG)), signal=0)
    region.wait()
    comm.copy(memory, out := np.zeros(LONG))
    assert out.all()
    kit.synchronize()
    comm.barrier()


KERNEL = """
#include "streamwire_region.cuh"

extern "C" __global__ void trade(sw_remote_handle remote, sw_region_handle region, int* data,
                                 volatile int* board, int* right) {
  for (int round = 1; round <= 5; round++) {
    data[threadIdx.x] = 100 * round + threadIdx.x;
    if (sw_put_signal_block(remote, data, blockDim.x * sizeof(int), 0, 0) < 0) return;
    if (sw_wait_signal_block(region, 0, 1) < 0) return;
    atomicAdd(right, board[threadIdx.x] == 100 * round + threadIdx.x);
    if (sw_signal_block(remote, 1) < 0 || sw_wait_signal_block(region, 1, 1) < 0) return;
  }
}
"""


@case("gpu-cupy", where=lambda kit: kit.local)
def raw_kernels_put_and_wait(comm, kit):
    import cupy

    kernel = cupy.RawKernel(KERNEL, "trade", options=(f"-I{sw.get_include()}",))
    kernel.compile()
    data, board, right = (kit.put(np.zeros(count, "int32")) for count in (64, 64, 1))
    comm.barrier(timeout=60)
    region, remote = link(comm, board, 2)
    handles = remote.device_handle(), region.device_handle()
    comm.barrier()
    kernel((1,), (64,), (*handles, data, board, right))
    assert kit.get(right)[0] == 5 * 64
    remote.close()
    comm.barrier()
    region.close()
