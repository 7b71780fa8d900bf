//! Verdicts, coverage, and the search for the first divergent op.

use std::ops::ControlFlow;

use samebits::audit::{Audit, Report, Sweep, Verdict};
use samebits::engine::Request;
use samebits::model::{Control, Op};
use samebits::receipt::Settings;

use crate::{PROMPT, go_on, job, run, short, tiny};

#[test]
fn a_thousand_runs_give_one_digest_under_every_condition_and_the_control_does_not() {
    let mut engine = tiny("llama");
    let job = job(&engine, Settings::default(), 100);
    let alone = engine.complete(job.request()).unwrap();
    let before = engine.counters();
    let Report { verdict, findings, control, .. } = run(Audit::new(job), &mut engine);

    assert_eq!((verdict, findings.runs, findings.distinct_outputs), (Verdict::Identical, 1000, 1));
    assert_eq!((findings.distinct_digests, findings.digest), (Some(1), alone.digest.map(|d| d.to_string())));
    let sizes = findings.batch_sizes.unwrap();
    assert!(sizes.len() >= 32 && sizes[0] == 1 && sizes.last() == Some(&64), "{sizes:?}");
    assert!(control.distinct_digests > Some(1));
    let untested: Vec<_> = findings.not_tested.iter().map(|untested| untested.factor.as_str()).collect();
    assert_eq!(untested, ["other hardware"]);
    // Every token had a row of its own, and the rest of the workload adds little.
    let rows = engine.counters().rows - before.rows;
    assert!((1000 * 100..1000 * (PROMPT.len() as u64 + 100) * 11 / 10).contains(&rows), "{rows} rows");
}

#[test]
fn every_family_passes_a_short_audit_greedy_and_seeded() {
    for family in ["llama", "llama3", "qwen2", "qwen3", "qwen3_moe", "gpt2"] {
        let mut engine = tiny(family);
        let seeded =
            Settings { seed: Some(3), temperature: Some(0.8), presence_penalty: Some(0.3), ..Settings::default() };
        for settings in [Settings::default(), seeded] {
            let audit = Audit { job: job(&engine, settings, 24), ..short(&engine, 30) };
            let report = run(audit, &mut engine);
            assert_eq!((report.verdict, report.findings.runs), (Verdict::Identical, 30), "{family}");
        }
    }
}

#[test]
fn the_families_with_further_parts_pass_a_short_audit_past_their_windows() {
    let families = "gemma2 gemma3 gemma4 gemma4_moe gpt_oss gpt_oss_mxfp4 granite granite4 ministral3 mixtral olmo2 olmo3 phi3 smollm3";
    for family in families.split(' ') {
        let mut engine = tiny(family);
        let seeded = Settings { seed: Some(3), temperature: Some(0.8), ..Settings::default() };
        let report = run(Audit { job: job(&engine, seeded, 80), ..short(&engine, 20) }, &mut engine);
        assert_eq!((report.verdict, report.findings.runs), (Verdict::Identical, 20), "{family}");
    }
}

#[test]
fn the_first_divergent_op_is_the_one_that_was_made_variant() {
    for op in Op::ORDERED {
        // Rounding to bf16 swallows most small differences, so those models run for long. Qwen2's operands are f32.
        let (family, tokens) = match op {
            Op::Router | Op::Experts => ("qwen3_moe", 1000),
            Op::DeltaNet => ("qwen3_5", 300),
            _ => ("qwen2", 12),
        };
        let mut engine = tiny(family);
        let job = job(&engine, Settings { temperature: Some(1.0), seed: Some(1), ..Settings::default() }, tokens);
        let mut audit = Audit { job, control: Control::Only(op), ..short(&engine, 3) };
        // The control cuts attention at 128 keys.
        audit.job.prompt_token_ids = audit.job.prompt_token_ids.repeat(3);
        let report = run(audit, &mut engine);
        assert_eq!(report.verdict, Verdict::Diverged, "{op}");
        let found = report.findings.first_divergence.unwrap().operation.unwrap();
        assert_eq!((found.op.as_str(), found.layer.is_none()), (op.name(), op == Op::Logits));
        assert!(found.position >= if op == Op::Attention { 128 } else { 0 }, "{found:?}");
        assert!((1..=found.elements).contains(&found.differing), "{found:?}");
        assert!(found.largest_difference > 0.0 && found.largest_difference < 0.1, "{found:?}");
        assert!(found.largest_logit_difference > 0.0 && found.margin > 0.0, "{found:?}");
    }
}

