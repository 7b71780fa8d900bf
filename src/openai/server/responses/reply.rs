//! Turning the engine's events into a response object, and in a stream into the events that build it.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::body::Bytes;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::engine::{Event, Finish};
use crate::numerics::digest::Digest;
use crate::openai::server::Shared;
use crate::openai::server::budget::{Account, Charge};
use crate::openai::server::call::CompletionRequest;
use crate::openai::server::choice::{Answered, Reading};
use crate::openai::server::error::Result;
use crate::openai::server::output::Output;
use crate::openai::server::reply::{LARGE_PIECE, Reply, random_id, unix_time};
use crate::openai::server::worker::Update;
use crate::receipt::Receipt;
use crate::text::{Piece, ToolCall};

/// About what an item takes, apart from its text.
const ITEM_BYTES: usize = 4 << 10;
/// An item's text is kept, and is copied for the events that end it.
const COPIES_OF_TEXT: usize = 4;

pub struct ResponseReply {
    shared: Arc<Shared>,
    request: Arc<CompletionRequest>,
    account: Account,
    id: String,
    created_at: u64,
    reading: Reading,
    /// The output's items that have ended.
    items: Vec<Value>,
    /// The item that is being written, with its id and its text so far.
    open: Option<(Kind, String, String)>,
    item_bytes: usize,
    finish: Option<Finish>,
    receipt: Option<Receipt>,
    events: Events,
    /// For the items and `reading`.
    charge: Charge,
}

/// The kinds of item that hold text.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
}

struct Events {
    output: Output,
    is_stream: bool,
    count: usize,
}

#[derive(Serialize)]
struct Response<'a> {
    #[serde(flatten)]
    own: Value,
    output: &'a [Value],
    #[serde(flatten)]
    repeated: &'a Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt: Option<&'a Receipt>,
}

impl Kind {
    fn item(self, id: &str, status: &str, content: Vec<Value>) -> Value {
        match self {
            Self::Reasoning => {
                json!({"id": id, "type": "reasoning", "status": status, "summary": [], "content": content})
            }
            Self::Message => {
                json!({"id": id, "type": "message", "status": status, "role": "assistant", "content": content})
            }
        }
    }

    fn part(self, text: &str) -> Value {
        match self {
            Self::Reasoning => json!({"type": "reasoning_text", "text": text}),
            Self::Message => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
        }
    }

    /// The name and the members of the event for its text's `delta`, or for when its text is `done`.
    fn text_event(self, stage: &str, key: &str, text: &str) -> (String, Value) {
        match self {
            Self::Reasoning => (format!("reasoning_text.{stage}"), json!({key: text})),
            Self::Message => (format!("output_text.{stage}"), json!({key: text, "logprobs": []})),
        }
    }
}

impl Events {
    fn write(&mut self, name: &str, members: impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Typed<'a, T> {
            r#type: &'a str,
            sequence_number: usize,
            #[serde(flatten)]
            members: T,
        }
        if !self.is_stream {
            return Ok(());
        }
        let name = format!("response.{name}");
        self.output.bytes(format!("event: {name}\ndata: ").as_bytes())?;
        self.output.json(&Typed { r#type: &name, sequence_number: self.count, members })?;
        self.count += 1;
        self.output.bytes(b"\n\n")
    }
}

impl ResponseReply {
    pub fn new(shared: Arc<Shared>, request: Arc<CompletionRequest>, account: &Account) -> Result<Self> {
        Ok(Self {
            events: Events { output: Output::new(account.clone()), is_stream: request.stream, count: 0 },
            shared,
            request,
            account: account.clone(),
            id: random_id("resp_")?,
            created_at: unix_time(),
            reading: Reading::default(),
            items: Vec::new(),
            open: None,
            item_bytes: 0,
            finish: None,
            receipt: None,
            charge: account.charge(0)?,
        })
    }

    fn status(&self) -> &'static str {
        match self.finish {
            None => "in_progress",
            Some(Finish::Length) => "incomplete",
            Some(Finish::EndToken | Finish::Stop) => "completed",
        }
    }

