"""Hops of 16 B from Python, over streamwire and over its peers, by the method of `streamwire bench latency`.

    streamwire run -n 2 -- python peers/hop.py streamwire numpy channel
    mpirun -n 2 python peers/hop.py mpi4py numpy channel
    charmrun +p2 peers/hop.py charm4py channel

    streamwire run -n 2 --mps -- python peers/hop.py streamwire cupy torch
    mpirun -n 2 python peers/hop.py mpi4py cupy torch

The words after the library are the rows, and each prints one line:

    numpy        An array, into one that exists.
    channel      An array and a small dict as one message, which arrives as new objects.
    cupy, torch  A kernel that increments the first byte of a device array, and then that array. Both ranks
                 use the first visible GPU, so they need MPS. mpi4py needs a CUDA-aware MPI.

A hop is half a round of a ping-pong. One batch warms up, and the result is the median of five more on new
data. What has arrived is checked after the warm-up and after the last batch, outside the timing.

Charm4Py's wheel sends through sockets. Built on Charm++'s MPI layer, it uses shared memory, and starts with
`mpirun -n 2 python peers/hop.py charm4py channel`.
"""

import argparse
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

BYTES = 16
BATCHES = 5
HOST_ROUNDS = 2000
GPU_ROUNDS = 50

Call = Callable[[], Any]
Bytes = NDArray[np.uint8]


@dataclass
class Library:
    """One rank's access to the other."""

    name: str
    rank: int
    barrier: Call
    # It takes the items of a message, and returns the calls that send them and receive the like.
    channel: Callable[..., tuple[Call, Call]]
    # It takes two arrays, and returns the calls that send the first and receive into the second.
    plain: Callable[[Any, Any], tuple[Call, Call]] | None = None
    stream_ordered: bool = False


@dataclass
class Gpu:
    """Two device arrays, and the calls that work on them in their library's current stream."""

    outgoing: Any
    incoming: Any
    touch: Call
    synchronize: Call
    write: Callable[[Bytes], object]
    read: Callable[[], Bytes]


def cupy_arrays() -> Gpu:
    cupy = import_module("cupy")
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.use()
    outgoing, incoming = (cupy.empty(BYTES, cupy.uint8) for _ in range(2))
    kernel = cupy.RawKernel('extern "C" __global__ void touch(unsigned char *data) { ++*data; }', "touch")
    touch = partial(kernel, (1,), (1,), (outgoing,))
    return Gpu(outgoing, incoming, touch, stream.synchronize, outgoing.set, incoming.get)


def torch_arrays() -> Gpu:
    torch = import_module("torch")
    stream = torch.cuda.Stream()
    torch.cuda.set_stream(stream)
    outgoing, incoming = (torch.empty(BYTES, dtype=torch.uint8, device="cuda") for _ in range(2))
    # A Python number would be wrapped in a new tensor at each call.
    one = torch.ones(1, dtype=torch.uint8, device="cuda")
    return Gpu(
        outgoing,
        incoming,
        partial(outgoing[:1].add_, one),
        stream.synchronize,
        lambda data: outgoing.copy_(torch.from_numpy(data)),
        lambda: incoming.cpu().numpy(),
    )


def pattern(rank: int, batches: int, touches: int = 0) -> Bytes:
    """Return what a rank sends in the pass of so many batches, after ``touches`` runs of its kernel."""
    data = np.arange(BYTES) + BYTES * (2 * batches + rank)
    data[0] += touches
    return data.astype(np.uint8)


def rally(rank: int, rounds: int, send: Call, recv: Call) -> Any:
    """Play ping-pong, and return what the last receive did."""
    if rank == 0:
        for _ in range(rounds):
            send()
            last = recv()
    else:
        for _ in range(rounds):
            last = recv()
            send()
    return last


