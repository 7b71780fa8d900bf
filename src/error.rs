//! The library's one error type.

/// The result of anything in this library that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message is one line that names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments of an op don't fit each other.
    #[error("{op}: {problem}")]
    Shape {
        /// The op that was called.
        op: &'static str,
        /// What doesn't fit, with the shapes.
        problem: String,
    },
    /// A setting is out of range.
    #[error("{name} {problem}")]
    Parameter {
        /// The setting, as requests spell it.
        name: &'static str,
        /// What it must be, and what it was.
        problem: String,
    },
    /// No token can be drawn from a row of logits.
    #[error("the logits hold NaN or +inf, or every token is masked")]
    Logits,
    /// A device is missing, unsuitable or has failed.
    #[error("{0}")]
    Device(String),
    /// An allocation failed.
    #[error("out of memory: {bytes} bytes are needed for {what}")]
    OutOfMemory {
        /// What the memory was for.
        what: &'static str,
        /// The size that was asked for.
        bytes: usize,
    },
    /// A checkpoint is missing, damaged or unsupported.
    #[error("{0}")]
    Model(String),
    /// A request can't be run.
    #[error("{0}")]
    Request(String),
}
