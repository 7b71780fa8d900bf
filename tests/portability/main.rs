//! The same bits in another build or on another architecture. `scripts/portability-ci` runs these in each.
#![cfg(feature = "engine")]

use std::{env, fs};

use samebits::checkpoint::Checkpoint;
use samebits::device::cases;
use samebits::engine::Engine;
use samebits::numerics::digest::Digest;
use samebits::receipt::{Receipt, Verdict, verify};
use samebits::{Device, DeviceOptions, Isa, Numerics, Target};

fn fastest(numerics: Numerics) -> Device {
    let device = Device::open(DeviceOptions { target: Target::Cpu, numerics, ..DeviceOptions::default() }).unwrap();
    if let Ok(isa) = env::var("EXPECTED_ISA") {
        assert_eq!(Isa::available().last(), Some(&isa.parse().unwrap()));
    }
    device
}

/// The first build to run this records the reference's digests in the file, and every build must then give them.
#[test]
#[ignore = "compares builds"]
fn every_case_has_the_bits_that_the_first_build_recorded() {
    let file = env::var("CASE_DIGESTS").expect("CASE_DIGESTS names the file of digests");
    let mut cases = Numerics::ALL.map(|numerics| (numerics, cases::all(numerics)));
    // Emulated machines are slow, and `ampere` is `hopper`'s code with other constants.
    for (numerics, cases) in &mut cases {
        cases.retain(|case| case.quick || *numerics != Numerics::Ampere);
    }
    // For a CPU that differs from an earlier one in a single profile.
    let is_wanted = |profile: &str| env::var("CASE_PROFILE").map_or(true, |wanted| wanted == profile);
    let digests = |open: fn(Numerics) -> Device| {
        let mut lines = Vec::new();
        for (numerics, cases) in cases.iter().filter(|(numerics, _)| is_wanted(numerics.name())) {
            let mut device = open(*numerics);
            for case in cases {
                let digest = Digest::of_logits(bytemuck::cast_slice(&case.run(&mut device).unwrap()));
                lines.push(format!("{digest:.16} {numerics} {} {}", case.op, case.name));
            }
        }
        lines
    };
    if !fs::exists(&file).unwrap() {
        fs::write(&file, digests(|numerics| Device::reference(numerics).unwrap()).join("\n")).unwrap();
    }
    let (recorded, ours) = (fs::read_to_string(file).unwrap(), digests(fastest));
    let recorded: Vec<&str> = recorded.lines().filter(|line| line.split(' ').nth(1).is_some_and(is_wanted)).collect();
    assert!(!ours.is_empty() && recorded.len() == ours.len());
    recorded.into_iter().zip(ours).for_each(|(recorded, ours)| assert_eq!(recorded, ours));
}

#[test]
fn every_stored_receipt_verifies() {
    let mut verified = 0;
    for file in fs::read_dir("tests/fixtures/receipts").unwrap() {
        for line in fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            let receipt = Receipt::parse(line).unwrap();
            let device = fastest(receipt.numerics.profile.parse().unwrap());
            let mut engine = Engine::load(&Checkpoint::open(&receipt.model.name).unwrap(), device).unwrap();
            assert_eq!(verify(&mut engine, receipt).unwrap(), Verdict::Verified, "{line}");
            verified += 1;
        }
    }
    assert!(verified >= 20);
}
