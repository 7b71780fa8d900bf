//! The input of `generate`, as one task for each output.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use samebits::checkpoint::Checkpoint;
use samebits::receipt::{Job, MAX_SAMPLES, Parameters, Settings};
use samebits::text::{Framing, Prompt, Tokenizer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::lines::{Line, Lines, MAX_VALUES, bounded};
use super::output::one_line;

const COUNTS: [&str; 5] = ["n", "max_tokens", "max_completion_tokens", "top_k", "seed"];

/// Which prompt an output belongs to. It leads each line of JSON.
#[derive(Clone, Default, Serialize)]
pub struct Origin {
    /// The prompt's place in the input, from 0. Blank lines don't count.
    pub index: usize,
    /// The input's own `id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Value>,
    /// The prompt's line, if it is from a file.
    #[serde(skip)]
    pub line: Option<usize>,
}

/// One output to make, or why its prompt can't be run.
#[derive(Clone)]
pub struct Task {
    pub origin: Origin,
    pub job: Result<Job, String>,
    /// Whether its seed is the one that this run drew.
    pub drawn_seed: bool,
}

/// What applies to a prompt that doesn't say otherwise.
pub struct Defaults {
    pub checkpoint: Checkpoint,
    pub framing: Framing,
    pub settings: Settings,
    pub samples: u64,
    /// The seed of every prompt that samples and has none.
    pub drawn_seed: u64,
}

impl Defaults {
    /// The parameters of a prompt with these settings of its own, and whether they use the drawn seed.
    pub fn resolve(&self, own: Settings) -> Result<(Parameters, bool)> {
        Ok(own.or(self.settings.clone()).resolve_in_batch(&self.checkpoint, self.drawn_seed)?)
    }
}

/// Where prompts come from.
pub enum Input {
    Text(String),
    File { lines: Lines, only_json: bool },
}

impl Input {
    pub fn file(path: &Path) -> Result<Self> {
        let only_json = path.extension().is_some_and(|end| ["jsonl", "ndjson", "json"].iter().any(|json| end == *json));
        Ok(Self::File { lines: Lines::open(path)?, only_json })
    }
}

pub struct Tasks {
    pub defaults: Defaults,
    tokenizer: Tokenizer,
    file: Option<(Lines, bool)>,
    prompts: usize,
    /// The last prompt, while samples of it are left.
    pending: Option<(Task, Range<u64>)>,
}

impl Tasks {
    /// A fault in a lone prompt is an error here; one in a file is that line's own.
    pub fn new(input: Input, defaults: Defaults, tokenizer: Tokenizer) -> Result<Self> {
        let mut tasks = Self { defaults, tokenizer, file: None, prompts: 0, pending: None };
        match input {
            Input::File { lines, only_json } => tasks.file = Some((lines, only_json)),
            Input::Text(text) => {
                let task = tasks.plain(Origin::default(), &text)?;
                tasks.pending = Some((task, 0..tasks.defaults.samples));
                tasks.prompts = 1;
            }
        }
        Ok(tasks)
    }

    /// The next task; `None` as for [`Lines::next`].
    pub fn next(&mut self, wait: bool) -> Result<Option<Task>> {
        if self.pending.is_none()
            && let Some((lines, only_json)) = &mut self.file
            && let (Some(line), only_json) = (lines.next(wait)?, *only_json)
        {
            let mut origin = Origin { index: self.prompts, id: None, line: Some(line.number) };
            let (task, samples) = self.parse(&line, only_json, &mut origin).unwrap_or_else(|error| {
                (Task { origin, job: Err(one_line(format_args!("{error:#}"))), drawn_seed: false }, 1)
            });
            self.pending = Some((task, 0..samples));
            self.prompts += 1;
        }
        let Some((mut task, mut samples)) = self.pending.take() else { return Ok(None) };
        if let (Ok(job), Some(sample)) = (&mut task.job, samples.next()) {
            job.parameters.sample = sample;
            if task.drawn_seed {
                job.parameters.seed = self.defaults.drawn_seed;
            }
            if !samples.is_empty() {
                self.pending = Some((task.clone(), samples));
            }
        }
        Ok(Some(task))
    }

    pub fn ended(&self) -> bool {
        self.pending.is_none() && self.file.as_ref().is_none_or(|(lines, _)| lines.ended())
    }

    /// The prompts read so far.
    pub fn prompts(&self) -> usize {
        self.prompts
    }

    fn parse(&self, line: &Line, only_json: bool, origin: &mut Origin) -> Result<(Task, u64)> {
        let text = line.text()?;
        let opens_object =
            text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with(['"', '}']));
        if !only_json && !opens_object {
            ensure!(!text.trim_end().contains('\r'), "the line has a carriage return inside; lines end in LF or CRLF");
            return Ok((self.plain(origin.clone(), text)?, self.defaults.samples));
        }
        let mut fields: Map<String, Value> = serde_json::from_str(bounded(text, MAX_VALUES)?)
            .map_err(|error| anyhow!("not a JSON object: {}", error.to_string().replace("line 1 column", "column")))?;
        origin.id = fields.get("id").cloned();
        fields.iter_mut().filter(|(name, _)| COUNTS.contains(&name.as_str())).for_each(|(_, value)| drop_point(value));
        let samples = field(&fields, "n")?.unwrap_or(self.defaults.samples);
        ensure!((1..=MAX_SAMPLES).contains(&samples), "n must be from 1 to {MAX_SAMPLES}, not {samples}");
        // Each setting is read apart, so that an error can name it.
        let mut settings = Settings::default();
        for (name, value) in
            fields.iter().filter(|(name, _)| !["prompt", "messages", "token_ids"].contains(&name.as_str()))
        {
            let one = Value::Object(Map::from_iter([(name.clone(), value.clone())]));
            settings = settings.or(serde_json::from_value(one).with_context(|| name.clone())?);
        }
        Ok((self.task(origin.clone(), self.prompt(&fields)?, settings)?, samples))
    }

    fn prompt(&self, fields: &Map<String, Value>) -> Result<Prompt> {
        let mut framing = self.defaults.framing.clone();
        framing.system = field(fields, "system")?.or(framing.system);
        framing.arguments.extend(field::<Map<_, _>>(fields, "chat_template_kwargs")?.unwrap_or_default());
        framing.arguments.extend(field(fields, "tools")?.map(|tools: Value| ("tools".to_owned(), tools)));
        match (field::<String>(fields, "prompt")?, field(fields, "messages")?, field(fields, "token_ids")?) {
            (Some(text), None, None) => Ok(framing.text(&text, &self.tokenizer)?),
            (None, Some(messages), None) => Ok(framing.messages(messages)),
            (None, None, Some(ids)) => Ok(Prompt::TokenIds(ids)),
            _ => bail!("a line needs exactly one of prompt, messages and token_ids"),
        }
    }

    fn plain(&self, origin: Origin, text: &str) -> Result<Task> {
        self.task(origin, self.defaults.framing.text(text, &self.tokenizer)?, Settings::default())
    }

    fn task(&self, origin: Origin, prompt: Prompt, settings: Settings) -> Result<Task> {
        let (parameters, drawn_seed) = self.defaults.resolve(settings)?;
        Ok(Task { origin, job: Ok(Job::new(prompt, parameters, &self.tokenizer)?), drawn_seed })
    }
}

fn field<T: DeserializeOwned>(fields: &Map<String, Value>, name: &'static str) -> Result<Option<T>> {
    fields.get(name).map_or(Ok(None), serde::Deserialize::deserialize).context(name)
}

/// pandas writes 5 as 5.0 in any column that has a gap. From 2^53 on, digits may have been lost.
fn drop_point(value: &mut Value) {
    if let Some(whole) = value.as_f64().filter(|x| x.fract() == 0.0 && (0.0..(1_u64 << 53) as f64).contains(x)) {
        *value = (whole as u64).into();
    }
}
