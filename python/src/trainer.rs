//! The model's instructions on PyTorch's tensors, for `samebits.torch.Policy`.

use std::sync::{Mutex, OnceLock};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use samebits::checkpoint::{Checkpoint, OpenOptions};
use samebits::device::arrays::{self, Array, WeightArrays};
use samebits::model::trainer::{InstructionWeights, Instructions, Workspace};
use samebits::ops::{Draw, Outcome, Pick, Readout};
use samebits::receipt::Receipt;
use samebits::text::Tokenizer;
use samebits::{Error, Operand, Target};

use crate::Result;
use crate::dlpack::Borrowed;
use crate::kernels::Kernels;

type Object<'py> = Bound<'py, PyAny>;
/// Each matrix with its bias, and the vectors.
type WeightObjects<'py> = (Vec<(Object<'py>, Option<Object<'py>>)>, Vec<Object<'py>>);
/// Tokens with their log-probabilities: the given one, then the likeliest.
type Listed = Vec<(u32, f32)>;
/// Those of the distribution that is sampled, and the last token that survives there.
type Sampled = (Listed, u32);

#[pyclass(frozen, module = "samebits._native")]
pub struct Trainer {
    instructions: Instructions,
    /// Calls take turns, so this holds just one device for each target.
    kernels: Kernels,
    workspaces: Mutex<Vec<(Target, Workspace)>>,
    /// The sampler's, if it is known.
    checkpoint: Option<Checkpoint>,
    tokenizer: OnceLock<samebits::Result<Tokenizer>>,
}

#[pymethods]
impl Trainer {
    #[new]
    fn new(
        config: &str,
        is_wide: bool,
        numerics: &str,
        openmp: Option<[usize; 2]>,
        checkpoint: Option<(String, Option<String>)>,
    ) -> Result<Self> {
        let (kernels, operand) = (Kernels::new(numerics, openmp)?, if is_wide { Operand::F32 } else { Operand::Bf16 });
        let instructions = Instructions::new(config, operand, numerics.parse()?)?;
        let open =
            |(name, revision): (String, _)| Checkpoint::open_with(&name, &OpenOptions { revision, on_download: None });
        let checkpoint = checkpoint.map(open).transpose()?;
        checkpoint.iter().try_for_each(|checkpoint| instructions.check_same_as(checkpoint))?;
        Ok(Self { instructions, kernels, workspaces: Mutex::default(), checkpoint, tokenizer: OnceLock::new() })
    }

    fn outline(&self) -> String {
        self.instructions.outline().to_string()
    }

    fn own_name(&self, name: &str) -> Option<String> {
        self.instructions.own_name(name)
    }

    /// Sets the batch on the device of `like`.
    fn set_batch(&self, like: &Object<'_>, lengths: Vec<usize>) -> Result<()> {
        self.on_device_of(like.py(), &Borrowed::new(like)?, |workspace, kernels| {
            workspace.set_batch(kernels.device(), &self.instructions, &lengths)
        })
    }

    fn rotations(&self, rope: usize, out: &Object<'_>) -> Result<()> {
        let (py, out) = (out.py(), Borrowed::new(out)?);
        let array = &out.array;
        self.on_device_of(py, &out, |workspace, kernels| workspace.rotations(kernels, rope, array))
    }

