//! New weights for an engine on the simulator.

#[path = "../../engine/new_weights.rs"]
mod new_weights;

use samebits::checkpoint::Checkpoint;
use samebits::engine::{Engine, Request};
use samebits::model::Model;
use samebits::ops::Sampling;
use samebits::text::Tokenizer;
use samebits::{Device, DeviceOptions, Numerics, Target};

use self::new_weights::NewWeights;
use super::library::{gpu, on_the_simulator};

/// The first request records its decode steps, and the second replays them unless the experts have left MXFP4.
#[test]
#[ignore = "uses the simulator"]
fn steps_that_were_recorded_before_new_weights_compute_with_the_new_ones() {
    on_the_simulator(|| {
        for (family, numerics) in [("qwen3", Numerics::Int8), ("gpt_oss_mxfp4", Numerics::Portable)] {
            let folder = format!("{}/tests/fixtures/reference/tiny/{family}", env!("CARGO_MANIFEST_DIR"));
            let checkpoint = Checkpoint::open(&folder).unwrap();
            let cpu = Device::open(DeviceOptions { target: Target::Cpu, numerics, ..DeviceOptions::default() });
            let [on_gpu, on_cpu] = [gpu(numerics), cpu.unwrap()].map(|device| {
                let (model, tokenizer) = (Model::load(&checkpoint, device), Tokenizer::load(&checkpoint));
                let mut engine = Engine::new(model.unwrap(), tokenizer.unwrap(), Some(1 << 20)).unwrap();
                let request = Request::new(vec![7], Sampling::greedy(), 4);
                let request = Request { digests: true, ignore_eos: true, speculation: false, ..request };
                let mut digests = vec![engine.complete(request.clone()).unwrap().digest];
                for seed in ["first", "second"] {
                    engine.load_weights(&NewWeights::of(&checkpoint, seed).tensors(), None).unwrap();
                    digests.push(engine.complete(request.clone()).unwrap().digest);
                }
                digests
            });
            assert_eq!(on_gpu, on_cpu, "{family}");
            assert!(on_gpu[0] != on_gpu[1] && on_gpu[1] != on_gpu[2], "{family}");
        }
    });
}
