"""Arrays in the memory of the CUDA simulator, with both of DLPack's interfaces.

The simulator runs a stream's work only when that stream is waited for. So a kernel on the wrong stream reads NaN.
"""

import ctypes as c
import math
import os

import torch

os.environ["CUDA_SIM_GPU"] = "h100,h100"
driver = c.CDLL("libcuda.so")
CODES = {torch.float32: 2, torch.float16: 2, torch.bfloat16: 4, torch.bool: 6}
Pointer, Sizes = c.c_void_p, c.POINTER(c.c_int64)
new_capsule = c.PYFUNCTYPE(c.py_object, Pointer, c.c_char_p, Pointer)(("PyCapsule_New", c.pythonapi))
CAPSULE, TABLE = b"dltensor_versioned", b"dlpack_exchange_api"


def call(name, *args):
    assert getattr(driver, name)(*(Pointer(arg) if isinstance(arg, int) else arg for arg in args)) == 0, name


def make(name, *args):
    made = Pointer()
    call(name, c.byref(made), *args)
    return made.value


def start():
    name = c.create_string_buffer(100)
    call("cuDeviceGetName", name, 100, 0)
    assert b"simulator" in name.value, "run these tests under scripts/cuda-sim"
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))


class DlTensor(c.Structure):
    _fields_ = (
        *[("data", Pointer), ("device_type", c.c_int32), ("device_id", c.c_int32), ("ndim", c.c_int32)],
        *[("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16)],
        *[("shape", Sizes), ("strides", Sizes), ("byte_offset", c.c_uint64)],
    )


class DlManagedTensor(c.Structure):
    _fields_ = (("version", c.c_uint32 * 2), ("unused", Pointer * 2), ("flags", c.c_uint64), ("tensor", DlTensor))


class CapsuleArray:
    """A copy of a CPU tensor, with its strides. Like CuPy's arrays, it doesn't tell its stream."""

    stream = 0

    def __init__(self, tensor, upload=True):
        self.like, self.shape = tensor, tensor.shape
        self.bytes = max(tensor.untyped_storage().nbytes(), 1)
        self.address = make("cuMemAlloc_v2", self.bytes)
        if upload and tensor.numel():
            pinned = make("cuMemHostAlloc", self.bytes, 0)
            c.memmove(pinned, tensor.untyped_storage().data_ptr(), self.bytes)
            call("cuMemcpyHtoDAsync_v2", self.address, pinned, self.bytes, self.stream)
        sizes, size = c.c_int64 * tensor.dim(), tensor.element_size()
        form = (CODES[tensor.dtype], 8 * size, 1, sizes(*tensor.shape), sizes(*tensor.stride()))
        described = DlTensor(self.address, 2, 0, tensor.dim(), *form, tensor.storage_offset() * size)
        self.managed = DlManagedTensor(version=(1, 0), tensor=described)

    def __dlpack__(self, max_version):
        return new_capsule(c.addressof(self.managed), CAPSULE, None)

    def new_empty(self, shape):
        """Like PyTorch's, it is on this array's GPU, whichever is current."""
        current = make("cuCtxGetCurrent")
        start()
        made = type(self)(self.like.new_empty(shape), upload=False)
        call("cuCtxSetCurrent", current)
        return made

    def peek(self):
        """What it holds now, without waiting for any stream. The simulator's memory is the host's."""
        result = self.like.new_empty(self.shape)
        c.memmove(result.data_ptr(), self.address, math.prod(self.shape) * result.element_size())
        return result

    def cpu(self):
        call("cuStreamSynchronize", self.stream)
        return self.peek()


@c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(Pointer))
def export(array, out):
    out[0] = c.addressof(array.managed)
    return 0


@c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.POINTER(Pointer))
def current_stream(device_type, device_id, out):
    out[0] = StreamArray.stream
    return 0


table = (Pointer * 7)(1, None, None, c.cast(export, Pointer), None, None, c.cast(current_stream, Pointer))


class StreamArray(CapsuleArray):
    """Like PyTorch's tensors, it has the table of C functions, which names the current stream."""

    __dlpack_c_exchange_api__ = new_capsule(c.addressof(table), TABLE, None)
