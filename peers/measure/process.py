"""Runs programs, and keeps what they print in the log."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

Words = Sequence[str | int | Path]


@dataclass
class Command:
    words: Words
    env: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*settings, shlex.join(map(str, self.words))])


@dataclass
class Outcome:
    # It is None if the program had not ended when the wait did.
    status: int | None
    stdout: str
    stderr: str
    seconds: float

    def complaint(self) -> str:
        """Return how the program ended, and the line that most likely says why."""
        lines = [line.strip() for line in self.stderr.splitlines() if any(map(str.isalpha, line))]
        errors = [line for line in lines if "error" in line.lower()]
        ending = f"not over after {self.seconds:.0f} s" if self.status is None else f"status {self.status}"
        return ": ".join([ending, *(line[:200] for line in (errors or lines)[:1])])


class Shell:
    """Starts each program in a session of its own, so that Ctrl-C does not reach a client of MPS."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self.env = dict(os.environ)
        self.interrupted = threading.Event()

    def note(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8") as log:
            log.write(text + "\n")

    def run(self, command: Command, patience: float, *, may_end: bool = True, feed: str = "") -> Outcome:
        """Wait for a program. If it `may_end`, Ctrl-C or lateness ends it. Otherwise it is left to run."""
        self.note(f"$ {command}")
        start = time.monotonic()
        # Not pipes, which a daemon or a stray rank could keep open.
        with (
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
        ):
            stdin.write(feed.encode())
            stdin.seek(0)
            try:
                child = subprocess.Popen(
                    [str(word) for word in command.words],
                    env={**self.env, **command.env},
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                self.note(str(error))
                return Outcome(127, "", str(error), 0)
            while (status := child.poll()) is None and time.monotonic() < start + patience:
                if may_end and self.interrupted.is_set():
                    break
                time.sleep(0.05)
            seconds = time.monotonic() - start
            if status is None and may_end:
                end(child)
            outcome = Outcome(status, read(stdout), read(stderr), seconds)
        ending = (
            f"status {status}" if status is not None or may_end else f"process {child.pid} is left to run"
        )
        self.note(f"{outcome.stdout}{outcome.stderr}[{ending}, {seconds:.1f} s]\n")
        return outcome

    def ask(self, words: Words, env: Mapping[str, str] | None = None) -> str | None:
        """Return what a short program prints, or None if it fails."""
        outcome = self.run(Command(words, env or {}), 60)
        return outcome.stdout if outcome.status == 0 else None


def end(child: subprocess.Popen[bytes]) -> None:
    """End a program's group, and first give a launcher the time to end its ranks."""
    for number in signal.SIGTERM, signal.SIGKILL:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, number)
            child.wait(10)
            return


def read(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
