//! A sweep's report for people.

use super::common::{facts, failure_notes};
use crate::audit::first_token::SamplerStage;
use crate::audit::sweep_report::{Answer, SweepReport, TemperatureRuns};
use crate::audit::words::{counted, grouped, prompt_text};
use crate::html::{self, Block, Chart, Series, Table, Tone};

impl TemperatureRuns {
    /// The commonest answer and the least likely one, each with a caption.
    pub fn extremes(&self) -> Vec<(String, &str)> {
        let caption = |kind: &str, answer: &Answer| {
            let logprob = answer.logprob.map(|logprob| format!(", log-probability {logprob:.1}"));
            format!("{kind} ({} of {}{})", answer.count, counted(self.runs, "run"), logprob.unwrap_or_default())
        };
        let last = self.least_likely.and_then(|index| self.answers.get(index)).filter(|_| self.answers.len() > 1);
        let last = last.map(|answer| (if answer.logprob.is_some() { "least likely" } else { "rarest" }, answer));
        let is_tie = |answer: &Answer| answer.count == 1 && answer.logprob.is_some();
        let first = self.answers.first().map(|answer| (if is_tie(answer) { "likeliest" } else { "commonest" }, answer));
        let both = first.into_iter().chain(last);
        both.map(|(kind, answer)| (caption(kind, answer), answer.text.as_str())).collect()
    }
}

impl SweepReport {
    /// The count of distinct answers at each temperature.
    pub fn diversity(&self) -> Table {
        let rows = self.temperatures.iter().map(|at| {
            let commonest = at.answers.first().map_or(0, |answer| answer.count);
            [at.temperature.to_string(), grouped(at.runs), grouped(at.distinct_answers), grouped(commonest)]
        });
        Table::new(&["Temperature", "Runs", "Distinct answers", "Runs of the commonest"], rows)
    }

    /// The probabilities of the likeliest first tokens after each stage of the sampler, if they are known.
    pub fn first_token_table(&self) -> Option<Table> {
        let own: Vec<f64> = self.first_tokens.iter().map(|token| token.probability).collect();
        let stages = self.stages().filter(|(_, stage)| stage.applied).map(|(_, stage)| {
            let label = if stage.stage == "temperature" { setting(stage) } else { format!("+ {}", setting(stage)) };
            row(label, stage.tokens_kept, &stage.probabilities)
        });
        let rows = [row("the model".into(), self.known_tokens, &own)].into_iter().chain(stages);
        self.token_table("First token", rows).filter(|_| !own.is_empty())
    }

    /// What each filter that was off would have done by itself, at a usual setting.
    pub fn unapplied_table(&self) -> Option<Table> {
        let rows = self.stages().filter(|(_, stage)| !stage.applied).map(|(temperature, stage)| {
            row(format!("{} at temperature {temperature}", setting(stage)), stage.tokens_kept, &stage.probabilities)
        });
        self.token_table("Not applied; each by itself", rows)
    }

    /// Each stage, after its temperature.
    fn stages(&self) -> impl Iterator<Item = (f64, &SamplerStage)> {
        self.temperatures.iter().flat_map(|at| at.first_token.iter().map(|stage| (at.temperature, stage)))
    }

    fn token_table(&self, title: &str, rows: impl Iterator<Item = Vec<String>>) -> Option<Table> {
        let mut table = Table::new(&[title, "Tokens left"], rows);
        table.header.extend(self.token_names());
        (!table.rows.is_empty()).then_some(table)
    }

