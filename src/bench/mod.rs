//! Kernels and the engine against batch size: how fast, how near the machine's limit, and whether the bits held.

mod attention;
mod ceilings;
mod engine;
mod kernels;
#[cfg(feature = "html")]
mod report;

use std::time::{Duration, Instant};

use serde::Serialize;

pub use self::attention::Heads;
pub use self::ceilings::Ceilings;
pub use self::engine::{decode, prefill};
pub use self::kernels::{Kernel, Workload};
use crate::checkpoint::{Config, Family};
use crate::ops::Shape;
use crate::{Device, Result};

/// The version of a [`Report`]'s JSON form.
const FORMAT: u32 = 1;

/// The shapes of the matmuls in one layer of a model: QKV, the projection, and the two of the MLP or of an expert.
pub fn matmul_shapes(config: &Config) -> Vec<Shape> {
    let Config { hidden, heads, kv_heads, head_dim, .. } = *config;
    let intermediate = config.mixture.map_or(config.intermediate, |mixture| mixture.intermediate);
    let up = if config.family == Family::Gpt2 { intermediate } else { 2 * intermediate };
    let shapes =
        [((heads + 2 * kv_heads) * head_dim, hidden), (hidden, heads * head_dim), (up, hidden), (hidden, intermediate)];
    shapes.map(|(rows, cols)| Shape::new(rows, cols)).into()
}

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
    /// What the machine can do at most.
    pub ceilings: Ceilings,
    /// The measurements.
    pub rows: Vec<Row>,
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
            ceilings,
            rows: Vec::new(),
        }
    }

    /// Whether batching changed no bit in any row.
    pub fn bits_held(&self) -> bool {
        self.rows.iter().all(|row| row.bits_held)
    }
}

/// One piece of work at one batch size.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    /// What ran.
    pub kernel: &'static str,
    /// Its sizes apart from the batch.
    pub shape: String,
    /// Rows in the batch.
    pub batch: usize,
    /// The median time of one call, or of one decode step.
    pub seconds: f64,
    /// The distance between the quartiles of the times, over their median.
    pub spread: f64,
    /// Rows a second.
    pub tokens_per_s: f64,
    /// Billions of floating-point operations a second.
    pub gflops: f64,
    /// The fewest bytes that the work must move, at the operands' nominal size, in billions a second.
    pub gbytes_per_s: f64,
    /// The larger of those two rates as a share of its ceiling. Data in a cache or in 12 bits can put it above 1.
    pub share_of_ceiling: f64,
    /// The time over that of the control, whose order follows the batch. `None` where the control has no other order.
    pub cost_against_control: Option<f64>,
    /// Whether the last row had the bits that it has alone.
    pub bits_held: bool,
    /// The last row's distance from the result in f64, over that result's size. `None` for the engine.
    pub error_against_f64: Option<f64>,
}

/// How long to measure, and against what.
#[derive(Clone, Copy, Debug)]
pub struct Meter {
    /// Each row is repeated for about this long.
    pub duration: Duration,
    /// The machine's limits.
    pub ceilings: Ceilings,
}

/// The least work that one call does.
#[derive(Clone, Copy, Debug, Default)]
struct Cost {
    flops: f64,
    bytes: f64,
}

/// Sorted times of the real order and of the control's.
struct Times([Vec<f64>; 2]);

impl Meter {
    /// Calls `trial(control)` over and over, in turn with and without the control so that both meet the same noise.
    fn repeat(self, has_control: bool, mut trial: impl FnMut(bool) -> Result<Duration>) -> Result<Times> {
        let (start, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
        // Slow work gets three trials too, unless that would take far longer than was asked.
        while times[0].is_empty() || start.elapsed() / if times[0].len() < 3 { 20 } else { 1 } < self.duration {
            for (index, times) in times.iter_mut().enumerate().take(1 + usize::from(has_control)) {
                times.push(trial(index == 1)?.as_secs_f64().max(1e-9));
            }
        }
        times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        Ok(Times(times))
    }

    fn row(self, kernel: &'static str, shape: String, batch: usize, cost: Cost, times: &Times, bits_held: bool) -> Row {
        let Times([real, control]) = times;
        let quartile = |times: &[f64], which: usize| {
            let place = (times.len() - 1) * which;
            times[place / 4].midpoint(times[place.div_ceil(4)])
        };
        let seconds = quartile(real, 2);
        let (gflops, gbytes_per_s) = (cost.flops / seconds / 1e9, cost.bytes / seconds / 1e9);
        Row {
            kernel,
            shape,
            batch,
            seconds,
            spread: (quartile(real, 3) - quartile(real, 1)) / seconds,
            tokens_per_s: batch as f64 / seconds,
            gflops,
            gbytes_per_s,
            share_of_ceiling: (gflops / self.ceilings.gflops).max(gbytes_per_s / self.ceilings.gbytes_per_s),
            cost_against_control: (!control.is_empty()).then(|| seconds / quartile(control, 2)),
            bits_held,
            error_against_f64: None,
        }
    }
}
