//! Chat templates, in the environment that transformers gives them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, State};
use serde_json::{Map, Value, json};

use super::Chat;
use super::date::Date;
use super::tojson::{python_str, tojson};
use crate::checkpoint::{self, Checkpoint, Fields};
use crate::numerics::digest::Digest;
use crate::{Error, Result};

const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const NAME: &str = "the template";

// A unit of fuel pays for one instruction or 64 bytes, so it bounds both time and memory.
const BASE_FUEL: usize = 1 << 20;
const FUEL_PER_MESSAGE: usize = 1000;
const MAX_FUEL: usize = 1 << 23;

/// The wait for a render, counted in ticks so that a suspended process doesn't run out of time.
const TICKS: usize = 100;
const TICK: Duration = Duration::from_millis(50);
/// While this many abandoned renders are still running, no other starts.
const MAX_ABANDONED: usize = 4;

pub(super) struct Template {
    source: Option<String>,
    special_tokens: Map<String, Value>,
    /// Compiled at first use, so that a template with a fault doesn't stand in the way of raw prompts.
    compiled: OnceLock<Result<Environment<'static>>>,
    /// The threads of renders that ran out of time.
    abandoned: Mutex<Vec<JoinHandle<()>>>,
}

impl Template {
    pub fn load(checkpoint: &Checkpoint, settings: &Fields) -> Result<Self> {
        let embedded = settings.value("chat_template").and_then(|template| match template {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
            _ => template.as_str(),
        });
        let special = |name: &str| {
            let token = settings.value(name)?;
            Some((name.to_owned(), token.as_str().or(token["content"].as_str())?.into()))
        };
        Ok(Self {
            source: checkpoint.optional_text(checkpoint::TEMPLATE)?.or(embedded.map(String::from)),
            special_tokens: SPECIAL_TOKENS.into_iter().filter_map(special).collect(),
            compiled: OnceLock::new(),
            abandoned: Mutex::default(),
        })
    }

    pub fn exists(&self) -> bool {
        self.source.is_some()
    }

    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name)?.as_str()
    }

    /// The hash of the source, followed by a NUL and the text of each special token.
    pub fn digest(&self) -> Option<Digest> {
        let tokens = SPECIAL_TOKENS.map(|name| self.special_token(name).unwrap_or_default());
        Some(checkpoint::digest_of(&format!("{}\0{}", self.source.as_ref()?, tokens.join("\0"))))
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        let missing = || Error::Request("this model has no chat template; give it raw text or token ids".into());
        let source = self.source.as_ref().ok_or_else(missing)?;
        let mut environment = self.compiled.get_or_init(|| compile(source)).clone()?;
        let date = Date::parse(&chat.date)?;
        environment.add_function("strftime_now", move |format: &str| {
            date.format(format).ok_or_else(|| failure(format!("the date format {format:?} is not supported")))
        });

        let mut variables = json!({"add_generation_prompt": true, "tools": null, "documents": null});
        for (name, value) in self.special_tokens.iter().chain(&chat.arguments) {
            variables[name] = value.clone();
        }
        variables["messages"] = chat.plain_messages()?.into();
        let fuel = BASE_FUEL + FUEL_PER_MESSAGE * chat.messages.len() + variables.to_string().len();
        environment.set_fuel(Some(fuel.min(MAX_FUEL) as u64));

        let overdue = Arc::new(AtomicBool::new(false));
        let must_stop = Arc::clone(&overdue);
        environment.set_formatter(move |out, state, value| {
            if must_stop.load(Ordering::Relaxed) {
                return Err(ErrorKind::OutOfFuel.into());
            }
            pay_for(state, value)?;
            Ok(out.write_str(&python_str(value))?)
        });
        let rendered = self.within_deadline(move || {
            let rendered = environment.get_template(NAME).and_then(|template| template.render(Serde(&variables)));
            rendered.map_err(|error| match error.kind() {
                ErrorKind::OutOfFuel => too_costly(),
                _ => Error::Request(format!("the chat template failed: {}", error.to_string().replace('\n', " "))),
            })
        });
        overdue.store(true, Ordering::Relaxed);
        rendered
    }

    /// Fuel can't interrupt one instruction, and comparing a list that holds itself doubled many times over is one. A
    /// render therefore has a thread of its own, which is left behind if it doesn't answer. One that was only slow, as
    /// a long conversation on a busy machine is, ends when it next prints, and costs later conversations nothing.
    fn within_deadline(&self, render: impl FnOnce() -> Result<String> + Send + 'static) -> Result<String> {
        let abandoned = || self.abandoned.lock().unwrap_or_else(PoisonError::into_inner);
        abandoned().retain(|thread| !thread.is_finished());
        if abandoned().len() >= MAX_ABANDONED {
            return Err(too_costly());
        }
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().stack_size(8 << 20).spawn(move || _ = sender.send(render()));
        let thread = thread.map_err(|error| Error::Request(format!("the chat template can't be started: {error}")))?;
        for _ in 0..TICKS {
            match receiver.recv_timeout(TICK) {
                Ok(rendered) => return rendered,
                Err(RecvTimeoutError::Disconnected) => return Err(Error::Request("the chat template failed".into())),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        abandoned().push(thread);
        Err(too_costly())
    }
}

fn too_costly() -> Error {
    Error::Request("the chat template takes too much time or memory".into())
}

/// Pays for each item of a value before it is printed, since the engine would pay only afterwards.
fn pay_for(state: &State, value: &minijinja::Value) -> Result<(), minijinja::Error> {
    let mut pending = vec![value.clone()];
    while let Some(value) = pending.pop() {
        state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
        for item in value.as_object().and_then(|object| object.try_iter()).into_iter().flatten() {
            state.consume_fuel(1)?;
            pending.extend((value.kind() == ValueKind::Map).then(|| value.get_item(&item)).transpose()?);
            pending.push(item);
        }
    }
    Ok(())
}

fn compile(source: &str) -> Result<Environment<'static>> {
    let damaged = |error| Error::Model(format!("the chat template can't be read: {error}"));
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(damaged)?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    // Deep enough for any real template, and shallow enough for a worker thread's stack.
    environment.set_recursion_limit(100);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // Templates ask whether `tools` is iterable, and Python's None isn't.
    environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("string", |state: &State, value: &minijinja::Value| {
        pay_for(state, value).map(|()| python_str(value))
    });
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_template_owned(NAME, source.to_owned()).map_err(damaged)?;
    Ok(environment)
}

fn failure(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_render_that_runs_out_of_time_does_not_fail_the_next() {
        let checkpoint = Checkpoint::open("random:tiny").unwrap();
        let template = Template::load(&checkpoint, &Fields::parse("settings", "{}").unwrap()).unwrap();
        let (_keep_waiting, never) = mpsc::channel();
        assert_eq!(template.within_deadline(move || Ok(never.recv().unwrap_or_default())), Err(too_costly()));
        assert!(template.render(&Chat::user("Hi")).unwrap().contains("Hi"));
    }
}
