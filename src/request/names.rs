//! The names that a request may have, those that it may not, and what lies between.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::{Cause, Refusal, constraint, json};
use crate::receipt::{Form, PARAMETERS, TRANSFORMERS_ONLY};

/// The keys that hold a prompt. A line of a file has exactly one.
pub const PROMPT_KEYS: [&str; 3] = ["prompt", "messages", "token_ids"];

/// The other keys that are read, beside the sampling parameters. Those without a form hold text.
const REQUEST_KEYS: [(&str, Option<Form>); 14] = [
    ("add_generation_prompt", Some(Form::Switch)),
    ("chat_template_kwargs", Some(Form::Json)),
    ("continue_final_message", Some(Form::Switch)),
    ("max_completion_tokens", Some(Form::Count)),
    ("n", Some(Form::Count)),
    ("parallel_tool_calls", Some(Form::Switch)),
    ("processed_logprobs", Some(Form::Switch)),
    ("prompt_logprobs", Some(Form::Count)),
    ("reasoning_effort", None),
    ("system", None),
    ("tool_choice", None),
    ("tools", Some(Form::Json)),
    ("top_logprobs", Some(Form::Count)),
    ("verbosity", None),
];

/// What other engines and their clients call our parameters.
const OTHER_NAMES: [(&str, &[&str]); 10] = [
    ("chat_template_kwargs", &["enable_thinking", "template_args", "template_kwargs"]),
    ("max_tokens", &["max_gen_len", "max_gen_toks", "max_length", "max_new_tokens", "max_output_tokens"]),
    ("max_tokens", &["max_tokens_to_sample", "n_predict", "num_predict"]),
    ("min_tokens", &["min_new_tokens"]),
    ("n", &["candidate_count", "num_return_sequences"]),
    ("repetition_penalty", &["rep_penalty", "repeat_penalty"]),
    ("seed", &["random_seed", "sampling_seed"]),
    ("stop", &["stop_sequences", "stop_strings", "stop_words"]),
    ("system", &["system_instruction", "system_message", "system_prompt"]),
    ("temperature", &["do_sample", "temp"]),
];

/// Parameters of OpenAI, vLLM, SGLang and llama.cpp that would change an answer, and objects that hold parameters.
/// Each has the values, in compact JSON or as text, that ask for nothing, as empty text always does.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("add_special_tokens", &[]),
    ("allowed_token_ids", &[]),
    ("audio", &[]),
    ("bad_words", &["[]"]),
    ("best_of", &["1", "1.0"]),
    ("chat_template", &[]),
    ("dry_multiplier", &["0", "0.0"]),
    ("dynatemp_range", &["0", "0.0"]),
    ("echo", &["false"]),
    ("eos_token_id", &[]),
    ("extra_body", &["{}"]),
    ("function_call", &["none", "auto"]),
    ("functions", &["[]"]),
    ("generation_config", &["{}"]),
    ("generation_kwargs", &["{}"]),
    ("include_stop_str_in_output", &["false"]),
    ("length_penalty", &["1", "1.0"]),
    ("logits_processors", &["[]"]),
    ("lora_path", &[]),
    ("mirostat", &["0"]),
    ("modalities", &["[\"text\"]"]),
    ("prompt_logprobs", &[]),
    ("reasoning_effort", &[]),
    ("repeat_last_n", &[]),
    ("sampling_params", &["{}"]),
    ("skip_special_tokens", &["true"]),
    ("suffix", &[]),
    ("tfs_z", &["1", "1.0"]),
    ("tool_choice", &["none", "auto"]),
    ("tools", &["[]"]),
    ("top_a", &["0", "0.0"]),
    ("top_logprobs", &["0"]),
    ("top_n_sigma", &[]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
    ("verbosity", &[]),
    ("web_search_options", &[]),
    ("xtc_probability", &["0", "0.0"]),
];

