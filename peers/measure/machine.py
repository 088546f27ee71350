"""Finds what the machine has. Whatever is missing raises Absent when a probe asks for it."""

import json
import os
import platform
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from . import Absent, Error
from .mps import CONTROL
from .process import Shell

OPEN_MPI, MPICH = "Open MPI", "MPICH"
OPTIONS = {OPEN_MPI: "--openmpi", MPICH: "--mpich"}
BANNERS = {OPEN_MPI: r"\(Open(?: MPI|RTE)\) (\S+)", MPICH: r"HYDRA build details:\s+Version:\s+(\S+)"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
MODULES = {
    "streamwire": "streamwire for Python",
    "mpi4py": "mpi4py",
    "charm4py": "Charm4Py",
    "cupy": "CuPy",
    "torch": "PyTorch",
    "nvidia.nccl": "NCCL",
    "nvidia.nvshmem": "NVSHMEM",
}


@dataclass
class Mpi:
    version: str
    launcher: Path
    # Its compiler's -I, -L and -l. The compiler itself may be one that is not installed.
    flags: list[str]

    def library(self, name: str) -> Path | None:
        paths = (Path(flag[2:], name) for flag in self.flags if flag.startswith("-L"))
        return next(filter(Path.exists, paths), None)


class Machine:
    def __init__(self, shell: Shell, streamwire: str, python: str, prefixes: dict[str, Path | None]) -> None:
        self.shell = shell
        self.streamwire = program(streamwire, "--streamwire")
        self.python = program(python, "--python")
        self.mpis = {name: mpi for name in BANNERS if (mpi := self.find_mpi(name, prefixes.get(name)))}
        # Both sides of a comparison get the same UCX, unless the user names one.
        if OPEN_MPI in self.mpis and (ucx := self.mpis[OPEN_MPI].library("libucp.so.0")):
            shell.env.setdefault("STREAMWIRE_UCX_LIBRARY", str(ucx))
        try:
            info = json.loads(shell.ask([self.streamwire, "info", "--json"]) or "")
            self.version: str = info["version"]
            self.gpus: list[str] = [gpu["name"] for gpu in info["gpus"]]
            self.findings: dict[str, str] = {f["name"]: f["detail"] for f in info["findings"] if f["found"]}
        except (ValueError, KeyError, TypeError):
            raise Error(f"`{self.streamwire} info --json` did not work: see {shell.log}") from None
        listing = shell.ask([self.python, Path(__file__).with_name("packages.py"), *MODULES])
        self.packages: dict[str, dict[str, str]] = json.loads(listing or "{}")

    def find_mpi(self, name: str, prefix: Path | None) -> Mpi | None:
        folders = [prefix.absolute() / "bin"] if prefix else [Path(folder) for folder in os.get_exec_path()]
        # Debian installs several MPIs side by side, by suffix.
        suffixes = ["", "." + OPTIONS[name].lstrip("-")]
        for launcher in (folder / f"mpirun{suffix}" for folder in folders for suffix in suffixes):
            if not os.access(launcher, os.X_OK):
                continue
            if banner := re.search(BANNERS[name], self.shell.ask([launcher, "--version"], AS_ROOT) or ""):
                line = self.shell.ask([launcher.with_stem("mpicc"), "-show"]) or ""
                flags = [word for word in shlex.split(line) if word.startswith(("-I", "-L", "-l"))]
                return Mpi(banner[1], launcher, flags)
        if prefix:
            raise Error(f"{OPTIONS[name]}: {prefix}/bin has no mpirun of {name} that works")
        return None

    def mpi(self, name: str) -> Mpi:
        if name not in self.mpis:
            raise Absent(f"{name} is not on PATH, and {OPTIONS[name]} does not name it")
        return self.mpis[name]

    def package(self, module: str) -> Path:
        """Return the folder of a Python package."""
        if module not in self.packages:
            raise Absent(f"the Python package {module} is not installed")
        return Path(self.packages[module]["folder"])

    def require_gpu(self) -> None:
        if not self.gpus:
            raise Absent("there is no GPU")
        if not shutil.which(CONTROL):
            raise Absent(f"{CONTROL} is not on PATH")

    def require_ucx(self) -> None:
        if "ucx" not in self.findings:
            raise Absent("streamwire finds no UCX")

    def hardware(self) -> dict[str, str]:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        cpu = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
        facts = {"cpu": cpu, "kernel": platform.release()}
        if self.gpus:
            drivers = self.shell.ask(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"])
            facts |= {"gpu": self.gpus[0], "driver": (drivers or "unknown").partition("\n")[0]}
        return facts

    def versions(self) -> dict[str, str]:
        versions = {"streamwire": self.version} | {name: mpi.version for name, mpi in self.mpis.items()}
        if "ucx" in self.findings:
            versions["UCX"] = self.findings["ucx"].split()[0]
        if release := re.search(r"release (\S+),", self.shell.ask(["nvcc", "--version"]) or ""):
            versions["nvcc"] = release[1]
        return versions | {MODULES[module]: found["version"] for module, found in self.packages.items()}


def program(name: str, option: str) -> Path:
    # Links stay as they are, since one is what makes a virtual environment.
    if found := shutil.which(name):
        return Path(found).absolute()
    raise Error(f"{name} is not a program, or not on PATH: name it with {option}")
