//! An audit's report for people.

use super::common::{facts, failure_notes};
use crate::audit::findings::{AuditedRequest, BatchTally, Divergence, Evidence, LongContext, Operation, Output};
use crate::audit::report::Report;
use crate::audit::words::{counted, grouped, prompt_text, shortened};
use crate::html::{self, Block, Chart, Quote, Series, Table};

/// The outputs of one request that a page shows. The JSON has them all.
const MOST_OUTPUTS: usize = 200;

impl Report {
    /// The main counts, each with its caption.
    pub fn figures(&self) -> Vec<(String, String)> {
        let findings = &self.findings;
        let control = self.control.distinct_digests.filter(|_| !self.setup.control);
        let counts = [
            (Some(findings.runs), "run", ""),
            (findings.batch_sizes.as_ref().map(Vec::len), "batch size", ""),
            (Some(findings.counted_requests().len()).filter(|&count| count > 1), "request", " compared"),
            (
                Some(findings.distinct_outputs),
                "distinct output",
                if findings.counted_requests().len() > 1 { " at most for each" } else { "" },
            ),
            (findings.distinct_digests, "distinct digest", ""),
            (control, "digest", " in the control"),
        ];
        let figure = |(count, noun, rest): (Option<usize>, &str, &str)| {
            count.map(|count| (grouped(count), format!("{noun}{}{rest}", if count == 1 { "" } else { "s" })))
        };
        counts.into_iter().filter_map(figure).collect()
    }

    /// What was varied, and how the runs that had it fared.
    pub fn conditions(&self) -> Table {
        let rows = self.findings.conditions.iter().map(|condition| {
            let values = match condition.values[..] {
                [low, _, _, _, .., high] => format!("{low} to {high} ({} values)", condition.values.len()),
                _ => condition.values.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
            };
            let what = format!("{} {values}", condition.meaning).trim_end().into();
            [condition.factor.clone(), grouped(condition.runs), grouped(condition.diverged), what]
        });
        Table::new(&["Varied", "Runs", "Differed", "How"], rows)
    }

    /// How each of the user's prompts fared, those that vary first; `None` if there is only one.
    pub fn prompts(&self) -> Option<Table> {
        let mut requests: Vec<&AuditedRequest> = self.findings.own_requests().collect();
        requests.sort_by_key(|request| !request.varies());
        let rows = requests.iter().map(|request| {
            let verdict = match (request.varies(), request.runs(), request.outputs.len()) {
                (true, _, 1) => "varies in its numbers",
                (true, ..) => "varies",
                (false, ..2, _) => "not repeated",
                (false, ..) => "same",
            };
            let counts = [request.runs(), request.diverged_runs.unwrap_or(0), request.outputs.len()].map(grouped);
            [request.name.clone(), verdict.into()].into_iter().chain(counts).collect::<Vec<_>>()
        });
        (requests.len() > 1).then(|| Table::new(&["Prompt", "Result", "Runs", "Differed", "Distinct outputs"], rows))
    }

