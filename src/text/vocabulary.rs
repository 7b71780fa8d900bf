//! tokenizer.json at work: text to ids, and ids to bytes.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use serde_json::Value;
use tokenizers::decoders::Decoder;
use tokenizers::{DecodeOptions, EncodeOptions};

use super::constraint::Trie;
use crate::checkpoint::{self, Checkpoint, TOKENIZER};
use crate::ops::MAX_VOCABULARY;
use crate::{Error, Result};

/// Tokenizing takes up to 50 times a text's memory, so a text that no real tokens could fit in the context is refused.
const BYTES_PER_POSITION: usize = 64;
const LEAST_LIMIT: usize = 4 << 20;
const MOST_LIMIT: usize = 16 << 20;

pub(crate) struct Vocabulary {
    pub(super) inner: tokenizers::Tokenizer,
    spelling: Spelling,
    /// The longest text that is tokenized.
    max_bytes: usize,
    /// Whether a special token in a prompt is tokenized as ordinary text.
    pub(super) splits_special_tokens: bool,
    /// Set if a token's offset leaves out its leading spaces.
    pub(super) trimming: Option<Trimming>,
    pub(super) infilling: Option<Infilling>,
    /// Built for the first constraint.
    pub(super) trie: OnceLock<Result<Arc<Trie>>>,
}

/// Code Llama's way to ask for the text that belongs in a gap.
pub(super) struct Infilling {
    /// What marks the gap in a prompt.
    pub gap: String,
    /// The tokens that open the text before the gap, the text after it, and the answer.
    pub markers: [u32; 3],
}

/// How the vocabulary writes bytes.
enum Spelling {
    /// Each byte is one printable character.
    ByteLevel(HashMap<char, u8>),
    /// A space is `▁`, and a byte that has no token of its own is like `<0x0A>`.
    SentencePiece,
}

/// A `ByteLevel` post-processor with `trim_offsets`.
#[derive(Clone, Copy)]
pub(super) struct Trimming {
    /// Whether one space at the start of the text stays in its token.
    pub keeps_first_space: bool,
}

/// Parses the text of tokenizer.json.
pub(crate) fn parse(text: &str) -> Result<Value> {
    let file = Value::Object(serde_json::from_str(text).map_err(|error| damaged(error.into()))?);
    // The tokenizer's tables are as long as its largest id.
    let vocabulary = file["model"]["vocab"].as_object().into_iter().flat_map(|vocabulary| vocabulary.values());
    let added = file["added_tokens"].as_array().into_iter().flatten().map(|token| &token["id"]);
    match vocabulary.chain(added).find(|id| id.as_f64().is_some_and(|id| id >= MAX_VOCABULARY as f64)) {
        Some(id) => Err(Error::Model(format!("{TOKENIZER}: token ids must be below {MAX_VOCABULARY}, not {id}"))),
        None => Ok(file),
    }
}

fn damaged(error: tokenizers::Error) -> Error {
    Error::Model(format!("{TOKENIZER} is damaged or unsupported: {error}"))
}

impl Vocabulary {
    /// `file` is from [`parse`], with whatever the other files change in it.
    pub fn new(mut file: Value, checkpoint: &Checkpoint) -> Result<Self> {
        let trimming = Trimming::of(&file["post_processor"]);
        tokenizers::canonicalize_value(&mut file).map_err(|error| damaged(error.into()))?;
        let text = file.to_string();
        // The parsed file is ten times the size of the text, and the tokenizer's tables are about to be built.
        drop(file);
        let inner = tokenizers::from_json(&text).map_err(damaged)?;
        let spelling = inner.get_decoder().and_then(Spelling::of).ok_or_else(|| {
            Error::Model(format!("{TOKENIZER}: only byte-level and SentencePiece decoders are supported"))
        })?;
        let max_bytes = (checkpoint.config().context * BYTES_PER_POSITION).clamp(LEAST_LIMIT, MOST_LIMIT);
        Ok(Self {
            inner,
            spelling,
            max_bytes,
            splits_special_tokens: false,
            trimming,
            infilling: None,
            trie: OnceLock::new(),
        })
    }

