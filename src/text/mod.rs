//! Between text and tokens: the tokenizer, chat templates, and output text with its stop strings.

mod date;
mod pipeline;
mod prompt;
mod stream;
mod template;
mod tojson;
mod tokenizer;

pub use prompt::{Chat, Framing, Prompt};
pub use stream::TextStream;
pub(crate) use stream::check_stops;
pub use tokenizer::Tokenizer;
