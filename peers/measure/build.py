"""Compiles the peers' programs, each once."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import PEERS, Absent, Failed
from .machine import Machine
from .process import Command

COMPILERS = {
    ".c": ["cc", "-O2"],
    ".cpp": ["c++", "-O2", "-std=c++17", "-pthread"],
    # Without contraction, the solver rounds as streamwire's does.
    ".cu": ["nvcc", "-O2", "-std=c++17", "-arch=native", "--fmad=false"],
}
# NVIDIA's wheels have their libraries only under versioned names.
LIBRARIES = {
    "nvidia.nccl": ["-l:libnccl.so.2"],
    "nvidia.nvshmem": ["-rdc=true", "-l:libnvshmem_host.so.3", "-lnvshmem_device"],
}


@dataclass(frozen=True)
class Program:
    source: str
    mpi: str | None = None
    wheel: str | None = None


class Builder:
    def __init__(self, machine: Machine, folder: Path, pool: ThreadPoolExecutor) -> None:
        self.machine, self.folder, self.pool = machine, folder, pool
        self.builds: dict[Program, Future[Path]] = {}

    def start(self, program: Program) -> Future[Path]:
        """Return the executable, which raises Absent or Failed if there is none."""
        if program not in self.builds:
            output = self.folder / f"{Path(program.source).stem}-{len(self.builds)}"
            self.builds[program] = self.pool.submit(self.compile, program, output)
        return self.builds[program]

    def compile(self, program: Program, output: Path) -> Path:
        source = PEERS / program.source
        flags = []
        if program.mpi:
            flags += ["-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", *self.machine.mpi(program.mpi).flags]
        if program.wheel:
            wheel = self.machine.package(program.wheel)
            flags += [f"-I{wheel}/include", f"-L{wheel}/lib", *LIBRARIES[program.wheel]]
        for folder in [flag[2:] for flag in flags if flag.startswith("-L")]:
            flags += ["-Xlinker", f"-rpath={folder}"]
        if source.suffix == ".cu":
            flags.append("-lcuda")
        compiler = COMPILERS[source.suffix]
        if not shutil.which(compiler[0]):
            raise Absent(f"{compiler[0]} is not on PATH")
        outcome = self.machine.shell.run(Command([*compiler, source, "-o", output, *flags]), 600)
        if outcome.status != 0:
            raise Failed(f"{program.source} did not compile ({outcome.complaint()})")
        return output
