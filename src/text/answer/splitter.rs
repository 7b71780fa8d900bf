//! Taking an output's text apart at its markers. The pieces add up to the same answer however the text is cut.
//!
//! A call is given out whole. One that can't be read, or that the output's end cuts off, stays in the content as it
//! was written.

use std::mem;
use std::sync::Arc;

use super::calls::{self, Call};
use super::cursor::Cursor;
use super::format::{AnswerFormat, GEMMA_CHANNEL, GEMMA_THOUGHT, Opening, Syntax, harmony};
use super::tools::{Tools, is_in_name};
use super::{Piece, ToolCall};
use crate::numerics::digest::Digest;

// These limits keep the work on a degenerate output linear.
/// The most characters of white space before a marker that count as part of it.
const MAX_GAP: usize = 16;
/// After this many calls that can't be read, the rest is content.
const MAX_MISREADS: usize = 16;
const MAX_HEADER_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq)]
enum State {
    /// Nothing has come but white space, so reasoning may.
    BeforeReasoning,
    /// The same for calls that have no opener.
    BeforeContent,
    /// After the marker that opens Gemma's reasoning.
    ChannelName,
    Reasoning,
    Content,
    /// A call's own text starts at `start`. No closer starts before `searched`, which is `None` once a closer has
    /// proved to be inside the call.
    Call {
        start: usize,
        searched: Option<usize>,
    },
    /// What may be calls with no opener.
    BareCall,
    /// The header of a message in Harmony.
    Header,
    /// All that is left is content.
    Rest,
}

#[derive(Clone)]
pub(super) struct Splitter {
    format: AnswerFormat,
    /// `None` if nothing is to be read as a call.
    tools: Option<Arc<Tools>>,
    prompt: Digest,
    state: State,
    /// The text that isn't settled yet.
    pending: String,
    /// Whether white space is dropped until other text comes, as it is after a marker.
    is_after_marker: bool,
    /// The tool that a Harmony header has named.
    recipient: Option<String>,
    calls: usize,
    misreads: usize,
    has_ended: bool,
    pieces: Vec<Piece>,
}

