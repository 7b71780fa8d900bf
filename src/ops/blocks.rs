//! The quantised types of GGUF, and how the bytes of their blocks are laid out. Numbers in them are little-endian.

use std::fmt;

use super::Elements;
use super::coding::{Coding, Decoded, Levels, ScaleType};
use crate::numerics::SEGMENT;
use crate::numerics::integer::BLOCK;

const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of a 4-bit float.
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const F16_SIGN: u16 = 0x8000;

/// A way to store a block of neighbouring weights as small integers and their scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "each is GGUF's type of that name")]
pub enum BlockType {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

impl BlockType {
    /// Every type.
    pub const ALL: [Self; 13] = [
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Mxfp4,
    ];

    /// Its name, the bytes in a block, and what its codes mean.
    #[inline(always)]
    const fn definition(self) -> &'static (&'static str, usize, Coding) {
        const DEFINITIONS: [(&str, usize, Coding); BlockType::ALL.len()] = {
            let (mut definitions, mut index) = ([BlockType::Q8_0.define(); _], 0);
            while index < definitions.len() {
                definitions[BlockType::ALL[index] as usize] = BlockType::ALL[index].define();
                index += 1;
            }
            definitions
        };
        &DEFINITIONS[self as usize]
    }

    const fn define(self) -> (&'static str, usize, Coding) {
        const fn nested(bits: usize, zero: u8, sub_width: usize, sub_bits: usize) -> Coding {
            Coding { scale_width: SEGMENT, sub_width: Some(sub_width), sub_bits, ..Coding::simple(bits, zero) }
        }
        const fn with_offsets(coding: Coding) -> Coding {
            Coding { has_offsets: true, ..coding }
        }
        let (iq4, fp4) = (Levels::Table(&IQ4_LEVELS), Levels::Table(&FP4_LEVELS));
        match self {
            Self::Q8_0 => ("Q8_0", 34, Coding::simple(8, 128)),
            Self::Q4_0 => ("Q4_0", 18, Coding::simple(4, 8)),
            Self::Q4_1 => ("Q4_1", 20, with_offsets(Coding::simple(4, 0))),
            Self::Q5_0 => ("Q5_0", 22, Coding::simple(5, 16)),
            Self::Q5_1 => ("Q5_1", 24, with_offsets(Coding::simple(5, 0))),
            Self::Q2K => ("Q2_K", 84, with_offsets(nested(2, 0, 16, 4))),
            Self::Q3K => ("Q3_K", 110, nested(3, 4, 16, 6)),
            Self::Q4K => ("Q4_K", 144, with_offsets(nested(4, 0, 32, 6))),
            Self::Q5K => ("Q5_K", 176, with_offsets(nested(5, 0, 32, 6))),
            Self::Q6K => ("Q6_K", 210, nested(6, 32, 16, 8)),
            Self::Iq4Nl => ("IQ4_NL", 18, Coding { levels: iq4, ..Coding::simple(4, 0) }),
            Self::Iq4Xs => ("IQ4_XS", 136, Coding { levels: iq4, ..nested(4, 0, 32, 6) }),
            Self::Mxfp4 => {
                ("MXFP4", 17, Coding { levels: fp4, scale_type: ScaleType::Exponent, ..Coding::simple(4, 0) })
            }
        }
    }

