"""The examples."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from kits import ALLOCATORS, has_gpu

ROOT = Path(__file__).parents[2]
gpu = pytest.mark.skipif(not has_gpu(), reason="there is no GPU")


def run(ranks, *program, **env):
    line = [sys.executable, "-m", "streamwire", "run", "-n", str(ranks), "--", sys.executable, *program]
    env = os.environ | {"STREAMWIRE_TIMEOUT": "60"} | env
    done = subprocess.run(line, capture_output=True, text=True, timeout=300, env=env, cwd=ROOT / "examples")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_pipeline_on_the_cpu():
    assert run(4, "pipeline.py", "--mib", "1", STREAMWIRE_DEVICE="none").count("equal gradients") == 4


@gpu
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_the_pipeline_on_a_gpu(allocator):
    output = run(4, "pipeline.py", PYTORCH_CUDA_ALLOC_CONF=ALLOCATORS[allocator])
    assert output.count("equal gradients") == 4 and "cuda" in output and "to 64.0 MiB" in output


@gpu
def test_the_ring_on_a_gpu():
    pytest.importorskip("cupy")
    assert run(3, "ring.py").count("is right") == 3


@pytest.mark.parametrize("ranks", [1, 6])
def test_the_heat_equation_on_the_cpu(ranks):
    assert run(ranks, "heat.py", STREAMWIRE_DEVICE="none").count("is right") == ranks


@gpu
def test_the_heat_equation_on_a_gpu():
    pytest.importorskip("cupy")
    output = run(4, "heat.py")
    assert output.count("is right") == 4 and "cupy" in output


def push_weights(**env):
    line = [sys.executable, ROOT / "examples" / "weights.py"]
    env = os.environ | {"STREAMWIRE_TIMEOUT": "60", "STREAMWIRE_SECRET": secrets.token_hex()} | env
    with subprocess.Popen(
        [*line, "serve", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True, env=env
    ) as server:
        try:
            address = server.stdout.readline().split()[-1]
            done = subprocess.run(
                [*line, "train", address], capture_output=True, text=True, timeout=300, env=env
            )
            assert done.returncode == 0, done.stdout + done.stderr
            assert server.wait(60) == 0
        finally:
            server.kill()
    return done.stdout


def test_the_weights_on_the_cpu():
    assert push_weights(STREAMWIRE_DEVICE="none").count("cpu: the server gives the same answer") == 5


@gpu
@pytest.mark.parametrize("allocator", ["native", "expandable"])
def test_the_weights_on_a_gpu(allocator):
    output = push_weights(PYTORCH_CUDA_ALLOC_CONF=ALLOCATORS[allocator])
    assert output.count("cuda:0: the server gives the same answer") == 5
