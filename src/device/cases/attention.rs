//! Cases of paged attention. Each runs several steps over one cache.

use super::random::{Random, Values};
use super::{Case, output, tensor};
use crate::numerics::Operand;
use crate::ops::{Attention, Batch, CacheShape, Format, HeadNorms, KvShape, PAGE, Sequence, Shape};
use crate::{Device, Result};

#[derive(Clone, Copy, Debug)]
struct Setup {
    operand: Operand,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    /// For each step, the new rows of each sequence.
    steps: &'static [&'static [usize]],
    window: Option<usize>,
    norms: bool,
    rope: bool,
    values: Values,
    control: bool,
}

pub fn cases(operand: Operand) -> Vec<Case> {
    let mixed = Setup {
        operand,
        heads: 6,
        kv_heads: 2,
        head_dim: 16,
        steps: &[&[1, 15, 63, 9], &[1, 1, 1, 0], &[0, 1, 1, 10], &[3, 1, 66, 1], &[1, 1, 1, 1]],
        window: None,
        norms: false,
        rope: true,
        values: Values::Normal,
        control: false,
    };
    let short = Setup { heads: 2, kv_heads: 1, steps: &[&[19, 66], &[1, 1]], ..mixed };
    let long = Setup { head_dim: 8, steps: &[&[511, 3], &[1, 1], &[1, 0], &[530, 1], &[1, 1], &[4, 0]], ..short };
    let setups = [
        Setup { steps: &[&[]], ..mixed },
        mixed,
        Setup { heads: 3, kv_heads: 3, head_dim: 24, rope: false, ..mixed },
        Setup { heads: 9, kv_heads: 3, head_dim: 64, ..short },
        Setup { heads: 8, head_dim: 128, norms: true, ..short },
        Setup { heads: 19, head_dim: 32, norms: true, ..short },
        Setup { head_dim: 256, norms: true, ..short },
        Setup { head_dim: 80, ..short },
        Setup { head_dim: 150, ..short },
        Setup { head_dim: 1, rope: false, ..short },
        Setup { window: Some(1), ..short },
        Setup { window: Some(20), ..mixed },
        Setup { values: Values::Wide, ..mixed },
        Setup { values: Values::Tiny, ..short },
        Setup { values: Values::Huge, ..short },
        Setup { values: Values::Special, ..mixed },
        Setup { values: Values::Special, window: Some(5), rope: false, ..mixed },
        long,
        Setup { window: Some(515), values: Values::Wide, ..long },
        Setup { window: Some(70), ..long },
        Setup { steps: &[&[508, 1020], &[8, 2], &[2, 8]], ..long },
        Setup { head_dim: 128, steps: &[&[200], &[1]], ..long },
        Setup { head_dim: 200, heads: 1, steps: &[&[140], &[2]], ..long },
        Setup { control: true, steps: &[&[300], &[1], &[7]], ..long },
    ];
    let case =
        |setup: Setup| Case::new("attend", format!("{setup:?}"), move |device, random| setup.run(device, random));
    let quick = [
        short,
        Setup { head_dim: 128, norms: true, steps: &[&[9], &[1]], ..short },
        Setup { head_dim: 256, steps: &[&[9], &[1]], ..short },
        Setup { heads: 1, head_dim: 2, window: Some(4), steps: &[&[512], &[1]], ..short },
    ];
    setups.into_iter().map(case).chain(quick.map(|setup| case(setup).quick_if(true))).collect()
}

impl Setup {
    fn run(self, device: &mut Device, random: &mut Random) -> Result<Vec<u32>> {
        let Self { operand, heads, kv_heads, head_dim, steps, window, .. } = self;
        let mut sequences = self.scattered_sequences(random);
        let pages = 1 + sequences.iter().map(|sequence| sequence.pages.len()).sum::<usize>();
        // The layer in use is the second of its shape, and that shape is the cache's second.
        let layer = KvShape { kv_heads, head_dim, operand };
        let layers = vec![KvShape { kv_heads: kv_heads + 1, ..layer }, layer, layer];
        let mut cache = device.kv_cache(CacheShape { pages, layers })?;
        let head = Shape::new(1, head_dim);
        let (query, key) =
            (device.tensor(&random.normal(head_dim), head)?, device.tensor(&random.normal(head_dim), head)?);
        let norms = self.norms.then_some(HeadNorms { query: &query, key: &key, epsilon: 1e-6 });

        let (mut batch, mut bits) = (Batch::default(), Vec::new());
        for (step, &new_rows) in steps.iter().enumerate() {
            for (sequence, &rows) in sequences.iter_mut().zip(new_rows) {
                (sequence.start, sequence.rows) = (sequence.end(), rows);
            }
            device.set_batch(&mut batch, sequences.iter().filter(|sequence| sequence.rows > 0).cloned().collect())?;
            let (rows, width) = (batch.rows, (heads + 2 * kv_heads) * head_dim);
            // Special numbers are kept rare, so that most rows come before the first of them.
            let per_special = if self.values == Values::Special { 8 } else { 1 };
            let values = self.values.draw(random, rows.div_ceil(per_special), width * per_special);
            let qkv = tensor(device, &values[..rows * width], Shape::new(rows, width), Format::Plain)?;
            let rotation = device.tensor(&random.normal(rows * head_dim), Shape::new(rows, head_dim))?;
            let (rotation, scale) = (self.rope.then_some(&rotation), 1.0 / (head_dim as f32).sqrt());
            let attention = Attention { batch: &batch, layer: 2, heads, scale, window, norms, rotation };
            if self.control {
                device.set_order(device.numerics().control_order(rows))?;
            }
            // Rounding to bf16 would hide small errors, so most steps write plain values.
            let format = if step == 2 { Format::from(operand) } else { Format::Plain };
            let shape = Shape::new(rows, heads * head_dim);
            bits.extend(output(device, shape, format, |device, out| device.attend(&qkv, attention, &mut cache, out))?);
        }
        Ok(bits)
    }

    /// Empty sequences, each with pages for all its steps, in a shuffled order that leaves page 0 unwritten.
    fn scattered_sequences(self, random: &mut Random) -> Vec<Sequence> {
        let pages_of = |sequence: usize| self.steps.iter().map(|step| step[sequence]).sum::<usize>().div_ceil(PAGE);
        let counts: Vec<usize> = (0..self.steps[0].len()).map(pages_of).collect();
        let mut free: Vec<u32> = (1..=counts.iter().sum::<usize>() as u32).collect();
        let mut take = |count: usize| (0..count).map(|_| free.swap_remove(random.below(free.len()))).collect();
        counts.into_iter().map(|count| Sequence { pages: take(count), ..Sequence::default() }).collect()
    }
}
