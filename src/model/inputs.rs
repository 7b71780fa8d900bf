//! What the caller says about a step, on the device.

use super::cache::Places;
use super::layout::CacheLayout;
use super::program::{Action, Program};
use super::rope::Frequencies;
use super::rotations::Rotations;
use super::split::Share;
use crate::ops::{Batch, Indices, Recurrences, Sequence};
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
    /// The selected rows alone, if the device runs a tail that attends.
    selected: Option<Selected>,
}

#[derive(Default)]
struct Selected {
    positions: Indices,
    /// For each page table, a sequence for each run of consecutive rows.
    batches: Vec<Batch>,
    /// Whether the step has gone on to them.
    is_current: bool,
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
        let tail_attends = program.tail.instructions.iter().any(|it| matches!(it.action, Action::Attend(_)));
        Ok(Self {
            rotations: program.ropes.iter().map(rotations).collect::<Result<_>>()?,
            is_recurrent: !share.state_layers.is_empty(),
            batches: (0..layout.tables.len()).map(batch).collect(),
            table_of: layout.table_of.clone(),
            selected: (share.is_last && tail_attends).then(Selected::default),
            ..Self::default()
        })
    }

    pub fn reserve(&mut self, device: &mut Device, capacity: usize) -> Result<()> {
        self.rotations.iter_mut().try_for_each(|rotations| rotations.reserve(device, capacity))
    }

    /// The sequences, with their pages in one of the program's cache layers.
    pub fn batch(&self, cache_layer: usize) -> &Batch {
        let table = self.table_of[cache_layer];
        match &self.selected {
            Some(selected) if selected.is_current => &selected.batches[table],
            _ => &self.batches[table].as_ref().expect("the layer is on this device").1,
        }
    }

    /// Makes the batches and the rotations those of the selection, until the next upload.
    pub fn narrow(&mut self, device: &mut Device) -> Result<()> {
        let Some(Selected { positions, is_current, .. }) = &mut self.selected else { return Ok(()) };
        *is_current = true;
        self.rotations.iter_mut().try_for_each(|rotations| {
            rotations.of_rows.set_rows(positions.values.len())?;
            rotations.gather(device, positions)
        })
    }

    /// Sets all but the tokens.
    pub fn upload(&mut self, device: &mut Device, places: Places, outputs: &[u32]) -> Result<()> {
        let positions: Vec<u32> = places.positions.iter().flat_map(|rows| rows.start as u32..rows.end as u32).collect();
        device.set_indices(&mut self.positions, &positions)?;
        self.selected.iter_mut().for_each(|selected| selected.is_current = false);
        if (1..positions.len()).contains(&outputs.len()) {
            device.set_indices(&mut self.selection, outputs)?;
            if let Some(selected) = &mut self.selected {
                let of_outputs: Vec<u32> = outputs.iter().map(|&row| positions[row as usize]).collect();
                device.set_indices(&mut selected.positions, &of_outputs)?;
                selected.batches.resize_with(places.tables.len(), Batch::default);
                for (batch, sequences) in selected.batches.iter_mut().zip(&places.tables) {
                    device.set_query_batch(batch, runs(sequences, outputs))?;
                }
            }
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

/// The parts of `sequences` that own the ascending `rows`.
fn runs(sequences: &[Sequence], mut rows: &[u32]) -> Vec<Sequence> {
    let (mut runs, mut first) = (Vec::new(), 0);
    for sequence in sequences {
        let own;
        (own, rows) = rows.split_at(rows.partition_point(|&row| (row as usize) < first + sequence.rows));
        for run in own.chunk_by(|row, next| row + 1 == *next) {
            let start = sequence.start + run[0] as usize - first;
            runs.push(Sequence { start, rows: run.len(), pages: sequence.pages.clone() });
        }
        first += sequence.rows;
    }
    runs
}
