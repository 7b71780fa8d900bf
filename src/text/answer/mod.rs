//! An assistant's answer in its parts: reasoning, content and calls of tools.
//!
//! `format` tells from a chat template how its model writes them. `reader` and `splitter` take an output apart as it
//! grows, and `calls` reads each syntax of a call. `steering` decides what the sampler must enforce, `grammar`
//! writes that in Lark, and `history` fits earlier calls to the template.

mod calls;
mod cursor;
mod format;
mod grammar;
mod history;
mod reader;
mod schema;
mod splitter;
mod steering;
mod tools;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

pub(crate) use self::format::AnswerFormat;
pub(crate) use self::history::fit_to_template;
pub use self::reader::AnswerReader;
pub(crate) use self::steering::{Steering, blame_tools};

/// A whole answer. Its JSON is an assistant's message in the OpenAI protocol, which can join the conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    /// What the model thought before it answered.
    pub reasoning: String,
    /// The text for the user.
    pub content: String,
    /// The tools that it calls.
    pub tool_calls: Vec<ToolCall>,
}

/// A call of one tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    /// A hash of the prompt, the call and its place in the answer, so it is the same in every replay.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// The next part of an [`Answer`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// More reasoning.
    Reasoning(String),
    /// More content.
    Content(String),
    /// One whole call.
    Call(ToolCall),
}

impl Answer {
    /// Adds its next piece.
    pub fn push(&mut self, piece: Piece) {
        match piece {
            Piece::Reasoning(text) => self.reasoning += &text,
            Piece::Content(text) => self.content += &text,
            Piece::Call(call) => self.tool_calls.push(call),
        }
    }

    /// The protocol's `finish_reason` for an output that ended for this one, after so many calls.
    pub fn finish_reason(of_output: &str, calls: usize) -> &str {
        if of_output == "stop" && calls > 0 { "tool_calls" } else { of_output }
    }

    /// A message's `content`, which is null if it only calls tools.
    pub fn content_or_null(&self) -> Option<&str> {
        (!self.content.is_empty() || self.tool_calls.is_empty()).then_some(&self.content)
    }

    /// It as a message.
    pub fn to_message(&self) -> Value {
        let mut message = json!({"role": "assistant", "content": self.content_or_null()});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = self.tool_calls.iter().map(ToolCall::to_json).collect();
        }
        message
    }
}

impl Serialize for Answer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_message().serialize(serializer)
    }
}

impl ToolCall {
    /// It as an item of a message's `tool_calls`.
    pub fn to_json(&self) -> Value {
        json!({"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}

impl Piece {
    /// The bytes of its text.
    pub fn size(&self) -> usize {
        match self {
            Self::Reasoning(text) | Self::Content(text) => text.len(),
            Self::Call(ToolCall { id, name, arguments }) => id.len() + name.len() + arguments.len(),
        }
    }
}
