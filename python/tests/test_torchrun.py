"""Jobs that the real torchrun starts."""

import json
import os
import socket
import subprocess
import sys

import pytest

from kits import HAS_UCX

pytest.importorskip("torch")

JACOBI = ["-m", "streamwire", "bench", "jacobi", "--memory=host", "--size=20", "--iterations=10", "--json"]
ONE_NODE = ["--standalone", "--local-addr=127.0.0.1"]

BACKEND = """
import os, torch, torch.distributed as dist, streamwire.torch_backend
try:
    dist.init_process_group("streamwire")
except ValueError as error:
    os.write(1, str(error).encode())
else:
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    os.write(1, b"%d" % total)
"""

ASKING = """
import os, subprocess, sys
import streamwire as sw

comm = sw.init("cpu")
if comm.rank == 0:
    comm.recv(bytearray(1), 1, 3)
else:
    comm.send(b"a", 0, 4)
    status = [sys.executable, "-m", "streamwire", "status", str(os.getppid())]
    while b"which has sent" not in (report := subprocess.check_output(status)):
        pass
    os.write(1, report)
    comm.send(b"a", 0, 3)
comm.close()
"""

RESTARTED = """
import os
import numpy as np
import streamwire as sw

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
comm = sw.init("cpu")
total = np.array([attempt + comm.rank])
comm.allreduce(total)
comm.close()
if attempt == 0:
    raise SystemExit(1)
os.write(1, f"{total[0]}\\n".encode())
"""


@pytest.fixture
def python(tmp_path):
    """Start the interpreter, in a home of its own."""
    started = []

    def start(*arguments, **variables):
        environment = {**os.environ, "HOME": str(tmp_path), **variables}
        line = [sys.executable, *arguments]
        started.append(subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


@pytest.fixture
def ports():
    """Two ports that only a listener with SO_REUSEADDR can take."""
    with socket.socket() as first, socket.socket() as second:
        for holder in (first, second):
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield first.getsockname()[1], second.getsockname()[1]


def torchrun(python, *arguments, **variables):
    return python("-m", "torch.distributed.run", *arguments, **variables)


def output(process):
    text, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return text


def test_jacobi_on_one_node(python, tmp_path):
    report = json.loads(output(torchrun(python, *ONE_NODE, "--nproc-per-node=3", *JACOBI)))
    assert (report["ranks"], report["exact"]) == (3, True)
    assert not (tmp_path / ".streamwire").exists()


@pytest.mark.skipif(not HAS_UCX, reason="there is no UCX")
def test_jacobi_on_two_nodes(python, ports):
    store, ours = ports
    options = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={store}"]
    variables = {"STREAMWIRE_RENDEZVOUS": str(ours)}
    nodes = [
        torchrun(python, *options, f"--node-rank={node}", *JACOBI, STREAMWIRE_HOST=f"n{node}", **variables)
        for node in range(2)
    ]
    report = json.loads("".join(map(output, nodes)))
    assert (report["ranks"], report["exact"]) == (4, True)


def test_the_backend_under_torchrun(python):
    job = torchrun(python, *ONE_NODE, "--nproc-per-node=2", "--no-python", sys.executable, "-c", BACKEND)
    assert output(job) == "22"


def test_status_finds_a_job_by_its_torchrun(python):
    job = torchrun(python, *ONE_NODE, "--nproc-per-node=2", "--no-python", sys.executable, "-c", ASKING)
    assert "rank 0 waits for tag 3 from rank 1, which has sent tag 4" in output(job)


def test_the_backend_needs_a_store_on_several_nodes_of_our_launcher(python, ports):
    run = ["-m", "streamwire", "run", "-n1", "--nodes=2", f"--rendezvous=127.0.0.1:{ports[0]}"]
    nodes = [python(*run, f"--node-rank={node}", sys.executable, "-c", BACKEND) for node in range(2)]
    assert all("PyTorch needs MASTER_ADDR" in output(node) for node in nodes)


def test_restarted_workers_form_a_new_job(python, tmp_path):
    program = tmp_path / "restarted.py"
    program.write_text(RESTARTED)
    job = torchrun(python, *ONE_NODE, "--nproc-per-node=2", "--max-restarts=1", str(program))
    assert output(job) == "3\n3\n"
