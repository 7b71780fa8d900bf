//! Choosing the kernels for some weights and rows.

use super::expand::Vector;
use super::tile::{Heights, Key, shape};
use super::{Kernels, largest};
use crate::cpu::weights::STRIPS;
use crate::numerics::integer::{BLOCK, Grouping};
use crate::ops::{Coding, Levels, SUB_BLOCK};

/// How many rows meet a block.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Rows {
    One,
    UpTo8,
    UpTo24,
    /// Enough to repay widening it.
    Many,
}

impl Rows {
    pub const ALL: [Self; 4] = [Self::One, Self::UpTo8, Self::UpTo24, Self::Many];

    #[inline]
    pub fn of(count: usize) -> Self {
        match count {
            1 => Self::One,
            ..=8 => Self::UpTo8,
            9..=24 => Self::UpTo24,
            _ => Self::Many,
        }
    }
}

/// Which of an instruction set's families of kernels is used.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Bytes,
    Small,
    Wide,
}

/// How the blocks of one coding meet some rows.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub coding: Coding,
    pub method: Method,
    pub kernels: Heights,
    /// How many strips they take at once.
    pub strips: usize,
    /// Whether they read the codes where they lie.
    pub is_direct: bool,
    /// See [`Kernels::zero`].
    pub zero: u8,
    /// The byte for each code, four times over, if the coding has a table.
    pub table: Vector,
    /// Inputs in a whole group, and in a whole run.
    pub group: usize,
    pub run: usize,
    /// Inputs for each pair of sub-offsets.
    pub pair: usize,
}

impl Plan {
    /// `is_cut` says that the control cuts each segment.
    pub fn new(kernels: &Kernels, coding: Coding, grouping: Grouping, rows: Rows, is_cut: bool) -> Self {
        let (largest, zero, group) = (largest(coding), kernels.zero(coding), grouping.width());
        let can_widen = rows == Rows::Many && coding.sub_width.is_none() && !is_cut;
        let (method, family) = match (largest, kernels.small, kernels.wide) {
            (..64, Some(small), _) => (Method::Small, small),
            (64.., _, Some(wide)) if can_widen => (Method::Wide, wide),
            _ => (Method::Bytes, kernels.bytes),
        };
        // On AVX2 half a word sums half of a run's products: 16 of at most 16 x 127, or 8 of at most 32 x 127.
        let run = match coding.sub_width {
            _ if (17..64).contains(&largest) => SUB_BLOCK,
            Some(width) => width,
            None if is_cut => BLOCK,
            None => group,
        };
        let pair = if coding.sub_width == Some(BLOCK) && group > BLOCK { 2 * BLOCK } else { BLOCK };
        let table = match coding.levels {
            Levels::Table(table) => Some(bytemuck::cast([table.map(|level| (level as u8).wrapping_add(zero)); 4])),
            Levels::Minus(_) => None,
        };
        let shape = shape_of(coding, group, run);
        let find = |bits, table| {
            let with = |shape| find(family.kernels, (shape, run.min(BLOCK), bits, table));
            // `ANY` has no run that is longer than a block.
            with(shape).or(with(shape::ANY).filter(|_| run <= BLOCK))
        };
        let direct = find(coding.bits, table.is_some()).filter(|_| rows == Rows::One && !is_cut);
        let kernels = direct.or(find(8, false)).expect("a family has kernels for all that its method takes");
        Self {
            coding,
            method,
            kernels,
            strips: 1,
            is_direct: direct.is_some(),
            zero,
            table: table.unwrap_or_default(),
            group,
            run,
            pair,
        }
    }

    /// The same for two strips at once, if there are kernels for that.
    pub fn for_panel(self, kernels: &Kernels, rows: Rows) -> Option<Self> {
        let Self { coding, group, zero, .. } = self;
        assert!(kernels.panels.is_empty() || coding.has_offsets == (zero == 0), "weights have a zero or else offsets");
        let (run, has_table) = (coding.sub_width.unwrap_or(group), matches!(coding.levels, Levels::Table(_)));
        let shape = match shape_of(coding, group, run) {
            shape::NESTED if coding.has_offsets => shape::OFFSETS,
            shape => shape,
        };
        let find = |bits, table| find(kernels.panels, (shape, run.min(BLOCK), bits, table));
        // Each tile of a direct kernel unpacks the codes again, and those of 4 bits take the fewest instructions.
        let most = if coding.bits == 4 { Rows::UpTo24 } else { Rows::UpTo8 };
        let direct = find(coding.bits, has_table).filter(|_| rows <= most);
        Some(Self { kernels: direct.or(find(8, false))?, strips: STRIPS, is_direct: direct.is_some(), run, ..self })
    }
}

fn find(kernels: &[(Key, Heights)], key: Key) -> Option<Heights> {
    kernels.iter().find(|(own, _)| *own == key).map(|&(_, heights)| heights)
}

fn shape_of(coding: Coding, group: usize, run: usize) -> u8 {
    match (coding.sub_width, coding.has_offsets) {
        (None, false) if run > BLOCK => shape::WHOLE,
        (None, false) if group == BLOCK => shape::PLAIN,
        (Some(_), _) if group > BLOCK => shape::NESTED,
        _ => shape::ANY,
    }
}
