//! A checkpoint's description, run on a [`Device`]. Nothing here knows a model's family.

mod activations;
mod forward;
mod inputs;
mod load;
mod probe;
pub(crate) mod program;
mod rope;
mod rotations;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

pub use probe::{Control, Op, Probe, Probed};

use self::activations::Activations;
use self::forward::Pass;
use self::inputs::Inputs;
use self::program::Program;
use self::rotations::Rotations;
use crate::checkpoint::Checkpoint;
pub use crate::checkpoint::Config;
use crate::ops::{CacheShape, KvCache, Outcome, Reading, Readout, Sequence, Storage};
use crate::{Device, Error, Operand, Result};

/// Rows that the activations have room for at first.
const FIRST_CAPACITY: usize = 64;

/// One batch of tokens.
pub struct Step<'a> {
    /// The token of each row.
    pub tokens: &'a [u32],
    /// The sequences that own the rows, in row order.
    pub sequences: Vec<Sequence>,
    /// The rows whose logits are wanted, ascending.
    pub outputs: &'a [u32],
    /// What to read from each of those.
    pub readouts: &'a [Readout],
}

/// A checkpoint's weights on a device.
///
/// ```
/// use samebits::checkpoint::Checkpoint;
/// use samebits::model::{Model, Step};
/// use samebits::ops::{Pick, Readout, Sequence};
///
/// let mut model = Model::load(&Checkpoint::open("random:tiny")?, samebits::Device::cpu()?)?;
/// let shape = model.cache_shape(1);
/// let mut cache = model.device_mut().kv_cache(shape)?;
/// let step = Step {
///     tokens: &[72, 105],
///     sequences: vec![Sequence { start: 0, rows: 2, pages: vec![0] }],
///     outputs: &[1],
///     readouts: &[Readout { pick: Pick::Given(33), top_logprobs: 0, digest: false }],
/// };
/// assert!(model.step(step, &mut cache)?.remove(0)?.logprob < 0.0);
/// # Ok::<(), samebits::Error>(())
/// ```
pub struct Model {
    checkpoint: Checkpoint,
    program: Program,
    weights: load::Packed,
    inputs: Inputs,
    activations: Activations,
    /// Counts the times that the activations were replaced, which makes a GPU's recordings stale.
    generation: u64,
    control: Control,
    probe: Option<Probe>,
    /// Last, so that it outlives what it allocated.
    device: Device,
}

impl Model {
    /// Fetches and checks the weights, and packs them for `device`.
    pub fn load(checkpoint: &Checkpoint, mut device: Device) -> Result<Self> {
        if !checkpoint.ignores_overrides() {
            checkpoint.refuse_overrides()?;
        }
        let (program, weights) = load::load(checkpoint, &mut device)?;
        Ok(Self {
            checkpoint: checkpoint.clone(),
            inputs: Inputs::new(&mut device, &program, FIRST_CAPACITY)?,
            activations: Activations::new(&mut device, &program, FIRST_CAPACITY)?,
            program,
            weights,
            generation: 0,
            control: Control::Off,
            probe: None,
            device,
        })
    }

