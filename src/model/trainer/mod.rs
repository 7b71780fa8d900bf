//! The forward pass one instruction at a time, on a trainer's own arrays. Python's `Policy` is built on this.
//!
//! The caller holds the weights and every activation, so it can record each instruction for its backward pass. The
//! instructions and the ops are those of [`Model`](super::Model), and so are the bits.

mod outline;

use std::collections::HashMap;

use super::Control;
use super::activations::Activations;
use super::cache::{CacheView, Places};
use super::forward::Pass;
use super::inputs::Inputs;
use super::layout::{CacheLayout, PageTable};
use super::load::{Packed, Present, values_as_used};
use super::program::{Action, Instruction, Phase, Program};
use super::split::Share;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::description::{Description, MatrixSpec, VectorForm, VectorSpec};
use crate::device::arrays::{Array, Kernels, WeightArrays};
use crate::ops::{
    CacheShape, Format, KvCache, KvShape, Outcome, PAGE, Readout, Recurrence, Sequence, Shape, Storage, Tensor, Weights,
};
use crate::{Device, Error, Numerics, Operand, Result};

/// The instructions of a model, without its weights.
pub struct Instructions {
    description: Description,
    program: Program,
    /// The whole pass. Each layer of attention or DeltaNet uses the first layer of a cache of its own.
    list: Vec<Instruction>,
    /// The program's layer of the cache or of recurrent state, for each of those.
    states: Vec<Option<usize>>,
}

/// The weights of one instruction, in the order of [`Instructions::outline`].
pub struct InstructionWeights<'a> {
    /// For an embedding, the first has only the rows of the batch's tokens, in their order.
    pub matrices: Vec<WeightArrays<'a>>,
    /// Each as the checkpoint has it.
    pub vectors: Vec<Array<'a>>,
}

/// A batch of whole sequences on one device, with the working memory for its instructions.
pub struct Workspace {
    pages: usize,
    inputs: Inputs,
    activations: Activations,
    weights: Packed,
    /// Memory for each kind of matrix. Every instruction fills it anew.
    spare_weights: HashMap<MatrixKind, Weights>,
    /// One layer of each shape. It holds what the last attention of that shape wrote.
    caches: Vec<(KvShape, KvCache)>,
    /// No state is saved, so this has no rows.
    states: Option<Tensor<'static>>,
}

/// A group's shape, the count of groups, whether they are gated, and whether they have a bias.
type MatrixKind = (Shape, usize, bool, bool);

fn kind_of(matrix: &MatrixSpec) -> MatrixKind {
    (matrix.shape(), matrix.groups, matrix.gated, matrix.bias)
}

impl Instructions {
    /// Those of the model that the text of a config.json describes, whose matmuls take this `operand`.
    pub fn new(config: &str, operand: Operand, numerics: Numerics) -> Result<Self> {
        numerics.require(operand)?;
        Ok(Self::of(Description::of_config(config)?, operand))
    }

    fn of(mut description: Description, operand: Operand) -> Self {
        // A trainer has a name for the output matrix, even if it is the embedding.
        description.tied = false;
        // Its experts are floats, even if the checkpoint's are in MXFP4.
        description.matrices_mut().for_each(|matrix| matrix.storage = Storage::Bf16);
        if operand == Operand::F32 {
            description.widen();
        }
        let program = Program::new(&description);
        let phases = [&program.trunk, &program.tail, &program.head];
        let mut list: Vec<_> = phases.iter().flat_map(|phase| &phase.instructions).cloned().collect();
        let take_layer = |instruction: &mut Instruction| match &mut instruction.action {
            Action::Attend(attend) => Some(std::mem::take(&mut attend.cache_layer)),
            Action::DeltaNet(recur) => Some(std::mem::take(&mut recur.state_layer)),
            _ => None,
        };
        let states = list.iter_mut().map(take_layer).collect();
        Self { description, program, list, states }
    }

    /// What the instructions call a tensor of the model's; `None` for one that text doesn't need.
    pub fn own_name(&self, name: &str) -> Option<String> {
        self.description.own_name(name)
    }

    /// Refuses a checkpoint whose config describes another forward pass.
    pub fn check_same_as(&self, checkpoint: &Checkpoint) -> Result<()> {
        let Some(difference) = self.first_difference(&Self::of(checkpoint.description().clone(), Operand::Bf16)) else {
            return Ok(());
        };
        Err(Error::Request(format!(
            "the model's config differs from that of {} in {difference}; save the model, and load the sampler from there",
            checkpoint.name()
        )))
    }

    /// The count of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.description.vocabulary()
    }

    /// Where the head starts, whose instructions [`Workspace::read_out`] runs.
    fn head_start(&self) -> usize {
        self.list.len() - self.program.head.instructions.len()
    }

    /// Every sequence keeps all its positions, in the same pages for every layer.
    fn layout(&self) -> CacheLayout {
        CacheLayout {
            tables: vec![PageTable { window: None, page_bytes: 0 }],
            table_of: vec![0; self.program.cache.len()],
            slot_bytes: 0,
        }
    }
}

