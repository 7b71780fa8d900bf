//! The kernels that serve a cache, and how they lay out its keys and values and their queries.

use crate::cuda::view::View;
use crate::cuda::{Cuda, WARP};
use crate::numerics::{Numerics, Operand};
use crate::ops::{Attention, PAGE, PoolShape};

/// Longer heads of floats have kernels of their own.
const USUAL_HEAD_DIM: usize = 256;

pub(super) struct Kernels {
    pub prepare: &'static str,
    pub prefill: &'static str,
    pub decode: &'static str,
    /// With the threads that one query takes.
    pub merge: (&'static str, usize),
}

/// One layer of a cache. Its `cols` is the padded head. A row is a key or a value; in `int8`, one head of a page.
pub fn cache_layer(shape: PoolShape) -> View {
    let heads = shape.pages * shape.kv_heads;
    if shape.operand != Operand::Int8 {
        return View::dense(heads * 2 * PAGE, shape.width(), shape.operand);
    }
    let mut layer = View::plain(heads, shape.head_page_bytes() / size_of::<f32>());
    layer.cols = shape.width();
    layer
}

/// Room for `count` prepared query heads. Integers are followed by their scale.
pub(super) fn prepared_queries(count: usize, shape: PoolShape) -> View {
    match shape.operand {
        Operand::Int8 => View::plain(count, shape.width() / size_of::<f32>() + 1),
        Operand::Bf16 | Operand::F32 => View::dense(count, shape.width(), shape.operand),
    }
}

impl Cuda {
    pub(super) fn attention_kernels(&self, attention: Attention, shape: PoolShape) -> Kernels {
        let (head_dim, has_cap) = (shape.head_dim, attention.soft_cap.is_some());
        let is_long = head_dim > USUAL_HEAD_DIM;
        let [prefill, decode] = match (self.numerics, shape.operand) {
            (Numerics::Portable, Operand::Bf16) if is_long => ["attend_long_bf16"; 2],
            (Numerics::Portable, Operand::F32) if is_long => ["attend_long_f32"; 2],
            (Numerics::Portable, Operand::Bf16) => ["prefill_bf16", "decode_bf16"],
            (Numerics::Portable, Operand::F32) => ["prefill_f32", "decode_f32"],
            (Numerics::Hopper | Numerics::Ampere, Operand::Bf16) => match head_dim {
                _ if is_long || has_cap => ["decode_mma_512"; 2],
                ..=64 => ["prefill_mma_64", "decode_mma_64"],
                65..=128 => ["prefill_mma_128", "decode_mma_128"],
                129.. if self.card.is_hopper() => ["prefill_mma_256", "decode_mma_256"],
                129.. => ["decode_mma_256_lean"; 2],
            },
            (Numerics::Int8, Operand::Int8) => match head_dim {
                _ if is_long || has_cap => ["decode_imma_512"; 2],
                ..=64 => ["prefill_imma_64", "decode_imma_64"],
                65..=128 => ["prefill_imma_128", "decode_imma_128"],
                129.. => ["prefill_imma_256", "decode_imma_256"],
            },
            (Numerics::Hopper | Numerics::Ampere, Operand::F32) | (Numerics::Int8, _) | (_, Operand::Int8) => {
                unreachable!("`Device` refuses such a cache")
            }
        };
        if shape.operand == Operand::Int8 {
            let prepare = if head_dim > 128 { "prepare_long_integer_heads" } else { "prepare_integer_heads" };
            return Kernels { prepare, prefill, decode, merge: ("merge_integer_spans", WARP) };
        }
        let prepare = if is_long { "prepare_long_heads" } else { "prepare_heads" };
        let prefill = self.wgmma_prefill(head_dim).filter(|_| !has_cap).unwrap_or(prefill);
        Kernels { prepare, prefill, decode, merge: ("merge_spans", head_dim) }
    }
}
