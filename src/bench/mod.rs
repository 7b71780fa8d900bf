//! Kernels and the engine against batch size: how fast, how near the machine's limit, and whether the bits held.

// Each file imports only from the groups above its own.
mod ulps;

mod meter;

mod report;
mod workload;

mod attention;
mod matmul;
#[cfg(feature = "html")]
mod view;

mod counts;
mod kernels;

mod ceilings;
mod engine;

pub use self::attention::Heads;
pub use self::ceilings::IntegerCeilings;
pub use self::counts::{attention_heads, matmul_shapes};
pub use self::engine::{decode, prefill};
pub use self::kernels::Kernel;
pub use self::meter::{Ceilings, CublasRow, Meter, Row};
pub use self::report::Report;
pub use self::ulps::Ulps;
pub use self::workload::Workload;
