"""Every library's arrays, of every form."""

import array
import ctypes
import gc
import random
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest

import streamwire as sw
from harness import LONG, assert_same, case, eventually, values


def views(kit):
    yield lambda a: a
    yield lambda a: a[1:, ::2]
    yield lambda a: a[:, 1]
    yield lambda a: a[:, :, 2:5]
    if kit.transposes:
        yield lambda a: a.swapaxes(0, 2)
    if kit.reverses:
        yield lambda a: a[::-1, :, ::-3]


def trade(comm, data, out, how):
    peer = 1 - comm.rank
    if how == "exchange":
        return comm.exchange([(data, peer, 5)], [(out, peer, 5)])[0]
    if how in ("wait", "synchronize"):
        requests = [comm.irecv(out, peer, 5), comm.isend(data, peer, 5)]
        return [getattr(request, how)() for request in requests][0]
    if comm.rank == 0:
        comm.send(data, peer, 5)
        return comm.recv(out, peer, 5)
    status = comm.recv(out, peer, 5)
    comm.send(data, peer, 5)
    return status


@case()
def views_arrive_logically_equal(comm, kit):
    for shape, dtype in [((3, 4, 7), "uint8"), ((40, 50, 31), "float64")]:
        own, theirs = values(shape, dtype, comm.rank), values(shape, dtype, 1 - comm.rank)
        for take in views(kit):
            for how in ("blocking", "exchange", "wait", "synchronize"):
                data, out, expected = kit.view(kit.put(own), take), kit.target(own * 0), own * 0
                status = trade(comm, data, kit.view(out, take) if kit.mutable else take(out), how)
                take(expected)[...] = take(theirs)
                assert_same(kit.get(out), expected)
                assert (status.source, status.tag, status.nbytes) == (1 - comm.rank, 5, take(own).nbytes)


@case("cpu-numpy", "gpu-cupy")
def random_layouts_are_packed_in_row_major_order(comm, kit):
    dice = random.Random(1)
    for _ in range(150):
        shape = [dice.randint(1, 6) for _ in range(dice.randint(1, 5))]
        cuts = tuple(slice(dice.randrange(n), None, dice.choice([1, 1, 2, 3, -1, -2])) for n in shape)
        axes, dtype = dice.sample(range(len(shape)), len(shape)), dice.choice(["u1", "i2", "f4", "f8", "c16"])
        whole = values(shape, dtype, dice.randrange(99))
        expected = whole[cuts].transpose(axes)
        # One end is contiguous, so that an error in packing cannot cancel one in unpacking.
        if comm.rank == 0:
            comm.send(kit.put(whole)[cuts].transpose(axes), 1)
            comm.recv((out := kit.put(whole * 0))[cuts].transpose(axes), 1)
            assert_same(kit.get(out)[cuts].transpose(axes), expected)
            assert np.count_nonzero(kit.get(out)) == expected.size
        else:
            comm.recv(out := kit.put(expected * 0), 0)
            assert_same(kit.get(out), expected)
            comm.send(out, 0)


@case()
def types_and_shapes_keep_their_values(comm, kit):
    usual = ["bool", "int8", "int64", "float16", "float32", "complex64"]
    channel = comm.channel(1 - comm.rank)
    for dtype in usual + [getattr(ml_dtypes, name) for name in kit.narrow_floats]:
        for shape in [(), (0,), (3, 0, 2), (5, 3)]:
            own, theirs = (np.asarray(values(shape, dtype, seed)) for seed in (comm.rank, 1 - comm.rank))
            trade(comm, kit.put(own), out := kit.target(own), "exchange")
            assert_same(kit.get(out), theirs)
            channel.send(kit.put(own))
            assert_same(kit.get(channel.recv()), theirs)


@case("cpu-numpy")
def every_numpy_type_moves_all_of_its_bytes(comm, kit):
    for code in [*"?bBhHiIlLqQefdgFDG", ">i4", "S3", "U2", "V5", "m8[s]"]:
        for shape in [(), (0, 2), (3, 2)]:
            data, out = np.ones(shape, code), np.zeros(shape, code)
            before = sys.getrefcount(data), sys.getrefcount(out)
            assert trade(comm, data, out, "blocking").nbytes == data.nbytes
            assert (sys.getrefcount(data), sys.getrefcount(out)) == before
            assert np.array_equal(out, data)
    with pytest.raises(ValueError, match="read-only"):
        comm.recv(np.broadcast_arrays(np.zeros(2), np.zeros((1, 2)))[0], sw.NULL)


@case(where=lambda kit: kit.mutable)
def a_short_message_leaves_the_rest_of_a_view(comm, kit):
    out = kit.put(np.full((4, 4), 9, "int32"))
    comm.exchange(
        [(kit.put(np.int32([1, 2])), 1 - comm.rank)], [(kit.view(out, lambda a: a[:, 1]), 1 - comm.rank)]
    )
    assert kit.get(out).T.tolist() == [[9] * 4, [1, 2, 9, 9], [9] * 4, [9] * 4]


