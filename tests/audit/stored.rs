//! Reports that the first release wrote. The files in `reports/` are never made again.

use samebits::audit::{Branch, Output, Report, SweepReport, Verdict};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Reads a stored report, and checks that writing it gives back every byte.
fn open<R: Serialize + DeserializeOwned>(name: &str) -> R {
    let path = format!("{}/tests/audit/reports/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let stored = std::fs::read_to_string(path).unwrap();
    let report = serde_json::from_str(&stored).unwrap();
    assert_eq!(serde_json::to_string(&report).unwrap(), stored.trim_end(), "{name}");
    report
}

#[test]
fn reports_of_version_1_open_whole_and_make_pages() {
    for name in ["v1-audit", "v1-audit-control", "v1-audit-url"] {
        let report: Report = open(name);
        assert!(report.to_html().contains(&report.summary), "{name}");
    }
    for name in ["v1-sweep", "v1-sweep-url"] {
        let report: SweepReport = open(name);
        assert!(report.doubt().is_none() && report.to_html().contains("Answers at temperature 0.8"), "{name}");
    }
}

#[test]
fn a_page_starts_with_what_a_manager_needs_and_folds_the_rest() {
    let mut report: Report = open("v1-audit-url");
    report.verdict = Verdict::Diverged;
    let outputs = &mut report.findings.requests[0].outputs;
    outputs.push(Output { text: "Otherwise".into(), count: 2, branch: Some(Branch { tokens: None, characters: 0 }) });
    let page = report.to_html();
    let top = [
        "Diverged",
        "What it means",
        "What was tested",
        "When",
        "Not tested",
        "<mark>Otherwise",
        "What to do",
        "--no-cache-prompt",
        "VLLM_BATCH_INVARIANT=1",
        "--enable-deterministic-inference",
        "runs in all",
        "<details>",
        "max_tokens",
    ];
    let places = top.map(|words| page.find(words).unwrap_or_else(|| panic!("{words}")));
    assert!(places[..12].is_sorted() && places[12..].iter().all(|&place| place > places[11]), "{places:?}");
}
