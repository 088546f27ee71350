"""The array libraries, behind the few operations that the cases need."""

import ctypes
import ctypes.util
import functools
import importlib.util
import os

import numpy as np


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


HAS_UCX_WHEEL = importlib.util.find_spec("libucx") is not None
HAS_UCX = HAS_UCX_WHEEL or os.environ.get("STREAMWIRE_UCX_LIBRARY") or ctypes.util.find_library("ucp")


def over_ucx(kit):
    """Where the extra is installed, the ranks have to find UCX by themselves."""
    kit.local = False
    kit.env = {
        **kit.env,
        "STREAMWIRE_LINK": "ucx",
        **({"STREAMWIRE_UCX_LIBRARY": ""} if HAS_UCX_WHEEL else {}),
    }
    return kit


class NumPy:
    library, gpu, local, env = "numpy", False, True, {}
    mutable = reverses = transposes = True
    # What a channel makes of its arrays.
    arrives_as = "numpy.ndarray"
    narrow_floats = ("bfloat16", "float8_e4m3fn", "float8_e5m2")

    def put(self, values):
        return np.array(values)

    def get(self, array):
        return np.array(array)

    def view(self, array, take):
        return take(array)

    def target(self, values):
        """An array to receive into."""
        return self.put(values)

    def synchronize(self):
        pass


class Torch(NumPy):
    library, arrives_as, reverses, device = "torch", "torch.Tensor", False, "cpu"

    def put(self, values):
        import torch

        values = np.array(values, order="C")
        if values.dtype.name in self.narrow_floats:
            bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
            return bits.to(self.device).view(getattr(torch, values.dtype.name))
        return torch.from_numpy(values).to(self.device)

    def get(self, array):
        import ml_dtypes
        import torch

        name = str(array.dtype).removeprefix("torch.")
        if name in self.narrow_floats:
            bits = array.view(getattr(torch, f"int{8 * array.element_size()}"))
            return bits.cpu().numpy().view(getattr(ml_dtypes, name))
        return array.detach().cpu().numpy().copy()


class Jax(NumPy):
    library, arrives_as, mutable, env = (
        "jax",
        "jax.Array",
        False,
        {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"},
    )

    def put(self, values):
        import jax

        return jax.device_put(np.array(values))

    def target(self, values):
        return np.array(values)


class Only:
    """An array that has DLPack and nothing else."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class DLPack(NumPy):
    narrow_floats = ()

    def put(self, values):
        return Only(super().put(values))

    def get(self, array):
        return super().get(array.inner if isinstance(array, Only) else array)

    def view(self, array, take):
        return Only(take(array.inner))


class CuPy(NumPy):
    library, gpu, arrives_as, narrow_floats = "cupy", True, "cupy.ndarray", ("bfloat16",)

    def put(self, values):
        import cupy

        return cupy.asarray(np.array(values, order="C"))

    def get(self, array):
        import cupy

        return (array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)).get()

    def synchronize(self):
        import cupy

        cupy.cuda.Device().synchronize()

    def stream(self):
        import cupy

        return cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def delay(self, seconds):
        """Keep the current stream busy."""
        self.spin((1,), (1,), (np.int64(seconds * 1.5e9),))

    @functools.cached_property
    def spin(self):
        import cupy

        source = 'extern "C" __global__ void spin(long long n) { for (n += clock64(); clock64() < n;); }'
        return cupy.RawKernel(source, "spin")

    def capture(self, body):
        """Return a function that replays ``body`` on the current stream."""
        with self.stream() as stream:
            stream.begin_capture()
            body()
            return stream.end_capture().launch


class GpuDLPack(DLPack, CuPy):
    arrives_as = "streamwire.Buffer"


class GpuTorch(Torch):
    gpu, device = True, "cuda"

    def __init__(self, allocator):
        self.env = {"PYTORCH_CUDA_ALLOC_CONF": allocator}

    def synchronize(self):
        import torch

        torch.cuda.synchronize()

    def stream(self):
        import torch

        return torch.cuda.Stream()

    def using(self, stream):
        import torch

        return torch.cuda.stream(stream)

    def delay(self, seconds):
        import torch

        torch.cuda._sleep(int(seconds * 1.5e9))

    def capture(self, body):
        import torch

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            body()
        return graph.replay


class Numba(NumPy):
    library, gpu, transposes, narrow_floats = "numba.cuda", True, False, ()
    arrives_as = "numba.cuda.cudadrv.devicearray.DeviceNDArray"

    def put(self, values):
        from numba import cuda

        return cuda.to_device(np.array(values, order="C"))

    def get(self, array):
        return array.copy_to_host()

    def synchronize(self):
        from numba import cuda

        cuda.synchronize()


class GpuJax(Jax):
    gpu, env = True, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_X64": "1"}


ALLOCATORS = {
    "native": "backend:native",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}

KITS = {
    "cpu-numpy": NumPy(),
    "cpu-numpy-ucx": over_ucx(NumPy()),
    "cpu-torch": Torch(),
    "cpu-jax": Jax(),
    "cpu-dlpack": DLPack(),
    "gpu-cupy": CuPy(),
    "gpu-cupy-ucx": over_ucx(CuPy()),
    "gpu-dlpack": GpuDLPack(),
    **{f"gpu-torch-{name}": GpuTorch(allocator) for name, allocator in ALLOCATORS.items()},
    "gpu-numba": Numba(),
    "gpu-jax": GpuJax(),
}