    /// One more than the highest id.
    pub(super) fn len(&self) -> u32 {
        self.inner.get_vocab(true).map(|(_, id)| id + 1).max().unwrap_or(0)
    }

    /// With `framed`, the ids include those that the tokenizer puts around every text, such as a start token.
    pub(super) fn ids(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        let most = self.max_bytes;
        if text.len() > most {
            return Err(Error::Request(format!("the prompt has {} bytes; the most is {most}", text.len())));
        }
        let Some(Infilling { gap, markers: [prefix, suffix, middle] }) = &self.infilling else {
            return self.plain_ids(text, framed);
        };
        match text.splitn(3, gap).collect::<Vec<_>>()[..] {
            [whole] | [whole, ""] => self.plain_ids(whole, framed),
            [before, after] => {
                let (before, after) = (self.plain_ids(&format!(" {before}"), false)?, self.plain_ids(after, false)?);
                Ok([self.plain_ids("", framed)?, vec![*prefix], before, vec![*suffix], after, vec![*middle]].concat())
            }
            _ => Err(Error::Request(format!("the prompt may have only one {gap}"))),
        }
    }

    fn plain_ids(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        // Some tokenizer.json files still hold the padding and truncation that they were trained with.
        let options = EncodeOptions::default()
            .with_add_special_tokens(framed)
            .with_encode_special_tokens(self.splits_special_tokens)
            .without_padding()
            .without_truncation();
        let encodings = self.inner.encode(text, &options).wait().map_err(untokenizable)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The bytes of a token, special or not.
    pub(super) fn token_bytes(&self, id: u32) -> Vec<u8> {
        self.bytes(id, &DecodeOptions::keep_specials())
    }

    /// The bytes of a token, or none for a special one.
    pub(super) fn output_bytes(&self, id: u32) -> Vec<u8> {
        self.bytes(id, &DecodeOptions::default())
    }

    /// [`output_bytes`](Self::output_bytes) at the start of a text, where a SentencePiece decoder may drop a space.
    pub(super) fn opening_bytes(&self, id: u32) -> Vec<u8> {
        let bytes = self.output_bytes(id);
        match self.spelling {
            Spelling::SentencePiece if bytes.starts_with(b" ") => {
                self.inner.decode(&[id], &DecodeOptions::default()).map_or(bytes, String::into_bytes)
            }
            _ => bytes,
        }
    }

    fn bytes(&self, id: u32, options: &DecodeOptions) -> Vec<u8> {
        let token = self.inner.decode_tokens(&[id], options).pop().unwrap_or_default();
        match &self.spelling {
            // An added token is written as it is, and may be outside the alphabet.
            Spelling::ByteLevel(alphabet) => {
                token.chars().map(|c| alphabet.get(&c).copied()).collect::<Option<_>>().unwrap_or_else(|| token.into())
            }
            Spelling::SentencePiece => {
                let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                let byte = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok());
                byte.map_or_else(|| token.replace('▁', " ").into(), |byte| vec![byte])
            }
        }
    }

    /// A character of normalised text as [`token_bytes`](Self::token_bytes) gives it back.
    pub(super) fn spell(&self, character: char) -> char {
        match self.spelling {
            Spelling::SentencePiece if character == '▁' => ' ',
            _ => character,
        }
    }
}

pub(super) fn untokenizable(error: tokenizers::Error) -> Error {
    Error::Request(format!("the prompt can't be tokenized: {error}"))
}

impl Spelling {
    fn of(decoder: &Decoder) -> Option<Self> {
        match decoder {
            Decoder::ByteLevel(_) => Some(Self::ByteLevel(checkpoint::byte_alphabet().zip(0..=u8::MAX).collect())),
            Decoder::Metaspace(_) | Decoder::ByteFallback(_) => Some(Self::SentencePiece),
            Decoder::Sequence(members) => members.iter().find_map(Self::of),
            _ => None,
        }
    }
}

impl Trimming {
    fn of(processor: &Value) -> Option<Self> {
        match processor["processors"].as_array() {
            Some(members) => members.iter().find_map(Self::of),
            None if processor["trim_offsets"] == true => {
                Some(Self { keeps_first_space: processor["add_prefix_space"] == true })
            }
            None => None,
        }
    }
}
