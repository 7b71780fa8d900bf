// One kernel for each thing that scripts/cuda_scan.py looks for. scripts/cuda-ci checks that it reports every line
// that starts with "scan:" here.

#include <cmath>

// scan: library_exp (sm_80 PTX) has an approximate instruction: ex2.approx
// scan: library_exp (sm_90a) has an approximate instruction: MUFU.EX2
extern "C" __global__ void library_exp(float* x) { *x = expf(*x); }

// scan: fast_divide (sm_90a PTX) has an approximate instruction: div.approx
extern "C" __global__ void fast_divide(float* x) { *x = __fdividef(x[0], x[1]); }

// scan: flushes (sm_90a PTX) has an instruction that flushes subnormals
extern "C" __global__ void flushes(float* x) { asm("add.rn.ftz.f32 %0, %0, %0;" : "+f"(*x)); }

// scan: float_atomic (sm_90a PTX) has a float atomic
extern "C" __global__ void float_atomic(float* x) { atomicAdd(x, x[1]); }

// scan: contractible (sm_90a PTX) has arithmetic that may be contracted
extern "C" __global__ void contractible(float* x) { asm("mul.f32 %0, %0, %0;" : "+f"(*x)); }

#ifndef NO_SPILLS
// With at most 40 registers a thread, this also fails the build that has spills as errors.
// scan: spills (sm_120) has local memory
extern "C" __global__ void __launch_bounds__(768, 2) spills(volatile float* x) {
    float held[100];
#pragma unroll
    for (int i = 0; i < 100; ++i) held[i] = x[i];
#pragma unroll
    for (int i = 0; i < 100; ++i) x[i] = held[99 - i];
}
#endif

// scan: copy_rows (sm_80) lacks LDG
// scan: copy_rows (sm_90a) touches global memory before its wait
extern "C" __global__ void copy_rows(float* x) { x[threadIdx.x] = x[threadIdx.x + 1024]; }

// scan: matmul_mma_scalar (sm_90a) lacks HMMA
extern "C" __global__ void matmul_mma_scalar(float* x) { *x = __fmaf_rn(x[0], x[1], x[2]); }

// scan: matmul_imma_scalar (sm_100) lacks IMMA
extern "C" __global__ void matmul_imma_scalar(int* x) { *x = __dp4a(x[0], x[1], x[2]); }

// scan: portable_mma (sm_90a) uses tensor cores in the portable profile
extern "C" __global__ void portable_mma(float* c, unsigned a) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %4}, {%4}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// It reads the accumulators between two wgmmas with no wait, so ptxas adds one, and says so.
// scan: serialised waits for each wgmma before it starts the next
extern "C" __global__ void serialised(float* c, unsigned long long operand) {
    float d[4] = {};
    asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "l"(operand));
        c[i] = d[0] += 1.0f;
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
}

// scan: overdrawn asks for more registers than its block has
extern "C" __global__ void __launch_bounds__(384, 1) overdrawn(float* x) {
    if (threadIdx.x < 128) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        *x = 0.0f;
    }
}
#endif
