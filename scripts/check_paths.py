#!/usr/bin/env python3
"""Checks the data and the paths of streamwire's transfers between two GPUs, or between two hosts.

It needs Python 3.10 and the streamwire command, and nothing else of this repository. On one host, it takes
the first two visible GPUs. For two hosts, start it on both:

    check-paths --node-rank 0 --rendezvous elm:7000    # on elm, which prints the results
    check-paths --node-rank 1 --rendezvous elm:7000

No process is ever sent a signal, since that can harm a GPU's other clients under MPS. Waits end after
STREAMWIRE_TIMEOUT, 60 s by default, and Ctrl-C takes effect once the current row is over.

The status is 0 if every row passed, 1 if any failed, and 3 if none failed but some were skipped.
"""

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# Paths as `bench` gives them. A staged one is known by a part of its reason.
DIRECT, INLINE, REPLAYED = "direct", "inline", "replayed"
EAGER = "within eager_limit"
OTHER_HOST = "on different hosts"
NO_SINGLE_COPY = "single_copy is off"
NO_PEER_ACCESS = "cannot map each other's GPU memory"
NO_SM = "the no-sm engine"
POOL = "pool and managed memory"
UNPREPARED = "the receive had not started"
NO_ATOMICS = "no atomics between GPUs"
LAYOUT = "not contiguous"

# The expected paths hold under these. `device` gives each rank of a host its own GPU.
SETTINGS = {"DEVICE": "auto", "ENGINE": "auto", "LINK": "auto", "PROGRESS": "fast", "EAGER_LIMIT": "16K"}
SETTINGS |= {"INLINE_LIMIT": "1K", **{f"DIRECT_FROM_{memory}": "0" for memory in ("HOST", "ALLOC", "DEVICE")}}
# The status of a launcher that has not met the other node, or has lost it.
NO_NODE = 125

PING_PONG = "latency --sizes 16,1M --rounds 10"
FACES = "faces --size 48 --rounds 4"
SOLVER = "jacobi --size 48 --iterations 20"


@dataclass(frozen=True)
class Transfer:
    name: str
    # Which rules its path follows: message, pair, halo, put or captured.
    kind: str
    bench: str
    allocators: tuple[str, ...] = ("plain", "alloc", "pool")
    needs_gpu: bool = False


TRANSFERS = [
    Transfer("send, recv", "message", PING_PONG),
    Transfer("exchange", "message", f"{PING_PONG} --calls exchange"),
    Transfer("isend, irecv", "message", "bandwidth --sizes 16,1M --window 8 --rounds 2"),
    Transfer("persistent", "pair", f"{PING_PONG} --calls persistent"),
    Transfer("put", "put", f"{PING_PONG} --calls put", ("plain", "alloc")),
    Transfer("halo", "halo", FACES, ()),
    Transfer("solver", "halo", SOLVER, ()),
    Transfer("partitions in kernels", "pair", "partitioned --partitions 50", ("alloc",), True),
    Transfer("send, recv in a graph", "captured", f"{PING_PONG} --graph", ("plain",), True),
    Transfer("persistent in a graph", "pair", f"{PING_PONG} --calls persistent --graph", needs_gpu=True),
    Transfer("put in a graph", "put", f"{PING_PONG} --calls put --graph", ("alloc",), True),
    Transfer("halo in a graph", "halo", f"{FACES} --graph", (), True),
    Transfer("solver in a graph", "halo", f"{SOLVER} --graph --per-graph 10", (), True),
]


@dataclass(frozen=True)
class Row:
    transfer: Transfer
    # None in host memory.
    engine: str | None
    allocator: str

    @property
    def memory(self) -> str:
        return "cuda" if self.engine else "host"

    def arguments(self) -> list[str]:
        words = ["bench", *self.transfer.bench.split(), "--memory", self.memory]
        words += ["--allocator", self.allocator] if self.transfer.allocators else []
        return words + (["--engine", self.engine] if self.engine else [])

    def __str__(self) -> str:
        return f"{self.memory:4} {self.allocator:5} {self.engine or '':7} {self.transfer.name:21}"


def rows() -> Iterator[Row]:
    for engine in (None, "auto", "kernels", "no-sm"):
        for transfer in TRANSFERS:
            for allocator in transfer.allocators or ("alloc",):
                if engine or not (transfer.needs_gpu or allocator == "pool"):
                    yield Row(transfer, engine, allocator)