#[test]
fn the_margin_is_the_lead_of_the_top_token_at_the_step_that_differs() {
    let mut engine = tiny("llama");
    let audit = Audit { control: Control::Only(Op::Logits), ..short(&engine, 8) };
    let steps = engine.complete(Request { top_logprobs: 2, ..audit.job.request() }).unwrap().steps;
    let divergence = run(audit, &mut engine).findings.first_divergence.unwrap();
    let top = &steps[divergence.step.unwrap()].top_logprobs;
    approx::assert_abs_diff_eq!(divergence.operation.unwrap().margin, f64::from(top[0].1 - top[1].1), epsilon = 1e-4);
}

#[test]
fn a_workload_that_the_control_passes_is_inconclusive() {
    let mut engine = tiny("llama");
    // One token at a time, alone: no kernel ever sees another shape.
    let mut audit = Audit { job: job(&engine, Settings::default(), 1), max_batch: 1, ..short(&engine, 10) };
    audit.job.prompt_token_ids.truncate(1);
    for control in [Control::Off, Control::All] {
        let report = run(Audit { control, ..audit.clone() }, &mut engine);
        assert_eq!((report.verdict, report.control.distinct_digests), (Verdict::Inconclusive, Some(1)));
        assert!(report.findings.conditions.iter().all(|condition| condition.factor == "threads"));
    }
    assert_eq!(run(short(&engine, 1), &mut engine).verdict, Verdict::Inconclusive);
}

#[test]
fn runs_that_share_no_batch_are_inconclusive_even_if_the_control_fails() {
    let mut engine = tiny("qwen2");
    let report = run(Audit { max_batch: 1, ..short(&engine, 12) }, &mut engine);
    assert!(report.control.distinct_digests > Some(1));
    assert_eq!(report.verdict, Verdict::Inconclusive);
    assert!(report.summary.contains("batching was not tested"), "{}", report.summary);
}

#[test]
fn an_output_of_one_token_lists_decoding_as_not_tested() {
    let mut engine = tiny("llama");
    let report = run(Audit { job: job(&engine, Settings::default(), 1), ..short(&engine, 4) }, &mut engine);
    assert!(report.findings.not_tested.iter().any(|untested| untested.factor == "decoding"));
}

#[test]
fn a_report_marks_the_control_apart_from_its_profile() {
    let mut engine = tiny("llama");
    engine.model_mut().set_control(Control::All);
    let sweep = Sweep::new(job(&engine, Settings::default(), 1)).run(&mut engine, go_on).unwrap();
    let audit = run(short(&engine, 2), &mut engine);
    for (setup, control) in [(sweep.setup, true), (audit.setup, false)] {
        assert_eq!((setup.numerics.unwrap().profile.as_str(), setup.control), ("portable", control));
    }
}

#[test]
fn any_count_of_runs_is_met_and_no_batch_is_larger_than_asked() {
    let mut engine = tiny("llama");
    for (runs, max_batch) in [(2, 64), (3, 2), (9, 1), (50, 3), (101, 7)] {
        let findings = run(Audit { max_batch, ..short(&engine, runs) }, &mut engine).findings;
        assert_eq!((findings.runs, findings.diverged_runs), (runs, 0));
        assert!(findings.batch_sizes.unwrap().iter().all(|size| (1..=max_batch).contains(size)));
    }
}

#[test]
fn an_interrupted_audit_reports_what_it_has_and_leaves_the_engine_as_it_was() {
    let mut engine = tiny("llama");
    let limits = engine.limits();
    let stop_at_20 = |done| if done < 20 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    let report = short(&engine, 500).run(&mut engine, |progress| stop_at_20(progress.done)).unwrap();
    assert_eq!(report.verdict, Verdict::Inconclusive);
    assert!((20..40).contains(&report.findings.runs) && report.summary.contains("interrupted"), "{}", report.summary);
    assert!(engine.is_idle());
    assert_eq!(
        (engine.limits(), engine.model().control(), engine.model().device().threads()),
        (limits, Control::Off, 1)
    );

    let nothing = short(&engine, 500).run(&mut engine, |_| ControlFlow::Break(())).unwrap();
    assert_eq!((nothing.verdict, nothing.findings.runs), (Verdict::Inconclusive, 0));
    assert!(nothing.to_html().contains("interrupted"));
}

#[test]
fn a_stored_report_opens_unchanged() {
    let mut engine = tiny("llama");
    let report = run(Audit { control: Control::All, ..short(&engine, 10) }, &mut engine);
    let opened: Report = serde_json::from_str(&serde_json::to_string(&report).unwrap()).unwrap();
    assert_eq!(opened, Report { ended: None, ..report });
}
