"""The sections that need no GPU."""

from . import probes as p
from .figures import Comparison, Figure, figure, on_a_line, time
from .machine import MPICH, OPEN_MPI
from .plot import Plot, show_size
from .probes import KIB, MIB, SIZES, Probe, bench
from .rows import THRESHOLD, Row, Section, around, beside, by_size, cost_of_tracing, line, versus


def host() -> Section:
    targets = {**dict.fromkeys(p.HOST_SIZES), 16: 1.0, **dict.fromkeys(SIZES[2:], 0.67)}
    rows = [
        *by_size("A slice", p.HOST, OPEN_MPI, p.OPEN_MPI_HOST, targets),
        *by_size("A slice", p.HOST, MPICH, p.MPICH_HOST, dict.fromkeys([16, 64 * KIB, MIB, SIZES[-1]])),
        *by_size("From `alloc`", p.HOST_ALLOC, OPEN_MPI, p.OPEN_MPI_HOST, dict.fromkeys(p.HOST_SIZES)),
    ]
    probes: dict[str, Probe | list[Probe]] = {
        "streamwire": p.HOST,
        "streamwire, from alloc": p.HOST_ALLOC,
        OPEN_MPI: p.OPEN_MPI_HOST,
        MPICH: p.MPICH_HOST,
    }
    lines = {name: line(probe) for name, probe in probes.items()}
    plot = Plot("hop-host.svg", "A message in host memory, between two processes", lines)
    return Section(beside("Hop"), rows, [plot])


def partitions() -> Section:
    def row(case: str, key: str, mpi: str, target: float | None) -> Row:
        return versus(case, figure(p.HOST_PARTITIONS, key), mpi, figure(p.PARTITIONS[mpi], key), target)

    rows = [
        row("64 partitions of 1 MiB, from the last `pready`", "tail", MPICH, 0.2),
        row("The same", "tail", OPEN_MPI, 1.0),
        row("A whole round of them", "round", OPEN_MPI, None),
        row("One `pready`", "pready", OPEN_MPI, None),
    ]
    return Section(beside("Case"), rows)


def python_host() -> Section:
    channel, case = figure(p.PYTHON_HOST, "channel"), "A channel, with an array and a dict"
    wheel, over_mpi = (
        figure(p.python_hop("charm4py", "channel", how), "channel") for how in ("wheel", "MPI")
    )
    rows = [
        versus("NumPy, 16 B", figure(p.PYTHON_HOST, "numpy"), "mpi4py", figure(p.MPI4PY_HOST, "numpy"), 1.0),
        versus(case, channel, "mpi4py's `send`", figure(p.MPI4PY_HOST, "channel"), 0.5),
        versus("The same", channel, "Charm4Py, from its wheel", wheel, 0.2),
        versus("The same", channel, "Charm4Py, built over MPI", over_mpi, 0.2),
    ]
    return Section(beside("Hop"), rows)


def tcp_host() -> Section:
    rows = by_size("Host", p.HOST_TCP, OPEN_MPI, p.OPEN_MPI_TCP, dict.fromkeys(p.HOST_SIZES, 1.1))
    return Section(beside("Hop"), rows)


def scaling() -> Section:
    def row(case: str, ours: list[Figure], theirs: list[Figure]) -> Row:
        growth, ratio = Comparison(ours[1], ours[0]), Comparison(ours[1], theirs[1])
        return [case, *map(time, ours), growth.spread(), *map(time, theirs), ratio.spread()]

    def rate(case: str, size: int, window: int, callers: int) -> Row:
        key, ours, theirs = f"rate {size}", [], []
        for depth, threads in (64, 1), (window, callers):
            rounds = min(64_000, 512 * MIB // size) // (depth * threads)
            options = f"--sizes {size} --window {depth} --callers {threads}"
            ours.append(figure(bench(f"rate --memory host {options}", rounds=rounds), key))
            theirs.append(figure(p.scaling_mpi("rate", size, depth, rounds, threads), key))
        return row(f"{case}, {show_size(size)}", ours, theirs)

    def matching(case: str, key: str) -> Row:
        ours, depths = bench("matching --memory host"), {1000: 10, 10_000: 1}
        return row(
            case,
            [figure(ours, f"{key} {depth}") for depth in depths],
            [figure(p.scaling_mpi("matching", 16, *trial), f"{key} {trial[0]}") for trial in depths.items()],
        )

    rows = [
        *(rate("A window of 64, then 640", size, 640, 1) for size in (16, 4 * KIB, 64 * KIB)),
        rate("1 thread a rank, then 8", 16, 64, 8),
        matching("1,000 receives posted, then 10,000", "receives named"),
        matching("The same, from any source", "receives any"),
        matching("1,000 messages waiting, then 10,000", "messages named"),
        matching("The same, from any source", "messages any"),
    ]
    return Section(["Case", "µs a message", "Then", "Growth", OPEN_MPI, "Then", "Ratio, then"], rows)


def solver_host() -> Section:
    def iteration(ranks: int) -> Figure:
        return figure(bench("jacobi --size 128 --memory host", ranks=ranks, rounds=100), "iteration")

    rows: list[Row] = [
        [str(ranks), time(iteration(ranks)), Comparison(iteration(ranks), iteration(2)).spread()]
        for ranks in (2, 4, 8, 16)
    ]
    return Section(["Ranks", "µs per iteration", "Ratio to 2 ranks"], rows)


def thresholds() -> Section:
    shared = bench("tune --memory host --largest 1M")
    over_tcp = bench("tune --memory host --largest 4M", rounds=20, env=p.OVER_TCP)
    return Section(
        THRESHOLD,
        [
            *around("inline_limit", shared, [256, 512, KIB]),
            *around("direct_from_host", shared, [32 * KIB, 128 * KIB, 256 * KIB, MIB]),
            *around("direct_from_alloc", shared, [32 * KIB, 64 * KIB]),
            *around("zero_copy_from", over_tcp, [64 * KIB, MIB, 4 * MIB]),
        ],
    )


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


def at_rest() -> Section:
    cases = {"`recv`": "recv", "The wait for a persistent round": "round"}
    rows: list[Row] = [
        [case, *(time(figure(probe, key), "%") for probe in (p.REST, p.REST_TCP))]
        for case, key in cases.items()
    ]
    return Section(["Blocked in", "Of a core, on one host", "Over TCP"], rows)


def tracing() -> Section:
    slices = bench("latency --memory host --sizes 16,4K,64K,1M", rounds=1000)
    shared = bench("latency --memory host --allocator alloc --sizes 64K", rounds=1000)
    return cost_of_tracing(
        {"A slice": (slices, [16, 4 * KIB, 64 * KIB, MIB]), "From `alloc`": (shared, [64 * KIB])}
    )
