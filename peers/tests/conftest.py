"""A machine made of mock programs, on which the real command runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from measure.probes import HOST_SIZES

ROOT = Path(__file__).resolve().parents[2]


class Mocks:
    """streamwire's hop takes 10 µs and its solver 20. Each program notes its call in `calls`."""

    def __init__(self, folder):
        self.folder, self.bin, self.docs = folder, folder / "bin", folder / "docs"
        self.bin.mkdir()
        self.docs.mkdir()
        self.page = Path(shutil.copy(ROOT / "docs/performance.md", self.docs))
        for name in "bash", "dirname", "realpath", "sleep":
            (self.bin / name).symlink_to(shutil.which(name))
        self.program("python3", f'exec "{sys.executable}" "$@"')
        self.program("python", "echo {}")
        self.program("nvidia-cuda-mps-control", f'read -r line; echo "mps ${{line:-$1}}" >>"{folder}/calls"')
        self.streamwire(gpu=False)

    def program(self, name, body):
        path = self.bin / name
        path.write_text(f'#!/bin/sh\necho "{name} $*" >>"{self.folder}/calls"\n{body}\n')
        path.chmod(0o755)

    def streamwire(self, gpu, before_bench=":"):
        info = {"version": "9.9", "gpus": [{"name": "Mock GPU"}] * gpu, "findings": []}
        setup = {"memory": "host", "mps": False}
        hops = setup | {"benchmark": "latency", "results": [{"bytes": n, "hop_us": 10} for n in HOST_SIZES]}
        solver = setup | {"benchmark": "jacobi", "us_per_iteration": 20, "checksum": "00ab"}
        self.program(
            "streamwire",
            f"""case "$*" in
                info*) echo '{json.dumps(info)}' ;;
                *latency*) {before_bench}; echo '{json.dumps(hops)}' ;;
                *jacobi*) echo '{json.dumps(solver)}' ;;
            esac""",
        )

    def open_mpi(self, cases):
        """Add compilers, and an mpirun that answers by the cases of a shell's `case`."""
        self.program("mpicc", "echo cc -lmpi")
        for compiler in "c++", "nvcc":
            self.program(compiler, ":")
        self.program("mpirun", f'case "$*" in --version) echo "mpirun (Open MPI) 5.9" ;; {cases} esac')

    def start(self, *words):
        command = [ROOT / "scripts/measure", "--docs", self.docs, "--python", "python", *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env={"PATH": str(self.bin)}, encoding="utf-8", **pipes)

    def run(self, *words):
        with self.start(*words) as child:
            printed = child.communicate(timeout=200)[0]
        return child.returncode, printed

    def measure(self, *words):
        return self.run("--out", self.folder / "out", *words)

    def results(self):
        return json.loads((self.folder / "out/results.json").read_text())

    def calls(self, start):
        return [line for line in (self.folder / "calls").read_text().splitlines() if line.startswith(start)]


@pytest.fixture
def mocks(tmp_path):
    return Mocks(tmp_path)
