//! Cases of paged attention. Each runs several steps over one cache.

use super::random::{Random, Values};
use super::{Case, output, tensor};
use crate::numerics::Operand;
use crate::ops::{
    Attention, Batch, CacheShape, Format, HeadNorms, KvCache, KvShape, KvSource, NormScope, PAGE, Sequence, Shape,
    Tensor,
};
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
    norms: Option<NormScope>,
    /// The share of a head that RoPE turns, in quarters.
    rope: usize,
    soft_cap: Option<f32>,
    sinks: bool,
    gated: bool,
    /// With `Cache`, each step first fills the cache in the usual way.
    source: KvSource,
    /// Whether the pages behind the window are replaced by others: one full of NaN, and one that is being written.
    frees_pages: bool,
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
        norms: None,
        rope: 4,
        soft_cap: None,
        sinks: false,
        gated: false,
        source: KvSource::KeysAndValues,
        frees_pages: false,
        values: Values::Normal,
        control: false,
    };
    let short = Setup { heads: 2, kv_heads: 1, steps: &[&[19, 66], &[1, 1]], ..mixed };
    let long = Setup { head_dim: 8, steps: &[&[511, 3], &[1, 1], &[1, 0], &[530, 1], &[1, 1], &[4, 0]], ..short };
    let (by_head, by_row, with_values) = (Some(NormScope::Head), Some(NormScope::Row), Some(NormScope::HeadAndValue));
    let options = Setup { norms: with_values, rope: 2, soft_cap: Some(2.5), sinks: true, gated: true, ..short };
    let setups = [
        Setup { steps: &[&[]], ..mixed },
        mixed,
        Setup { heads: 3, kv_heads: 3, head_dim: 24, rope: 0, ..mixed },
        Setup { heads: 9, kv_heads: 3, head_dim: 64, ..short },
        Setup { heads: 8, head_dim: 128, norms: by_head, ..short },
        Setup { heads: 19, head_dim: 32, norms: by_head, ..short },
        Setup { head_dim: 256, norms: by_head, ..short },
        Setup { head_dim: 80, ..short },
        Setup { head_dim: 150, ..short },
        Setup { head_dim: 1, rope: 0, ..short },
        Setup { window: Some(1), ..short },
        Setup { window: Some(20), ..mixed },
        Setup { values: Values::Wide, ..mixed },
        Setup { values: Values::Tiny, ..short },
        Setup { values: Values::Huge, ..short },
        Setup { values: Values::Special, ..mixed },
        Setup { values: Values::Special, window: Some(5), rope: 0, ..mixed },
        long,
        Setup { window: Some(515), values: Values::Wide, ..long },
        Setup { window: Some(70), ..long },
        Setup { steps: &[&[508, 1020], &[8, 2], &[2, 8]], ..long },
        Setup { head_dim: 128, steps: &[&[200], &[1]], ..long },
        Setup { head_dim: 200, heads: 1, steps: &[&[140], &[2]], ..long },
        Setup { control: true, steps: &[&[300], &[1], &[7]], ..long },
        Setup { norms: by_row, head_dim: 24, ..mixed },
        Setup { norms: by_row, heads: 18, kv_heads: 3, head_dim: 126, steps: &[&[3], &[1]], ..short },
        Setup { head_dim: 64, rope: 1, gated: true, norms: by_head, ..short },
        Setup { head_dim: 512, source: KvSource::Keys, norms: with_values, ..short },
        Setup { head_dim: 300, heads: 1, window: Some(9), steps: &[&[514], &[1]], ..options },
        Setup { source: KvSource::Cache, norms: by_head, window: Some(20), ..mixed },
        Setup { head_dim: 24, steps: &[&[520, 3], &[2, 1]], ..options },
        Setup { values: Values::Wide, soft_cap: None, steps: mixed.steps, ..options },
        Setup { values: Values::Special, steps: mixed.steps, ..options },
        Setup { heads: 3, kv_heads: 3, steps: &[&[514, 2], &[1, 1], &[2, 0]], ..long },
        Setup { window: Some(20), frees_pages: true, ..mixed },
        Setup { window: Some(17), frees_pages: true, steps: &[&[600], &[1], &[70], &[3]], ..long },
    ];
    let case =
        |setup: Setup| Case::new("attend", format!("{setup:?}"), move |device, random| setup.run(device, random));
    let quick = [
        short,
        Setup { head_dim: 128, norms: by_head, steps: &[&[9], &[1]], ..short },
        Setup { head_dim: 256, steps: &[&[9], &[1]], ..short },
        Setup { head_dim: 512, steps: &[&[9], &[1]], ..options },
        Setup { norms: by_row, steps: &[&[1]], ..short },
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
        let mut row = |len: usize| device.tensor(&random.normal(len), Shape::new(1, len));
        let gains = if self.norms == Some(NormScope::Row) { [heads, kv_heads] } else { [1, 1] };
        let (query, key, sinks) = (row(gains[0] * head_dim)?, row(gains[1] * head_dim)?, row(heads)?);
        let norms = self.norms.map(|scope| HeadNorms { query: &query, key: &key, epsilon: 1e-6, scope });
        let (scale, rotated) = (1.0 / (head_dim as f32).sqrt(), head_dim * self.rope / 4);
        let sources: &[_] =
            if self.source == KvSource::Cache { &[KvSource::KeysAndValues, KvSource::Cache] } else { &[self.source] };

        let (mut batch, mut bits) = (Batch::default(), Vec::new());
        if self.frees_pages {
            self.spoil_page_0(device, &mut cache)?;
        }
        for (step, &new_rows) in steps.iter().enumerate() {
            for (sequence, &rows) in sequences.iter_mut().zip(new_rows) {
                (sequence.start, sequence.rows) = (sequence.end(), rows);
            }
            self.set_batch(device, &mut batch, &sequences)?;
            let rows = batch.rows;
            let rotation = device.tensor(&random.normal(rows * rotated), Shape::new(rows, rotated))?;
            if self.control {
                device.set_order(device.numerics().control_order(rows))?;
            }
            for &source in sources {
                let attention = Attention {
                    window,
                    norms,
                    rotation: (rotated > 0).then_some(&rotation),
                    soft_cap: self.soft_cap,
                    sinks: self.sinks.then_some(&sinks),
                    gated: self.gated,
                    source,
                    ..Attention::new(&batch, 2, heads, scale)
                };
                let width = attention.columns(kv_heads, head_dim).values.end;
                // Special numbers are kept rare, so that most rows come before the first of them.
                let per_special = if self.values == Values::Special { 8 } else { 1 };
                let values = self.values.draw(random, rows.div_ceil(per_special), width * per_special);
                let qkv = tensor(device, &values[..rows * width], Shape::new(rows, width), Format::Plain)?;
                // Rounding would hide small errors, so most steps write plain values.
                let format = if step == 2 { Format::from(operand) } else { Format::Plain };
                let attend = |device: &mut Device, out: &mut Tensor| device.attend(&qkv, attention, &mut cache, out);
                bits.extend(output(device, Shape::new(rows, heads * head_dim), format, attend)?);
            }
        }
        Ok(bits)
    }

    fn set_batch(self, device: &mut Device, batch: &mut Batch, sequences: &[Sequence]) -> Result<()> {
        let mut running: Vec<Sequence> = sequences.iter().filter(|sequence| sequence.rows > 0).cloned().collect();
        let Some(window) = self.window.filter(|_| self.frees_pages) else { return device.set_batch(batch, running) };
        let strangers = [0, running[0].pages[running[0].start / PAGE]];
        for sequence in &mut running {
            let freed = (sequence.start + 1).saturating_sub(window) / PAGE;
            sequence.pages[..freed]
                .iter_mut()
                .rev()
                .zip(strangers.iter().cycle())
                .for_each(|(page, other)| *page = *other);
        }
        device.set_windowed_batch(batch, running, window)
    }

    fn spoil_page_0(self, device: &mut Device, cache: &mut KvCache) -> Result<()> {
        let mut batch = Batch::default();
        device.set_batch(&mut batch, vec![Sequence { start: 0, rows: PAGE, pages: vec![0] }])?;
        let heads = |count: usize| Shape::new(PAGE, count * self.kv_heads * self.head_dim);
        let qkv = device.tensor(&vec![f32::NAN; heads(3).elements()], heads(3))?;
        let mut out = device.zeros(heads(1), Format::Plain)?;
        device.attend(&qkv, Attention::new(&batch, 2, self.kv_heads, 1.0), cache, &mut out)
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
