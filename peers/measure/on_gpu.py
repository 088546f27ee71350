"""The sections that need a GPU."""

from . import probes as p
from .figures import Comparison, Figure, figure, time
from .launch import UCX_CUDA
from .machine import OPEN_MPI
from .plot import Plot, show_size
from .probes import KIB, MIB, SIZES, Probe, bench
from .rows import THRESHOLD, Row, Section, around, beside, by_size, cost_of_tracing, hop, line, versus

SHORT, LONG = SIZES[:3], SIZES[3:]
MEMCPY = "The memcpy floor"


def messages() -> Section:
    rows = [
        *by_size(
            "GPU", p.GPU, "NVSHMEM", p.NVSHMEM, {**dict.fromkeys(SHORT, 0.9), LONG[0]: 1.0, LONG[1]: None}
        ),
        *by_size("GPU", p.GPU, OPEN_MPI, p.OPEN_MPI_GPU, {16: 0.25, MIB: None, LONG[1]: None}),
        versus("GPU, 16 B", hop(p.GPU), "The kernel floor", hop(p.FLOOR, way="kernels"), None),
        *by_size("GPU", p.GPU, "The rendezvous floor", p.FLOOR, dict.fromkeys([MIB, LONG[0]]), "rendezvous"),
        *by_size("GPU", p.GPU, MEMCPY, p.FLOOR, {LONG[1]: 1.05}, "memcpy"),
    ]
    on_gpu = {"streamwire": line(p.GPU), "NVSHMEM": line(p.NVSHMEM), OPEN_MPI: line(p.OPEN_MPI_GPU)}
    on_gpu |= {MEMCPY: line(p.FLOOR, "memcpy")}
    plot = Plot("hop-gpu.svg", "A kernel and a message, between two processes on one GPU", on_gpu)
    return Section(beside("Hop"), rows, [plot])


def pool() -> Section:
    return Section(beside("Hop"), by_size("Pool", p.POOL, "NVSHMEM", p.NVSHMEM, dict.fromkeys(SIZES)))


def solver_over_mpi(ranks: int, cells: str) -> Figure:
    return figure(p.jacobi_mpi(ranks, cells), "nonblocking", "persistent")


def solver() -> Section:
    def row(ranks: int) -> Row:
        ours = figure(p.jacobi(ranks, "128", "--calls exchange"), "iteration")
        cells: Row = [str(ranks), time(ours)]
        for theirs in (
            figure(p.jacobi(ranks, "128", "--host-sync"), "iteration"),
            solver_over_mpi(ranks, "128"),
            figure(p.jacobi_nvshmem(ranks, "128"), "stream"),
        ):
            cells += [time(theirs), Comparison(ours, theirs).spread()]
        return cells

    header = ["Ranks", "Stream-ordered, µs per iteration", "`--host-sync`", "Ratio"]
    return Section([*header, OPEN_MPI, "Ratio", "NVSHMEM", "Ratio"], [row(ranks) for ranks in (2, 4, 8, 16)])


HOST_TASK = bench("host-task", ranks=1)


def graphs() -> Section:
    cells = "64x128x128"
    solve = figure(p.jacobi(4, cells, "--graph"), "iteration")
    task, callback = figure(HOST_TASK, "host_task stream"), figure(HOST_TASK, "cuLaunchHostFunc stream")
    ours, theirs = figure(bench("partitioned"), "hop"), hop(p.NVSHMEM, way="kernel")
    rows = [
        versus("Hop in a graph, 16 B", hop(p.GRAPH), "NVSHMEM in a graph", hop(p.NVSHMEM, way="graph"), 0.7),
        versus("The same", hop(p.GRAPH), "The kernel floor in a graph", hop(p.FLOOR, way="graph"), None),
        versus("A kernel and a host task", task, "`cuLaunchHostFunc`", callback, 0.25),
        versus("Partition hop inside kernels, 16 B", ours, "NVSHMEM inside a kernel", theirs, 1.0),
        versus("Jacobi in a graph, 4 ranks of 64³ cells", solve, OPEN_MPI, solver_over_mpi(4, cells), 0.33),
        versus("The same", solve, "NVSHMEM in a graph", figure(p.jacobi_nvshmem(4, cells), "graph"), None),
    ]
    return Section(beside("Case"), rows)


def also() -> Section:
    def small(options: str) -> Figure:
        return hop(bench(f"latency --graph --sizes 16 {options}"))

    cases = {
        "Hop in a graph, 16 B, by a captured `exchange`": small("--calls exchange"),
        "The same by `send` and `recv`": small("--calls plain"),
        "The same by persistent requests under `no-sm`": small("--calls persistent --engine no-sm"),
        **{f"Hop in a graph, {show_size(size)}": hop(p.GRAPH, size) for size in SIZES[1:]},
        "A kernel and a host task in a graph": figure(HOST_TASK, "host_task graph"),
        "The same by `cuLaunchHostFunc`": figure(HOST_TASK, "cuLaunchHostFunc graph"),
        "`bench allreduce -n 4`, 8 B, in a graph": figure(
            bench("allreduce --sizes 8 --graph", ranks=4), "sum 8"
        ),
        "The same on a stream": figure(bench("allreduce --sizes 8", ranks=4), "sum 8"),
    }
    return Section(["Also", "µs"], [[case, time(of)] for case, of in cases.items()])


