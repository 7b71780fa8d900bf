//! The weights of a description: which tensors hold each, and how they become a matrix or a vector.

use crate::ops::{BlockType, Shape, Storage};

/// RMSNorm, or LayerNorm if it has a bias.
#[derive(Clone, Debug)]
pub(crate) struct NormSpec {
    pub gain: VectorSpec,
    pub bias: Option<VectorSpec>,
    pub epsilon: f32,
}

/// A small tensor, which becomes one row of f32.
#[derive(Clone, Debug)]
pub(crate) struct VectorSpec {
    pub name: String,
    pub len: usize,
    /// Its shape in the checkpoint.
    pub shape: Vec<usize>,
    /// Whether 1 is added to each number as it loads.
    pub plus_one: bool,
    pub form: VectorForm,
}

/// How a checkpoint stores the numbers of a vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum VectorForm {
    AsUsed,
    /// ln(-x) in place of each x.
    LogOfNegated,
    /// A convolution with each channel's taps together, where the kernels want each tap's channels.
    ByChannel {
        taps: usize,
    },
}

/// One or more of a checkpoint's matrices, stacked so that one matmul applies them all.
#[derive(Clone, Debug)]
pub(crate) struct MatrixSpec {
    pub parts: Vec<Part>,
    pub inputs: usize,
    /// Whether each part has a bias.
    pub bias: bool,
    /// Whether the checkpoint stores each part inputs by outputs.
    pub transposed: bool,
    pub layout: Layout,
    /// Whether the checkpoint has each row of a gate directly before the same row of up.
    pub interleaved: bool,
    /// The stack is this many matrices of equal height: one for each expert, or else 1.
    pub groups: usize,
    /// Whether each group is a gate matrix above an up matrix.
    pub gated: bool,
    /// How the device keeps it. It is the narrowest until the checkpoint's tensors have been seen.
    pub storage: Storage,
    /// The memory of its parts, if they are blocks, whose types may differ.
    pub block_bytes: Option<usize>,
}

/// Which tensors hold a [`Part`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    /// `MODULE.weight` and, with a bias, `MODULE.bias`.
    Modules,
    /// `MODULE`, whose first axis counts the groups, and `MODULE_bias`.
    Experts,
    /// The same in MXFP4: bytes of two codes in `MODULE_blocks`, and an exponent for each 32 weights in `MODULE_scales`.
    Mxfp4Experts,
}

/// The rows of a stack that come from one module.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub module: String,
    pub outputs: usize,
}

/// Anything of a description that is loaded from the checkpoint.
pub(crate) enum WeightSpec<M = MatrixSpec, V = VectorSpec> {
    Matrix(M),
    Vector(V),
}

impl WeightSpec {
    /// What tells it from the model's other weights.
    pub fn name(&self) -> &str {
        match self {
            Self::Matrix(matrix) => matrix.name(),
            Self::Vector(vector) => &vector.name,
        }
    }

    /// The memory that it takes on a device.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Matrix(matrix) => matrix.bytes(),
            Self::Vector(vector) => Storage::F32.bytes(vector.len),
        }
    }
}

impl VectorSpec {
    pub fn new(name: String, len: usize) -> Self {
        Self::shaped(name, vec![len])
    }

    pub fn shaped(name: String, shape: Vec<usize>) -> Self {
        Self { name, len: shape.iter().product(), shape, plus_one: false, form: VectorForm::AsUsed }
    }
}

impl NormSpec {
    /// RMSNorm with the gains `MODULE.weight`.
    pub fn rms(module: &str, len: usize, epsilon: f32) -> Self {
        Self { gain: VectorSpec::new(format!("{module}.weight"), len), bias: None, epsilon }
    }

    /// LayerNorm with `MODULE.weight` and `MODULE.bias`.
    pub fn layer_norm(module: &str, len: usize, epsilon: f32) -> Self {
        Self { bias: Some(VectorSpec::new(format!("{module}.bias"), len)), ..Self::rms(module, len, epsilon) }
    }

    pub fn weights(&self) -> impl Iterator<Item = WeightSpec> {
        std::iter::once(&self.gain).chain(&self.bias).cloned().map(WeightSpec::Vector)
    }
}

impl MatrixSpec {
    /// One `torch.nn.Linear` or `Embedding`, with no bias.
    pub fn new(module: impl Into<String>, outputs: usize, inputs: usize) -> Self {
        Self::stacked([(module.into(), outputs)], inputs)
    }

