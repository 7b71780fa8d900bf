//! The tokenizer and the chat templates in a GGUF's metadata. Text gets the ids that llama.cpp gives it.

mod merging;
mod tokens;
mod vocabulary;
mod words;

use std::collections::BTreeMap;

pub(super) use self::vocabulary::word_rule;
use self::vocabulary::{GgufVocabulary, special_id};
use super::Parts;
use super::chat::ChatTemplates;
use crate::Result;
use crate::checkpoint::{self, Checkpoint, Gguf};

const TEMPLATE: &str = "tokenizer.chat_template";

/// Each special token's name in a template, and in the metadata. The format does spell it `seperator`.
const SPECIAL_TOKENS: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("mask_token", "mask"),
];

pub(super) fn parts(gguf: &Gguf, checkpoint: &Checkpoint) -> Result<Parts> {
    let (metadata, vocabulary) = (gguf.metadata(), GgufVocabulary::new(gguf, checkpoint)?);
    let tokens = &vocabulary.tokens;
    let mut special_tokens = BTreeMap::new();
    for (name, key) in SPECIAL_TOKENS {
        if let Some((text, _)) = special_id(gguf, key)?.and_then(|id| tokens.get(id)) {
            special_tokens.insert(name.to_owned(), String::from_utf8_lossy(text).into_owned());
        }
    }
    let mut templates = Vec::new();
    for key in metadata.keys() {
        let name = if key == TEMPLATE { Some("default") } else { key.strip_prefix("tokenizer.chat_template.") };
        if let Some(name) = name {
            templates.push((name.to_owned(), metadata.or(key, String::new())?));
        }
    }
    Ok(Parts {
        digest: checkpoint::digest_of(&format!("{} {}", gguf.digest("tokenizer.ggml."), tokens.markers_strip)),
        start_token: special_tokens.get("bos_token").cloned(),
        chat_format: ChatTemplates::new(templates, special_tokens).map(|templates| Box::new(templates) as _),
        end_tokens: tokens
            .end_tokens
            .iter()
            .copied()
            .filter(|&id| (id as usize) < checkpoint.config().vocabulary)
            .collect(),
        stops_see_special_tokens: true,
        vocabulary: Box::new(vocabulary),
    })
}
