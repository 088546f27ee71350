"""scripts/check-paths, on this host and as two nodes that meet over loopback."""

import contextlib
import os
import runpy
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "check-paths"
STREAMWIRE = Path(sys.executable).with_name("streamwire")
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
HOST_ROWS = [row for row in script.rows() if not row.engine]
GPU_ROWS = [row for row in script.rows() if row.engine]


def start(*options, program=STREAMWIRE, **env):
    line = [sys.executable, SCRIPT, "--streamwire", program, *options]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | env
    return subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env, start_new_session=True
    )


def finish(check, status):
    output = check.communicate(timeout=600)[0]
    assert check.returncode == status, output
    return output


def lines_of(output, verdict):
    table = output.partition("For a bug report")[0]
    return [line for line in table.splitlines() if line.startswith(f"{verdict} ")]


@pytest.fixture
def rendezvous():
    """The first of two neighbouring ports, which only a listener with SO_REUSEADDR can take."""
    while True:
        with socket.socket() as first, socket.socket() as second:
            for holder in (first, second):
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            with contextlib.suppress(OSError, OverflowError):
                second.bind(("127.0.0.1", port + 1))
            if second.getsockname()[1]:
                yield f"127.0.0.1:{port}"
                return


def two_nodes(rendezvous, hosts, secret):
    env = {"STREAMWIRE_SECRET": secret, "STREAMWIRE_INTERFACE": "lo", "STREAMWIRE_PEER_TIMEOUT": "60"}
    return [
        start("--node-rank", str(node), "--rendezvous", rendezvous, STREAMWIRE_HOST=host, **env)
        for node, host in enumerate(hosts)
    ]


def test_one_host_without_gpus_skips_their_rows():
    output = finish(start(STREAMWIRE_PROGRESS="strict"), 3)
    assert [line.split()[1] for line in lines_of(output, "pass")] == ["host"] * len(HOST_ROWS)
    assert f"{len(GPU_ROWS)} in cuda memory were NOT checked: two GPUs are needed, and 0 can" in output
    assert f"{len(HOST_ROWS)} passed, 0 failed, {len(GPU_ROWS)} skipped" in output


def test_two_hosts(rendezvous):
    secret = secrets.token_hex()
    head, other = (finish(node, 3) for node in two_nodes(rendezvous, ["elm", "oak"], secret))
    passed = lines_of(head, "pass")
    assert len(passed) == len(lines_of(other, "ran")) == len(HOST_ROWS)
    assert all(line.endswith("staged (the ranks are on different hosts)") for line in passed)
    assert len(lines_of(head, "skip")) == len(GPU_ROWS) and secret not in head + other


def test_two_nodes_on_one_host_do_not_pass_for_two_hosts(rendezvous):
    head, _ = (finish(node, 1) for node in two_nodes(rendezvous, ["auto", "auto"], secrets.token_hex()))
    assert len(lines_of(head, "FAIL")) == len(HOST_ROWS) and "expected was: on different hosts" in head


def test_a_node_that_never_comes(rendezvous):
    env = {"STREAMWIRE_SECRET": secrets.token_hex(), "STREAMWIRE_INIT_TIMEOUT": "2"}
    assert "did not meet" in finish(start("--node-rank", "0", "--rendezvous", rendezvous, **env), 1)


def test_an_interrupt_lets_the_row_finish(tmp_path):
    """The first row's launcher is held back until the script's process group has had its signal."""
    program, started, go = (tmp_path / name for name in ("streamwire", "started", "go"))
    for pipe in (started, go):
        os.mkfifo(pipe)
    program.write_text(f'#!/bin/sh\n[ $1 = run ] && echo >{started} && cat {go}\nexec {STREAMWIRE} "$@"\n')
    program.chmod(0o755)
    check = start(program=program)
    started.read_text()
    with go.open("w"):
        os.killpg(check.pid, signal.SIGINT)
    output = finish(check, 3)
    assert "1 passed, 0 failed" in output and "NOT checked: it was interrupted" in output


def test_the_command_accepts_every_device_row():
    env = os.environ | {"STREAMWIRE_DEVICE": "none"}
    for row in GPU_ROWS:
        done = subprocess.run([STREAMWIRE, *row.arguments()], capture_output=True, text=True, env=env)
        assert (done.returncode, "needs a GPU" in done.stderr) == (1, True), done


def test_the_reasons_are_the_librarys():
    source = (ROOT / "crates/streamwire-proto/src/route.rs").read_text()
    machines = [script.Hardware(bool(n & 1), bool(n & 2), bool(n & 4)) for n in range(8)]
    paths = [it.expects(row, size) for it in machines for row in script.rows() for size in (16, 1 << 20)]
    assert [words for words in set(sum(paths, [])) if words not in source] == []


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"checksum": "other"}, "checksum is other, not right"),
        ({"memory": "host"}, "memory is host, not cuda"),
        ({"link": "UCX"}, "link is UCX, not shared memory"),
        ({"halos": [{"bytes": 1 << 20, "reason": script.NO_PEER_ACCESS}]}, "but expected was: direct"),
    ],
)
def test_the_verdict_on_a_solvers_report(change, fault):
    row = next(row for row in GPU_ROWS if row.transfer.name == "solver")
    report = {"ranks": 2, "link": "shared memory", "memory": "cuda", "checksum": "right"}
    report["halos"] = [{"bytes": 1 << 20, "path": "direct", "reason": None}]
    hardware = script.Hardware(two_hosts=False, peer_access=True, single_copy=True)
    _, faults = script.judge(row, report | change, hardware, "right")
    assert [fault in line for line in faults] == [True] * bool(fault)