@dataclass(frozen=True)
class Hardware:
    two_hosts: bool
    peer_access: bool
    single_copy: bool

    def expects(self, row: Row, nbytes: int) -> list[str]:
        """Return the paths that the manual allows. Where there are several, timing decides among them."""
        kind = row.transfer.kind
        is_short = nbytes <= 16 << 10
        if kind == "captured":
            return [REPLAYED]
        if self.two_hosts:
            return [OTHER_HOST]
        if kind == "message" and is_short:
            return [EAGER if row.engine else INLINE]
        rounds = {"pair": [UNPREPARED], "halo": [UNPREPARED, LAYOUT]}.get(kind, [])
        if not row.engine:
            if kind == "pair" and is_short:
                return [EAGER]
            return [DIRECT if self.single_copy or row.allocator == "alloc" else NO_SINGLE_COPY, *rounds]
        if not self.peer_access:
            return [NO_PEER_ACCESS]
        mapped = POOL if row.allocator == "pool" else DIRECT
        if row.engine == "no-sm":
            return {"message": [mapped, NO_SM], "put": [DIRECT]}.get(kind, [NO_SM])
        # `info` does not tell whether the GPUs have atomics for each other's memory.
        return [mapped, *rounds, NO_ATOMICS] if rounds else [mapped]


def judge(row: Row, report: dict[str, Any], hardware: Hardware, checksum: str) -> tuple[list[str], list[str]]:
    """Return the paths in a benchmark's report, and what is wrong with it. Wrong data gives no report."""
    link = "UCX" if hardware.two_hosts else "shared memory"
    wanted = {"ranks": 2, "link": link, "memory": row.memory}
    if row.transfer.bench.startswith(SOLVER):
        wanted["checksum"] = checksum
    faults = [f"{key} is {report[key]}, not {value}" for key, value in wanted.items() if report[key] != value]
    paths = []
    for result in report.get("results") or report.get("halos") or [report]:
        path = f"staged ({result['reason']})" if result["reason"] else result["path"]
        nbytes = result.get("bytes") or report["bytes"]
        expected = hardware.expects(row, nbytes)
        paths.append(path)
        if not any(words in path for words in expected):
            faults.append(f"{nbytes} bytes went {path}, but expected was: {', or '.join(expected)}")
    return list(dict.fromkeys(paths)), faults


