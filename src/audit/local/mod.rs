//! Audits and sweeps of an engine in this process.

mod audit;
mod driver;
mod factors;
mod long;
mod recorder;
mod sweep;
mod trace;
mod workload;

pub use audit::Audit;
pub use sweep::Sweep;
