"""Channels."""

import array
import asyncio
import collections
import contextlib
import ctypes
import dataclasses
import mmap
import pickle
import pydoc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamwire as sw
from harness import BRIEF, LONG, CountingSelector, assert_same, case, values

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    inputs: object
    name: str


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


class Summed:
    """Reads its array while it is unpickled."""

    def __init__(self, inner):
        self.inner = inner

    def __reduce__(self):
        return total, (self.inner,)


def total(inner):
    return float(inner.sum())


class Interrupting:
    """Is interrupted the first time that it is unpickled."""

    def __reduce__(self):
        return interrupt_once, ()


def interrupt_once():
    if vars(interrupt_once).pop("armed", False):
        raise KeyboardInterrupt
    return "loaded"


@case()
def both_ends_send_first_and_need_no_shapes(comm, kit):
    channel, kind = comm.channel(1 - comm.rank), pydoc.locate(kit.arrives_as)
    for step, rows in enumerate([1, 7, LONG]):
        own, theirs = values((rows, 6), seed=comm.rank), values((rows, 6), seed=1 - comm.rank)
        nested = {"step": step, "parts": [kit.view(kit.put(own), lambda a: a[:, ::2]), (own[0],)]}
        channel.send(kit.put(own), nested, Batch(kit.put(own), "b"))
        whole, meta, batch = channel.recv()
        assert all(isinstance(one, kind) for one in (whole, meta["parts"][0], batch.inputs))
        assert (meta["step"], batch.name) == (step, "b")
        assert_same(kit.get(whole), theirs)
        assert_same(kit.get(batch.inputs), theirs)
        assert_same(kit.get(meta["parts"][0]), theirs[:, ::2])
        assert_same(meta["parts"][1][0], theirs[0])


@case("cpu-numpy", "cpu-torch", "gpu-cupy", "gpu-torch")
def a_send_takes_the_array_as_it_is(comm, kit):
    channel, data = comm.channel(1 - comm.rank), kit.put(np.zeros(LONG))
    for _ in range(3):
        data += 1
        channel.send(data)
    data += 1
    kit.synchronize()
    comm.barrier()
    assert [kit.get(channel.recv()).sum() for _ in range(3)] == [LONG, 2 * LONG, 3 * LONG]


@case(where=lambda kit: kit.mutable)
def recv_fills_existing_arrays(comm, kit):
    channel, data = comm.channel(1 - comm.rank), values((4, 3))
    first, second, wide = kit.put(data * 0), np.zeros((4, 3), "float32"), kit.put(np.zeros((4, 6), "float32"))
    same = kit.put(data)
    channel.send("title", same, {"x": same, "y": [kit.put(data + 1), 5]})
    view = kit.view(wide, lambda a: a[:, ::2])
    title, got, nested = channel.recv(first, {"y": [view, None], "x": second})
    assert (title, nested["y"][1]) == ("title", 5)
    assert got is first and nested["x"] is second and nested["y"][0] is view
    assert_same(kit.get(first), data)
    assert_same(second, data)
    assert_same(kit.get(wide)[:, ::2], data + 1)


@case("cpu-numpy", "gpu-cupy")
def bad_input_leaves_the_channel_in_step(comm, kit):
    channel, data, frozen = comm.channel(1 - comm.rank), values((2, 3)), np.zeros((2, 3), "float32")
    frozen.flags.writeable = False
    for item in (threading.Lock(), (n for n in range(1))):
        with pytest.raises(pickle.PicklingError, match="cannot pickle"):
            channel.send(kit.put(data), [item])
    channel.send(kit.put(data))
    channel.send(kit.put(data), Unloadable())
    channel.send(kit.put(values(LONG)))
    channel.send("last")
    wrong = [
        (frozen, "read-only"),
        (kit.put(data.astype("int32")), "dtype int32"),
        (kit.put(data.T), r"shape \(3, 2\)"),
    ]
    for out, names in [*wrong, ([frozen], "no arrays")]:
        with pytest.raises(ValueError, match=names):
            channel.recv(out)
        assert channel.ready()
    assert_same(kit.get(channel.recv()), data)
    with pytest.raises(ValueError, match="not a number"):
        channel.recv()
    channel.discard()
    assert channel.recv() == "last"
    with pytest.raises(sw.Timeout):
        channel.recv(timeout=BRIEF)
    comm.barrier()