impl Workspace {
    /// One that has no batch yet.
    pub fn new(device: &mut Device, instructions: &Instructions) -> Result<Self> {
        let Instructions { description, program, .. } = instructions;
        let share = Share::new(description, program, 0..description.layers.len());
        Ok(Self {
            pages: 0,
            inputs: Inputs::new(device, program, &instructions.layout(), &share, 1)?,
            activations: Activations::new(device, program, 1, true)?,
            weights: Packed {
                matrices: Present(program.matrices.iter().map(|_| None).collect()),
                vectors: Present(program.vectors.iter().map(|_| None).collect()),
            },
            spare_weights: HashMap::new(),
            caches: Vec::new(),
            states: None,
        })
    }

    /// Makes the batch one of sequences with these lengths, each from position 0.
    pub fn set_batch(&mut self, device: &mut Device, instructions: &Instructions, lengths: &[usize]) -> Result<()> {
        let context = instructions.description.context;
        if let Some(length) = lengths.iter().find(|length| !(1..=context).contains(length)) {
            return Err(misfit(format!("a sequence must have from 1 to {context} positions, not {length}")));
        }
        let (rows, mut pages, mut sequences) = (lengths.iter().sum::<usize>(), 0, Vec::new());
        for &rows in lengths {
            let first = pages as u32;
            pages += rows.div_ceil(PAGE);
            sequences.push(Sequence { start: 0, rows, pages: (first..pages as u32).collect() });
        }
        if rows > self.activations.capacity {
            self.inputs.reserve(device, rows)?;
            self.activations = Activations::new(device, &instructions.program, rows, true)?;
        }
        if pages > self.pages {
            (self.pages, self.caches) = (pages, Vec::new());
        }
        let places = Places {
            positions: lengths.iter().map(|&rows| 0..rows).collect(),
            tables: vec![sequences],
            recurrences: lengths.iter().map(|&rows| Recurrence { rows, ..Recurrence::default() }).collect(),
        };
        let inputs = &mut self.inputs;
        inputs.upload(device, places, &[])?;
        device.set_indices(&mut inputs.tokens, &(0..rows as u32).collect::<Vec<_>>())?;
        inputs.rotations.iter_mut().try_for_each(|rotations| rotations.gather(device, &inputs.positions))
    }

    /// The cosines and sines of each row, in one of the outline's RoPEs.
    pub fn rotations(&self, kernels: &mut Kernels, rope: usize, out: &Array) -> Result<()> {
        let rotations = self.inputs.rotations.get(rope).ok_or_else(|| misfit(format!("there is no RoPE {rope}")))?;
        kernels.export(&rotations.of_rows, out)
    }

    /// Runs one instruction before the head, on an array for each buffer that it reads.
    ///
    /// One that takes no positions may be given fewer rows than the batch has. Attention that borrows a layer's keys and values must come directly after that layer's.
    pub fn run(
        &mut self,
        kernels: &mut Kernels,
        (instructions, index): (&Instructions, usize),
        (reads, weights): (&[Array], &InstructionWeights),
        out: &Array,
    ) -> Result<()> {
        let instruction = instructions.list[..instructions.head_start()].get(index);
        let instruction = instruction.ok_or_else(|| misfit(format!("there is no instruction {index}")))?;
        let buffers = instruction.reads();
        if buffers.len() != reads.len() {
            return Err(misfit(format!("{} takes {} inputs, not {}", instruction.op, buffers.len(), reads.len())));
        }
        let rows = out.shape().first().copied().unwrap_or(0);
        for (buffer, array) in buffers.into_iter().zip(reads) {
            let tensor = &mut self.activations.buffers[buffer];
            tensor.set_rows(rows)?;
            kernels.import(array, 0, tensor)?;
        }
        let cache = self.state_for(kernels.device(), instructions, index)?;
        let phase = Phase { inputs: Vec::new(), instructions: vec![instruction.clone()] };
        self.with_weights(kernels, (instructions, instruction), weights, |this, kernels| {
            this.issue(kernels.device(), &phase, rows, cache)
        })?;
        kernels.export(&self.activations.buffers[instruction.output], out)
    }

