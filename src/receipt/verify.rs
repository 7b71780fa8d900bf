//! Recomputing receipts. The stored output is given to the engine as a draft, so all its steps run as one prefill,
//! and the sampler still makes its own choice at each.

use std::collections::VecDeque;
use std::fmt::{self, Debug};

use super::format::step_digests;
use super::{Identity, LogprobLists, Ranked, Receipt, job, v1};
use crate::checkpoint::Checkpoint;
use crate::engine::{Completion, Engine, Queue, Request};
use crate::text::{Prompt, Tokenizer};
use crate::{Error, Result};

/// The characters of a value that a mismatch shows.
const EXCERPT: usize = 72;
/// The most verdicts that may wait behind a slow receipt.
const MAX_WAITING: usize = 4096;

/// What recomputing a receipt showed.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The model gives exactly this result for this request.
    Verified,
    /// It doesn't, and this is the first difference.
    Diverged(Mismatch),
    /// The receipt was made with other weights, other files or other numerics, so nothing was recomputed.
    OtherModel(Mismatch),
    /// The request can't be run.
    Failed(Error),
}

/// One field of a receipt that isn't what it should be.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Mismatch {
    /// The field, as the receipt spells it.
    pub field: &'static str,
    /// The step of the output, or the place in the prompt, from 0, if the field has one for each.
    pub step: Option<usize>,
    /// What the receipt says.
    pub recorded: String,
    /// What was found.
    pub actual: String,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { field, step, recorded, actual } = self;
        let step = step.map(|step| format!(" at step {step}")).unwrap_or_default();
        write!(f, "{field}{step}: the receipt has {recorded}, but it is {actual}")?;
        if *field == "token_ids" { f.write_str(" under the receipt's sampling parameters") } else { Ok(()) }
    }
}

/// Verifies one receipt on an idle engine.
pub fn verify(engine: &mut Engine, receipt: Receipt) -> Result<Verdict> {
    engine.check_idle()?;
    let mut verifier = Verifier::new(engine)?;
    verifier.push((), receipt);
    loop {
        if let Some(((), verdict)) = verifier.pop() {
            return Ok(verdict);
        }
        verifier.step()?;
    }
}

/// Verifies a stream of receipts in batches and in bounded memory. It is driven like a [`Queue`].
pub struct Verifier<'a, T> {
    engine: &'a mut Engine,
    identity: Identity,
    /// Loaded for the first receipt of version 1.
    version_1: Option<Result<v1::Model>>,
    /// Whether the model is free of adapters and the like, found for the first receipt of a later version.
    overrides: Option<Result<()>>,
    recomputing: Queue<Receipt>,
    /// Every tag, with its verdict if that needed no recomputing.
    waiting: VecDeque<(T, Option<Verdict>)>,
}

impl<'a, T> Verifier<'a, T> {
    /// Hashes the engine's model. The engine must be idle.
    pub fn new(engine: &'a mut Engine) -> Result<Self> {
        let (identity, recomputing, waiting) = (Identity::of(engine)?, Queue::default(), VecDeque::new());
        Ok(Self { engine, identity, version_1: None, overrides: None, recomputing, waiting })
    }

    /// The model that receipts are held to.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Whether another receipt should be pushed before the next step.
    pub fn has_room(&self) -> bool {
        self.recomputing.has_room(self.engine) && self.waiting.len() < MAX_WAITING
    }

    /// Whether every verdict has been popped.
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Starts on a receipt.
    pub fn push(&mut self, tag: T, receipt: Receipt) {
        let (request, tokenizer) = match self.prepare(&receipt) {
            Ok(prepared) => prepared,
            Err(verdict) => return self.push_verdict(tag, verdict),
        };
        // A token outside the vocabulary can't be a draft. It is found as a token that the sampler doesn't choose.
        let vocabulary = self.engine.model().config().vocabulary;
        let expected = receipt.token_ids.iter().copied().take_while(|&token| (token as usize) < vocabulary).collect();
        let request = receipt.lists.options().add_to(Request { digests: true, expected, ..request });
        self.recomputing.push_with(self.engine, receipt, Ok(request), &tokenizer);
        self.waiting.push_back((tag, None));
    }

