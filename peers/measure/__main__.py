"""Measure streamwire beside its peers, and write the tables and plots of docs/performance.md."""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import PEERS, Error, page
from .build import Builder
from .launch import Launcher
from .machine import MPICH, OPEN_MPI, Machine, program
from .mps import Mps
from .process import Shell
from .results import Results, load
from .runner import Runner
from .sections import SECTIONS


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1_000_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1,000,000")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/measure", description=__doc__)
    add, step = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    step("--out", type=Path, metavar="FOLDER", help="for results.json and measure.log (a new one in target/)")
    step("--write", type=Path, metavar="RESULTS", help="measure nothing, and write the page from this file")
    add("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=f"of: {', '.join(SECTIONS)}")
    add("--runs", type=count, default=5, metavar="N", help="of every section (5)")
    add("--no-write", action="store_true", help="leave the page as it is")
    add("--docs", type=Path, default=PEERS.parent / "docs", metavar="FOLDER", help="that holds the page")
    add("--rounds", type=count, metavar="N", help="in every batch, for a trial that does not write the page")
    add("--limit", type=count, default=40, metavar="SECONDS", help="after which a program gives up (40)")
    add("--stop-after", type=count, metavar="SECONDS", help="start no program later than this")
    add("--streamwire", default="streamwire", metavar="PROGRAM", help="the command to measure (on PATH)")
    add("--python", default=sys.executable, metavar="PROGRAM", help="that has the Python packages (this one)")
    add("--openmpi", type=Path, metavar="PREFIX", help="that holds bin/mpirun (on PATH)")
    add("--mpich", type=Path, metavar="PREFIX", help="that holds bin/mpirun (on PATH)")
    add("--charm4py-mpi", metavar="PROGRAM", help="a Python whose Charm4Py is built over that Open MPI")
    add("--untraced", metavar="PROGRAM", help="the same streamwire command, built with --cfg untraced")
    options = parser.parse_args()
    if options.write and options.no_write:
        parser.error("--write and --no-write contradict each other")
    return options


def measure(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + (options.stop_after or math.inf)
    out: Path = options.out or PEERS.parent / "target" / "measure" / time.strftime("%Y%m%d-%H%M%S")
    file = out / "results.json"
    if file.exists():
        raise Error(f"{file} exists: name another folder with --out")
    for option, name in {"--charm4py-mpi": options.charm4py_mpi, "--untraced": options.untraced}.items():
        if name:
            program(name, option)
    out.mkdir(parents=True, exist_ok=True)
    shell = Shell(out / "measure.log")

    def interrupt(*_: object) -> None:
        shell.interrupted.set()
        os.write(2, b"\nStopping. A program on the GPU is let finish first.\n")

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)

    prefixes = {OPEN_MPI: options.openmpi, MPICH: options.mpich}
    machine = Machine(shell, options.streamwire, options.python, prefixes)
    results = Results(time.strftime("%Y-%m-%d"), machine.hardware(), machine.versions(), options.rounds)
    results.save(file)
    sections = {name: SECTIONS[name] for name in options.only or SECTIONS}
    mps = Mps(shell, len(machine.gpus))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="measure-") as work,
            ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            launcher = Launcher(machine, Path(work), options.rounds, options.charm4py_mpi, options.untraced)
            runner = Runner(launcher, Builder(machine, Path(work), pool), mps, results, options.limit)
            runner.measure(sections, options.runs, deadline, file)
    finally:
        mps.quit()

    summarise(results)
    print(f"The results are in {file}, and what the programs printed is in {shell.log}.")
    if shell.interrupted.is_set():
        return 130
    if not options.no_write and not options.rounds and (options.docs / page.PAGE).exists():
        page.write(results, options.docs)
    return 1 if results.failed else 0


def summarise(results: Results) -> None:
    for name in results.sections:
        print(f"\n{name}\n{page.table(SECTIONS[name], results)}")
    print()
    lacking = defaultdict(list)
    for probe, lack in results.skipped.items():
        lacking[lack].append(probe)
    for lack, probes in lacking.items():
        print(f"Skipped, as {lack}: {'; '.join(probes)}")
    for probe, failure in results.failed.items():
        print(f"Failed: {probe}: {failure}")


def main() -> int:
    options = parse_options()
    try:
        if not options.write:
            return measure(options)
        results = load(options.write)
        if options.only:
            results.sections = {
                name: times for name, times in results.sections.items() if name in options.only
            }
        page.write(results, options.docs)
    except (Error, OSError) as error:
        print(f"scripts/measure: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
