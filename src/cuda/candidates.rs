//! Kernels and launch modes that have not run, or not been timed, on hardware. None changes a bit.
//!
//! Each is off unless `SAMEBITS_CUDA_CANDIDATES` names it. `scripts/gpu-check` checks and times them all.

use std::ops::RangeInclusive;

use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::driver::Gpu;
use super::wgmma::is_wgmma;
use crate::numerics::Numerics;
use crate::{Error, Result};

const VARIABLE: &str = "SAMEBITS_CUDA_CANDIDATES";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Candidate {
    /// A kernel may start while the one before it ends.
    EarlyLaunch,
    /// An engine issues a decode step before it has read the last one's tokens.
    RunAhead,
    /// The `portable` matmul of 8 rows keeps its inputs in shared memory.
    StagedInputs,
    /// Decode attention's first pages come into L2 while its heads are prepared.
    WarmCache,
    /// Decodes that fill the GPU evenly as they are don't run their spans side by side.
    WholeDecodes,
    /// Matmuls of many rows by wgmma. These differ in their largest tile.
    Wgmma128x256,
    Wgmma256x128,
    Wgmma256x256,
    /// Matmuls of few rows by wgmma.
    WgmmaFewRows,
    /// The experts' matmuls by wgmma.
    WgmmaExperts,
    /// Prefill attention by wgmma.
    WgmmaAttention,
    /// Integer matmuls of many rows by wgmma: with rotated weights, and with a GGUF's blocks.
    WgmmaRotated,
    WgmmaBlocks,
}

struct Row {
    candidate: Candidate,
    name: &'static str,
    /// The compute capabilities that can run it, as 10 x major + minor.
    capabilities: RangeInclusive<usize>,
    profiles: &'static [Numerics],
    /// The work of `samebits bench` whose speed it changes.
    work: &'static [&'static str],
}

/// No GPU before or after compute capability 9.0 has wgmma.
const fn wgmma(candidate: Candidate, name: &'static str, work: &'static [&'static str]) -> Row {
    Row { candidate, name, capabilities: 90..=90, profiles: &[Numerics::Hopper], work }
}

const TABLE: &[Row] = &[
    Row {
        candidate: Candidate::EarlyLaunch,
        name: "early-launch",
        // Later GPUs' code is made from the PTX of 8.0, which can't wait.
        capabilities: 90..=90,
        profiles: &Numerics::ALL,
        work: &["decode"],
    },
    Row {
        candidate: Candidate::RunAhead,
        name: "run-ahead",
        capabilities: 80..=usize::MAX,
        profiles: &Numerics::ALL,
        work: &["decode"],
    },
    Row {
        candidate: Candidate::StagedInputs,
        name: "staged-inputs",
        capabilities: 80..=usize::MAX,
        profiles: &[Numerics::Portable],
        work: &["matmul"],
    },
    Row {
        candidate: Candidate::WarmCache,
        name: "warm-cache",
        capabilities: 80..=usize::MAX,
        profiles: &Numerics::ALL,
        work: &["attention"],
    },
    Row {
        candidate: Candidate::WholeDecodes,
        name: "whole-decodes",
        capabilities: 90..=90,
        profiles: &[Numerics::Portable],
        work: &["attention"],
    },
    wgmma(Candidate::Wgmma128x256, "wgmma-128x256", &["matmul", "prefill"]),
    wgmma(Candidate::Wgmma256x128, "wgmma-256x128", &["matmul", "prefill"]),
    wgmma(Candidate::Wgmma256x256, "wgmma-256x256", &["matmul", "prefill"]),
    wgmma(Candidate::WgmmaFewRows, "wgmma-few-rows", &["matmul", "decode"]),
    wgmma(Candidate::WgmmaExperts, "wgmma-experts", &["prefill", "decode"]),
    wgmma(Candidate::WgmmaAttention, "wgmma-attention", &["attention", "prefill"]),
    Row { profiles: &[Numerics::Int8], ..wgmma(Candidate::WgmmaRotated, "wgmma-rotated", &["matmul", "prefill"]) },
    Row { profiles: &[Numerics::Int8], ..wgmma(Candidate::WgmmaBlocks, "wgmma-blocks", &["prefill"]) },
];

fn capability(gpu: Gpu) -> Result<usize> {
    let major = gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(10 * major + gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}

impl Row {
    fn runs_on(&self, capability: usize, numerics: Numerics) -> bool {
        self.capabilities.contains(&capability) && self.profiles.contains(&numerics)
    }
}

/// The name and the work of each candidate that this GPU can run in this profile.
pub fn available(gpu: Gpu, numerics: Numerics) -> Result<Vec<(&'static str, &'static [&'static str])>> {
    let capability = capability(gpu)?;
    Ok(TABLE.iter().filter(|row| row.runs_on(capability, numerics)).map(|row| (row.name, row.work)).collect())
}

/// The candidates that are turned on.
pub struct Candidates(Vec<Candidate>);

impl Candidates {
    pub fn from_environment(gpu: Gpu, numerics: Numerics) -> Result<Self> {
        let (names, capability) = (std::env::var_os(VARIABLE).unwrap_or_default(), capability(gpu)?);
        let refuse = |problem| Err(Error::Parameter { name: VARIABLE, problem });
        let find = |name: &str| match TABLE.iter().find(|row| row.name == name) {
            Some(row) if row.runs_on(capability, numerics) => Ok(row.candidate),
            Some(row) if row.profiles.contains(&numerics) => {
                let (major, minor) = (capability / 10, capability % 10);
                refuse(format!("names {name}, which a GPU of compute capability {major}.{minor} can't run"))
            }
            Some(_) => refuse(format!("names {name}, which is not for the {numerics} profile")),
            None => {
                let known: Vec<&str> = TABLE.iter().map(|row| row.name).collect();
                refuse(format!("must hold only {}, not {name:?}", known.join(", ")))
            }
        };
        let names = names.to_string_lossy();
        names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(find).collect::<Result<_>>().map(Self)
    }

    pub fn use_wgmma(&self) -> bool {
        TABLE.iter().any(|row| is_wgmma(row.name) && self.has(row.candidate))
    }

    pub fn has(&self, candidate: Candidate) -> bool {
        self.0.contains(&candidate)
    }
}