def regions() -> Section:
    def within(probe: Probe, case: str, ours: str, peer: str, theirs: str, target: float | None) -> Row:
        return versus(case, figure(probe, ours), peer, figure(probe, theirs), target)

    in_graph = hop(bench("latency --calls put --graph --sizes 16"))
    product = "A bfloat16 product of side 8192, beside `no-sm` puts"
    skew = "8 ranks, 64 MiB to each of 6 neighbours, 50 ms of skew, from the last rank's being ready"
    rows = [
        *by_size("Put with a signal", p.PUT, "NVSHMEM", p.NVSHMEM, dict.fromkeys(SHORT, 0.9)),
        *by_size("Put with a signal", p.PUT, MEMCPY, p.FLOOR, dict.fromkeys(LONG, 1.05), "memcpy"),
        versus(
            "The same in a graph, 16 B", in_graph, "NVSHMEM in a graph", hop(p.NVSHMEM, way="graph"), None
        ),
        within(p.OVERLAP, product, "beside", "The product alone", "alone", 1.03),
        within(bench("halo", ranks=8), skew, "tail", "That rank's transfers alone", "alone", 1.2),
    ]
    for calls, words in ("persistent", "a halo plan"), ("exchange", "`exchange`"):
        for axis in range(3):
            faces, case = (
                bench(f"faces --calls {calls}"),
                f"A face of 512³ words by {words}, across axis {axis}",
            )
            rows.append(
                within(faces, case, f"layout {axis}", "Kernels that pack and unpack", f"packed {axis}", 1.0)
            )
    scatter = bench("scatter")
    rows.append(
        within(scatter, "100,000 scattered blocks of 16 KiB", "put", "One contiguous copy", "copy", 2)
    )
    rows.append(within(scatter, "The host's part of that", "host", "The same", "copy", None))
    rows.append(
        versus(
            "Jacobi on a stream, 4 ranks, by a halo plan",
            figure(p.jacobi(4, "128", "--calls persistent"), "iteration"),
            "By `exchange`",
            figure(p.jacobi(4, "128", "--calls exchange"), "iteration"),
            None,
        )
    )
    return Section(beside("Case"), rows)


def python() -> Section:
    rows = []
    for row, name in ("cupy", "CuPy"), ("torch", "PyTorch"):
        probe, peer = p.python_hop("streamwire", row), p.python_hop("mpi4py", row, env=UCX_CUDA)
        ours = figure(probe, row)
        rows += [
            versus(f"{name}, 16 B", ours, "mpi4py", figure(peer, row), 0.4),
            versus("The same", ours, "Our Rust hop", hop(p.GPU), 3, excess=True),
            versus("The same", ours, f"{name}'s launch of the kernel", figure(probe, f"{row} launch"), None),
        ]
    return Section(beside("Hop"), rows)


def tcp() -> Section:
    replayed = hop(bench("latency --graph --calls persistent --sizes 16", env=p.OVER_TCP))
    rows = [
        *by_size(
            "GPU", p.GPU_TCP, "NCCL", p.NCCL, {16: 0.75, SIZES[1]: None, **dict.fromkeys(SIZES[2:], 1.0)}
        ),
        versus("GPU, 16 B, persistent in a graph", replayed, "NCCL on a stream", hop(p.NCCL), None),
    ]
    lines = {"streamwire": line(p.GPU_TCP), "NCCL": line(p.NCCL)}
    return Section(beside("Hop"), rows, [Plot("hop-tcp.svg", "A GPU message over loopback TCP", lines)])


def scaling_gpu() -> Section:
    def rate(size: int, window: int, callers: int) -> Figure:
        return figure(bench(f"rate --sizes {size} --window {window} --callers {callers}"), f"rate {size}")

    def row(case: str, size: int, window: int, callers: int) -> Row:
        usual, more = rate(size, 64, 1), rate(size, window, callers)
        return [f"{case}, {show_size(size)}", time(usual), time(more), Comparison(more, usual).spread()]

    rows = [row("A window of 640", size, 640, 1) for size in SIZES[:2]] + [row("8 threads", 16, 64, 8)]
    return Section(
        ["Case", "µs a message, from one thread with a window of 64", "In this case", "Ratio"], rows
    )


def thresholds_gpu() -> Section:
    sizes = [32 * KIB, 256 * KIB, MIB, 4 * MIB]
    return Section(THRESHOLD, around("direct_from_device", bench("tune --largest 4M"), sizes))


def tracing_gpu() -> Section:
    return cost_of_tracing({"GPU": (bench("latency --sizes 16,1M", rounds=400), [16, MIB])})
