//! What decided each token of a receipt's output.

use super::Receipt;
use crate::engine::Chooser;
use crate::ops::{Draw, check_tokens};
use crate::text::Tokenizer;
use crate::{Error, Result};

impl Receipt {
    /// The draw that the engine made for each of `token_ids`, over rows of `vocabulary` logits. With
    /// [`Pick::Processed`](crate::ops::Pick::Processed), it gives the distribution that those settings make of any
    /// logits. Only a receipt with `structured_outputs` needs the tokenizer.
    pub fn draws(
        &self,
        vocabulary: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<impl Iterator<Item = Result<Draw>> + use<>> {
        check_tokens("prompt_token_ids", &self.prompt_token_ids, vocabulary)?;
        check_tokens("token_ids", &self.token_ids, vocabulary)?;
        let request = self.sampling.request(self.prompt_token_ids.clone());
        let mut chooser = Chooser::with_end_tokens(&request, &self.model.end_tokens, tokenizer, vocabulary)?;
        let mut previous = None;
        Ok(self.token_ids.clone().into_iter().map(move |token| {
            if let Some(previous) = previous.replace(token) {
                if !chooser.may_continue_with(previous) {
                    let problem = format!("goes on after token {previous}, which its sampling parameters don't allow");
                    return Err(Error::Parameter { name: "token_ids", problem });
                }
                chooser.accept(previous)?;
            }
            Ok(chooser.draw())
        }))
    }
}
