//! Packing quantised weights as `kernels/codes.cuh` describes them.

use super::weights::{PANEL, PanelRows};
use crate::numerics::SEGMENT;
use crate::numerics::integer::{BLOCK, Grouping};
use crate::ops::{Coding, Decoded, Levels, SUB_BLOCK, ScaleType, WeightsSource};

/// The panels in the widest tile that takes blocks. A layout changes only after a multiple of this many.
const BAND: usize = 8;
const MOST_RUNS: usize = 8;
const HALF: usize = PANEL / 2;

/// The kernels' `ScaleType`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Number {
    F16,
    Bf16,
    Exponent,
    F32,
}

/// The kernels' `Layout`, after the table that goes with it in a `Run`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
struct Layout {
    table: [i8; 16],
    bits: u8,
    zero: u8,
    has_table: bool,
    sub_scales: u8,
    has_offsets: bool,
    scales: u8,
    scale_type: Number,
    term_steps: u8,
}

impl From<Coding> for Layout {
    fn from(coding: Coding) -> Self {
        let (zero, table) = match coding.levels {
            Levels::Minus(zero) => (if coding.bits == 8 { 0 } else { zero }, None),
            Levels::Table(table) => (0, Some(*table)),
        };
        Self {
            table: table.unwrap_or_default(),
            bits: coding.bits as u8,
            zero,
            has_table: table.is_some(),
            sub_scales: coding.sub_width.map_or(0, |width| SEGMENT / width) as u8,
            has_offsets: coding.has_offsets,
            scales: (SEGMENT / coding.scale_width) as u8,
            scale_type: match coding.scale_type {
                ScaleType::F16 => Number::F16,
                ScaleType::Bf16 => Number::Bf16,
                ScaleType::Exponent => Number::Exponent,
            },
            term_steps: 0,
        }
    }
}

impl Layout {
    /// One that holds the rows of both exactly.
    fn join(self, other: Self) -> Self {
        if self == other {
            return self;
        }
        Self {
            table: [0; 16],
            bits: 8,
            zero: 0,
            has_table: false,
            sub_scales: (SEGMENT / SUB_BLOCK) as u8,
            has_offsets: self.has_offsets || other.has_offsets,
            scales: self.scales.max(other.scales),
            scale_type: if self.scale_type == other.scale_type { self.scale_type } else { Number::F32 },
            term_steps: 0,
        }
    }

    /// Appends one half of a segment.
    fn write(self, rows: &[(Coding, Decoded)], out: &mut Vec<u8>) {
        let codes: [[u8; SEGMENT]; HALF] = std::array::from_fn(|output| match &rows[output] {
            (coding, row) if self.bits == 8 => row.codes.map(|code| coding.integer(code) as u8),
            (_, row) => row.codes,
        });
        if self.has_table {
            write_nibbles(&codes, out);
        } else {
            let low_bits = 1 << self.bits.ilog2();
            write_plane(&codes, 0, low_bits, out);
            write_plane(&codes, low_bits, usize::from(self.bits) - low_bits, out);
        }

        let mut write_bytes = |byte: &dyn Fn(&Decoded, usize) -> u8| {
            let count = usize::from(self.sub_scales);
            rows.iter()
                .for_each(|(_, row)| out.extend((0..count).map(|i| byte(row, i * (SEGMENT / SUB_BLOCK) / count))));
        };
        if self.bits == 2 {
            write_bytes(&|row, i| row.sub_scales[i] as u8 | row.sub_offsets[i] << 4);
        } else {
            write_bytes(&|row, i| row.sub_scales[i] as u8);
            if self.has_offsets {
                write_bytes(&|row, i| row.sub_offsets[i]);
            }
        }

        rows.iter().for_each(|(coding, row)| self.write_numbers(coding.scale_type, row.scales, out));
        for (coding, row) in rows.iter().filter(|_| self.has_offsets) {
            // An offset of -0 leaves every weight as it is, even a zero's sign.
            let offset_scales = if coding.has_offsets { row.offset_scales } else { [half::f16::NEG_ZERO.to_bits(); _] };
            self.write_numbers(ScaleType::F16, offset_scales, out);
        }
    }

    fn write_numbers(self, scale_type: ScaleType, numbers: [u16; SEGMENT / BLOCK], out: &mut Vec<u8>) {
        for &bits in &numbers[..self.scales.into()] {
            match self.scale_type {
                Number::F16 | Number::Bf16 => out.extend(bits.to_le_bytes()),
                Number::Exponent => out.push(bits as u8),
                Number::F32 => out.extend(scale_type.value(bits).to_le_bytes()),
            }
        }
    }

    fn segment_bytes(self) -> usize {
        let mut half = Vec::new();
        self.write(&[padding(); HALF], &mut half);
        2 * half.len()
    }
}

/// A row of zeros.
fn padding() -> (Coding, Decoded) {
    (Coding::simple(8, 0), Decoded::default())
}

