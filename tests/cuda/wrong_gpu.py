"""Gives the first simulated GPU's memory to the second, in the way that the argument names: `fill` or `launch`."""

import sys
from ctypes import CDLL, byref, c_size_t, c_uint32, c_void_p, pointer

cuda = CDLL("libcuda.so")
context, memory, module, kernel = (c_void_p() for _ in range(4))
for ordinal in (0, 1):
    cuda.cuDevicePrimaryCtxRetain(byref(context), ordinal)
    cuda.cuCtxSetCurrent(context)
    if ordinal == 0:
        cuda.cuMemAlloc_v2(byref(memory), c_size_t(4096))
    if sys.argv[1] == "fill":
        cuda.cuMemsetD8Async(memory, 0, c_size_t(4096), None)
    else:
        cuda.cuModuleLoadData(byref(module), None)
        cuda.cuModuleGetFunction(byref(kernel), module, b"probe")
        parameters = pointer((c_void_p * 3)(memory, memory, None)), pointer(c_uint32(0))
        table = (c_void_p * 2)(*(c_void_p.from_buffer(parameter) for parameter in parameters))
        cuda.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 512, None, table, None)
    cuda.cuStreamSynchronize(None)
    print(f"cuda:{ordinal} used it", flush=True)