    /// Runs the head on rows that the final norm has made, a few at a time, and reads out the logits of each.
    pub fn read_out(
        &mut self,
        kernels: &mut Kernels,
        instructions: &Instructions,
        (normed, weights): (&Array, &InstructionWeights),
        readouts: &mut dyn ExactSizeIterator<Item = Result<Readout>>,
    ) -> Result<Vec<Result<Outcome>>> {
        let Program { head, logits, .. } = &instructions.program;
        if normed.shape().first() != Some(&readouts.len()) {
            return Err(misfit(format!("the rows {normed} have {} readouts", readouts.len())));
        }
        self.with_weights(kernels, (instructions, &head.instructions[0]), weights, |this, kernels| {
            let mut outcomes = Vec::with_capacity(readouts.len());
            while readouts.len() > 0 {
                let readouts: Vec<_> = readouts.take(this.activations.head_capacity).collect::<Result<_>>()?;
                let input = &mut this.activations.buffers[head.inputs[0]];
                input.set_rows(readouts.len())?;
                kernels.import(normed, outcomes.len(), input)?;
                this.issue(kernels.device(), head, readouts.len(), None)?;
                outcomes.extend(kernels.device().read_out(&this.activations.buffers[*logits], &readouts)?);
            }
            Ok(outcomes)
        })
    }

    /// Makes sure of the memory for an instruction's state. For attention, it returns which of the caches that is.
    fn state_for(&mut self, device: &mut Device, instructions: &Instructions, index: usize) -> Result<Option<usize>> {
        match (instructions.list[index].action, instructions.states[index]) {
            (Action::Attend(_), Some(layer)) => {
                let shape = instructions.program.cache[layer];
                let known = self.caches.iter().position(|&(of, _)| of == shape);
                if known.is_none() {
                    self.caches.push((shape, device.kv_cache(CacheShape { pages: self.pages, layers: vec![shape] })?));
                }
                return Ok(known.or(Some(self.caches.len() - 1)));
            }
            (Action::DeltaNet(recur), _) => {
                let shape = Shape::new(0, recur.shape.state_len());
                if self.states.as_ref().is_none_or(|states| states.shape != shape) {
                    self.states = Some(device.zeros(shape, Format::Plain)?);
                }
            }
            _ => {}
        }
        Ok(None)
    }

    fn issue(&mut self, device: &mut Device, phase: &Phase, rows: usize, cache: Option<usize>) -> Result<()> {
        let Self { inputs, activations, weights, caches, states, .. } = self;
        let kv = cache.map(|cache| std::slice::from_mut(&mut caches[cache].1)).unwrap_or_default();
        let (cache, buffers) = (&mut CacheView::of_parts(kv, states.as_mut_slice()), &mut activations.buffers);
        Pass { device, weights, inputs, buffers, cache, control: Control::Off, probe: None }
            .run(phase, &(0..rows as u32).collect::<Vec<_>>())
    }

    /// Calls `work` while an instruction's weights are on the device.
    fn with_weights<T>(
        &mut self,
        kernels: &mut Kernels,
        (Instructions { program, .. }, &Instruction { action, op, .. }): (&Instructions, &Instruction),
        given: &InstructionWeights,
        work: impl FnOnce(&mut Self, &mut Kernels) -> Result<T>,
    ) -> Result<T> {
        let (matrices, vectors) = (outline::matrices(action), outline::vectors(action));
        if (matrices.len(), vectors.len()) != (given.matrices.len(), given.vectors.len()) {
            return Err(misfit(format!("{op} takes {} matrices and {} vectors", matrices.len(), vectors.len())));
        }
        // An embedding's tables are cut to the batch, so their memory would fit no other.
        let is_whole = !matches!(action, Action::Embed { .. });
        for (&id, arrays) in matrices.iter().zip(&given.matrices) {
            let matrix = &program.matrices[id];
            let spare = is_whole.then(|| self.spare_weights.remove(&kind_of(matrix))).flatten();
            self.weights.matrices.0[id] = Some(kernels.pack(arrays, (matrix.groups, matrix.gated), spare)?);
        }
        for (&(_, id), array) in vectors.iter().zip(&given.vectors) {
            let kept = self.weights.vectors.0[id].take();
            self.weights.vectors.0[id] = Some(fill_vector(kernels, &program.vectors[id], array, kept)?);
        }
        let result = work(self, kernels);
        for id in matrices {
            let used = self.weights.matrices.0[id].take().filter(|_| is_whole);
            self.spare_weights.extend(used.map(|weights| (kind_of(&program.matrices[id]), weights)));
        }
        result
    }
}

fn fill_vector(
    kernels: &mut Kernels,
    vector: &VectorSpec,
    stored: &Array,
    kept: Option<Tensor<'static>>,
) -> Result<Tensor<'static>> {
    let mut tensor = kept.map_or_else(|| kernels.device().zeros(Shape::new(1, vector.len), Format::Plain), Ok)?;
    if stored.shape() != vector.shape {
        return Err(misfit(format!("{} must be {:?}, not {stored}", vector.name, vector.shape)));
    } else if vector.form == VectorForm::AsUsed && !vector.plus_one {
        kernels.import(stored, 0, &mut tensor)?;
    } else {
        let values = values_as_used(vector, kernels.download(stored)?);
        kernels.device().upload(&values, &mut tensor)?;
    }
    Ok(tensor)
}

fn misfit(problem: String) -> Error {
    Error::Shape { op: "policy", problem }
}