/// Appends `bits` bits of each code, from bit `first` on.
fn write_plane(codes: &[[u8; SEGMENT]; HALF], first: usize, bits: usize, out: &mut Vec<u8>) {
    let (start, mask) = (out.len(), ((1 << bits) - 1) as u8);
    out.resize(start + SEGMENT * bits, 0);
    for piece in (0..SEGMENT / SUB_BLOCK).filter(|_| bits > 0) {
        let (words, shift) = (&mut out[start + piece * bits / 8 * HALF * SUB_BLOCK..], piece * bits % 8);
        for (bytes, row) in words.chunks_exact_mut(SUB_BLOCK).zip(codes) {
            let codes = &row[piece * SUB_BLOCK..][..SUB_BLOCK];
            bytes.iter_mut().zip(codes).for_each(|(byte, code)| *byte |= (code >> first & mask) << shift);
        }
    }
}

/// Appends a word for each lane and step: its four codes of the step's first piece, then those of the second.
fn write_nibbles(codes: &[[u8; SEGMENT]; HALF], out: &mut Vec<u8>) {
    for step in (0..SEGMENT).step_by(BLOCK) {
        for row in codes {
            let pair = |at: usize| row[step + at] | row[step + at + 1] << 4;
            out.extend(
                (0..SUB_BLOCK).step_by(4).flat_map(|quad| [0, 2, SUB_BLOCK, SUB_BLOCK + 2].map(|at| pair(quad + at))),
            );
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
struct Run {
    start: usize,
    first_panel: u32,
    layout: Layout,
}

/// The kernels' `Runs`: the layout of each panel of a matrix, and where it starts.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Runs {
    pub expert_bytes: usize,
    runs: [Run; MOST_RUNS],
}

impl Runs {
    /// Rows of different types that share a band, in any expert, are widened to a byte each. So are the last runs, if
    /// there would be too many.
    pub fn new(source: &WeightsSource, rows: &PanelRows) -> Self {
        let mut starts: Vec<(usize, Layout)> = Vec::new();
        for first in (0..rows.panels).step_by(BAND) {
            let panels = (0..source.groups)
                .flat_map(|group| (first..rows.panels.min(first + BAND)).map(move |panel| group * rows.panels + panel));
            let in_band = panels.flat_map(|panel| (0..PANEL).filter_map(move |slot| rows.row(panel, slot)));
            let layout =
                in_band.map(|row| Layout::from(source.coding(row))).reduce(Layout::join).expect("a panel has a row");
            let is_full = starts.len() == MOST_RUNS;
            match starts.last_mut() {
                Some((_, last)) if is_full || *last == layout => *last = last.join(layout),
                _ => starts.push((first, layout)),
            }
        }
        let segments = source.group_shape().cols.div_ceil(SEGMENT);
        let unused = Run { start: 0, first_panel: u32::MAX, layout: padding().0.into() };
        let mut all = Self { expert_bytes: 0, runs: [unused; _] };
        for (index, &(first, layout)) in starts.iter().enumerate() {
            let end = starts.get(index + 1).map_or(rows.panels, |&(next, _)| next);
            all.runs[index] = Run { start: all.expert_bytes, first_panel: first as u32, layout };
            all.expert_bytes += (end - first) * segments * layout.segment_bytes();
        }
        all
    }

    /// With a term for each group of the inputs, or for each part of one if chains are cut after `segment` inputs.
    pub fn with_terms(mut self, grouping: Grouping, segment: usize) -> Self {
        self.runs.iter_mut().for_each(|run| run.layout.term_steps = (grouping.width().min(segment) / BLOCK) as u8);
        self
    }

    /// The bytes of a panel, counting panels over all groups.
    pub fn pack_panel(&self, source: &WeightsSource, rows: &PanelRows, panel: usize) -> Vec<u8> {
        let run = self.runs.iter().rfind(|run| run.first_panel as usize <= panel % rows.panels);
        let (layout, mut out) = (run.expect("a run starts at panel 0").layout, Vec::new());
        for segment in 0..source.group_shape().cols.div_ceil(SEGMENT) {
            let mut decoded = [padding(); PANEL];
            for (slot, (coding, decoded)) in decoded.iter_mut().enumerate() {
                let Some(row) = rows.row(panel, slot) else { continue };
                *coding = source.coding(row);
                source.decode(row, segment, decoded);
            }
            decoded.chunks(HALF).for_each(|half| layout.write(half, &mut out));
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::BlockType;

    #[test]
    fn every_type_takes_at_most_4_percent_more_than_in_its_file() {
        for kind in BlockType::ALL {
            let (packed, stored) =
                (Layout::from(kind.coding()).segment_bytes(), PANEL * SEGMENT / kind.weights() * kind.bytes());
            assert!((stored..=stored * 104 / 100).contains(&packed), "{}: {packed} for {stored}", kind.name());
        }
    }
}
