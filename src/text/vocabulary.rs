//! tokenizer.json at work: text to ids, and ids to bytes.

use std::collections::HashMap;

use serde_json::Value;
use tokenizers::decoders::Decoder;
use tokenizers::{DecodeOptions, EncodeOptions};

use super::lexicon::{Lexicon, SizeLimit};
use super::offsets;
use crate::checkpoint::{self, Checkpoint, TOKENIZER};
use crate::ops::MAX_VOCABULARY;
use crate::{Error, Result};

pub(crate) struct Vocabulary {
    pub(super) inner: tokenizers::Tokenizer,
    spelling: Spelling,
    limit: SizeLimit,
    /// Whether a special token in a prompt is tokenized as ordinary text.
    pub(super) splits_special_tokens: bool,
    /// Set if a token's offset leaves out its leading spaces.
    pub(super) trimming: Option<Trimming>,
    pub(super) infilling: Option<Infilling>,
}

/// Code Llama's way to ask for the text that belongs in a gap.
pub(super) struct Infilling {
    /// What marks the gap in a prompt.
    pub gap: String,
    /// The tokens that open the text before the gap, the text after it, and the answer.
    pub markers: [u32; 3],
}

/// How the vocabulary writes bytes.
pub(super) enum Spelling {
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
        let limit = SizeLimit::of(checkpoint);
        Ok(Self { inner, spelling, limit, splits_special_tokens: false, trimming, infilling: None })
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

    fn bytes(&self, id: u32, options: &DecodeOptions) -> Vec<u8> {
        self.spelling.bytes(self.inner.decode_tokens(&[id], options).pop().unwrap_or_default())
    }

    /// A character of normalised text as [`token_bytes`](Self::token_bytes) gives it back.
    pub(super) fn spell(&self, character: char) -> char {
        match self.spelling {
            Spelling::SentencePiece if character == '▁' => ' ',
            _ => character,
        }
    }
}

impl Lexicon for Vocabulary {
    fn len(&self) -> u32 {
        self.inner.get_vocab(true).map(|(_, id)| id + 1).max().unwrap_or(0)
    }

    fn ids(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        self.limit.check(text)?;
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

    fn chat_ids(&self, text: &str) -> Result<Vec<u32>> {
        // The template writes the start token itself.
        self.ids(text, false)
    }

    fn offsets(&self, text: &str, framed: bool) -> Result<Vec<usize>> {
        offsets::in_text(self, text, &self.ids(text, framed)?)
    }

    fn token_bytes(&self, id: u32) -> Vec<u8> {
        self.bytes(id, &DecodeOptions::keep_specials())
    }

    fn output_bytes(&self, id: u32) -> Vec<u8> {
        self.bytes(id, &DecodeOptions::default())
    }

    fn opening_bytes(&self, id: u32) -> Vec<u8> {
        let bytes = self.output_bytes(id);
        match self.spelling {
            Spelling::SentencePiece if bytes.starts_with(b" ") => {
                self.inner.decode(&[id], &DecodeOptions::default()).map_or(bytes, String::into_bytes)
            }
            _ => bytes,
        }
    }
}

pub(super) fn untokenizable(error: tokenizers::Error) -> Error {
    Error::Request(format!("the prompt can't be tokenized: {error}"))
}

impl Spelling {
    pub(super) fn byte_level() -> Self {
        Self::ByteLevel(checkpoint::byte_alphabet().zip(0..=u8::MAX).collect())
    }

    /// The bytes that a token's text stands for.
    pub(super) fn bytes(&self, token: String) -> Vec<u8> {
        match self {
            // An added token is written as it is, and may be outside the alphabet.
            Self::ByteLevel(alphabet) => {
                token.chars().map(|c| alphabet.get(&c).copied()).collect::<Option<_>>().unwrap_or_else(|| token.into())
            }
            Self::SentencePiece => {
                let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                let byte = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok());
                byte.map_or_else(|| token.replace('▁', " ").into(), |byte| vec![byte])
            }
        }
    }

    fn of(decoder: &Decoder) -> Option<Self> {
        match decoder {
            Decoder::ByteLevel(_) => Some(Self::byte_level()),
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
