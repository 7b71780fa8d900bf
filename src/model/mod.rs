//! A checkpoint's description, run on one [`Device`] or several. Nothing here knows a model's family.

mod activations;
mod cache;
mod forward;
mod inputs;
mod layout;
mod load;
mod probe;
pub(crate) mod program;
mod replace;
mod rope;
mod rotations;
mod split;
mod stage;
#[cfg(test)]
mod tests;
pub mod trainer;

use std::ops::Range;

pub use cache::Cache;
pub(crate) use cache::Places;
pub(crate) use layout::{CacheLayout, CacheSize, PageTable};
pub use probe::{Control, Op, Probe, Probed};

use self::cache::CacheView;
use self::program::Program;
use self::split::{Division, Share};
use self::stage::{Shared, Stage};
use crate::checkpoint::Checkpoint;
pub use crate::checkpoint::Config;
use crate::ops::{CacheShape, KvCache, Outcome, Reading, Readout, Sequence, Storage};
use crate::{Device, Error, Numerics, Operand, Result};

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

/// A [`Step`] whose sequences may have other pages in each table, and any slots.
pub(crate) struct PlacedStep<'a> {
    pub tokens: &'a [u32],
    pub places: Places,
    pub outputs: &'a [u32],
    pub readouts: &'a [Readout],
}

/// A checkpoint's weights on a device, or divided over several.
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
    layout: CacheLayout,
    /// One for each device, in the order of their layers.
    stages: Vec<Stage>,
    control: Control,
    probe: Option<Probe>,
    /// Whether a replacement of the weights has stopped partway.
    has_mixed_weights: bool,
}

impl Model {
    /// Fetches and checks the weights, and packs them for `device`.
    pub fn load(checkpoint: &Checkpoint, device: Device) -> Result<Self> {
        Self::load_over(checkpoint, vec![device], None)
    }

