//! Streams one answer while other requests share its batches, then shows that it has the bits of a run alone.
//!
//!     cargo run --release --example generate -- [MODEL] [PROMPT]

use std::io::Write;

use samebits::checkpoint::{Checkpoint, DEFAULT_MODEL};
use samebits::engine::{Completion, Engine, Event, Request};
use samebits::ops::Sampling;
use samebits::text::Framing;
use samebits::{Device, DeviceOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let checkpoint = Checkpoint::open(arguments.next().as_deref().unwrap_or(DEFAULT_MODEL))?;
    let mut engine = Engine::load(&checkpoint, Device::open(DeviceOptions::default())?)?;
    let prompt =
        Framing::default().text(arguments.next().as_deref().unwrap_or("Why is the sky blue?"), engine.tokenizer())?;

    let sampling = Sampling { temperature: 0.7, seed: 1, ..Sampling::default() };
    let request = Request { digests: true, ..Request::new(engine.tokenizer().encode_prompt(&prompt)?, sampling, 60) };
    let watched = engine.submit(request.clone())?;
    for sample in 1..8 {
        engine.submit(Request { sample, ..request.clone() })?;
    }

    let mut in_a_batch = Completion::default();
    while !engine.is_idle() {
        for (_, event) in engine.step()?.into_iter().filter(|(id, _)| *id == watched) {
            if let Event::Text(text) = &event {
                print!("{text}");
                std::io::stdout().flush()?;
            }
            in_a_batch.push(event)?;
        }
    }

    let alone = engine.complete(Request { prefix_cache: false, ..request })?;
    println!("\n\nin a batch of 8: {}", in_a_batch.digest.unwrap_or_default());
    println!("alone:           {}", alone.digest.unwrap_or_default());
    assert_eq!(in_a_batch, alone);
    Ok(())
}
