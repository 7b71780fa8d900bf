//! The flags that `audit` and `sweep` share, and those of them that `check` has too.

use std::time::Duration;

use anyhow::{Result, ensure};
use samebits::audit::{DEFAULT_TOKENS, Remote};
use samebits::engine::Engine;
use samebits::html::PageFile;
use samebits::openai::{Client, ClientOptions};
use samebits::receipt::{Job, Settings};
use samebits::request::Input;
use samebits::text::Prompt;
use serde::Serialize;

use super::command_line::CommandLine;
use crate::cli::options::{ChatArgs, DeviceArgs, EngineArgs, ModelArgs, count};
use crate::cli::sampling::{SamplingArgs, note_unapplied};
use crate::cli::serve::KEY_VARIABLE;
use crate::cli::{input, output};

#[derive(clap::Args)]
pub struct SharedArgs {
    /// The prompt. `-` reads it from standard input
    #[arg(long, value_name = "TEXT", default_value = "Tell me about Richard Feynman", allow_hyphen_values = true)]
    pub prompt: String,
    /// Print the whole report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE", value_parser = output::page_file())]
    html: Option<PageFile>,
    #[command(flatten)]
    pub subject: Subject,
}

// What is put to the test: a model here or on a server, with its settings.
#[derive(clap::Args)]
pub struct Subject {
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub chat: ChatArgs,
    #[command(flatten)]
    pub sampling: SamplingArgs,
    #[command(flatten)]
    pub device: DeviceArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Another server (--model is its name there; --max-batch the most requests in flight)")]
struct ServerArgs {
    /// Ask this OpenAI-compatible server, such as http://127.0.0.1:8000/v1, and load no model
    #[arg(long, value_name = "BASE")]
    #[arg(conflicts_with_all = ["revision", "date", "device", "isa", "threads", "numerics", "cache_memory"])]
    #[arg(conflicts_with_all = ["chunk", "mixed_chunk", "draft_rows", "no_speculation"])]
    url: Option<String>,
    /// The environment variable that holds its key [default: SAMEBITS_API_KEY]
    #[arg(long, value_name = "NAME", requires = "url")]
    api_key_env: Option<String>,
    /// The longest that one attempt at a request may take
    #[arg(long, value_name = "SECONDS", requires = "url", value_parser = count(86_400))]
    #[arg(default_value_t = ClientOptions::default().timeout.as_secs() as usize)]
    timeout: usize,
    /// Further attempts after a 429, a 5xx, a time-out or a broken stream
    #[arg(long, value_name = "N", requires = "url", default_value_t = ClientOptions::default().retries)]
    retries: u32,
}

impl ServerArgs {
    /// OPENAI_API_KEY is no default: it is one provider's key, and the server may be anyone's.
    fn client(&self, url: &str) -> Result<Client> {
        let key = std::env::var(self.api_key_env.as_deref().unwrap_or(KEY_VARIABLE)).ok();
        // `serve` takes several keys from the same variable.
        let key = key.and_then(|keys| keys.split_whitespace().next().map(String::from));
        // The name isn't quoted, since the key itself may have been given by mistake.
        ensure!(key.is_some() || self.api_key_env.is_none(), "the variable that --api-key-env names is not set");
        Ok(Client::new(
            url,
            ClientOptions { key, timeout: Duration::from_secs(self.timeout as u64), retries: self.retries },
        )?)
    }
}

impl Subject {
    pub fn is_server(&self) -> bool {
        self.server.url.is_some()
    }

    /// The server and a request for it, if there is a `--url`.
    pub fn remote(
        &self,
        command_line: &CommandLine,
        prompt: impl FnOnce() -> Result<Prompt>,
        settings: Settings,
        usual_in_flight: usize,
    ) -> Result<Option<Remote>> {
        let Some(url) = &self.server.url else { return Ok(None) };
        Ok(Some(Remote {
            prompt: prompt()?,
            client: self.server.client(url)?,
            model: command_line.has("model").then(|| self.model.model.clone()),
            settings,
            max_in_flight: self.engine.max_batch.unwrap_or(usual_in_flight),
        }))
    }

    /// Loads the model, once it is known to take `settings`.
    pub fn load(&self, settings: &Settings) -> Result<Engine> {
        let checkpoint = self.model.checkpoint()?;
        settings.clone().resolve(&checkpoint)?;
        let engine = self.engine.engine(&checkpoint, &self.device)?;
        note_unapplied(&checkpoint);
        Ok(engine)
    }
}

impl SharedArgs {
    /// The same flags, with the text of standard input in place of `--prompt -`.
    pub fn with_prompt_read(self) -> Result<Self> {
        Ok(Self { prompt: input::text(&self.prompt)?, ..self })
    }

    /// The flags' settings, and then the command's `defaults`, which come before the model's recommendations.
    pub fn settings(&self, defaults: Settings) -> Settings {
        self.subject.sampling.settings().or(Settings { max_tokens: Some(DEFAULT_TOKENS), ..defaults })
    }

    /// The server and its request, if there is a `--url`. `prompt` takes the place of `--prompt`.
    pub fn remote(&self, command_line: &CommandLine, prompt: Option<Prompt>) -> Result<Option<Remote>> {
        let own = || Ok(Input::Text(self.prompt.clone()).framed(&self.subject.chat.framing(), None)?);
        let settings = self.settings(Settings::default());
        self.subject.remote(command_line, || prompt.map_or_else(own, Ok), settings, Remote::IN_FLIGHT)
    }

    /// The engine and the job of `--prompt`.
    pub fn load(&self, defaults: Settings) -> Result<(Engine, Job)> {
        let settings = self.settings(defaults);
        let engine = self.subject.load(&settings)?;
        let prompt = self.subject.chat.framing().text(&self.prompt, engine.tokenizer())?;
        let job = Job::new(prompt, settings.resolve(engine.model().checkpoint())?, engine.tokenizer())?;
        Ok((engine, job))
    }

    /// Prints a report and writes its page. If one of the two fails, the other is still done.
    pub fn publish<R: Serialize>(&self, report: &R, text: fn(&R) -> Vec<String>, html: fn(&R) -> String) -> Result<()> {
        let written = self.html.as_ref().map_or(Ok(()), |page| page.write(&html(report)));
        if self.json {
            output::print_json(report)?;
        } else {
            output::print_line(output::harmless(&text(report).join("\n\n")))?;
        }
        Ok(written?)
    }
}
