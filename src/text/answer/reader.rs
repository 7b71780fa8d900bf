//! From an output's tokens to the pieces of its answer.

use std::collections::VecDeque;

use super::format::{AnswerFormat, Opening};
use super::splitter::Splitter;
use super::{Answer, Piece};
use crate::Result;
use crate::numerics::digest::Digest;
use crate::text::{Chat, TextStream, Tokenizer};

/// Takes an output apart as it grows. [`Job::answer_reader`](crate::receipt::Job::answer_reader) makes one.
///
/// It reads tokens and not text, because many models' markers are special tokens, which have none.
#[derive(Clone)]
pub struct AnswerReader {
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    text: TextStream,
    /// How many more tokens can be no part of a stop string.
    owed_tokens: usize,
    /// The bytes that `text` has given out.
    released: usize,
    /// Special tokens, each after its place in the text. They wait for text that may begin a stop string.
    special: VecDeque<(usize, u32)>,
    splitter: Splitter,
    reasoning_tokens: usize,
}

impl AnswerReader {
    /// `None` if the answer can be nothing but its text. The last arguments are as the engine has them.
    pub(crate) fn new(
        chat: &Chat,
        prompt: &[u32],
        tokenizer: &Tokenizer,
        text: TextStream,
        end_tokens: Vec<u32>,
        min_tokens: usize,
    ) -> Result<Option<Self>> {
        let format = AnswerFormat::of(chat, tokenizer);
        let opening = format.opening(chat, prompt, tokenizer);
        let tools = format.tools(chat)?.filter(|tools| !tools.callable.is_empty());
        Ok((opening != Opening::Content || tools.is_some()).then(|| Self {
            tokenizer: tokenizer.clone(),
            end_tokens,
            text,
            owed_tokens: min_tokens,
            released: 0,
            special: VecDeque::new(),
            splitter: Splitter::new(format, opening, tools, Digest::of_prompt(prompt)),
            reasoning_tokens: 0,
        }))
    }

    /// Adds a token, and returns what is now settled.
    pub fn push(&mut self, token: u32) -> Vec<Piece> {
        if self.end_tokens.contains(&token) {
            self.text.push_end_token(token);
            return Vec::new();
        }
        let was_reasoning = self.splitter.is_reasoning();
        let text = if self.owed_tokens > 0 { self.text.push_past_stops(token) } else { self.text.push(token) };
        self.owed_tokens = self.owed_tokens.saturating_sub(1);
        if !self.text.stopped() && self.tokenizer.output_bytes(token).is_empty() {
            self.special.push_back((self.released + text.len() + self.text.held_bytes(), token));
        }
        self.split(&text);
        self.reasoning_tokens += usize::from(was_reasoning || self.splitter.is_reasoning());
        self.splitter.take()
    }

    /// Returns all that was held back, once the output has ended.
    pub fn finish(&mut self) -> Vec<Piece> {
        let text = self.text.finish();
        self.split(&text);
        self.splitter.finish();
        self.splitter.take()
    }

    /// The answer in a whole output.
    pub fn read(mut self, tokens: &[u32]) -> Answer {
        let mut answer = Answer::default();
        tokens.iter().flat_map(|&token| self.push(token)).for_each(|piece| answer.push(piece));
        self.finish().into_iter().for_each(|piece| answer.push(piece));
        answer
    }

    /// How many of the tokens so far were reasoning or its markers.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// The memory for what isn't settled yet, such as an unfinished call.
    pub fn held_bytes(&self) -> usize {
        self.splitter.held_bytes() + self.special.capacity() * size_of::<(usize, u32)>()
    }

    fn split(&mut self, mut text: &str) {
        let end = self.released + text.len();
        while let Some((place, token)) = self.special.pop_front_if(|(place, _)| *place <= end) {
            let before;
            (before, text) = text.split_at(place - self.released);
            self.released = place;
            self.splitter.push(before);
            self.splitter.push_special(&self.tokenizer.spell(&[token]));
        }
        self.released = end;
        self.splitter.push(text);
    }
}
