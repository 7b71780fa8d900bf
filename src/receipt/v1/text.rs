//! Prompts and output text as version 1 made them.
//!
//! It read only tokenizer.json, tokenizer_config.json and chat_template.jinja. It knew two tokenizer classes, the seven
//! standard special tokens and one template, which got the messages as they were sent and had MiniJinja's own filters.
//! Only the configs' end tokens ended an output, and no stop string matched a special token.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::checkpoint::{self, Checkpoint, Fields, TOKENIZER};
use crate::numerics::digest::Digest;
use crate::text::chat::{self, ChatFormat, messages};
use crate::text::class::Class;
use crate::text::config::{self, STANDARD_NAMES};
use crate::text::jinja::{self, Dialect, Template, print, tojson};
use crate::text::vocabulary::{self, Vocabulary};
use crate::text::{Chat, Parts, Tokenizer};
use crate::{Error, Result};

const DIALECT: Dialect = Dialect {
    translate: str::to_owned,
    print: print::scalar_str,
    extend: |environment| {
        jinja::add_filter(environment, "tojson", |state, value, args| {
            tojson::tojson(state, value, args, minijinja::Value::to_string)
        });
    },
};

/// The checkpoint's tokenizer, under version 1's rules.
pub(super) fn tokenizer(checkpoint: &Checkpoint) -> Result<Tokenizer> {
    let settings = config::read_settings(checkpoint)?;
    let mut hashed = checkpoint.text(TOKENIZER)?;
    let mut file = vocabulary::parse(&hashed)?;
    if let Some(class) = overriding_class(checkpoint, &settings, &file)? {
        (file["normalizer"], file["pre_tokenizer"]) = (Value::Null, class.pre_tokenizer(&settings)?);
        hashed += &file["pre_tokenizer"].to_string();
    }
    let special_token = |name: &str| {
        let token = settings.value(name)?;
        Some((name.to_owned(), token.as_str().or(token["content"].as_str())?.to_owned()))
    };
    let special_tokens: BTreeMap<_, _> = STANDARD_NAMES.into_iter().filter_map(special_token).collect();
    let start_token = special_tokens.get("bos_token").cloned();
    let template = template_source(checkpoint, &settings)?.map(|source| Template::new(source, DIALECT));
    Ok(Tokenizer::from_parts(Parts {
        digest: checkpoint::digest_of(&hashed),
        vocabulary: Box::new(Vocabulary::new(file, checkpoint)?),
        chat_format: template.map(|template| Box::new(OneTemplate { template, special_tokens }) as _),
        start_token,
        end_tokens: checkpoint.end_tokens().to_vec(),
        stops_see_special_tokens: false,
    }))
}

/// The class whose pre-tokenizer replaces the file's normaliser and pre-tokenizer.
fn overriding_class(checkpoint: &Checkpoint, settings: &Fields, file: &Value) -> Result<Option<Class>> {
    let class = Class::named(&settings.or("tokenizer_class", String::new())?);
    let is_byte_level = file["decoder"]["type"] == "ByteLevel";
    let overrides = matches!(
        (class, checkpoint.model_type(), is_byte_level),
        (Class::Gpt2, "llama" | "gpt2", true) | (Class::Llama, "llama", false)
    );
    Ok(overrides.then_some(class))
}

fn template_source(checkpoint: &Checkpoint, settings: &Fields) -> Result<Option<String>> {
    let embedded = settings.value("chat_template").and_then(|template| match template {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        _ => template.as_str(),
    });
    Ok(checkpoint.optional_text(checkpoint::TEMPLATE)?.or(embedded.map(String::from)))
}

struct OneTemplate {
    template: Template,
    special_tokens: BTreeMap<String, String>,
}

impl ChatFormat for OneTemplate {
    fn render(&self, chat: &Chat) -> Result<String> {
        let messages = chat.messages.iter().zip(1..).map(|(message, number)| with_plain_content(message, number));
        let mut variables = chat::variables(&self.special_tokens, chat);
        variables.insert("messages".into(), messages.collect::<Result<_>>()?);
        self.template.render(&variables, &chat.date)
    }

    /// The hash of the source, followed by a NUL and the text of each special token.
    fn digest(&self) -> Digest {
        let tokens = STANDARD_NAMES.map(|name| self.special_tokens.get(name).map_or("", String::as_str));
        checkpoint::digest_of(&format!("{}\0{}", self.template.source(), tokens.join("\0")))
    }
}

/// The message with the parts of its content joined.
fn with_plain_content(message: &Value, number: usize) -> Result<Value> {
    let refuse = |problem| Error::Request(format!("message {number} {problem}"));
    let mut plain = message.clone();
    match &message["content"] {
        _ if !message["role"].is_string() => return Err(refuse("has no role")),
        Value::String(_) => {}
        Value::Null if message["tool_calls"].is_array() => {}
        parts @ Value::Array(_) => {
            plain["content"] =
                messages::joined_parts(parts).ok_or_else(|| refuse("has a part that isn't text"))?.into();
        }
        _ => return Err(refuse("needs text as its content")),
    }
    Ok(plain)
}
