//! Holding stored receipts to the prompts that they claim to answer.

use serde_json::{Map, Value};

use super::task::Work;
use super::{Batch, Entry, Origin, Task};
use crate::engine::Engine;
use crate::numerics::digest::Digest;
use crate::receipt::{Identity, Parameters, Receipt, fitted, v1};
use crate::text::Prompt;
use crate::{Error, Result};

const OTHER_PROMPT: &str = "it is for another prompt";

pub(super) struct Matcher<'a> {
    engine: &'a Engine,
    fingerprint: Digest,
    /// Loaded for the first receipt of version 1.
    version_1: Option<v1::Model>,
}

impl<'a> Matcher<'a> {
    pub fn new(engine: &'a Engine) -> Result<Self> {
        Ok(Self { engine, fingerprint: Identity::of(engine)?.fingerprint(), version_1: None })
    }

    /// Marks the sample that `record` holds as done in the task of `entry`, or says why it is none of that task's.
    /// Returns how many samples the entry asked for then. Nothing is tokenized.
    pub fn accept(&mut self, record: &str, entry: &Entry, task: &mut Task, batch: &mut Batch) -> Result<u64> {
        let receipt = Receipt::parse(record)?;
        let origin: Origin = serde_json::from_str(record).map_err(|_| refusal("it is not a receipt"))?;
        let (fingerprint, samples) = if receipt.version == v1::VERSION {
            let model = match &self.version_1 {
                Some(model) => model,
                None => self.version_1.insert(v1::Model::of(self.engine)?),
            };
            let work = work_of_version_1(entry, &origin, batch, model).ok_or_else(|| refusal(OTHER_PROMPT))?;
            check_work(&receipt, origin.index, &work, (&work.prompt, &work.parameters), batch)?;
            (model.identity.fingerprint(), work.samples)
        } else {
            let work = task.work.as_ref().ok().filter(|_| origin.has_ids_of(&task.origin));
            let work = work.ok_or_else(|| refusal(OTHER_PROMPT))?;
            let (tokenizer, mut parameters) = (self.engine.tokenizer(), work.parameters.clone());
            let prompt = fitted(work.prompt.clone(), tokenizer)?;
            parameters.steer(&prompt, &receipt.prompt_token_ids, tokenizer)?;
            check_work(&receipt, origin.index, work, (&prompt, &parameters), batch)?;
            if let Some(name) = receipt.lists.unanswered(work.lists, self.engine.model().config().vocabulary) {
                return Err(refusal(&format!("it has other settings ({name})")));
            }
            require(origin.has_extra_of(&task.origin), "its prompt had other keys or columns beside it")?;
            (self.fingerprint, work.samples)
        };
        require(receipt.identity().fingerprint() == fingerprint, "it is from another model or other numerics")?;
        require(task.done.insert(receipt.sampling.sample), "it repeats an earlier line")?;
        // The prompt's other samples share this one's seed.
        if let Some(work) = task.work.as_mut().ok().filter(|work| work.needs_seed) {
            work.parameters.seed = receipt.sampling.seed;
        }
        Ok(samples)
    }
}

/// `recorded` is the prompt and the parameters as a receipt of this work has them.
fn check_work(
    receipt: &Receipt,
    index: usize,
    work: &Work,
    recorded: (&Prompt, &Parameters),
    batch: &mut Batch,
) -> Result<()> {
    let (prompt, parameters) = recorded;
    require(receipt.prompt == *prompt, OTHER_PROMPT)?;
    let Parameters { seed, sample, .. } = receipt.sampling;
    let has_seed = if work.needs_seed {
        batch.seeds.accept(index, &work.prompt, seed, receipt.version == v1::VERSION)
    } else {
        seed == work.parameters.seed
    };
    if !has_seed || receipt.sampling != (Parameters { seed, sample, ..parameters.clone() }) {
        return Err(refusal(&format!("it has other settings ({})", receipt.sampling)));
    }
    require(sample < work.samples, "it is from a job with more samples")
}

fn work_of_version_1(entry: &Entry, stored: &Origin, batch: &Batch, model: &v1::Model) -> Option<Work> {
    let fields = match entry {
        Entry::Text(text) => Map::from_iter([("prompt".into(), text.as_str().into())]),
        Entry::Json(json) => serde_json::from_str(json).ok()?,
        Entry::Unreadable(_) => return None,
    };
    let line = v1::Line::read(&fields, &batch.framing, &model.tokenizer)?;
    let stored_id = stored.id.as_ref().and_then(|id| serde_json::from_str::<Value>(id.get()).ok());
    let settings = line.settings.or(v1::Line::defaults(&batch.defaults));
    batch.work(line.prompt, settings, line.samples).ok().filter(|_| line.id == stored_id)
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(refusal(otherwise)) }
}

fn refusal(cause: &str) -> Error {
    Error::Request(cause.into())
}
