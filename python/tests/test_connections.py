"""listen and connect."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamwire as sw
from harness import BRIEF, LONG, assert_same, values

KEY = "sch\N{LATIN SMALL LETTER O WITH DIAERESIS}n"
ECHO = """
import sys
import streamwire as sw
channel = sw.connect(sys.argv[1]).channel(0)
while True:
    channel.send(channel.recv())
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STREAMWIRE_DEVICE", "none")
    monkeypatch.setenv("STREAMWIRE_TIMEOUT", "60")
    monkeypatch.delenv("STREAMWIRE_SECRET", raising=False)


@pytest.fixture
def listener():
    with sw.listen("127.0.0.1:0", secret=KEY) as listener:
        yield listener


@pytest.fixture
def unheard():
    """An address that is bound, so that nothing else can have it, and that nobody listens on."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def test_threads_meet_whether_the_secret_is_text_or_bytes(listener):
    assert listener.address == f"127.0.0.1:{listener.port}" and listener.address in repr(listener)
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(listener.accept, timeout=math.inf)
        with pytest.raises(ValueError, match="different secret"):
            sw.connect(listener.address, secret="trout")
        peer = sw.connect(listener.address, secret=KEY.encode(), timeout=math.inf, pickle=False)
    listener.close()
    with accepted.result() as comm, peer:
        assert (comm.rank, peer.rank, comm.size, peer.size) == (0, 1, 2, 2)
        assert (comm.settings["timeout"], peer.settings["timeout"]) == ("60 s", "none")
        assert (comm.settings["pickle"], peer.settings["pickle"]) == ("on", "off")
        comm.channel(1).send(np.arange(3))
        assert_same(peer.channel(0).recv(), np.arange(3))


@pytest.mark.parametrize("host", ["elm", "oak"])
def test_a_peer_with_the_default_secret_is_killed_and_another_joins(host):
    with sw.listen("127.0.0.1:0", host="elm") as listener:
        for seed in range(2):
            line = [sys.executable, "-c", ECHO, listener.address]
            with subprocess.Popen(line, env=os.environ | {"STREAMWIRE_HOST": host}) as peer:
                try:
                    comm = listener.accept()
                    comm.channel(1).send(values(LONG, seed=seed))
                    assert_same(comm.channel(1).recv(), values(LONG, seed=seed))
                finally:
                    peer.kill()
            with comm, pytest.raises(sw.PeerLost):
                comm.channel(1).recv()


def test_timeouts_name_the_address(listener, unheard):
    with pytest.raises(sw.Timeout, match=listener.address):
        listener.accept(timeout=BRIEF)
    with sw.listen("127.0.0.1:0", timeout=BRIEF) as hurried, pytest.raises(sw.Timeout, match=hurried.address):
        hurried.accept()
    with pytest.raises(sw.Timeout, match=f"{unheard}: Connection refused"):
        sw.connect(unheard, timeout=0.3)


def signalled(call):
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    try:
        call()
    finally:
        timer.cancel()


def test_ctrl_c_ends_the_waits(listener, unheard):
    # A job in the background inherits SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for wait in (
            lambda: listener.accept(timeout=math.inf),
            lambda: sw.connect(unheard, timeout=math.inf),
        ):
            with pytest.raises(KeyboardInterrupt):
                signalled(wait)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_signals_handler_may_close_the_listener(listener):
    previous = signal.signal(signal.SIGINT, lambda *_: listener.close())
    try:
        with pytest.raises(sw.Closed):
            signalled(listener.accept)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("call", [sw.listen, sw.connect])
def test_bad_arguments(call, unheard):
    for secret in ("", b""):
        with pytest.raises(ValueError, match="1 to 4096 bytes"):
            call(unheard, secret=secret)
    with pytest.raises(TypeError):
        call(unheard, secret=7)
    with pytest.raises(ValueError, match="HOST:PORT"):
        call("7000", secret=KEY)
    with pytest.raises(ValueError, match="timeout must be"):
        call(unheard, secret=KEY, timeout=-1)
