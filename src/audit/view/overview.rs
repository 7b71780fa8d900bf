//! The top of an audit's page, for a reader who goes no further: what was tested, what came of it, and what to do.

use super::audit::output_quote;
use crate::audit::findings::{AuditedRequest, BatchTally, Evidence};
use crate::audit::report::{Report, Verdict};
use crate::audit::words::{counted, grouped, prompt_text, shortened};
use crate::html::{Block, Tone};

/// The characters of a prompt or an answer that the top of the page shows.
const EXCERPT: usize = 320;

/// Servers, and what makes each of them reproducible.
const REMEDIES: [(&str, &str); 4] = [
    (
        "llama-server",
        "Start it with -np 1 --no-cache-prompt. It then answers one request at a time, and reuses nothing between them.",
    ),
    ("vLLM", "Set VLLM_BATCH_INVARIANT=1 in its environment. That needs a recent NVIDIA GPU, and costs some speed."),
    ("SGLang", "Start it with --enable-deterministic-inference. That too costs some speed."),
    (
        "A hosted service",
        "Ask its provider. Meanwhile store each answer that matters, since a request may not give it again.",
    ),
];

impl Report {
    pub(super) fn overview(&self) -> Vec<Block> {
        let (tone, headline) = match self.verdict {
            Verdict::Identical => (Tone::Good, "Identical"),
            Verdict::Diverged => (Tone::Bad, "Diverged"),
            Verdict::Inconclusive => (Tone::Unsure, "Inconclusive"),
        };
        let untested: Vec<&str> = self.findings.not_tested.iter().map(|untested| untested.factor.as_str()).collect();
        let untested = [&untested[..], &["other prompts"]].concat().join(", ");
        let ended = self.ended.and_then(|time| jiff::Timestamp::try_from(time).ok());
        let facts = [
            ("What it means", self.meaning().into()),
            ("What was tested", self.subject()),
            ("When", ended.map_or("not recorded".into(), |time| time.strftime("%F %R UTC").to_string())),
            ("Not tested", untested),
        ];
        let mut blocks = vec![
            Block::Banner(tone, headline.into(), self.summary.clone()),
            Block::Facts(facts.map(|(name, value)| (name.into(), value)).into()),
        ];
        blocks.extend(self.varying_answers().into_iter().flat_map(two_answers));
        blocks.push(Block::heading("What to do"));
        blocks.extend(self.advice());
        blocks
    }

    fn subject(&self) -> String {
        let what = match self.findings.own_requests().collect::<Vec<_>>()[..] {
            [only] => format!(
                "the prompt \u{201c}{}\u{201d}",
                shortened(&prompt_text(&only.prompt).replace("user: ", ""), 80)
            ),
            ref several => counted(several.len(), "prompt"),
        };
        let own: usize = self.findings.own_requests().map(AuditedRequest::runs).sum();
        let others = match self.findings.runs.saturating_sub(own) {
            0 => String::new(),
            runs => format!(", and the audit's own requests in {} more", grouped(runs)),
        };
        let load = counted(self.findings.largest_batch(), "request");
        format!("{}: {what}, in {}{others}, with up to {load} at once", self.setup.describe(), counted(own, "run"))
    }

    /// The request whose answers make the best example of a difference.
    fn varying_answers(&self) -> Option<&AuditedRequest> {
        let requests = self.findings.own_requests().chain(&self.findings.requests);
        requests.into_iter().find(|request| request.outputs.len() > 1)
    }

    fn meaning(&self) -> &'static str {
        match (self.verdict, self.findings.evidence) {
            (Verdict::Diverged, _) if self.varying_answers().is_some() => {
                "The same request gave different answers. Asking again may not reproduce an answer, and a test may pass or \
                 fail by chance."
            }
            (Verdict::Diverged, _) => {
                "The answers read the same, but the numbers behind them differed. A longer answer or another prompt can \
                 then change its words too."
            }
            (Verdict::Inconclusive, _) => "No difference was seen, but this audit tested too little to rule one out.",
            (Verdict::Identical, Evidence::Text) => {
                "The same request always gave the same words under this load. The numbers behind them couldn't be seen, \
                 so a rarer difference may remain."
            }
            (Verdict::Identical, _) => {
                "The same request always gave the same answer, down to the numbers behind it, whatever else was running. \
                 Under these conditions an answer can be reproduced."
            }
        }
    }

    fn advice(&self) -> Vec<Block> {
        let text = match self.verdict {
            Verdict::Diverged if self.setup.url.is_some() => {
                let opening = "A temperature of 0 or a seed is not enough, since a server's arithmetic changes with its load. \
                               Change the server as below, then run this audit again.";
                let remedies = REMEDIES.map(|(server, remedy)| (server.into(), remedy.into()));
                return vec![Block::paragraph(opening), Block::Facts(remedies.into())];
            }
            Verdict::Diverged if self.setup.control => {
                "Nothing: this is the control, which differs on purpose. Run the audit without --control to test the engine."
            }
            Verdict::Diverged => {
                "This is a fault in samebits or in the hardware. Run samebits doctor on this machine, and report both results."
            }
            Verdict::Inconclusive => {
                "Mend what the verdict names, and run the audit again with the command at the end."
            }
            Verdict::Identical => {
                "Keep this page as evidence. Run the audit again when the model, the software or the hardware changes."
            }
        };
        vec![Block::paragraph(text)]
    }

    /// The planned runs, divided by what became of them.
    pub(super) fn tally(&self) -> Block {
        let total = |count: fn(&BatchTally) -> usize| self.findings.by_batch_size.iter().map(count).sum::<usize>();
        let failed: usize = self.findings.failures.iter().map(|failure| failure.count).sum();
        let unmade = self.planned_runs.saturating_sub(self.findings.runs + failed);
        let always = [
            (self.planned_runs, "runs in all"),
            (total(|tally| tally.identical), "same as the first run"),
            (total(|tally| tally.other_numbers), "other numbers, same output"),
            (total(|tally| tally.other_output), "other output"),
        ];
        let if_any = [(failed, "failed"), (unmade, "not made")].into_iter().filter(|&(count, _)| count > 0);
        Block::Figures(
            always.into_iter().chain(if_any).map(|(count, caption)| (grouped(count), caption.into())).collect(),
        )
    }
}

/// The first answer and the commonest other one, from shortly before they part.
fn two_answers(request: &AuditedRequest) -> [Block; 2] {
    let other = request.outputs[1..].iter().rev().max_by_key(|output| output.count).expect("it has several outputs");
    let shared = other.branch.map_or(0, |branch| branch.characters);
    let quotes = [(&request.outputs[0], "The first answer"), (other, "Another answer")].map(|(output, name)| {
        let caption = format!("{name}, in {}", counted(output.count, "run"));
        output_quote(caption, &output.text, shared, shared.saturating_sub(EXCERPT / 3), EXCERPT)
    });
    [Block::heading(format!("Two answers to {}", request.name)), Block::Quotes(quotes.into())]
}
