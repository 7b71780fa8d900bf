//! Log-probabilities against those of transformers in f32.

use std::path::Path;

use samebits::Operand;
use samebits::model::Model;

use crate::support::{TINY, load, read_json, score, tiny};

pub fn assert_accurate(model: &mut Model, expected: &Path) {
    let reference = read_json(expected);
    let ids: Vec<u32> = serde_json::from_value(reference["token_ids"].clone()).unwrap();
    let logprobs: Vec<f64> = serde_json::from_value(reference["logprobs"].clone()).unwrap();
    let outcomes = score(model, &ids, 512);
    assert_eq!(outcomes.len(), logprobs.len());
    let errors = outcomes.iter().zip(&logprobs).map(|(outcome, exact)| (f64::from(outcome.logprob) - exact).abs());
    let error = errors.sum::<f64>() / logprobs.len() as f64;
    let bar = match model.operand() {
        Operand::Bf16 => 0.8 * reference["transformers_bf16_mean_abs_error"].as_f64().unwrap(),
        Operand::F32 => 0.0005,
    };
    println!("{}, {}: mean error {error:.6}, bar {bar:.6}", model.checkpoint().name(), model.device().numerics());
    assert!(error <= bar, "{}: the mean error {error} is above {bar}", expected.display());
}

#[test]
fn every_tiny_model_meets_the_accuracy_bar() {
    for name in TINY {
        assert_accurate(&mut load(&tiny(name)).unwrap(), &tiny(name).join("expected.json"));
    }
}
