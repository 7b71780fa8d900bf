//! A check's report for people and for CI: as text, as a page, and as JUnit's XML.

use std::io::{self, Write};

use askama::Template;
use serde_json::Value;
use similar::{ChangeTag, TextDiff};

use super::{Case, Cause, Difference, Drift, FirstToken, Repeats, Report, Token};
use crate::Result;
use crate::audit::{counted, grouped, plain, shortened};
use crate::html::{self, Block, Quote, Tone};

/// The characters that a diff shows before the first difference, and in each line.
const CONTEXT: usize = 40;
const LINE: usize = 160;
/// The lines that a diff shows of each text.
const MOST_LINES: usize = 6;
/// The characters of each text that are compared. The time can grow with their square.
const MOST_COMPARED: usize = 8000;
/// The cases that a page shows. The JSON has them all.
const MOST_SHOWN: usize = 300;
/// Enough of a hash or a long value to tell it from another.
const VALUE: usize = 24;

/// The first lines that differ, after `-` and `+`. `None` if the texts are equal.
pub(super) fn diff(old: &str, new: &str) -> Option<String> {
    if old == new {
        return None;
    }
    let shared: usize = old.chars().zip(new.chars()).take_while(|(a, b)| a == b).map(|(c, _)| c.len_utf8()).sum();
    let line_start = old[..shared].rfind('\n').map_or(0, |end| end + 1);
    let start = old[..shared].char_indices().nth_back(CONTEXT).map_or(0, |(start, _)| start).max(line_start);
    let ellipsis = if start > 0 { "..." } else { "" };
    let [old, new] = [old, new].map(|text| format!("{ellipsis}{}", shortened(&text[start..], MOST_COMPARED)));
    // A line end is shown only if nothing else differs.
    let line_end = if old.lines().eq(new.lines()) { "\\n" } else { "" };
    let (mut lines, mut removed, mut added) = (Vec::new(), 0, 0);
    for change in TextDiff::from_lines(&old, &new).iter_all_changes() {
        let count = match change.tag() {
            ChangeTag::Equal => continue,
            ChangeTag::Delete => &mut removed,
            ChangeTag::Insert => &mut added,
        };
        *count += 1;
        if *count <= MOST_LINES {
            lines.push(format!("{} {}", change.tag(), shortened(&change.value().replace('\n', line_end), LINE)));
        }
    }
    if let left_out @ 1.. = removed + added - lines.len() {
        lines.push(format!("  and {}", counted(left_out, "more line")));
    }
    Some(lines.join("\n"))
}

impl Cause {
    /// The word that reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prompt => "prompt",
            Self::Settings => "settings",
            Self::Model => "model",
            Self::Output => "output",
            Self::Added => "added",
            Self::Removed => "removed",
        }
    }
}

impl Case {
    /// What it is called, and what has become of it.
    fn heading(&self) -> String {
        format!("{}: {}", self.title(), self.verdict())
    }

    fn title(&self) -> String {
        if self.sample == 0 { self.name.clone() } else { format!("{} (sample {})", self.name, self.sample) }
    }

    fn verdict(&self) -> String {
        match (self.cause, &self.error) {
            (_, Some(error)) => format!("failed: {error}"),
            _ if self.repeats.as_ref().is_some_and(|repeats| repeats.varies) => "the server varies".into(),
            (Some(cause @ (Cause::Added | Cause::Removed)), _) => cause.name().into(),
            (Some(cause), _) => format!("the {} changed", cause.name()),
            (None, _) => "unchanged".into(),
        }
    }

    /// All that is known of the change but its diffs, a line each.
    fn findings(&self) -> Vec<String> {
        let show = |value: &Value| shortened(&plain(value), VALUE);
        // Any other change explains a new digest.
        let is_news = |difference: &&Difference| difference.field != "digest" || self.cause == Some(Cause::Output);
        let differences = self.differences.iter().filter(is_news);
        let mut lines: Vec<String> = differences
            .map(|Difference { field, old, new }| format!("{field}: {} -> {}", show(old), show(new)))
            .collect();
        if self.old_text.is_some() && self.old_text == self.new_text {
            lines.push("the text is the same".into());
        }
        lines.extend(self.first_token.as_ref().map(describe_first_token));
        lines.extend(self.drift.as_ref().map(|Drift { tokens, largest, mean }| {
            let tokens = counted(*tokens, "shared token");
            format!("drift in log-probability over {tokens}: at most {largest:.2e}, {mean:.2e} on average")
        }));
        lines.extend(self.repeats.as_ref().map(|&Repeats { runs, distinct, like_snapshot, varies }| match varies {
            true => format!("{runs} runs gave {distinct} different answers, and {like_snapshot} gave the snapshot's"),
            false => format!("all {runs} runs gave the new answer, so the server has changed"),
        }));
        lines
    }

    /// The diffs and the findings, as lines.
    fn details(&self) -> String {
        let labelled = |label: &str, diff: &Option<String>| diff.as_ref().map(|diff| format!("{label}:\n{diff}"));
        let diffs = [labelled("prompt", &self.prompt_diff), labelled("text", &self.diff)];
        diffs.into_iter().flatten().chain(self.findings()).collect::<Vec<_>>().join("\n")
    }

    fn blocks(&self) -> Vec<Block> {
        let mut blocks = vec![Block::heading(self.heading())];
        blocks.extend(self.prompt_diff.clone().map(Block::Code));
        blocks.extend(match (&self.old_text, &self.new_text) {
            (Some(old), Some(new)) => Some(side_by_side(old, new)),
            (Some(old), None) => Some(Block::quote("Before", old)),
            (None, new) => new.as_ref().map(|new| Block::quote("Now", new)),
        });
        blocks.push(Block::List(self.findings()));
        blocks
    }
}

