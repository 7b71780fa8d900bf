//! Choosing a back end.

use std::collections::HashSet;
use std::{fmt, str::FromStr};

use super::{Device, Isa, cases};
#[cfg(feature = "cuda")]
use crate::cuda::{self, Card, Cuda};
use crate::numerics::{Numerics, Operand};
use crate::{Error, Result, cpu};

const MAX_THREADS: usize = 1024;

/// The hardware to run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Target {
    /// The first GPU if there is one that runs the profile and no instruction set is named, or else the CPU. See
    /// [`Device::fallback_reason`].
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

/// The hardware that a model's layers are divided over, in order, such as `cuda:0,cuda:1,cpu`. It may be one [`Target`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Targets(Vec<Target>);

impl Targets {
    /// Each of them. There is at least one.
    pub fn as_slice(&self) -> &[Target] {
        &self.0
    }
}

impl Default for Targets {
    fn default() -> Self {
        Target::default().into()
    }
}

impl From<Target> for Targets {
    fn from(target: Target) -> Self {
        Self(vec![target])
    }
}

impl fmt::Display for Targets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Target::to_string).collect::<Vec<_>>().join(","))
    }
}

impl FromStr for Targets {
    type Err = Error;

    fn from_str(names: &str) -> Result<Self> {
        let targets: Vec<Target> = names.split(',').map(|name| name.trim().parse()).collect::<Result<_>>()?;
        let mut seen = HashSet::new();
        let problem = if targets.len() > 1 && targets.contains(&Target::Auto) {
            "must name each device of a list, so auto can't be in one".into()
        } else if let Some(repeated) = targets.iter().find(|&target| !seen.insert(target)) {
            format!("names {repeated} twice")
        } else {
            return Ok(Self(targets));
        };
        Err(Error::Parameter { name: "device", problem })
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

impl DeviceOptions {
    pub(super) fn check(self) -> Result<()> {
        if let (Target::Cuda(_), Some(isa)) = (self.target, self.isa) {
            let problem = format!("{isa} is a CPU's instruction set, so it can't go with the device {}", self.target);
            return Err(Error::Parameter { name: "isa", problem });
        }
        self.threads.map(checked_threads).transpose().map(drop)
    }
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
        options.check()?;
        let DeviceOptions { target, isa, threads, numerics } = options;
        let cpu = || Ok(Self::new(cpu::open(isa, threads, numerics)?, numerics));
        match (target, isa) {
            (Target::Cuda(ordinal), _) => UncheckedGpu::open(ordinal, numerics)?.with_the_arithmetic()?.check(),
            (Target::Cpu, _) | (Target::Auto, Some(_)) => cpu(),
            (Target::Auto, None) => match UncheckedGpu::first(numerics) {
                Ok(Some(gpu)) => gpu.check(),
                Ok(None) => cpu(),
                Err(mistake @ Error::Parameter { .. }) => Err(mistake),
                Err(reason) => Ok(Self { fallback_reason: Some(reason.to_string()), ..cpu()? }),
            },
        }
    }

    /// Opens each of `targets` in place of `options.target`. The instruction set is for the CPU among them.
    pub fn open_all(targets: &Targets, options: DeviceOptions) -> Result<Vec<Self>> {
        let has_cpu = targets.0.contains(&Target::Cpu);
        let open = |&target: &Target| {
            let isa = options.isa.filter(|_| target == Target::Cpu || !has_cpu);
            Self::open(DeviceOptions { target, isa, ..options })
        };
        targets.0.iter().map(open).collect()
    }

    /// Why [`Target::Auto`] took the CPU although the machine has an NVIDIA GPU, in one line.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    /// The profile that would put this GPU's tensor cores to work on such operands, if the present one leaves them
    /// idle. It is faster, and has other bits. This may open the GPU again, to check its tensor cores.
    pub fn faster_profile(&self, operand: Operand) -> Option<Numerics> {
        let ordinal = self.gpu.filter(|_| self.numerics == Numerics::Portable)?;
        UncheckedGpu::tensor_cores(ordinal).filter(|numerics| numerics.operands().contains(&operand))
    }
}

/// A GPU that has not been checked yet.
pub(super) struct UncheckedGpu {
    pub device: Device,
    /// The GPU again, choosing for small shapes the tiles that it otherwise keeps for large ones.
    pub largest_tiles: Device,
}

impl UncheckedGpu {
    /// Fails if its tensor cores have other arithmetic than the profile's. Such a GPU is sound, but doesn't run it.
    fn with_the_arithmetic(mut self) -> Result<Self> {
        let numerics = self.device.numerics;
        let (edges, _) = cases::edges_and_rest(numerics);
        // Integer sums have no edges, so their instructions are tried alone.
        let probed = self.device.gpu.filter(|_| numerics == Numerics::Int8);
        let probes = probed.map(|ordinal| Self::probe(ordinal, numerics)).transpose()?.unwrap_or_default();
        let checked = match probes.into_iter().flatten().next() {
            Some(wrong) => Err(Error::Device(wrong)),
            None => cases::check_quick_cases(edges, &mut self.device, &mut self.largest_tiles),
        };
        checked.map_err(|error| {
            Error::Device(format!(
                "the GPU's tensor cores don't compute the {numerics} profile, \
                 so use --numerics portable, or --device cpu to replay it: {error}"
            ))
        })?;
        Ok(self)
    }

