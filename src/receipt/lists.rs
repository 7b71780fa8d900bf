//! The lists of log-probabilities that a record may have beside its receipt. They change no output.

use serde::{Deserialize, Serialize};

use super::ranked::{MAX_TOP_LOGPROBS, Ranked};
use crate::engine::{Completion, Request};
use crate::text::Tokenizer;

/// Which lists a request asks for. The fields have the names of its keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogprobOptions {
    /// How many of the likeliest tokens to list at each token of the prompt.
    pub prompt_logprobs: Option<usize>,
    /// How many to list at each token of the output.
    pub logprobs: Option<usize>,
    /// Whether to report the distribution that each token was drawn from, as well as the model's own.
    pub processed_logprobs: Option<bool>,
}

impl LogprobOptions {
    /// These options, with `fallback`'s for those that are unset.
    #[must_use]
    pub fn or(self, fallback: Self) -> Self {
        Self {
            prompt_logprobs: self.prompt_logprobs.or(fallback.prompt_logprobs),
            logprobs: self.logprobs.or(fallback.logprobs),
            processed_logprobs: self.processed_logprobs.or(fallback.processed_logprobs),
        }
    }

    /// The same request, reporting what the lists need.
    pub fn add_to(self, request: Request) -> Request {
        Request {
            score_prompt: self.prompt_logprobs.is_some(),
            top_logprobs: self.logprobs.max(self.prompt_logprobs).unwrap_or(0),
            processed_logprobs: self.is_processed(),
            ..request
        }
    }

    fn is_processed(self) -> bool {
        self.processed_logprobs == Some(true)
    }
}

/// The lists that were asked for. Each has an item for every token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogprobLists {
    /// The model's own, at the prompt's tokens. The first has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Vec<Option<Ranked>>>,
    /// The model's own, at the output's tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_logprobs: Option<Vec<Ranked>>,
    /// Each output token's log-probability in the distribution that it was drawn from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processed_logprobs: Option<Vec<f32>>,
    /// The likeliest tokens of those distributions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processed_top_logprobs: Option<Vec<Ranked>>,
}

impl LogprobLists {
    /// The lists in what a request gave, to which these options [were added](LogprobOptions::add_to).
    pub fn new(options: LogprobOptions, completion: &Completion, tokenizer: &Tokenizer) -> Self {
        let (steps, is_processed) = (completion.steps.iter(), options.is_processed());
        let own = |top| move |step| Ranked::own(step, top, tokenizer);
        let processed = |top| steps.clone().filter_map(|step| Ranked::processed(step, top, tokenizer)).collect();
        let prompt = |top| [None].into_iter().chain(completion.prompt.iter().map(own(top)).map(Some)).collect();
        Self {
            prompt_logprobs: options.prompt_logprobs.map(prompt),
            top_logprobs: options.logprobs.map(|top| steps.clone().map(own(top)).collect()),
            processed_logprobs: is_processed
                .then(|| steps.clone().filter_map(|step| Some(step.processed.as_ref()?.logprob)).collect()),
            processed_top_logprobs: options.logprobs.filter(|_| is_processed).map(processed),
        }
    }

    /// Options that give all these lists.
    pub(crate) fn options(&self) -> LogprobOptions {
        // The model's own lists have one count throughout. Taking the median lets a changed item be the one to blame.
        fn median<'a>(list: impl IntoIterator<Item = &'a Ranked>) -> usize {
            let mut tops: Vec<usize> = list.into_iter().map(Ranked::top).collect();
            tops.sort_unstable();
            tops.get(tops.len() / 2).copied().unwrap_or(0)
        }
        let most = |list: &Vec<Ranked>| list.iter().map(Ranked::top).max().unwrap_or(0);
        let of_prompt = self.prompt_logprobs.as_ref().map(|list| median(list.iter().flatten()));
        let of_output = self.top_logprobs.as_ref().map(median).or(self.processed_top_logprobs.as_ref().map(most));
        LogprobOptions {
            prompt_logprobs: of_prompt.map(|top| top.min(MAX_TOP_LOGPROBS)),
            logprobs: of_output.map(|top| top.min(MAX_TOP_LOGPROBS)),
            processed_logprobs: Some(self.processed_logprobs.is_some() || self.processed_top_logprobs.is_some()),
        }
    }

    /// The first of `asked` that would have given other lists than these, with a vocabulary of this size.
    pub(crate) fn unanswered(&self, asked: LogprobOptions, vocabulary: usize) -> Option<&'static str> {
        let found = self.options();
        // A prompt of one token lists nothing, whatever the count.
        let prompt_most = if self.prompt_logprobs.as_ref().is_some_and(|list| list.len() < 2) { 0 } else { vocabulary };
        let answered = [
            ("prompt_logprobs", found.prompt_logprobs == asked.prompt_logprobs.map(|top| top.min(prompt_most))),
            ("logprobs", found.logprobs == asked.logprobs.map(|top| top.min(vocabulary))),
            ("processed_logprobs", found.is_processed() == asked.is_processed()),
        ];
        answered.into_iter().find(|&(_, is_answered)| !is_answered).map(|(name, _)| name)
    }
}