fn describe_first_token(FirstToken { step, old, new, margin }: &FirstToken) -> String {
    let show = |token: &Option<Token>| match token {
        Some(Token { text: Some(text), logprob, .. }) => format!("{text:?} ({logprob:.3})"),
        Some(Token { id, logprob, .. }) => format!("id {} ({logprob:.3})", id.unwrap_or_default()),
        None => "the end".into(),
    };
    let margin = margin.map(|margin| format!(", by a margin of {margin:.3}")).unwrap_or_default();
    format!("first token that differs, at step {step}: {} -> {}{margin}", show(old), show(new))
}

/// Both texts, with the words marked that the other lacks.
fn side_by_side(old: &str, new: &str) -> Block {
    let [old, new] = [old, new].map(|text| shortened(text, MOST_COMPARED));
    let words = TextDiff::from_words(&old, &new);
    let quote = |caption: &str, absent: ChangeTag| {
        let (own, mut is_marked) = (words.iter_all_changes().filter(|change| change.tag() != absent), false);
        let pieces = own.map(|change| {
            // A space goes with the word before it.
            is_marked = change.tag() != ChangeTag::Equal || (is_marked && change.value().trim().is_empty());
            (change.value().into(), is_marked)
        });
        Quote::new(caption, pieces)
    };
    Block::Quotes(vec![quote("Before", ChangeTag::Insert), quote("Now", ChangeTag::Delete)])
}

#[derive(Template)]
#[template(
    ext = "xml",
    source = r#"<testcase classname="samebits" name="{{ name }}">
{%- if let Some(element) = element %}<{{ element }} message="{{ message }}">{{ details }}</{{ element }}>{% endif -%}
</testcase>"#
)]
struct TestCase {
    name: String,
    element: Option<&'static str>,
    message: String,
    details: String,
}

impl Report {
    /// The counts, in a sentence.
    pub fn summary(&self) -> String {
        let (cases, changes) = (counted(self.case_count(), "case"), self.change_count());
        let causes = self.causes.iter().map(|(cause, &count)| format!("{} {}", cause.name(), grouped(count)));
        let mut summary = match (changes, self.error_count()) {
            (0, 0) => format!("Nothing changed in {cases}."),
            (0, _) => format!("{} of {cases} did not change.", grouped(self.unchanged_count())),
            _ => {
                format!("{} of {cases} changed. By cause: {}.", grouped(changes), causes.collect::<Vec<_>>().join(", "))
            }
        };
        if self.varying > 0 {
            summary += &format!(" In {} of them the server varies from run to run.", grouped(self.varying));
        }
        if self.error_count() > 0 {
            summary += &format!(" {} failed.", grouped(self.error_count()));
        }
        summary
    }

    /// A paragraph for each change and each error. They hold the model's text as it is.
    pub fn paragraphs(&self) -> impl Iterator<Item = Result<String>> {
        let paragraph = |case: Case| case.details().lines().fold(case.heading(), |all, line| all + "\n  " + line);
        self.changes().chain(self.errors()).map(move |case| case.map(paragraph))
    }

    /// One self-contained page.
    pub fn to_html(&self) -> Result<String> {
        let (tone, headline) = match (self.change_count(), self.error_count()) {
            (0, 0) => (Tone::Good, "Unchanged"),
            (0, _) => (Tone::Unsure, "Incomplete"),
            _ => (Tone::Bad, "Changed"),
        };
        let causes = self.causes.iter().map(|(cause, &count)| (count, cause.name()));
        let counts =
            [(self.unchanged_count(), "unchanged")].into_iter().chain(causes).chain([(self.error_count(), "failed")]);
        let figures = counts.filter(|&(count, _)| count > 0).map(|(count, name)| (grouped(count), name.into()));
        let mut blocks = vec![Block::Banner(tone, headline.into(), self.summary()), Block::Figures(figures.collect())];
        for case in self.errors().chain(self.changes()).take(MOST_SHOWN) {
            blocks.extend(case?.blocks());
        }
        if let left_out @ 1.. = (self.change_count() + self.error_count()).saturating_sub(MOST_SHOWN) {
            blocks.push(Block::paragraph(format!(
                "The JSON report has the {} left out here.",
                counted(left_out, "case")
            )));
        }
        Ok(html::page("Changes in answers", &blocks))
    }

    /// Writes a test for each case, as JUnit's XML.
    pub fn write_junit(&self, out: &mut dyn Write) -> io::Result<()> {
        let (tests, failures, errors) = (self.case_count(), self.change_count(), self.error_count());
        writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
        writeln!(
            out,
            r#"<testsuites><testsuite name="samebits" tests="{tests}" failures="{failures}" errors="{errors}">"#
        )?;
        for case in self.cases() {
            let case = case.map_err(io::Error::other)?;
            let element = case.error.as_ref().map(|_| "error").or(case.cause.map(|_| "failure"));
            let [name, message, details] = [case.title(), case.verdict(), case.details()].map(fit_for_xml);
            TestCase { name, element, message, details }.write_into(&mut *out)?;
            writeln!(out)?;
        }
        writeln!(out, "</testsuite></testsuites>")
    }
}

/// XML 1.0 can't hold most control characters, even escaped.
fn fit_for_xml(text: String) -> String {
    text.replace(
        |c: char| (c.is_control() && !matches!(c, '\n' | '\t')) || matches!(c, '\u{fffe}' | '\u{ffff}'),
        "\u{fffd}",
    )
}
