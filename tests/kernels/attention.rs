//! Attention and each of its options against f64, and the arguments that it refuses.

use samebits::device::cases::Random;
use samebits::numerics::digest::Digest;
use samebits::ops::{
    Attention, Batch, CacheShape, Format, HeadNorms, KvShape, KvSource, NormScope, PAGE, Sequence, Shape, Tensor,
};
use samebits::reference::{IntegerHead, Scoring, attend_integers};
use samebits::{Device, DeviceOptions, Numerics, Operand, Result, Target};

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, Debug)]
struct Layer {
    rows: usize,
    head_dim: usize,
    rotated: usize,
    window: Option<usize>,
    norms: Option<NormScope>,
    soft_cap: Option<f32>,
    sinks: bool,
    gated: bool,
    source: KvSource,
}

const PLAIN: Layer = Layer {
    rows: 70,
    head_dim: 24,
    rotated: 0,
    window: None,
    norms: None,
    soft_cap: None,
    sinks: false,
    gated: false,
    source: KvSource::KeysAndValues,
};

fn draw(name: &str, len: usize) -> Vec<f32> {
    Random::named(name).normal(len)
}

fn widen(x: &[f32]) -> Vec<f64> {
    x.iter().map(|&x| f64::from(x)).collect()
}

impl Layer {
    fn scale(self) -> f32 {
        1.5 / (self.head_dim as f32).sqrt()
    }

    /// The columns of the queries with their gates, of the keys, and of a whole row.
    fn widths(self) -> [usize; 3] {
        let (queries, keys) = (HEADS * self.head_dim * (1 + usize::from(self.gated)), KV_HEADS * self.head_dim);
        [queries, keys, queries + if self.source == KvSource::Keys { keys } else { 2 * keys }]
    }

    fn gains(self, heads: usize) -> Vec<f32> {
        let len = if self.norms == Some(NormScope::Row) { heads * self.head_dim } else { self.head_dim };
        draw(&format!("gains {heads}"), len).iter().map(|x| 1.0 + 0.3 * x).collect()
    }

    fn rotation(self) -> Vec<f32> {
        let angles = draw("angles", self.rows * self.rotated / 2);
        let rows = angles.chunks((self.rotated / 2).max(1));
        rows.flat_map(|row| row.iter().map(|x| x.cos()).chain(row.iter().map(|x| x.sin()))).collect()
    }

    fn sinks() -> Vec<f32> {
        draw("sinks", HEADS).iter().map(|x| 4.0 + x).collect()
    }

