"""The tables and plots of docs/performance.md."""

from dataclasses import dataclass, field

from . import probes as p
from .figures import Cell, Comparison, Figure, figure, on_a_line, time
from .launch import UCX_CUDA
from .machine import MPICH, OPEN_MPI
from .plot import Plot, show_size
from .probes import MIB, SIZES, Probe, bench

Row = list[str | Cell]


@dataclass
class Section:
    header: list[str]
    rows: list[Row]
    plots: list[Plot] = field(default_factory=list)

    def sources(self) -> list[tuple[Probe, str]]:
        """Return each figure that it shows, as a probe and a name, in the order of its rows."""
        cells = [cell for row in self.rows for cell in row if isinstance(cell, Cell)]
        figures = [each for cell in cells for each in cell.figures]
        figures += [each for plot in self.plots for line in plot.lines.values() for each in line.values()]
        return [source for each in figures for source in each.sources]


def versus(
    case: str, ours: Figure, peer: str, theirs: Figure, target: float | None, excess: bool = False
) -> Row:
    comparison = Comparison(ours, theirs, excess)
    goal: Row = [f"{target}{comparison.unit}", comparison.verdict(target)] if target else ["", ""]
    return [case, time(ours), peer, time(theirs), comparison.spread(), *goal]


def beside(first: str) -> list[str]:
    return [first, "µs", "Peer", "Its µs", "Ratio", "Target", "Met"]


def hop(probes: Probe | list[Probe], size: int = 16, way: str = "plain") -> Figure:
    return figure(probes, f"{way} {size}")


def line(probes: Probe | list[Probe], way: str = "plain") -> dict[int, Figure]:
    return {size: hop(probes, size, way) for size in SIZES}


def by_size(
    case: str,
    ours: Probe,
    peer: str,
    theirs: Probe | list[Probe],
    targets: dict[int, float | None],
    way: str = "plain",
) -> list[Row]:
    return [
        versus(f"{case}, {show_size(size)}", hop(ours, size), peer, hop(theirs, size, way), target)
        for size, target in targets.items()
    ]


SHORT, LONG = SIZES[:3], SIZES[3:]
MEMCPY = "The memcpy floor"


def messages() -> Section:
    host: dict[int, float | None] = {16: 1.0, SIZES[1]: None, **dict.fromkeys(SIZES[2:], 0.67)}
    rows = [
        *by_size(
            "GPU", p.GPU, "NVSHMEM", p.NVSHMEM, {**dict.fromkeys(SHORT, 0.9), LONG[0]: 1.0, LONG[1]: None}
        ),
        *by_size("GPU", p.GPU, OPEN_MPI, p.OPEN_MPI_GPU, {16: 0.25, MIB: None, LONG[1]: None}),
        versus("GPU, 16 B", hop(p.GPU), "The kernel floor", hop(p.FLOOR, way="kernels"), None),
        *by_size("GPU", p.GPU, "The rendezvous floor", p.FLOOR, dict.fromkeys([MIB, LONG[0]]), "rendezvous"),
        *by_size("GPU", p.GPU, MEMCPY, p.FLOOR, {LONG[1]: 1.05}, "memcpy"),
        *by_size("Host", p.HOST, OPEN_MPI, p.OPEN_MPI_HOST, host),
        *by_size("Host", p.HOST, MPICH, p.MPICH_HOST, dict.fromkeys([16, MIB, LONG[1]])),
    ]
    on_gpu = {"streamwire": line(p.GPU), "NVSHMEM": line(p.NVSHMEM), OPEN_MPI: line(p.OPEN_MPI_GPU)}
    on_gpu |= {MEMCPY: line(p.FLOOR, "memcpy")}
    on_host = {"streamwire": line(p.HOST), MPICH: line(p.MPICH_HOST), OPEN_MPI: line(p.OPEN_MPI_HOST)}
    plots = [
        Plot("hop-gpu.svg", "A kernel and a message, between two processes on one GPU", on_gpu),
        Plot("hop-host.svg", "A message in host memory, between two processes", on_host),
    ]
    return Section(beside("Hop"), rows, plots)


def memory() -> Section:
    def row(size: int) -> Row:
        pool, shared = hop(p.POOL, size), hop(p.HOST_ALLOC, size)
        on_gpu: Row = [time(pool), Comparison(pool, hop(p.NVSHMEM, size)).spread()]
        return [
            show_size(size),
            *on_gpu,
            time(shared),
            Comparison(shared, hop(p.OPEN_MPI_HOST, size)).spread(),
        ]

    header = ["Hop", "Pool, µs", "Ratio to NVSHMEM", "`alloc` host, µs", "Ratio to Open MPI"]
    return Section(header, [row(size) for size in SIZES])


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
    return Section([*header, OPEN_MPI, "Ratio", "NVSHMEM", "Ratio"], [row(ranks) for ranks in (2, 4, 8)])