    fn check(mut self) -> Result<Device> {
        let refuse = |error| Error::Device(format!("the GPU failed its check, so use --device cpu: {error}"));
        let (_, rest) = cases::edges_and_rest(self.device.numerics);
        cases::check_quick_cases(rest, &mut self.device, &mut self.largest_tiles).map_err(refuse)?;
        Ok(self.device)
    }
}

#[cfg(feature = "cuda")]
impl UncheckedGpu {
    /// The first GPU, if the machine has any.
    fn first(numerics: Numerics) -> Result<Option<Self>> {
        if cuda::is_absent() {
            return Ok(None);
        }
        cuda::check_usable(0, numerics)?;
        Self::open(0, numerics)?.with_the_arithmetic().map(Some)
    }

    pub fn count() -> usize {
        cuda::count().unwrap_or(0)
    }

    pub fn open(ordinal: usize, numerics: Numerics) -> Result<Self> {
        let open = || Cuda::open(ordinal, numerics);
        let device = |cuda| Device { gpu: Some(ordinal), ..Device::new(Box::new(cuda), numerics) };
        Ok(Self { device: device(open()?), largest_tiles: device(open()?.with_largest_tiles()) })
    }

    /// The profile that the GPU's tensor cores compute. That of an H100 defines `hopper`, and needs no check.
    fn tensor_cores(ordinal: usize) -> Option<Numerics> {
        let card = Card::for_profile(ordinal, Numerics::Portable).ok()?;
        let numerics = card.tensor_cores();
        (card.is_hopper() || Self::open(ordinal, numerics).and_then(Self::with_the_arithmetic).is_ok())
            .then_some(numerics)
    }

    /// For each inline instruction, what it gets wrong, if anything.
    pub fn probe(ordinal: usize, numerics: Numerics) -> Result<Vec<Option<String>>> {
        Cuda::open(ordinal, numerics)?.probe()
    }

    pub fn candidates(ordinal: usize, numerics: Numerics) -> Result<Vec<(&'static str, &'static [&'static str])>> {
        cuda::candidates(ordinal, numerics)
    }
}

#[cfg(not(feature = "cuda"))]
impl UncheckedGpu {
    fn first(_: Numerics) -> Result<Option<Self>> {
        Ok(None)
    }

    pub fn count() -> usize {
        0
    }

    pub fn open(_: usize, _: Numerics) -> Result<Self> {
        Err(Error::Device("this build has no CUDA back end: build it with the feature `cuda`".into()))
    }

    fn tensor_cores(_: usize) -> Option<Numerics> {
        None
    }

    pub fn probe(_: usize, _: Numerics) -> Result<Vec<Option<String>>> {
        Ok(Vec::new())
    }

    pub fn candidates(ordinal: usize, numerics: Numerics) -> Result<Vec<(&'static str, &'static [&'static str])>> {
        Self::open(ordinal, numerics).map(|_| Vec::new())
    }
}

pub(super) fn checked_threads(threads: usize) -> Result<usize> {
    if (1..=MAX_THREADS).contains(&threads) {
        return Ok(threads);
    }
    Err(Error::Parameter { name: "threads", problem: format!("must be from 1 to {MAX_THREADS}, not {threads}") })
}