def random_item(dice, depth):
    leaves = [
        None,
        True,
        False,
        dice.randint(-9, 9),
        -(2 ** dice.randrange(200)),
        dice.random(),
        "é\0" * dice.randrange(900),
    ]
    leaves += [
        b"\xff" * dice.randrange(9),
        bytearray(b"x"),
        "\ud800",
        {1, 2},
        1j,
        Pair(1, [2]),
        collections.OrderedDict(b=Pair, a=Pair(3, 4)),
        np.float32(2),
    ]
    if depth == 0 or dice.random() < 0.3:
        return dice.choice(leaves)
    items = [random_item(dice, depth - 1) for _ in range(dice.randrange(5))]
    items += items[:1]
    return dice.choice([items, tuple(items), {(index, "key"): item for index, item in enumerate(items)}])


@case("cpu-numpy")
def random_objects_arrive_equal(comm, kit):
    channel, dice = comm.channel(1 - comm.rank), random.Random(2)
    for _ in range(300):
        channel.send(item := random_item(dice, 4))
        assert repr(channel.recv()) == repr(item)


@case("cpu-numpy")
def shared_cyclic_and_deep_objects(comm, kit):
    channel, cycle, shared, deep = comm.channel(1 - comm.rank), [], (), np.ones(2)
    cycle.append((cycle, {"again": cycle}))
    for _ in range(60):
        shared = (shared, shared)
    for _ in range(150):
        deep = [deep]
    channel.send(cycle, shared, deep)
    cycle, shared, deep = channel.recv()
    assert cycle[0][0] is cycle[0][1]["again"] is cycle and shared[0] is shared[1]
    for _ in range(150):
        (deep,) = deep
    assert_same(deep, np.ones(2))


@case("cpu-numpy")
def unusual_numpy_arrays_keep_their_types(comm, kit):
    channel = comm.channel(1 - comm.rank)
    record = np.dtype([("a", "u1"), ("b", ">f8", (2,))], align=True)
    plain = [np.ones(3, dtype) for dtype in (record, ">i4", "U3", "S2", "m8[ms]", "longdouble")] + [
        np.zeros(2, "V3")
    ]
    for sent in [
        *plain,
        np.array([{}, None]),
        np.ma.array([1, 2], mask=[0, 1]),
        np.asfortranarray(values((3, 2))),
    ]:
        channel.send(sent)
        got = channel.recv()
        assert (type(got), got.dtype, repr(got.tolist())) == (type(sent), sent.dtype, repr(sent.tolist()))


@case("cpu-torch", "gpu-torch-native")
def tensors_arrive_detached(comm, kit):
    import torch

    channel, layer = comm.channel(1 - comm.rank), torch.nn.Linear(2, 2, device=kit.device)
    torch.nn.init.ones_(layer.weight)
    channel.send({"grown": [layer.weight * 2], "weight": layer.weight}, layer.state_dict(), layer)
    nested, state, copy = channel.recv()
    for tensor, value in [(nested["grown"][0], 2), (nested["weight"], 1), (state["weight"], 1)]:
        assert (type(tensor), tensor.requires_grad, tensor.device.type) == (torch.Tensor, False, kit.device)
        assert tensor.tolist() == [[value] * 2] * 2
    assert isinstance(copy.weight, torch.nn.Parameter) and copy.weight.tolist() == [[1, 1]] * 2


