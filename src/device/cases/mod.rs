//! One table of cases that runs every kernel of a device against the reference.
//!
//! The tests and `samebits doctor` run all of it. Opening a GPU runs the quick cases.

mod arrays;
mod attention;
mod delta_net;
mod integer;
mod matmul;
mod random;
mod replay;
mod rescale;
mod rows;
mod sample;
mod survey;
mod tensor_core;

pub use random::Random;
pub use survey::{Candidate, Finding, Survey};

use super::Device;
use crate::numerics::{Numerics, Operand};
use crate::ops::{Format, Shape, Tensor};
use crate::{Error, Result};

const FORMATS: [Format; 3] = [Format::Plain, Format::Operand(Operand::Bf16), Format::Operand(Operand::F32)];

/// One op on fixed, seeded inputs.
pub struct Case {
    /// The op that it runs.
    pub op: &'static str,
    /// Its shapes and settings.
    pub name: String,
    /// Whether it is among the few small cases that together reach every op, and every kernel of a GPU.
    pub quick: bool,
    run: Box<Run>,
}

type Run = dyn Fn(&mut Device, &mut Random) -> Result<Vec<u32>> + Send + Sync;

impl Case {
    fn new(
        op: &'static str,
        name: String,
        run: impl Fn(&mut Device, &mut Random) -> Result<Vec<u32>> + Send + Sync + 'static,
    ) -> Self {
        Self { op, name, quick: false, run: Box::new(run) }
    }

    fn quick_if(self, quick: bool) -> Self {
        Self { quick, ..self }
    }

    /// Whether a GPU chooses this op's tiles by its number of multiprocessors.
    fn is_tiled(&self) -> bool {
        ["matmul", "experts", delta_net::OP, tensor_core::OP].contains(&self.op)
    }

    /// The bits of everything that the op returns on `device`.
    pub fn run(&self, device: &mut Device) -> Result<Vec<u32>> {
        let bits = (self.run)(device, &mut Random::named(&self.name));
        device.set_order(device.numerics().order())?;
        bits
    }

    /// Runs the case on `device`, and fails unless it gives `expected`, the reference's bits.
    pub fn check(&self, device: &mut Device, expected: &[u32]) -> Result<()> {
        let bits = self.run(device)?;
        let Some(at) = (0..bits.len().max(expected.len())).find(|&at| bits.get(at) != expected.get(at)) else {
            return Ok(());
        };
        let [got, wanted] =
            [&bits[..], expected].map(|bits| bits.get(at).map_or("nothing".into(), |x| format!("{x:#010x}")));
        Err(Error::Device(format!(
            "{} differs from the reference in {} {}: element {at} is {got}, not {wanted}",
            device.name(),
            self.op,
            self.name
        )))
    }
}

/// Every case of a profile, with empty, odd and boundary shapes and with special values.
pub fn all(numerics: Numerics) -> Vec<Case> {
    let operands = numerics.operands();
    let matmuls = |operand| if operand == Operand::Int8 { matmul::router_cases() } else { matmul::cases(operand) };
    let dots = operands.iter().flat_map(|&operand| matmuls(operand).into_iter().chain(attention::cases(operand)));
    rows::cases()
        .into_iter()
        .chain(rescale::cases())
        .chain(sample::cases())
        .chain(dots)
        .chain(integer::cases(numerics))
        .chain(delta_net::cases(numerics))
        .chain(arrays::cases(numerics))
        .chain(tensor_core::cases(numerics))
        .chain([replay::case()])
        .collect()
}

/// The cases of a profile in two parts: those that tell whether a GPU's tensor cores have its arithmetic, and the rest.
pub(super) fn edges_and_rest(numerics: Numerics) -> (Vec<Case>, Vec<Case>) {
    all(numerics).into_iter().partition(|case| case.op == tensor_core::OP)
}

/// With a GPU's `largest_tiles`, the quick cases reach every kernel that a model can.
pub(super) fn check_quick_cases(cases: Vec<Case>, device: &mut Device, largest_tiles: &mut Device) -> Result<()> {
    let mut reference = Device::reference(device.numerics())?;
    cases.into_iter().filter(|case| case.quick).try_for_each(|case| {
        let expected = case.run(&mut reference)?;
        case.check(device, &expected)?;
        if case.is_tiled() { case.check(largest_tiles, &expected) } else { Ok(()) }
    })
}

fn bits(device: &mut Device, x: &Tensor) -> Result<Vec<u32>> {
    Ok(device.to_vec(x)?.into_iter().map(f32::to_bits).collect())
}

/// `values` in a tensor with spare rows. Those hold NaN, which no op may read into its result.
fn tensor(device: &mut Device, values: &[f32], shape: Shape, format: Format) -> Result<Tensor<'static>> {
    let roomy = Shape::new(shape.rows + 2, shape.cols);
    let mut padded = values.to_vec();
    padded.resize(roomy.elements(), f32::NAN);
    let mut tensor = device.tensor(&padded, roomy)?;
    if format != Format::Plain {
        let plain = std::mem::replace(&mut tensor, device.zeros(roomy, format)?);
        device.copy_rows(&plain, None, &mut tensor)?;
    }
    tensor.set_rows(shape.rows)?;
    Ok(tensor)
}

/// Runs `op` on an output full of noise, and returns all its bits with those of the spare rows, which must not change.
fn output(
    device: &mut Device,
    shape: Shape,
    format: Format,
    op: impl FnOnce(&mut Device, &mut Tensor) -> Result<()>,
) -> Result<Vec<u32>> {
    let mut out = tensor(device, &Random::named("output").normal(shape.elements()), shape, format)?;
    op(device, &mut out)?;
    out.set_rows(out.capacity())?;
    bits(device, &out)
}

/// `.ci/run` builds the library's own tests, and no others, with debug assertions.
#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;
    use crate::{DeviceOptions, Isa, Target};

    #[test]
    fn no_case_gives_a_kernel_a_null_misaligned_or_overlapping_pointer() {
        for isa in Isa::available().into_iter().filter(|&isa| isa != Isa::Scalar) {
            for numerics in Numerics::ALL {
                let options = DeviceOptions { target: Target::Cpu, isa: Some(isa), threads: None, numerics };
                let mut device = Device::open(options).unwrap();
                // The compiler's checks are the assertions: each aborts.
                all(numerics).iter().for_each(|case| _ = case.run(&mut device).unwrap());
            }
        }
    }
}
