"""What a rank costs while it is blocked in `recv`, as the CPU time of all its threads.

streamwire run -n 2 -- python peers/rest.py
"""

import time

import numpy as np

import streamwire as sw

SECONDS = 3


def main() -> None:
    """Run one rank."""
    message = np.zeros(1, np.uint8)
    with sw.init("cpu") as comm:
        comm.barrier()
        if comm.rank == 1:
            time.sleep(SECONDS)
            comm.send(message, 0)
            return
        began, cpu = time.monotonic(), time.process_time()
        comm.recv(message, 1)
        print(f"blocked: {100 * (time.process_time() - cpu) / (time.monotonic() - began):.3f}% of a core")


if __name__ == "__main__":
    main()