@case("cpu-numpy")
def channels_are_ordered_apart_and_waited_for_together(comm, kit):
    channels = [comm.channel(1 - comm.rank, id) for id in range(4)]
    assert comm.channel(1 - comm.rank, 2) is channels[2] and not channels[2].ready()
    assert comm.channel(sw.NULL).recv() is None
    for index in (2, 0, 3, 3):
        comm.barrier()
        channels[index].send(index)
        assert sw.wait_any(channels) == index
        assert channels[index].recv() == index
    comm.barrier()
    assert comm.try_probe(sw.ANY, sw.ANY) is None


@case("cpu-numpy")
def threads_share_a_channel(comm, kit):
    channel, got = comm.channel(1 - comm.rank), []

    def work(first):
        for number in range(first, first + 100):
            channel.send(number, np.full(3000, number), np.full(3, number))
        got.extend(channel.recv() for _ in range(100))

    threads = [threading.Thread(target=work, args=(first,)) for first in (0, 100, 200)]
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    assert sorted(number for number, long, short in got if long[-1] == short[-1] == number) == list(
        range(300)
    )


@case("cpu-numpy", "gpu-cupy")
def a_channel_wakes_its_event_loop(comm, kit):
    channel, selector = comm.channel(1 - comm.rank), CountingSelector()
    if comm.rank == 0:
        comm.barrier()
        for number in range(3):
            time.sleep(0.2)
            channel.send(kit.put(values(5, seed=number)))
        return

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(channel.recv_async(), BRIEF)
        with pytest.raises(sw.Timeout):
            await channel.recv_async(timeout=BRIEF)
        comm.barrier()
        selector.selects = 0
        got = await asyncio.gather(*(channel.recv_async() for _ in range(3)))
        assert sorted(kit.get(one).tolist() for one in got) == sorted(
            values(5, seed=n).tolist() for n in range(3)
        )
        assert selector.selects < 25, "the loop is polling"

    loop = asyncio.SelectorEventLoop(selector)
    loop.run_until_complete(main())
    loop.close()


@case("cpu-numpy")
def polling_with_no_time_loses_nothing(comm, kit):
    channel, data = comm.channel(1 - comm.rank), values(2 * LONG)
    if comm.rank == 0:
        number = 0
        while number < 20:
            with contextlib.suppress(sw.Timeout):
                channel.send(number, bytes(LONG), data, data[:3], data, timeout=0)
                number += 1
        return
    got = []
    while len(got) < 20:
        with contextlib.suppress(sw.Timeout):
            number, head, *arrays = channel.recv(timeout=0)
            got.append((number, len(head), (arrays[0] == data).all(), (arrays[2] == data).all()))
    assert got == [(number, LONG, True, True) for number in range(20)]


@case("cpu-numpy", "gpu-cupy")
def a_receive_is_given_up_while_the_senders_stream_lags(comm, kit):
    channel, data = comm.channel(1 - comm.rank), values(LONG)
    if comm.rank == 0:
        stream, arrays = None if kit.gpu else sw.CpuStream(), [kit.put(data), kit.put(data + 1)]
        comm.recv(kit.put(np.uint8([0])), 1, stream=stream)
        channel.send(*arrays, stream=stream)
        comm.barrier()
        return comm.barrier()
    comm.barrier()
    first, second = np.zeros_like(data), np.zeros_like(data)
    with pytest.raises(sw.Timeout):
        channel.recv(first, second, timeout=BRIEF)

    async def main():
        with pytest.raises(sw.Timeout):
            await channel.recv_async(first, second, timeout=BRIEF)
        # The loop has to stay free to let the sender's stream go on.
        asyncio.get_running_loop().call_later(BRIEF, comm.send, b"g", 0)
        return await channel.recv_async(None, second)

    new, _ = asyncio.run(main())
    assert not first.any()
    assert_same(kit.get(new), data)
    assert_same(second, data + 1)
    comm.barrier()