/// Parameters of OpenAI's that can't change an answer.
const INERT: [&str; 10] = [
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// A name, [`plain`], and the parameter to write in its place, if there is one.
type Spelling = (String, Option<&'static str>);

static SPELLINGS: LazyLock<Vec<Spelling>> = LazyLock::new(|| {
    let own = parameter_keys().map(|(name, _)| name);
    let others = OTHER_NAMES.iter().flat_map(|&(own, others)| others.iter().map(move |&other| (other, Some(own))));
    let unsupported = UNSUPPORTED.iter().map(|&(name, _)| name).chain(TRANSFORMERS_ONLY.map(|(name, _)| name));
    let all = own.map(|name| (name, Some(name))).chain(others).chain(unsupported.map(|name| (name, None)));
    all.map(|(name, own)| (plain(name), own)).collect()
});

/// Whether a line of a file reads this key.
pub fn is_key(name: &str) -> bool {
    PROMPT_KEYS.contains(&name)
        || ["id", "custom_id", "logprobs"].contains(&name)
        || parameter_keys().any(|(key, _)| key == name)
}

/// Every key that is read, beside the prompt, with its form.
fn parameter_keys() -> impl Iterator<Item = (&'static str, Option<Form>)> {
    let parameters = PARAMETERS.iter().map(|parameter| (parameter.name, Some(parameter.form)));
    parameters.chain(REQUEST_KEYS).chain(constraint::SPELLINGS.map(|(name, _, form)| (name, form)))
}

/// How a key's value is written in a cell of a sheet; `None` if the cell is its text.
pub fn form_of(name: &str) -> Option<Form> {
    // `logprobs` is not among the keys whose near spellings are refused, since data sets have columns like `logprob`.
    let others = [("messages", Form::Json), ("token_ids", Form::TokenIds), ("logprobs", Form::Count)];
    parameter_keys().chain(others.map(|(key, form)| (key, Some(form)))).find(|&(key, _)| key == name)?.1
}

/// Whether a server may pass over this key.
pub(super) fn is_inert(key: &str, value: &str) -> bool {
    INERT.contains(&key) || asks_for_nothing(key, value)
}

fn asks_for_nothing(key: &str, value: &str) -> bool {
    // A sheet's cell is text.
    let plain = || json::compact(value).trim_matches('"').to_owned();
    if let Some((_, neutral)) = UNSUPPORTED.iter().find(|&&(name, _)| name == key) {
        ["null", ""].iter().chain(*neutral).any(|neutral| *neutral == plain())
    } else if let Some(&(_, neutral)) = TRANSFORMERS_ONLY.iter().find(|&&(name, _)| name == key) {
        ["null", "", "[]", "false"].contains(&&*plain()) || plain().parse() == Ok(neutral)
    } else {
        value == "null"
    }
}

/// Refuses a key that nothing has read, if it was meant as a parameter.
pub(super) fn check_unread(key: &str, value: &str) -> Result<(), Refusal> {
    if asks_for_nothing(key, value) {
        return Ok(());
    }
    let given = plain(key);
    let exact = SPELLINGS.iter().find(|(name, _)| *name == given);
    match exact.or_else(|| SPELLINGS.iter().find(|(name, _)| is_slip_for(&given, name))) {
        Some(&(_, Some(own))) if own != key => Err(misspelt(key, own)),
        Some(_) => Err(unsupported(key)),
        // The flag of that name, which a line can't set.
        None if key == "raw" && value == "true" => Err(unsupported(key)),
        None => Ok(()),
    }
}

/// The refusal of a key that was meant to hold the prompt.
pub(super) fn misspelt_prompt(key: &str) -> Option<Refusal> {
    let given = plain(key);
    let own = PROMPT_KEYS.into_iter().find(|own| plain(own) == given || is_slip_for(&given, &plain(own)))?;
    (own != key).then(|| misspelt(key, own))
}

pub(super) fn unsupported(key: &str) -> Refusal {
    Refusal::new(Cause::Unsupported, key, "is not supported")
}

fn misspelt(key: &str, own: &str) -> Refusal {
    Refusal::new(Cause::Unsupported, key, format_args!("is not a parameter; write {own}"))
}

/// A name without its case and its separators.
fn plain(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Whether `given` is `name` with a slip of the fingers. A short name is one edit from ordinary words, as `stop` is
/// from `step` and `seed` from `speed`, so there only a plural and swapped, doubled or undoubled letters count.
fn is_slip_for(given: &str, name: &str) -> bool {
    let is_within = |edits| given.len().abs_diff(name.len()) <= edits && strsim::osa_distance(given, name) <= edits;
    let letters = |text: &str| text.chars().collect::<BTreeSet<_>>();
    match name.len() {
        0..3 => false,
        3..6 => {
            given.strip_suffix('s') == Some(name) || (given != "top" && is_within(1) && letters(given) == letters(name))
        }
        6..11 => is_within(1),
        _ => is_within(2),
    }
}
