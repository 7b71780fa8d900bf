//! Sampling on the GPU. Only tokens, log-probabilities and digests come back.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::Cuda;
use super::driver::{Address, narrow};
use super::view::View;
use crate::numerics::digest::Digest;
use crate::ops::{Adjustment, Outcome, Pick, Processed, Readout};
use crate::reference::sample::Total;
use crate::{Error, Result};

const NO_TOKEN: u32 = u32::MAX;

/// The kernel's `RowSettings`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowSettings {
    temperature: f64,
    top_p: u64,
    min_weight: u64,
    position: u64,
    adjustments: Address,
    mask: Address,
    adjusted: Address,
    results: Address,
    survivors: Address,
    key: [u8; 32],
    adjustment_count: u32,
    top_k: u32,
    top_logprobs: u32,
    given: u32,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    has_mask: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Scored {
    token: u32,
    logprob: f32,
}

/// The kernel's `Survivors`. A `Scored` for each of the likeliest tokens follows it, with z for the log-probability.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Survivors {
    wholes: u64,
    fractions: u64,
    last: u32,
    z: f32,
}

/// What the kernel writes for one row.
#[derive(Clone, Copy)]
struct RowResults {
    likeliest: usize,
    is_processed: bool,
    has_digest: bool,
}

impl RowResults {
    fn of(readout: &Readout, logits: View) -> Self {
        let is_processed = matches!(readout.pick, Pick::Processed { .. });
        Self { likeliest: readout.top_logprobs.min(logits.cols), is_processed, has_digest: readout.digest }
    }

    /// The bytes of the pick and the likeliest tokens, and then those about the survivors.
    fn bytes(self) -> [usize; 2] {
        let likeliest = self.likeliest * size_of::<Scored>();
        [size_of::<Scored>() + likeliest, if self.is_processed { size_of::<Survivors>() + likeliest } else { 0 }]
    }
}

