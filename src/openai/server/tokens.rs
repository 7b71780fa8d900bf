//! vLLM's endpoints for the tokenizer, with which a client needs no copy of the model's files.

use std::sync::Arc;

use axum::body::Bytes;
use axum::response::Response;
use serde::Serialize;
use serde_json::json;

use super::budget::Account;
use super::completions::{Caller, whole_response};
use super::error::Result;
use super::output::Output;
use super::wire::{List, spelling};
use super::{Shared, call, footprint, prompts};
use crate::ops::check_tokens;
use crate::receipt::fitted;
use crate::request::Fields;
use crate::text::Prompt;

/// Takes a request's fields, with the memory that they hold, and writes the answer.
pub(super) type Handler = fn(Fields, usize, &Shared, &Account, &mut Output) -> Result<()>;

#[derive(Serialize)]
struct Tokenized<'a, T> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<T>,
}

pub(super) async fn answer(shared: Arc<Shared>, caller: Caller, handler: Handler, body: Bytes) -> Result<Response> {
    let _place = caller.tenant.join_queue()?;
    let work = caller.parse(body, move |body, caller| {
        let (mut fields, json_bytes, _parsing) = call::read_fields(body, &caller.account)?;
        fields.take::<String>("model")?;
        let mut output = Output::new(caller.account.clone());
        handler(fields, json_bytes, &shared, &caller.account, &mut output)?;
        output.take()
    });
    Ok(whole_response(caller.account.serving(work).await??))
}

/// The ids that a completion's `prompt`, or a chat's `messages`, would get.
pub(super) fn tokenize(
    mut fields: Fields,
    json_bytes: usize,
    shared: &Shared,
    account: &Account,
    output: &mut Output,
) -> Result<()> {
    let tokenizer = &shared.tokenizer;
    let prompt = if fields.has("messages") {
        fitted(call::chat(&mut fields, tokenizer)?, tokenizer)?
    } else {
        Prompt::Text(fields.require("prompt")?)
    };
    let (is_framed, spells) = (fields.take("add_special_tokens")?, fields.switch("return_token_strs")?);
    fields.refuse_the_rest()?;
    let _scratch = prompts::charge_for_tokenizing(&prompt, json_bytes, tokenizer, account)?;
    let tokens = match (&prompt, is_framed) {
        (Prompt::Text(text), Some(false)) => tokenizer.encode_bare(text),
        (Prompt::Text(text), _) => tokenizer.encode(text),
        (Prompt::Chat(chat), Some(true)) => tokenizer.render(chat).and_then(|text| tokenizer.encode(&text)),
        _ => tokenizer.encode_prompt(&prompt),
    }?;
    let token_strs = spells.then(|| List(tokens.iter().map(|&token| spelling(&tokenizer.token_bytes(token)))));
    let max_model_len = shared.checkpoint.config().context;
    output.json(&Tokenized { count: tokens.len(), max_model_len, tokens: &tokens, token_strs })
}

pub(super) fn detokenize(
    mut fields: Fields,
    _: usize,
    shared: &Shared,
    account: &Account,
    output: &mut Output,
) -> Result<()> {
    let tokens: Vec<u32> = fields.require("tokens")?;
    fields.refuse_the_rest()?;
    check_tokens("tokens", &tokens, shared.checkpoint.config().vocabulary)?;
    let bytes = tokens.iter().map(|&token| shared.tokenizer.token_bytes(token).len()).sum();
    let _text = account.charge_input(footprint::of_detokenizing(bytes))?;
    output.json(&json!({"prompt": shared.tokenizer.decode_bare(&tokens)}))
}