HOST_TASK = bench("host-task", ranks=1)


def graphs() -> Section:
    cells = "64x128x128"
    solve, tail = figure(p.jacobi(4, cells, "--graph"), "iteration"), figure(p.HOST_PARTITIONS, "tail")
    task, callback = figure(HOST_TASK, "host_task stream"), figure(HOST_TASK, "cuLaunchHostFunc stream")
    ours, theirs = figure(bench("partitioned"), "hop"), hop(p.NVSHMEM, way="kernel")
    partitions = "64 host partitions of 1 MiB, from the last `pready`"
    rows = [
        versus("Hop in a graph, 16 B", hop(p.GRAPH), "NVSHMEM in a graph", hop(p.NVSHMEM, way="graph"), 0.7),
        versus("The same", hop(p.GRAPH), "The kernel floor in a graph", hop(p.FLOOR, way="graph"), None),
        versus("A kernel and a host task", task, "`cuLaunchHostFunc`", callback, 0.25),
        versus("Partition hop inside kernels, 16 B", ours, "NVSHMEM inside a kernel", theirs, 1.0),
        versus("Jacobi in a graph, 4 ranks of 64³ cells", solve, OPEN_MPI, solver_over_mpi(4, cells), 0.33),
        versus("The same", solve, "NVSHMEM in a graph", figure(p.jacobi_nvshmem(4, cells), "graph"), None),
        versus(partitions, tail, MPICH, figure(p.PARTITIONS[MPICH], "tail"), 0.2),
        versus("The same", tail, OPEN_MPI, figure(p.PARTITIONS[OPEN_MPI], "tail"), 1.0),
    ]
    for case, key in ("A whole round of those partitions", "round"), ("One `pready` of them", "pready"):
        rows.append(
            versus(case, figure(p.HOST_PARTITIONS, key), OPEN_MPI, figure(p.PARTITIONS[OPEN_MPI], key), None)
        )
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
    channel = figure(p.PYTHON_HOST, "channel")
    wheel, over_mpi = (
        figure(p.python_hop("charm4py", "channel", how), "channel") for how in ("wheel", "MPI")
    )
    rows += [
        versus("NumPy, 16 B", figure(p.PYTHON_HOST, "numpy"), "mpi4py", figure(p.MPI4PY_HOST, "numpy"), 1.0),
        versus(
            "A channel, with an array and a dict",
            channel,
            "mpi4py's `send`",
            figure(p.MPI4PY_HOST, "channel"),
            0.5,
        ),
        versus("The same", channel, "Charm4Py, from its wheel", wheel, 0.2),
        versus("The same", channel, "Charm4Py, built over MPI", over_mpi, 0.2),
    ]
    return Section(beside("Hop"), rows)


def tcp() -> Section:
    replayed = hop(bench("latency --graph --calls persistent --sizes 16", env=p.OVER_TCP))
    rows = [
        *by_size(
            "GPU", p.GPU_TCP, "NCCL", p.NCCL, {16: 0.75, SIZES[1]: None, **dict.fromkeys(SIZES[2:], 1.0)}
        ),
        versus("GPU, 16 B, persistent in a graph", replayed, "NCCL on a stream", hop(p.NCCL), None),
        *by_size("Host", p.HOST_TCP, OPEN_MPI, p.OPEN_MPI_TCP, dict.fromkeys(p.TCP_SIZES, 1.1)),
    ]
    lines = {"streamwire, GPU": line(p.GPU_TCP), "NCCL, GPU": line(p.NCCL)}
    lines |= {"Open MPI, host": line(p.OPEN_MPI_TCP), "streamwire, host": line(p.HOST_TCP)}
    return Section(beside("Hop"), rows, [Plot("hop-tcp.svg", "A message over loopback TCP", lines)])


def start_up() -> Section:
    units = {"cpu": " ms", "heap": " KiB", "peers": " KiB"}

    def point(ranks: int, key: str) -> tuple[int, Figure]:
        return ranks, figure(p.startup(ranks), key)

    rows: list[Row] = [
        [str(ranks), *(time(point(ranks, key)[1], units[key]) for key in units)] for ranks in (8, 80)
    ]
    far = [on_a_line(point(8, key), point(80, key), 10_000, units[key]) for key in ("cpu", "heap")]
    header = ["Ranks", "CPU time of `init`", "Heap after `init`", "Resident memory for talking to two peers"]
    return Section(header, [*rows, ["10,000, on the same line", *far, ""]])


SECTIONS = {
    make.__name__.replace("_", "-"): make()
    for make in (messages, memory, solver, graphs, also, regions, python, tcp, start_up)
}
