"""The command line that starts ranks under each launcher, with the settings that suit it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import Absent
from .machine import AS_ROOT, MPICH, OPEN_MPI, Machine, program
from .process import Command, Words

Env = Mapping[str, str]

# Open MPI leaves UCX out on a machine with no RDMA device, unless it is told to take any.
UCX = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
UCX_CUDA = UCX | {"OMPI_MCA_opal_cuda_support": "1"}
OB1 = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}
# The sizes are those that streamwire gives UCX.
UCX_TCP = UCX | {"UCX_TLS": "tcp,self"}
UCX_TCP |= dict.fromkeys(["UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE", "UCX_RNDV_THRESH"], "260K")
# Otherwise mpirun kills the other ranks when one fails.
SPARE_RANKS = ["--runtime-options", "recoverable,error-nonzero-status=false"]
BIND = ["--bind-to", "core:overload-allowed"]


@dataclass
class Launcher:
    machine: Machine
    # A folder that is removed afterwards.
    scratch: Path
    # The rounds in a batch and the solver's iterations, in place of the usual ones.
    rounds: int | None = None
    charm4py_mpi: str | None = None
    untraced: str | None = None

    def streamwire(self, gpu: bool, ranks: int, words: Words, env: Env) -> Command:
        # With --keep-going no rank gets a signal, and one that is left alone ends with an error.
        options = ["--keep-going", "--no-bind"] if gpu else []
        env = env if gpu else {"STREAMWIRE_DEVICE": "none", **env}
        return Command([self.machine.streamwire, "run", "-n", ranks, *options, "--", *words], env)

    def untraced_streamwire(self) -> Path:
        if not self.untraced:
            raise Absent("--untraced names no streamwire command that is built without tracing")
        return program(self.untraced, "--untraced")

    def mpirun(self, name: str, gpu: bool, ranks: int, words: Words, env: Env, threads: int = 1) -> Command:
        launcher = self.machine.mpi(name).launcher
        if name == MPICH:
            return Command([launcher, "-launcher", "fork", "-bind-to", "core", "-n", ranks, *words], env)
        if gpu and not self.spares_ranks:
            raise Absent("this mpirun would kill ranks under MPS, which Open MPI 5 can be told not to")
        options = [
            *(SPARE_RANKS if gpu else []),
            *(BIND if not gpu and threads == 1 and self.binds else ["--bind-to", "none"]),
        ]
        # Open MPI counts cores, not hardware threads, and its ranks yield when they outnumber those.
        yields = str(int(ranks * threads > len(os.sched_getaffinity(0))))
        env = {**AS_ROOT, "OMPI_MCA_mpi_yield_when_idle": yields, **env}
        return Command([launcher, "--oversubscribe", *options, "-n", ranks, *words], env)

    def python_over_mpi(self, gpu: bool, python: Path, words: Words, env: Env) -> Command:
        # mpi4py's wheel works with several MPIs, and loads the one that it is given.
        if library := self.machine.mpi(OPEN_MPI).library("libmpi.so.40"):
            env = {"MPI4PY_LIBMPI": str(library), **env}
        return self.mpirun(OPEN_MPI, gpu, 2, [python, *words], env)

    def charmrun(self, words: Words) -> Command:
        self.machine.package("charm4py")
        return Command([self.machine.python, "-m", "charmrun.start", "+p2", *words, "++local"])

    def charm4py_over_mpi(self, words: Words) -> Command:
        if not self.charm4py_mpi:
            raise Absent("--charm4py-mpi names no Python whose Charm4Py is built over MPI")
        return self.python_over_mpi(False, program(self.charm4py_mpi, "--charm4py-mpi"), words, OB1)

    @cached_property
    def spares_ranks(self) -> bool:
        return self.mpirun_takes(SPARE_RANKS)

    @cached_property
    def binds(self) -> bool:
        """Whether ranks can be bound to cores, which some containers refuse."""
        return self.mpirun_takes(BIND)

    def mpirun_takes(self, options: list[str]) -> bool:
        words: Words = [self.machine.mpi(OPEN_MPI).launcher, "--oversubscribe", *options, "-n", 2, "true"]
        return self.machine.shell.ask(words, AS_ROOT) is not None
