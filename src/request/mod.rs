//! The one parser of requests. The server, files of prompts and Python all read theirs here, by the same rules and
//! with the same messages.
//!
//! ```
//! use samebits::request::Fields;
//!
//! let mut fields = Fields::parse(br#"{"top_k": -1, "seed": 1.0, "temprature": 0.7}"#)?;
//! let settings = fields.settings()?;
//! assert_eq!((settings.top_k, settings.seed), (Some(0), Some(1)));
//! let refusal = fields.check_rest().unwrap_err();
//! assert_eq!(refusal.message, "temprature is not a parameter; write temperature");
//! # Ok::<(), samebits::Error>(())
//! ```

mod chat;
mod constraint;
mod fields;
pub mod json;
mod names;
mod prompt;
mod refusal;

pub use fields::{Fields, Member};
pub use names::{PROMPT_KEYS, form_of, is_key};
pub use prompt::{Input, TemplateArguments};
pub use refusal::{Cause, Refusal};
