//! Reports as pages.

use std::fs;
use std::process::Command;

use samebits::audit::{Audit, Branch, Failure, Output, Sweep};
use samebits::model::Control;
use samebits::receipt::Settings;
use samebits::text::Prompt;

use crate::{go_on, job, run, short, tiny};

const MARKUP: &str = "</text></svg></blockquote></title>\"><img src=x onerror=alert(1)><script>alert(2)</script>&lt;";

/// An audit's page and a sweep's, with markup wherever a model, a server or a user supplies text.
fn pages_full_of_markup() -> [String; 2] {
    let mut engine = tiny("llama");
    let mut audit = run(Audit { control: Control::All, ..short(&engine, 4) }, &mut engine);
    let output = |branch| Output { text: MARKUP.repeat(2), count: 1, branch };
    let subject = &mut audit.findings.requests[0];
    subject.prompt = Prompt::Text(MARKUP.into());
    subject.outputs = vec![output(None), output(Some(Branch { tokens: None, characters: MARKUP.len() }))];
    subject.parameters.insert("stop".into(), MARKUP.into());
    audit.findings.first_divergence.as_mut().unwrap().operation.as_mut().unwrap().token = MARKUP.into();
    audit.findings.failures.push(Failure { error: MARKUP.into(), count: 1 });
    (audit.setup.model, audit.command) = (MARKUP.into(), Some(MARKUP.into()));

    let mut sweep = Sweep::new(job(&engine, Settings::default(), 2)).run(&mut engine, go_on).unwrap();
    sweep.prompt = Prompt::Text(MARKUP.into());
    sweep.first_tokens[0].token = MARKUP.into();
    sweep.temperatures[0].answers[0].text = MARKUP.into();
    [audit.to_html(), sweep.to_html()]
}

#[test]
fn a_page_has_no_script_and_fetches_nothing_whatever_text_it_shows() {
    for page in pages_full_of_markup() {
        assert!(page.contains("<svg") && page.contains("alert(2)"));
        for tag in ["<script", "<img", "<link", "href=", "url(", "@import"] {
            assert!(!page.contains(tag), "{tag}");
        }
    }
}

#[test]
fn an_audits_page_says_when_it_ended() {
    let mut engine = tiny("llama");
    let mut report = run(short(&engine, 2), &mut engine);
    assert!(!report.to_html().contains("not recorded"));
    report.ended = Some(std::time::UNIX_EPOCH + std::time::Duration::from_secs(86_400 + 90));
    assert!(report.to_html().contains("<dd>1970-01-02 00:01 UTC</dd>"));
}

#[test]
#[ignore = "needs Chromium"]
fn markup_stays_text_in_a_browser() {
    for page in pages_full_of_markup() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("report.html");
        fs::write(&file, page).unwrap();
        let mut browser = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
        browser.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
        browser.args(["--disable-background-networking", "--disable-component-update", "--dump-dom"]);
        // Chromium won't start its sandbox as root.
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::uid(&file.metadata().unwrap()) == 0 {
            browser.arg("--no-sandbox");
        }
        browser.arg(format!("--user-data-dir={}", folder.path().join("profile").display())).arg(&file);

        // The browser writes back the tree that it built: elements as tags, and text escaped.
        let tree = String::from_utf8(browser.output().expect("Chromium is installed").stdout).unwrap();
        let as_text = MARKUP.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        assert!(tree.contains(&format!("<blockquote>{as_text}</blockquote>")), "{tree}");
        assert!(!tree.contains("<img") && !tree.contains("<script"), "{tree}");
    }
}