    /// With `Cache`, the same rows first fill the cache, and their queries then come again alone.
    fn run(self, numerics: Numerics, operand: Operand, change: impl Fn(&mut Attention)) -> Result<Vec<f32>> {
        let Self { rows, head_dim, window, soft_cap, gated, .. } = self;
        let device = &mut Device::open(DeviceOptions { target: Target::Cpu, numerics, ..DeviceOptions::default() })?;
        let (pages, [queries, _, width], mut batch) = (rows.div_ceil(PAGE), self.widths(), Batch::default());
        let layers = vec![KvShape { kv_heads: KV_HEADS, head_dim, operand }];
        let mut cache = device.kv_cache(CacheShape { pages, layers })?;
        let sequences = vec![Sequence { start: 0, rows, pages: (0..pages as u32).collect() }];
        device.set_windowed_batch(&mut batch, sequences, window.unwrap_or(usize::MAX))?;

        let input = draw("input", rows * width);
        let alone: Vec<f32> = input.chunks(width).flat_map(|row| &row[..queries]).copied().collect();
        let mut tensor = |values: &[f32], rows: usize| -> Tensor<'static> {
            device.tensor(values, Shape::new(rows, values.len() / rows)).unwrap()
        };
        let [query, key, sinks] = [self.gains(HEADS), self.gains(KV_HEADS), Self::sinks()].map(|row| tensor(&row, 1));
        let [input, alone, rotation] = [input, alone, self.rotation()].map(|values| tensor(&values, rows));
        let mut attention = Attention {
            window,
            norms: self.norms.map(|scope| HeadNorms { query: &query, key: &key, epsilon: EPSILON, scope }),
            rotation: (self.rotated > 0).then_some(&rotation),
            soft_cap,
            sinks: self.sinks.then_some(&sinks),
            gated,
            source: self.source,
            ..Attention::new(&batch, 0, HEADS, self.scale())
        };
        change(&mut attention);
        let mut out = device.zeros(Shape::new(rows, HEADS * head_dim), Format::Plain)?;
        if self.source == KvSource::Cache {
            let fill = Attention { source: KvSource::KeysAndValues, window: Some(1), ..attention };
            device.attend(&input, fill, &mut cache, &mut out)?;
        }
        device.attend(if self.source == KvSource::Cache { &alone } else { &input }, attention, &mut cache, &mut out)?;
        device.to_vec(&out)
    }

    /// The queries, gates, keys and values of one row, ready for their products.
    fn heads(self, row: &[f32], rotation: &[f32]) -> [Vec<f64>; 4] {
        let ([queries, keys, _], head_dim, row) = (self.widths(), self.head_dim, widen(row));
        let normalise = |x: &mut [f64], gains: &[f32]| {
            for run in x.chunks_mut(gains.len()) {
                let rms = (run.iter().map(|x| x * x).sum::<f64>() / run.len() as f64 + f64::from(EPSILON)).sqrt();
                run.iter_mut().zip(gains).for_each(|(x, &gain)| *x *= f64::from(gain) / rms);
            }
        };
        let with_gates = row[..queries].chunks(queries / HEADS);
        let gates = with_gates.clone().flat_map(|head| &head[head_dim..]).copied().collect();
        let mut q: Vec<f64> = with_gates.flat_map(|head| &head[..head_dim]).copied().collect();
        let (mut k, mut v) = (row[queries..][..keys].to_vec(), row[row.len() - keys..].to_vec());
        if self.norms.is_some() {
            normalise(&mut q, &self.gains(HEADS));
            normalise(&mut k, &self.gains(KV_HEADS));
        }
        if self.norms == Some(NormScope::HeadAndValue) {
            normalise(&mut v, &vec![1.0; head_dim]);
        }
        let half = self.rotated / 2;
        for head in q.chunks_mut(head_dim).chain(k.chunks_mut(head_dim)) {
            for i in 0..half {
                let (x, y, cos, sin) = (head[i], head[i + half], f64::from(rotation[i]), f64::from(rotation[i + half]));
                (head[i], head[i + half]) = (x * cos - y * sin, y * cos + x * sin);
            }
        }
        [q, gates, k, v]
    }

    fn exact(self) -> Vec<f64> {
        let (width, head_dim, rotation, sinks) = (self.widths()[2], self.head_dim, self.rotation(), Self::sinks());
        let input = draw("input", self.rows * width);
        let rows: Vec<_> =
            input.chunks(width).enumerate().map(|(at, row)| self.heads(row, &rotation[at * self.rotated..])).collect();
        let mut result = Vec::new();
        for (position, [q, gates, ..]) in rows.iter().enumerate() {
            for (head, q) in q.chunks(head_dim).enumerate() {
                let first = head / (HEADS / KV_HEADS) * head_dim;
                let mut total = if self.sinks { f64::from(sinks[head]).exp() } else { 0.0 };
                let mut sums = vec![0.0; head_dim];
                for [_, _, k, v] in rows[..=position].iter().rev().take(self.window.unwrap_or(usize::MAX)) {
                    let score = f64::from(self.scale()) * q.iter().zip(&k[first..]).map(|(q, k)| q * k).sum::<f64>();
                    let weight = self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp();
                    total += weight;
                    sums.iter_mut().zip(&v[first..]).for_each(|(sum, v)| *sum += weight * v);
                }
                let gate = |i: usize| gates.get(head * head_dim + i).map_or(1.0, |gate| 1.0 / (1.0 + (-gate).exp()));
                result.extend(sums.iter().enumerate().map(|(i, sum)| sum / total * gate(i)));
            }
        }
        result
    }
}

