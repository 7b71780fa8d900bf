//! A mixture of experts as two grouped matmuls. Only the chosen experts' weights are read.

use super::Cpu;
use super::isa::vectorize;
use super::matmul::Band;
use super::simd::*;
use crate::Result;
use crate::ops::{Backend, Epilogue, Experts, Format, Shape, Tensor};
use crate::reference::route;

impl Cpu {
    pub(super) fn mix_experts(&mut self, x: &Tensor, experts: Experts, out: &mut Tensor) -> Result<()> {
        let Experts { router, gate_up, down, top_k, normalise, scales, activation, add } = experts;
        let (rows, cols) = (x.shape.rows, out.shape.cols);
        let routes = self.team.map(rows, 64 * gate_up.groups, |row| route(router.row(row), top_k, normalise));

        // Each choice of an expert by a token gets a row, and each expert's rows lie together.
        let mut bands: Vec<Band> = (0..gate_up.groups).map(|group| Band { group, rows: 0..0 }).collect();
        routes.iter().flatten().for_each(|&(expert, _)| bands[expert].rows.end += 1);
        let mut choices = 0;
        for band in &mut bands {
            (band.rows, choices) = (choices..choices, choices + band.rows.len());
        }
        let (mut tokens, mut places) = (vec![0; choices], Vec::with_capacity(choices));
        for (token, route) in routes.iter().enumerate() {
            for &(expert, share) in route {
                let rows = &mut bands[expert].rows;
                tokens[rows.end] = token as u32;
                places.push((rows.end, scales.map_or(share, |scales| share * scales.row(0)[expert])));
                rows.end += 1;
            }
        }
        bands.retain(|band| !band.rows.is_empty());

        let mut inputs = self.spare_tensor(0, Shape::new(choices, x.shape.cols), x.format)?;
        let mut hidden = self.spare_tensor(1, Shape::new(choices, gate_up.outputs()), down.input_format)?;
        let mut outputs = self.spare_tensor(2, Shape::new(choices, cols), Format::Plain)?;
        self.gather(x, Some(&tokens), choices, self.sink(&mut inputs));
        self.multiply(&inputs, &bands, gate_up.into(), activation, &mut hidden);
        self.multiply(&hidden, &bands, down.into(), Epilogue::Store, &mut outputs);

        let (vectors, out) = (self.vectors, self.sink(out));
        self.team.for_rows(rows, cols * top_k, |rows| {
            vectorize!(vectors, simd => for row in rows {
                for col in (0..cols).step_by(WIDTH) {
                    let mut mixture = splat(simd, 0.0);
                    for &(place, share) in &places[row * top_k..][..top_k] {
                        mixture = load(simd, outputs.row(place), col, 0.0).mul_add_precise(share, mixture);
                    }
                    // SAFETY: only this task has the row.
                    unsafe { if add { out.add(row, col, mixture) } else { out.store(row, col, cols, mixture) } }
                }
            });
        });
        self.spare = [inputs, hidden, outputs].map(Some);
        Ok(())
    }

    /// The tensor that the last call left in `slot` if it fits, or else a new one.
    fn spare_tensor(&mut self, slot: usize, shape: Shape, format: Format) -> Result<Tensor<'static>> {
        let fits =
            |spare: &Tensor| (spare.shape.cols, spare.format) == (shape.cols, format) && spare.capacity >= shape.rows;
        Ok(match self.spare[slot].take().filter(fits) {
            Some(spare) => Tensor { shape, ..spare },
            None => Tensor { shape, capacity: shape.rows, format, data: self.allocate(shape, format)?, device: 0 },
        })
    }
}
