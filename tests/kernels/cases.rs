//! The table of cases on every instruction set and thread count.

use samebits::device::cases;
use samebits::{Device, DeviceOptions, Isa, Numerics, Target};

fn every_cpu_kernel_equals_the_reference(numerics: Numerics) {
    let open = |isa, threads| {
        Device::open(DeviceOptions { target: Target::Cpu, isa: Some(isa), threads: Some(threads), numerics }).unwrap()
    };
    let vectorised = Isa::available().into_iter().filter(|&isa| isa != Isa::Scalar);
    let mut devices: Vec<Device> = vectorised.flat_map(|isa| [1, 2, 3, 7].map(|threads| open(isa, threads))).collect();
    let mut reference = Device::reference(numerics).unwrap();
    for case in cases::all(numerics) {
        let expected = case.run(&mut reference).unwrap();
        for device in &mut devices {
            case.check(device, &expected).unwrap();
        }
    }
}

#[test]
fn every_portable_kernel_equals_the_reference() {
    every_cpu_kernel_equals_the_reference(Numerics::Portable);
}

#[test]
fn every_hopper_kernel_equals_the_reference() {
    every_cpu_kernel_equals_the_reference(Numerics::Hopper);
}
