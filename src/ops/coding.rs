//! The one form into which every kind of quantised weight is decoded, and from which each back end packs its own.
//!
//! A weight is `scale * (sub_scale * q) + offset_scale * sub_offset`, where `q` is the integer that its code stands for.

use half::{bf16, f16};

use super::{Elements, Storage, WeightsSource};
use crate::numerics::SEGMENT;
use crate::numerics::integer::{BLOCK, Grouping, quantise_weights, rotate};

/// The fewest weights that share a sub-scale.
pub(crate) const SUB_BLOCK: usize = 16;

/// What the codes of a row mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Coding {
    /// Bits in a code: from 2 to 6, or 8.
    pub bits: usize,
    pub levels: Levels,
    /// Weights that share a scale: 32 or 256.
    pub scale_width: usize,
    pub scale_type: ScaleType,
    /// Weights that share a sub-scale, if there are any: 16 or 32.
    pub sub_width: Option<usize>,
    /// Bits in a sub-scale. With offsets it is unsigned, and a sub-offset has as many.
    pub sub_bits: usize,
    pub has_offsets: bool,
}

/// The integer that each code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Levels {
    /// The code minus this.
    Minus(u8),
    Table(&'static [i8; 16]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScaleType {
    F16,
    Bf16,
    /// A byte e, for 2^(e - 128).
    Exponent,
}

impl ScaleType {
    #[inline]
    pub fn value(self, bits: u16) -> f32 {
        match self {
            Self::F16 => f16::from_bits(bits).to_f32(),
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
            Self::Exponent if bits < 2 => f32::from_bits(1 << (21 + bits)),
            Self::Exponent => f32::from_bits(u32::from(bits - 1) << 23),
        }
    }
}

impl Coding {
    /// Codes less `zero`, with an f16 scale for each 32.
    pub const fn simple(bits: usize, zero: u8) -> Self {
        let (levels, scale_type) = (Levels::Minus(zero), ScaleType::F16);
        Self { bits, levels, scale_width: BLOCK, scale_type, sub_width: None, sub_bits: 0, has_offsets: false }
    }

    #[inline]
    pub fn integer(self, code: u8) -> i8 {
        match self.levels {
            Levels::Minus(zero) => code.wrapping_sub(zero) as i8,
            Levels::Table(table) => table[usize::from(code)],
        }
    }
}

/// One segment of one row. Sub-scales and scales are repeated where they cover more weights than their places do.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Decoded {
    pub codes: [u8; SEGMENT],
    pub sub_scales: [i8; SEGMENT / SUB_BLOCK],
    pub sub_offsets: [u8; SEGMENT / SUB_BLOCK],
    /// The bits of a [`ScaleType`].
    pub scales: [u16; SEGMENT / BLOCK],
    pub offset_scales: [u16; SEGMENT / BLOCK],
}

impl Default for Decoded {
    fn default() -> Self {
        Self { codes: [0; _], sub_scales: [1; _], sub_offsets: [0; _], scales: [0; _], offset_scales: [0; _] }
    }
}

impl Decoded {
    /// Sets `out` to the first weights. Every product is exact, so each weight is rounded at most once.
    pub fn values(&self, coding: Coding, out: &mut [f32]) {
        for (sub, (out, codes)) in out.chunks_mut(SUB_BLOCK).zip(self.codes.chunks(SUB_BLOCK)).enumerate() {
            let of_block = |scales: [u16; _]| coding.scale_type.value(scales[sub * SUB_BLOCK / BLOCK]);
            let step = of_block(self.scales) * f32::from(self.sub_scales[sub]);
            out.iter_mut().zip(codes).for_each(|(value, &code)| *value = step * f32::from(coding.integer(code)));
            if coding.has_offsets {
                let offset = of_block(self.offset_scales) * f32::from(self.sub_offsets[sub]);
                out.iter_mut().for_each(|value| *value += offset);
            }
        }
    }

    /// Rotates and quantises a padded segment of floats.
    fn quantise(&mut self, values: &mut [f32], grouping: Grouping) {
        if grouping == Grouping::Rotated {
            rotate(values);
        }
        (self.sub_scales, self.sub_offsets, self.offset_scales) = ([1; _], [0; _], [0; _]);
        let width = grouping.width();
        let places = self.codes.chunks_mut(width).zip(self.scales.chunks_mut(width / BLOCK));
        for (group, (codes, scales)) in values.chunks(width).zip(places) {
            scales.fill((quantise_weights(group, bytemuck::cast_slice_mut(codes)).to_bits() >> 16) as u16);
            codes[..group.len()].iter_mut().for_each(|code| *code ^= 0x80);
        }
    }
}

/// The rows of weights that are stored as integers.
impl WeightsSource<'_> {
    /// How a float part is quantised.
    pub(crate) fn float_grouping(&self) -> Grouping {
        if self.storage == Storage::Int8 { Grouping::Rotated } else { Grouping::By32 }
    }

    pub(crate) fn coding(&self, row: usize) -> Coding {
        let scale_width = self.float_grouping().width();
        match self.locate(row).0.block_type() {
            Some(kind) => kind.coding(),
            None => Coding { scale_width, scale_type: ScaleType::Bf16, ..Coding::simple(8, 128) },
        }
    }

    /// Fills `out` as far as the row's padded length. Floats are quantised here.
    pub(crate) fn decode(&self, row: usize, segment: usize, out: &mut Decoded) {
        let (elements, start) = self.locate(row);
        let (start, len) = (start + segment * SEGMENT, SEGMENT.min(self.parts[0].shape.cols - segment * SEGMENT));
        if let Elements::Blocks(..) | Elements::Mxfp4 { .. } = elements {
            return elements.decode(start, len, out);
        }
        let mut values = [0.0; SEGMENT];
        elements.widen(start, &mut values[..len]);
        out.quantise(&mut values[..len.next_multiple_of(BLOCK)], self.float_grouping());
    }
}
