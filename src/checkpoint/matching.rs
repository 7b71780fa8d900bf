//! Matching the tensors that a checkpoint has with those that its description names.

use std::collections::HashSet;

use safetensors::Dtype;

use super::description::{Description, Layout, MatrixSpec, Part};
use super::tensors::{NumberType, Tensors, is_mxfp4};
use crate::ops::Storage;
use crate::{Error, Result};

/// Constants that old versions of transformers saved beside the weights.
const BUFFERS: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

/// Checks every name, shape and type, and returns the description with its tie and its storage settled.
pub(super) fn settle(mut description: Description, tensors: &Tensors) -> Result<Description> {
    settle_tie(&mut description, tensors)?;
    description.matrices_mut().for_each(|matrix| settle_experts(matrix, tensors));
    let expected = description.tensors();
    for (name, shape) in &expected {
        let refuse = |problem: String| Err(Error::Model(format!("the weight {name:?} {problem}")));
        let Some((dtype, stored_shape)) = tensors.type_and_shape(name) else { return refuse("is missing".into()) };
        if is_mxfp4(name) {
            if dtype != NumberType::Plain(Dtype::U8) {
                return refuse(format!("has the type {dtype}, but MXFP4 is stored as U8"));
            }
        } else if !dtype.is_float() && !matches!(dtype, NumberType::Blocks(_)) {
            return refuse(format!("has the type {dtype}; only bf16, f16 and f32 are supported"));
        }
        if stored_shape != shape {
            return refuse(format!("has the shape {stored_shape:?}, but config.json implies {shape:?}"));
        }
    }
    // A tied model may also hold a copy of its embedding.
    let output = description.output.parts[0].weight();
    let known = expected.iter().map(|(name, _)| name).chain([&output]);
    refuse_unexpected(&known.map(|name| tensors.stored_name(name)).collect(), tensors)?;

    // The released bits of a float checkpoint: one f16 or f32 matrix makes every operand f32.
    let is_wide =
        |name: String| matches!(tensors.type_and_shape(&name), Some((NumberType::Plain(Dtype::F16 | Dtype::F32), _)));
    if description.matrices_mut().any(|matrix| matrix.parts.iter().any(|part| is_wide(matrix.weight_of(part)))) {
        description.widen();
    }
    Ok(description)
}

/// A tied model stores its matrix under either name, or under both. If the copies differ, transformers uses both.
fn settle_tie(description: &mut Description, tensors: &Tensors) -> Result<()> {
    let [embedding, output] = [&description.embedding, &description.output].map(|matrix| matrix.parts[0].weight());
    if description.tied && tensors.has(&output) {
        if tensors.has(&embedding) {
            description.tied = tensors.are_equal(&embedding, &output)?;
        } else {
            description.embedding = description.output.clone();
        }
    }
    Ok(())
}

/// Some checkpoints have a module for each expert where others of their family have one tensor for all. And
/// experts that were in MXFP4 come back from training as floats.
fn settle_experts(matrix: &mut MatrixSpec, tensors: &Tensors) {
    let has_codes = tensors.has(&matrix.weight_of(&matrix.parts[0]));
    if matrix.layout == Layout::Mxfp4Experts && !has_codes && tensors.has(matrix.name()) {
        (matrix.layout, matrix.storage, matrix.transposed) = (Layout::Experts, Storage::Bf16, true);
    }
    let Some((experts, _)) = matrix.name().rsplit_once('.').filter(|_| matrix.layout == Layout::Experts) else {
        return;
    };
    if !tensors.has(matrix.name()) && tensors.has(&format!("{experts}.0.down_proj.weight")) {
        let names: &[&str] = if matrix.gated { &["gate_proj", "up_proj"] } else { &["down_proj"] };
        let modules =
            (0..matrix.groups).flat_map(|expert| names.iter().map(move |name| format!("{experts}.{expert}.{name}")));
        matrix.parts = modules.map(|module| Part { module, outputs: matrix.outputs() }).collect();
        (matrix.layout, matrix.transposed, matrix.interleaved) = (Layout::Modules, false, false);
    }
}

/// An unused tensor inside the decoder, or an adapter's, means that the model is not the one that config.json describes.
/// One in a module of its own, such as a value head left from training, takes no part in making logits.
fn refuse_unexpected(known: &HashSet<&str>, tensors: &Tensors) -> Result<()> {
    let decoder: HashSet<&str> = known.iter().map(|name| top_module(name)).collect();
    for name in tensors.stored_names() {
        let is_accounted_for = known.contains(name) || BUFFERS.iter().any(|suffix| name.ends_with(suffix));
        if !is_accounted_for && (decoder.contains(top_module(name)) || name.contains(".lora_")) {
            return Err(Error::Model(format!("the weight {name:?} is unexpected: config.json has no use for it")));
        }
    }
    Ok(())
}

fn top_module(name: &str) -> &str {
    name.split_once('.').map_or(name, |(module, _)| module)
}
