//! From what a user asks to a request, and from its completion to a receipt that anyone can recompute.
//!
//! ```
//! use samebits::receipt::{Identity, Job, Settings, Verdict};
//! use samebits::text::{Chat, Prompt};
//!
//! let checkpoint = samebits::checkpoint::Checkpoint::open("random:tiny")?;
//! let mut engine = samebits::engine::Engine::load(&checkpoint, samebits::Device::cpu()?)?;
//! let settings = Settings { temperature: Some(0.8), max_tokens: Some(8), ..Settings::default() };
//! let job = Job::new(Prompt::Chat(Chat::user("Hi")), settings.resolve(&checkpoint)?, engine.tokenizer())?;
//! let completion = engine.complete(job.request())?;
//! let receipt = job.receipt(&Identity::of(&engine)?, &completion)?;
//! assert_eq!(samebits::receipt::verify(&mut engine, receipt)?, Verdict::Verified);
//! # Ok::<(), samebits::Error>(())
//! ```

mod answer;
mod draws;
mod format;
mod identity;
mod job;
mod lists;
mod parameters;
mod ranked;
mod score;
mod settings;
pub(crate) mod v1;
pub(crate) mod values;
mod verify;

pub(crate) use answer::fitted;
pub use format::{Receipt, VERSION};
pub use identity::{Identity, ModelIdentity, NumericsIdentity};
pub use job::Job;
pub use lists::{LogprobLists, LogprobOptions};
pub use parameters::{Declaration, PARAMETERS, Parameters, Settings};
pub use ranked::{MAX_TOP_LOGPROBS, PromptLogprobs, Ranked};
pub use score::Score;
pub(crate) use settings::TRANSFORMERS_ONLY;
pub use values::Form;
pub use verify::{Mismatch, Verdict, Verifier, verify};
