//! Where tokens start in their text, counted in characters.

use std::collections::HashMap;
use std::iter;

use tokenizers::pipeline::{Normalize, Normalizer};
use tokenizers::vocab::AddedToken;

use super::lexicon::Lexicon;
use super::stream::take_unfinished;
use super::vocabulary::{Vocabulary, untokenizable};
use crate::Result;

/// The most characters that a normaliser is expected to rewrite as one group, such as a letter and its accents.
const LONGEST_GROUP: usize = 8;
/// The most bytes that are expected to have no token, between two that have one.
const LONGEST_GAP: usize = 64;

/// Counts the characters of a text that arrives token by token.
///
/// ```
/// let mut offsets = samebits::text::Offsets::after("né");
/// let tokens: [&[u8]; 4] = [b" a", b"\xe6\x95", b"\xa3", b"!"];
/// assert_eq!(tokens.map(|bytes| offsets.push(bytes)), [2, 4, 4, 5]);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Offsets {
    /// The characters that are complete.
    characters: usize,
    /// The first bytes of the next one.
    unfinished: Vec<u8>,
}

impl Offsets {
    /// Starts at the end of `text`.
    pub fn after(text: &str) -> Self {
        Self { characters: text.chars().count(), unfinished: Vec::new() }
    }

    /// Adds a token's bytes, and returns the offset of the character that its first byte belongs to.
    ///
    /// Bytes that aren't UTF-8 count as the U+FFFD that they become.
    pub fn push(&mut self, token: &[u8]) -> usize {
        let count = |bytes: &[u8]| String::from_utf8_lossy(bytes).chars().count();
        let mut bytes = [&self.unfinished, token].concat();
        let up_to_first_byte = bytes.get(..=self.unfinished.len());
        let offset = self.characters + up_to_first_byte.map_or(0, |bytes| count(bytes) - 1);
        self.unfinished = take_unfinished(&mut bytes);
        self.characters += count(&bytes);
        offset
    }
}

/// A character of normalised text, with the offset of the one that it came from.
type Traced = (char, usize);

/// The offset in `text` of each of its `ids`.
///
/// The tokenizer keeps no offsets, so its steps are retraced: added tokens cut the text into stretches, each stretch is
/// normalised, and its tokens are laid over the result.
pub(super) fn in_text(vocabulary: &Vocabulary, text: &str, ids: &[u32]) -> Result<Vec<usize>> {
    let unframed = vocabulary.ids(text, false)?;
    let before = (0..=ids.len()).find(|&start| ids[start..].starts_with(&unframed)).unwrap_or(0);
    let mut offsets = vec![0; before];

    let added = vocabulary.inner.get_added_vocabulary().get_added_tokens_decoder();
    let mut added: HashMap<u32, AddedToken> = added.collect();
    let (mut rest, mut offset, mut first_id) = (text, 0, 0);
    for (index, id) in unframed.iter().enumerate() {
        let Some(token) = added.get(id) else { continue };
        let Some((stretch, mut after)) = rest.split_once(&token.content) else {
            // The model chose it for other text, as it does the token for what is unknown.
            added.remove(id);
            continue;
        };
        let stretch = if token.lstrip { stretch.trim_end() } else { stretch };
        if token.rstrip {
            after = after.trim_start();
        }
        offsets.extend(in_stretch(vocabulary, stretch, offset, &unframed[first_id..index])?);
        offset += stretch.chars().count();
        let taken = &rest[stretch.len()..rest.len() - after.len()];
        offsets.push(offset + trimmed_spaces(vocabulary, taken.as_bytes(), offset));
        (rest, offset, first_id) = (after, offset + taken.chars().count(), index + 1);
    }
    offsets.extend(in_stretch(vocabulary, rest, offset, &unframed[first_id..])?);
    offsets.resize(ids.len(), 0);
    Ok(offsets)
}

/// The offsets of the tokens of a stretch of text that has no added token, and that begins at `start`.
fn in_stretch(vocabulary: &Vocabulary, stretch: &str, start: usize, ids: &[u32]) -> Result<Vec<usize>> {
    let mut traced: Vec<Traced> = stretch.chars().zip(start..).collect();
    for normalizer in vocabulary.inner.get_normalizers() {
        traced = normalise(normalizer, &traced)?;
    }
    let (mut text, mut origins) = (String::new(), Vec::new());
    for (character, origin) in traced {
        text.push(vocabulary.spell(character));
        origins.resize(text.len(), origin);
    }

    // A tokenizer may put a space before the stretch. Going backwards, that can't be mistaken for one of the text's.
    let (mut offsets, mut end) = (vec![start; ids.len()], text.len());
    for (offset, &id) in offsets.iter_mut().zip(ids).rev() {
        let (token, rest) = (vocabulary.token_bytes(id), &text.as_bytes()[..end]);
        let word = token.strip_prefix(b" ").unwrap_or(&token);
        let found = (0..=end.min(LONGEST_GAP)).find_map(|gap| {
            let rest = &rest[..end - gap];
            rest.strip_suffix(&*token).or_else(|| rest.strip_suffix(word))
        });
        // A token that isn't in the text stands for an unknown character.
        let begin = found.map_or_else(|| text.floor_char_boundary(end.saturating_sub(1)), <[u8]>::len);
        *offset = origins.get(begin).copied().unwrap_or(start);
        *offset += trimmed_spaces(vocabulary, &text.as_bytes()[begin..end], *offset);
        end = begin;
    }
    Ok(offsets)
}

/// How many leading spaces of a token at `offset` the post-processor leaves out of it.
fn trimmed_spaces(vocabulary: &Vocabulary, token: &[u8], offset: usize) -> usize {
    let spaces = token.iter().take_while(|&&byte| byte == b' ').count();
    match vocabulary.trimming {
        Some(trimming) if !(trimming.keeps_first_space && offset == 0 && spaces == 1) => spaces,
        _ => 0,
    }
}

/// Applies one normaliser, and traces each character of the result to one of `input`.
fn normalise(normalizer: &Normalizer, input: &[Traced]) -> Result<Vec<Traced>> {
    let apply = |input: &[Traced]| -> Result<Vec<char>> {
        let text: String = input.iter().map(|traced| traced.0).collect();
        Ok(normalizer.normalize(&text).map_err(untokenizable)?.chars().collect())
    };
    let output = apply(input)?;
    let (mut origins, mut rest): (Vec<usize>, _) = (Vec::with_capacity(output.len()), input);
    if let (Normalizer::Prepend(_), Some(first)) = (normalizer, input.first()) {
        origins.resize(output.len() - input.len(), first.1);
    }
    while let (Some(&(character, origin)), expected @ [next, ..]) = (rest.first(), &output[origins.len()..]) {
        if character == *next {
            origins.push(origin);
            rest = &rest[1..];
            continue;
        }
        // The shortest group that is rewritten to what comes next. Without one, the character was removed.
        let mut used = 1;
        for group in (1..=rest.len().min(LONGEST_GROUP)).map(|length| &rest[..length]) {
            let rewritten = apply(group)?;
            if expected.starts_with(&rewritten) {
                origins.extend((0..rewritten.len()).map(|index| group[index.min(group.len() - 1)].1));
                used = group.len();
                break;
            }
        }
        rest = &rest[used..];
    }
    let last = input.last().map_or(0, |last| last.1);
    Ok(output.into_iter().zip(origins.into_iter().chain(iter::repeat(last))).collect())
}