class Streamwire:
    """Runs the command, and lets it end by itself."""

    def __init__(self, program: str, node: int | None, rendezvous: tuple[str, int] | None) -> None:
        self.program, self.node, self.rendezvous = program, node, rendezvous
        self.env = os.environ | {f"STREAMWIRE_{name}": value for name, value in SETTINGS.items()}
        if self.env.get("STREAMWIRE_TIMEOUT", "").strip().lower() in ("", "none"):
            self.env["STREAMWIRE_TIMEOUT"] = "60"
        # UCX would otherwise write its warnings into the JSON.
        self.env.setdefault("UCX_LOG_FILE", "stderr")
        self.jobs = 0

    def call(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        # It gets no signal from the terminal, nor a closed pipe if this process is killed.
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
            line, null = [self.program, *arguments], subprocess.DEVNULL
            done = subprocess.run(
                line, stdin=null, stdout=out, stderr=err, env=self.env, start_new_session=True
            )
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(line, done.returncode, out.read(), err.read())

    def ask(self, *arguments: str) -> Any:
        done = self.call(*arguments, "--json")
        if done.returncode:
            sys.exit(f"check-paths: streamwire {' '.join(arguments)} failed:\n{done.stderr}")
        return json.loads(done.stdout)

    def job(self, *program: str) -> subprocess.CompletedProcess[str]:
        """Run two ranks. Under --keep-going, the launcher does not stop one because the other has failed."""
        ranks = ["-n", "2"]
        if self.rendezvous:
            # Two ports take turns, so that a node which is ahead does not reach the job before.
            host, port = self.rendezvous
            ranks = ["-n", "1", "--nodes", "2", "--node-rank", str(self.node)]
            ranks += ["--rendezvous", f"{host}:{port + self.jobs % 2}"]
        self.jobs += 1
        return self.call("run", *ranks, "--keep-going", "--", *program)

    def on_both_nodes(self, holds: bool) -> bool:
        """Return whether something holds here and on the other node, which share a job's status."""
        done = self.job("true" if holds else "false")
        if done.returncode not in (0, 1):
            sys.exit(f"check-paths: the nodes did not meet:\n{done.stderr}")
        return done.returncode == 0


class Check:
    """One run through the rows."""

    def __init__(self, streamwire: Streamwire) -> None:
        self.streamwire = streamwire
        self.outcomes: list[tuple[str, Row, list[str]]] = []
        # Why the rest of the rows are skipped, and why those on GPUs are.
        self.stopped: str | None = None
        self.no_gpus: str | None = None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self.interrupt)

        self.info = streamwire.ask("info")
        alone = streamwire.ask("bench", *SOLVER.split(), "--memory", "host", "--threads", "-n", "1")
        self.checksum = alone["checksum"]
        gpus, two_hosts = self.info["gpus"], streamwire.rendezvous is not None
        if two_hosts:
            print("Waiting for the other node.", flush=True)
            if not streamwire.on_both_nodes(bool(gpus)):
                self.no_gpus = f"each host needs a GPU, and {'the other' if gpus else 'this one'} has none"
            streamwire.env["STREAMWIRE_INIT_TIMEOUT"] = streamwire.env["STREAMWIRE_TIMEOUT"]
        elif len(gpus) < 2:
            self.no_gpus = f"two GPUs are needed, and {len(gpus)} can be seen"
        peer_access = len(gpus) > 1 and 1 in gpus[0]["peer_access"] and 0 in gpus[1]["peer_access"]
        single_copy = bool((self.info["transfers"] or {}).get("single_copy"))
        self.hardware = Hardware(two_hosts, peer_access, single_copy)

    def interrupt(self, *_: object) -> None:
        self.stopped = "it was interrupted"

    def outcome(self, row: Row) -> tuple[str, list[str]]:
        """Return a row's verdict, and the lines that explain it."""
        if why := self.stopped or (row.engine and self.no_gpus):
            return "skip", [why]
        done = self.streamwire.job(self.streamwire.program, *row.arguments(), "--json")
        repeat = f"each rank ran: streamwire {' '.join(row.arguments())}"
        if done.returncode == NO_NODE:
            self.stopped = "a launcher has failed"
        if done.returncode:
            return "FAIL", [f"status {done.returncode}", *done.stderr.splitlines()[:10], repeat]
        if self.streamwire.node == 1:
            return "ran", ["node 0 has the path and the verdict"]
        try:
            paths, faults = judge(row, json.loads(done.stdout), self.hardware, self.checksum)
        except (ValueError, KeyError) as error:
            return "FAIL", [f"its report cannot be read: {error!r}", *done.stdout.splitlines()[:10], repeat]
        if faults:
            return "FAIL", [*faults, repeat]
        return "pass", [f"as expected: {', '.join(paths)}"]

    def run(self) -> int:
        for row in rows():
            verdict, lines = self.outcome(row)
            self.outcomes.append((verdict, row, lines))
            print(show(verdict, row, lines), flush=True)
        verdicts = [verdict for verdict, *_ in self.outcomes]
        print("\nFor a bug report:\n\n```text", *self.machine(), *self.totals(), "```", sep="\n", flush=True)
        is_sound = "FAIL" not in verdicts
        if self.hardware.two_hosts and not self.stopped:
            is_sound = self.streamwire.on_both_nodes(is_sound)
        return 1 if not is_sound else 3 if "skip" in verdicts else 0

    def machine(self) -> Iterator[str]:
        where = f"node {self.streamwire.node} of two" if self.hardware.two_hosts else "one host"
        yield f"streamwire {self.info['version']} on {where}, {platform.platform()}"
        for finding in self.info["findings"]:
            yield f"{finding['name']}: {'' if finding['found'] else 'missing: '}{finding['detail']}"
        for gpu in self.info["gpus"]:
            yield f"GPU {gpu['ordinal']}: {gpu['name']}, with peer access to {gpu['peer_access']}"
        for name, value in sorted(self.streamwire.env.items()):
            is_setting = name.removeprefix("STREAMWIRE_").lower() in self.info["settings"]
            if (name.startswith("STREAMWIRE_") and is_setting) or name.startswith(("UCX_", "CUDA_")):
                yield f"{name}={value}"

    def totals(self) -> Iterator[str]:
        yield from (show(*outcome) for outcome in self.outcomes if outcome[0] == "FAIL")
        alike = Counter((verdict, row.memory, lines[0]) for verdict, row, lines in self.outcomes)
        for (verdict, memory, line), count in alike.items():
            if verb := {"pass": "went", "skip": "were NOT checked:"}.get(verdict):
                yield f"{count:2} in {memory} memory {verb} {line}"
        counts = Counter(verdict for verdict, *_ in self.outcomes)
        good = f"{counts['ran']} ran" if self.streamwire.node else f"{counts['pass']} passed"
        yield f"{good}, {counts['FAIL']} failed, {counts['skip']} skipped"


def show(verdict: str, row: Row, lines: list[str]) -> str:
    return f"{verdict:4}  {row}  " + "\n        ".join(lines)


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65535):
        raise argparse.ArgumentTypeError("expected HOST:PORT, with a port from 1 to 65534")
    return host, int(port)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--node-rank", type=int, choices=(0, 1), help="which of two hosts this is")
    add("--rendezvous", type=address, metavar="HOST:PORT", help="node 0 listens there, and at the next port")
    add("--streamwire", default="streamwire", metavar="PROGRAM", help="the command, if it is not on PATH")
    options = parser.parse_args()
    if (options.node_rank is None) != (options.rendezvous is None):
        parser.error("--node-rank and --rendezvous go together")
    if not (program := shutil.which(options.streamwire)):
        parser.error(f"cannot find the command {options.streamwire}")
    return Check(Streamwire(program, options.node_rank, options.rendezvous)).run()


if __name__ == "__main__":
    sys.exit(main())
