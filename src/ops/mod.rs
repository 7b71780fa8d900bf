//! What the ops work on: tensors, weights, batches, the cache and sampling settings, and the trait of a back end.

pub(crate) mod array;
mod attention;
mod backend;
mod blocks;
mod cache;
mod coding;
mod delta_net;
mod rescale;
mod sampling;
pub(crate) mod strided;
mod tensor;
mod token_mask;
mod weights;

pub(crate) use attention::Columns;
pub use attention::{Attention, Batch, HeadNorms, KvSource, NormScope, Sequence};
pub(crate) use backend::{Backend, Opaque, Reading, Repeated, SharedTask};
pub use backend::{Epilogue, Experts, Norm, Reduction, Softmax};
pub use blocks::BlockType;
pub use cache::{CacheShape, KvCache, KvShape, MAX_HEAD_DIM, PAGE};
pub(crate) use cache::{Pool, PoolShape};
pub(crate) use coding::{Coding, Decoded, Levels, SUB_BLOCK, ScaleType};
pub(crate) use delta_net::HeadColumns;
#[cfg(feature = "cuda")]
pub(crate) use delta_net::Place;
pub use delta_net::{
    DeltaNet, DeltaNetLayout, DeltaNetShape, MAX_DELTA_NET_DIM, MAX_TAPS, Recurrence, Recurrences, Save,
};
pub use rescale::{Gate, GateForm, Rescale};
pub(crate) use sampling::WEIGHT_ONE;
#[cfg(feature = "engine")]
pub(crate) use sampling::check_tokens;
pub use sampling::{Adjustment, Draw, MAX_VOCABULARY, Outcome, Pick, Processed, Readout, Sampler, Sampling};
pub(crate) use tensor::Data;
pub use tensor::{Format, Indices, Shape, Tensor};
pub use token_mask::TokenMask;
pub use weights::{Elements, Matrix, Storage, Unpacked, Weights, WeightsSource};
