//! Choosing a matmul's tile, and launching it. No choice here changes a bit.

use super::candidates::Candidate;
use super::codes::Runs;
use super::driver::{Address, narrow};
use super::view::View;
use super::weights::{PANEL, Packed};
use super::wgmma::is_wgmma;
use super::{Cuda, WARP};
use crate::Result;
use crate::numerics::{Numerics, SEGMENT};
use crate::ops::{Epilogue, Storage, Weights};

/// By the rows that they take: three kernels that stream the weights, then two square tiles.
const PORTABLE_BF16: [&str; 5] =
    ["matmul_bf16_1", "matmul_bf16_4", "matmul_bf16_8", "matmul_bf16_64", "matmul_bf16_128"];
const PORTABLE_F32: [&str; 5] = ["matmul_f32_1", "matmul_f32_4", "matmul_f32_8", "matmul_f32_64", "matmul_f32_128"];
const PORTABLE_MXFP4: [&str; 5] =
    ["matmul_mxfp4_1", "matmul_mxfp4_4", "matmul_mxfp4_4", "matmul_mxfp4_64", "matmul_mxfp4_64"];
/// From the smallest. All but the last fit the shared memory of every card.
const MMA: [&str; 7] = [
    "matmul_mma_8x16",
    "matmul_mma_16x32",
    "matmul_mma_32x32",
    "matmul_mma_32x64",
    "matmul_mma_64x64",
    "matmul_mma_128x128",
    "matmul_mma_128x256",
];
/// In each of these lists the first kernel can also cut its chains, for the control.
const MMA_MXFP4: [&str; 2] = ["matmul_mma_mxfp4_8x16", "matmul_mma_mxfp4_64x64"];
const STREAMED: &str = "matmul_imma_8x16";
const IMMA_BLOCKS: [&str; 3] = [STREAMED, "matmul_imma_blocks_32x32", "matmul_imma_blocks_64x64"];
const IMMA_ROTATED: [&str; 5] = [
    STREAMED,
    "matmul_imma_rotated_32x32",
    "matmul_imma_rotated_64x64",
    "matmul_imma_rotated_64x128",
    "matmul_imma_rotated_128x128",
];

#[derive(Clone, Copy)]
#[repr(C)]
struct IntegerMatmulArgs {
    matmul: MatmulArgs,
    runs: Runs,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct MatmulArgs {
    x: View,
    out: View,
    weights: Address,
    bias: Address,
    groups: Address,
    pairs: Address,
    pairs_per_row: u32,
    row_tiles: u32,
    panels: u32,
    tile_panels: u32,
    depth: u32,
    segment: u32,
    epilogue: u32,
}

#[derive(Clone, Copy)]
pub struct Tile {
    kernel: &'static str,
    pub rows: usize,
    panels: usize,
    /// Whether a block can trade its panels for more segments of each.
    splits: bool,
}

/// The size of a matmul: `groups` products, each of `rows` rows and `panels` panels of outputs.
#[derive(Clone, Copy)]
struct Problem {
    groups: usize,
    rows: usize,
    panels: usize,
}

impl Problem {
    fn blocks(self, tile: Tile) -> usize {
        self.groups * self.rows.div_ceil(tile.rows) * self.panels.div_ceil(tile.panels)
    }
}

/// How a matmul's rows are shared among tiles. Without `groups` they are taken in order.
#[derive(Clone, Copy, Default)]
pub struct RowTiles {
    pub count: usize,
    pub groups: Address,
    pub pairs: Address,
    pub pairs_per_row: usize,
}

pub fn epilogue_code(epilogue: Epilogue) -> u32 {
    match epilogue {
        Epilogue::Store => 0,
        Epilogue::Add => 1,
        Epilogue::Gelu => 2,
        Epilogue::SwiGlu => 3,
        Epilogue::GeGlu => 4,
        Epilogue::ClampedSwiGlu => 5,
    }
}

impl Cuda {
    /// The tile for `rows` rows, or for that many with each of `experts`.
    pub(super) fn choose_tile(&mut self, weights: &Weights, experts: Option<usize>, rows: usize) -> Result<Tile> {
        if let Some(kernel) = self.wgmma_matmul(weights, experts, rows)? {
            return self.tile(kernel, false);
        }
        let problem = Problem { groups: experts.unwrap_or(1), rows, panels: weights.data.get::<Packed>().panels };
        match (self.numerics, weights.storage) {
            (Numerics::Portable, Storage::Bf16) => self.portable_tile(PORTABLE_BF16, problem),
            (Numerics::Portable | Numerics::Int8, Storage::F32) => self.portable_tile(PORTABLE_F32, problem),
            (Numerics::Portable, Storage::Blocks(_)) => self.portable_tile(PORTABLE_MXFP4, problem),
            (Numerics::Hopper | Numerics::Ampere, Storage::Bf16) if self.cuts_chains() => {
                self.tile("matmul_mma_8x16_cut", false)
            }
            (Numerics::Hopper | Numerics::Ampere, Storage::Bf16) => self.mma_tile(&MMA, problem),
            (Numerics::Hopper | Numerics::Ampere, Storage::Blocks(_)) => self.mma_tile(&MMA_MXFP4, problem),
            (Numerics::Int8, Storage::Int8) => self.mma_tile(&IMMA_ROTATED, problem),
            (Numerics::Int8, Storage::Blocks(_)) => self.mma_tile(&IMMA_BLOCKS, problem),
            (Numerics::Hopper | Numerics::Ampere, Storage::F32 | Storage::Int8)
            | (Numerics::Portable, Storage::Int8)
            | (Numerics::Int8, Storage::Bf16) => unreachable!("`Device` refuses such weights"),
        }
    }

