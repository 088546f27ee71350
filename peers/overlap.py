"""Time a large matrix product alone, and beside transfers that use no SM.

    STREAMWIRE_ENGINE=no-sm streamwire run -n 2 --mps -- python peers/overlap.py

Rank 0 multiplies on one stream while it puts on another, for longer than the products take. A GPU's clock
depends on how hot it has just run, so the two kinds of batch alternate, and only their second halves count.
"""

import argparse
import statistics

import torch

import streamwire as sw

BATCHES = 9


def measure(remote: sw.Remote, data: torch.Tensor, side: int, products: int) -> None:
    """Print the median time of a product in both kinds of batch, and how much was moved beside them."""
    left, right, out = (torch.randn(side, side, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    transfers = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def batch(puts: int) -> tuple[float, float]:
        start, half, multiplied, moved = (torch.cuda.Event(enable_timing=True) for _ in range(4))  # type: ignore[no-untyped-call]
        start.record()
        for end in half, multiplied:
            for _ in range(products):
                torch.matmul(left, right, out=out)
            end.record()
        with torch.cuda.stream(transfers):
            for _ in range(puts):
                remote.put(data, signal=0)
            moved.record()
        torch.cuda.synchronize()
        return half.elapsed_time(multiplied), start.elapsed_time(moved)

    batch(1)
    computing, moving = batch(4)
    puts = int(1.5 * 4 * 2 * computing / moving) + 1
    pairs = [(batch(0)[0], *batch(puts)) for _ in range(BATCHES)]
    alone, beside, moving = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(
        f"a product of side {side}: {alone / products:.3f} ms alone, {beside / products:.3f} ms beside puts"
    )
    print(
        f"ratio {beside / alone:.3f}; the puts took {moving / (2 * beside):.2f} times as long as the products"
    )
    print(f"they moved {puts * data.nbytes / moving / 1e6:.1f} GB/s, {remote.path}")


def main() -> None:
    """Run one rank."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--side", type=int, default=8192, help="of the square bfloat16 matrices")
    parser.add_argument("--products", type=int, default=50, help="in half a batch")
    parser.add_argument("--mebibytes", type=int, default=64, help="in a put")
    options = parser.parse_args()
    comm = sw.init()
    channel = comm.channel(1 - comm.rank)
    pattern = torch.arange(options.mebibytes << 18, device="cuda", dtype=torch.int32)
    if comm.rank == 0:
        with comm.attach(channel.recv()) as remote:
            measure(remote, pattern, options.side, options.products)
        channel.send(None)
    else:
        target = torch.zeros_like(pattern)
        with comm.register(target) as region:
            channel.send(region.key)
            channel.recv()
        if not torch.equal(target, pattern):
            raise SystemExit("wrong data")
    comm.close()


if __name__ == "__main__":
    main()
