"""The torch.distributed backend."""

import copy
import subprocess
import sys
from datetime import timedelta

import pytest

import streamwire as sw
from kits import has_gpu

DEVICES = [
    "cpu",
    pytest.param("cuda", id="gpu", marks=pytest.mark.skipif(not has_gpu(), reason="there is no GPU")),
]


def point_to_point(torch, dist, rank, size):
    right, left = (rank + 1) % size, (rank - 1) % size
    out = torch.zeros(50_000, 2)
    ops = [
        dist.P2POp(dist.isend, torch.full((50_000,), rank + 1.0), right),
        dist.P2POp(dist.irecv, out[:, 1], left),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert out.sum(0).tolist() == [0, 50_000 * (left + 1)]
    if rank == 0:
        dist.isend(torch.ones(50_000), 1, tag=1)
        dist.send(torch.tensor([7]), 1, tag=2)
        dist.send_object_list([{"a": 1}], 1)
    elif rank == 1:
        assert dist.recv(small := torch.tensor([0]), tag=2) == 0
        work = dist.irecv(large := torch.zeros(50_000), 0, tag=1)
        work.wait()
        dist.recv_object_list(objects := [None], 0)
        assert (small.item(), large.sum().item(), objects, work.is_completed()) == (
            7,
            50_000,
            [{"a": 1}],
            True,
        )
    dist.barrier()


def collectives(torch, dist, rank, size):
    for op, expected in [("SUM", 6), ("AVG", 2), ("MIN", 1), ("MAX", 3)]:
        dist.all_reduce(
            data := torch.full((3,), rank + 1.0, dtype=torch.bfloat16), getattr(dist.ReduceOp, op)
        )
        assert data.tolist() == [expected] * 3
    with pytest.raises(ValueError, match="PRODUCT"):
        dist.all_reduce(data, dist.ReduceOp.PRODUCT)
    dist.broadcast(data := torch.tensor([rank]), 2, async_op=True).wait()
    dist.all_gather(parts := [torch.zeros(2) for _ in range(size)], torch.full((2,), 1.0 * rank))
    dist.all_gather_into_tensor(flat := torch.zeros(size), torch.tensor([1.0 * rank]))
    dist.all_gather_object(objects := [None] * size, str(rank))
    assert (data.item(), [part.tolist() for part in parts]) == (2, [[0, 0], [1, 1], [2, 2]])
    assert (flat.tolist(), objects) == ([0, 1, 2], ["0", "1", "2"])
    group = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(data := torch.tensor([rank + 1]), group=group)
        assert data.item() == 4


def pipelining(torch, dist, rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(0)
    stages = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(size)]
    whole, inputs, targets = (
        torch.nn.Sequential(*copy.deepcopy(stages)),
        torch.randn(192, 256),
        torch.randn(192, 256),
    )
    torch.nn.functional.mse_loss(whole(inputs), targets).backward()
    schedule = Schedule1F1B(
        PipelineStage(stages[rank], rank, size, inputs.device), 6, torch.nn.functional.mse_loss
    )
    schedule.step(*[inputs] * (rank == 0), **{"target": targets} if rank == size - 1 else {})
    torch.testing.assert_close(stages[rank][0].weight.grad, whole[rank][0].weight.grad, rtol=1e-4, atol=1e-8)


def data_parallel(torch, dist, rank, size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    model(torch.full((1, 2), 3.0 * rank)).sum().backward()
    assert model.module.weight.grad.tolist() == [[3, 3]]


def meshes_and_missing_calls(torch, dist, rank, size):
    from torch.distributed.device_mesh import init_device_mesh

    data = torch.ones(size)
    mesh = init_device_mesh(data.device.type, (1, size), mesh_dim_names=("dp", "pp"))
    dist.all_reduce(data, group=mesh.get_group("pp"))
    assert (data.tolist(), mesh.get_group("dp").size()) == ([size] * size, 1)
    missing = {
        "reduce": lambda: dist.reduce(data, 0),
        "all_to_all_single": lambda: dist.all_to_all_single(data, data),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(data[:1], data),
    }
    for name, call in missing.items():
        with pytest.raises(NotImplementedError, match=f"has no {name}"):
            call()


def failed_works(torch, dist, rank, size):
    right, left, data = (rank + 1) % size, (rank - 1) % size, torch.ones(1, device="cpu")
    with pytest.raises(sw.Timeout):
        dist.irecv(data, left, tag=8).wait(timedelta(milliseconds=10))
    dist.send(torch.ones(2, device="cpu"), right, tag=9)
    short = dist.irecv(data, left, tag=9)
    dist.barrier()
    outs = torch.zeros(70, device="cpu")
    with pytest.warns(RuntimeWarning, match="nothing has waited for"):
        works = [dist.irecv(out, left) for out in outs.split(1)]
    with pytest.raises(sw.Truncated):
        short.wait()
    for work in [dist.isend(data, right) for _ in outs] + works:
        work.wait()
    assert outs.sum() == 70


def be_a_rank(device):
    import torch
    import torch.distributed as dist

    dist.init_process_group("streamwire")
    rank, size = dist.get_rank(), dist.get_world_size()
    assert (dist.get_backend(), size) == ("streamwire", 3)
    torch.set_default_device(device)
    for check in (
        point_to_point,
        collectives,
        pipelining,
        data_parallel,
        meshes_and_missing_calls,
        failed_works,
    ):
        check(torch, dist, rank, size)
    dist.destroy_process_group()
    return rank


@pytest.mark.parametrize("device", DEVICES)
def test_the_backend(device):
    env = {"STREAMWIRE_TIMEOUT": "30", "STREAMWIRE_DEVICE": "none" if device == "cpu" else "auto"}
    assert sw.spawn(be_a_rank, 3, [device], env=env, timeout=200) == [0, 1, 2]


def test_it_needs_no_import_and_no_launcher_of_ours(tmp_path):
    program = f"""
import sys, torch, torch.distributed as dist
store = "file://{tmp_path}/store"
dist.init_process_group("streamwire", init_method=store, rank=int(sys.argv[1]), world_size=2)
dist.all_reduce(total := torch.ones(1))
loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, multiprocessing_context="fork")
for batch in loader:
    dist.all_reduce(batch)
    total += batch.sum()
print(int(total))
"""
    ranks = [
        subprocess.Popen([sys.executable, "-c", program, str(rank)], stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    assert [(rank.communicate(timeout=100)[0], rank.returncode) for rank in ranks] == [(b"14\n", 0)] * 2
