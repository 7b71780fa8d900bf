//! Decode steps that a GPU records and replays, while the data changes and a sequence grows into new spans.

use super::random::Random;
use super::{Case, bits};
use crate::numerics::SPAN;
use crate::ops::{Attention, Batch, CacheShape, Format, KvShape, PAGE, Sequence, Shape};
use crate::{Device, Result};

const HEAD_DIM: usize = 4;
const PAGES_EACH: usize = 2 * SPAN / PAGE + 1;
/// For each step, the new rows of both sequences. Each run of decodes straddles the end of a span.
const STEPS: [([usize; 2], usize); 4] = [([SPAN - 4, 3], 1), ([1, 1], 8), ([SPAN - 8, 1], 1), ([1, 1], 8)];

pub fn case() -> Case {
    Case::new("replay", "of decodes that cross spans".into(), run)
}

fn run(device: &mut Device, random: &mut Random) -> Result<Vec<u32>> {
    let shape = CacheShape {
        pages: 2 * PAGES_EACH,
        layers: vec![KvShape { kv_heads: 1, head_dim: HEAD_DIM, operand: device.numerics().operands()[0] }],
    };
    let mut cache = device.kv_cache(shape)?;
    let mut qkv = device.zeros(Shape::new(SPAN, 3 * HEAD_DIM), Format::Plain)?;
    let mut out = device.zeros(Shape::new(SPAN, HEAD_DIM), Format::Plain)?;
    let pages = |sequence: u32| (sequence..2 * PAGES_EACH as u32).step_by(2).collect();
    let mut sequences = [0, 1].map(|sequence| Sequence { pages: pages(sequence), ..Sequence::default() });
    let (mut batch, mut all_bits) = (Batch::default(), Vec::new());

    for new_rows in STEPS.into_iter().flat_map(|(rows, times)| std::iter::repeat_n(rows, times)) {
        for (sequence, rows) in sequences.iter_mut().zip(new_rows) {
            (sequence.start, sequence.rows) = (sequence.end(), rows);
        }
        device.set_batch(&mut batch, sequences.to_vec())?;
        qkv.set_rows(batch.rows)?;
        out.set_rows(batch.rows)?;
        device.upload(&random.normal(qkv.shape.elements()), &mut qkv)?;
        let attention = Attention::new(&batch, 0, 1, 0.5);
        let key = cache.id << 32 | batch.rows as u64;
        device.repeat(key, |device| device.attend(&qkv, attention, &mut cache, &mut out))?;
        all_bits.extend(bits(device, &out)?);
    }
    Ok(all_bits)
}
