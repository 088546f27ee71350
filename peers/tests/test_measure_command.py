"""The whole command, on mock programs: what it skips, what a failure costs, and how it treats MPS."""

import signal
import time

import pytest

from measure.page import between_markers
from measure.probes import HOST_SIZES

HOPS = "; ".join(f"echo 'plain, {size} B: TIME us/hop'" for size in HOST_SIZES)


def solves(checksum):
    lines = (f"echo '{way}: {us} us per iteration (checksum {checksum})'" for way, us in WAYS.items())
    return "; ".join(lines)


WAYS = {"nonblocking": 90, "persistent": 80}


def test_without_a_gpu_it_measures_the_host_and_says_what_it_skipped(mocks):
    before = mocks.page.read_text()
    status, printed = mocks.measure("--only", "pool", "host", "--runs", "2")
    assert status == 0, printed
    after = mocks.page.read_text()
    assert "| A slice, 16 B | 10.0 | Open MPI | not measured |" in after
    assert "Left the table of pool as it is" in printed
    assert "Skipped, as there is no GPU: bench latency --allocator pool" in printed
    assert "Skipped, as Open MPI is not on PATH" in printed
    assert "Run 2 of 2: host took" in printed
    assert mocks.results()["versions"] == {"streamwire": "9.9"}
    assert mocks.calls("mps") == []
    assert after[between_markers(after, "pool")] == before[between_markers(before, "pool")]


def test_a_peer_takes_turns_with_us_and_gets_its_best_setting(mocks):
    mocks.streamwire(gpu=True)
    hops = HOPS.replace("TIME", "'$us'")
    mocks.open_mpi(f'*hop_mpi_host*) [ "$OMPI_MCA_pml" = ob1 ] && us=40 || us=50; {hops} ;;')
    status, printed = mocks.measure("--only", "pool", "host", "--runs", "2")
    assert status == 0, printed
    page = mocks.page.read_text()
    assert "| A slice, 16 B | 10.0 | Open MPI | 40.0 | 0.25 (0.25–0.25) | 1.0 | yes |" in page
    assert "nvidia.nvshmem is not installed" in " ".join(page.split())
    turns = [
        line.split()[0]
        for line in mocks.calls(("streamwire run", "mpirun"))
        if " -n " in line and " true" not in line
    ]
    assert turns == ["streamwire", "streamwire", "mpirun", "mpirun", "streamwire"] * 2
    assert mocks.calls("mps") == ["mps -d", "mps quit"]


def test_tracing_is_timed_off_and_on_beside_the_build_without_it(mocks):
    usual = (mocks.bin / "streamwire").read_text()
    mocks.program("untraced", usual[usual.index("case") :].replace('"hop_us": 10', '"hop_us": 8'))
    mocks.streamwire(gpu=False, before_bench=f'echo "trace $STREAMWIRE_TRACE" >>"{mocks.folder}/calls"')
    status, printed = mocks.measure("--only", "tracing", "--runs", "1", "--untraced", "untraced")
    assert status == 0, printed
    assert "| A slice, 16 B | 8.00 | 10.0 | 1.25 | 1.02 | no | 10.0 |" in mocks.page.read_text()
    assert [line.endswith("/records") for line in mocks.calls("trace")] == [False, True] * 2
    ranks = [line.partition(" -- ")[2].split()[0] for line in mocks.calls(("streamwire run", "untraced run"))]
    assert ranks == [str(mocks.bin / name) for name in ("untraced", "streamwire", "streamwire") * 2]


