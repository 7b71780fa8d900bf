//! Arguments that don't fit get an error that names the op and the shapes.

use samebits::device::slices;
use samebits::ops::{
    Attention, Batch, CacheShape, Elements, Format, KvShape, Matrix, Reduction, Sequence, Shape, Softmax, Storage,
    WeightsSource,
};
use samebits::{Device, DeviceOptions, Isa, Numerics, Operand, Result, Target};

use crate::{devices, weights};

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("it must fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains('\n'), "{message}");
}

#[test]
fn shapes_that_do_not_fit_are_named() {
    let device = &mut Device::cpu().unwrap();
    let (x, shape) = ([0.0; 6], Shape::new(2, 3));
    let w = weights(device, &[0.0; 20], Shape::new(5, 4), Operand::Bf16);
    assert_says(slices::matmul(device, &x, shape, &w), &["matmul", "[2 x 3]", "[5 x 4]"]);
    assert_says(slices::rms_norm(device, &x, shape, &[1.0; 4], 0.1), &["norm", "[2 x 3]", "[1 x 4]"]);
    assert_says(slices::rope(device, &x, shape, &x, 3), &["rope", "even", "[2 x 3]"]);
    assert_says(slices::embed(device, &w, &[0, 5]), &["embed", "index 5", "[5 x 4]"]);
    assert_says(slices::argmax(device, &[], Shape::new(2, 0)), &["argmax", "[2 x 0]"]);
    assert_says(slices::reduce(device, &x, Shape::new(2, 4), Reduction::Sum), &["6 values", "[2 x 4]"]);
    assert_says(device.zeros(Shape::new(usize::MAX, 2), Format::Plain), &["out of memory"]);
}

#[test]
fn a_tensor_of_another_device_or_a_view_is_no_output() {
    let (mut device, mut other) = (Device::cpu().unwrap(), Device::cpu().unwrap());
    let (values, shape) = ([0.0; 6], Shape::new(2, 3));
    let (x, mut view) = (device.tensor(&values, shape).unwrap(), device.view(&values, shape).unwrap());
    let mut foreign = other.tensor(&values, shape).unwrap();
    assert_says(device.softmax(&x, Softmax::Log, &mut foreign), &["softmax", "not made by this device"]);
    assert_says(device.softmax(&x, Softmax::Log, &mut view), &["softmax", "read-only"]);
}

#[test]
fn weights_are_never_narrowed() {
    let parts = [Matrix { elements: Elements::F32(&[2049.0]), shape: Shape::new(1, 1) }];
    let narrowed = WeightsSource::stored_as(Storage::Bf16, &parts);
    assert_says(Device::cpu().unwrap().weights(&narrowed), &["lose precision"]);
    assert_says(Device::reference(Numerics::Hopper).unwrap().weights(&WeightsSource::new(&parts)), &["hopper", "bf16"]);
}

#[test]
fn a_refill_replaces_the_numbers_and_one_that_does_not_fit_changes_nothing() {
    for mut device in devices(Numerics::Portable) {
        let (device, shape) = (&mut device, Shape::new(2, 2));
        let mut w = weights(device, &[1.0; 4], shape, Operand::F32);
        let product = |device: &mut Device, w: &_| slices::matmul(device, &[1.0, 10.0], Shape::new(1, 2), w).unwrap();
        let parts = [Matrix { elements: Elements::F32(&[1.0, 2.0, 3.0, 4.0]), shape }];
        let (flat, short) = (Shape::new(1, 4), Elements::F32(&[1.0]));
        let narrow = [Matrix { elements: Elements::Bf16(&[samebits::bf16::ONE; 4]), shape }];
        let source = WeightsSource::new(&parts);
        for (wrong, cause) in [
            (WeightsSource::new(&[Matrix { shape: flat, ..parts[0] }]), "[1 x 4]"),
            (WeightsSource::new(&[Matrix { elements: short, shape }]), "1 values"),
            (WeightsSource::new(&narrow), "in bf16"),
            (WeightsSource { groups: 2, ..source }, "2 group"),
            (WeightsSource { gated: true, ..source }, "gated"),
            (WeightsSource { bias: Some(&[0.0; 2]), ..source }, "a bias"),
        ] {
            assert_says(device.refill(&mut w, &wrong), &["refill", "[2 x 2]", cause]);
        }
        assert_says(Device::cpu().unwrap().refill(&mut w, &source), &["refill", "not made by this device"]);
        assert_eq!(product(device, &w), [11.0, 11.0]);
        device.refill(&mut w, &source).unwrap();
        assert_eq!(product(device, &w), [21.0, 43.0]);
    }
}

#[test]
fn a_batch_cannot_reach_outside_its_own_pages() {
    let (device, batch) = (&mut Device::cpu().unwrap(), &mut Batch::default());
    let sequence = |start, rows, pages: &[u32]| Sequence { start, rows, pages: pages.into() };
    assert_says(device.set_batch(batch, vec![sequence(10, 7, &[0])]), &["17 positions", "1 pages"]);
    assert_says(device.set_batch(batch, vec![sequence(0, 1, &[3]), sequence(5, 1, &[3])]), &["page 3"]);
    assert_says(device.set_batch(batch, vec![sequence(0, 1, &[3]), sequence(16, 1, &[3, 4])]), &["page 3"]);

    device.set_batch(batch, vec![sequence(16, 1, &[0, 1]), sequence(16, 1, &[0, 2])]).unwrap();
    let shape = CacheShape { pages: 2, layers: vec![KvShape { kv_heads: 1, head_dim: 2, operand: Operand::F32 }] };
    let [qkv, mut out] = [6, 2].map(|cols| device.zeros(Shape::new(2, cols), Format::Plain).unwrap());
    let attention = Attention::new(batch, 0, 1, 1.0);
    let mut cache = device.kv_cache(shape).unwrap();
    assert_says(device.attend(&qkv, attention, &mut cache, &mut out), &["attend", "page 2", "2 pages"]);
}

#[test]
fn an_instruction_set_that_the_cpu_lacks_is_named() {
    let isa = Isa::ALL.into_iter().find(|isa| !Isa::available().contains(isa));
    let options = DeviceOptions { target: Target::Cpu, isa, ..DeviceOptions::default() };
    assert_says(Device::open(options), &[isa.unwrap().name(), "scalar"]);
    assert_says(Device::open(DeviceOptions { threads: Some(0), isa: None, ..options }), &["threads", "not 0"]);
}