    /// What a reader of the tables must know, a paragraph each.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.setup.url.is_some() && self.known_tokens > 0 {
            notes.push(format!(
                "The shares are among the {} that the server reports.",
                counted(self.known_tokens, "token")
            ));
        }
        if self.known_tokens == 0 {
            notes.push("The server didn't list its likeliest tokens, so the first token is not shown.".into());
        }
        notes.extend(self.setup.notes());
        notes.extend(failure_notes(&self.failures, "run"));
        notes
    }

    /// What must stand out, each as a headline and a sentence.
    pub fn warnings(&self) -> Vec<(&'static str, String)> {
        let other_model = self.setup.other_model().map(|sentence| ("Another model", sentence));
        let doubt = self.doubt().map(|doubt| ("Inconclusive", format!("The counts may mislead: {doubt}.")));
        other_model.into_iter().chain(doubt).collect()
    }

    /// One self-contained page.
    pub fn to_html(&self) -> String {
        let figure = |at: &TemperatureRuns| {
            (format!("{} of {}", at.distinct_answers, at.runs), format!("distinct at temperature {}", at.temperature))
        };
        let banner = |(headline, sentence): (&str, String)| Block::Banner(Tone::Unsure, headline.into(), sentence);
        let mut blocks: Vec<Block> = self.warnings().into_iter().map(banner).collect();
        blocks.extend([
            Block::paragraph(format!(
                "One prompt was sampled {} at each temperature, by {}. All other settings stayed the same.",
                counted(self.planned_runs, "time"),
                self.setup.describe()
            )),
            Block::quote("Prompt", prompt_text(&self.prompt)),
            Block::Figures(self.temperatures.iter().map(figure).collect()),
        ]);
        if let Some(table) = self.first_token_table() {
            let order = "Temperature sharpens or flattens the model's distribution. Top-k, top-p and min-p then cut its \
                         tail, in that order. The chart shows what was sampled from.";
            blocks.extend([
                Block::heading("The first token"),
                Block::paragraph(order),
                self.chart(),
                Block::Table(table),
            ]);
        }
        if let Some(table) = self.unapplied_table() {
            let apart =
                "These filters were off, and changed no answer. Each row shows what that one alone would have done.";
            blocks
                .extend(Block::folded("Filters that were not applied", [Block::paragraph(apart), Block::Table(table)]));
        }
        blocks.extend(self.notes().into_iter().map(Block::Paragraph));
        for at in &self.temperatures {
            blocks.push(Block::heading(format!("Answers at temperature {}", at.temperature)));
            blocks.extend(at.extremes().into_iter().map(|(caption, text)| Block::quote(caption, text)));
        }
        blocks.extend(Block::folded("Parameters", [facts(&self.parameters)]));
        blocks.extend(self.setup.blocks(self.command.as_ref()));
        html::page(&format!("Temperature sweep of {}", self.setup.answering_model()), &blocks)
    }

    /// Quoted, since spaces and line ends are tokens too.
    fn token_names(&self) -> impl Iterator<Item = String> {
        self.first_tokens.iter().map(|first| format!("{:?}", first.token))
    }

    fn chart(&self) -> Block {
        let series = |name: String, probabilities: Vec<f64>| {
            let others = (1.0 - probabilities.iter().sum::<f64>()).max(0.0);
            Series { name, values: probabilities.into_iter().chain([others]).map(|p| 100.0 * p).collect() }
        };
        let mut all =
            vec![series("the model".into(), self.first_tokens.iter().map(|token| token.probability).collect())];
        for at in &self.temperatures {
            let last = at.first_token.iter().rfind(|stage| stage.applied);
            all.extend(
                last.map(|stage| series(format!("temperature {}", at.temperature), stage.probabilities.clone())),
            );
        }
        let tokens = self.token_names().chain(["all others".into()]).collect();
        Block::Chart(Chart::bars(["first token", "probability, %"], tokens, all))
    }
}

fn setting(SamplerStage { stage, value, .. }: &SamplerStage) -> String {
    format!("{} {value}", stage.replace('_', "-"))
}

fn row(label: String, tokens_kept: usize, probabilities: &[f64]) -> Vec<String> {
    let percent = |&p: &f64| if p == 0.0 { String::new() } else { format!("{:.1}%", 100.0 * p) };
    [label, grouped(tokens_kept)].into_iter().chain(probabilities.iter().map(percent)).collect()
}
