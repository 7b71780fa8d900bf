//! How one case has changed.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::answer::{Answer, is_same_prompt};
use super::view::diff;
use crate::audit::{case_name, prompt_text};
use crate::batch::Origin;
use crate::text::Prompt;

/// Why a case has changed. Where several apply, it is the first of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// The prompt is another.
    Prompt,
    /// A parameter is another.
    Settings,
    /// The model or its numerics are others.
    Model,
    /// Only the result is another.
    Output,
    /// The snapshot lacks the case.
    Added,
    /// Only the snapshot has the case.
    Removed,
}

/// One output of one prompt, and how it compares.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Case {
    /// The prompt's `id` or `custom_id`, as it was written.
    pub id: Option<Box<RawValue>>,
    /// That id as text, or else the prompt's last message, shortened.
    pub name: String,
    /// Which of the prompt's samples it is.
    pub sample: u64,
    /// Its line in the new file, or in the old one if it was removed.
    pub line: usize,
    /// `None` if it is unchanged, or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Why its prompt has no answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The settings, the parts of the model's identity and the parts of the result that differ.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub differences: Vec<Difference>,
    /// A short diff of the prompts, if they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_diff: Option<String>,
    /// The snapshot's text, if the case has changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old_text: Option<String>,
    /// The new text, if the case has changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_text: Option<String>,
    /// A short diff of those, if they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
    /// Where the tokens part, if they do and can be compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_token: Option<FirstToken>,
    /// How far the log-probabilities have moved before that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drift: Option<Drift>,
    /// What a server did when it was asked again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<Repeats>,
}

/// A field with two values. One that is absent is null.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    /// Its name.
    pub field: String,
    /// What the snapshot has.
    pub old: Value,
    /// What it is now.
    pub new: Value,
}

/// A token of an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    /// Its id, unless a server gave it.
    pub id: Option<u32>,
    /// Its text, if a tokenizer or a server was at hand.
    pub text: Option<String>,
    /// Its log-probability in its own answer.
    pub logprob: f64,
}

/// The first step at which two answers have different tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstToken {
    /// The step, from 0.
    pub step: usize,
    /// The old token; `None` if that answer had ended.
    pub old: Option<Token>,
    /// The same for the new answer.
    pub new: Option<Token>,
    /// How far the new token's log-probability now lies above the old token's, if the model could be asked.
    pub margin: Option<f64>,
}

/// The absolute differences in log-probability over the tokens that two answers begin with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drift {
    /// How many tokens those are.
    pub tokens: usize,
    /// The largest difference.
    pub largest: f64,
    /// Their mean.
    pub mean: f64,
}

/// A server's answers to one request that differed from the snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repeats {
    /// How often it was sent.
    pub runs: usize,
    /// The different answers among those.
    pub distinct: usize,
    /// The runs that gave the snapshot's answer.
    pub like_snapshot: usize,
    /// Whether the server varies. If it doesn't, it has changed.
    pub varies: bool,
}

impl Case {
    pub(super) fn new(line: usize, origin: &Origin, prompt: Option<&Prompt>, sample: u64) -> Self {
        let id = origin.id.clone().filter(|id| id.get() != "null").or_else(|| origin.custom_id.clone());
        Self { id, name: case_name(line, origin, prompt), sample, line, ..Self::default() }
    }

    pub(super) fn failing(self, error: impl ToString) -> Self {
        Self { error: Some(error.to_string()), ..self }
    }

    pub(super) fn comparing(mut self, old: Option<&Answer>, new: Option<&Answer>) -> Self {
        self.cause = match (old, new) {
            (Some(old), Some(new)) => self.find_cause(old, new),
            (None, _) => Some(Cause::Added),
            (_, None) => Some(Cause::Removed),
        };
        if self.cause.is_none() {
            return self;
        }
        [self.old_text, self.new_text] = [old, new].map(|answer| answer.map(|answer| answer.text.clone()));
        self.diff = diff(self.old_text.as_deref().unwrap_or_default(), self.new_text.as_deref().unwrap_or_default());
        if let Some((old, new)) = old.zip(new).filter(|(old, new)| old.has_vocabulary_of(new)) {
            self.compare_tokens(&old.tokens, &new.tokens);
        }
        self
    }

    fn find_cause(&mut self, old: &Answer, new: &Answer) -> Option<Cause> {
        let prompt = !is_same_prompt(&old.prompt, &new.prompt);
        if prompt {
            let as_json = |answer: &Answer| serde_json::to_string_pretty(&answer.prompt).expect("it is plain data");
            self.prompt_diff = diff(&prompt_text(&old.prompt), &prompt_text(&new.prompt))
                .or_else(|| diff(&as_json(old), &as_json(new)));
        }
        let settings = self.note_differences(&old.settings, &new.settings);
        let mut model = self.note_differences(&old.model, &new.model);
        if let Some(((_, old), (_, new))) =
            old.text_rules.as_ref().zip(new.text_rules.as_ref()).filter(|(a, b)| a.0 == b.0)
        {
            model |= self.note_differences(old, new);
        }
        let output = self.note_differences(&old.evidence, &new.evidence)
            || (&old.text, &old.tokens, &old.prompt_token_ids) != (&new.text, &new.tokens, &new.prompt_token_ids)
            || old.steps != new.steps;
        let causes =
            [(prompt, Cause::Prompt), (settings, Cause::Settings), (model, Cause::Model), (output, Cause::Output)];
        causes.into_iter().find(|&(applies, _)| applies).map(|(_, cause)| cause)
    }

    /// Returns whether there are any.
    fn note_differences(&mut self, old: &Map<String, Value>, new: &Map<String, Value>) -> bool {
        let known = self.differences.len();
        for field in old.keys().chain(new.keys().filter(|&field| !old.contains_key(field))) {
            let [old, new] = [old, new].map(|fields| fields.get(field).unwrap_or(&Value::Null));
            if old != new {
                self.differences.push(Difference { field: field.clone(), old: old.clone(), new: new.clone() });
            }
        }
        self.differences.len() > known
    }

    fn compare_tokens(&mut self, old: &[Token], new: &[Token]) {
        let shared = old.iter().zip(new).take_while(|(old, new)| (old.id, &old.text) == (new.id, &new.text));
        let moves: Vec<f64> = shared.map(|(old, new)| (old.logprob - new.logprob).abs()).collect();
        let step = moves.len();
        // A server that gave no tokens says nothing of where they part.
        if step < old.len().max(new.len()) && !old.is_empty() && !new.is_empty() {
            let (old, new) = (old.get(step).cloned(), new.get(step).cloned());
            self.first_token = Some(FirstToken { step, old, new, margin: None });
        }
        let mean = moves.iter().sum::<f64>() / step as f64;
        self.drift = moves.into_iter().reduce(f64::max).map(|largest| Drift { tokens: step, largest, mean });
    }
}