fn processed(bytes: &[u8]) -> Processed {
    let (survivors, likeliest) = bytes.split_at(size_of::<Survivors>());
    let Survivors { wholes, fractions, last, z } = bytemuck::pod_read_unaligned(survivors);
    let log_total = Total { wholes, fractions }.log();
    let likeliest = cast_slice::<_, Scored>(likeliest).iter().filter(|scored| scored.logprob.is_finite());
    Processed {
        logprob: Total::logprob(z, log_total),
        top_logprobs: likeliest.map(|scored| (scored.token, Total::logprob(scored.logprob, log_total))).collect(),
        last_survivor: last,
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct SampleArgs {
    logits: View,
    totals: View,
    best: Address,
    settings: Address,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct DigestArgs {
    logits: View,
    rows: Address,
    nodes: Address,
    digests: Address,
    count: u32,
    leaves: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PicksArgs {
    settings: Address,
    rows: Address,
    count: usize,
}

/// The settings of a batch's rows. Their addresses start as offsets into the four regions that they use.
#[derive(Default)]
struct SamplerBatch {
    settings: Vec<RowSettings>,
    adjustments: Vec<Adjustment>,
    masks: Vec<u32>,
    adjusted_bytes: usize,
    result_bytes: usize,
}

impl SamplerBatch {
    fn add(&mut self, readout: &Readout, logits: View) {
        let row = RowResults::of(readout, logits);
        let [own_bytes, survivor_bytes] = row.bytes();
        let common = RowSettings {
            results: Address(self.result_bytes as u64),
            survivors: Address(if row.is_processed { (self.result_bytes + own_bytes) as u64 } else { 0 }),
            top_logprobs: row.likeliest as u32,
            given: readout.pick.given().unwrap_or(NO_TOKEN),
            ..RowSettings::zeroed()
        };
        self.result_bytes += own_bytes + survivor_bytes;
        let Some(draw) = readout.pick.draw() else { return self.settings.push(common) };
        self.settings.push(RowSettings {
            temperature: draw.temperature,
            top_p: draw.top_p,
            min_weight: draw.min_weight,
            position: draw.position,
            adjustments: Address(size_of_val(&self.adjustments[..]) as u64),
            mask: Address(size_of_val(&self.masks[..]) as u64),
            has_mask: draw.mask.is_some().into(),
            adjusted: Address(self.adjusted_bytes as u64),
            key: draw.key.0,
            adjustment_count: draw.adjustments.len() as u32,
            top_k: draw.top_k,
            repetition_penalty: draw.repetition_penalty,
            frequency_penalty: draw.frequency_penalty,
            presence_penalty: draw.presence_penalty,
            ..common
        });
        self.adjustments.extend_from_slice(&draw.adjustments);
        if let Some(mask) = &draw.mask {
            self.masks.extend((0..logits.cols.div_ceil(32)).map(|index| mask.word(index)));
        }
        self.adjusted_bytes += if draw.changes_logits() { logits.row_bytes() } else { 0 };
    }
}

/// A batch for which the sampler has been launched. It is in the working memory, until the next op.
pub struct Sampled {
    settings: Address,
    /// Each row's results, and then the digests.
    results: Address,
    scored_bytes: usize,
    digests: usize,
    rows: Vec<RowResults>,
}

impl Sampled {
    fn range(&self) -> (Address, usize) {
        (self.results, self.scored_bytes + self.digests * size_of::<Digest>())
    }

    /// `bytes` are those of `range`.
    fn outcomes(&self, bytes: &[u8]) -> Vec<Result<Outcome>> {
        let (mut rest, digests) = bytes.split_at(self.scored_bytes);
        let mut digests = digests.as_chunks().0.iter().copied().map(Digest);
        let outcome = |row: &RowResults| {
            let [own, survivors] = row.bytes().map(|len| rest.split_off(..len).expect("each row has its results"));
            let digest = if row.has_digest { digests.next() } else { None };
            let (pick, likeliest) = cast_slice::<_, Scored>(own).split_first().expect("each row has a pick");
            if pick.token == NO_TOKEN {
                return Err(Error::Logits);
            }
            Ok(Outcome {
                token: pick.token,
                logprob: pick.logprob,
                top_logprobs: likeliest.iter().map(|scored| (scored.token, scored.logprob)).collect(),
                digest,
                processed: row.is_processed.then(|| processed(survivors).into()),
            })
        };
        self.rows.iter().map(outcome).collect()
    }
}

impl Cuda {
    pub(super) fn sample(&mut self, logits: View, readouts: &[Readout]) -> Result<Vec<Result<Outcome>>> {
        let sampled = self.launch_sampler(logits, readouts)?;
        Ok(sampled.outcomes(self.stream.read(sampled.range())?))
    }

    pub(super) fn start_sampling(&mut self, logits: View, readouts: &[Readout]) -> Result<Sampled> {
        let sampled = self.launch_sampler(logits, readouts)?;
        self.stream.start_read(sampled.range())?;
        Ok(sampled)
    }

    pub(super) fn finish_sampling(&mut self, sampled: &Sampled) -> Result<Vec<Result<Outcome>>> {
        Ok(sampled.outcomes(self.stream.finish_read()?))
    }

    /// Replaces each of `count` row numbers with that row's token.
    pub(super) fn replace_with_picks(&mut self, rows: Address, count: usize, sampled: &Sampled) -> Result<()> {
        self.launch("take_picks", 1, count, PicksArgs { settings: sampled.settings, rows, count })
    }

    fn launch_sampler(&mut self, logits: View, readouts: &[Readout]) -> Result<Sampled> {
        let mut batch = SamplerBatch::default();
        readouts.iter().for_each(|readout| batch.add(readout, logits));
        let hashed: Vec<u32> = (0..).zip(readouts).filter(|(_, readout)| readout.digest).map(|(row, _)| row).collect();
        let leaves = logits.cols.div_ceil(self.kernel("hash_leaves")?.columns);
        let sizes = [
            batch.adjusted_bytes,
            batch.result_bytes,
            hashed.len() * size_of::<Digest>(),
            hashed.len() * leaves * size_of::<Digest>(),
            size_of_val(&batch.settings[..]),
            size_of_val(&batch.adjustments[..]),
            size_of_val(&batch.masks[..]),
            size_of_val(&hashed[..]),
        ];
        let (reducing, start) = self.reducing(logits, sizes.iter().sum())?;
        let [adjusted, results, digests, nodes, settings, adjustments, masks, rows] =
            std::array::from_fn(|region| start.offset(sizes[..region].iter().sum()));
        for row_settings in &mut batch.settings {
            row_settings.adjustments.0 += adjustments.0;
            row_settings.mask.0 += masks.0;
            row_settings.adjusted.0 += adjusted.0;
            row_settings.results.0 += results.0;
            if row_settings.survivors.0 != 0 {
                row_settings.survivors.0 += results.0;
            }
        }
        let uploads = [
            cast_slice(&batch.settings),
            cast_slice(&batch.adjustments),
            cast_slice(&batch.masks),
            cast_slice(&hashed),
        ];
        self.stream.upload::<u8>(settings, &uploads.concat())?;
        self.normalisers(reducing)?;
        let args = SampleArgs { logits, totals: reducing.totals, best: reducing.best, settings };
        self.launch("sample", logits.rows, logits.cols.div_ceil(16), args)?;
        self.hash(DigestArgs { logits, rows, nodes, digests, count: narrow(hashed.len())?, leaves: leaves as u32 })?;

        let rows = readouts.iter().map(|readout| RowResults::of(readout, logits)).collect();
        Ok(Sampled { settings, results, scored_bytes: batch.result_bytes, digests: hashed.len(), rows })
    }

    fn hash(&mut self, args: DigestArgs) -> Result<()> {
        let (count, leaves, threads) = (args.count as usize, args.leaves as usize, self.kernel("hash_leaves")?.threads);
        self.launch("hash_leaves", (count * leaves).div_ceil(threads), threads, args)?;
        self.launch("join_hashes", count, leaves / 2, args)
    }
}
