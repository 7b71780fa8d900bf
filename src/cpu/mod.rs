//! SIMD kernels, chosen at run time.

mod isa;

pub use isa::Isa;

use crate::Result;
use crate::numerics::Numerics;
use crate::ops::Backend;
use crate::reference::Reference;

pub(crate) fn open(_: Option<Isa>, _: Option<usize>, numerics: Numerics) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Reference::new(numerics)))
}
