//! Choosing a wgmma matmul's tile, and launching its persistent grid.

use super::tensor_map::{Panels, WithMaps};
use super::{CHUNK, SLAB};
use crate::Result;
use crate::cuda::Cuda;
use crate::cuda::candidates::Candidate;
use crate::cuda::driver::{Kernel, narrow};
use crate::cuda::view::View;
use crate::cuda::weights::{PANEL, Packed};
use crate::ops::{Storage, Weights};

/// Up to this many rows, a matmul's time is that of reading its weights.
const FEW_ROWS: usize = 64;
/// The most rows that one block multiplies. A taller tile is a cluster's.
const BLOCK_ROWS: usize = 128;

/// A chain can't be split among blocks, so a problem that would leave multiprocessors idle takes one of these.
const SMALL: [&str; 3] = ["matmul_wgmma_64x64", "matmul_wgmma_64x128", "matmul_wgmma_128x128"];
const LARGE: [(Candidate, &str); 3] = [
    (Candidate::Wgmma128x256, "matmul_wgmma_128x256"),
    (Candidate::Wgmma256x128, "matmul_wgmma_256x128"),
    (Candidate::Wgmma256x256, "matmul_wgmma_256x256"),
];
const EXPERTS: [&str; 2] = ["experts_wgmma_64x128", "experts_wgmma_128x128"];

fn cluster_blocks(kernel: Kernel) -> usize {
    kernel.rows.div_ceil(BLOCK_ROWS)
}

impl Cuda {
    fn wgmma_tiles(&self, for_experts: bool, rows: usize) -> Vec<&'static str> {
        let only_if = |is_on: bool, tiles: &[&'static str]| if is_on { tiles.to_vec() } else { Vec::new() };
        if for_experts {
            return only_if(self.candidates.has(Candidate::WgmmaExperts), &EXPERTS);
        }
        if rows <= FEW_ROWS {
            return only_if(self.candidates.has(Candidate::WgmmaFewRows), &SMALL[..2]);
        }
        let large = LARGE.iter().filter(|(candidate, _)| self.candidates.has(*candidate)).map(|(_, tile)| *tile);
        let tiles: Vec<&str> = SMALL.into_iter().chain(large).collect();
        only_if(tiles.len() > SMALL.len(), &tiles)
    }

    fn resident_clusters(&self, kernel: Kernel) -> usize {
        (self.multiprocessors / cluster_blocks(kernel)).max(1)
    }

    /// Each kind of integer weights has one large tile, which must be a quarter full and busy half of the GPU.
    fn integer_wgmma(
        &mut self,
        storage: Storage,
        groups: usize,
        rows: usize,
        panels: usize,
    ) -> Result<Option<&'static str>> {
        let name = match storage {
            Storage::Int8 if self.candidates.has(Candidate::WgmmaRotated) => "integer_wgmma_rotated_128x256",
            Storage::Blocks(_) if self.candidates.has(Candidate::WgmmaBlocks) => "integer_wgmma_blocks_64x128",
            _ => return Ok(None),
        };
        let kernel = self.kernel(name)?;
        let tiles = groups * rows.div_ceil(kernel.rows) * (panels * PANEL).div_ceil(kernel.columns);
        Ok((4 * rows > kernel.rows && 2 * tiles >= self.multiprocessors).then_some(name))
    }

    /// The best kernel for `rows` rows, or that many for each of `experts`, if a candidate that is on has any.
    pub(in crate::cuda) fn wgmma_matmul(
        &mut self,
        weights: &Weights,
        experts: Option<usize>,
        rows: usize,
    ) -> Result<Option<&'static str>> {
        let &Packed { panels, depth, .. } = weights.data.get();
        // A tensor map can't be empty, and these kernels don't cut a chain for the control.
        if panels * depth == 0 || self.cuts_chains() {
            return Ok(None);
        }
        if weights.storage != Storage::Bf16 {
            return self.integer_wgmma(weights.storage, experts.unwrap_or(1), rows, panels);
        }
        let mut costs = Vec::new();
        for name in self.wgmma_tiles(experts.is_some(), rows) {
            let kernel = self.kernel(name)?;
            let tiles = experts.unwrap_or(1) * rows.div_ceil(kernel.rows) * (panels * PANEL).div_ceil(kernel.columns);
            let (block_rows, blocks) = (kernel.rows.min(BLOCK_ROWS), cluster_blocks(kernel));
            // Copies and products overlap. An operand takes about as long as 64 products to arrive, and gets in their
            // way a little. These weights are estimates, from an H100's published rates.
            let (loads, products) = (block_rows.min(rows) + kernel.columns / blocks, block_rows * kernel.columns);
            costs
                .push((tiles.div_ceil(self.resident_clusters(kernel)) * (products.max(64 * loads) + 16 * loads), name));
        }
        Ok(costs.into_iter().min_by_key(|&(cost, _)| cost).map(|(_, name)| name))
    }

    pub(in crate::cuda) fn launch_wgmma_matmul<Args: Copy>(
        &mut self,
        (name, tiles): (&'static str, usize),
        x: View,
        weights: &Weights,
        args: Args,
    ) -> Result<()> {
        let (kernel, packed) = (self.kernel(name)?, weights.data.get::<Packed>());
        let blocks = cluster_blocks(kernel);
        narrow(tiles)?;
        let all = Panels { panels: weights.groups * packed.panels, chunks: packed.depth / CHUNK };
        let taken = Panels { panels: kernel.columns / PANEL, chunks: SLAB / CHUNK / blocks };
        let maps = [self.map_rows(x, kernel.rows / blocks)?, self.map_panels(packed.weights.address, all, taken)?];
        self.launch(name, blocks * tiles.min(self.resident_clusters(kernel)), usize::MAX, WithMaps(maps, args))
    }
}