    /// Writes the response as it stands: as the event of this name in a stream, and otherwise by itself.
    fn write_response(&mut self, name: &str) -> Result<()> {
        #[derive(Serialize)]
        struct Holder<'a> {
            response: Response<'a>,
        }
        let (Self { shared, request, reading, .. }, status) = (&*self, self.status());
        let (parameters, input_tokens) = (&request.prompts[0].job.parameters, request.prompt_tokens());
        // How much came from the cache depends on the load, and no part of a response may.
        let usage = json!({
            "input_tokens": input_tokens, "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reading.tokens, "output_tokens_details": {"reasoning_tokens": reading.reasoning_tokens},
            "total_tokens": input_tokens + reading.tokens,
        });
        let mut own = json!({
            "id": self.id, "object": "response", "created_at": self.created_at, "status": status, "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "model": shared.checkpoint.name(), "system_fingerprint": shared.fingerprint, "seed": parameters.seed,
            "temperature": parameters.temperature, "top_p": parameters.top_p, "usage": self.finish.as_ref().map(|_| usage),
            "store": false, "background": false, "previous_response_id": null, "truncation": "disabled",
        });
        if !shared.unapplied_settings.is_empty() {
            own["unapplied_settings"] = json!(shared.unapplied_settings);
        }
        let response =
            Response { own, output: &self.items, repeated: &self.request.repeated, receipt: self.receipt.as_ref() };
        if self.events.is_stream {
            self.events.write(name, Holder { response })
        } else {
            self.events.output.json(&response)
        }
    }

    /// The id of the next item. Like a call's, it is the same in every replay.
    fn next_id(&mut self, prefix: &str) -> Result<String> {
        self.grow(ITEM_BYTES)?;
        let job = &self.request.prompts[0].job;
        let source =
            format!("{} {} {}", Digest::of_prompt(&job.prompt_token_ids), job.parameters.seed, self.items.len());
        Ok(format!("{prefix}_{:.24}", crate::checkpoint::digest_of(&source)))
    }

    fn grow(&mut self, bytes: usize) -> Result<()> {
        self.item_bytes += bytes;
        self.charge.resize(self.item_bytes + self.reading.bytes(&self.request))
    }

    /// Writes an event about the next item.
    fn write_about(&mut self, id: &str, name: &str, mut members: Value) -> Result<()> {
        members["output_index"] = self.items.len().into();
        if members.get("item").is_none() {
            members["item_id"] = id.into();
        }
        self.events.write(name, members)
    }

    fn write_about_part(&mut self, id: &str, (name, mut members): (String, Value)) -> Result<()> {
        members["content_index"] = 0.into();
        self.write_about(id, &name, members)
    }

    fn add_text(&mut self, kind: Kind, more: &str) -> Result<()> {
        let (id, text) = match self.open.take_if(|(open, ..)| *open == kind) {
            Some((_, id, text)) => (id, text),
            None => {
                self.end_text("completed")?;
                let id = self.next_id(if kind == Kind::Reasoning { "rs" } else { "msg" })?;
                self.write_about(&id, "output_item.added", json!({"item": kind.item(&id, "in_progress", Vec::new())}))?;
                self.write_about_part(&id, ("content_part.added".into(), json!({"part": kind.part("")})))?;
                (id, String::new())
            }
        };
        if self.events.is_stream && !more.is_empty() {
            self.write_about_part(&id, kind.text_event("delta", "delta", more))?;
        }
        self.open = Some((kind, id, text + more));
        Ok(())
    }

    fn end_text(&mut self, status: &str) -> Result<()> {
        let Some((kind, id, text)) = self.open.take() else { return Ok(()) };
        self.write_about_part(&id, kind.text_event("done", "text", &text))?;
        self.write_about_part(&id, ("content_part.done".into(), json!({"part": kind.part(&text)})))?;
        self.end_item(&id, kind.item(&id, status, vec![kind.part(&text)]))
    }

    fn add_call(&mut self, ToolCall { id: call_id, name, arguments }: ToolCall) -> Result<()> {
        self.end_text("completed")?;
        let id = format!("fc_{}", call_id.trim_start_matches("call_"));
        self.grow(ITEM_BYTES)?;
        let item = |status: &str, arguments: &str| json!({"id": id, "type": "function_call", "status": status, "call_id": call_id, "name": name, "arguments": arguments});
        self.write_about(&id, "output_item.added", json!({"item": item("in_progress", "")}))?;
        self.write_about(&id, "function_call_arguments.delta", json!({"delta": arguments}))?;
        self.write_about(&id, "function_call_arguments.done", json!({"name": name, "arguments": arguments}))?;
        self.end_item(&id, item("completed", &arguments))
    }

    fn end_item(&mut self, id: &str, item: Value) -> Result<()> {
        self.write_about(id, "output_item.done", json!({"item": item}))?;
        self.items.push(item);
        Ok(())
    }

    fn end(&mut self, finish: Finish) -> Result<()> {
        self.finish = Some(finish);
        if self.items.is_empty() && self.open.is_none() {
            self.add_text(Kind::Message, "")?;
        }
        self.end_text(self.status())?;
        let answered = Answered { shared: &self.shared, request: &self.request, account: &self.account, id: &self.id };
        self.receipt = self.reading.receipt(answered, 0)?;
        self.write_response(self.status())
    }
}

impl Reply for ResponseReply {
    fn is_complete(&self) -> bool {
        self.finish.is_some()
    }

    fn is_large(&self, update: &Update) -> bool {
        let writes_response = update.ends() || (self.events.is_stream && self.events.count == 0);
        let is_large = self.charge.bytes() + self.request.bytes_per_prompt() > LARGE_PIECE;
        (writes_response && is_large) || (update.ends() && self.shared.receipts.is_some())
    }

    fn push(&mut self, update: Update) -> Result<()> {
        if self.events.is_stream && self.events.count == 0 {
            self.write_response("created")?;
            self.write_response("in_progress")?;
        }
        for event in update.events {
            let pieces = self.reading.push(&self.request, 0, &event)?;
            self.grow(COPIES_OF_TEXT * pieces.iter().map(Piece::size).sum::<usize>())?;
            for piece in pieces {
                match piece {
                    Piece::Reasoning(text) => self.add_text(Kind::Reasoning, &text),
                    Piece::Content(text) => self.add_text(Kind::Message, &text),
                    Piece::Call(call) => self.add_call(call),
                }?;
            }
            if let Event::Finished { reason, .. } = event {
                self.end(reason)?;
            }
        }
        Ok(())
    }

    fn take(&mut self) -> Result<VecDeque<Bytes>> {
        self.events.output.take()
    }

    fn next_event_number(&self) -> Option<usize> {
        Some(self.events.count)
    }
}
