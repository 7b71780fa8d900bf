//! Output text, token by token.

use std::cmp::Reverse;
use std::mem;
use std::ops::Range;

use super::Tokenizer;
use crate::{Error, Result};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// Decodes an output as it grows, and ends it at a stop string.
///
/// The pieces that it returns are whole characters, and none is part of a stop string. Without a stop, they add up to
/// [`Tokenizer::decode`] of all the tokens.
///
/// ```
/// use samebits::text::{TextStream, Tokenizer};
///
/// let tokenizer = Tokenizer::load(&samebits::checkpoint::Checkpoint::open("random:tiny")?)?;
/// let mut stream = TextStream::new(&tokenizer, &["END".into()])?;
/// let text: String = tokenizer.encode("né END")?.into_iter().map(|token| stream.push(token)).collect();
/// assert_eq!((text.as_str(), stream.stop()), ("né ", Some("END")));
/// # Ok::<(), samebits::Error>(())
/// ```
#[derive(Clone)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// Sorted, so that those that begin alike are in a row.
    stops: Vec<String>,
    /// Whether the next text is the first of a message.
    opens_message: bool,
    /// The first bytes of a character.
    unfinished: Vec<u8>,
    /// Text that may turn out to begin a stop string.
    held: String,
    /// Each way in which the latest tokens begin a stop string.
    matches: Vec<PartialMatch>,
    /// The index of the stop string that ended the text.
    stopped: Option<usize>,
}

/// One match stands for all the stop strings that begin with it, so the work doesn't grow with their number.
#[derive(Clone)]
struct PartialMatch {
    /// The indices of those strings.
    stops: Range<usize>,
    /// How many of their bytes have come.
    matched: usize,
    /// How many of those are text, and not special tokens.
    visible: usize,
}

impl PartialMatch {
    /// Keeps the strings that go on with `piece`, and returns whether there are any.
    fn narrow(&mut self, all: &[String], piece: &[u8]) -> bool {
        let (stops, matched) = (&all[self.stops.clone()], self.matched);
        let goes_on = |stop: &String| stop.as_bytes()[matched..].starts_with(piece);
        if !(stops.first().is_some_and(goes_on) && stops.last().is_some_and(goes_on)) {
            let before = stops.partition_point(|stop| stop.as_bytes()[matched..] < *piece);
            let start = self.stops.start + before;
            self.stops = start..start + stops[before..].partition_point(goes_on);
        }
        self.matched += piece.len();
        !self.stops.is_empty()
    }
}

impl TextStream {
    /// A stream that ends at the first of `stops` to be complete. There may be 64, of 1 to 1,024 bytes each.
    ///
    /// A stop string may spell out special tokens, each of them whole. It also matches across one that it leaves out.
    pub fn new(tokenizer: &Tokenizer, stops: &[String]) -> Result<Self> {
        check_stops(stops)?;
        let mut stops = stops.to_vec();
        stops.sort_unstable();
        Ok(Self {
            tokenizer: tokenizer.clone(),
            stops,
            opens_message: false,
            unfinished: Vec::new(),
            held: String::new(),
            matches: Vec::new(),
            stopped: None,
        })
    }

    /// Makes the output a new message, which continues no text. A SentencePiece model's first word then has no space.
    #[must_use]
    pub fn starting_message(self) -> Self {
        Self { opens_message: true, ..self }
    }

    /// Adds a token, and returns the text that is now settled.
    pub fn push(&mut self, token: u32) -> String {
        let mut bytes = self.tokenizer.output_bytes(token);
        if bytes.is_empty() {
            self.match_special(token);
        } else if mem::take(&mut self.opens_message) {
            bytes = self.tokenizer.0.vocabulary.opening_bytes(token);
        }
        bytes.splice(..0, self.unfinished.drain(..));
        self.unfinished = take_unfinished(&mut bytes);
        self.append(&bytes);
        let unsettled = self.matches.iter().map(|partial| partial.visible).max().unwrap_or(0);
        self.held.drain(..self.held.len() - unsettled).collect()
    }

    /// [`push`](Self::push) for a token that can be no part of a stop string, and follows only such tokens.
    pub(crate) fn push_past_stops(&mut self, token: u32) -> String {
        let stops = mem::take(&mut self.stops);
        let text = self.push(token);
        self.stops = stops;
        text
    }

    /// Adds the token that ends the output. It has no text, special or not, but it may complete a stop string.
    pub fn push_end_token(&mut self, token: u32) {
        self.match_special(token);
    }

    /// The bytes of text that wait, because they may begin a stop string.
    pub(super) fn held_bytes(&self) -> usize {
        self.held.len()
    }

    /// Whether a stop string has ended the text. Later tokens add nothing.
    pub fn stopped(&self) -> bool {
        self.stopped.is_some()
    }

    /// The stop string that ended the text.
    pub fn stop(&self) -> Option<&str> {
        self.stopped.map(|index| self.stops[index].as_str())
    }

    /// Returns all that was held back. An unfinished character becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        let unfinished = mem::take(&mut self.unfinished);
        self.append(&unfinished);
        self.matches.clear();
        mem::take(&mut self.held)
    }

    fn append(&mut self, bytes: &[u8]) {
        for character in String::from_utf8_lossy(bytes).chars() {
            if self.stopped() {
                return;
            }
            self.held.push(character);
            self.advance(character.encode_utf8(&mut [0; 4]), character.len_utf8());
        }
    }

    fn match_special(&mut self, token: u32) {
        if self.stops.is_empty() || self.stopped() || !self.tokenizer.0.stops_see_special_tokens {
            return;
        }
        let passed_over = self.matches.clone();
        if let Ok(spelling) = String::from_utf8(self.tokenizer.token_bytes(token)) {
            self.advance(&spelling, 0);
        }
        if !self.stopped() {
            self.matches.extend(passed_over);
            // Of matches that have come equally far, the one that holds back most text stands for all.
            self.matches.sort_by_key(|partial| (partial.stops.start, partial.matched, Reverse(partial.visible)));
            self.matches.dedup_by_key(|partial| (partial.stops.start, partial.matched));
        }
    }

    /// Keeps the matches that go on with `piece`, of which `visible` bytes are text, and stops if one is complete.
    fn advance(&mut self, piece: &str, visible: usize) {
        let stops = &self.stops;
        self.matches.push(PartialMatch { stops: 0..stops.len(), matched: 0, visible: 0 });
        self.matches.retain_mut(|partial| {
            partial.visible += visible;
            partial.narrow(stops, piece.as_bytes())
        });
        // A string sorts before those that it begins. Of those that end together, the longest is cut, so that no part
        // of any is left.
        let complete = self.matches.iter().filter(|partial| partial.matched == stops[partial.stops.start].len());
        if let Some(longest) = complete.max_by_key(|complete| (complete.visible, complete.matched)) {
            self.held.truncate(self.held.len() - longest.visible);
            self.stopped = Some(longest.stops.start);
            self.matches.clear();
        }
    }
}

/// Takes from the end of `bytes` a character that more bytes could complete.
pub(super) fn take_unfinished(bytes: &mut Vec<u8>) -> Vec<u8> {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if is_unfinished { bytes.split_off(bytes.len() - tail.len()) } else { Vec::new() }
}

pub(crate) fn check_stops(stops: &[String]) -> Result<()> {
    if stops.len() <= MAX_STOPS && stops.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len())) {
        return Ok(());
    }
    let problem = format!("must be at most {MAX_STOPS} strings, of 1 to {MAX_STOP_BYTES} bytes each");
    Err(Error::Parameter { name: "stop", problem })
}
