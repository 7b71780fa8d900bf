//! Text to ids as llama.cpp does it, and ids to bytes.

use std::collections::HashMap;
use std::ops::Range;

use super::merging::Word;
use super::tokens::{Kind, Tokens};
use super::words::{Rule, Words};
use crate::Result;
use crate::checkpoint::{self, Checkpoint, Gguf};
use crate::text::lexicon::{Lexicon, SizeLimit};
use crate::text::vocabulary::Spelling;

pub(super) struct GgufVocabulary {
    pub tokens: Tokens,
    method: Method,
    /// The character for each byte, if the vocabulary is byte-level.
    alphabet: Option<Vec<char>>,
    spelling: Spelling,
    /// The tokens that go before and after every raw text.
    frame: (Option<u32>, Option<u32>),
    limit: SizeLimit,
}

enum Method {
    /// SentencePiece: two pieces are joined if they make a token, the one with the highest score first.
    Scores { scores: Vec<f32>, adds_space: bool },
    /// BPE: within a word, two pieces are joined if a merge lists them, with a space between.
    Merges { ranks: HashMap<Box<[u8]>, u32>, words: Words, takes_whole_words: bool },
}

/// The id of the special token that the metadata calls `name`, such as `bos`.
pub(super) fn special_id(gguf: &Gguf, name: &str) -> Result<Option<u32>> {
    let is_sentencepiece = gguf.metadata().value("tokenizer.ggml.model").is_some_and(|model| model == "llama");
    let usual = (0..).zip(["unknown", "bos", "eos"]).find(|usual| is_sentencepiece && usual.1 == name);
    // Some converters write -1 for a token that the model lacks.
    let stated: Option<i64> = gguf.metadata().get(&format!("tokenizer.ggml.{name}_token_id"))?;
    Ok(stated.and_then(|id| id.try_into().ok()).or(usual.map(|usual| usual.0)))
}

impl GgufVocabulary {
    pub fn new(gguf: &Gguf, checkpoint: &Checkpoint) -> Result<Self> {
        let metadata = gguf.metadata();
        let model = metadata.or("tokenizer.ggml.model", String::new())?;
        let rule = word_rule(gguf)?;
        let tokens = Tokens::read(gguf, special_id(gguf, "eos")?)?;
        let method = match rule {
            None => Method::Scores {
                scores: gguf.numbers("tokenizer.ggml.scores", tokens.len(), 0.0)?,
                adds_space: metadata.or("tokenizer.ggml.add_space_prefix", true)?,
            },
            Some(rule) => {
                let mut ranks = HashMap::with_capacity(tokens.len());
                for (merge, rank) in gguf.strings("tokenizer.ggml.merges")?.zip(0..) {
                    ranks.entry(merge.into()).or_insert(rank);
                }
                Method::Merges { ranks, words: rule.compile(), takes_whole_words: rule.takes_whole_words }
            }
        };

        let added = |name: &str, is_added: bool| match special_id(gguf, name)?.filter(|&id| tokens.get(id).is_some()) {
            None if is_added => Err(metadata.error(format_args!("tokenizer.ggml.{name}_token_id names no token"))),
            id => Ok(id.filter(|_| is_added)),
        };
        let adds_start = metadata.or("tokenizer.ggml.add_bos_token", rule.is_none_or(|rule| rule.adds_start))?;
        // The first GGUFs of Gemma 4 wrongly say that it has no start token.
        let start = added("bos", adds_start || model == "gemma4")?;
        let end = added("eos", metadata.or("tokenizer.ggml.add_eos_token", false)?)?;
        let is_byte_level = model == "gpt2";
        Ok(Self {
            tokens,
            method,
            alphabet: is_byte_level.then(|| checkpoint::byte_alphabet().collect()),
            spelling: if is_byte_level { Spelling::byte_level() } else { Spelling::SentencePiece },
            frame: (start, end),
            limit: SizeLimit::of(checkpoint),
        })
    }

    /// Gives `emit` each token of a text, with the byte at which it starts.
    fn split(&self, text: &str, framed: bool, emit: &mut dyn FnMut(u32, usize)) -> Result<()> {
        self.limit.check(text)?;
        let (start, end) = if framed { self.frame } else { (None, None) };
        start.into_iter().for_each(|id| emit(id, 0));
        let mut word = Word::default();
        for fragment in self.tokens.fragments(text) {
            match (fragment.token, &self.method) {
                (Some(id), _) => emit(id, fragment.range.start),
                (None, Method::Scores { .. }) => self.split_word(text, fragment.range, &mut word, emit),
                (None, Method::Merges { words, .. }) => {
                    words.split(text, fragment.range, &mut |range| self.split_word(text, range, &mut word, emit));
                }
            }
        }
        end.into_iter().for_each(|id| emit(id, 0));
        Ok(())
    }

