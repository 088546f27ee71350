"""Every program that is run, with its arguments and settings. A peer with several settings is a list."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

from . import PEERS, parse
from .build import Program
from .launch import OB1, UCX, UCX_CUDA, UCX_TCP, Env, Launcher
from .machine import MPICH, OPEN_MPI
from .process import Command, Words

KIB, MIB = 1 << 10, 1 << 20
SIZES = [16, 64 * KIB, MIB, 16 * MIB, 256 * MIB]
HOST_SIZES = [16, 4 * KIB, *SIZES[1:]]
GPU_ROUNDS, HOST_ROUNDS, LONG_ROUNDS, ITERATIONS = 50, 2000, 4, 2000


@dataclass(frozen=True, eq=False)
class Probe:
    # The key of its figures in a results file.
    name: str
    gpu: bool
    # It takes the executable of `program`, as a list that is empty if there is none.
    command: Callable[[Launcher, Words], Command]
    read: Callable[[str], parse.Reading]
    program: Program | None = None
    # Solvers of the same cells must agree.
    cells: str | None = None


def rounds_option(launcher: Launcher, usual: int | None = None, option: str = "--rounds") -> Words:
    rounds = launcher.rounds or usual
    return [option, rounds] if rounds else []


def bench(arguments: str, *, ranks: int = 2, rounds: int | None = None, env: Env | None = None) -> Probe:
    """`streamwire bench`, on the GPU unless the arguments say `--memory host`."""
    words, settings = arguments.split(), dict(env or {})
    gpu, is_solver = "--memory" not in words, words[0] == "jacobi"
    has_rounds = words[0] != "scatter" and not (gpu and words[0] == "partitioned")

    def command(launcher: Launcher, _: Words) -> Command:
        if "STREAMWIRE_LINK" in settings:
            launcher.machine.require_ucx()
        count = rounds_option(launcher, rounds, "--iterations" if is_solver else "--rounds")
        line = [*words, *(count if has_rounds else []), *(["--memory", "cuda"] if gpu else [])]
        return launcher.streamwire(
            gpu, ranks, [launcher.machine.streamwire, "bench", *line, "--json"], settings
        )

    name = ", ".join(
        [f"bench {arguments} -n {ranks}", *(f"{key}={value}" for key, value in settings.items())]
    )
    return Probe(
        name, gpu, command, parse.bench, cells=words[words.index("--size") + 1] if is_solver else None
    )


def untraced(probe: Probe) -> Probe:
    """A benchmark of ours, in the build that has no tracing."""

    def command(launcher: Launcher, executable: Words) -> Command:
        usual, other = probe.command(launcher, executable), launcher.untraced_streamwire()
        return Command(
            [other if word == launcher.machine.streamwire else word for word in usual.words], usual.env
        )

    return replace(probe, name=f"{probe.name}, built without tracing", command=command)


def traced(probe: Probe) -> Probe:
    """A benchmark of ours, with tracing on."""

    def command(launcher: Launcher, executable: Words) -> Command:
        usual, records = probe.command(launcher, executable), launcher.scratch / "records"
        # Each run leaves tens of megabytes.
        shutil.rmtree(records, ignore_errors=True)
        return Command(usual.words, {**usual.env, "STREAMWIRE_TRACE": str(records)})

    return replace(probe, name=f"{probe.name}, traced", command=command)


def trials(launcher: Launcher, sizes: list[int], short: int, long: int) -> Words:
    return [f"{size}:{launcher.rounds or (long if size > MIB else short)}" for size in sizes]


def hop(name: str, program: Program, env: Env, sizes: list[int] = SIZES, long: int = LONG_ROUNDS) -> Probe:
    """A peer's hop, with `long` rounds a batch above 1 MiB."""
    gpu = program.source.endswith(".cu")

    def command(launcher: Launcher, executable: Words) -> Command:
        words = [*executable, *trials(launcher, sizes, GPU_ROUNDS if gpu else HOST_ROUNDS, long)]
        return launcher.mpirun(program.mpi, gpu, 2, words, env) if program.mpi else Command(words, env)

    return Probe(name, gpu, command, parse.hops, program)


