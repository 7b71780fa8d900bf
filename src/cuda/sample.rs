//! Sampling on the GPU. Only tokens, log-probabilities and digests come back.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::Cuda;
use super::driver::{Address, narrow};
use super::view::View;
use crate::numerics::digest::Digest;
use crate::ops::{Adjustment, Outcome, Pick, Readout};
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
        let top_logprobs = readout.top_logprobs.min(logits.cols);
        let results = Address(self.result_bytes as u64);
        self.result_bytes += (1 + top_logprobs) * size_of::<Scored>();
        let common =
            RowSettings { results, top_logprobs: top_logprobs as u32, given: NO_TOKEN, ..RowSettings::zeroed() };
        let draw = match &readout.pick {
            Pick::Given(token) => return self.settings.push(RowSettings { given: *token, ..common }),
            Pick::Sample(draw) => draw,
        };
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
    /// Each row's pick and likeliest tokens, and then the digests.
    results: Address,
    scored_bytes: usize,
    digests: usize,
    /// For each row, how many likeliest tokens it has, and whether it has a digest.
    rows: Vec<(usize, bool)>,
}

impl Sampled {
    fn range(&self) -> (Address, usize) {
        (self.results, self.scored_bytes + self.digests * size_of::<Digest>())
    }

    /// `bytes` are those of `range`.
    fn outcomes(&self, bytes: &[u8]) -> Vec<Result<Outcome>> {
        let (scored, digests) = bytes.split_at(self.scored_bytes);
        let mut scored = cast_slice::<_, Scored>(scored).iter().map(|scored| (scored.token, scored.logprob));
        let mut digests = digests.as_chunks().0.iter().copied().map(Digest);
        let outcome = |&(likeliest, has_digest): &(usize, bool)| {
            let (token, logprob) = scored.next().expect("each row has a pick");
            let top_logprobs = scored.by_ref().take(likeliest).collect();
            let digest = if has_digest { digests.next() } else { None };
            if token == NO_TOKEN { Err(Error::Logits) } else { Ok(Outcome { token, logprob, top_logprobs, digest }) }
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

        let rows = readouts.iter().map(|readout| (readout.top_logprobs.min(logits.cols), readout.digest)).collect();
        Ok(Sampled { settings, results, scored_bytes: batch.result_bytes, digests: hashed.len(), rows })
    }

    fn hash(&mut self, args: DigestArgs) -> Result<()> {
        let (count, leaves, threads) = (args.count as usize, args.leaves as usize, self.kernel("hash_leaves")?.threads);
        self.launch("hash_leaves", (count * leaves).div_ceil(threads), threads, args)?;
        self.launch("join_hashes", count, leaves / 2, args)
    }
}
