//! `samebits score`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use samebits::engine::{Completion, Engine};
use samebits::numerics::tables::exp;
use samebits::receipt::Score;
use samebits::text::{Prompt, Tokenizer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::options::{DeviceArgs, EngineArgs, ModelArgs};
use super::{lines, output};

/// Print the log-probability of each token of a text
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Args {
    /// The text, which gets no chat template
    #[arg(long, group = "input", allow_hyphen_values = true)]
    text: Option<String>,
    /// A JSON file with a list `token_ids`, or just the list. `-` is standard input
    #[arg(long, value_name = "FILE", group = "input")]
    token_ids: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    token_ids: &'a [u32],
    logprobs: &'a [f32],
    total_logprob: f64,
    digest: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let prompt = match &args.token_ids {
        Some(path) => Prompt::TokenIds(read_ids(path)?),
        None => Prompt::Text(args.text.unwrap_or_default()),
    };
    let mut engine = args.engine.engine(&args.model.checkpoint()?, &args.device)?;
    let token_ids = &engine.tokenizer().encode_prompt(&prompt)?;
    let score = compute(&mut engine, token_ids)?;
    if args.json {
        let (total_logprob, digest) = (score.total(), score.digest.to_string());
        output::print_json(&Report { token_ids, logprobs: &score.logprobs, total_logprob, digest })?;
    } else {
        output::print(table(engine.tokenizer(), token_ids, &score)?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn read_ids(path: &Path) -> Result<Vec<u32>> {
    let name = path.display();
    let text = lines::read_all(path)?;
    let json: Value = serde_json::from_str(lines::bounded(&text, lines::MAX_VALUES)?)
        .with_context(|| format!("{name} is not JSON"))?;
    Vec::deserialize(json.get("token_ids").unwrap_or(&json))
        .with_context(|| format!("{name} must hold token_ids, a list of token ids in range"))
}

fn compute(engine: &mut Engine, token_ids: &[u32]) -> Result<Score> {
    engine.submit(Score::request(token_ids.to_vec()))?;
    let bar = output::progress_bar(Some(token_ids.len() as u64 - 1), "tokens");
    let mut completion = Completion::default();
    while !engine.is_idle() {
        for (_, event) in engine.step()? {
            completion.push(event)?;
        }
        bar.set_position(completion.prompt.len() as u64);
    }
    Ok(Score::new(token_ids, &completion))
}

fn table(tokenizer: &Tokenizer, token_ids: &[u32], score: &Score) -> Result<String> {
    let mut table = format!("{:>8} {:>12}  token\n", "id", "logprob");
    let logprobs = [String::new()].into_iter().chain(score.logprobs.iter().map(|logprob| format!("{logprob:.6}")));
    for (&id, logprob) in token_ids.iter().zip(logprobs) {
        writeln!(table, "{id:>8} {logprob:>12}  {:?}", String::from_utf8_lossy(&tokenizer.token_bytes(id)))?;
    }
    let (count, total) = (score.logprobs.len(), score.total());
    let surprise = -total / count.max(1) as f64;
    let perplexity = if surprise < 700.0 { exp(surprise) } else { f64::INFINITY };
    writeln!(table, "{count} tokens scored: total logprob {total:.4}, perplexity {perplexity:.4}")?;
    writeln!(table, "digest {}", score.digest)?;
    Ok(table)
}