    /// The name that GGUF gives it, such as `Q4_K`.
    pub const fn name(self) -> &'static str {
        self.definition().0
    }

    /// Bytes in a block.
    #[inline]
    pub const fn bytes(self) -> usize {
        self.definition().1
    }

    /// Weights in a block: 32 or 256.
    #[inline]
    pub const fn weights(self) -> usize {
        self.coding().scale_width
    }

    #[inline]
    pub(crate) const fn coding(self) -> Coding {
        self.definition().2
    }

    /// Decodes the blocks of one segment.
    fn decode(self, bytes: &[u8], out: &mut Decoded) {
        match self {
            Self::Q8_0 => out.small_blocks(bytes, 0, |block: &[u8; 34], codes| {
                codes.iter_mut().zip(&block[2..]).for_each(|(code, byte)| *code = byte ^ 0x80);
                [half(block, 0), 0]
            }),
            Self::Q4_0 | Self::Iq4Nl => out.small_blocks(bytes, 0, |block: &[u8; 18], codes| {
                spread::<4, 16>(&block[2..], codes);
                [half(block, 0), 0]
            }),
            Self::Q4_1 => out.small_blocks(bytes, 1, |block: &[u8; 20], codes| {
                spread::<4, 16>(&block[4..], codes);
                [half(block, 0), half(block, 2)]
            }),
            Self::Q5_0 => out.small_blocks(bytes, 0, |block: &[u8; 22], codes| {
                five_bits(&block[2..], codes);
                [half(block, 0), 0]
            }),
            Self::Q5_1 => out.small_blocks(bytes, 1, |block: &[u8; 24], codes| {
                five_bits(&block[4..], codes);
                [half(block, 0), half(block, 2)]
            }),
            Self::Mxfp4 => out.small_blocks(bytes, 0, |block: &[u8; 17], codes| {
                spread::<4, 16>(&block[1..], codes);
                [block[0].into(), 0]
            }),
            Self::Q2K => out.q2_k(bytes),
            Self::Q3K => out.q3_k(bytes),
            Self::Q4K => out.q4_k(&bytes[..16], &bytes[16..]),
            Self::Q5K => {
                out.q4_k(&bytes[..16], &bytes[48..]);
                out.add_high_bits::<1>(&bytes[16..48], 4);
            }
            Self::Q6K => out.q6_k(bytes),
            Self::Iq4Xs => out.iq4_xs(bytes),
        }
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Elements<'_> {
    /// Decodes `len` weights from `start` on, which are whole blocks and at most a segment.
    pub(crate) fn decode(self, start: usize, len: usize, out: &mut Decoded) {
        match self {
            Self::Blocks(kind, bytes) => {
                let shift = kind.weights().trailing_zeros();
                let (first, count) = ((start >> shift) * kind.bytes(), (len >> shift) * kind.bytes());
                kind.decode(&bytes[first..][..count], out);
            }
            Self::Mxfp4 { codes, scales } => {
                let mut scales = scales[start / BLOCK..].iter();
                out.small_blocks(&codes[start / 2..][..len / 2], 0, |block: &[u8; 16], codes| {
                    spread::<4, 1>(block, codes);
                    [scales.next().map_or(0, |&scale| scale.into()), 0]
                });
            }
            Self::Bf16(_) | Self::F16(_) | Self::F32(_) => unreachable!("floats have no blocks"),
        }
    }
}

#[inline(always)]
fn half(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Fills `fields` with fields of `BITS` bits. Each `RUN` bytes give their lowest fields, then their next, and so on.
#[inline(always)]
fn spread<const BITS: usize, const RUN: usize>(bytes: &[u8], fields: &mut [u8]) {
    for (bytes, runs) in bytes.as_chunks::<RUN>().0.iter().zip(fields.chunks_exact_mut(8 / BITS * RUN)) {
        for (index, run) in runs.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            // A run by value, so that the compiler needn't fear an overlap and can use vectors.
            let mut fields = *bytes;
            fields.iter_mut().for_each(|field| *field = *field >> (index * BITS) & ((1 << BITS) - 1));
            *run = fields;
        }
    }
}

/// Four bytes with each code's fifth bit, in order, and then the nibbles.
#[inline(always)]
fn five_bits(bytes: &[u8], codes: &mut [u8; BLOCK]) {
    const ONES: u64 = u64::MAX / 0xff;
    spread::<4, 16>(&bytes[4..], codes);
    for (codes, &bits) in codes.as_chunks_mut::<8>().0.iter_mut().zip(bytes) {
        // Byte i keeps bit i, and the sum carries it to the top of that byte.
        let kept = (u64::from(bits) * ONES) & 0x8040_2010_0804_0201;
        *codes = (u64::from_le_bytes(*codes) | ((kept + 0x7f * ONES) >> 3) & (0x10 * ONES)).to_le_bytes();
    }
}

