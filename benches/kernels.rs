//! Each kernel against batch size, in the shapes of SmolLM2-135M, on a GPU if there is one.
#![allow(missing_docs, reason = "criterion's macros make a public function")]

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use samebits::bench::{Heads, Kernel};
use samebits::ops::{Sampling, Shape};
use samebits::{Device, DeviceOptions, Operand};

fn kernels(criterion: &mut Criterion) {
    let mut device = Device::open(DeviceOptions::default()).unwrap();
    let heads = Heads { heads: 9, kv_heads: 3, head_dim: 64, operand: Operand::Bf16 };
    let kernels = [
        Kernel::Matmul { weights: Shape::new(3072, 576), operand: Operand::Bf16 },
        Kernel::RmsNorm { cols: 576 },
        Kernel::Reduction { cols: 576 },
        Kernel::Attention { heads, depth: 512 },
        Kernel::AttentionPrefill { heads },
        Kernel::Sampler { vocabulary: 49_152, sampling: Sampling { top_p: 0.9, ..Sampling::default() } },
    ];
    for kernel in kernels {
        let mut group = criterion.benchmark_group(kernel.name());
        for batch in [1, 4, 16, 64, 256, 1024] {
            let mut workload = None;
            group.throughput(Throughput::Elements(batch as u64));
            group.bench_function(BenchmarkId::from_parameter(batch), |bencher| {
                let workload = workload.get_or_insert_with(|| kernel.prepare(&mut device, batch).unwrap());
                bencher
                    .iter_custom(|calls| (0..calls).map(|_| device.time(|device| workload.run(device)).unwrap()).sum());
            });
        }
    }
}

criterion_group!(benches, kernels);
criterion_main!(benches);
