//! Seeded numbers for all of a model's tensors.

use samebits::checkpoint::{Checkpoint, HostTensor, StoredTensor};
use samebits::device::arrays::Dtype;
use samebits::device::cases::Random;
use samebits::ops::Elements;
use samebits::{bf16, f16};

/// Each tensor, with its numbers in every type.
pub struct NewWeights(Vec<(StoredTensor, Numbers)>);

type Numbers = (Vec<bf16>, Vec<f16>, Vec<f32>);

impl NewWeights {
    pub fn of(checkpoint: &Checkpoint, seed: &str) -> Self {
        let mut random = Random::named(seed);
        let fill = |stored: StoredTensor| {
            let floats = (0..stored.shape.iter().product()).map(|_: usize| random.below(2001) as f32 / 4000.0 - 0.25);
            (stored, floats.map(|x| (bf16::from_f32(x), f16::from_f32(x), x)).collect())
        };
        Self(checkpoint.stored_tensors().unwrap().into_iter().map(fill).collect())
    }

    pub fn tensors(&self) -> Vec<HostTensor<'_>> {
        let tensors = self.0.iter().map(|(StoredTensor { name, shape, dtype }, numbers)| {
            let elements = match dtype {
                Dtype::Bf16 => Elements::Bf16(&numbers.0),
                Dtype::F16 => Elements::F16(&numbers.1),
                _ => Elements::F32(&numbers.2),
            };
            HostTensor { name, shape, elements }
        });
        tensors.collect()
    }
}
