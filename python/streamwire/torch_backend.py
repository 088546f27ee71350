"""The ``torch.distributed`` backend: ``init_process_group("streamwire")``."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from . import ANY, Comm, Error, Request, Status, init, join

__all__ = ["ProcessGroup", "register"]

_NAME = "streamwire"
# How many works that nothing waits for may gather before those that are over are looked for.
_SWEPT = 64


class _Transfer(dist.Work):
    """A send or a receive. A GPU's is waited for by the current stream, as NCCL's is."""

    def __init__(self, request: Request, tensor: torch.Tensor) -> None:
        super().__init__()
        self.request, self.device = request, tensor.device
        self.status: Status | None = None
        self.has_raised = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        try:
            self.status = self.request.wait(
                stream=stream, timeout=timeout.total_seconds() if timeout else None
            )
        except Error:
            self.has_raised = True
            raise
        return True

    def is_completed(self) -> bool:
        try:
            return self.request.test()
        except Error:
            self.has_raised = True
            raise

    def is_open(self) -> bool:
        """Whether dropping it would make a difference. A failure is left for its own wait to raise."""
        try:
            return self.status is None and not self.has_raised and not self.request.test()
        except (Error, ValueError) as error:
            warnings.warn(f"a transfer that nothing has waited for has failed: {error}", RuntimeWarning, 1)
            return False

    def _source_rank(self) -> Any:
        return (self.status or self.request.synchronize()).source


def _queued(tensors: list[torch.Tensor]) -> dist.Work:
    """Return the work of a collective that is over, or is queued on the current stream."""
    devices: list[Any] = list({tensor.device for tensor in tensors if tensor.is_cuda})
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future(devices=devices)
    future.set_result(tensors)
    return _create_work_from_future(future)


def _lacks(call: str) -> Callable[..., NoReturn]:
    """Return a method that refuses. PyTorch's own would blame a missing backend for the tensor's device."""

    def refuse(*args: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"the streamwire backend has no {call}")

    return refuse


class ProcessGroup(dist.ProcessGroup):
    """A process group over ``comm``, which the program may also use for channels and other calls.

    Calls write to a tensor's ``data``: as with PyTorch's own backends, autograd is not told of it.
    """

    reduce = _lacks("reduce")
    gather = _lacks("gather")
    scatter = _lacks("scatter")
    reduce_scatter = _lacks("reduce_scatter")
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = _lacks("reduce_scatter_tensor")
    alltoall = _lacks("all_to_all")
    alltoall_base = _lacks("all_to_all_single")
    allreduce_coalesced = _lacks("all_reduce_coalesced")
    allgather_coalesced = allgather_into_tensor_coalesced = _lacks("all_gather_coalesced")

    def __init__(self, comm: Comm) -> None:
        super().__init__(comm.rank, comm.size)
        self.comm = comm
        # Dropping a request would make its stream wait, or withdraw it, and programs do drop their works.
        self._open: list[_Transfer] = []
        self._lock, self._sweep_at = threading.Lock(), _SWEPT
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return _NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _track(self, request: Request, tensor: torch.Tensor) -> dist.Work:
        new = _Transfer(request, tensor)
        with self._lock:
            self._open = [work for work in self._open if work.status is None] + [new]
            self._sweep_at = min(self._sweep_at, len(self._open) + _SWEPT)
            if len(self._open) >= self._sweep_at:
                self._open = [work for work in self._open if work is new or work.is_open()]
                self._sweep_at = len(self._open) + _SWEPT
        return new

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> dist.Work:
        (tensor,) = tensors
        return self._track(self.comm.isend(tensor, dstRank, tag), tensor)

    def recv(self, tensors: list[torch.Tensor], srcRank: Any, tag: int) -> dist.Work:
        (tensor,) = tensors
        return self._track(self.comm.irecv(tensor.data, srcRank, tag), tensor)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> dist.Work:
        return self.recv(tensors, ANY, tag)

    def barrier(self, opts: Any = None) -> dist.Work:
        self.comm.barrier()
        self.comm.check()
        return _queued([])

    def broadcast(self, tensors: list[torch.Tensor], opts: Any = None) -> dist.Work:
        for tensor in tensors:
            self.comm.broadcast(tensor.data, opts.rootRank if opts else 0)
        return _queued(tensors)

    def allreduce(self, tensors: list[torch.Tensor], opts: Any = None) -> dist.Work:
        kind = (opts.reduceOp if opts else dist.ReduceOp(dist.ReduceOp.SUM)).op.name
        if kind not in ("SUM", "AVG", "MIN", "MAX"):
            raise ValueError(f"the streamwire backend reduces by SUM, AVG, MIN or MAX, not by {kind}")
        for tensor in tensors:
            if kind == "AVG" and not (tensor.is_floating_point() or tensor.is_complex()):
                raise TypeError(f"cannot average a tensor of {tensor.dtype}")
            # As in the other backends, a sum of booleans is whether any is true.
            adds = kind in ("SUM", "AVG") and tensor.dtype != torch.bool
            self.comm.allreduce(tensor.data, "sum" if adds else "min" if kind == "MIN" else "max")
            if kind == "AVG":
                tensor.data.div_(self.comm.size)
        return _queued(tensors)

    def allgather(
        self, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], opts: Any = None
    ) -> dist.Work:
        for parts, tensor in zip(outputs, inputs, strict=True):
            if [(part.dtype, part.numel()) for part in parts] != [
                (tensor.dtype, tensor.numel())
            ] * self.comm.size:
                raise ValueError("all_gather needs a tensor like its input for each rank")
            gathered = tensor.new_empty((self.comm.size, tensor.numel()))
            self.comm.allgather(tensor, gathered)
            for part, row in zip(parts, gathered, strict=True):
                part.data.copy_(row.view(part.shape))
        return _queued([part for parts in outputs for part in parts])

    def _allgather_base(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> dist.Work:
        self.comm.allgather(input, output.data)
        return _queued([output])

    def shutdown(self) -> None:
        self._open.clear()
        self.comm.close()

    def abort(self) -> None:
        self.comm.abort()


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    settings: dict[str, Any] = (
        {} if os.environ.get("STREAMWIRE_TIMEOUT") else {"timeout": timeout.total_seconds()}
    )
    if dist.is_initialized():
        world = dist.group.WORLD
        if isinstance(world, ProcessGroup):
            settings["device"] = (
                world.comm.settings["device"] if world.comm.device is None else world.comm.device
            )
    elif (os.environ.get("STREAMWIRE_RANK"), os.environ.get("STREAMWIRE_SIZE")) == (str(rank), str(size)):
        # The launcher can then drain this rank's streams before it stops the job.
        settings["device"] = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        return ProcessGroup(init(**settings))
    rounds = itertools.count()

    def allgather(own: bytes) -> list[bytes]:
        prefix = f"{_NAME}/{next(rounds)}"
        store.set(f"{prefix}/{rank}", own)
        return [store.get(f"{prefix}/{other}") for other in range(size)]

    return ProcessGroup(join(rank, size, allgather, **settings))


def register() -> None:
    """Make the backend known to PyTorch. Importing either PyTorch or this module calls it."""
    if _NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(_NAME, _create, devices=["cpu", "cuda"])
    if "STREAMWIRE_JOB_DIR" not in os.environ:
        return

    # `streamwire run` sets no MASTER_ADDR. Its ranks meet through a file, and listen on no network address.
    handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    by_address, groups = handlers["env"], itertools.count()

    def by_environment(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        if "MASTER_ADDR" in os.environ:
            yield from by_address(url, **options)
        elif os.environ["STREAMWIRE_LOCAL_SIZE"] != os.environ["STREAMWIRE_SIZE"]:
            raise ValueError(
                "on several nodes, PyTorch needs MASTER_ADDR and MASTER_PORT, and init_process_group needs "
                "rank and world_size, which are in STREAMWIRE_RANK and STREAMWIRE_SIZE"
            )
        else:
            size, path = int(os.environ["STREAMWIRE_SIZE"]), Path(os.environ["STREAMWIRE_JOB_DIR"])
            yield (
                dist.FileStore(str(path / f"torch-{next(groups)}"), size),
                int(os.environ["STREAMWIRE_RANK"]),
                size,
            )

    handlers["env"] = by_environment


register()
