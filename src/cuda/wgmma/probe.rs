//! Checks of each instruction of `kernels/wgmma_ptx.cuh` alone, against the layouts that `kernels/wgmma.cuh` states.

use half::bf16;

use super::tensor_map::{Panels, WithMaps};
use super::{CHUNK, SLAB};
use crate::Result;
use crate::cuda::probe::ProbeArgs;
use crate::cuda::view::View;
use crate::cuda::weights::PANEL;
use crate::cuda::{Cuda, WARP};
use crate::numerics::Operand;

const WARPGROUP: usize = 4 * WARP;
/// The chunks of the first operand. The second has up to four times as many.
const CHUNKS: usize = 64 * SLAB / CHUNK;
/// The tensors that boxes are taken from. Each box reaches past the last row or panel.
const ROWS: usize = 60;
const PANELS: Panels = Panels { panels: 4, chunks: 2 * SLAB / CHUNK };

type Chunk = [u32; 4];

/// The kernels' `WgmmaPrimitive`.
#[derive(Clone, Copy)]
enum Primitive {
    Phases,
    CopiesArrive,
    RowsBox,
    PanelsBox,
    Panels64,
    Panels128,
    Panels256,
    RowsByRows,
    Transposed,
    Multicast,
    Registers,
    Bulk,
    IntegerHalves,
    IntegerRegisters,
}

struct Probe {
    name: &'static str,
    primitive: Primitive,
    inputs: Vec<Chunk>,
    expected: Vec<Chunk>,
}

/// No two of these are alike.
fn numbered(index: usize) -> Chunk {
    std::array::from_fn(|i| (4 * index + i + 1) as u32)
}

/// The row and the chunk that a swizzled slab holds at `index`.
fn swizzled(index: usize) -> (usize, usize) {
    (index / 8, (index % 8) ^ (index / 8 % 8))
}

/// A probe that moves numbered chunks. Chunk i of its result is the one numbered `source(i)`, or zeros.
fn moves(name: &'static str, primitive: Primitive, count: usize, source: impl Fn(usize) -> Option<usize>) -> Probe {
    let expected = (0..count).map(|index| source(index).map(numbered).unwrap_or_default()).collect();
    Probe { name, primitive, inputs: (0..5 * CHUNKS).map(numbered).collect(), expected }
}

/// A probe that multiplies small integers, whose sums are exact. `place(i, j)` is the n and k of element j of the second
/// operand's chunk i.
fn multiplies(
    name: &'static str,
    primitive: Primitive,
    outputs: usize,
    place: impl Fn(usize, usize) -> (usize, usize),
) -> Probe {
    let a = |m: usize, k: usize| ((m * SLAB + k) * 37 % 251) as f32 - 125.0;
    let b = |(n, k): (usize, usize)| ((n * SLAB + k) * 53 % 257) as f32 - 128.0;
    let element = |index: usize, j: usize| match (index.checked_sub(CHUNKS), swizzled(index)) {
        (Some(index), _) => b(place(index, j)),
        (None, (m, chunk)) => a(m, CHUNK * chunk + j),
    };
    let chunk =
        |index| bytemuck::cast(std::array::from_fn::<_, CHUNK, _>(|j| bf16::from_f32(element(index, j)).to_bits()));
    let expected = accumulators(outputs, |m, n| (0..SLAB).fold(0.0, |sum, k| sum + a(m, k) * b((n, k))).to_bits());
    Probe { name, primitive, inputs: (0..5 * CHUNKS).map(chunk).collect(), expected }
}

/// The warpgroup's accumulators for `outputs` n, of which `sum(m, n)` gives the bits.
fn accumulators(outputs: usize, sum: impl Fn(usize, usize) -> u32) -> Vec<Chunk> {
    let of_thread = |index: usize| {
        let (octet, warp, lane) = (index / WARPGROUP, index % WARPGROUP / WARP, index % WARP);
        std::array::from_fn(|i| sum(16 * warp + lane / 4 + i / 2 * 8, 8 * octet + lane % 4 * 2 + i % 2))
    };
    (0..outputs / 8 * WARPGROUP).map(of_thread).collect()
}

/// A probe that multiplies 128 bytes of each row, and adds them to `start`. Each of `places` tells where an operand has
/// a row's chunk.
fn multiplies_bytes(
    name: &'static str,
    primitive: Primitive,
    (outputs, start): (usize, i32),
    places: [fn(usize, usize) -> usize; 2],
) -> Probe {
    let chunks: Vec<[i8; 16]> =
        (0..5 * CHUNKS).map(|index| std::array::from_fn(|j| ((16 * index + j).pow(2) % 1021) as i8)).collect();
    let byte = |operand: usize, row, k: usize| i32::from(chunks[places[operand](row, k / 16)][k % 16]);
    let expected =
        accumulators(outputs, |m, n| (0..128).fold(start, |sum, k| sum + byte(0, m, k) * byte(1, n, k)) as u32);
    Probe { name, primitive, inputs: chunks.into_iter().map(bytemuck::cast).collect(), expected }
}

