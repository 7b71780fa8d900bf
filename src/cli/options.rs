//! The flags that commands share.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use indicatif::ProgressBar;
use samebits::checkpoint::{Checkpoint, DEFAULT_MODEL, Download, OnDownload, OpenOptions};
use samebits::engine::{Engine, Limits};
use samebits::model::Model;
use samebits::receipt::Settings;
use samebits::text::{Framing, Tokenizer};
use samebits::{Device, DeviceOptions, Isa, Numerics, Target};
use serde_json::Value;

use super::output;

/// Smaller files arrive too quickly to be worth a mention.
const LARGE_DOWNLOAD: u64 = 16 << 20;

/// A parser for a count from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A Hugging Face id, a folder, or random weights such as random:qwen3-0.6b
    #[arg(long, default_value = DEFAULT_MODEL)]
    pub model: String,
    /// A branch, tag or commit of a model on the hub [default: main]
    #[arg(long)]
    pub revision: Option<String>,
}

impl ModelArgs {
    /// Reads the model's configuration, which is quick. Downloads, now or later, show their progress.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let options = OpenOptions { revision: self.revision.clone(), on_download: Some(download_bars()) };
        Ok(Checkpoint::open_with(&self.model, &options)?)
    }
}

fn download_bars() -> OnDownload {
    let current = Mutex::new(None::<(String, ProgressBar)>);
    Arc::new(move |Download { file, done, total }| {
        if total < LARGE_DOWNLOAD {
            return;
        }
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|(shown, _)| shown != file);
        let (_, bar) = current.get_or_insert_with(|| {
            output::note(format_args!("downloading {file} ({} MiB)", total >> 20));
            let template = "{bar:30} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
            (file.into(), output::styled(ProgressBar::new(total), template))
        });
        if done < total { bar.set_position(done) } else { bar.finish_and_clear() }
    })
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    pub device: Target,
    /// scalar, avx2, avx512, avx512-bf16 or neon [default: the CPU's fastest]
    #[arg(long)]
    pub isa: Option<Isa>,
    /// CPU threads [default: one for each core]
    #[arg(long)]
    pub threads: Option<usize>,
    /// portable, or hopper for an H100's tensor cores. No other device flag changes the bits
    #[arg(long, default_value_t)]
    pub numerics: Numerics,
}

impl DeviceArgs {
    pub fn options(&self) -> DeviceOptions {
        DeviceOptions { target: self.device, isa: self.isa, threads: self.threads, numerics: self.numerics }
    }

    /// Opens the device and packs the weights for it, while the tokenizer loads.
    pub fn load(&self, checkpoint: &Checkpoint) -> Result<(Model, Tokenizer)> {
        let device = Device::open(self.options())?;
        checkpoint.fetch_tokenizer()?;
        let (model, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::load(checkpoint));
            (Model::load(checkpoint, device), tokenizer.join().expect("loading a tokenizer doesn't panic"))
        });
        Ok((model?, tokenizer?))
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Batching (changes no result)")]
pub struct EngineArgs {
    /// The most requests in one step [default: 64 on a CPU, 256 on a GPU]
    #[arg(long, value_name = "N", value_parser = count(4096))]
    pub max_batch: Option<usize>,
    /// The KV cache's budget in MiB [default: 4096 on a CPU, 80% of a GPU's free memory]
    #[arg(long, value_name = "MIB", value_parser = count(1 << 24))]
    pub cache_memory: Option<usize>,
    /// Don't guess tokens ahead from a request's own context
    #[arg(long)]
    pub no_speculation: bool,
}

impl EngineArgs {
    /// Loads the model and starts an engine on it.
    pub fn engine(&self, checkpoint: &Checkpoint, device: &DeviceArgs) -> Result<Engine> {
        let (model, tokenizer) = device.load(checkpoint)?;
        let mut engine = Engine::new(model, tokenizer, self.cache_memory.map(|mib| mib << 20))?;
        let limits = engine.limits();
        engine.set_limits(Limits { max_batch: self.max_batch.unwrap_or(limits.max_batch), ..limits })?;
        Ok(engine)
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Sampling (unset values come from the model's generation_config.json)")]
pub struct SamplingArgs {
    /// The most tokens to generate
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// 0 takes the likeliest token
    #[arg(long, value_name = "T")]
    pub temperature: Option<f64>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    pub top_k: Option<u32>,
    /// Keep the fewest tokens whose probability reaches P
    #[arg(long, value_name = "P")]
    pub top_p: Option<f64>,
    /// Keep tokens at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    pub min_p: Option<f64>,
    /// Shrink the logits of tokens in the prompt or the output; 1 is neutral
    #[arg(long, value_name = "X")]
    pub repetition_penalty: Option<f32>,
    /// Taken from a logit for each time that its token is in the output, from -2 to 2
    #[arg(long, value_name = "X")]
    pub frequency_penalty: Option<f32>,
    /// Taken from a logit if its token is in the output, from -2 to 2
    #[arg(long, value_name = "X")]
    pub presence_penalty: Option<f32>,
    /// Fixes the noise [default: drawn at random and reported]
    #[arg(long)]
    pub seed: Option<u64>,
    /// End the text before this string; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// Go on past the model's end tokens
    #[arg(long)]
    pub ignore_eos: bool,
}

impl SamplingArgs {
    /// What the flags state. `resolve` fills in the rest.
    pub fn settings(&self) -> Settings {
        Settings {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            logit_bias: None,
            seed: self.seed,
            max_tokens: self.max_tokens,
            ignore_eos: self.ignore_eos.then_some(true),
            stop: (!self.stop.is_empty()).then(|| self.stop.clone()),
        }
    }
}

/// Names the model's recommended settings that the sampler doesn't have.
pub fn note_unapplied(checkpoint: &Checkpoint) {
    let unsupported = Settings::unsupported(checkpoint);
    if !unsupported.is_empty() {
        output::note(format_args!("not applied from generation_config.json: {}", unsupported.join(", ")));
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Chat template")]
pub struct ChatArgs {
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "template_args", "date"])]
    pub raw: bool,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// A variable for the template, such as enable_thinking=false. The value is JSON, or else text
    #[arg(long = "template-arg", value_name = "NAME=VALUE", value_parser = template_argument)]
    pub template_args: Vec<(String, Value)>,
    /// The day that the template takes for today [default: 2024-07-26]
    #[arg(long, value_name = "YYYY-MM-DD")]
    pub date: Option<String>,
}

impl ChatArgs {
    pub fn framing(&self) -> Framing {
        let arguments = self.template_args.iter().cloned().collect();
        Framing { raw: self.raw, system: self.system.clone(), arguments, date: self.date.clone() }
    }
}

fn template_argument(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("it must be NAME=VALUE")?;
    // Python's spellings would otherwise be text, and the text "False" is true.
    let json = match value {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        _ => value,
    };
    Ok((name.into(), serde_json::from_str(json).unwrap_or_else(|_| value.into())))
}
