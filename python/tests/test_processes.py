"""spawn, the command, signals, forks and exits."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import streamwire as sw

COMMAND = [sys.executable, "-m", "streamwire"]
PRELUDE = "import asyncio, os, signal, sys, threading, time\nimport numpy as np\nimport streamwire as sw\n"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("STREAMWIRE_DEVICE", "none")


def run(program, ranks=None, options=()):
    launcher = [*COMMAND, "run", "-n", str(ranks), *options, "--"] if ranks else []
    line = [*launcher, sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    return subprocess.run(line, capture_output=True, text=True, timeout=60)


def assert_clean(done, output=""):
    assert (done.returncode, done.stderr, done.stdout) == (0, "", output)


def test_spawn_returns_results_in_rank_order():
    offset = 10
    assert sw.spawn(lambda comm, scale: (comm.rank * scale + offset, comm.size), 3, [2]) == [
        (10, 3),
        (12, 3),
        (14, 3),
    ]
    assert sw.spawn(lambda: sw.init(eager_limit="1K").settings["eager_limit"], 2) == ["1 KiB"] * 2
    assert sw.spawn(lambda comm: comm.settings["timeout"], 1, env={"STREAMWIRE_TIMEOUT": "7"}) == ["7 s"]


def test_spawn_needs_no_file_and_no_main_guard():
    assert_clean(
        run("class Own: pass\nprint([type(own) is Own for own in sw.spawn(lambda comm: Own(), 2)])"),
        "[True, True]\n",
    )


@pytest.mark.parametrize(("ranks", "start"), [(None, "sw.spawn(trade, 2)"), (2, "trade(sw.init())")])
def test_a_scripts_own_classes_arrive_as_themselves(ranks, start):
    program = f"""
        class Point: pass
        def trade(comm):
            comm.channel(1 - comm.rank).send([Point()], lambda: 7)
            (point,), function = comm.channel(1 - comm.rank).recv()
            assert (type(point), function()) == (Point, 7)
        {start}
    """
    assert_clean(run(program, ranks))


def test_spawn_gives_the_traceback_of_the_rank_that_failed_first():
    def divide(comm):
        return 1 / 0 if comm.rank == 1 else comm.channel(1).recv()

    with pytest.raises(sw.RankFailed, match=r"(?s)rank 1 .*in divide.*ZeroDivisionError") as raised:
        sw.spawn(divide, 3)
    assert (raised.value.rank, type(raised.value.__cause__)) == (1, ZeroDivisionError)


@pytest.mark.parametrize(
    ("ending", "names"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by signal 9"),
        (lambda: sys.exit(3), "rank 1 exited with status 3"),
        (lambda: sys.exit(0), "rank 1 exited with status 0 and no result"),
    ],
)
def test_spawn_names_a_rank_that_ends_without_an_exception(ending, names):
    with pytest.raises(sw.RankFailed, match=names):
        sw.spawn(lambda comm: comm.rank and ending(), 2)


def test_spawn_leaves_no_file_when_its_caller_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = """
        def kill(comm, caller):
            comm.barrier()
            comm.rank or os.kill(caller, signal.SIGKILL)
            time.sleep(600)
        sw.spawn(kill, 2, [os.getpid()])
    """
    # The output ends when the keeper does.
    assert run(program).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


def test_spawn_refuses_bad_arguments_and_times_out():
    for ranks in (0, 1025):
        with pytest.raises(ValueError, match="ranks"):
            sw.spawn(print, ranks)
    with pytest.raises(sw.RankFailed, match="pickle"):
        sw.spawn(lambda comm: comm, 1)
    with pytest.raises(sw.Timeout):
        sw.spawn(lambda comm: comm.channel(0).recv(), 1, timeout=1)


def test_bad_settings_are_refused():
    for settings, names in [
        ({"engine": "fast"}, "engine"),
        ({"colour": 1}, "not a setting"),
        ({"device": "tpu"}, "device"),
    ]:
        with pytest.raises(ValueError, match=names):
            sw.init(**settings)


def test_pickle_can_be_turned_off():
    def talk():
        comm = sw.init(pickle=os.environ["STREAMWIRE_RANK"] == "0")
        channel = comm.channel(1 - comm.rank)
        if comm.rank == 0:
            channel.send(np.ones(9999), {1})
            channel.send({"plain": [1.5, np.ones(1)]})
            return channel.recv()
        with pytest.raises(TypeError, match="pickle setting"):
            channel.send({1})
        with pytest.raises(ValueError, match="pickle setting"):
            channel.recv()
        channel.send(channel.recv())

    assert sw.spawn(talk, 2)[0] == {"plain": [1.5, np.ones(1)]}


MIB = 1 << 20


def test_a_send_that_gives_up_at_the_limit_leaves_no_trace():
    def talk(comm):
        channel, data = comm.channel(1 - comm.rank), np.ones(3 * MIB, "u1")
        if comm.rank == 0:
            channel.send(1, data)
            with pytest.raises(sw.Timeout, match="staging_limit"):
                channel.send(2, data, data, data, timeout=0.05)
        comm.barrier()
        return channel.send(3, data, data) if comm.rank == 0 else [channel.recv()[0] for _ in range(2)]

    assert sw.spawn(talk, 2, env={"STREAMWIRE_STAGING_LIMIT": str(8 * MIB)}, timeout=60)[1] == [1, 3]


def test_messages_past_the_limit_arrive_whole_and_block_no_loop():
    def talk(comm):
        first, second = comm.channel(1 - comm.rank), comm.channel(1 - comm.rank, 1)
        if comm.rank == 0:
            second.send(np.ones(7 * MIB, "u1"))
            for _ in range(2):
                first.send([np.full(3 * MIB, number, "u1") for number in range(7)])
            return None

        async def main():
            with pytest.raises(sw.Timeout):
                await first.recv_async(timeout=0.1)
            return (await asyncio.gather(first.recv_async(), second.recv_async()))[0]

        return [[(part.min(), part.max()) for part in parts] for parts in (asyncio.run(main()), first.recv())]

    results = sw.spawn(talk, 2, env={"STREAMWIRE_STAGING_LIMIT": str(8 * MIB)}, timeout=60)
    assert results[1] == [[(number, number) for number in range(7)]] * 2


def test_join_uses_the_programs_allgather():
    def join(world):
        def allgather(own):
            world.channel(1 - world.rank).send(own)
            return sorted(
                [own, world.channel(1 - world.rank).recv()],
                key=lambda part: (part is own) == bool(world.rank),
            )

        with sw.join(world.rank, 2, allgather) as comm:
            comm.allreduce(total := np.ones(1))
        return total[0]

    assert sw.spawn(join, 2) == [2, 2]
    with pytest.raises(ZeroDivisionError):
        sw.join(0, 1, lambda own: 1 / 0)


WAITS = {
    "region": "comm.register(out).wait()",
    "any signal": "comm.register(out, 2).wait_any()",
    "halo": "(halo := comm.halo([np.zeros(3)], comm.grid([2]))).start(); halo.wait()",
    "recv": "comm.recv(out, 1)",
    "send": "comm.send(np.zeros(1 << 20), 1)",
    "probe": "comm.probe(1)",
    "barrier": "comm.barrier()",
    "allreduce": "comm.allreduce(out)",
    "channel": "comm.channel(1).recv()",
    "request": "comm.irecv(out, 1).wait()",
    "wait_any": "sw.wait_any([comm.channel(1)])",
    "awaited round": "(r := comm.recv_init(out, 1)).start(); asyncio.run(asyncio.wait_for(r, 99))",
    "match": "sw.match([comm.recv_init(out, 1)])",
    "round": "(r := comm.recv_init(out, 1)).start(); r.wait()",
    "stream": "(s := sw.CpuStream()).run(time.sleep, 99); s.synchronize()",
    "status": "comm.recv(out, 1, stream=sw.CpuStream()).tag",
    "close": "comm.send(np.zeros(1 << 20), 1, stream=sw.CpuStream()); comm.close()",
    "init": "sw.init()",
    "spawn": "sw.spawn(lambda comm: comm.probe(0), 1)",
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait, tmp_path):
    program = f"""
        comm, out = sw.init(), np.zeros(1)
        comm.barrier()
        while comm.rank == 1 and not os.path.exists({str(tmp_path / "over")!r}):
            time.sleep(0.02)
        if comm.rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                {WAITS[wait]}
            except KeyboardInterrupt:
                print("interrupted", flush=True)
            open({str(tmp_path / "over")!r}, "w").close()
        os._exit(0)
    """
    assert run(program, 2).stdout == "interrupted\n"


def test_a_wait_for_a_signal_fails_when_its_sender_dies():
    program = """
        comm = sw.init()
        if comm.rank == 1:
            remote = comm.attach(comm.channel(0).recv())
            remote.put(b"a", signal=0)
            remote.flush()
            os._exit(0)
        region = comm.register(board := bytearray(1))
        comm.channel(1).send(region.key)
        region.wait()
        try:
            region.wait()
        except sw.PeerLost as error:
            region.close()
            print(board.decode(), "rank 1" in str(error), flush=True)
        os._exit(0)
    """
    assert run(program, 2).stdout == "a True\n"


def test_ctrl_c_while_a_message_arrives_loses_nothing():
    program = """
        channel, stream, gate = sw.init().channel(0), sw.CpuStream(), threading.Event()
        stream.run(gate.wait)
        channel.send(np.ones(9999), np.ones(9999), stream=stream)
        channel.send("next")
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            channel.recv()
        except KeyboardInterrupt:
            gate.set()
        print(int(np.sum(channel.recv())), channel.recv())
    """
    assert_clean(run(program), "19998 next\n")


DAEMONS = {
    "waiting": "comm.channel(0).recv()",
    "calling": "while True: comm.channel(0).ready()",
    "calling after the close": "while True: sw.CpuStream().synchronize()",
    "in Python code of a call": "comm.channel(0).send(Slow())",
}


@pytest.mark.parametrize("daemon", DAEMONS)
def test_exit_with_a_daemon_thread_in_a_call_is_clean(daemon):
    program = f"""
        class Slow:
            def __reduce__(self):
                while True:
                    time.sleep(0.0001)
        def work():
            {DAEMONS[daemon]}
        comm = sw.init()
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
    """
    for _ in range(3):
        assert_clean(run(program))


def test_a_forked_child_gets_errors_and_harms_nothing():
    program = """
        comm = sw.init()
        peer, out, stream = 1 - comm.rank, np.zeros(9999), sw.CpuStream()
        request, channel = comm.irecv(out, peer), comm.channel(peer)
        channel.send("before")
        if (child := os.fork()) == 0:
            for call in (comm.barrier, comm.close, channel.recv, request.test, stream.synchronize, sw.init):
                try:
                    call()
                    os._exit(1)
                except sw.Closed as error:
                    assert "fork" in str(error)
            del request, channel, comm, stream
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        comm.barrier()
        comm.send(np.ones(9999), peer)
        request.wait()
        assert out.all() and channel.recv() == "before"
    """
    assert_clean(run(program, 2))


def test_a_death_is_noticed_although_a_child_lives_on():
    program = """
        comm = sw.init()
        comm.barrier()
        if comm.rank == 0:
            if os.fork() == 0:
                time.sleep(99)
            os._exit(0)
        try:
            comm.channel(0).recv(timeout=20)
        except sw.PeerLost as error:
            print(error.peer)
    """
    done = run(program, 2)
    assert (done.returncode, done.stdout) == (0, "0\n")


def test_exit_without_close_finishes_what_is_queued():
    program = """
        comm, stream = sw.init(), sw.CpuStream()
        if comm.rank == 0:
            comm.channel(1).ready()
            stream.run(time.sleep, 0.2)
            comm.send(np.ones(1 << 18), 1, stream=stream)
            stream.run(time.sleep, 0.2)
            stream.run(print, "ran")
        else:
            comm.recv(out := np.zeros(1 << 18), 0)
            assert out.all()
    """
    assert_clean(run(program, 2), "ran\n")


def test_a_failure_that_nobody_saw_fails_the_exit():
    done = run("sw.init().recv(np.zeros(1), 0, stream=sw.CpuStream(), timeout=0.01); time.sleep(0.3)")
    assert done.returncode == 1 and "never reported" in done.stderr


def test_an_uncaught_exception_does_not_wait_for_what_is_queued():
    program = """
        comm = sw.init()
        if comm.rank == 0:
            comm.recv(np.zeros(1), 1, stream=sw.CpuStream())
            raise KeyError("own fault")
        try:
            comm.probe(0)
        except sw.PeerLost as error:
            print(error)
    """
    done = run(program, 2, ["--keep-going"])
    assert done.returncode == 1 and "own fault" in done.stderr and "has died" in done.stdout


def test_the_command_starts_itself_as_ranks():
    script = Path(sys.executable).with_name("streamwire")
    for command in [COMMAND, *[[script]] * script.exists()]:
        done = subprocess.run(
            [*command, "bench", "jacobi", "--memory", "host", "--size", "8"], capture_output=True, text=True
        )
        assert done.returncode == 0 and "exact" in done.stdout
    assert sw.__version__ in subprocess.check_output([*COMMAND, "info"], text=True)
    assert subprocess.run([*COMMAND, "nonsense"], capture_output=True).returncode == 2


def test_a_long_wait_is_reported_and_traced(tmp_path, monkeypatch):
    program = """
        comm = sw.init(report_after=1)
        if comm.rank == 0:
            comm.recv(np.zeros(1), 1, 3)
        else:
            while "report_after" not in open(os.environ["ERRORS"]).read():
                time.sleep(0.05)
            comm.send(np.zeros(1), 0, 3)
    """
    errors, trace = tmp_path / "errors", tmp_path / "trace.json"
    monkeypatch.setenv("ERRORS", str(errors))
    errors.touch()
    redirect = "os.dup2(os.open(os.environ['ERRORS'], os.O_WRONLY | os.O_APPEND), 2)"
    assert_clean(run(redirect + textwrap.dedent(program), 2, ["--trace", trace]))
    assert "for tag 3 from rank 1 (recv" in errors.read_text()
    names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"recv from 1", "send to 0"} <= names


def test_the_command_passes_ctrl_c_on():
    program = "import time; print(flush=True); time.sleep(99)"
    line = [*COMMAND, "run", "-n", "1", "--", sys.executable, "-c", program]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        time.sleep(0.1)
        launcher.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in launcher.communicate(timeout=20)[1]


def test_another_thread_can_abort_a_wait():
    program = """
        comm = sw.init()
        if comm.rank == 0:
            threading.Timer(0.2, comm.abort).start()
        try:
            comm.allreduce(np.zeros(4)) if comm.rank == 0 else comm.recv(np.zeros(1), 0)
        except sw.Error as error:
            print(comm.rank, type(error).__name__)
    """
    done = run(program, 2)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.splitlines()) == ["0 Closed", "1 PeerLost"]


def test_wait_any_on_a_channel_has_the_default_timeout():
    program = """
        try:
            sw.wait_any([sw.init(timeout=0.1).channel(0)])
        except sw.Timeout:
            print("late")
    """
    assert_clean(run(program), "late\n")