/// Each instruction comes after those that its probe needs.
fn probes() -> [Probe; 14] {
    use Primitive::*;
    // The boxes start at the second slab, and at row 3 or panel 1.
    let from_rows = |index| {
        let (row, chunk) = swizzled(index);
        (row + 3 < ROWS).then_some((row + 3) * 16 + 8 + chunk)
    };
    let from_panels = |index: usize| {
        let (chunk, panel) = (8 + index % CHUNKS / 64, 1 + index % 64 / PANEL);
        (panel < PANELS.panels).then_some((panel * PANELS.chunks + chunk) * PANEL + index % PANEL)
    };
    let in_panels = |outputs: usize| move |index: usize, j| (index % outputs, CHUNK * (index / outputs) + j);
    let in_rows = |index, j| (swizzled(index).0, CHUNK * swizzled(index).1 + j);
    fn of_rows(row: usize, chunk: usize) -> usize {
        8 * row + (chunk ^ (row % 8))
    }
    let of_halves = |m: usize, chunk: usize| 2 * CHUNKS + m / 8 * 129 + 8 * chunk + m % 8;
    [
        moves("mbarrier", Phases, WARPGROUP, |index| Some((index + 3 * WARP) % WARPGROUP)),
        moves("cp.async.mbarrier.arrive", CopiesArrive, WARPGROUP, |index| Some(index ^ WARP)),
        moves("cp.async.bulk.tensor.2d", RowsBox, CHUNKS, from_rows),
        moves("cp.async.bulk.tensor.3d", PanelsBox, CHUNKS, from_panels),
        multiplies("wgmma.m64n64k16", Panels64, 64, in_panels(64)),
        multiplies("wgmma.m64n128k16", Panels128, 128, in_panels(128)),
        multiplies("wgmma.m64n256k16", Panels256, 256, in_panels(256)),
        multiplies("wgmma with a swizzled b", RowsByRows, 64, in_rows),
        multiplies("wgmma with a transposed b", Transposed, 64, |index, j| (in_rows(index, j).1, in_rows(index, j).0)),
        moves("a cluster's multicast", Multicast, 2 * CHUNKS, from_panels),
        moves("setmaxnreg and bar.sync", Registers, 2 * WARPGROUP, |index| Some(index ^ WARP)),
        moves("cp.async.bulk", Bulk, CHUNKS, |index| Some(index + 3)),
        multiplies_bytes("wgmma.m64n128k32.s8", IntegerHalves, (128, 0), [of_halves, of_rows]),
        multiplies_bytes("wgmma.m64n64k32.s8", IntegerRegisters, (64, 1), [of_rows, |n, chunk| of_rows(64 + n, chunk)]),
    ]
}

impl Cuda {
    /// For each instruction, what it got wrong, if anything. A wrong one can hang a GPU, so none runs unless a
    /// candidate that needs them is on.
    pub(in crate::cuda) fn probe_wgmma(&mut self) -> Result<Vec<Option<String>>> {
        if !self.candidates.use_wgmma() {
            return Ok(Vec::new());
        }
        probes().into_iter().map(|probe| self.run_probe(probe)).collect()
    }

    fn run_probe(&mut self, Probe { name, primitive, inputs: given, expected }: Probe) -> Result<Option<String>> {
        let [inputs, out] =
            self.scratch([given.len(), expected.len().max(CHUNKS)].map(|count| count * size_of::<Chunk>()))?;
        let (kernel, blocks) = match primitive {
            Primitive::Multicast => ("probe_wgmma_cluster", 2),
            Primitive::Registers => ("probe_wgmma_registers", 1),
            _ => ("probe_wgmma", 1),
        };
        let map = match primitive {
            Primitive::RowsBox => self.map_rows(View::dense(ROWS, 2 * SLAB, Operand::Bf16).at(inputs), 64)?,
            _ => self.map_panels(inputs, PANELS, Panels { panels: 4, chunks: SLAB / CHUNK / blocks })?,
        };
        let mut got = vec![Chunk::default(); expected.len()];
        self.stream.upload(inputs, &given)?;
        self.stream.fill(out, 0xff, size_of_val(&got[..]))?;
        self.launch(
            kernel,
            blocks,
            usize::MAX,
            WithMaps([map], ProbeArgs { inputs, out, primitive: primitive as u32 }),
        )?;
        self.stream.download(out, &mut got)?;
        let wrong = (0..got.len()).find(|&index| got[index] != expected[index]);
        Ok(wrong
            .map(|index| format!("{name} gives chunk {index} as {:08x?}, not {:08x?}", got[index], expected[index])))
    }
}