    /// Checks all that needs no forward pass, and returns the request and the tokenizer of the receipt's version.
    fn prepare(&mut self, receipt: &Receipt) -> Result<(Request, Tokenizer), Verdict> {
        receipt.numerics.check_reproducible().map_err(Verdict::Failed)?;
        let (identity, tokenizer, request) = if receipt.version == v1::VERSION {
            v1::check_parameters(receipt).map_err(Verdict::Failed)?;
            let model = self.version_1.get_or_insert_with(|| v1::Model::of(self.engine));
            let model = model.as_ref().map_err(|error| Verdict::Failed(error.clone()))?;
            (&model.identity, &model.tokenizer, v1::request(receipt))
        } else {
            let checkpoint = self.engine.model().checkpoint();
            self.overrides.get_or_insert_with(|| checkpoint.refuse_overrides()).clone().map_err(Verdict::Failed)?;
            let request = job::request(&receipt.prompt, receipt.prompt_token_ids.clone(), &receipt.sampling);
            (&self.identity, self.engine.tokenizer(), request)
        };
        check_inputs(receipt, identity, tokenizer).map(|()| (request, tokenizer.clone()))
    }

    /// Gives a verdict that is already known, such as that of a line that can't be read, its place in the order.
    pub fn push_verdict(&mut self, tag: T, verdict: Verdict) {
        self.waiting.push_back((tag, Some(verdict)));
    }

    /// Runs one step of the engine. A receipt's work ends at its first wrong token.
    pub fn step(&mut self) -> Result<()> {
        self.recomputing.step(self.engine, |receipt, completion| {
            let Some(last) = completion.steps.last() else { return true };
            receipt.token_ids.get(completion.steps.len() - 1) == Some(&last.token)
        })
    }

    /// The oldest receipt's verdict, once it is known.
    pub fn pop(&mut self) -> Option<(T, Verdict)> {
        let verdict = match self.waiting.front_mut()?.1.take() {
            Some(verdict) => verdict,
            None => match self.recomputing.pop()? {
                (_, Err(error)) => Verdict::Failed(error),
                (receipt, Ok(run)) => check_outputs(&receipt, &run)
                    .and_then(|()| check_lists(&receipt.lists, &run, self.engine.tokenizer()))
                    .map_or_else(Verdict::Diverged, |()| Verdict::Verified),
            },
        };
        self.waiting.pop_front().map(|(tag, _)| (tag, verdict))
    }
}

impl<T> Drop for Verifier<'_, T> {
    fn drop(&mut self) {
        self.engine.cancel_all();
    }
}

impl Receipt {
    /// Whether it is from a model with this checkpoint's config.json, which is known before any weight is fetched.
    pub fn check_config(&self, checkpoint: &Checkpoint) -> Result<(), Mismatch> {
        same("model.config", None, &self.model.config, &checkpoint.config_digest().to_string())
    }

    /// Whether it has this text, which a server's response showed beside it.
    pub fn check_text(&self, shown: &str) -> Result<(), Mismatch> {
        same_text("text", &self.text, shown)
            .map_err(|mismatch| Mismatch { actual: format!("{} in the response", mismatch.actual), ..mismatch })
    }
}

fn check_inputs(receipt: &Receipt, identity: &Identity, tokenizer: &Tokenizer) -> Result<(), Verdict> {
    check_identity(receipt, identity).map_err(Verdict::OtherModel)?;
    same("numerics.operand", None, &receipt.numerics.operand, &identity.numerics.operand).map_err(Verdict::Diverged)?;
    let ids = tokenizer.encode_prompt(&receipt.prompt).map_err(Verdict::Failed)?;
    let common = receipt.prompt_token_ids.iter().zip(&ids).take_while(|(recorded, actual)| recorded == actual).count();
    same("prompt_token_ids", None, &receipt.prompt_token_ids[common..], &ids[common..]).map_err(|mismatch| {
        let recorded = format!("{} from token {common} on", mismatch.recorded);
        Verdict::Diverged(Mismatch { recorded, actual: format!("{} for its prompt", mismatch.actual), ..mismatch })
    })
}

fn check_identity(receipt: &Receipt, Identity { numerics, model }: &Identity) -> Result<(), Mismatch> {
    same("numerics.profile", None, &receipt.numerics.profile, &numerics.profile)?;
    same("numerics.version", None, &receipt.numerics.version, &numerics.version)?;
    same("model.weights", None, &receipt.model.weights, &model.weights)?;
    same("model.config", None, &receipt.model.config, &model.config)?;
    same("model.tokenizer", None, &receipt.model.tokenizer, &model.tokenizer)?;
    if matches!(receipt.prompt, Prompt::Chat(_)) {
        same_if_any("model.template", None, receipt.model.template.as_ref(), model.template.as_ref())?;
    }
    same("model.end_tokens", None, &receipt.model.end_tokens, &model.end_tokens)
}

