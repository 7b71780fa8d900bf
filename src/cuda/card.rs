//! What a model of GPU can run.

use std::fmt;

use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::driver::{Gpu, count};
use crate::numerics::Numerics;
use crate::{Error, Result};

/// A GPU that the kernels can run on.
#[derive(Clone)]
pub(crate) struct Card {
    pub(super) gpu: Gpu,
    pub(super) name: String,
    major: usize,
    minor: usize,
}

impl Card {
    /// Fails, without taking any of its memory, unless there is such a GPU and it is of a kind that runs the profile.
    pub fn for_profile(ordinal: usize, numerics: Numerics) -> Result<Self> {
        let present = count()?;
        if ordinal >= present {
            return Err(Error::Device(format!("there is no cuda:{ordinal}: the driver reports {present} GPU(s)")));
        }
        let gpu = Gpu::get(ordinal)?;
        let card = Self {
            gpu,
            name: gpu.name()?,
            major: gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            minor: gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        };
        if card.major < 8 {
            return Err(Error::Device(format!("{card}, but the kernels need 8.0 or later")));
        }
        let own = card.tensor_cores();
        if ![Numerics::Portable, Numerics::Int8, own].contains(&numerics) {
            return Err(Error::Device(format!(
                "{card}, but the {numerics} profile is the arithmetic of other tensor cores; \
                 use --numerics {own}, int8 or portable, or --device cpu to replay it"
            )));
        }
        Ok(card)
    }

    /// The profile that its tensor cores are expected to compute. Only the edge cases show whether they do.
    pub fn tensor_cores(&self) -> Numerics {
        if self.major == 8 { Numerics::Ampere } else { Numerics::Hopper }
    }

    /// Whether it is an H100, an H200 or their like, which have machine code and tiles of their own.
    pub fn is_hopper(&self) -> bool {
        self.major == 9
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} has compute capability {}.{}", self.name, self.major, self.minor)
    }
}
