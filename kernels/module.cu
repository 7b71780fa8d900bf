// Every kernel, as one module. One translation unit pays for nvcc's start-up once.

#include "activation.cu"
#include "arrays.cu"
#include "attention.cu"
#include "attention_portable.cu"
#include "copy.cu"
#include "experts.cu"
#include "matmul_portable.cu"
#include "norm.cu"
#include "probe.cu"
#include "reduce.cu"
#include "rope.cu"
#include "sample.cu"
#include "softmax.cu"

// Other GPUs' tensor cores give other bits.
#if __CUDA_ARCH__ == 900
#include "attention_hopper.cu"
#include "matmul_hopper.cu"
#endif
