//! What an audit reaches beside its one request: long contexts, and the user's own prompts.

use samebits::audit::{Audit, Verdict};
use samebits::model::{Control, Op};
use samebits::receipt::{Job, Settings};
use samebits::text::Prompt;

use crate::{job, run, short, tiny};

#[test]
fn a_fault_in_the_merging_of_spans_is_caught_by_the_long_request_alone() {
    let mut engine = tiny("qwen2");
    let sound = run(short(&engine, 100), &mut engine);
    let long = sound.findings.long_context.clone().unwrap();
    assert_eq!((sound.verdict, sound.findings.runs, long.diverged_runs), (Verdict::Identical, 100, 0));
    assert!(long.prompt_tokens > 1024 && long.runs > 10, "{long:?}");

    // This control merges other spans at each batch size, but the main request is shorter than any of them.
    let faulty = run(Audit { control: Control::Only(Op::Attention), ..short(&engine, 100) }, &mut engine);
    let findings = &faulty.findings;
    assert_eq!((faulty.verdict, findings.diverged_runs, findings.distinct_digests), (Verdict::Diverged, 0, Some(1)));
    assert_eq!(findings.digest, sound.findings.digest);
    let first = findings.first_divergence.as_ref().unwrap();
    assert_eq!((first.request, first.operation.as_ref().unwrap().op.as_str()), (1, Op::Attention.name()));

    let brief = run(short(&engine, 20), &mut engine).findings;
    assert!(brief.long_context.is_none() && brief.not_tested.iter().any(|untested| untested.factor == "long contexts"));
}

#[test]
fn runs_are_spread_over_the_prompts_and_the_one_that_varies_is_named() {
    let mut engine = tiny("qwen2");
    let main = job(&engine, Settings::default(), 12);
    let other = |name: &str, length| {
        let ids = (0..length).map(|index| index % 97).collect();
        (name.into(), Job::new(Prompt::TokenIds(ids), main.parameters.clone(), engine.tokenizer()).unwrap())
    };
    let audit = Audit { others: vec![other("long", 200), other("short", 5)], ..short(&engine, 31) };
    let report = run(audit.clone(), &mut engine);
    let runs: Vec<usize> = report.findings.requests.iter().map(|request| request.runs()).collect();
    assert_eq!((report.verdict, runs), (Verdict::Identical, vec![11, 10, 10]));
    assert_eq!(run(Audit { runs: 5, ..audit.clone() }, &mut engine).verdict, Verdict::Inconclusive);

    let report = run(Audit { control: Control::Only(Op::Attention), ..audit }, &mut engine);
    let rows = report.prompts().unwrap().rows;
    assert!(rows[0][0] == "long" && rows[0][1].starts_with("varies") && rows[1][1] == "same" && rows[2][1] == "same");
    assert!(report.summary.ends_with("1 of 3 prompts varied."), "{}", report.summary);
}