    /// The files that it came from.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Its sizes.
    pub fn config(&self) -> &Config {
        self.checkpoint.config()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The device, to make a cache on or to change its threads.
    pub fn device_mut(&mut self) -> &mut Device {
        &mut self.device
    }

    /// The precision of its matmuls' inputs: `Int8` in that profile, or else the widest among them.
    pub fn operand(&self) -> Operand {
        match self.device.numerics().operands() {
            &[only] => only,
            _ if self.program.matrices.iter().any(|matrix| matrix.storage == Storage::F32) => Operand::F32,
            _ => Operand::Bf16,
        }
    }

    /// The shape of a cache of `pages` pages for this model.
    pub fn cache_shape(&self, pages: usize) -> CacheShape {
        CacheShape { pages, layers: self.program.cache.clone() }
    }

    pub(crate) fn program(&self) -> &Program {
        &self.program
    }

    /// The ops that are not batch-invariant now.
    pub fn control(&self) -> Control {
        self.control
    }

    /// Gives up batch invariance for some ops, so that an audit has something to catch.
    pub fn set_control(&mut self, control: Control) {
        self.control = control;
    }

    /// Shows the output of every op to `probe`, or stops doing so. A probe slows a step but changes no bit.
    pub fn set_probe(&mut self, probe: Option<Probe>) {
        self.probe = probe;
    }

    /// Adds the step's tokens to `cache`, and returns an outcome for each of its outputs. A row whose logits aren't
    /// finite has an error of its own, and affects no other sequence.
    pub fn step(&mut self, step: Step, cache: &mut KvCache) -> Result<Vec<Result<Outcome>>> {
        let readouts = step.readouts;
        match self.issue(step, cache)? {
            Some(outcomes) => Ok(outcomes),
            None => self.device.read_out(&self.activations.buffers[self.program.logits], readouts),
        }
    }

    /// [`step`](Self::step) without the wait for its outcomes, which [`Device::finish_reading`] gives.
    pub(crate) fn start_step(&mut self, step: Step, cache: &mut KvCache) -> Result<Reading> {
        let readouts = step.readouts;
        self.issue(step, cache)?.map_or_else(|| self.start_reading(readouts), |outcomes| Ok(Reading::Done(outcomes)))
    }

    /// Whether the logits of so many rows can wait to be read, with nobody watching the ops.
    pub(crate) fn can_run_ahead(&self, rows: usize) -> bool {
        rows <= self.activations.head_capacity && self.probe.is_none()
    }

    /// Issues a decode step on the tokens that the rows `picks` of `reading` choose, one for each sequence. Its logits
    /// wait for [`start_reading`](Self::start_reading).
    pub(crate) fn run_ahead(
        &mut self,
        reading: &Reading,
        picks: &[u32],
        sequences: Vec<Sequence>,
        cache: &mut KvCache,
    ) -> Result<()> {
        self.device.set_to_picks(&mut self.inputs.tokens, reading, picks)?;
        self.forward(picks.len(), sequences, &(0..picks.len() as u32).collect::<Vec<_>>(), cache)
    }

    /// Starts reading the logits of the latest forward pass.
    pub(crate) fn start_reading(&mut self, readouts: &[Readout]) -> Result<Reading> {
        self.device.start_reading(&self.activations.buffers[self.program.logits], readouts)
    }

    /// Issues a step. `None` if its logits wait to be read, and otherwise its outcomes.
    fn issue(&mut self, step: Step, cache: &mut KvCache) -> Result<Option<Vec<Result<Outcome>>>> {
        self.check(&step, cache)?;
        let Step { tokens, sequences, outputs, readouts } = step;
        if !tokens.is_empty() {
            self.device.set_indices(&mut self.inputs.tokens, tokens)?;
            self.forward(tokens.len(), sequences, outputs, cache)?;
        }
        if outputs.is_empty() {
            Ok(Some(Vec::new()))
        } else if outputs.len() <= self.activations.head_capacity {
            Ok(None)
        } else {
            self.read_in_groups(outputs, readouts, cache).map(Some)
        }
    }

    /// Runs the `rows` tokens of `inputs` up to their logits, or up to the head if it can't take all the outputs.
    fn forward(&mut self, rows: usize, sequences: Vec<Sequence>, outputs: &[u32], cache: &mut KvCache) -> Result<()> {
        let only_decodes = sequences.len() == rows && outputs.len() == rows;
        self.reserve(rows)?;
        self.inputs.upload(&mut self.device, sequences, outputs)?;
        let fits_head = outputs.len() <= self.activations.head_capacity;

        let Self { program, weights, inputs, activations, generation, control, probe, device, .. } = self;
        let Activations { buffers, tail_inputs, .. } = activations;
        let may_replay = only_decodes && probe.is_none();
        let tables: usize = inputs.rotations.iter().map(Rotations::capacity).sum();
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((*generation, tables, cache.id, rows, *control));
        let all_rows: Vec<u32> = (0..rows as u32).collect();
        let mut forward = |device: &mut Device| {
            inputs.rotations.iter_mut().try_for_each(|rotations| rotations.gather(device, &inputs.positions))?;
            let mut pass = Pass { device, weights, inputs, buffers, cache, control: *control, probe: probe.as_mut() };
            pass.run(&program.trunk, &all_rows)?;
            if outputs.is_empty() {
                return Ok(());
            }
            if outputs.len() == all_rows.len() {
                pass.run(&program.tail, outputs)?;
            } else {
                pass.run_on_selection(&program.tail, outputs, tail_inputs)?;
            }
            if fits_head { pass.run(&program.head, outputs) } else { Ok(()) }
        };
        if may_replay { device.repeat(key, forward) } else { forward(device) }
    }

    /// Makes and reads the logits of more rows than the head takes at once.
    fn read_in_groups(
        &mut self,
        outputs: &[u32],
        readouts: &[Readout],
        cache: &mut KvCache,
    ) -> Result<Vec<Result<Outcome>>> {
        let Self { program, weights, inputs, activations, control, probe, device, .. } = self;
        let Activations { buffers, head_inputs, head_capacity, .. } = activations;
        // Groups of even size, since a small remainder would still have to read the whole output matrix.
        let size = outputs.len().div_ceil(outputs.len().div_ceil(*head_capacity));
        let mut outcomes = Vec::with_capacity(outputs.len());
        for (rows, readouts) in outputs.chunks(size).zip(readouts.chunks(size)) {
            let selection: Vec<u32> = (outcomes.len() as u32..).take(rows.len()).collect();
            device.set_indices(&mut inputs.selection, &selection)?;
            let mut pass = Pass { device, weights, inputs, buffers, cache, control: *control, probe: probe.as_mut() };
            pass.run_on_selection(&program.head, rows, head_inputs)?;
            outcomes.extend(device.read_out(&buffers[program.logits], readouts)?);
        }
        Ok(outcomes)
    }

    fn check(&self, Step { tokens, sequences, outputs, readouts }: &Step, cache: &KvCache) -> Result<()> {
        let rows = sequences.iter().fold(0_usize, |rows, sequence| rows.saturating_add(sequence.rows));
        let end = sequences.iter().map(|sequence| sequence.start.saturating_add(sequence.rows)).max().unwrap_or(0);
        let problem = if rows != tokens.len() {
            format!("the sequences have {rows} rows for {} tokens", tokens.len())
        } else if end > self.config().context {
            format!("{end} positions are more than the context of {}", self.config().context)
        } else if !outputs.is_sorted_by(|a, b| a < b) || outputs.last().is_some_and(|&row| row as usize >= rows) {
            format!("the outputs must be ascending rows below {rows}")
        } else if outputs.len() != readouts.len() {
            format!("{} outputs have {} readouts", outputs.len(), readouts.len())
        } else if cache.shape().layers != self.program.cache {
            "the cache has the shape of another model".into()
        } else {
            return Ok(());
        };
        Err(Error::Shape { op: "step", problem })
    }

    /// Makes room for a step of `rows` rows.
    fn reserve(&mut self, rows: usize) -> Result<()> {
        if rows > self.activations.capacity {
            self.generation += 1;
            self.inputs.reserve(&mut self.device, rows.next_power_of_two())?;
            self.activations = Activations::new(&mut self.device, &self.program, rows.next_power_of_two())?;
        }
        self.activations.set_rows(rows)
    }
}
