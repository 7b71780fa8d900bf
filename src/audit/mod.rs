//! Audits of reproducibility, and sweeps over temperature.
//!
//! An audit runs one request many times under changing conditions, and compares each run with the first. The
//! comparison and the reports know nothing of where a run was computed, so they serve a server as well as an engine.

mod compare;
mod findings;
mod first_token;
mod limits;
mod local;
mod progress;
#[cfg(feature = "openai")]
mod remote;
mod report;
mod setup;
mod sweep_report;
#[cfg(feature = "html")]
mod view;
mod words;

pub use findings::{
    AuditedRequest, BatchTally, Branch, Condition, Divergence, Evidence, Failure, Findings, LongContext, Operation,
    Output, Untested,
};
pub use first_token::{FirstToken, SamplerStage};
pub use limits::{DEFAULT_TOKENS, MAX_PROMPTS};
pub use local::{Audit, Sweep};
pub use progress::Progress;
#[cfg(feature = "openai")]
pub(crate) use remote::{Body, MOST_FAILURES, ProgressMonitor, block_on};
#[cfg(feature = "openai")]
pub use remote::{OwnPrompt, Remote, RemoteAudit, RemoteSweep};
pub use report::{ControlFindings, Report, Verdict};
#[cfg(feature = "html")]
pub(crate) use setup::fields_of;
pub use setup::{NotApplied, Setup};
pub use sweep_report::{Answer, SweepReport, TemperatureRuns};
pub use words::case_name;
#[cfg(feature = "html")]
pub(crate) use words::{counted, grouped, plain, prompt_text, shortened, token_text};

#[cfg(feature = "html")]
pub use crate::html::Table;
