//! Seeded inputs that are the same on every machine.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use crate::numerics::OPERAND_FLOOR;

/// A generator of test data.
pub struct Random(ChaCha8Rng);

impl Random {
    /// The generator that belongs to `name`.
    pub fn named(name: &str) -> Self {
        Self(ChaCha8Rng::from_seed(blake3::hash(name.as_bytes()).into()))
    }

    /// A number from 0 to `bound - 1`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.0.next_u64()) * bound as u128) >> 64) as usize
    }

    /// `len` numbers with mean 0 and variance 1, each the sum of two uniform variates.
    pub fn normal(&mut self, len: usize) -> Vec<f32> {
        let scale = 6f32.sqrt() / 4_294_967_296.0;
        (0..len).map(|_| (self.0.next_u32() as i32 as f32 + self.0.next_u32() as i32 as f32) * scale).collect()
    }

    /// Numbers whose exponents spread evenly from `lowest` to `highest`.
    pub(super) fn wide(&mut self, len: usize, lowest: i32, highest: i32) -> Vec<f32> {
        let mut draw = || {
            let exponent = lowest + self.below((highest - lowest + 1) as usize) as i32;
            f32::from_bits(self.0.next_u32() & 0x807f_ffff | ((exponent + 127) as u32) << 23)
        };
        (0..len).map(|_| draw()).collect()
    }

    /// Overwrites about one value in `one_in` with a number that arithmetic treats specially.
    pub(super) fn sprinkle(&mut self, values: &mut [f32], one_in: usize) {
        let bf16_ties = [0x3f80_8000, 0x3f81_8000].map(f32::from_bits);
        let (odd_nan, subnormal) = (f32::from_bits(0x7fff_ffff), f32::from_bits(0x1234));
        let small = [0.0, subnormal, f32::MIN_POSITIVE, OPERAND_FLOOR, OPERAND_FLOOR * 0.999, OPERAND_FLOOR * 0.99];
        let specials = [&small[..], &bf16_ties, &[87.0, 88.7, 89.0, 1e30, f32::MAX, f32::INFINITY, odd_nan]].concat();
        for value in values {
            if self.below(one_in) == 0 {
                *value = specials[self.below(specials.len())].copysign(*value);
            }
        }
    }
}

/// The kinds of data that a case runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Values {
    Normal,
    /// Sums cancel, and terms differ widely in size.
    Wide,
    /// Around the operand floor.
    Tiny,
    /// Some products overflow.
    Huge,
    /// About one special number in each row.
    Special,
}

impl Values {
    pub fn draw(self, random: &mut Random, rows: usize, cols: usize) -> Vec<f32> {
        let len = rows * cols;
        match self {
            Self::Normal => random.normal(len),
            Self::Wide => random.wide(len, -20, 6),
            Self::Tiny => random.wide(len, -75, -50),
            Self::Huge => random.wide(len, 50, 63),
            Self::Special => {
                let mut values = random.normal(len);
                random.sprinkle(&mut values, cols.max(2));
                values
            }
        }
    }
}
