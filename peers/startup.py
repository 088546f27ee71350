"""What `init` costs a rank that shares its host with no other, and what talking to two peers adds.

    UCX_MEM_EVENTS=n streamwire run -n 8 -- python peers/startup.py

It prints the median rank's figures. The heap is by glibc's `mallinfo2`.
"""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

import streamwire as sw

FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in FIELDS.split()]


def heap() -> int:
    """Return the bytes that malloc has handed out."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Mallinfo
    info = mallinfo2()
    return int(info.uordblks + info.hblkhd)


def resident() -> int:
    """Return the bytes of this process that are in memory, without its code and other shared pages."""
    _, pages, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (pages - shared) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    """Run one rank."""
    host = f"host-{os.environ['STREAMWIRE_RANK']}"
    outgoing, incoming = np.zeros(16, np.uint8), np.zeros((2, 16), np.uint8)
    heap_before, cpu_before = heap(), time.process_time()
    with sw.init("cpu", host=host) as comm:
        cpu, held, before = time.process_time() - cpu_before, heap() - heap_before, resident()
        left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        comm.exchange(
            sends=[(outgoing, left, 0), (outgoing, right, 1)],
            recvs=[(incoming[0], right, 0), (incoming[1], left, 1)],
        )
        ours = np.array([cpu * 1e3, held / 1024, (resident() - before) / 1024])
        everyone = np.zeros((comm.size, len(ours)))
        comm.allgather(ours, everyone)
        if comm.rank == 0:
            print(
                "init: {:.3f} ms of CPU, {:.1f} KiB of heap; peers: {:.1f} KiB".format(
                    *np.median(everyone, 0)
                )
            )


if __name__ == "__main__":
    main()
