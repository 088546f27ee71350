"""Compile the CUDA sources to the PTX that is committed, or check that it is current.

Run it through scripts/ptx, which installs the pinned compiler. No GPU is needed.
"""

import argparse
import ctypes
import sys
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Each source, the architectures that it is built for, and the crate that embeds the result.
TARGETS = [
    ("kernels/access.cu", (70, 90), "crates/streamwire/ptx"),
    ("kernels/moves.cu", (70, 90), "crates/streamwire/ptx"),
    ("kernels/reduce.cu", (70, 90), "crates/streamwire/ptx"),
    ("kernels/rounds.cu", (70, 90), "crates/streamwire/ptx"),
    ("kernels/bench.cu", (70,), "crates/streamwire-cli/ptx"),
    ("kernels/faces.cu", (70,), "crates/streamwire-cli/ptx"),
    ("kernels/jacobi.cu", (70,), "crates/streamwire-cli/ptx"),
    ("kernels/staggered.cu", (70,), "crates/streamwire-cli/ptx"),
    ("kernels/testing.cu", (70,), "crates/streamwire/tests/conformance/ptx"),
    ("kernels/search.cu", (70,), "crates/streamwire/tests/runner/ptx"),
]


def load_nvrtc() -> ctypes.CDLL:
    """Load NVRTC from its wheel, after the built-ins that it opens by name."""
    folder = Path(str(distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_ptx(nvrtc: ctypes.CDLL, source: Path, architecture: int) -> bytes:
    """Return the PTX of one source, or exit with the compiler's log."""
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    # Without contraction, a kernel rounds exactly as the same arithmetic does on a CPU.
    options = [f"--gpu-architecture=compute_{architecture}".encode(), b"--std=c++17", b"--fmad=false"]
    options += [b"--include-path=" + bytes(ROOT / folder) for folder in ("include", "kernels")]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log = fetch("ProgramLog").decode()
    if failed or log:
        sys.exit(log or f"{source}: NVRTC error {failed}")
    return fetch("PTX")


def main() -> None:
    """Write or check every target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if any PTX differs from its source")
    check = parser.parse_args().check
    nvrtc = load_nvrtc()
    for source, architectures, folder in TARGETS:
        for architecture in architectures:
            ptx = compile_ptx(nvrtc, ROOT / source, architecture)
            output = ROOT / folder / f"{Path(source).stem}.sm_{architecture}.ptx"
            if not check:
                output.parent.mkdir(exist_ok=True)
                output.write_bytes(ptx)
            elif not output.exists() or output.read_bytes() != ptx:
                sys.exit(f"{output.relative_to(ROOT)} does not match {source}: run scripts/ptx")


if __name__ == "__main__":
    main()
