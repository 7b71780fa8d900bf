//! The results of a benchmark, as they are stored.

use serde::Serialize;

use super::ceilings::IntegerCeilings;
use super::meter::{Ceilings, Row};
use crate::Device;

/// The version of a [`Report`]'s JSON form.
const FORMAT: u32 = 2;

/// The results of one `samebits bench`.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The version of this layout.
    pub format: u32,
    /// The version of samebits.
    pub version: &'static str,
    /// The model whose shapes or weights were used.
    pub model: String,
    /// The hardware and instruction set.
    pub device: String,
    /// CPU threads.
    pub threads: usize,
    /// The numerics profile.
    pub numerics: &'static str,
    /// The version of cuBLAS, if it was timed.
    pub cublas: Option<String>,
    /// What the machine can do at most.
    pub ceilings: Ceilings,
    /// In the `int8` profile on a CPU, what it can do at most with each width of weight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub integer_ceilings: Option<IntegerCeilings>,
    /// The measurements.
    pub rows: Vec<Row>,
    #[serde(skip)]
    is_cpu: bool,
}

impl Report {
    /// A report with no rows yet.
    pub fn new(model: &str, device: &Device, ceilings: Ceilings) -> Self {
        Self {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION"),
            model: model.into(),
            device: device.name(),
            threads: device.threads(),
            numerics: device.numerics().name(),
            cublas: None,
            ceilings,
            integer_ceilings: None,
            rows: Vec::new(),
            is_cpu: device.is_cpu(),
        }
    }

    /// How a share of the ceiling can pass 100%, if one does.
    pub fn above_ceiling(&self) -> Option<&'static str> {
        self.rows.iter().any(|row| row.share_of_ceiling > 1.0).then_some(if self.is_cpu {
            "A share above 100%: GB/s counts every byte at its nominal size, as if it came from memory. Fewer do: a \
             small input stays in the CPU's caches, and bf16 weights may be held in 12 bits. The ceilings are also \
             measured once, and move with the machine's other load."
        } else {
            "A share above 100%: a GPU's ceilings are the rates of our own matmul and sum on one large input, which \
             another shape can beat. GB/s also counts every byte as if it came from memory, though some come from L2."
        })
    }

    /// Whether batching changed no bit in any row.
    pub fn bits_held(&self) -> bool {
        self.rows.iter().all(|row| row.bits_held)
    }
}
