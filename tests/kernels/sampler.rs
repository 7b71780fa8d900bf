//! The sampler's distribution and its edges, on the reference and on every vector kernel.

use samebits::device::slices;
use samebits::ops::{Pick, Processed, Readout, Sampler, Sampling, Shape};
use samebits::{Device, Error, Numerics, reference};

use crate::devices;

const MASKED: f32 = f32::NEG_INFINITY;

fn sampler(sampling: &Sampling, vocabulary: usize) -> Sampler {
    Sampler::new(sampling, vocabulary, &[], 0).unwrap()
}

fn readout(sampler: &Sampler) -> Readout {
    Readout { pick: Pick::Sample(sampler.draw()), top_logprobs: 0, digest: false }
}

/// The tokens at `count` successive positions, drawn as one batch.
fn draws(device: &mut Device, logits: &[f32], mut sampler: Sampler, count: usize) -> Vec<u32> {
    let next = |_| (readout(&sampler), sampler.accept(0)).0;
    let readouts: Vec<Readout> = (0..count).map(next).collect();
    let logits = device.tensor(&logits.repeat(count), Shape::new(count, logits.len())).unwrap();
    device.read_out(&logits, &readouts).unwrap().into_iter().map(|outcome| outcome.unwrap().token).collect()
}

/// Checks that every device gives these tokens and no others.
fn assert_survivors(logits: &[f32], sampling: Sampling, expected: &[u32]) {
    for mut device in devices(Numerics::Portable) {
        let mut tokens = draws(&mut device, logits, sampler(&sampling, logits.len()), 500);
        tokens.sort_unstable();
        tokens.dedup();
        assert_eq!(tokens, expected, "{} with {sampling:?}", device.name());
    }
}

fn chi_square(tokens: &[u32], weights: &[f64]) -> f64 {
    let total: f64 = weights.iter().sum();
    let term = |(token, weight): (usize, &f64)| {
        let expected = tokens.len() as f64 * weight / total;
        (tokens.iter().filter(|&&drawn| drawn as usize == token).count() as f64 - expected).powi(2) / expected
    };
    weights.iter().enumerate().map(term).sum()
}

#[test]
fn draws_follow_the_exact_distribution() {
    // The 99.9th percentiles of chi-square with 2 and with 19 degrees of freedom.
    let (two, nineteen) = (13.82, 43.82);
    let mut device = Device::cpu().unwrap();
    for temperature in [0.3, 0.7, 1.0, 1.4, 5.0] {
        let exact = |temperature: f64| [2.0, 1.0, 0.0].map(|logit: f64| (logit / temperature).exp());
        let tokens =
            draws(&mut device, &[2.0, 1.0, 0.0], sampler(&Sampling { temperature, ..Sampling::default() }, 3), 40_000);
        assert!(chi_square(&tokens, &exact(temperature)) < two, "at {temperature}");
        assert!(chi_square(&tokens, &exact(temperature * 1.2)) > two, "the test tells {temperature} from another");
    }

    let logits: Vec<f32> = (0..100).map(|token| token as f32 * -0.1).collect();
    let exact: Vec<f64> = logits[..20].iter().map(|&logit| f64::from(logit).exp()).collect();
    let neutral = Sampling::default;
    for sampling in [
        Sampling { top_k: 20, ..neutral() },
        Sampling { top_p: 0.86, ..neutral() },
        Sampling { min_p: 0.14, ..neutral() },
    ] {
        let tokens = draws(&mut device, &logits, sampler(&sampling, 100), 20_000);
        assert!(tokens.iter().all(|&token| token < 20) && chi_square(&tokens, &exact) < nineteen, "{sampling:?}");
    }
}

#[test]
fn seeds_samples_and_prompts_have_their_own_noise() {
    let mut device = Device::cpu().unwrap();
    let mut run = |seed, prompt: &[u32], sample| {
        let sampler = Sampler::new(&Sampling { seed, ..Sampling::default() }, 50, prompt, sample).unwrap();
        draws(&mut device, &[0.0; 50], sampler, 20)
    };
    let first = run(1, &[3], 0);
    assert_eq!(run(1, &[3], 0), first);
    assert!([run(2, &[3], 0), run(1, &[4], 0), run(1, &[3], 1)].iter().all(|other| *other != first));
}

