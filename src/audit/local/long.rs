//! The request that takes an audit into long contexts. Only there is attention cut into spans, which are then merged.

use crate::device::cases::Random;
use crate::numerics::SPAN;
use crate::receipt::{Job, Settings};
use crate::text::Prompt;

/// A shorter audit goes without it, since it would take much of the time.
const LEAST_RUNS: usize = 100;
/// Three spans, since two merge alike in either order.
const PROMPT_TOKENS: usize = 2 * SPAN + 6;
/// Rounding to bf16 hides most of what another order of merging changes, so many steps are needed to show it.
pub(super) const OUTPUT_TOKENS: usize = 128;

/// The request for an audit of `runs` runs, in sequences of up to `context` tokens; or why there is none.
pub(super) fn job(runs: usize, context: usize, vocabulary: usize) -> Result<Job, String> {
    let length = PROMPT_TOKENS.min(context.saturating_sub(OUTPUT_TOKENS));
    if length <= SPAN {
        return Err(format!("the model or its cache takes too few tokens to cross a span of {SPAN}"));
    } else if runs < LEAST_RUNS {
        return Err(format!("it takes at least {LEAST_RUNS} runs"));
    }
    let mut random = Random::named("long context");
    let prompt_token_ids: Vec<u32> = (0..length).map(|_| random.below(vocabulary) as u32).collect();
    let (temperature, max_tokens, ignore_eos) = (Some(0.0), Some(OUTPUT_TOKENS), Some(true));
    let parameters = Settings { temperature, max_tokens, ignore_eos, ..Settings::default() }.with_neutral_values();
    Ok(Job { prompt: Prompt::TokenIds(prompt_token_ids.clone()), prompt_token_ids, parameters })
}