impl Splitter {
    pub fn new(format: AnswerFormat, opening: Opening, tools: Option<Tools>, prompt: Digest) -> Self {
        let state = match (opening, format.syntax) {
            (Opening::Reasoning, _) => State::Reasoning,
            (Opening::Free, Some(Syntax::Harmony)) => State::Header,
            (Opening::Content, Some(Syntax::Harmony)) => State::Rest,
            (Opening::Free, _) => State::BeforeReasoning,
            (Opening::Content, _) => State::BeforeContent,
        };
        Self {
            format,
            tools: tools.map(Arc::new),
            prompt,
            state,
            pending: String::new(),
            is_after_marker: false,
            recipient: None,
            calls: 0,
            misreads: 0,
            has_ended: false,
            pieces: Vec::new(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::ChannelName | State::Reasoning)
    }

    pub fn held_bytes(&self) -> usize {
        self.pending.capacity()
    }

    pub fn push(&mut self, text: &str) {
        self.pending += text;
        while let Some(state) = self.advance() {
            self.state = state;
        }
    }

    /// A special token has no text, unless it is a marker.
    pub fn push_special(&mut self, spelling: &str) {
        if self.state != State::Rest && self.format.is_marker(spelling) {
            self.push(spelling);
        }
    }

    /// Settles all that is left.
    pub fn finish(&mut self) {
        self.has_ended = true;
        self.push("");
    }

    /// What has been settled since the last call.
    pub fn take(&mut self) -> Vec<Piece> {
        mem::take(&mut self.pieces)
    }

    fn is_harmony(&self) -> bool {
        self.format.syntax == Some(Syntax::Harmony)
    }

    /// The syntax of calls, if any are to be read.
    fn syntax(&self) -> Option<Syntax> {
        self.format.syntax.filter(|_| self.tools.is_some())
    }

    /// Settles what it can in the present state, and returns the next if that has begun.
    fn advance(&mut self) -> Option<State> {
        match self.state {
            State::BeforeReasoning => match self.format.reasoning {
                Some((start, _)) if self.starts_with(start)? => {
                    self.drop_until(self.gap_at_start() + start.len());
                    Some(if start == GEMMA_CHANNEL { State::ChannelName } else { State::Reasoning })
                }
                _ => Some(State::BeforeContent),
            },
            State::ChannelName => {
                if self.starts_with(GEMMA_THOUGHT)? {
                    self.drop_until(self.gap_at_start() + GEMMA_THOUGHT.len());
                }
                Some(State::Reasoning)
            }
            State::BeforeContent => match self.syntax().map(Syntax::bare_start) {
                None => Some(State::Rest),
                Some(Some(start)) if self.starts_with(start.encode_utf8(&mut [0; 4]))? => Some(State::BareCall),
                Some(_) => Some(State::Content),
            },
            State::Reasoning if self.is_harmony() => self.message(Piece::Reasoning),
            State::Content if self.is_harmony() => self.message(Piece::Content),
            State::Reasoning => {
                let marker = self.format.reasoning.map_or("</think>", |(_, end)| end);
                let end = self.text_before(marker, Piece::Reasoning)?;
                self.drop_until(end);
                Some(State::BeforeContent)
            }
            State::Content => match self.syntax().and_then(Syntax::opener) {
                Some(opener) if self.misreads < MAX_MISREADS => {
                    self.text_before(opener, Piece::Content).map(|start| State::Call { start, searched: Some(start) })
                }
                _ => Some(State::Rest),
            },
            State::Call { start, searched } => self.call(start, searched),
            State::BareCall => {
                let mut cursor = Cursor(&self.pending);
                let calls = calls::read_bare(&mut cursor, self.tools.as_ref().filter(|_| self.has_ended)?);
                if let Some(calls) = calls.filter(|_| cursor.0.trim().is_empty()) {
                    self.give_calls(calls, self.pending.len());
                }
                Some(State::Content)
            }
            State::Header => self.header(),
            State::Rest => {
                self.give(self.pending.len(), Piece::Content);
                None
            }
        }
    }

    fn gap_at_start(&self) -> usize {
        self.pending.chars().take(MAX_GAP).take_while(|c| c.is_whitespace()).map(char::len_utf8).sum()
    }

    /// Whether `marker` comes first; `None` until that is known.
    fn starts_with(&self, marker: &str) -> Option<bool> {
        let text = &self.pending[self.gap_at_start()..];
        (self.has_ended || text.len() >= marker.len() || !marker.starts_with(text)).then(|| text.starts_with(marker))
    }

    /// Gives out the text that is sure to come before `marker` and its gap. If it has come, returns where it ends.
    fn text_before(&mut self, marker: &str, piece: fn(String) -> Piece) -> Option<usize> {
        let (text, found) = (&self.pending, self.pending.find(marker));
        let begun = || (1..marker.len()).rev().find(|&bytes| text.ends_with(&marker[..bytes])).unwrap_or(0);
        let start = found.unwrap_or_else(|| text.len() - begun());
        let gap: usize = text[..start].chars().rev().take(MAX_GAP).map_while(white_bytes).sum();
        self.give(if found.is_none() && self.has_ended { text.len() } else { start - gap }, piece);
        found.map(|_| gap + marker.len())
    }

    fn give(&mut self, bytes: usize, piece: fn(String) -> Piece) {
        let text = &self.pending[..bytes];
        let text = if self.is_after_marker { text.trim_start() } else { text };
        if !text.is_empty() {
            self.pieces.push(piece(text.into()));
            self.is_after_marker = false;
        }
        self.pending.drain(..bytes);
    }

    fn drop_until(&mut self, end: usize) {
        self.pending.drain(..end);
        self.is_after_marker = true;
    }

    /// A call is tried at its first closer, and if that is inside one of its strings, again at the end.
    fn call(&mut self, start: usize, searched: Option<usize>) -> Option<State> {
        let syntax = self.syntax()?;
        if !self.has_ended {
            let (closer, searched) = (syntax.closer()?, searched?);
            let is_closed = self.pending[searched..].contains(closer);
            let next = self.pending.floor_char_boundary(self.pending.len().saturating_sub(closer.len())).max(start);
            self.state = State::Call { start, searched: (!is_closed).then_some(next) };
            is_closed.then_some(())?;
        }
        let mut cursor = Cursor(&self.pending[start..]);
        let calls = calls::read(syntax, &mut cursor, self.tools.as_ref()?);
        let is_closed = syntax.closer().is_none_or(|closer| cursor.skip(closer));
        let is_whole = is_closed || (self.has_ended && (self.is_harmony() || cursor.0.trim().is_empty()));
        if let Some(calls) = calls.filter(|_| is_whole) {
            self.give_calls(calls, self.pending.len() - cursor.0.len());
            return Some(if self.is_harmony() { State::Header } else { State::Content });
        }
        self.has_ended.then(|| {
            self.misreads += 1;
            self.give(start, Piece::Content);
            State::Content
        })
    }

    fn give_calls(&mut self, calls: Vec<Call>, end: usize) {
        for (name, arguments) in calls {
            let name = self.recipient.take().unwrap_or(name);
            let hash = blake3::hash(format!("{} {} {name} {arguments}", self.prompt, self.calls).as_bytes()).to_hex();
            let is_short = self.format.syntax.is_some_and(Syntax::has_short_ids);
            let id = if is_short { format!("{hash:.9}") } else { format!("call_{hash:.24}") };
            self.pieces.push(Piece::Call(ToolCall { id, name, arguments }));
            self.calls += 1;
        }
        self.drop_until(end);
    }

    /// The text of a Harmony message that isn't the last.
    fn message(&mut self, piece: fn(String) -> Piece) -> Option<State> {
        let end = self.text_before(harmony::END, piece)?;
        self.drop_until(end);
        Some(State::Header)
    }

    fn header(&mut self) -> Option<State> {
        if !(self.starts_with("<|")? || self.starts_with("to=")?) {
            return Some(State::Rest);
        }
        let start = &self.pending[..self.pending.floor_char_boundary(MAX_HEADER_BYTES)];
        let Some((header, _)) = start.split_once(harmony::MESSAGE) else {
            return (start.len() < self.pending.len()).then_some(State::Rest);
        };
        let after = |word, belongs| Cursor(header.split_once(word)?.1).word(belongs);
        self.recipient = after(harmony::RECIPIENT, is_in_name).filter(|_| self.tools.is_some()).map(String::from);
        let state = match after(harmony::CHANNEL, char::is_alphabetic) {
            _ if self.recipient.is_some() => State::Call { start: 0, searched: Some(0) },
            Some("analysis") => State::Reasoning,
            Some("commentary") => State::Content,
            _ => State::Rest,
        };
        self.pending.drain(..header.len() + harmony::MESSAGE.len());
        self.is_after_marker = false;
        Some(state)
    }
}

fn white_bytes(character: char) -> Option<usize> {
    character.is_whitespace().then(|| character.len_utf8())
}
