//! Choosing a back end.

use std::{fmt, str::FromStr};

use super::{Device, Isa};
use crate::numerics::Numerics;
use crate::{Error, Result, cpu};

const MAX_THREADS: usize = 1024;

/// The hardware to run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Target {
    /// The first GPU if there is one that runs the profile and no instruction set is named, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| Error::Parameter {
            name: "device",
            problem: format!("must be auto, cpu, cuda or cuda:N, not {name:?}"),
        })
    }
}

/// How to open a [`Device`]. Only `numerics` affects the bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceOptions {
    /// The hardware.
    pub target: Target,
    /// The CPU's instruction set; by default its fastest.
    pub isa: Option<Isa>,
    /// CPU threads, from 1 to 1,024; by default one for each core that the process may use.
    pub threads: Option<usize>,
    /// The profile.
    pub numerics: Numerics,
}

impl Device {
    /// The CPU at its fastest, with the `portable` profile.
    pub fn cpu() -> Result<Self> {
        Self::open(DeviceOptions { target: Target::Cpu, ..DeviceOptions::default() })
    }

    /// The scalar reference of a profile.
    pub fn reference(numerics: Numerics) -> Result<Self> {
        Self::open(DeviceOptions { target: Target::Cpu, isa: Some(Isa::Scalar), threads: None, numerics })
    }

    /// Opens a device. A GPU is first checked against the reference, and refused if it gives other bits.
    pub fn open(options: DeviceOptions) -> Result<Self> {
        let DeviceOptions { target, isa, threads, numerics } = options;
        let threads = threads.map(checked_threads).transpose()?;
        match target {
            Target::Auto | Target::Cpu => Ok(Self::new(cpu::open(isa, threads, numerics)?, numerics)),
            Target::Cuda(_) => Err(Error::Device("this build has no CUDA back end".into())),
        }
    }
}

pub(super) fn checked_threads(threads: usize) -> Result<usize> {
    if (1..=MAX_THREADS).contains(&threads) {
        return Ok(threads);
    }
    Err(Error::Parameter { name: "threads", problem: format!("must be from 1 to {MAX_THREADS}, not {threads}") })
}
