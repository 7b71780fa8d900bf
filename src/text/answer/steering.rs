//! What the sampler must do for an answer to be what its conversation asks for.

use super::format::{AnswerFormat, Opening, Syntax};
use super::grammar::{self, HEADING};
use super::tools::Tools;
use crate::text::{Chat, Constraint, ConstraintForm, Reasoning, Tokenizer};
use crate::{Error, Result};

/// A request's share of the parameters that depend on its conversation.
#[derive(Default)]
pub(crate) struct Steering {
    /// It takes the place of the request's own.
    pub constraint: Option<Constraint>,
    /// The token after the last call, if it isn't one of the model's end tokens.
    pub stop_token: Option<u32>,
    /// The tokens that would begin a call or reasoning, if that is unwanted.
    pub suppressed_tokens: Vec<u32>,
}

impl Steering {
    /// `asked` is the request's own constraint. One that came from here is kept, so a receipt's request can be made again.
    pub fn of(chat: &Chat, prompt: &[u32], asked: Option<&Constraint>, tokenizer: &Tokenizer) -> Result<Self> {
        let format = AnswerFormat::of(chat, tokenizer);
        let (opening, tools) = (format.opening(chat, prompt, tokenizer), format.tools(chat)?);
        let mut steering = Self { constraint: asked.cloned(), ..Self::default() };
        if let (Some(syntax), Some(tools)) = (format.syntax, &tools) {
            let token = |marker: Option<&str>| tokenizer.token_id(marker?);
            steering.stop_token = token(syntax.waiting_token()).filter(|token| !tokenizer.end_tokens().contains(token));
            let unwanted = token(syntax.opener()).filter(|_| tools.callable.is_empty() && asked.is_none());
            steering.suppressed_tokens.extend(unwanted);
        }
        match format.reasoning.filter(|_| format.must_prevent_reasoning(chat)) {
            Some(_) if opening == Opening::Reasoning => {
                let problem = "can't be none: this model's chat template always begins its reasoning".into();
                return Err(Error::Parameter { name: "reasoning_effort", problem });
            }
            markers => steering.suppressed_tokens.extend(markers.and_then(|(start, _)| tokenizer.token_id(start))),
        }
        let is_whole =
            |asked: &Constraint| matches!(asked.form(), ConstraintForm::Grammar(text) if text.starts_with(HEADING));
        if asked.is_some_and(is_whole) {
            return Ok(steering);
        }

        let may_call = tools.as_ref().is_some_and(|tools| !tools.callable.is_empty());
        let steers_calls = may_call && (asked.is_some() || tools.as_ref().is_some_and(Tools::needs_grammar));
        let needs_grammar = match format.syntax {
            Some(Syntax::Harmony) if opening == Opening::Free => {
                steers_calls || asked.is_some() || (tools.is_some() && !may_call)
            }
            Some(Syntax::Harmony) if steers_calls => {
                let problem = "can't be enforced while this model continues a message".into();
                return Err(Error::Parameter { name: "tools", problem });
            }
            _ => steers_calls,
        };
        if let Some(syntax) = format.syntax.filter(|_| needs_grammar) {
            let grammar = grammar::of_answer(syntax, tools.as_ref(), asked, tokenizer)?;
            let constraint = Constraint::new(ConstraintForm::Grammar(grammar));
            steering.constraint = Some(if may_call { constraint.map_err(blame_tools) } else { constraint }?);
        }
        if let Some(reasoning) =
            asked.and_then(Constraint::reasoning).cloned().or_else(|| reasoning(&format, opening, tokenizer))
        {
            if let Some(ConstraintForm::Choice(texts)) = asked.map(Constraint::form)
                && texts.iter().any(|text| text.starts_with(char::is_whitespace))
            {
                let problem = "has a choice that starts with white space, which is dropped after reasoning".into();
                return Err(Error::Parameter { name: "structured_outputs", problem });
            }
            steering.constraint = steering.constraint.map(|constraint| constraint.after(reasoning));
        }
        Ok(steering)
    }
}

/// The same fault of a constraint, in the words of a request that gave tools and no constraint.
pub(crate) fn blame_tools(error: Error) -> Error {
    match error {
        Error::Parameter { problem, .. } => Error::Parameter { name: "tools", problem },
        other => other,
    }
}

/// A model chooses to reason with its first token, so it can only if that token is the whole marker.
fn reasoning(format: &AnswerFormat, opening: Opening, tokenizer: &Tokenizer) -> Option<Reasoning> {
    let (start, end) = format.reasoning?;
    let start = match opening {
        Opening::Free => Some(tokenizer.token_id(start).map(|_| start.into())?),
        Opening::Reasoning => None,
        Opening::Content => return None,
    };
    Some(Reasoning { start, end: end.into() })
}