    fn run<'py>(
        &self,
        index: usize,
        reads: Vec<Object<'py>>,
        weights: WeightObjects<'py>,
        out: &Object<'py>,
    ) -> Result<()> {
        let (py, out) = (out.py(), Borrowed::new(out)?);
        let mut held = Held { beside: &out, borrows: Vec::new() };
        let (reads, weights, array) = (held.all(&reads)?, held.weights(&weights)?, &out.array);
        self.on_device_of(py, &out, |workspace, kernels| {
            workspace.run(kernels, (&self.instructions, index), (&reads, &weights), array)
        })
    }

    fn swiglu<'py>(&self, gate: &Object<'py>, up: &Object<'py>, out: &Object<'py>) -> Result<()> {
        let (py, out) = (out.py(), Borrowed::new(out)?);
        let mut held = Held { beside: &out, borrows: Vec::new() };
        let (gate, up, array) = (held.one(gate)?, held.one(up)?, &out.array);
        self.on_device_of(py, &out, |_, kernels| kernels.swiglu(&gate, &up, array))
    }

    /// For each row, what is listed of the model's own distribution. With `receipts`, whose outputs the rows are, also
    /// of the sampled one.
    fn read_out<'py>(
        &self,
        normed: &Object<'py>,
        weights: WeightObjects<'py>,
        tokens: Vec<u32>,
        top: usize,
        receipts: Option<Vec<String>>,
    ) -> Result<(Vec<Listed>, Vec<Sampled>)> {
        let (py, normed) = (normed.py(), Borrowed::new(normed)?);
        let mut held = Held { beside: &normed, borrows: Vec::new() };
        let (weights, array) = (held.weights(&weights)?, &normed.array);
        let outcomes = self.on_device_of(py, &normed, |workspace, kernels| {
            let receipts =
                receipts.iter().flatten().map(|line| Receipt::parse(line)).collect::<samebits::Result<Vec<_>>>()?;
            let draws = receipts.iter().map(|receipt| self.draws(receipt)).collect::<samebits::Result<Vec<_>>>()?;
            let mut draws = draws.into_iter().flatten();
            let mut readouts = tokens.iter().map(|&token| {
                let processed = |draw| Pick::Processed { draw, given: Some(token) };
                let pick = draws.next().transpose()?.map_or(Pick::Given(token), processed);
                Ok(Readout { pick, top_logprobs: top, digest: false })
            });
            workspace.read_out(kernels, &self.instructions, (array, &weights), &mut readouts)
        })?;
        let (mut own, mut sampled) = (Vec::new(), Vec::new());
        for outcome in outcomes {
            let Outcome { token, logprob, top_logprobs, processed, .. } = outcome?;
            let listed = |logprob, top| [(token, logprob)].into_iter().chain(top).collect();
            own.push(listed(logprob, top_logprobs));
            sampled.extend(processed.map(|it| (listed(it.logprob, it.top_logprobs), it.last_survivor)));
        }
        Ok((own, sampled))
    }

    /// Calls `visit` with what the sampler did to the logits before each token of a receipt's output: the temperature, the
    /// repetition penalty, each adjusted token with its bias, whether it is penalised and what is then subtracted, and
    /// the mask's words.
    fn visit_draws(&self, receipt: &str, visit: &Object<'_>) -> Result<()> {
        let receipt = Receipt::parse(receipt)?;
        for draw in self.draws(&receipt)? {
            let draw = draw?;
            let subtracted =
                |count: u32| count as f32 * draw.frequency_penalty() + count.min(1) as f32 * draw.presence_penalty();
            let adjusted = draw.adjustments().iter();
            let adjusted = adjusted.map(|it| (it.token, it.bias, it.in_prompt + it.count > 0, subtracted(it.count)));
            let words = self.instructions.vocabulary().div_ceil(32);
            let mask = draw.mask().map(|mask| (0..words).map(|word| mask.word(word)).collect::<Vec<_>>());
            visit.call1(((draw.temperature(), draw.repetition_penalty(), adjusted.collect::<Vec<_>>(), mask),))?;
        }
        Ok(())
    }
}

impl Trainer {
    /// Runs `work` without the GIL, on the device and the stream of `array`.
    fn on_device_of<T: Send>(
        &self,
        py: Python<'_>,
        array: &Borrowed,
        work: impl FnOnce(&mut Workspace, &mut arrays::Kernels) -> samebits::Result<T> + Send,
    ) -> Result<T> {
        let mut workspaces = self.workspaces.try_lock().map_err(|_| PyRuntimeError::new_err("the policy is in use"))?;
        let (workspaces, target) = (&mut *workspaces, array.target);
        self.kernels.run(py, array, |kernels| {
            let known = workspaces.iter().position(|&(of, _)| of == target).unwrap_or(workspaces.len());
            if known == workspaces.len() {
                workspaces.push((target, Workspace::new(kernels.device(), &self.instructions)?));
            }
            work(&mut workspaces[known].1, kernels)
        })
    }

    fn draws(&self, receipt: &Receipt) -> samebits::Result<impl Iterator<Item = samebits::Result<Draw>> + use<>> {
        let load = || {
            let unknown = || Error::Request("a structured output needs the sampler_checkpoint's tokenizer".into());
            Tokenizer::load(self.checkpoint.as_ref().ok_or_else(unknown)?)
        };
        let tokenizer = receipt.sampling.structured_outputs.as_ref().map(|_| self.tokenizer.get_or_init(load).as_ref());
        receipt.draws(self.instructions.vocabulary(), tokenizer.transpose().map_err(Clone::clone)?)
    }
}

/// The arrays of one call, which must all be on one device.
struct Held<'a, 'py> {
    beside: &'a Borrowed<'py>,
    borrows: Vec<Borrowed<'py>>,
}

impl<'py> Held<'_, 'py> {
    fn one(&mut self, object: &Object<'py>) -> PyResult<Array<'py>> {
        let (borrowed, target) = (Borrowed::new(object)?, self.beside.target);
        if (borrowed.target, borrowed.stream) != (target, self.beside.stream) {
            let message = format!("a layer's tensors must be on one device, not on {target} and {}", borrowed.target);
            return Err(PyValueError::new_err(message));
        }
        let array = borrowed.array.clone();
        self.borrows.push(borrowed);
        Ok(array)
    }

    fn all(&mut self, objects: &[Object<'py>]) -> PyResult<Vec<Array<'py>>> {
        objects.iter().map(|object| self.one(object)).collect()
    }

    fn weights(&mut self, (matrices, vectors): &WeightObjects<'py>) -> PyResult<InstructionWeights<'py>> {
        let vectors = self.all(vectors)?;
        let matrix = |(rows, bias): &(Object<'py>, Option<Object<'py>>)| {
            Ok(WeightArrays { rows: self.one(rows)?, bias: bias.as_ref().map(|bias| self.one(bias)).transpose()? })
        };
        Ok(InstructionWeights { matrices: matrices.iter().map(matrix).collect::<PyResult<_>>()?, vectors })
    }
}
