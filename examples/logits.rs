//! Writes the logits after each token but the last, as f32, for each list of token ids on standard input.
//!
//!     echo '[504, 3575, 282]' | cargo run --release --example logits MODEL [NUMERICS] > logits.f32
//!
//! `scripts/compare-accuracy` reads them.

use std::env;
use std::io::{self, Write};

use samebits::checkpoint::{Checkpoint, DEFAULT_MODEL};
use samebits::engine::Engine;
use samebits::model::{Op, Probed};
use samebits::receipt::Score;
use samebits::{Device, DeviceOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let checkpoint = Checkpoint::open(&env::args().nth(1).unwrap_or(DEFAULT_MODEL.into()))?;
    let numerics = env::args().nth(2).map_or(Ok(checkpoint.default_numerics()), |name| name.parse())?;
    let mut engine = Engine::load(&checkpoint, Device::open(DeviceOptions { numerics, ..DeviceOptions::default() })?)?;
    engine.model_mut().set_probe(Some(Box::new(|probed: Probed| {
        if probed.op == Op::Logits {
            io::stdout().write_all(bytemuck::cast_slice(probed.values)).expect("standard output is open");
        }
    })));
    for line in io::stdin().lines() {
        engine.complete(Score::request(serde_json::from_str(&line?)?))?;
        // A cached prefix would have no logits.
        engine.clear_prefix_cache();
    }
    Ok(io::stdout().flush()?)
}