    /// Divides the layers over `devices` in order, which changes no bit. Each gets at least one.
    ///
    /// `layers` has each device's count. Without it, GPUs get shares in proportion to their free memory, and a CPU gets
    /// what would fill more than three quarters of that.
    pub fn load_over(checkpoint: &Checkpoint, devices: Vec<Device>, layers: Option<&[usize]>) -> Result<Self> {
        checkpoint.check_overrides()?;
        let numerics = devices.first().map_or_else(Numerics::default, Device::numerics);
        if let Some(other) = devices.iter().map(Device::numerics).find(|&other| other != numerics) {
            let problem = format!("must be the same on every device, not {numerics} and {other}");
            return Err(Error::Parameter { name: "numerics", problem });
        }
        checkpoint.check_numerics(numerics)?;
        let divide = |description: &_, program: &_| {
            Division::new(checkpoint.name(), description, program, &devices)?.layers(layers)
        };
        // The narrowest case is known from the config alone, which spares a hopeless download.
        let narrowest = checkpoint.description().in_profile(numerics);
        divide(&narrowest, &Program::new(&narrowest))?;
        let (description, tensors) = checkpoint.weights()?;
        let description = &description.in_profile(numerics);
        let program = Program::new(description);
        load::check_storage(checkpoint, &program, numerics)?;
        let (ranges, layout) = (divide(description, &program)?, CacheLayout::new(&program, description.context));

        let stage = |(mut device, layers)| {
            let share = Share::new(description, &program, layers);
            let weights = load::pack(&program, tensors, &share.weights, &mut device)?;
            Stage::new(&program, &layout, share, weights, device)
        };
        let stages = devices.into_iter().zip(ranges).map(stage).collect::<Result<_>>()?;
        Ok(Self {
            checkpoint: checkpoint.clone(),
            program,
            layout,
            stages,
            control: Control::Off,
            probe: None,
            has_mixed_weights: false,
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

    /// The device that it runs on, or the first of several.
    pub fn device(&self) -> &Device {
        &self.stages[0].device
    }

    /// That device, to make a cache on or to change its threads.
    pub fn device_mut(&mut self) -> &mut Device {
        &mut self.stages[0].device
    }

    /// Each device, with its layers.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = (&Device, Range<usize>)> {
        self.stages.iter().map(|stage| (&stage.device, stage.share.layers.clone()))
    }

    /// The name of each device, for people.
    pub fn device_names(&self) -> String {
        self.devices().map(|(device, _)| device.name()).collect::<Vec<_>>().join(" + ")
    }

    /// The device's name, or which layers each of several has, for people.
    pub fn placement(&self) -> String {
        let named = |(device, layers): (&Device, Range<usize>)| match layers.len() {
            1 => format!("{} for layer {}", device.name(), layers.start),
            _ => format!("{} for layers {} to {}", device.name(), layers.start, layers.end - 1),
        };
        match self.stages.len() {
            1 => self.device().name(),
            _ => self.devices().map(named).collect::<Vec<_>>().join(", "),
        }
    }

    /// The threads of the CPU, if that runs any layer.
    pub fn threads(&self) -> Option<usize> {
        self.devices().find(|(device, _)| device.is_cpu()).map(|(device, _)| device.threads())
    }

    /// [`Device::set_threads`] on every device.
    pub fn set_threads(&mut self, threads: usize) -> Result<()> {
        self.stages.iter_mut().try_for_each(|stage| stage.device.set_threads(threads))
    }

    /// The profile in which every one of its devices would run it faster. See [`Device::faster_profile`].
    pub fn faster_profile(&self) -> Option<Numerics> {
        let mut profiles = self.devices().map(|(device, _)| device.faster_profile(self.operand()));
        profiles.next().flatten().filter(|&first| profiles.all(|other| other == Some(first)))
    }

    /// The precision of its matmuls' inputs: `Int8` in that profile, or else the widest among them.
    pub fn operand(&self) -> Operand {
        match self.device().numerics().operands() {
            &[only] => only,
            _ if self.program.matrices.iter().any(|matrix| matrix.storage == Storage::F32) => Operand::F32,
            _ => Operand::Bf16,
        }
    }

    /// The shape of a cache of `pages` pages for [`step`](Self::step).
    pub fn cache_shape(&self, pages: usize) -> CacheShape {
        CacheShape { pages, layers: self.program.cache.clone() }
    }

    pub(crate) fn program(&self) -> &Program {
        &self.program
    }

    pub(crate) fn layout(&self) -> &CacheLayout {
        &self.layout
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
    ///
    /// A `KvCache` serves layers of attention on one device. [`step_in`](Self::step_in) runs any model.
    pub fn step(&mut self, step: Step, cache: &mut KvCache) -> Result<Vec<Result<Outcome>>> {
        if self.layout.is_recurrent() || self.stages.len() > 1 {
            return Err(misfit("a model with recurrent layers or on several devices takes `cache` and `step_in`"));
        }
        if cache.shape().layers != self.program.cache {
            return Err(misfit(OTHER_MODEL));
        }
        self.run(self.place(step), &mut CacheView::of_kv(cache))
    }

    /// [`step`](Self::step) in a cache from [`cache`](Self::cache).
    ///
    /// A recurrent layer keeps one state for the step's first sequence, one for its second, and so on. So each of
    /// those must start at 0, or where the last sequence in its place ended.
    pub fn step_in(&mut self, step: Step, cache: &mut Cache) -> Result<Vec<Result<Outcome>>> {
        if cache.layout != self.layout {
            return Err(misfit(OTHER_MODEL));
        }
        self.step_placed(self.place(step), cache)
    }

    fn place<'a>(&self, Step { tokens, sequences, outputs, readouts }: Step<'a>) -> PlacedStep<'a> {
        PlacedStep { tokens, places: Places::plain(&self.layout, sequences), outputs, readouts }
    }

    pub(crate) fn step_placed(&mut self, step: PlacedStep, cache: &mut Cache) -> Result<Vec<Result<Outcome>>> {
        self.run(step, &mut CacheView::of(cache))
    }

    fn run(&mut self, step: PlacedStep, cache: &mut CacheView) -> Result<Vec<Result<Outcome>>> {
        let (readouts, logits) = (step.readouts, self.program.logits);
        if let Some(outcomes) = self.issue(step, cache)? {
            return Ok(outcomes);
        }
        let Stage { device, activations, .. } = self.last_stage();
        device.read_out(&activations.buffers[logits], readouts)
    }

    /// A step without the wait for its outcomes, which [`finish_reading`](Self::finish_reading) gives.
    pub(crate) fn start_step(&mut self, step: PlacedStep, cache: &mut Cache) -> Result<Reading> {
        let readouts = step.readouts;
        let outcomes = self.issue(step, &mut CacheView::of(cache))?;
        outcomes.map_or_else(|| self.start_reading(readouts), |outcomes| Ok(Reading::Done(outcomes)))
    }

    /// Whether the logits of so many rows can wait to be read, on the device that embeds their tokens, with nobody
    /// watching the ops.
    pub(crate) fn can_run_ahead(&self, rows: usize) -> bool {
        matches!(&self.stages[..], [only] if rows <= only.activations.head_capacity) && self.probe.is_none()
    }

    /// Issues a decode step on the tokens that the rows `picks` of `reading` choose, one for each sequence. Its logits
    /// wait for [`start_reading`](Self::start_reading).
    pub(crate) fn run_ahead(
        &mut self,
        reading: &Reading,
        picks: &[u32],
        places: Places,
        cache: &mut Cache,
    ) -> Result<()> {
        let Stage { device, inputs, .. } = &mut self.stages[0];
        device.set_to_picks(&mut inputs.tokens, reading, picks)?;
        self.forward(picks.len(), places, &(0..picks.len() as u32).collect::<Vec<_>>(), &mut CacheView::of(cache))
    }

    /// Starts reading the logits of the latest forward pass.
    pub(crate) fn start_reading(&mut self, readouts: &[Readout]) -> Result<Reading> {
        let logits = self.program.logits;
        let Stage { device, activations, .. } = self.last_stage();
        device.start_reading(&activations.buffers[logits], readouts)
    }

    /// Waits for `reading`, but not for a pass that was issued after it.
    pub(crate) fn finish_reading(&mut self, reading: Reading) -> Result<Vec<Result<Outcome>>> {
        self.last_stage().device.finish_reading(reading)
    }

    fn last_stage(&mut self) -> &mut Stage {
        self.stages.last_mut().expect("a model has a device")
    }

    /// Issues a step. `None` if its logits wait to be read, and otherwise its outcomes.
    fn issue(&mut self, step: PlacedStep, cache: &mut CacheView) -> Result<Option<Vec<Result<Outcome>>>> {
        if self.has_mixed_weights {
            return Err(Error::Device("the device failed while it took new weights; load them again".into()));
        }
        self.check(&step)?;
        let PlacedStep { tokens, places, outputs, readouts } = step;
        if !tokens.is_empty() {
            let Stage { device, inputs, .. } = &mut self.stages[0];
            device.set_indices(&mut inputs.tokens, tokens)?;
            self.forward(tokens.len(), places, outputs, cache)?;
        }
        let Self { program, stages, control, probe, .. } = self;
        let last = stages.last_mut().expect("a model has a device");
        if outputs.is_empty() {
            Ok(Some(Vec::new()))
        } else if outputs.len() <= last.activations.head_capacity {
            Ok(None)
        } else {
            let mut shared = Shared { program, cache, control: *control, probe: probe.as_mut() };
            last.read_in_groups(&mut shared, outputs, readouts).map(Some)
        }
    }

    /// Runs the `rows` tokens that the first stage has been given through every stage.
    fn forward(&mut self, rows: usize, places: Places, outputs: &[u32], cache: &mut CacheView) -> Result<()> {
        let only_decodes = places.positions.len() == rows && outputs.len() == rows;
        let Self { program, stages, control, probe, .. } = self;
        let mut shared = Shared { program, cache, control: *control, probe: probe.as_mut() };
        let (copies, mut before) = (std::iter::repeat_n(places, stages.len()), None);
        for (stage, places) in stages.iter_mut().zip(copies) {
            stage.prepare(program, rows, places, outputs)?;
            if let Some(before) = before {
                stage.take_over(before)?;
            }
            stage.forward(&mut shared, rows, outputs, only_decodes)?;
            before = Some(stage);
        }
        Ok(())
    }

    fn check(&self, PlacedStep { tokens, places, outputs, readouts }: &PlacedStep) -> Result<()> {
        let rows = places.positions.iter().map(Range::len).fold(0, usize::saturating_add);
        let end = places.positions.iter().map(|positions| positions.end).max().unwrap_or(0);
        Err(misfit(if end > self.config().context {
            format!("{end} positions are more than the context of {}", self.config().context)
        } else if rows != tokens.len() {
            format!("the sequences have {rows} rows for {} tokens", tokens.len())
        } else if !outputs.is_sorted_by(|a, b| a < b) || outputs.last().is_some_and(|&row| row as usize >= rows) {
            format!("the outputs must be ascending rows below {rows}")
        } else if outputs.len() != readouts.len() {
            format!("{} outputs have {} readouts", outputs.len(), readouts.len())
        } else {
            return Ok(());
        }))
    }
}

const OTHER_MODEL: &str = "the cache has the shape of another model";

fn misfit(problem: impl Into<String>) -> Error {
    Error::Shape { op: "step", problem: problem.into() }
}
