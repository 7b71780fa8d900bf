//! Between text and tokens: the tokenizer, chat templates, structured output, and output text with its stop strings.
//!
//! A prompt gets the ids that transformers gives it, or llama.cpp if the model is a GGUF. `docs/prompts.md` has the rules.

pub(crate) mod answer;
pub(crate) mod chat;
pub(crate) mod class;
pub(crate) mod config;
mod constraint;
mod gguf;
pub(crate) mod jinja;
mod lexicon;
mod offsets;
mod prompt;
mod spelling;
mod stream;
mod tokenizer;
pub(crate) mod vocabulary;

pub use answer::{Answer, AnswerReader, Piece, ToolCall};
pub(crate) use constraint::Follower;
pub use constraint::{Constraint, Form as ConstraintForm, Reasoning};
pub use offsets::Offsets;
pub use prompt::{Chat, Framing, Prompt};
pub use stream::TextStream;
pub(crate) use stream::check_stops;
pub(crate) use tokenizer::Parts;
pub use tokenizer::Tokenizer;
