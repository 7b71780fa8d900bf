//! A GGUF's list of tokens, with the kinds and the end tokens that llama.cpp reads into it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::checkpoint::Gguf;
use crate::ops::MAX_VOCABULARY;

/// A GGUF keeps only one or two of a model's end tokens, so llama.cpp knows the others by their text.
const END_TEXTS: [&str; 18] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "[EOT]",
    "<｜end▁of▁sentence｜>",
];
/// The same for the tokens that end a file in a code model's output.
const FILE_END_TEXTS: [&str; 6] =
    ["<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<|fim_repo|>", "<reponame>", "<|file_sep|>"];
/// Markers for filling in the middle, which are control tokens whatever the file says.
const INFILLING_TEXTS: [&str; 12] = [
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<fim_prefix>",
    "<fim_suffix>",
    "<fim_middle>",
    "▁<PRE>",
    "▁<SUF>",
    "▁<MID>",
    "<｜fim▁begin｜>",
    "<｜fim▁hole｜>",
    "<｜fim▁end｜>",
];
/// The longest token that is looked for before a text is split. Each length costs a pass over the text.
const MAX_MARKER_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Normal,
    /// It is found in a text before the text is split, and adds nothing to an output.
    Control,
    /// It is found in the same way, and is written as it is.
    UserDefined,
    /// Such as `<0x0A>`.
    Byte,
    /// It only pads the vocabulary.
    Unused,
}

/// Part of a text: a token that was found whole, or what is left to split.
#[derive(Clone)]
pub(super) struct Fragment {
    pub range: Range<usize>,
    pub token: Option<u32>,
}

pub(super) struct Tokens {
    texts: Vec<Arc<[u8]>>,
    kinds: Vec<Kind>,
    ids: HashMap<Arc<[u8]>, u32>,
    /// Each length that a control or user-defined token has, with the first bytes of those tokens.
    markers: BTreeMap<Reverse<usize>, [bool; 256]>,
    /// Whether a marker swallows the white space after it, as Phi-3's do.
    pub markers_strip: bool,
    pub end_tokens: Vec<u32>,
}

impl Tokens {
    /// `end` is the file's `eos` token.
    pub fn read(gguf: &Gguf, end: Option<u32>) -> Result<Self> {
        let metadata = gguf.metadata();
        let texts: Vec<Arc<[u8]>> =
            gguf.strings("tokenizer.ggml.tokens")?.take(MAX_VOCABULARY + 1).map(Arc::from).collect();
        if texts.len() > MAX_VOCABULARY {
            return Err(metadata.error(format_args!("there may be at most {MAX_VOCABULARY} tokens")));
        }
        let kind = |(text, number): (&Arc<[u8]>, f32)| match number as i32 {
            _ if text.is_empty() => Kind::Unused,
            1 => Kind::Normal,
            2 | 3 => Kind::Control,
            4 => Kind::UserDefined,
            6 => Kind::Byte,
            _ => Kind::Unused,
        };
        let kinds = texts.iter().zip(gguf.numbers("tokenizer.ggml.token_type", texts.len(), 1.0)?).map(kind).collect();
        let name = metadata.or("general.name", String::new())?.to_lowercase();
        let mut tokens = Self {
            ids: texts.iter().cloned().zip(0..).collect(),
            texts,
            kinds,
            markers: BTreeMap::new(),
            markers_strip: name.contains("phi-3") || name.contains("phi3"),
            end_tokens: Vec::new(),
        };
        let stated = [end, metadata.get("tokenizer.ggml.eot_token_id")?, metadata.get("tokenizer.ggml.eom_token_id")?];
        tokens.settle_known_texts(stated.into_iter().flatten());
        for (text, _) in tokens.texts.iter().zip(&tokens.kinds).filter(|(_, kind)| kind.is_marker()) {
            if text.len() > MAX_MARKER_BYTES {
                return Err(metadata.error(format_args!("a special token has more than {MAX_MARKER_BYTES} bytes")));
            }
            tokens.markers.entry(Reverse(text.len())).or_insert([false; 256])[usize::from(text[0])] = true;
        }
        Ok(tokens)
    }

    fn settle_known_texts(&mut self, stated_ends: impl Iterator<Item = u32>) {
        let id = |text: &str| self.ids.get(text.as_bytes()).copied();
        let all = |texts: &[&str]| texts.iter().copied().filter_map(id).collect::<Vec<_>>();
        let mut ends = [all(&END_TEXTS), all(&FILE_END_TEXTS)].concat();
        for &control in ends.iter().chain(&all(&INFILLING_TEXTS)) {
            self.kinds[control as usize] = Kind::Control;
        }
        ends.extend(stated_ends.filter(|&id| (id as usize) < self.texts.len()));
        // In gpt-oss's format, <|end|> closes one message of an answer that goes on.
        if id("<|return|>").and(id("<|call|>")).is_some() {
            ends.retain(|&end| Some(end) != id("<|end|>"));
        }
        // To Gemma 4, </s> is a tag of HTML.
        if let Some(tag) = id("<|tool_response>").and(id("</s>")) {
            ends.retain(|&end| end != tag);
            self.kinds[tag as usize] = Kind::Normal;
        }
        ends.sort_unstable();
        ends.dedup();
        self.end_tokens = ends;
    }

    pub fn len(&self) -> usize {
        self.texts.len()
    }

    pub fn id(&self, text: &[u8]) -> Option<u32> {
        self.ids.get(text).copied()
    }

    pub fn get(&self, id: u32) -> Option<(&[u8], Kind)> {
        Some((self.texts.get(id as usize)?, self.kinds[id as usize]))
    }

    /// Cuts a text at its control and user-defined tokens. Where two overlap, the longer is taken.
    pub fn fragments(&self, text: &str) -> Vec<Fragment> {
        let mut fragments = vec![Fragment { range: 0..text.len(), token: None }];
        for (&Reverse(length), first_bytes) in &self.markers {
            for fragment in std::mem::take(&mut fragments) {
                match fragment.token {
                    Some(_) => fragments.push(fragment),
                    None => self.cut(text, fragment.range, length, first_bytes, &mut fragments),
                }
            }
        }
        fragments.retain(|fragment| !fragment.range.is_empty());
        fragments
    }

    /// Cuts `text[rest]` at each marker of one length.
    fn cut(
        &self,
        text: &str,
        mut rest: Range<usize>,
        length: usize,
        first_bytes: &[bool; 256],
        out: &mut Vec<Fragment>,
    ) {
        let marker_at = |start: usize| {
            let candidate =
                first_bytes[usize::from(text.as_bytes()[start])].then(|| text.get(start..start + length))??;
            self.id(candidate.as_bytes()).filter(|&id| self.kinds[id as usize].is_marker()).map(|id| (start, id))
        };
        while let Some((start, id)) = (rest.start..(rest.end + 1).saturating_sub(length)).find_map(marker_at) {
            out.extend((rest.start < start).then_some(Fragment { range: rest.start..start, token: None }));
            rest.start = start + length;
            out.push(Fragment { range: start..rest.start, token: Some(id) });
            if self.markers_strip && !["<unk>", "<s>", "<|endoftext|>"].contains(&&text[start..rest.start]) {
                rest.start =
                    rest.end - text[rest.clone()].trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']).len();
            }
        }
        out.extend((!rest.is_empty()).then_some(Fragment { range: rest, token: None }));
    }
}

impl Kind {
    fn is_marker(self) -> bool {
        matches!(self, Self::Control | Self::UserDefined)
    }
}