@pytest.mark.parametrize(
    ("on_four", "cause"),
    [
        ("echo 'error: no luck' >&2; exit 3", "status 3: error: no luck"),
        (":", "it gave no figure for nonblocking, persistent"),
        (solves("ffff"), "its checksum is not streamwire's"),
    ],
)
def test_a_peer_that_fails_costs_only_its_own_figures(mocks, on_four, cause):
    mocks.streamwire(gpu=True)
    mocks.open_mpi(f'*"-n 4 "*jacobi_mpi*) {on_four} ;; *jacobi_mpi*) {solves("00ab")} ;;')
    status, printed = mocks.measure("--only", "solver", "--runs", "3")
    assert status == 1
    assert f"Failed: Open MPI, jacobi of 128 on 4: {cause}" in printed
    page = mocks.page.read_text()
    assert "| 4 | 20.0 | 20.0 | 1.00 (1.00–1.00) | not measured |" in page
    assert "| 8 | 20.0 | 20.0 | 1.00 (1.00–1.00) | 80.0 | 0.25 (0.25–0.25) |" in page
    assert sum("-n 4 " in line for line in mocks.calls("mpirun")) == 2
    assert mocks.calls("mps") == ["mps -d", "mps quit"]


def test_a_peer_that_does_not_compile_is_reported(mocks):
    mocks.open_mpi("")
    mocks.program("c++", "echo 'error: no mpi.h' >&2; exit 1")
    status, printed = mocks.measure("--only", "host", "--runs", "1")
    assert status == 1
    assert "hop_mpi_host.cpp did not compile (status 1: error: no mpi.h)" in printed
    assert len(mocks.results()["runs"][0]) == 2


def test_nothing_is_timed_on_the_gpu_if_mps_does_not_start(mocks):
    mocks.streamwire(gpu=True)
    mocks.program("nvidia-cuda-mps-control", "exit 1")
    _, printed = mocks.measure("--only", "solver", "--runs", "1")
    assert "Skipped, as MPS did not start" in printed
    assert mocks.calls("streamwire run") == []


def held(mocks):
    """Make the GPU benchmark wait for a file, and note that it was let finish."""
    wait = f'until [ -e "{mocks.folder}/go" ]; do sleep 0.05; done; echo finished >>"{mocks.folder}/calls"'
    mocks.streamwire(gpu=True, before_bench=f'[ -z "$CUDA_MPS_PIPE_DIRECTORY" ] || {{ {wait}; }}')
    (mocks.folder / "calls").touch()


def eventually(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_lets_a_client_of_mps_finish_and_then_quits_the_daemon(mocks, number):
    held(mocks)
    with mocks.start("--out", mocks.folder / "out", "--only", "pool", "host") as child:
        try:
            eventually(lambda: mocks.calls("streamwire run"))
            child.send_signal(number)
            assert any("Stopping" in line for line in child.stdout)
        finally:
            (mocks.folder / "go").touch()
        child.communicate(timeout=100)
    assert child.returncode == 130
    assert mocks.calls(("mps", "finished")) == ["mps -d", "finished", "mps quit"]
    assert list(mocks.results()["runs"][0]) == ["bench latency --allocator pool -n 2"]


def test_a_late_client_of_mps_is_left_to_run(mocks):
    held(mocks)
    try:
        status, printed = mocks.measure("--only", "pool", "host", "--runs", "2", "--limit", "1")
    finally:
        (mocks.folder / "go").touch()
    assert status == 1
    assert "it is left to run under MPS" in printed
    assert sum("pool" in line for line in mocks.calls("streamwire run")) == 1
    eventually(lambda: mocks.calls("finished"))


def test_earlier_results_are_not_overwritten(mocks):
    (mocks.folder / "out").mkdir()
    (mocks.folder / "out/results.json").write_text("[1]")
    status, printed = mocks.measure()
    assert (status, mocks.results()) == (2, [1])
    assert "exists" in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--runs", "0"], "not a whole number"),
        (["--only", "everything"], "invalid choice"),
        (["--streamwire", "absent"], "name it with --streamwire"),
        (["--untraced", "absent"], "name it with --untraced"),
        (["--mpich", "absent"], "has no mpirun of MPICH"),
    ],
)
def test_bad_options_get_a_clear_error(mocks, words, cause):
    status, printed = mocks.measure(*words)
    assert status == 2
    assert cause in printed
