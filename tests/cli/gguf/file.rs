//! Writes GGUFs of a tiny Llama with seeded weights.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// Each type's name and number, the weights and the bytes in a block, and where a block has its f16 scales.
pub const TYPES: [(&str, u32, usize, usize, &[usize]); 16] = [
    ("F32", 0, 1, 4, &[]),
    ("F16", 1, 1, 2, &[]),
    ("BF16", 30, 1, 2, &[]),
    ("Q8_0", 8, 32, 34, &[0]),
    ("Q4_0", 2, 32, 18, &[0]),
    ("Q4_1", 3, 32, 20, &[0, 2]),
    ("Q5_0", 6, 32, 22, &[0]),
    ("Q5_1", 7, 32, 24, &[0, 2]),
    ("Q2_K", 10, 256, 84, &[80, 82]),
    ("Q3_K", 11, 256, 110, &[108]),
    ("Q4_K", 12, 256, 144, &[0, 2]),
    ("Q5_K", 13, 256, 176, &[0, 2]),
    ("Q6_K", 14, 256, 210, &[208]),
    ("IQ4_NL", 20, 32, 18, &[0]),
    ("IQ4_XS", 23, 256, 136, &[0]),
    ("MXFP4", 39, 32, 17, &[]),
];

#[derive(Clone)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub type_id: u32,
    pub data: Vec<u8>,
}

#[derive(Clone)]
pub struct Gguf {
    /// An object. An integer is written as an i32 or an i64, and another number as an f32.
    pub metadata: Value,
    pub tensors: BTreeMap<String, Tensor>,
}

pub fn seeded_bytes(seed: &str, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

impl Tensor {
    /// Small numbers of either sign.
    pub fn seeded(seed: &str, type_name: &str, shape: &[usize]) -> Self {
        let &(_, type_id, weights, bytes, scales) = TYPES.iter().find(|known| known.0 == type_name).unwrap();
        let mut data = seeded_bytes(seed, shape.iter().product::<usize>() / weights * bytes);
        for block in data.chunks_mut(bytes) {
            let mut set_exponent = |byte: usize, high_bits: u8| block[byte] = block[byte] & 0x80 | high_bits;
            scales.iter().for_each(|scale| set_exponent(scale + 1, if weights == 32 { 0x18 } else { 0x04 }));
            match type_name {
                "F32" | "BF16" => set_exponent(bytes - 1, 0x3d),
                "F16" => set_exponent(1, 0x2c),
                "MXFP4" => block[0] = 120 + block[0] % 3,
                _ => {}
            }
        }
        Self { shape: shape.into(), type_id, data }
    }

    pub fn of_f32(values: &[f32]) -> Self {
        Self { shape: vec![values.len()], type_id: 0, data: bytemuck::cast_slice(values).into() }
    }
}

impl Gguf {
    /// Two layers, whose matrices take these types in turn. The vocabulary is SentencePiece's.
    pub fn llama(types: &[&str]) -> Self {
        let bytes = (0..256).map(|byte| (format!("<0x{byte:02X}>"), 6));
        let others = [("<|im_end|>", 1), ("<tool>", 4), ("▁", 1), ("H", 1), ("i", 1), ("Hi", 1), ("▁Hi", 1), ("▁H", 1)];
        let named = |(text, kind): (&str, i32)| (text.to_owned(), kind);
        let (tokens, kinds): (Vec<_>, Vec<_>) = [("<unk>", 2), ("<s>", 3), ("</s>", 3)]
            .map(named)
            .into_iter()
            .chain(bytes)
            .chain(others.map(named))
            .unzip();
        let vocabulary = tokens.len();
        let metadata = json!({
            "general.architecture": "llama", "llama.block_count": 2, "llama.context_length": 256,
            "llama.embedding_length": 256, "llama.feed_forward_length": 256, "llama.attention.head_count": 4,
            "llama.attention.head_count_kv": 2, "llama.attention.layer_norm_rms_epsilon": 1e-5, "llama.rope.freq_base": 1e4,
            "tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds,
            "tokenizer.ggml.scores": (0..vocabulary).map(|id| -(id as f32)).collect::<Vec<_>>(),
            "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
        });
        let (mut matrices, mut norms) = (vec![("token_embd".to_owned(), vocabulary)], vec!["output_norm".to_owned()]);
        for layer in 0..2 {
            let names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
            matrices.extend(
                names.map(|name| format!("blk.{layer}.{name}")).into_iter().zip([256, 128, 128, 256, 256, 256, 256]),
            );
            norms.extend(["attn_norm", "ffn_norm"].map(|name| format!("blk.{layer}.{name}")));
        }
        let matrices = matrices.iter().zip(types.iter().cycle());
        let matrices = matrices.map(|((name, rows), kind)| (name, Tensor::seeded(name, kind, &[*rows, 256])));
        let tensors = matrices.chain(norms.iter().map(|name| (name, Tensor::of_f32(&[1.0; 256]))));
        Self { metadata, tensors: tensors.map(|(name, tensor)| (format!("{name}.weight"), tensor)).collect() }
    }

    /// Sets these keys. A null removes one.
    pub fn with(mut self, changes: Value) -> Self {
        self.metadata.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self
    }

    /// The names and the bytes of its parts, as llama.cpp splits a model.
    pub fn split(&self, stem: &str, count: usize) -> Vec<(String, Vec<u8>)> {
        let part = |index: usize| {
            let metadata = if index == 0 { self.metadata.clone() } else { json!({}) };
            let tensors = self.tensors.clone().into_iter().skip(index).step_by(count).collect();
            let part = Self { metadata, tensors }.with(json!({"split.no": index, "split.count": count}));
            (format!("{stem}-{:05}-of-{count:05}.gguf", index + 1), part.bytes())
        };
        (0..count).map(part).collect()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let data = self.tensors.values().map(|tensor| padded(tensor.data.clone()));
        [self.header()].into_iter().chain(data).collect::<Vec<_>>().concat()
    }

    pub fn header(&self) -> Vec<u8> {
        let word = |number: usize| (number as u64).to_le_bytes();
        let keys: Vec<_> = self.metadata.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()).collect();
        let mut out = [b"GGUF\x03\0\0\0".as_slice(), &word(self.tensors.len()), &word(keys.len())].concat();
        for (key, value) in keys {
            let (type_id, bytes) = encode(value);
            out.extend([&string(key)[..], &type_id.to_le_bytes(), &bytes].concat());
        }
        let mut offset = 0;
        for (name, Tensor { shape, type_id, data }) in &self.tensors {
            out.extend(string(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
            out.extend(
                shape.iter().rev().flat_map(|&size| word(size)).chain(type_id.to_le_bytes()).chain(word(offset)),
            );
            offset += data.len().next_multiple_of(32);
        }
        padded(out)
    }
}

fn padded(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    bytes
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::Number(number) => match number.as_i64().map(|wide| i32::try_from(wide).map_err(|_| wide)) {
            Some(Ok(narrow)) => (5, narrow.to_le_bytes().into()),
            Some(Err(wide)) => (11, wide.to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
        Value::Array(list) => {
            let (types, elements): (Vec<u32>, Vec<_>) = list.iter().map(encode).unzip();
            let (element_type, count) = (types.first().unwrap_or(&5), list.len() as u64);
            (9, [&element_type.to_le_bytes()[..], &count.to_le_bytes(), &elements.concat()].concat())
        }
        other => (8, string(other.as_str().unwrap_or_default())),
    }
}