impl Decoded {
    /// Blocks of 32 weights. `decode` writes one's codes, and returns its scale and its offset's.
    #[inline(always)]
    fn small_blocks<const BYTES: usize>(
        &mut self,
        bytes: &[u8],
        sub_offset: u8,
        mut decode: impl FnMut(&[u8; BYTES], &mut [u8; BLOCK]) -> [u16; 2],
    ) {
        (self.sub_scales, self.sub_offsets) = ([1; _], [sub_offset; _]);
        for (index, (block, codes)) in bytes.as_chunks().0.iter().zip(self.codes.as_chunks_mut().0).enumerate() {
            [self.scales[index], self.offset_scales[index]] = decode(block, codes);
        }
    }

    /// A K-quant subtracts its offsets, so their scale is negated.
    fn set_scales_with_offsets(&mut self, bytes: &[u8]) {
        (self.scales, self.offset_scales) = ([half(bytes, 0); _], [half(bytes, 2) ^ F16_SIGN; _]);
    }

    fn set_scale(&mut self, bytes: &[u8]) {
        (self.scales, self.offset_scales, self.sub_offsets) = ([half(bytes, 0); _], [0; _], [0; _]);
    }

    #[inline(always)]
    fn add_high_bits<const BITS: usize>(&mut self, bytes: &[u8], shift: usize) {
        let mut high = [0; SEGMENT];
        spread::<BITS, 32>(bytes, &mut high);
        self.codes.iter_mut().zip(high).for_each(|(code, high)| *code |= high << shift);
    }

    /// 16 bytes that each hold a sub-scale below a sub-offset, the codes, and the two scales.
    fn q2_k(&mut self, block: &[u8]) {
        self.sub_scales = std::array::from_fn(|sub| (block[sub] & 15) as i8);
        self.sub_offsets = std::array::from_fn(|sub| block[sub] >> 4);
        spread::<2, 32>(&block[16..80], &mut self.codes);
        self.set_scales_with_offsets(&block[80..]);
    }

    /// The codes' high bits and low bits, the sub-scales' low bits and high bits, and the scale.
    fn q3_k(&mut self, block: &[u8]) {
        spread::<2, 32>(&block[32..96], &mut self.codes);
        self.add_high_bits::<1>(&block[..32], 2);
        let (mut low, mut high) = ([0; 16], [0; 16]);
        spread::<4, 8>(&block[96..104], &mut low);
        spread::<2, 4>(&block[104..108], &mut high);
        self.sub_scales = std::array::from_fn(|sub| (low[sub] | high[sub] << 4) as i8 - 32);
        self.set_scale(&block[108..]);
    }

    /// The header is the two scales and three words. The first word holds sub-scales 0 to 3, and the second those
    /// sub-offsets. The third has the low bits of the other four of each, whose high bits are the spare ones.
    fn q4_k(&mut self, header: &[u8], nibbles: &[u8]) {
        let [_, scales, offsets, rest] = bytemuck::pod_read_unaligned::<[u32; 4]>(header);
        let six_bits = |first: u32, low: u32| {
            let fields: [u8; 8] = bytemuck::cast([first & 0x3f3f_3f3f, low & 0x0f0f_0f0f | first >> 2 & 0x3030_3030]);
            fields.map(|field| u16::from(field) * 0x101)
        };
        self.sub_scales = bytemuck::cast(six_bits(scales, rest));
        self.sub_offsets = bytemuck::cast(six_bits(offsets, rest >> 4));
        spread::<4, 32>(nibbles, &mut self.codes);
        self.set_scales_with_offsets(header);
    }

    /// The codes' low bits and high bits, the sub-scales, and the scale.
    fn q6_k(&mut self, block: &[u8]) {
        spread::<4, 64>(&block[..128], &mut self.codes);
        self.add_high_bits::<2>(&block[128..192], 4);
        self.sub_scales.copy_from_slice(bytemuck::cast_slice(&block[192..208]));
        self.set_scale(&block[208..]);
    }

    /// The scale, the sub-scales' high bits and low bits, and the codes.
    fn iq4_xs(&mut self, block: &[u8]) {
        let (mut low, mut high) = ([0; 8], [0; 8]);
        spread::<2, 1>(&block[2..4], &mut high);
        spread::<4, 1>(&block[4..8], &mut low);
        self.sub_scales = std::array::from_fn(|sub| (low[sub / 2] | high[sub / 2] << 4) as i8 - 32);
        spread::<4, 16>(&block[8..], &mut self.codes);
        self.set_scale(block);
    }
}
