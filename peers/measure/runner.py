"""Goes through the sections, run after run. One probe's failure costs only its own figures."""

import time
from collections import Counter, defaultdict
from concurrent.futures import wait
from pathlib import Path

from . import Absent, Failed
from .build import Builder
from .launch import Launcher
from .mps import Mps
from .probes import Probe
from .process import Command
from .results import Results, Run
from .rows import Section


class Runner:
    def __init__(self, launcher: Launcher, builder: Builder, mps: Mps, results: Results, limit: int) -> None:
        self.launcher, self.builder, self.mps, self.results, self.limit = (
            launcher,
            builder,
            mps,
            results,
            limit,
        )
        self.machine, self.shell = launcher.machine, launcher.machine.shell
        # The figures that the tables need from each probe.
        self.wanted: dict[str, set[str]] = defaultdict(set)
        self.checksums: dict[str, frozenset[str]] = {}
        self.failures: Counter[str] = Counter()
        self.given_up: set[str] = set()

    def measure(self, sections: dict[str, Section], runs: int, deadline: float, file: Path) -> None:
        """Measure until done, interrupted or past the deadline, and save after every program."""
        self.prepare(sections)
        for index in range(runs):
            run: Run = {}
            self.results.runs.append(run)
            tried: set[str] = set()
            for name, section in sections.items():
                start = time.monotonic()
                for probe, _ in section.sources():
                    if probe.name in tried or probe.name in self.given_up:
                        continue
                    if self.shell.interrupted.is_set() or time.monotonic() > deadline:
                        print(f"Stopped in run {index + 1}, at {name}.")
                        return
                    tried.add(probe.name)
                    self.attempt(probe, run)
                    self.results.save(file)
                seconds = time.monotonic() - start
                self.results.sections.setdefault(name, []).append(round(seconds, 1))
                self.results.save(file)
                print(f"Run {index + 1} of {runs}: {name} took {seconds:.1f} s", flush=True)

    def prepare(self, sections: dict[str, Section]) -> None:
        """Compile everything, so that no compiler runs beside a measurement."""
        start = time.monotonic()
        for probe, key in (source for section in sections.values() for source in section.sources()):
            self.wanted[probe.name].add(key)
            if probe.program and (self.machine.gpus or not probe.gpu):
                self.builder.start(probe.program)
        wait(self.builder.builds.values())
        print(f"Building took {time.monotonic() - start:.1f} s", flush=True)

    def attempt(self, probe: Probe, run: Run) -> None:
        start = time.monotonic()
        try:
            self.take(probe, run)
        except Absent as lack:
            self.results.skipped[probe.name] = str(lack)
            self.given_up.add(probe.name)
        except Failed as failure:
            if self.shell.interrupted.is_set():
                return
            self.results.failed[probe.name] = str(failure)
            self.failures[probe.name] += 1
            # A failure may be chance, but one that uses up the time limit is too dear to try again.
            if self.failures[probe.name] > 1 or time.monotonic() - start > self.limit:
                self.given_up.add(probe.name)
            print(f"Failed: {probe.name}: {failure}", flush=True)

    def take(self, probe: Probe, run: Run) -> None:
        """Run a probe. Each figure is checked before it is printed, so those before a failure are kept."""
        if probe.gpu:
            self.machine.require_gpu()
        command = probe.command(
            self.launcher, [self.builder.start(probe.program).result()] if probe.program else []
        )
        self.results.commands[probe.name] = str(command)
        command = Command(command.words, {**self.surroundings(probe), **command.env})
        outcome = self.shell.run(command, 2 * self.limit, may_end=not probe.gpu)
        reading = probe.read(outcome.stdout)
        if probe.cells and reading.checksums:
            if probe.program is None:
                self.checksums.setdefault(probe.cells, reading.checksums)
            if reading.checksums != self.checksums.get(probe.cells, reading.checksums):
                raise Failed("its checksum is not streamwire's")
        if reading.figures:
            run[probe.name] = reading.figures
        if outcome.status is None and probe.gpu:
            raise Failed(f"{outcome.complaint()}; it is left to run under MPS, and may slow what follows")
        if outcome.status != 0:
            raise Failed(outcome.complaint())
        if missing := self.wanted[probe.name] - set(reading.figures):
            raise Failed(f"it gave no figure for {', '.join(sorted(missing))} ({outcome.complaint()})")

    def surroundings(self, probe: Probe) -> dict[str, str]:
        env = {"UCX_NET_DEVICES": "lo", "PYTHONUTF8": "1"}
        if not probe.gpu:
            # A program that sees no GPU is no client of MPS, so it may be ended.
            return env | {"CUDA_VISIBLE_DEVICES": ""}
        limits = ["PEER_TIME_LIMIT", "STREAMWIRE_TIMEOUT", "STREAMWIRE_INIT_TIMEOUT"]
        if probe.program and probe.program.wheel:
            # It outranks the program's own path, and might lead to another release of the library.
            folders = [
                self.machine.package(probe.program.wheel) / "lib",
                self.shell.env.get("LD_LIBRARY_PATH"),
            ]
            env["LD_LIBRARY_PATH"] = ":".join(str(folder) for folder in folders if folder)
        return env | self.mps.client() | dict.fromkeys(limits, str(self.limit))
