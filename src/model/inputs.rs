//! What the caller says about a step, on the device.

use super::cache::Places;
use super::layout::CacheLayout;
use super::program::Program;
use super::rope::Frequencies;
use super::rotations::Rotations;
use super::split::Share;
use crate::ops::{Batch, Indices, Recurrences};
use crate::{Device, Result};

#[derive(Default)]
pub(super) struct Inputs {
    pub tokens: Indices,
    pub positions: Indices,
    /// One for each of the program's RoPEs.
    pub rotations: Vec<Rotations>,
    /// The rows that the next phase takes, if it doesn't take all.
    pub selection: Indices,
    /// The sequences' slots, if the device has a recurrent layer.
    pub recurrences: Recurrences,
    is_recurrent: bool,
    /// For each page table that the device's layers use, its window and the sequences' pages.
    batches: Vec<Option<(Option<usize>, Batch)>>,
    /// The table of each of the program's cache layers.
    table_of: Vec<usize>,
}

impl Inputs {
    /// Inputs for steps of up to `capacity` rows.
    pub fn new(
        device: &mut Device,
        program: &Program,
        layout: &CacheLayout,
        share: &Share,
        capacity: usize,
    ) -> Result<Self> {
        let rotations = |&(ref rope, head_dim)| Rotations::new(device, Frequencies::new(rope, head_dim), capacity);
        let is_used = |table| share.cache_layers.iter().any(|&layer| layout.table_of[layer] == table);
        let batch = |table: usize| is_used(table).then(|| (layout.tables[table].window, Batch::default()));
        Ok(Self {
            rotations: program.ropes.iter().map(rotations).collect::<Result<_>>()?,
            is_recurrent: !share.state_layers.is_empty(),
            batches: (0..layout.tables.len()).map(batch).collect(),
            table_of: layout.table_of.clone(),
            ..Self::default()
        })
    }

    pub fn reserve(&mut self, device: &mut Device, capacity: usize) -> Result<()> {
        self.rotations.iter_mut().try_for_each(|rotations| rotations.reserve(device, capacity))
    }

    /// The sequences, with their pages in one of the program's cache layers.
    pub fn batch(&self, cache_layer: usize) -> &Batch {
        &self.batches[self.table_of[cache_layer]].as_ref().expect("the layer is on this device").1
    }

    /// Sets all but the tokens.
    pub fn upload(&mut self, device: &mut Device, places: Places, outputs: &[u32]) -> Result<()> {
        let positions: Vec<u32> = places.positions.iter().flat_map(|rows| rows.start as u32..rows.end as u32).collect();
        device.set_indices(&mut self.positions, &positions)?;
        if (1..positions.len()).contains(&outputs.len()) {
            device.set_indices(&mut self.selection, outputs)?;
        }
        let end = places.positions.iter().map(|rows| rows.end).max().unwrap_or(0);
        for rotations in &mut self.rotations {
            rotations.reach(device, end)?;
            rotations.of_rows.set_rows(positions.len())?;
        }
        for (batch, sequences) in self.batches.iter_mut().zip(places.tables) {
            match batch {
                Some((Some(window), batch)) => device.set_windowed_batch(batch, sequences, *window)?,
                Some((None, batch)) => device.set_batch(batch, sequences)?,
                None => {}
            }
        }
        if self.is_recurrent { device.set_recurrences(&mut self.recurrences, places.recurrences) } else { Ok(()) }
    }
}
