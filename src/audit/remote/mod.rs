//! Audits and sweeps of a server that speaks the OpenAI protocol.

mod audit;
mod monitor;
mod negotiation;
mod recorder;
mod request;
mod sweep;
mod traffic;
mod workload;

pub use audit::RemoteAudit;
pub(crate) use monitor::{MOST_FAILURES, ProgressMonitor, block_on};
pub(crate) use request::Body;
pub use request::{OwnPrompt, Remote};
pub use sweep::RemoteSweep;
