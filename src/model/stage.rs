//! One device's part of a forward pass. Only the residual stream, and what all layers read, goes from one to the next.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::activations::Activations;
use super::cache::{CacheView, Places};
use super::forward::Pass;
use super::inputs::Inputs;
use super::layout::CacheLayout;
use super::load::Packed;
use super::program::{Phase, Program, live_before};
use super::rotations::Rotations;
use super::split::Share;
use super::{Control, Probe};
use crate::ops::{Outcome, Readout};
use crate::{Device, Result};

/// Rows that the activations have room for at first.
const FIRST_CAPACITY: usize = 64;

pub(super) struct Stage {
    pub share: Share,
    /// Its instructions of the program's trunk, and the buffers that they take over from the stage before.
    trunk: Phase,
    pub weights: Packed,
    pub inputs: Inputs,
    pub activations: Activations,
    /// Counts the times that the activations were replaced, which makes a GPU's recordings stale.
    generation: u64,
    /// Last, so that it outlives what it allocated.
    pub device: Device,
}

/// What all the stages of one step work with.
pub(super) struct Shared<'a, 'c> {
    pub program: &'a Program,
    pub cache: &'a mut CacheView<'c>,
    pub control: Control,
    pub probe: Option<&'a mut Probe>,
}

impl Stage {
    pub fn new(
        program: &Program,
        layout: &CacheLayout,
        share: Share,
        weights: Packed,
        mut device: Device,
    ) -> Result<Self> {
        Ok(Self {
            trunk: trunk_of(program, &share),
            inputs: Inputs::new(&mut device, program, layout, &share, FIRST_CAPACITY)?,
            activations: Activations::new(&mut device, program, FIRST_CAPACITY, share.is_last)?,
            share,
            weights,
            generation: 0,
            device,
        })
    }

    /// Goes over to a program that differs only in how some matrices are stored.
    pub fn adopt(&mut self, program: &Program, share: Share, activations: Activations) {
        (self.trunk, self.share, self.activations) = (trunk_of(program, &share), share, activations);
        self.generation += 1;
    }

    /// Makes room for a step of `rows` rows, and tells the device all about it but its tokens.
    pub fn prepare(&mut self, program: &Program, rows: usize, places: Places, outputs: &[u32]) -> Result<()> {
        if rows > self.activations.capacity {
            let capacity = rows.next_power_of_two();
            self.generation += 1;
            self.inputs.reserve(&mut self.device, capacity)?;
            self.activations = Activations::new(&mut self.device, program, capacity, self.share.is_last)?;
        }
        self.activations.set_rows(rows)?;
        self.inputs.upload(&mut self.device, places, outputs)
    }

    /// Copies what it needs of the stage before, through the host. These are f32 values, so no bit changes.
    pub fn take_over(&mut self, before: &mut Self) -> Result<()> {
        self.trunk.inputs.iter().try_for_each(|&id| {
            let values = before.device.to_vec(&before.activations.buffers[id])?;
            self.device.upload(&values, &mut self.activations.buffers[id])
        })
    }

    /// Runs its layers. The last stage goes on to the logits, or up to the head if that can't take all the outputs.
    pub fn forward(&mut self, shared: &mut Shared, rows: usize, outputs: &[u32], only_decodes: bool) -> Result<()> {
        let Self { share, trunk, weights, inputs, activations, generation, device } = self;
        let Shared { program, cache, control, probe } = shared;
        let fits_head = outputs.len() <= activations.head_capacity;
        let Activations { buffers, tail_inputs, .. } = activations;
        let may_replay = only_decodes && probe.is_none();
        let tables: usize = inputs.rotations.iter().map(Rotations::capacity).sum();
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((*generation, tables, cache.id, rows, *control));
        let all_rows: Vec<u32> = (0..rows as u32).collect();
        let mut forward = |device: &mut Device| {
            inputs.rotations.iter_mut().try_for_each(|rotations| rotations.gather(device, &inputs.positions))?;
            let control = *control;
            Pass { device, weights, inputs, buffers, cache, control, probe: probe.as_deref_mut() }
                .run(trunk, &all_rows)?;
            if outputs.is_empty() || !share.is_last {
                return Ok(());
            }
            let takes_all = outputs.len() == all_rows.len();
            if !takes_all {
                inputs.narrow(device)?;
            }
            let mut pass = Pass { device, weights, inputs, buffers, cache, control, probe: probe.as_deref_mut() };
            if takes_all {
                pass.run(&program.tail, outputs)?;
            } else {
                pass.run_on_selection(&program.tail, outputs, tail_inputs)?;
            }
            if fits_head { pass.run(&program.head, outputs) } else { Ok(()) }
        };
        if may_replay { device.repeat(key, forward) } else { forward(device) }
    }

    /// Makes and reads the logits of more rows than the head takes at once.
    pub fn read_in_groups(
        &mut self,
        shared: &mut Shared,
        outputs: &[u32],
        readouts: &[Readout],
    ) -> Result<Vec<Result<Outcome>>> {
        let Self { weights, inputs, activations, device, .. } = self;
        let Shared { program, cache, control, probe } = shared;
        let Activations { buffers, head_inputs, head_capacity, .. } = activations;
        // Groups of even size, since a small remainder would still have to read the whole output matrix.
        let size = outputs.len().div_ceil(outputs.len().div_ceil(*head_capacity));
        let mut outcomes = Vec::with_capacity(outputs.len());
        for (rows, readouts) in outputs.chunks(size).zip(readouts.chunks(size)) {
            let selection: Vec<u32> = (outcomes.len() as u32..).take(rows.len()).collect();
            device.set_indices(&mut inputs.selection, &selection)?;
            let probe = probe.as_deref_mut();
            let mut pass = Pass { device, weights, inputs, buffers, cache, control: *control, probe };
            pass.run_on_selection(&program.head, rows, head_inputs)?;
            outcomes.extend(device.read_out(&buffers[program.logits], readouts)?);
        }
        Ok(outcomes)
    }
}

fn trunk_of(program: &Program, share: &Share) -> Phase {
    let rest = &program.trunk.instructions[share.trunk.start..];
    let inputs = live_before(&[rest, &program.tail.instructions].concat());
    Phase { inputs, instructions: rest[..share.trunk.len()].to_vec() }
}