/// The length of the difference, as a share of the length of `exact`.
fn error(ours: &[f32], exact: &[f64]) -> f64 {
    assert_eq!(ours.len(), exact.len());
    let difference: f64 = widen(ours).iter().zip(exact).map(|(ours, exact)| (ours - exact).powi(2)).sum();
    (difference / exact.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

#[test]
fn each_option_of_attention_is_accurate_in_floats_and_in_integers() {
    let layers = [
        PLAIN,
        Layer { rows: 600, head_dim: 64, ..PLAIN },
        Layer { head_dim: 512, rotated: 512, ..PLAIN },
        Layer { head_dim: 96, rotated: 24, window: Some(9), ..PLAIN },
        Layer { norms: Some(NormScope::Head), gated: true, rotated: 6, ..PLAIN },
        Layer { norms: Some(NormScope::HeadAndValue), source: KvSource::Keys, rotated: 24, ..PLAIN },
        Layer { norms: Some(NormScope::Row), rotated: 24, ..PLAIN },
        Layer { norms: Some(NormScope::Head), source: KvSource::Cache, rotated: 24, ..PLAIN },
        Layer { soft_cap: Some(1.5), ..PLAIN },
        Layer { sinks: true, ..PLAIN },
    ];
    // Rounding a head of normal numbers to 127 steps is off by 0.6%, and q, k, v and the weights each add that.
    let bounds = [(Numerics::Portable, Operand::F32, 2e-6), (Numerics::Int8, Operand::Int8, 0.016)];
    for layer in layers {
        let exact = layer.exact();
        for (numerics, operand, bound) in bounds {
            let error = error(&layer.run(numerics, operand, |_| {}).unwrap(), &exact);
            assert!(error < bound, "{layer:?} is off by {error} in {numerics}");
        }
    }
}

#[test]
fn options_that_do_not_fit_are_refused() {
    let refusal = |layer: Layer, change: fn(&mut Attention)| {
        layer.run(Numerics::Portable, Operand::F32, change).unwrap_err().to_string()
    };
    let refusals = [
        (refusal(Layer { soft_cap: Some(0.0), ..PLAIN }, |_| {}), "the soft cap 0 is out of range"),
        (refusal(Layer { soft_cap: Some(f32::NAN), ..PLAIN }, |_| {}), "the soft cap NaN is out of range"),
        (refusal(Layer { rotated: 26, ..PLAIN }, |_| {}), "24 elements, not 26"),
        (refusal(Layer { head_dim: 513, ..PLAIN }, |_| {}), "from 1 to 512 elements"),
        (refusal(Layer { norms: Some(NormScope::Row), gated: true, ..PLAIN }, |_| {}), "normalised by head"),
        (refusal(Layer { window: Some(9), ..PLAIN }, |attention| attention.window = None), "a window of only 9"),
        (refusal(PLAIN, |attention| attention.gated = true), "must be [70 x 288]"),
    ];
    for (refusal, expected) in refusals {
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn an_integer_cache_takes_a_byte_for_each_element_and_a_scale_for_each_head() {
    let bytes = |operand| KvShape { kv_heads: 8, head_dim: 128, operand }.page_bytes();
    assert_eq!([Operand::Bf16, Operand::Int8].map(bytes), [8 * 2 * PAGE * 256, 8 * 2 * PAGE * 132]);
}

/// A change that breaks this needs a new version of `int8`, not a new digest.
#[test]
fn integer_attention_is_pinned() {
    const DIM: usize = 80;
    let [keys, values] =
        ["keys", "values"].map(|name| draw(name, 1700 * DIM).chunks(DIM).map(IntegerHead::new).collect::<Vec<_>>());
    let attend = |(visible, scoring)| {
        attend_integers(&draw("query", DIM), |at| (&keys[at], &values[at]), visible, scoring, Numerics::Int8.order())
    };
    let options = Scoring { scale: 0.3, cap: Some(4.0), sink: Some(5.0) };
    let outputs = [(0..70, Scoring::new(0.3)), (0..1700, Scoring::new(0.3)), (300..1500, options)].map(attend);
    assert_eq!(format!("{:.16}", Digest::of_logits(&outputs.concat())), "85351637f9d8db3e");
}