def solver(name: str, program: Program, ranks: int, cells: str, env: Env) -> Probe:
    def command(launcher: Launcher, executable: Words) -> Command:
        return launcher.mpirun(
            OPEN_MPI, True, ranks, [*executable, cells, launcher.rounds or ITERATIONS], env
        )

    return Probe(f"{name}, jacobi of {cells} on {ranks}", True, command, parse.solver, program, cells)


def partitions(mpi: str, setting: str) -> Probe:
    def command(launcher: Launcher, executable: Words) -> Command:
        words = [*executable, 64, MIB, 500, launcher.rounds or 15]
        return launcher.mpirun(mpi, False, 2, words, HOST_SETTINGS[mpi][setting])

    program = Program("partitioned_mpi.c", mpi)
    return Probe(f"{mpi} ({setting}), partitions", False, command, parse.partitions, program)


def python_hop(library: str, rows: str, setting: str = "", env: Env | None = None) -> Probe:
    gpu = rows in ("cupy", "torch")

    def command(launcher: Launcher, _: Words) -> Command:
        python = launcher.machine.python
        words = [PEERS / "hop.py", library, *rows.split(), *rounds_option(launcher)]
        if library == "charm4py":
            return launcher.charm4py_over_mpi(words) if setting == "MPI" else launcher.charmrun(words)
        for module in [library, *([rows] if gpu else [])]:
            launcher.machine.package(module)
        if library == "mpi4py":
            return launcher.python_over_mpi(gpu, python, words, env or {})
        return launcher.streamwire(gpu, 2, [python, *words], {})

    return Probe(f"{library}{setting and f' ({setting})'}, {rows}", gpu, command, parse.python_hops)


def overlap_command(launcher: Launcher, _: Words) -> Command:
    for module in "streamwire", "torch":
        launcher.machine.package(module)
    words = [launcher.machine.python, PEERS / "overlap.py", *rounds_option(launcher, option="--products")]
    return launcher.streamwire(True, 2, words, {"STREAMWIRE_ENGINE": "no-sm"})


def script(name: str, file: str, ranks: int, read: Callable[[str], parse.Reading], over_ucx: bool) -> Probe:
    """A Python program of ours, on the host."""

    def command(launcher: Launcher, _: Words) -> Command:
        launcher.machine.package("streamwire")
        if over_ucx:
            launcher.machine.require_ucx()
        # NumPy's idle threads would count as CPU time.
        env = {"UCX_MEM_EVENTS": "n", "OPENBLAS_NUM_THREADS": "1"} | (OVER_TCP if over_ucx else {})
        return launcher.streamwire(False, ranks, [launcher.machine.python, PEERS / file], env)

    return Probe(name, False, command, read)


def startup(ranks: int) -> Probe:
    return script(f"start-up of {ranks}", "startup.py", ranks, parse.startup, over_ucx=True)


def scaling_mpi(kind: str, size: int, depth: int, rounds: int, callers: int | None = None) -> list[Probe]:
    def probe(setting: str, env: Env) -> Probe:
        def command(launcher: Launcher, executable: Words) -> Command:
            words = [
                *executable,
                kind,
                size,
                depth,
                launcher.rounds or rounds,
                *([callers] if callers else []),
            ]
            return launcher.mpirun(OPEN_MPI, False, 2, words, env, callers or 1)

        name = f"{OPEN_MPI} ({setting}), {kind} of {size} B, {depth} deep, from {callers or 1}"
        return Probe(name, False, command, parse.messages, Program("scaling_mpi.cpp", OPEN_MPI))

    return [probe(*setting) for setting in HOST_SETTINGS[OPEN_MPI].items()]


