//! Sweeps over temperature.

use approx::assert_relative_eq;
use samebits::audit::Sweep;
use samebits::engine::Limits;
use samebits::receipt::Settings;

use crate::{go_on, job, tiny};

#[test]
fn a_sweep_is_the_same_at_any_batch_size_and_its_answers_are_the_requests_own_samples() {
    let mut engine = tiny("llama");
    let sweep = Sweep::new(job(&engine, Settings { top_k: Some(3), seed: Some(5), ..Settings::default() }, 3));
    let report = sweep.run(&mut engine, go_on).unwrap();
    engine.set_limits(Limits { max_batch: 3, ..engine.limits() }).unwrap();
    assert_eq!(sweep.run(&mut engine, go_on).unwrap(), report);
    assert!(report.is_complete());

    for at in &report.temperatures {
        let mut job = sweep.job.clone();
        job.parameters.temperature = at.temperature;
        let texts: Vec<String> =
            (0..20).map(|index| engine.complete(job.sample(index).request()).unwrap().text).collect();
        assert!(at.answers.iter().all(|answer| answer.count == texts.iter().filter(|&t| *t == answer.text).count()));
        assert!(at.answers.is_sorted_by(|a, b| a.count >= b.count));
        assert!(at.answers.iter().all(|answer| answer.logprob >= at.answers[at.least_likely.unwrap()].logprob));
    }
}

#[test]
fn each_stage_of_the_sampler_reshapes_the_first_token_in_turn() {
    let mut engine = tiny("llama");
    let job = job(&engine, Settings { top_k: Some(4), min_p: Some(1.0), ..Settings::default() }, 1);
    let report = Sweep { temperatures: vec![0.5], ..Sweep::new(job) }.run(&mut engine, go_on).unwrap();
    let [cooled, top_k, top_p, min_p] = &report.temperatures[0].first_token[..] else { panic!("four stages") };

    let odds = report.first_tokens[0].probability / report.first_tokens[1].probability;
    assert_relative_eq!(cooled.probabilities[0] / cooled.probabilities[1], odds * odds, max_relative = 1e-4);
    assert_eq!((top_k.tokens_kept, top_k.probabilities[4]), (4, 0.0));
    assert_relative_eq!(top_k.probabilities.iter().sum::<f64>(), 1.0, epsilon = 1e-12);
    assert_eq!((top_k.applied, top_p.applied, min_p.applied), (true, false, true));
    assert_eq!((min_p.tokens_kept, report.temperatures[0].distinct_answers), (1, 1));
}
