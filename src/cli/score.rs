//! `samebits score`.

mod texts;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use samebits::engine::{Engine, Queue};
use samebits::numerics::tables::exp;
use samebits::receipt::Score;
use samebits::request::json;
use samebits::text::{Prompt, Tokenizer};
use serde::Deserialize;
use serde_json::Value;

use super::input::{self, Entries};
use super::options::{DeviceArgs, EngineArgs, ModelArgs};
use super::output::{self, Status};
use super::progress::Bar;

/// Print the log-probability of each token of a text
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Args {
    /// The text, which gets no chat template. `-` reads it from standard input
    #[arg(long, group = "input", allow_hyphen_values = true)]
    text: Option<String>,
    /// A JSON file with a list `token_ids`, or just the list. `-` is standard input
    #[arg(long, value_name = "FILE", group = "input")]
    token_ids: Option<PathBuf>,
    /// A file of texts, in any form that `generate --prompts` takes. In JSON the key may be `text`
    #[arg(long, visible_alias = "prompts", value_name = "FILE", group = "input")]
    texts: Option<PathBuf>,
    /// Print one JSON object for each text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args) -> Result<Status> {
    if let Some(path) = &args.texts {
        let entries = Entries::prompts(path)?;
        let mut engine = args.engine.engine(&args.model.checkpoint()?, &args.device)?;
        return texts::score_all(&mut engine, entries, args.json).map(|()| Status::Success);
    }
    let prompt = match &args.token_ids {
        Some(path) => Prompt::TokenIds(read_ids(path)?),
        None => Prompt::Text(input::text(&args.text.unwrap_or_default())?),
    };
    let mut engine = args.engine.engine(&args.model.checkpoint()?, &args.device)?;
    let token_ids = &engine.tokenizer().encode_prompt(&prompt)?;
    let score = compute(&mut engine, token_ids)?;
    if args.json {
        output::print_json(&score)?;
    } else {
        output::print(table(engine.tokenizer(), token_ids, &score)?)?;
    }
    Ok(Status::Success)
}

fn read_ids(path: &Path) -> Result<Vec<u32>> {
    let name = path.display();
    let text = input::read_all(path)?;
    json::check_size(text.as_bytes(), json::MAX_VALUES)?;
    let json: Value = serde_json::from_str(&text).with_context(|| format!("{name} is not JSON"))?;
    Vec::deserialize(json.get("token_ids").unwrap_or(&json))
        .with_context(|| format!("{name} must hold token_ids, a list of token ids in range"))
}

fn compute(engine: &mut Engine, token_ids: &[u32]) -> Result<Score> {
    let bar = Bar::new(Some(token_ids.len().saturating_sub(1) as u64), "tokens");
    let mut score = None;
    Queue::run(
        engine,
        [((), Ok(Score::request(token_ids.to_vec())))],
        |(), result| result.map(|completion| score = Some(Score::new(token_ids, &completion))),
        |queue| {
            queue.front().inspect(|(_, completion)| bar.set_position(completion.prompt.len() as u64));
            Ok(())
        },
    )?;
    Ok(score.expect("the queue has finished its one request"))
}

fn table(tokenizer: &Tokenizer, token_ids: &[u32], score: &Score) -> Result<String> {
    let mut table = format!("{:>8} {:>12}  token\n", "id", "logprob");
    let logprobs = [String::new()].into_iter().chain(score.logprobs.iter().map(|logprob| format!("{logprob:.6}")));
    for (&id, logprob) in token_ids.iter().zip(logprobs) {
        writeln!(table, "{id:>8} {logprob:>12}  {:?}", String::from_utf8_lossy(&tokenizer.token_bytes(id)))?;
    }
    writeln!(table, "{}\ndigest {}", summary(score), score.digest)?;
    Ok(table)
}

fn summary(score: &Score) -> String {
    let (count, total) = (score.logprobs.len(), score.total());
    let surprise = -total / count.max(1) as f64;
    let perplexity = if surprise < 700.0 { exp(surprise) } else { f64::INFINITY };
    format!("{count} tokens scored: total logprob {total:.4}, perplexity {perplexity:.4}")
}
