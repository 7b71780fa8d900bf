//! A mixture of experts: route, group, two grouped matmuls, mix. The host never learns the routing.

use super::Cuda;
use super::driver::{Address, narrow};
use super::matmul::RowTiles;
use super::view::{View, optional};
use crate::Result;
use crate::ops::{Epilogue, Experts, Shape};

/// The size of the kernels' `Group`.
const GROUP_BYTES: usize = 12;

#[derive(Clone, Copy)]
#[repr(C)]
struct ExpertsArgs {
    router: View,
    results: View,
    out: View,
    chosen: Address,
    shares: Address,
    scales: Address,
    cursors: Address,
    pairs: Address,
    groups: Address,
    top_k: u32,
    normalise: u32,
    add: u32,
    tile_rows: u32,
    row_tiles: u32,
}

impl Cuda {
    pub(super) fn mix_experts(&mut self, x: View, experts: Experts, out: View) -> Result<()> {
        let Experts { router, gate_up, down, top_k, normalise, scales, activation, add } = experts;
        let (count, pair_count) = (gate_up.groups, narrow(x.rows * top_k)? as usize);
        let most_in_use = count.min(pair_count);
        let mut choose = |weights| self.choose_tile(weights, Some(most_in_use), pair_count.div_ceil(count));
        let up_tile = choose(gate_up)?;
        let down_tile = if down.storage == gate_up.storage { up_tile } else { choose(down)? };
        let tile_rows = up_tile.rows.min(down_tile.rows);
        // Each expert in use may end in a tile of one row.
        let row_tiles = most_in_use + (pair_count - most_in_use) / tile_rows;

        let hidden = View::layout(Shape::new(pair_count, gate_up.outputs()), down.input_format);
        let results = View::plain(pair_count, out.cols);
        let list = 4 * pair_count;
        let [hidden_data, results_data, chosen, shares, pairs, cursors, groups] =
            self.scratch([hidden.bytes(), results.bytes(), list, list, list, 4 * count, GROUP_BYTES * row_tiles])?;
        let (hidden, results) = (hidden.at(hidden_data), results.at(results_data));
        if hidden.grouping().is_none() && hidden.stride != hidden.cols {
            self.stream.fill(hidden.data, 0, hidden.bytes())?;
        }

        let args = ExpertsArgs {
            router: router.on_gpu(),
            results,
            out,
            chosen,
            shares,
            scales: optional(scales).data,
            cursors,
            pairs,
            groups,
            top_k: top_k as u32,
            normalise: normalise.into(),
            add: add.into(),
            tile_rows: tile_rows as u32,
            row_tiles: row_tiles as u32,
        };
        self.launch("route", x.rows, usize::MAX, args)?;
        self.launch("group_pairs", 1, count.max(pair_count), args)?;
        let tiles = |tile, pairs_per_row| (tile, RowTiles { count: row_tiles, groups, pairs, pairs_per_row });
        self.multiply(tiles(up_tile, top_k), x, gate_up, activation, hidden)?;
        self.multiply(tiles(down_tile, 1), hidden, down, Epilogue::Store, results)?;
        self.launch_over("mix_experts", out, args)
    }
}
