//! What a conversation's template means for its job: the parameters that its tools need, and the parts of its answer.

use super::{Job, Parameters, Receipt, job};
use crate::Result;
use crate::text::answer::{AnswerFormat, Steering, blame_tools, fit_to_template};
use crate::text::{Answer, AnswerReader, Constraint, Prompt, Tokenizer};

impl Job {
    /// What takes its output apart into reasoning, content and calls. `None` if the output can only be content.
    pub fn answer_reader(&self, tokenizer: &Tokenizer) -> Result<Option<AnswerReader>> {
        reader(&self.prompt, &self.prompt_token_ids, &self.parameters, tokenizer)
    }

    /// Compiles its constraint. A fault is the tools', unless it is in the constraint that the request `asked` for.
    pub(crate) fn compile(&self, asked: Option<&Constraint>, tokenizer: &Tokenizer) -> Result<()> {
        let Some(constraint) = &self.parameters.structured_outputs else { return Ok(()) };
        constraint.compile(tokenizer).or_else(|error| match asked {
            Some(asked) if asked.form() == constraint.form() => Err(error),
            _ => asked.iter().try_for_each(|asked| asked.compile(tokenizer)).and(Err(blame_tools(error))),
        })
    }
}

impl Receipt {
    /// Its output as reasoning, content and calls. `None` if it can only be content, which is then its `text`.
    pub fn answer(&self, tokenizer: &Tokenizer) -> Result<Option<Answer>> {
        let reader = reader(&self.prompt, &self.prompt_token_ids, &self.sampling, tokenizer)?;
        Ok(reader.map(|reader| reader.read(&self.token_ids)))
    }
}

fn reader(
    prompt: &Prompt,
    ids: &[u32],
    parameters: &Parameters,
    tokenizer: &Tokenizer,
) -> Result<Option<AnswerReader>> {
    let Prompt::Chat(chat) = prompt else { return Ok(None) };
    let request = job::request(prompt, Vec::new(), parameters);
    let (text, end_tokens) = (request.text_stream(tokenizer)?, request.end_tokens(tokenizer.end_tokens()));
    AnswerReader::new(chat, ids, tokenizer, text, end_tokens, request.min_tokens)
}

/// The prompt as a job and its receipt have it.
pub(crate) fn fitted(mut prompt: Prompt, tokenizer: &Tokenizer) -> Result<Prompt> {
    if let Prompt::Chat(chat) = &mut prompt {
        let format = AnswerFormat::of(chat, tokenizer);
        fit_to_template(chat, &format)?;
    }
    Ok(prompt)
}

impl Parameters {
    /// Adds what a [`fitted`] prompt with these ids asks for.
    pub(crate) fn steer(&mut self, prompt: &Prompt, ids: &[u32], tokenizer: &Tokenizer) -> Result<()> {
        let Prompt::Chat(chat) = prompt else { return Ok(()) };
        let steering = Steering::of(chat, ids, self.structured_outputs.as_ref(), tokenizer)?;
        let add = |list: &mut Vec<u32>, token: Option<u32>| list.extend(token.filter(|token| !list.contains(token)));
        add(&mut self.stop_token_ids, steering.stop_token);
        steering.suppressed_tokens.into_iter().for_each(|token| add(&mut self.suppress_tokens, Some(token)));
        self.structured_outputs = steering.constraint;
        Ok(())
    }
}
