//! The flags that commands share.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use indicatif::ProgressBar;
use samebits::checkpoint::{Checkpoint, DEFAULT_MODEL, Download, OnDownload, OpenOptions};
use samebits::engine::{Engine, Limits};
use samebits::model::Model;
use samebits::text::{Framing, Tokenizer};
use samebits::{Device, DeviceOptions, Isa, Numerics, Targets};
use serde_json::Value;

use super::{output, progress};

/// Smaller files arrive too quickly to be worth a mention.
const LARGE_DOWNLOAD: u64 = 16 << 20;

/// The most rows that a flag may ask of a step.
const MOST_ROWS: u64 = 1 << 16;

/// A parser for a count from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A Hugging Face id, with :TAG for a GGUF; a folder or a GGUF file; or random weights such as random:qwen3-0.6b
    #[arg(long, default_value = DEFAULT_MODEL)]
    pub model: String,
    /// A branch, tag or commit of a model on the hub [default: main, or a pinned commit of the default model]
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
            (file.into(), progress::styled(ProgressBar::new(total), template))
        });
        if done < total { bar.set_position(done) } else { bar.finish_and_clear() }
    })
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N; or a list such as cuda:0,cuda:1,cpu, to divide the layers by free memory
    #[arg(long, default_value_t)]
    pub device: Targets,
    /// scalar, avx2, avx-vnni, avx512, avx512-bf16, neon or neon-dot [default: the CPU's fastest]
    #[arg(long)]
    pub isa: Option<Isa>,
    /// CPU threads [default: one for each core]
    #[arg(long)]
    pub threads: Option<usize>,
    /// portable, int8, or for bf16 tensor cores ampere (A100, RTX 30 and 40) or hopper (H100 and later). No other
    /// device flag changes the bits [default: portable, or int8 for a quantised GGUF]
    #[arg(long)]
    pub numerics: Option<Numerics>,
    /// Whether a receipt chose the profile, so that no other is worth suggesting.
    #[arg(skip)]
    pub numerics_from_receipt: bool,
}

impl DeviceArgs {
    /// The options of the first device.
    pub fn options(&self) -> DeviceOptions {
        let target = self.device.as_slice()[0];
        DeviceOptions { target, isa: self.isa, threads: self.threads, numerics: self.numerics.unwrap_or_default() }
    }

    /// The same flags with the profile settled, which is the checkpoint's own unless one was asked for.
    pub fn for_checkpoint(&self, checkpoint: &Checkpoint) -> Self {
        Self { numerics: self.numerics.or(Some(checkpoint.default_numerics())), ..self.clone() }
    }

    /// Opens the devices and packs the weights for them, while the tokenizer loads.
    pub fn load(&self, checkpoint: &Checkpoint) -> Result<(Model, Tokenizer)> {
        let devices = Device::open_all(&self.device, self.for_checkpoint(checkpoint).options())?;
        if let Some(reason) = devices[0].fallback_reason() {
            output::note(format_args!("using the CPU: {reason}"));
        }
        checkpoint.fetch_tokenizer()?;
        Tokenizer::check(checkpoint)?;
        let (model, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::load(checkpoint));
            (Model::load_over(checkpoint, devices, None), tokenizer.join().expect("loading a tokenizer doesn't panic"))
        });
        let model = model?;
        if model.devices().len() > 1 {
            output::note(format_args!("using {}", model.placement()));
        }
        Ok((model, tokenizer?))
    }

    /// Says so if the model would run faster on this GPU in another profile.
    pub fn note_faster_profile(&self, model: &Model) {
        if !self.numerics_from_receipt
            && let Some(faster) = model.faster_profile()
        {
            output::note(format_args!(
                "--numerics {faster} would be faster on this GPU, with other bits than portable"
            ));
        }
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Batching (changes no result)")]
pub struct EngineArgs {
    /// The most requests in one step [default: 64 on a CPU, 256 on a GPU]
    #[arg(long, value_name = "N", value_parser = count(4096))]
    pub max_batch: Option<usize>,
    /// The most rows of prefill in one step [default: 512 on a CPU, 2048 on a GPU]
    #[arg(long, value_name = "N", value_parser = count(MOST_ROWS))]
    pub chunk: Option<usize>,
    /// The same while other requests decode, at most --chunk [default: 128 on a CPU, 512 on a GPU]
    #[arg(long, value_name = "N", value_parser = count(MOST_ROWS))]
    pub mixed_chunk: Option<usize>,
    /// Guesses fill a step up to this many rows [default: 12 on a CPU, 16 on a GPU]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(..=MOST_ROWS))]
    pub draft_rows: Option<usize>,
    /// The budget in MiB for the KV cache and recurrent states, over all devices [default: 4096 on a CPU, 80% of a GPU's free memory]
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
        engine.set_limits(Limits {
            max_batch: self.max_batch.unwrap_or(limits.max_batch),
            chunk: self.chunk.unwrap_or(limits.chunk),
            mixed_chunk: self.mixed_chunk.unwrap_or(limits.mixed_chunk),
            draft_rows: self.draft_rows.unwrap_or(limits.draft_rows),
            ..limits
        })?;
        device.note_faster_profile(engine.model());
        Ok(engine)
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