    /// Several that take the same input, each with its count of outputs.
    pub fn stacked(parts: impl IntoIterator<Item = (String, usize)>, inputs: usize) -> Self {
        let parts = parts.into_iter().map(|(module, outputs)| Part { module, outputs }).collect();
        Self {
            parts,
            inputs,
            bias: false,
            transposed: false,
            layout: Layout::Modules,
            interleaved: false,
            groups: 1,
            gated: false,
            storage: Storage::Bf16,
            block_bytes: None,
        }
    }

    /// What tells it from the model's other matrices.
    pub fn name(&self) -> &str {
        &self.parts[0].module
    }

    /// Outputs by inputs, of one group. The rows of a gated matrix count both gate and up.
    pub fn shape(&self) -> Shape {
        Shape::new(self.rows() / self.groups, self.inputs)
    }

    /// Columns in the result of a matmul.
    pub fn outputs(&self) -> usize {
        if self.gated { self.shape().rows / 2 } else { self.shape().rows }
    }

    /// The memory that all its groups take on a device.
    pub fn bytes(&self) -> usize {
        self.block_bytes.unwrap_or(self.storage.bytes(self.rows().saturating_mul(self.inputs)))
    }

    /// Makes it a stack of plain rows, whose parts would have these storages on their own.
    pub fn store_rows(&mut self, storages: &[Storage]) {
        (self.layout, self.transposed, self.interleaved) = (Layout::Modules, false, false);
        self.storage = Storage::of_stack(storages.iter().copied());
        let bytes = |(part, &storage): (&Part, &Storage)| {
            let kept = if matches!(storage, Storage::Blocks(_)) { storage } else { Storage::Blocks(BlockType::Q8_0) };
            kept.bytes(part.outputs * self.inputs)
        };
        let bytes = self.parts.iter().zip(storages).map(bytes).sum();
        self.block_bytes = matches!(self.storage, Storage::Blocks(_)).then_some(bytes);
    }

    /// The shape that one of its parts has in the checkpoint. For a tensor of experts, it is that of one of them.
    pub fn stored_shape(&self, part: &Part) -> Shape {
        let outputs = if self.layout == Layout::Modules { part.outputs } else { part.outputs / self.groups };
        if self.transposed { Shape::new(self.inputs, outputs) } else { Shape::new(outputs, self.inputs) }
    }

    /// The name of the tensor that holds a part's weights.
    pub fn weight_of(&self, part: &Part) -> String {
        match self.layout {
            Layout::Modules => part.weight(),
            Layout::Experts => part.module.clone(),
            Layout::Mxfp4Experts => format!("{}_blocks", part.module),
        }
    }

    /// The name of the tensor that holds a part's bias.
    pub fn bias_of(&self, part: &Part) -> String {
        if self.layout == Layout::Modules { part.bias() } else { format!("{}_bias", part.module) }
    }

    /// The name and the stored shape of each of a part's tensors.
    pub fn tensors(&self, part: &Part) -> Vec<(String, Vec<usize>)> {
        let Shape { rows, cols } = self.stored_shape(part);
        let (weight, groups, blocks) = (self.weight_of(part), self.groups, cols / BlockType::Mxfp4.weights());
        let mut tensors = match self.layout {
            Layout::Modules => vec![(weight, vec![rows, cols])],
            Layout::Experts => vec![(weight, vec![groups, rows, cols])],
            Layout::Mxfp4Experts => {
                vec![(weight, vec![groups, rows, blocks, 16]), (part.scales(), vec![groups, rows, blocks])]
            }
        };
        let bias = if self.layout == Layout::Modules { vec![part.outputs] } else { vec![groups, self.shape().rows] };
        tensors.extend(self.bias.then(|| (self.bias_of(part), bias)));
        tensors
    }

    /// Where the checkpoint has each row of the stack, if that isn't its own place.
    pub fn stored_rows(&self) -> Option<Vec<u32>> {
        let height = self.shape().rows as u32;
        let group = |first: u32| (first..first + height).step_by(2).chain((first + 1..first + height).step_by(2));
        self.interleaved.then(|| (0..self.groups as u32).flat_map(|index| group(index * height)).collect())
    }

    pub(super) fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.outputs).sum()
    }
}

impl Part {
    pub fn weight(&self) -> String {
        format!("{}.weight", self.module)
    }

    pub fn scales(&self) -> String {
        format!("{}_scales", self.module)
    }

    pub fn bias(&self) -> String {
        format!("{}.bias", self.module)
    }
}