    /// Whether the order is the control's, for a matmul on tensor cores.
    pub(super) fn cuts_chains(&self) -> bool {
        self.order.segment != self.numerics.order().segment
    }

    fn portable_tile(&mut self, kernels: [&'static str; 5], problem: Problem) -> Result<Tile> {
        let [one, four, eight, medium, large] = kernels;
        // A square tile pays only if it is more than half full and leaves few multiprocessors idle.
        for tile in [self.tile(large, false)?, self.tile(medium, false)?] {
            if tile.rows < 2 * problem.rows && 4 * problem.blocks(tile) >= 3 * self.multiprocessors {
                return Ok(tile);
            }
        }
        match problem.rows {
            0..=1 => self.tile(one, true),
            2..=4 => self.tile(four, true),
            _ if kernels == PORTABLE_BF16 && self.candidates.has(Candidate::StagedInputs) => {
                self.tile("matmul_bf16_8_staged", true)
            }
            _ => self.tile(eight, true),
        }
    }

    fn mma_tile(&mut self, kernels: &[&'static str], problem: Problem) -> Result<Tile> {
        let (rows, multiprocessors) = (problem.rows, self.multiprocessors);
        if self.cuts_chains() {
            return self.tile(kernels[0], false);
        }
        // The time is the busiest multiprocessor's. On an H100, loading an operand costs about 128 products.
        let cost = |tile: Tile| {
            let outputs = tile.panels * PANEL;
            problem.blocks(tile).div_ceil(multiprocessors)
                * (128 * (tile.rows.min(rows) + outputs) + tile.rows * outputs)
        };
        let mut best = self.tile(kernels[0], false)?;
        for name in &kernels[1..] {
            let (kernel, tile) = (self.kernel(name)?, self.tile(name, false)?);
            if self.module.fits(kernel) && tile.rows < 2 * rows && cost(tile) <= cost(best) {
                best = tile;
            }
        }
        Ok(best)
    }

    fn tile(&mut self, name: &'static str, splits: bool) -> Result<Tile> {
        let kernel = self.kernel(name)?;
        Ok(Tile { kernel: name, rows: kernel.rows, panels: kernel.columns / PANEL, splits })
    }

    pub(super) fn multiply(
        &mut self,
        tiles: (Tile, RowTiles),
        x: View,
        weights: &Weights,
        epilogue: Epilogue,
        out: View,
    ) -> Result<()> {
        self.writing(out, |cuda, out| cuda.launch_matmul(tiles, x, weights, epilogue, out))
    }

    fn launch_matmul(
        &mut self,
        (tile, row_tiles): (Tile, RowTiles),
        x: View,
        weights: &Weights,
        epilogue: Epilogue,
        out: View,
    ) -> Result<()> {
        let packed: &Packed = weights.data.get();
        let abreast = if tile.splits { packed.depth.div_ceil(self.order.segment).next_power_of_two() } else { 1 };
        let tile_panels = tile.panels.div_ceil(abreast);
        narrow(out.rows)?;
        // A kernel counts a panel's chunks in 32 bits.
        narrow(packed.depth * PANEL)?;
        let args = MatmulArgs {
            x,
            out,
            weights: packed.weights.address,
            bias: packed.bias.as_ref().map(|bias| bias.address).unwrap_or_default(),
            groups: row_tiles.groups,
            pairs: row_tiles.pairs,
            pairs_per_row: row_tiles.pairs_per_row as u32,
            row_tiles: row_tiles.count as u32,
            panels: narrow(packed.panels * PANEL)? / PANEL as u32,
            tile_panels: tile_panels as u32,
            depth: packed.depth as u32,
            segment: self.order.segment as u32,
            epilogue: epilogue_code(epilogue),
        };
        let tiles = row_tiles.count * packed.panels.div_ceil(tile_panels);
        if let Some((runs, grouping)) = packed.runs.zip(x.grouping()) {
            let segment = self.order.integer_segment();
            let (matmul, runs) = (MatmulArgs { segment: segment as u32, ..args }, runs.with_terms(grouping, segment));
            // It has a warp for each segment of a round, and at least a thread for each dot.
            let warps = (packed.depth / SEGMENT).max(tile.rows * PANEL / WARP);
            let threads = if tile.kernel == STREAMED { warps * WARP } else { usize::MAX };
            let blocks =
                if is_wgmma(tile.kernel) { (narrow(tiles)? as usize).min(self.multiprocessors) } else { tiles };
            return self.launch(tile.kernel, blocks, threads, IntegerMatmulArgs { matmul, runs });
        }
        if is_wgmma(tile.kernel) {
            return self.launch_wgmma_matmul((tile.kernel, tiles), x, weights, args);
        }
        self.launch(tile.kernel, tiles, usize::MAX, args)
    }
}