@case()
def an_interrupted_receive_leaves_its_message(comm, kit):
    channel, data, out = comm.channel(1 - comm.rank), values((LONG, 2)), np.zeros((2, LONG), "float32").T
    channel.send(data, kit.put(data + 1), Interrupting(), bytes(LONG))
    channel.send("next")
    interrupt_once.armed = True
    with pytest.raises(KeyboardInterrupt):
        channel.recv(out)
    out[:] = 0
    first, second, loaded, _ = channel.recv()
    assert_same(first, data)
    assert_same(kit.get(second), data + 1)
    assert (loaded, channel.recv()) == ("loaded", "next")


@case("cpu-numpy")
def a_refused_message_goes_to_another_thread(comm, kit):
    channel = comm.channel(comm.rank)
    with ThreadPoolExecutor(2) as pool:
        wrong = pool.submit(channel.recv, np.zeros(9), timeout=2)
        time.sleep(BRIEF)
        right = pool.submit(channel.recv, timeout=5)
        time.sleep(BRIEF)
        channel.send(np.ones(1))
        assert_same(right.result(), np.ones(1))
        assert isinstance(wrong.exception(), (ValueError, sw.Timeout))


@case("cpu-numpy", "cpu-jax", "gpu-jax", "gpu-cupy")
def what_reads_its_arrays_waits_for_a_named_stream(comm, kit):
    channel, stream = comm.channel(1 - comm.rank), sw.CpuStream()
    for seed, wrap in enumerate([Summed] + [lambda one: one] * (not kit.mutable)):
        data = values(1001, "float64", seed)
        channel.send(wrap(kit.put(data)))
        stream.run(time.sleep, BRIEF)
        got = channel.recv(stream=stream)
        assert (got if wrap is Summed else kit.get(got).sum()) == data.sum()


@case("cpu-torch")
def state_dicts_and_named_tuples_are_filled(comm, kit):
    import torch

    channel, sent, model = comm.channel(1 - comm.rank), torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    torch.nn.init.constant_(sent.weight, 7)
    channel.send(sent.state_dict(), Pair(torch.ones(2), "right"))
    state, pair = channel.recv(model.state_dict(), Pair(out := torch.zeros(2), None))
    assert (type(state), state._metadata) == (collections.OrderedDict, sent.state_dict()._metadata)
    assert (model.weight.tolist(), out.tolist()) == ([7, 7], [1, 1])
    assert pair.left is out and pair.right == "right"


@case("cpu-numpy")
def the_buffer_protocol_travels_as_arrays(comm, kit):
    channel, mapped = comm.channel(1 - comm.rank), mmap.mmap(-1, 2)
    mapped.write(b"ab")
    channel.send(array.array("f", [1]), (ctypes.c_short * 2)(1, 2), mapped, Batch(array.array("b", [3]), ""))
    *arrays, batch = channel.recv()
    for got, expected in zip(arrays, [np.float32([1]), np.int16([1, 2]), np.uint8([97, 98])], strict=True):
        assert_same(got, expected)
    assert batch.inputs == array.array("b", [3])
    channel.send(array.array("f", [1]), bytearray(b"ab"))
    channel.recv(floats := array.array("f", [0]), text := bytearray(2))
    assert (floats.tolist(), text) == ([1], b"ab")


@case("cpu-jax")
def jax_arrays_that_it_does_not_export_are_pickled(comm, kit):
    import jax

    channel = comm.channel(1 - comm.rank)
    channel.send(jax.numpy.arange(3).astype("int4"), jax.random.key(7))
    narrow, key = channel.recv()
    assert isinstance(narrow, jax.Array) and (narrow.dtype.name, narrow.tolist()) == ("int4", [0, 1, 2])
    assert key == jax.random.key(7)


@case("gpu-cupy", "gpu-numba")
def a_new_thread_receives_on_the_ranks_gpu(comm, kit):
    channel, data = comm.channel(1 - comm.rank), values(LONG)
    channel.send(kit.put(data))
    with ThreadPoolExecutor(1) as pool:
        assert_same(kit.get(pool.submit(channel.recv).result()), data)
