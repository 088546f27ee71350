"""The private MPS daemon, under which ranks that share the GPU run at the same time."""

import shutil
import sys
import tempfile
from pathlib import Path

from . import Absent
from .process import Command, Shell

CONTROL = "nvidia-cuda-mps-control"


class Mps:
    """It starts with its first client."""

    def __init__(self, shell: Shell, gpus: int) -> None:
        self.shell = shell
        self.folder: Path | None = None
        self.refusal: str | None = None
        # The daemon applies this list and renumbers the GPUs, so clients must not. It gets only one GPU.
        visible = shell.env.pop("CUDA_VISIBLE_DEVICES", "0" if gpus > 1 else "")
        self.gpu = {"CUDA_VISIBLE_DEVICES": visible.split(",")[0]} if visible else {}

    def client(self) -> dict[str, str]:
        """Return the variables that make a program a client."""
        if self.folder is None:
            # The path of a socket has to be short, which TMPDIR need not be.
            self.folder = Path(tempfile.mkdtemp(prefix="measure-mps-", dir="/tmp"))
            start = Command([CONTROL, "-d"], self.variables() | self.gpu)
            outcome = self.shell.run(start, 30, may_end=False)
            if outcome.status != 0:
                self.refusal = f"MPS did not start ({outcome.complaint()})"
        if self.refusal:
            raise Absent(self.refusal)
        return self.variables()

    def variables(self) -> dict[str, str]:
        return dict.fromkeys(["CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"], str(self.folder))

    def quit(self) -> None:
        """Ask the daemon to quit, which it does once its clients have gone."""
        if self.folder is None:
            return
        command = Command([CONTROL], self.variables())
        outcome = self.shell.run(command, 30, may_end=False, feed="quit\n")
        for log in sorted(self.folder.glob("*.log")):
            self.shell.note(f"The end of MPS's {log.name}:\n{log.read_text(errors='replace')[-4000:]}")
        if outcome.status == 0 or self.refusal:
            shutil.rmtree(self.folder, ignore_errors=True)
        else:
            print(f"MPS has not quit ({outcome.complaint()}). Try: echo quit | {command}", file=sys.stderr)