    fn split_word(&self, text: &str, range: Range<usize>, word: &mut Word, emit: &mut dyn FnMut(u32, usize)) {
        let (start, text) = (range.start, &text[range]);
        match &self.alphabet {
            Some(alphabet) => word.spell(text.bytes().map(|byte| alphabet[usize::from(byte)]).enumerate()),
            None => {
                let characters = self.adds_space().then_some((0, ' ')).into_iter().chain(text.char_indices());
                word.spell(
                    characters.map(|(origin, character)| (origin, if character == ' ' { '▁' } else { character })),
                );
            }
        }
        match &self.method {
            Method::Scores { scores, .. } => {
                word.merge(&mut |pair, _| self.tokens.id(pair).map(|id| rank_of_score(scores[id as usize])));
            }
            Method::Merges { ranks, takes_whole_words, .. } => {
                // Gemma 4's merges don't lead to its tokens for runs of line ends.
                let is_whole = *takes_whole_words || (self.alphabet.is_none() && text.starts_with('\n'));
                if let Some(id) = is_whole.then(|| self.tokens.id(word.spelling().as_bytes())).flatten() {
                    return emit(id, start);
                }
                let mut merge = Vec::new();
                word.merge(&mut |pair, first| {
                    merge.clear();
                    merge.extend(pair[..first].iter().chain(b" ").chain(&pair[first..]));
                    ranks.get(&merge[..]).copied()
                });
            }
        }
        for (origin, piece) in word.pieces() {
            match self.tokens.id(piece.as_bytes()) {
                Some(id) => emit(id, start + origin),
                None => piece.bytes().filter_map(|byte| self.byte_token(byte)).for_each(|id| emit(id, start + origin)),
            }
        }
    }

    /// The token for one byte of a piece that has none. As in llama.cpp and transformers, a byte without one is dropped.
    fn byte_token(&self, byte: u8) -> Option<u32> {
        let named = self.alphabet.is_none().then(|| self.tokens.id(format!("<0x{byte:02X}>").as_bytes()));
        named.flatten().or_else(|| self.tokens.id(&[byte]))
    }

    fn adds_space(&self) -> bool {
        matches!(self.method, Method::Scores { adds_space: true, .. })
    }
}

/// The rule that cuts text into words, or `None` for SentencePiece, which has no words. Any other kind is refused.
pub(in crate::text) fn word_rule(gguf: &Gguf) -> Result<Option<&'static Rule>> {
    let metadata = gguf.metadata();
    metadata.one_of("tokenizer.ggml.model", &["gpt2", "llama", "gemma4"])?;
    let name = match metadata.get::<String>("tokenizer.ggml.model")?.as_deref() {
        None => return Err(metadata.error("tokenizer.ggml.model is missing")),
        Some("llama") => return Ok(None),
        Some("gemma4") => "gemma4".into(),
        Some(_) => {
            let byte_level: Vec<_> = Rule::names().into_iter().filter(|&name| name != "gemma4").collect();
            metadata.one_of("tokenizer.ggml.pre", &byte_level)?;
            metadata.or("tokenizer.ggml.pre", String::from("default"))?
        }
    };
    metadata.only("tokenizer.ggml.metaspace.prepend_scheme", "never")?;
    Ok(Rule::named(&name))
}

/// A number that is the lower, the higher the score is.
fn rank_of_score(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { (u32::MAX >> 1) - bits }
}

impl Lexicon for GgufVocabulary {
    fn len(&self) -> u32 {
        self.tokens.len() as u32
    }

    fn ids(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.split(text, framed, &mut |id, _| ids.push(id)).map(|()| ids)
    }

    /// llama.cpp adds the start token to a conversation too, and some templates of GGUFs count on that.
    fn chat_ids(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.ids(text, false)?;
        ids.splice(..0, self.frame.0.filter(|start| ids.first() != Some(start)));
        Ok(ids)
    }

    fn offsets(&self, text: &str, framed: bool) -> Result<Vec<usize>> {
        let (mut offsets, mut counted, mut characters) = (Vec::new(), 0, 0);
        self.split(text, framed, &mut |_, byte| {
            let byte = text.floor_char_boundary(byte);
            // Only the end token of the frame lies before the token ahead of it.
            let Some(passed) = text.get(counted..byte) else { return offsets.push(0) };
            (counted, characters) = (byte, characters + passed.chars().count());
            offsets.push(characters);
        })?;
        Ok(offsets)
    }

    fn token_bytes(&self, id: u32) -> Vec<u8> {
        match self.tokens.get(id) {
            None | Some((_, Kind::Unused)) => Vec::new(),
            Some((text, Kind::Control | Kind::UserDefined)) => text.into(),
            Some((text, Kind::Normal | Kind::Byte)) => self.spelling.bytes(String::from_utf8_lossy(text).into()),
        }
    }

    fn output_bytes(&self, id: u32) -> Vec<u8> {
        if matches!(self.tokens.get(id), Some((_, Kind::Control))) { Vec::new() } else { self.token_bytes(id) }
    }

    fn opening_bytes(&self, id: u32) -> Vec<u8> {
        let bytes = self.output_bytes(id);
        bytes.strip_prefix(b" ").filter(|_| self.adds_space()).unwrap_or(&bytes).into()
    }
}
