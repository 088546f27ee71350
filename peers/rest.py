"""What a rank costs while it is blocked, as the CPU time of all its threads.

streamwire run -n 2 -- python peers/rest.py
"""

import time
from collections.abc import Callable

import numpy as np

import streamwire as sw

SECONDS = 2


def share(wait: Callable[[], object]) -> float:
    """Return the percentage of a core that the process uses during a call."""
    began, cpu = time.monotonic(), time.process_time()
    wait()
    return 100 * (time.process_time() - cpu) / (time.monotonic() - began)


def main() -> None:
    """Run one rank."""
    message = np.zeros(1, np.uint8)
    with sw.init("cpu") as comm:
        request = comm.send_init(message, 0, tag=1) if comm.rank else comm.recv_init(message, 1, tag=1)
        comm.barrier()
        if comm.rank == 1:
            time.sleep(SECONDS)
            comm.send(message, 0)
            time.sleep(SECONDS)
            request.start()
            request.wait()
            return
        in_recv = share(lambda: comm.recv(message, 1, tag=0))
        request.start()
        print(f"of a core: {in_recv:.3f}% in recv, {share(request.wait):.3f}% in a round")


if __name__ == "__main__":
    main()