# Loading a kernel at its first launch would block behind a stream that waits.
EAGER = {"CUDA_MODULE_LOADING": "EAGER"}
NVSHMEM_ENV = EAGER | OB1 | {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo", "NVSHMEM_REMOTE_TRANSPORT": "none"}
NCCL_ENV = EAGER | OB1 | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
NCCL_SETTINGS = {"default": {}, "8 sockets": {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "2"}}
HOST_SETTINGS: dict[str, dict[str, Env]] = {
    OPEN_MPI: {"ucx": UCX, "ob1": OB1},
    MPICH: {"default": {}, "single copy": {"MPIR_CVAR_CH4_CMA_ENABLE": "1"}},
}
OVER_TCP = {"STREAMWIRE_LINK": "ucx"}


def nvshmem_share(ranks: int) -> Env:
    """NVSHMEM offers all its calls only to ranks whose shares of the GPU fit in the whole."""
    return NVSHMEM_ENV | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(100 // ranks)}


def jacobi(ranks: int, cells: str, options: str) -> Probe:
    return bench(f"jacobi --size {cells} {options}", ranks=ranks, rounds=ITERATIONS)


def jacobi_mpi(ranks: int, cells: str) -> Probe:
    return solver(OPEN_MPI, Program("jacobi_mpi.cu", OPEN_MPI), ranks, cells, EAGER | UCX_CUDA)


def jacobi_nvshmem(ranks: int, cells: str) -> list[Probe]:
    program = Program("jacobi_nvshmem.cu", OPEN_MPI, "nvidia.nvshmem")
    settings = {"a share of the GPU": nvshmem_share(ranks), "the whole GPU": NVSHMEM_ENV}
    return [solver(f"NVSHMEM ({name})", program, ranks, cells, env) for name, env in settings.items()]


def host_hops(mpi: str) -> list[Probe]:
    program = Program("hop_mpi_host.cpp", mpi)
    return [
        hop(f"{mpi} ({name}), host hop", program, env, HOST_SIZES) for name, env in HOST_SETTINGS[mpi].items()
    ]


GPU = bench("latency", rounds=GPU_ROUNDS)
POOL = bench("latency --allocator pool", rounds=GPU_ROUNDS)
PUT = bench("latency --calls put", rounds=GPU_ROUNDS)
GRAPH = bench("latency --graph --calls persistent", rounds=GPU_ROUNDS)
ON_HOST = f"latency --memory host --sizes {','.join(map(str, HOST_SIZES))}"
HOST = bench(ON_HOST)
HOST_ALLOC = bench(f"{ON_HOST} --allocator alloc")
GPU_TCP = bench("latency", env=OVER_TCP)
HOST_TCP = bench(ON_HOST, env=OVER_TCP)
HOST_PARTITIONS = bench("partitioned --memory host")
REST = script("a blocked rank", "rest.py", 2, parse.rest, over_ucx=False)
REST_TCP = script("a blocked rank over TCP", "rest.py", 2, parse.rest, over_ucx=True)
OVERLAP = Probe("a product beside puts", True, overlap_command, parse.overlap)

FLOOR = hop("The driver, hop", Program("hop_floor.cu"), EAGER, long=GPU_ROUNDS)
NVSHMEM = hop(
    "NVSHMEM, hop", Program("hop_nvshmem.cu", OPEN_MPI, "nvidia.nvshmem"), nvshmem_share(2), long=GPU_ROUNDS
)
OPEN_MPI_GPU = hop("Open MPI, GPU hop", Program("hop_mpi.cu", OPEN_MPI), EAGER | UCX_CUDA, long=GPU_ROUNDS)
OPEN_MPI_HOST, MPICH_HOST = host_hops(OPEN_MPI), host_hops(MPICH)
OPEN_MPI_TCP = hop("Open MPI, hop over TCP", Program("hop_mpi_host.cpp", OPEN_MPI), UCX_TCP, HOST_SIZES)
NCCL = [
    hop(f"NCCL ({name}), hop over TCP", Program("hop_nccl.cu", OPEN_MPI, "nvidia.nccl"), NCCL_ENV | env)
    for name, env in NCCL_SETTINGS.items()
]
PARTITIONS = {mpi: [partitions(mpi, name) for name in settings] for mpi, settings in HOST_SETTINGS.items()}
PYTHON_HOST = python_hop("streamwire", "numpy channel")
MPI4PY_HOST = [python_hop("mpi4py", "numpy channel", *setting) for setting in HOST_SETTINGS[OPEN_MPI].items()]
