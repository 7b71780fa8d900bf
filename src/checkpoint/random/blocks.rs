//! Random models with quantised weights, such as `random:qwen3-8b:Q4_K_M`.

use half::f16;
use rayon::prelude::*;

use super::split_mix;
use crate::checkpoint::description::{Description, FeedForward, Part};
use crate::ops::{BlockType, Storage};
use crate::{Error, Result};

/// llama.cpp's usual mix: Q4_K, with Q6_K for the logits, and in half the layers for values and the MLP's last matrix.
const MIX: &str = "Q4_K_M";

/// Gives each matrix the type that `tag` names, and returns the type of each of their tensors. Routers stay floats.
pub(in crate::checkpoint) fn quantise(description: &mut Description, tag: &str) -> Result<Vec<(String, BlockType)>> {
    let is_mix = tag.eq_ignore_ascii_case(MIX);
    let named = BlockType::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(tag));
    let usual = named.or(is_mix.then_some(BlockType::Q4K)).ok_or_else(|| {
        let tags = BlockType::ALL.map(BlockType::name).join(", ");
        Error::Model(format!("a random model has no tag {tag:?}; these exist: {MIX}, {tags}"))
    })?;
    let (mut finer, mut routers) = (vec![description.head().name().to_owned()], Vec::new());
    let count = description.layers.len();
    for (index, layer) in description.layers.iter_mut().enumerate() {
        routers.extend(layer.feed_forward.routers().iter().map(|router| router.name().to_owned()));
        if index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2 {
            let down = match &layer.feed_forward {
                FeedForward::Mlp(mlp) => &mlp.down,
                FeedForward::Mixture(mixture) => &mixture.experts.down,
            };
            let values = layer.attention().and_then(|attention| attention.qkv.parts.get(2));
            finer.extend(down.parts.iter().chain(values).map(|part| part.module.clone()));
        }
    }

    let mut types = Vec::new();
    for matrix in description.matrices_mut() {
        if routers.iter().any(|router| router == matrix.name()) || !matrix.inputs.is_multiple_of(32) {
            continue;
        }
        let kind = |part: &Part| {
            let kind = if is_mix && finer.contains(&part.module) { BlockType::Q6K } else { usual };
            // As in llama.cpp, rows that aren't whole blocks get the next type up that has small ones.
            match kind {
                _ if matrix.inputs.is_multiple_of(kind.weights()) => kind,
                BlockType::Q4K => BlockType::Q5_0,
                BlockType::Q5K => BlockType::Q5_1,
                BlockType::Q6K => BlockType::Q8_0,
                _ => BlockType::Iq4Nl,
            }
        };
        let parts: Vec<_> = matrix.parts.iter().map(|part| (part.weight(), kind(part))).collect();
        matrix.store_rows(&parts.iter().map(|part| Storage::Blocks(part.1)).collect::<Vec<_>>());
        types.extend(parts);
    }
    Ok(types)
}

/// The words from `first` on of a matrix with `cols` columns. Its codes are random, and its scales keep the variance
/// of what it multiplies.
pub(in crate::checkpoint) fn words(kind: BlockType, seed: u64, cols: usize, first: usize, count: usize) -> Vec<u64> {
    // Eight blocks are a whole number of words.
    let unit = kind.bytes();
    let skipped = first % unit;
    let mut words = vec![0; (skipped + count).next_multiple_of(unit)];
    let (scale_at, size, offset) = statistics(kind);
    let scale = 1.0 / (size * (cols as f32).sqrt());
    words.par_chunks_mut(unit).with_min_len(256).enumerate().for_each(|(index, words): (_, &mut [u64])| {
        let indices = (first - skipped + index * unit) as u64..;
        words.iter_mut().zip(indices).for_each(|(word, index)| *word = split_mix(seed << 40 | index));
        for block in bytemuck::cast_slice_mut::<u64, u8>(words).chunks_exact_mut(kind.bytes()) {
            if kind == BlockType::Mxfp4 {
                block[0] = (scale.to_bits() >> 23) as u8 + 1;
                continue;
            }
            // A random sign keeps the mean at 0.
            let scale = if block[scale_at] & 1 == 0 { scale } else { -scale };
            let scales = [scale].into_iter().chain(offset.map(|offset| offset * scale));
            for (bytes, scale) in block[scale_at..].chunks_exact_mut(2).zip(scales) {
                bytes.copy_from_slice(&f16::from_f32(scale).to_le_bytes());
            }
        }
    });
    words.drain(..skipped);
    words
}

/// Where a block has its scale, the typical size of a random weight if that scale is 1, and the second scale that
/// centres those weights, if the type has one.
fn statistics(kind: BlockType) -> (usize, f32, Option<f32>) {
    match kind {
        BlockType::Q8_0 => (0, 74.0, None),
        BlockType::Q4_0 => (0, 4.6, None),
        BlockType::Q4_1 => (0, 4.6, Some(-7.5)),
        BlockType::Q5_0 => (0, 9.2, None),
        BlockType::Q5_1 => (0, 9.2, Some(-15.5)),
        BlockType::Q2K => (80, 14.0, Some(1.5)),
        BlockType::Q3K => (108, 43.0, None),
        BlockType::Q4K => (0, 260.0, Some(7.5)),
        BlockType::Q5K => (0, 530.0, Some(15.5)),
        BlockType::Q6K => (208, 1370.0, None),
        BlockType::Iq4Nl => (0, 69.0, None),
        BlockType::Iq4Xs => (0, 1280.0, None),
        BlockType::Mxfp4 => (0, 5.9, None),
    }
}
