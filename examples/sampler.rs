//! Reproducible sampling from a model of your own: here, a melody that prefers small steps.

use samebits::Device;
use samebits::device::slices;
use samebits::ops::{Sampler, Sampling};

const NOTES: [&str; 8] = ["C", "D", "E", "F", "G", "A", "B", "C'"];

fn logits(previous: u32) -> Vec<f32> {
    // -inf masks a token: no note may follow itself.
    let logit = |note: u32| if note == previous { f32::NEG_INFINITY } else { -(note.abs_diff(previous) as f32) };
    (0..NOTES.len() as u32).map(logit).collect()
}

fn main() -> samebits::Result<()> {
    let mut device = Device::cpu()?;
    let sampling = Sampling { temperature: 0.9, top_p: 0.95, frequency_penalty: 0.3, seed: 7, ..Sampling::default() };
    // The seed, the prompt and the sample's index fix the noise, so these lines are the same on every machine.
    for sample in 0..3 {
        let mut melody = vec![0];
        let mut sampler = Sampler::new(&sampling, NOTES.len(), &melody, sample)?;
        for _ in 0..12 {
            let note = slices::sample(&mut device, &logits(melody[melody.len() - 1]), sampler.draw())?.token;
            sampler.accept(note);
            melody.push(note);
        }
        println!("{}", melody.iter().map(|&note| NOTES[note as usize]).collect::<Vec<_>>().join(" "));
    }
    Ok(())
}
