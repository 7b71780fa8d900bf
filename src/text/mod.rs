//! Between text and tokens: the tokenizer, chat templates, and output text with its stop strings.

mod date;
mod prompt;
mod stream;
mod template;
mod tojson;
mod tokenizer;

pub use prompt::{Chat, Prompt};
pub use stream::TextStream;
pub use tokenizer::{MAX_PROMPT_BYTES, Tokenizer};
