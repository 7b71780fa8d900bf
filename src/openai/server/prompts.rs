//! Tokenizing a request's prompts, one at a time and within the budget.

use std::collections::HashMap;

use axum::http::StatusCode;

use super::budget::{Account, Charge};
use super::error::{ApiError, Result};
use super::{Shared, footprint};
use crate::numerics::digest::Digest;
use crate::receipt::{Job, Parameters};
use crate::text::{AnswerReader, Offsets, Prompt, Tokenizer};

/// A smaller conversation is taken to be all text. A larger one is rendered, to see how much of it is.
const LARGE_CHAT: usize = 256 << 10;

pub(super) struct TokenizedPrompt {
    pub job: Job,
    /// Each choice takes its output apart with a copy, if that can be more than text.
    pub reader: Option<Box<AnswerReader>>,
    pub echo: Option<Echo>,
    /// Where its output starts, if offsets are wanted.
    pub end: Offsets,
}

/// A prompt as a reply repeats it.
pub(super) struct Echo {
    pub text: String,
    /// Where each token starts, if offsets are wanted.
    pub offsets: Vec<usize>,
}

/// What all the prompts of one request have in common.
pub(super) struct Tokenizing<'a> {
    pub shared: &'a Shared,
    pub account: &'a Account,
    pub parameters: Parameters,
    /// The memory for one copy of them.
    pub parameter_bytes: usize,
    pub is_seed_drawn: bool,
    /// The most tokens of output, if the request says.
    pub stated_output: Option<usize>,
    /// The memory for the request's JSON, once it is parsed.
    pub json_bytes: usize,
    pub echo: bool,
    /// Whether the reply says where each token starts.
    pub offsets: bool,
}

impl Tokenizing<'_> {
    /// Adds the memory that the result holds to `charge`.
    pub fn all(&self, prompts: Vec<Prompt>, charge: &mut Charge) -> Result<Vec<TokenizedPrompt>> {
        let mut repeats = HashMap::<Digest, u64>::new();
        let tokenize = |prompt| {
            let mut prompt = self.one(prompt)?;
            // The noise depends on the prompt and the seed alone, so a prompt that is repeated needs another seed.
            if self.is_seed_drawn {
                let earlier = repeats.entry(Digest::of_prompt(&prompt.job.prompt_token_ids)).or_default();
                prompt.job.parameters.seed += *earlier;
                *earlier += 1;
            }
            charge.grow(self.parameter_bytes + prompt.bytes()).map(|()| prompt)
        };
        prompts.into_iter().map(tokenize).collect()
    }

    fn one(&self, prompt: Prompt) -> Result<TokenizedPrompt> {
        let tokenizer = &self.shared.tokenizer;
        let _scratch = charge_for_tokenizing(&prompt, self.json_bytes, tokenizer, self.account)?;
        let job = Job::uncompiled(prompt, self.parameters.clone(), tokenizer)?;
        self.check_fit(job.prompt_token_ids.len())?;
        let echo = (self.echo || self.offsets).then(|| self.echo_of(&job)).transpose()?;
        let end = echo.as_ref().map(|echo| Offsets::after(&echo.text)).unwrap_or_default();
        let reader = job.answer_reader(tokenizer)?.map(Box::new);
        Ok(TokenizedPrompt { job, reader, echo: echo.filter(|_| self.echo), end })
    }

    /// As the protocol says, a stated `max_tokens` must fit in the context. A default is cut to it.
    fn check_fit(&self, prompt: usize) -> Result<()> {
        let (output, context) = (self.stated_output.unwrap_or(1), self.shared.checkpoint.config().context);
        if prompt.saturating_add(output) <= context {
            return Ok(());
        }
        let message = format!(
            "this model's maximum context length is {context} tokens, but the prompt has {prompt} and the output needs {output}"
        );
        let error = ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message);
        Err(if prompt < context { error.about("max_tokens") } else { error })
    }

    fn echo_of(&self, job: &Job) -> Result<Echo> {
        let (tokenizer, with_offsets) = (&self.shared.tokenizer, self.echo && self.offsets);
        let mut counted = Offsets::default();
        let offsets = match &job.prompt {
            _ if !with_offsets => Vec::new(),
            Prompt::Text(text) => tokenizer.offsets(text)?,
            _ => job.prompt_token_ids.iter().map(|&id| counted.push(&tokenizer.token_bytes(id))).collect(),
        };
        Ok(Echo { text: tokenizer.echo(&job.prompt).unwrap_or_default(), offsets })
    }
}

/// Charges for the memory that it takes to tokenize a prompt, whose request's JSON takes `json_bytes`.
pub(super) fn charge_for_tokenizing(
    prompt: &Prompt,
    json_bytes: usize,
    tokenizer: &Tokenizer,
    account: &Account,
) -> Result<Charge> {
    let mut scratch = account.charge_input(0)?;
    let text_bytes = match prompt {
        Prompt::Text(text) => text.len(),
        Prompt::TokenIds(_) => 0,
        Prompt::Chat(chat) => {
            // The template gets copies of the conversation.
            scratch.grow(3 * json_bytes)?;
            if json_bytes > LARGE_CHAT { tokenizer.render(chat)?.len() } else { json_bytes }
        }
    };
    scratch.resize(scratch.bytes().max(footprint::of_tokenizing(text_bytes))).map(|()| scratch)
}

impl TokenizedPrompt {
    /// Its memory, apart from its parameters and a conversation.
    fn bytes(&self) -> usize {
        let given = match &self.job.prompt {
            Prompt::Text(text) => text.capacity(),
            Prompt::TokenIds(ids) => ids.capacity() * size_of::<u32>(),
            Prompt::Chat(_) => 0,
        };
        let echo = self.echo.as_ref().map_or(0, |echo| echo.text.len() + echo.offsets.capacity() * size_of::<usize>());
        size_of::<Self>() + given + self.job.prompt_token_ids.capacity() * size_of::<u32>() + echo
    }
}