def measure(
    library: Library,
    rounds: int,
    fill: Callable[[Bytes], object],
    send: Call,
    recv: Call,
    arrived: Callable[[Any], Bytes],
    synchronize: Call | None = None,
) -> tuple[float, float]:
    """Return the median batch's µs for a hop, and the µs that the thread spent on each of its rounds."""
    for batches in (1, BATCHES):
        fill(pattern(library.rank, batches))
        times = []
        for _ in range(batches):
            library.barrier()
            start = perf_counter()
            last = rally(library.rank, rounds, send, recv)
            queued = perf_counter()
            if synchronize:
                synchronize()
            times.append((perf_counter() - start, queued - start))
        library.barrier()
        expected = pattern(1 - library.rank, batches, batches * rounds if synchronize else 0)
        np.testing.assert_array_equal(arrived(last), expected)
    # Rank 0 reports nothing that has failed the other's check.
    library.barrier()
    total, host = sorted(times)[BATCHES // 2]
    return total / rounds / 2 * 1e6, host / rounds * 1e6


def numpy_row(library: Library, rounds: int) -> str:
    outgoing, incoming = (np.zeros(BYTES, np.uint8) for _ in range(2))
    assert library.plain
    send, recv = library.plain(outgoing, incoming)
    hop, _ = measure(library, rounds, partial(np.copyto, outgoing), send, recv, lambda _: incoming)
    return f"{hop:7.2f} µs/hop"


def channel_row(library: Library, rounds: int) -> str:
    outgoing, notes = np.zeros(BYTES, np.uint8), {"step": 7}

    def arrived(message: tuple[Bytes, object]) -> Bytes:
        np.testing.assert_equal(message[1], notes)
        return message[0]

    send, recv = library.channel(outgoing, notes)
    hop, _ = measure(library, rounds, partial(np.copyto, outgoing), send, recv, arrived)
    return f"{hop:7.2f} µs/hop"


def launch_time(gpu: Gpu) -> float:
    """Return the µs that the thread spends on a launch of the kernel, with no messages."""
    times = []
    for _ in range(1 + BATCHES):
        start = perf_counter()
        for _ in range(GPU_ROUNDS):
            gpu.touch()
        times.append(perf_counter() - start)
        gpu.synchronize()
    return sorted(times[1:])[BATCHES // 2] / GPU_ROUNDS * 1e6


def gpu_row(library: Library, gpu: Gpu) -> str:
    assert library.plain
    transfer, recv = library.plain(gpu.outgoing, gpu.incoming)
    touch, synchronize, stream_ordered = gpu.touch, gpu.synchronize, library.stream_ordered

    def fill(data: Bytes) -> None:
        gpu.write(data)
        synchronize()

    def send() -> None:
        touch()
        if not stream_ordered:
            synchronize()
        transfer()

    # This also loads the kernel, which would block while a stream waits for the peer.
    launch = launch_time(gpu)
    hop, host = measure(library, GPU_ROUNDS, fill, send, recv, lambda _: gpu.read(), synchronize)
    return f"{hop:7.2f} µs/hop {host:7.2f} host µs/round {launch:7.2f} host µs/launch"


HOST_ROWS = {"numpy": numpy_row, "channel": channel_row}
GPU_ROWS = {"cupy": cupy_arrays, "torch": torch_arrays}


def report(library: Library, rows: list[str], gpus: dict[str, Gpu], rounds: int) -> None:
    for row in rows:
        figures = gpu_row(library, gpus[row]) if row in gpus else HOST_ROWS[row](library, rounds)
        if library.rank == 0:
            print(f"{library.name:10} {row:7} {figures}", flush=True)


def require_two(ranks: int) -> None:
    if ranks != 2:
        raise SystemExit(f"this benchmark needs 2 ranks, not {ranks}")


def over_streamwire(rows: list[str], gpus: dict[str, Gpu], rounds: int) -> None:
    with import_module("streamwire").init(0 if gpus else "cpu") as comm:
        require_two(comm.size)
        peer = 1 - comm.rank
        channel = comm.channel(peer)
        library = Library(
            "streamwire",
            comm.rank,
            comm.barrier,
            channel=lambda *items: (partial(channel.send, *items), channel.recv),
            plain=lambda ours, theirs: (partial(comm.send, ours, peer), partial(comm.recv, theirs, peer)),
            stream_ordered=True,
        )
        report(library, rows, gpus, rounds)


def over_mpi4py(rows: list[str], gpus: dict[str, Gpu], rounds: int) -> None:
    mpi = import_module("mpi4py.MPI")
    comm = mpi.COMM_WORLD
    try:
        require_two(comm.size)
        peer = 1 - comm.rank
        library = Library(
            "mpi4py",
            comm.rank,
            comm.Barrier,
            channel=lambda *items: (partial(comm.send, items, peer), partial(comm.recv, None, peer)),
            # Naming the datatype is faster than having it inferred.
            plain=lambda ours, theirs: (
                partial(comm.Send, [ours, mpi.BYTE], peer),
                partial(comm.Recv, [theirs, mpi.BYTE], peer),
            ),
        )
        report(library, rows, gpus, rounds)
    except Exception as error:
        # Otherwise this rank would wait in MPI_Finalize, and the other for its message.
        import_module("mpi4py.run").set_abort_status(error)
        raise


def over_charm4py(rows: list[str], gpus: dict[str, Gpu], rounds: int) -> None:
    charm4py = import_module("charm4py")
    charm = charm4py.charm

    # A channel joins two chares, and only their coroutines may block on it.
    class Player(charm4py.Chare):  # type: ignore[misc, name-defined]
        @charm4py.coro  # type: ignore[misc]
        def play(self) -> None:
            channel = charm4py.Channel(self, remote=self.thisProxy[1 - self.thisIndex])
            library = Library(
                "charm4py",
                self.thisIndex,
                barrier=lambda: self.allreduce().get(),
                channel=lambda *items: (partial(channel.send, *items), channel.recv),
            )
            report(library, rows, gpus, rounds)

    def start(_: list[str]) -> None:
        require_two(charm.numPes())
        charm4py.Group(Player).play(awaitable=True).get()
        charm.exit()

    charm.options.quiet = True
    charm.start(start, classes=[Player])


def main() -> None:
    libraries = {"streamwire": over_streamwire, "mpi4py": over_mpi4py, "charm4py": over_charm4py}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=libraries)
    parser.add_argument("rows", nargs="+", choices=[*HOST_ROWS, *GPU_ROWS])
    parser.add_argument("--rounds", type=int, default=HOST_ROUNDS, help="in a batch of a host row")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("a batch needs at least one round")
    if options.library == "mpi4py":
        # MPI has no timeouts, and leaves no stream waiting. streamwire has its `timeout` setting.
        signal.alarm(int(os.environ.get("PEER_TIME_LIMIT", 0)))
    if options.library == "charm4py" and set(options.rows) != {"channel"}:
        parser.error("charm4py has only the channel row")
    # The arrays come first, so that MPI finds a CUDA context when it starts.
    gpus = {row: GPU_ROWS[row]() for row in options.rows if row in GPU_ROWS}
    libraries[options.library](options.rows, gpus, options.rounds)


if __name__ == "__main__":
    main()
