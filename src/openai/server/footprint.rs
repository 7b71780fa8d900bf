//! Estimates of the memory that parsing takes, so that it can be charged before it is used.

use serde_json::Value;

use crate::receipt::Parameters;
use crate::request::json::Scanner;
use crate::text::Constraint;

/// The most that the tokenizer takes for each byte of a text.
const TOKENIZER_BYTES: usize = 50;
/// What a matcher takes, with its masks and its lexer's first states, and for each byte of its schema or grammar.
const CONSTRAINT_BYTES: usize = 512 << 10;
const COMPILED_BYTES: usize = 100;
/// A list that grows has up to as much room again.
const VALUE_BYTES: usize = 2 * size_of::<Value>();
/// The least that a list or an object allocates, which is room for four entries.
const CONTAINER_BYTES: usize = 5 * size_of::<Value>();

/// For this JSON as a [`Value`]. It can be hundreds of times the JSON's length.
pub(super) fn of_json(json: &[u8]) -> usize {
    let mut scanner = Scanner::default();
    let bytes = json.iter().map(|&byte| match (scanner.is_outside_strings(byte), byte) {
        (true, b'[' | b'{') => CONTAINER_BYTES,
        (true, b',' | b':') => VALUE_BYTES,
        _ => 1,
    });
    bytes.sum()
}

/// For one copy, or for a sampler that is made from them. Lists of tokens take several times their JSON's length.
pub(super) fn of_parameters(parameters: &Parameters) -> usize {
    4 * serde_json::to_vec(parameters).expect("parameters are plain data").len()
}

/// For a compiled constraint, or for the copy that follows one output.
pub(super) fn of_constraint(constraint: &Constraint) -> usize {
    CONSTRAINT_BYTES + COMPILED_BYTES * constraint.size()
}

/// The bytes, a text in which each may have become U+FFFD, and a copy of that.
pub(super) fn of_detokenizing(token_bytes: usize) -> usize {
    8 * token_bytes
}

pub(super) fn of_tokenizing(text_bytes: usize) -> usize {
    text_bytes * TOKENIZER_BYTES
}
