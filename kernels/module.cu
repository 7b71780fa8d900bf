// Every kernel, as one module. One translation unit pays for nvcc's start-up once.

#include "activation.cu"
#include "arrays.cu"
#include "attention.cu"
#include "attention_imma.cu"
#include "attention_integer.cu"
#include "attention_mma.cu"
#include "attention_portable.cu"
#include "copy.cu"
#include "delta_net.cu"
#include "digest.cu"
#include "experts.cu"
#include "matmul_imma.cu"
#include "matmul_mma.cu"
#include "matmul_portable.cu"
#include "norm.cu"
#include "probe.cu"
#include "reduce.cu"
#include "rescale.cu"
#include "rope.cu"
#include "sample.cu"
#include "softmax.cu"

// No other architecture has wgmma, earlier or later.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention_wgmma.cu"
#include "matmul_integer_wgmma.cu"
#include "matmul_wgmma.cu"
#include "probe_wgmma.cu"
#endif