    /// Where the first divergence arose, how the control fared and which runs failed, a paragraph each.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        notes.extend(self.findings.first_divergence.as_ref().map(|divergence| self.explain(divergence)));
        notes.extend(self.findings.long_context.as_ref().map(|&LongContext { prompt_tokens, runs, diverged_runs }| {
            let (runs, tokens) = (counted(runs, "further run"), counted(prompt_tokens, "token"));
            let differed = if diverged_runs == 0 { "none".into() } else { grouped(diverged_runs) };
            format!("Long contexts: of {runs} with a prompt of {tokens}, {differed} differed.")
        }));
        if let Some(digests) = self.control.distinct_digests.filter(|_| !self.setup.control) {
            let (runs, digests) = (counted(self.control.runs, "short run"), counted(digests, "digest"));
            notes.push(format!(
                "The control, which varies its order of summation on purpose, gave {digests} in {runs}."
            ));
        }
        if self.setup.url.is_some() {
            notes.extend(self.server_notes());
        }
        notes.extend(self.setup.notes());
        notes.extend(failure_notes(&self.findings.failures, "run"));
        notes.extend(failure_notes(&self.findings.neighbour_failures, "neighbour"));
        notes
    }

    fn server_notes(&self) -> impl Iterator<Item = String> {
        let (findings, fingerprints) = (&self.findings, self.setup.fingerprints.len());
        let broken = findings.conditions.iter().filter(|condition| condition.diverged > 0);
        let broken = broken.map(|condition| condition.factor.as_str()).collect::<Vec<_>>().join(", ");
        let blame = format!(
            "Determinism broke under: {broken}. The table compares each run with the last that its request had alone, \
             so that one factor changes at a time."
        );
        let only_text = "The server didn't give log-probabilities for every run, so the verdict rests on text. Equal \
                         text often hides unequal arithmetic.";
        let notes = [
            (!broken.is_empty()).then_some(blame),
            (findings.evidence == Evidence::Text).then(|| only_text.into()),
            (fingerprints > 1).then(|| format!("The answers had {fingerprints} different system fingerprints.")),
        ];
        notes.into_iter().flatten()
    }

    fn explain(&self, divergence: &Divergence) -> String {
        let Divergence { request, run, batch_size, step, logprob_difference, branch, ref operation, .. } = *divergence;
        let company = match self.setup.url {
            Some(_) => format!("with {} in flight", counted(batch_size, "request")),
            None => format!("in a batch of {batch_size}"),
        };
        let mut text = format!("Run {run}, {company}, was the first to differ");
        if let Some(audited) =
            self.findings.requests.get(request).filter(|_| request > 0 || self.findings.counted_requests().len() > 1)
        {
            text += &format!(" ({})", audited.name);
        }
        text += &step.map_or(".".into(), |step| format!(", at step {step}."));
        match (operation, logprob_difference) {
            (Some(operation), _) => text += &explain_operation(operation),
            (None, _) if self.findings.evidence == Evidence::Logits => text += " It did not recur in a replay.",
            (None, Some(difference)) => text += &format!(" The token's log-probability moved by {difference:.1e}."),
            (None, None) => {}
        }
        let parting =
            branch.map(|branch| format!(" Its text branches off after {}.", counted(branch.characters, "character")));
        text + parting.as_deref().unwrap_or(" Its output was still the same.")
    }

    /// One self-contained page.
    pub fn to_html(&self) -> String {
        let findings = &self.findings;
        let method = match findings.evidence {
            Evidence::Logits => "a digest, which is a hash of every score (logit) that the model gave at every step",
            Evidence::Logprobs => "its text and by the log-probabilities that the server reported",
            Evidence::Text => "its text alone, which hides most differences in the arithmetic",
        };
        let mut blocks = self.overview();
        blocks.extend([Block::heading("The runs"), self.tally(), self.chart(&findings.by_batch_size)]);
        blocks.push(Block::paragraph(format!(
            "Each run was compared with the first run of its request by {method}. Runs, steps, positions and layers \
             count from 0."
        )));
        blocks.extend(self.notes().into_iter().map(Block::Paragraph));
        blocks
            .extend(self.prompts().into_iter().flat_map(|table| [Block::heading("The prompts"), Block::Table(table)]));
        let overlap = "One run can be in several rows, so they don't add up to the counts above.";
        blocks.extend([Block::heading("What was varied"), Block::paragraph(overlap), Block::Table(self.conditions())]);
        if !findings.not_tested.is_empty() {
            let reasons = findings.not_tested.iter().map(|item| (item.factor.clone(), item.reason.clone()));
            blocks.extend([Block::heading("Not tested"), Block::Facts(reasons.collect())]);
        }
        blocks
            .extend(findings.digest.iter().flat_map(|digest| [Block::heading("Digest"), Block::Code(digest.clone())]));
        blocks.push(Block::heading("Details"));
        blocks.extend(findings.requests.iter().flat_map(request_blocks));
        if self.control.runs > 0 && !self.setup.control {
            blocks.extend(Block::folded("The control", self.control_blocks()));
        }
        blocks.extend(self.setup.blocks(self.command.as_ref()));
        html::page(&format!("Reproducibility audit of {}", self.setup.answering_model()), &blocks)
    }

    fn control_blocks(&self) -> Vec<Block> {
        let purpose = "To show that this audit can fail, a short one ran on the same kernels, made on purpose to \
                       change their order of summation with the size of the batch.";
        let mut blocks = vec![Block::paragraph(purpose)];
        blocks.extend(self.control.first_divergence.as_ref().map(|first| Block::Paragraph(self.explain(first))));
        blocks.push(self.chart(&self.control.by_batch_size));
        blocks
    }

    fn chart(&self, tallies: &[BatchTally]) -> Block {
        let series = |name: &str, count: fn(&BatchTally) -> usize| Series {
            name: format!("{name} ({})", grouped(tallies.iter().map(count).sum())),
            values: tallies.iter().map(|tally| count(tally) as f64).collect(),
        };
        let series = vec![
            series("same as the first run", |tally| tally.identical),
            series("other numbers, same output", |tally| tally.other_numbers),
            series("other output", |tally| tally.other_output),
        ];
        let x =
            if self.findings.batch_sizes.is_some() { "largest batch that a run was in" } else { "requests in flight" };
        let sizes = tallies.iter().map(|tally| tally.batch_size.to_string()).collect();
        Block::Chart(Chart::stacked([x, "runs"], sizes, series))
    }
}

