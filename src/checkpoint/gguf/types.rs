//! The numbers by which a GGUF names the types of its tensors.

use safetensors::Dtype;

use crate::checkpoint::tensors::NumberType;
use crate::ops::BlockType;

const FLOATS: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::BF16];

/// Each of ggml's types at its number. Those that ggml has dropped are empty.
const NAMES: [&str; 44] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64",
    "F64", "IQ1_M", "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0",
    "Q2_0", "F8_E4M3",
];

/// The type with this number, or else the end of a sentence that refuses it.
pub(super) fn of_id(id: u32) -> Result<NumberType, String> {
    let name =
        NAMES.get(id as usize).filter(|name| !name.is_empty()).map_or_else(|| id.to_string(), |&name| name.into());
    let supported = || FLOATS.into_iter().map(NumberType::Plain).chain(BlockType::ALL.map(NumberType::Blocks));
    supported().find(|known| known.to_string() == name).ok_or_else(|| {
        let names: Vec<_> = supported().map(|known| known.to_string()).collect();
        format!("of the type {name}, which is not supported; these are: {}", names.join(", "))
    })
}