#[test]
fn ties_go_to_the_lowest_ids() {
    assert_survivors(&[2.0, 1.0, 1.0, 1.0], Sampling { top_k: 2, ..Sampling::default() }, &[0, 1]);
    assert_survivors(&[-1.0, -0.0, 0.0], Sampling::greedy(), &[1]);
    assert_survivors(&[0.0; 10], Sampling { top_p: 0.9, ..Sampling::default() }, &[0, 1, 2, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn top_p_sees_what_top_k_left_and_min_p_comes_last() {
    let logits = [0.4f32, 0.3, 0.2, 0.1].map(f32::ln);
    assert_survivors(&logits, Sampling { top_k: 2, top_p: 0.5, ..Sampling::default() }, &[0]);
    let logits = [0.5f32, 0.3, 0.2].map(f32::ln);
    assert_survivors(&logits, Sampling { top_p: 0.6, min_p: 0.5, ..Sampling::default() }, &[0, 1]);
}

#[test]
fn any_finite_positive_temperature_works() {
    for temperature in [1e-4, 1e-40, 5e-324] {
        assert_survivors(&[10.0, 9.0], Sampling { temperature, ..Sampling::default() }, &[0]);
    }
    assert_survivors(&[f32::MAX, MASKED, f32::MIN], Sampling { temperature: f64::MAX, ..Sampling::default() }, &[0, 2]);
}

#[test]
fn a_row_with_nothing_to_pick_fails_alone() {
    let rows = [[MASKED, MASKED], [0.0, 1.0], [f32::NAN, 1.0], [0.0, f32::INFINITY]];
    for (mut device, sampling) in
        devices(Numerics::Portable).into_iter().zip([Sampling::greedy(), Sampling::default()].iter().cycle())
    {
        let logits = device.tensor(rows.as_flattened(), Shape::new(4, 2)).unwrap();
        let outcomes = device.read_out(&logits, &vec![readout(&sampler(sampling, 2)); 4]).unwrap();
        let errors: Vec<_> = outcomes.into_iter().map(Result::err).collect();
        assert_eq!(errors, [Some(Error::Logits), None, Some(Error::Logits), Some(Error::Logits)]);
    }
}

#[test]
fn a_neighbours_settings_do_not_leak() {
    let logits: Vec<f32> = (0..300).map(|token| (token % 7) as f32 * 0.1).collect();
    for mut device in devices(Numerics::Portable) {
        for seed in 0..20 {
            let seeded = sampler(&Sampling { seed, ..Sampling::default() }, 300);
            let greedy = sampler(&Sampling { top_k: 1, logit_bias: [(5, 9.0)].into(), ..Sampling::greedy() }, 300);
            let both = device.tensor(&logits.repeat(2), Shape::new(2, 300)).unwrap();
            let together = device.read_out(&both, &[readout(&greedy), readout(&seeded)]).unwrap();
            assert_eq!(together[1], slices::sample(&mut device, &logits, seeded.draw()));
        }
    }
}

#[test]
fn only_the_repetition_penalty_counts_the_prompt() {
    let sampling =
        Sampling { repetition_penalty: 2.0, frequency_penalty: 0.25, presence_penalty: 1.0, ..Sampling::default() };
    let mut sampler = Sampler::new(&sampling, 3, &[0, 0], 0).unwrap();
    let probabilities = |logits: &[f32], sampler: &Sampler| reference::distribution(logits, &sampler.draw()).unwrap();
    let neutral = self::sampler(&Sampling::default(), 3);
    assert_eq!(probabilities(&[4.0, -1.0, 1.0], &sampler), probabilities(&[2.0, -1.0, 1.0], &neutral));
    sampler.accept(1);
    sampler.accept(1);
    assert_eq!(probabilities(&[4.0, -1.0, 1.0], &sampler), probabilities(&[2.0, -3.5, 1.0], &neutral));
}

#[test]
fn log_probabilities_are_the_models_own() {
    let sampling = Sampling { logit_bias: [(1, 50.0)].into(), temperature: 0.5, ..Sampling::default() };
    for mut device in devices(Numerics::Portable) {
        let outcome = slices::sample(&mut device, &[0.0, 0.0], sampler(&sampling, 2).draw()).unwrap();
        assert_eq!((outcome.token, outcome.logprob), (1, -std::f32::consts::LN_2));
    }
}

fn processed(device: &mut Device, logits: &[f32], sampling: &Sampling, given: u32, top_logprobs: usize) -> Processed {
    let pick = Pick::Processed { draw: sampler(sampling, logits.len()).draw(), given: Some(given) };
    let logits = device.tensor(logits, Shape::new(1, logits.len())).unwrap();
    let outcome = device.read_out(&logits, &[Readout { pick, top_logprobs, digest: false }]).unwrap().remove(0);
    *outcome.unwrap().processed.unwrap()
}

#[test]
fn processed_log_probabilities_are_as_accurate_as_an_f32_near_1_and_near_0() {
    // Behind a lead of 26, the others have weights of 1 to 5, of which rounding down would lose a fifth.
    for (others, lead, temperature) in
        [(1, 27.0, 1.0), (5000, 26.0, 1.0), (5000, 6.0, 0.5), (5000, 0.0, 0.7), (3, 2.0, 1.0)]
    {
        let logits: Vec<f32> = [lead].into_iter().chain((0..others).map(|i| (i % 17) as f32 * -0.1)).collect();
        let z = |token: usize| f64::from(((f64::from(logits[token]) - f64::from(lead)) / temperature) as f32);
        let log_total = (1..=others).map(|token| z(token).exp()).sum::<f64>().ln_1p();
        for mut device in devices(Numerics::Portable) {
            for token in [0, others] {
                let sampling = Sampling { temperature, ..Sampling::default() };
                let logprob = processed(&mut device, &logits, &sampling, token as u32, 0).logprob;
                let error = (f64::from(logprob) / (z(token) - log_total) - 1.0).abs();
                assert!(error < 3e-7, "{error:e} for token {token} behind {lead} on {}", device.name());
            }
        }
    }
}

#[test]
fn only_survivors_have_a_processed_log_probability() {
    let (logits, half) = ([1.0, 5.0, 3.0, 3.0, 9.0, 3.0], -std::f32::consts::LN_2);
    let biased = Sampling { logit_bias: [(1, -2.0)].into(), suppress_tokens: vec![4], ..Sampling::default() };
    for mut device in devices(Numerics::Portable) {
        for sampling in [Sampling { top_k: 2, ..biased.clone() }, Sampling { top_p: 0.4, ..biased.clone() }] {
            for (given, logprob) in [(0, MASKED), (1, half), (2, half), (3, MASKED), (4, MASKED)] {
                let expected = Processed { logprob, top_logprobs: vec![(1, half), (2, half)], last_survivor: 2 };
                assert_eq!(processed(&mut device, &logits, &sampling, given, 5), expected, "{sampling:?}");
            }
        }
        assert_eq!(processed(&mut device, &logits, &Sampling { min_p: 0.5, ..biased.clone() }, 0, 0).last_survivor, 5);
        let certain = Processed { logprob: 0.0, top_logprobs: vec![(4, 0.0)], last_survivor: 4 };
        assert_eq!(processed(&mut device, &logits, &Sampling::greedy(), 4, 5), certain);
    }
}

#[test]
fn a_parameter_that_is_not_finite_or_in_range_is_named() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -3.0] {
        let neutral = Sampling::default;
        let settings = [
            ("temperature", Sampling { temperature: bad.into(), ..neutral() }),
            ("top_p", Sampling { top_p: bad.into(), ..neutral() }),
            ("min_p", Sampling { min_p: bad.into(), ..neutral() }),
            ("repetition_penalty", Sampling { repetition_penalty: bad, ..neutral() }),
            ("frequency_penalty", Sampling { frequency_penalty: bad, ..neutral() }),
            ("presence_penalty", Sampling { presence_penalty: bad, ..neutral() }),
            ("logit_bias", Sampling { logit_bias: [(if bad.is_finite() { 10 } else { 0 }, bad)].into(), ..neutral() }),
        ];
        for (name, sampling) in settings {
            let error = Sampler::new(&sampling, 10, &[], 0).unwrap_err().to_string();
            assert!(error.starts_with(name), "{error}");
        }
    }
}

#[test]
fn a_suppressed_token_is_never_drawn_whatever_its_bias_and_takes_no_place_in_the_top_k() {
    let suppressing = Sampling { suppress_tokens: vec![0, 2], logit_bias: [(0, 100.0)].into(), ..Sampling::default() };
    let logits = [9.0, 1.0, 8.0, 1.5, 0.5];
    assert_survivors(&logits, suppressing.clone(), &[1, 3, 4]);
    assert_survivors(&logits, Sampling { top_k: 2, ..suppressing.clone() }, &[1, 3]);
    assert_survivors(&logits, Sampling { temperature: 0.0, ..suppressing }, &[3]);
}