fn explain_operation(operation: &Operation) -> String {
    let Operation { position, token, op, elements, differing, margin, .. } = operation;
    let layer = operation.layer.map_or(String::new(), |layer| format!(" of layer {layer}"));
    format!(
        " It began in the op {op}{layer}, for the token {token:?} at position {position}: {differing} of {elements} \
         values differed, by up to {:.1e}. That step's logits differed by up to {:.1e}, and the top token led the \
         second by {margin:.3}.",
        operation.largest_difference, operation.largest_logit_difference
    )
}

fn request_blocks(audited: &AuditedRequest) -> Vec<Block> {
    let length = audited.prompt_tokens.map(|tokens| format!(", {} as the model saw it", counted(tokens, "token")));
    let mut blocks = vec![Block::quote(format!("Prompt{}", length.unwrap_or_default()), prompt_text(&audited.prompt))];
    let mut outputs: Vec<&Output> = audited.outputs.iter().collect();
    outputs.sort_by_key(|output| (output.branch.is_some(), std::cmp::Reverse(output.count)));
    blocks.extend(outputs.iter().take(MOST_OUTPUTS).map(|output| output_block(output)));
    if let Some(rest @ 1..) = outputs.len().checked_sub(MOST_OUTPUTS) {
        blocks.push(Block::paragraph(format!(
            "The JSON report has the {} left out here.",
            counted(rest, "rarer output")
        )));
    }
    blocks.extend(Block::folded("Parameters", [facts(&audited.parameters)]));
    let (outputs, runs) = (counted(outputs.len(), "output"), counted(audited.runs(), "run"));
    Block::folded(format!("{outputs} in {runs} of {}", audited.name), blocks)
}

fn output_block(Output { text, count, branch }: &Output) -> Block {
    let runs = counted(*count, "run");
    let Some(branch) = branch else { return Block::quote(format!("{runs}, the first among them"), text) };
    let shared = branch.tokens.map_or(counted(branch.characters, "character"), |tokens| counted(tokens, "token"));
    let caption = format!("{runs}; it branches from the first output after {shared}");
    Block::Quotes(vec![output_quote(caption, text, branch.characters, 0, usize::MAX)])
}

/// Up to `most` characters of an output from `first` on. Those from `shared` on are highlighted.
pub(super) fn output_quote(caption: String, text: &str, shared: usize, first: usize, most: usize) -> Quote {
    let dots = if first > 0 { "..." } else { "" };
    let plain = dots.chars().chain(text.chars().take(shared).skip(first)).collect();
    let marked = shortened(&text.chars().skip(shared).collect::<String>(), most - (shared - first));
    Quote::new(caption, [(plain, false), (marked, true)])
}