@case("cpu-numpy", "cpu-torch", "gpu-cupy", "gpu-torch")
def a_dropped_array_lives_until_it_has_left_and_no_longer(comm, kit):
    for take in (lambda a: a, lambda a: a[:, ::2]):
        expected = take(values((LONG, 4)))
        if comm.rank == 1:
            out = kit.put(expected * 0)
            comm.barrier()
            comm.send(b"g", 0, 77)
            comm.recv(out, 0)
            assert_same(kit.get(out), expected)
            continue
        data = take(kit.put(values((LONG, 4))))
        alive = weakref.ref(data.untyped_storage() if kit.library == "torch" else data)
        stream = None if kit.gpu else sw.CpuStream()
        # Its stream is held up until the peer has seen the barrier.
        comm.recv(kit.put(np.uint8([0])), 1, 77, stream=stream)
        comm.send(data, 1, stream=stream)
        del data
        gc.collect()
        assert alive() is not None
        comm.barrier()
        kit.synchronize()
        eventually(lambda alive=alive: alive() is None)


@case("cpu-numpy")
def anything_with_the_buffer_protocol_is_an_array(comm, kit):
    peer = 1 - comm.rank
    sources = [b"abcdefgh", bytearray(b"abcdefgh"), memoryview(b"a.b.c.d.e.f.g.h.")[::2]]
    targets = [bytearray(8), array.array("i", [0, 0]), (ctypes.c_short * 4)(), np.zeros(1, "M8[s]")]
    for data in sources:
        for out in targets:
            trade(comm, data, out, "exchange")
            assert (out.tobytes() if isinstance(out, np.ndarray) else bytes(out)) == b"abcdefgh"
    with pytest.raises(TypeError, match="dict is not an array"):
        comm.send({}, peer)
    for objects in (np.array([None]), memoryview(np.array([None])), np.zeros(1, [("a", "O")])):
        with pytest.raises(TypeError, match="Python objects"):
            comm.recv(objects, peer)
    targets[0].append(0)


@case("cpu-numpy", "gpu-cupy")
def raw_and_allocated_memory(comm, kit):
    data, out = kit.put(values(LONG, "uint8", comm.rank)), comm.alloc(LONG, device=kit.gpu)
    pointer = data.data.ptr if kit.gpu else data.ctypes.data
    assert not kit.get(out).any()
    status = trade(comm, sw.Buffer(pointer, LONG, comm.device, owner=data), out, "exchange")
    assert_same(
        kit.get(out.view("int32", (100, 250))),
        values(LONG, "uint8", 1 - comm.rank).view("i4").reshape(100, 250),
    )
    assert status.path == ("direct" if kit.local else "staged (link is ucx)")
    for wrong in [(0, 8), (-1, 8), (pointer, -1), (pointer, 8, "tpu"), *[(pointer, 8)] * kit.gpu]:
        with pytest.raises(ValueError):
            sw.Buffer(*wrong)
    with pytest.raises(ValueError, match="shape"):
        out.view("float32", (3,))
    assert out.view([("a", "f4"), ("b", "i4")]).shape == (LONG // 8,)


@case("cpu-numpy", "cpu-jax", "cpu-dlpack", "gpu-jax")
def a_read_only_array_is_sent_and_refused_as_a_target(comm, kit):
    data = kit.put(values(6))
    if kit.mutable:
        getattr(data, "inner", data).flags.writeable = False
    comm.send(data, 1 - comm.rank)
    for receive in (comm.recv, comm.irecv, comm.recv_init):
        with pytest.raises(ValueError, match="read-only"):
            receive(data, 1 - comm.rank)
    comm.recv(out := np.zeros(6, "float32"), 1 - comm.rank)
    assert_same(out, values(6))


@case("cpu-torch", "gpu-torch-native")
def tensors_with_flags(comm, kit):
    import torch

    data, out = kit.put(np.complex64([1 + 2j, 3j])), kit.put(np.complex64([0, 0]))
    trade(comm, data.conj(), out, "exchange")
    assert out.tolist() == [1 - 2j, -3j]
    trade(comm, data[:1].expand(2), out, "exchange")
    assert out.tolist() == [1 + 2j] * 2
    for wrong, names in [(out.conj(), "conjugated"), (out[:1].expand(2), "broadcast")]:
        with pytest.raises(ValueError, match=names):
            comm.recv(wrong, 0)
    for wrong in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(TypeError, match="dense"):
            comm.send(wrong, 0)


@case("cpu-torch", "gpu-torch")
def memory_outlives_its_tensors_hold_on_it(comm, kit):
    out = kit.put(np.zeros(LONG))
    alive, request = weakref.ref(out.untyped_storage()), comm.irecv(out, 1 - comm.rank)
    out.data = kit.put(np.zeros(1))
    gc.collect()
    assert alive() is not None
    comm.barrier()
    comm.send(np.ones(LONG), 1 - comm.rank)
    assert request.synchronize().nbytes == 8 * LONG
    eventually(lambda: alive() is None)


@case("cpu-torch", "gpu-torch-native")
def autograd_notices_a_receive(comm, kit):
    peer, saved, data = 1 - comm.rank, kit.put(np.ones(2)), np.full(2, 5.0)
    weight, channel = kit.put(np.ones(2)).requires_grad_(), comm.channel(peer)
    rounds = [comm.send_init(data, peer), comm.recv_init(saved, peer)]
    writes = [
        lambda: trade(comm, data, saved, "synchronize"),
        lambda: (channel.send(data), channel.recv(saved)),
        lambda: comm.allreduce(saved),
        lambda: (sw.start_all(rounds), sw.wait_all(rounds)),
        lambda: ([request.start() for request in rounds], sw.wait_all(rounds)),
    ]
    for write in writes:
        loss = (weight * saved).sum()
        write()
        kit.synchronize()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