fn check_outputs(receipt: &Receipt, run: &Completion) -> Result<(), Mismatch> {
    let digests = step_digests(run);
    let lengths = [receipt.token_ids.len(), receipt.logprobs.len(), receipt.step_digests.len(), run.steps.len()];
    for step in 0..lengths.into_iter().max().unwrap_or(0) {
        let (at, outcome, token) = (Some(step), run.steps.get(step), receipt.token_ids.get(step));
        if token.is_some() != outcome.is_some() {
            let limit =
                format!("max_tokens {}, ignore_eos {}", receipt.sampling.max_tokens, receipt.sampling.ignore_eos);
            let explain =
                |mismatch: Mismatch| Mismatch { actual: format!("{} with {limit}", mismatch.actual), ..mismatch };
            same_if_any("token_ids", at, token, outcome.map(|outcome| &outcome.token)).map_err(explain)?;
        }
        // Other logits explain another token, so they are reported first.
        same_if_any("step_digests", at, receipt.step_digests.get(step), digests.get(step))?;
        same_if_any("token_ids", at, token, outcome.map(|outcome| &outcome.token))?;
        same_if_any("logprobs", at, receipt.logprobs.get(step), outcome.map(|outcome| &outcome.logprob))?;
    }
    same_text("text", &receipt.text, &run.text)?;
    same_if_any("finish_reason", None, Some(&*receipt.finish_reason), run.finish.as_ref().map(|finish| finish.name()))?;
    same("digest", None, &receipt.digest, &run.digest.unwrap_or_default().to_string())
}

fn check_lists(recorded: &LogprobLists, run: &Completion, tokenizer: &Tokenizer) -> Result<(), Mismatch> {
    let actual = LogprobLists::new(recorded.options(), run, tokenizer);
    same_list(&recorded.prompt_logprobs, &actual.prompt_logprobs, |at, recorded, actual| {
        same_ranked("prompt_logprobs", at, recorded.and_then(Option::as_ref), actual.and_then(Option::as_ref))?;
        same_if_any("prompt_logprobs", at, recorded, actual)
    })?;
    same_list(&recorded.top_logprobs, &actual.top_logprobs, |at, recorded, actual| {
        same_ranked("top_logprobs", at, recorded, actual)
    })?;
    same_list(&recorded.processed_logprobs, &actual.processed_logprobs, |at, recorded, actual| {
        same_if_any("processed_logprobs", at, recorded, actual)
    })?;
    same_list(&recorded.processed_top_logprobs, &actual.processed_top_logprobs, |at, recorded, actual| {
        same_ranked("processed_top_logprobs", at, recorded, actual)
    })
}

/// Checks each item of a list, if one was recorded.
fn same_list<V>(
    recorded: &Option<Vec<V>>,
    actual: &Option<Vec<V>>,
    check: impl Fn(Option<usize>, Option<&V>, Option<&V>) -> Result<(), Mismatch>,
) -> Result<(), Mismatch> {
    let (Some(recorded), actual) = (recorded, actual.as_deref().unwrap_or_default()) else { return Ok(()) };
    (0..recorded.len().max(actual.len())).try_for_each(|step| check(Some(step), recorded.get(step), actual.get(step)))
}

/// A mismatch shows only the first token that differs.
fn same_ranked(
    field: &'static str,
    step: Option<usize>,
    recorded: Option<&Ranked>,
    actual: Option<&Ranked>,
) -> Result<(), Mismatch> {
    let (Some(recorded), Some(actual)) = (recorded, actual) else { return same_if_any(field, step, recorded, actual) };
    let Some(token) = recorded.first_not_in(actual).or(actual.first_not_in(recorded)) else { return Ok(()) };
    same(field, step, &recorded.only(token), &actual.only(token))
}

fn same_text(field: &'static str, recorded: &str, actual: &str) -> Result<(), Mismatch> {
    let common: usize =
        recorded.chars().zip(actual.chars()).take_while(|(a, b)| a == b).map(|(c, _)| c.len_utf8()).sum();
    same(field, None, &recorded[common..], &actual[common..])
        .map_err(|mismatch| Mismatch { recorded: format!("{} from byte {common} on", mismatch.recorded), ..mismatch })
}

fn same<V: PartialEq + Debug + ?Sized>(
    field: &'static str,
    step: Option<usize>,
    recorded: &V,
    actual: &V,
) -> Result<(), Mismatch> {
    same_if_any(field, step, Some(recorded), Some(actual))
}

fn same_if_any<V: PartialEq + Debug + ?Sized>(
    field: &'static str,
    step: Option<usize>,
    recorded: Option<&V>,
    actual: Option<&V>,
) -> Result<(), Mismatch> {
    if recorded == actual {
        return Ok(());
    }
    let show = |value: Option<&V>| {
        let text = value.map_or("nothing".into(), |value| format!("{value:?}"));
        text.char_indices().nth(EXCERPT).map_or(text.clone(), |(end, _)| format!("{}...", &text[..end]))
    };
    Err(Mismatch { field, step, recorded: show(recorded), actual: show(actual) })
}
