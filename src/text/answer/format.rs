//! How a model writes reasoning and calls, as its chat template shows.

use serde_json::{Map, Value};

use super::tools::Tools;
use crate::text::chat::messages::REASONING_FIELDS;
use crate::text::{Chat, Tokenizer};
use crate::{Error, Result};

/// Enough of a prompt's last tokens to hold a marker and the white space after it, even if each is one byte.
const TAIL_TOKENS: usize = 32;

/// What stands before and after a model's reasoning.
const REASONING_MARKERS: [(&str, &str); 3] =
    [(GEMMA_CHANNEL, "<channel|>"), ("[THINK]", "[/THINK]"), ("<think>", "</think>")];

/// The markers of gpt-oss's format, in which an answer is several messages, each on a channel.
pub(super) mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const CALL: &str = "<|call|>";
    pub const RECIPIENT: &str = "to=functions.";
}

pub(super) const MISTRAL_ID: &str = "[CALL_ID]";
pub(super) const MISTRAL_ARGUMENTS: &str = "[ARGS]";
pub(super) const GEMMA_CHANNEL: &str = "<|channel>";
/// The name of the channel that Gemma reasons on, which follows the marker.
pub(super) const GEMMA_THOUGHT: &str = "thought";
pub(super) const GEMMA_QUOTE: &str = "<|\"|>";

/// A way to write a call, shown here for `f` with `a` set to `"b"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Syntax {
    /// `<tool_call>{"name": "f", "arguments": {"a": "b"}}</tool_call>`
    Hermes,
    /// `<tool_call><function=f><parameter=a>b</parameter></function></tool_call>`
    Xml,
    /// `{"name": "f", "parameters": {"a": "b"}}`, as the whole answer
    Llama,
    /// `[TOOL_CALLS]f[ARGS]{"a": "b"}`
    Mistral,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {"a": "b"}}]`
    MistralList,
    /// `<|tool_call|>[{"name": "f", "arguments": {"a": "b"}}]`
    Granite,
    /// `<|tool_call|>[{"name": "f", "arguments": {"a": "b"}}]<|/tool_call|>`
    Phi,
    /// `<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>`
    Gemma,
    /// `<function_calls>f(a="b")</function_calls>`
    Olmo,
    /// `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "b"}<|call|>`
    Harmony,
}

impl Syntax {
    /// Each with the words that a template must all have. The first that fits counts.
    const SIGNS: [(Self, &[&str]); 10] = [
        (Self::Harmony, &[harmony::CHANNEL, harmony::MESSAGE, harmony::CALL]),
        (Self::Gemma, &["<|tool_call>", "call:", GEMMA_QUOTE]),
        (Self::Xml, &["<tool_call>", "<function=", "<parameter="]),
        (Self::Hermes, &["<tool_call>", "\"arguments\":"]),
        (Self::Mistral, &["[TOOL_CALLS]", MISTRAL_ARGUMENTS]),
        (Self::MistralList, &["[TOOL_CALLS]"]),
        (Self::Phi, &["<|tool|>", "<|/tool|>"]),
        (Self::Granite, &["<|tool_call|>", "<|start_of_role|>"]),
        (Self::Olmo, &["<function_calls>", "<functions>"]),
        (Self::Llama, &["<|start_header_id|>", "ipython", "\"parameters\":"]),
    ];

    /// What begins a call, or a list of them.
    pub fn opener(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::Xml => Some("<tool_call>"),
            Self::Mistral | Self::MistralList => Some("[TOOL_CALLS]"),
            Self::Granite | Self::Phi => Some("<|tool_call|>"),
            Self::Gemma => Some("<|tool_call>"),
            Self::Olmo => Some("<function_calls>"),
            Self::Llama | Self::Harmony => None,
        }
    }

    /// What ends it.
    pub fn closer(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::Xml => Some("</tool_call>"),
            Self::Phi => Some("<|/tool_call|>"),
            Self::Gemma => Some("<tool_call|>"),
            Self::Olmo => Some("</function_calls>"),
            Self::Harmony => Some(harmony::CALL),
            Self::Llama | Self::Mistral | Self::MistralList | Self::Granite => None,
        }
    }

    /// The first character of an answer that may be calls with no opener. Phi often leaves its own out.
    pub fn bare_start(self) -> Option<char> {
        match self {
            Self::Llama => Some('{'),
            Self::Phi => Some('['),
            _ => None,
        }
    }

    /// The token with which the model waits for its tools' results, if that isn't the end of any other answer.
    pub fn waiting_token(self) -> Option<&'static str> {
        match self {
            Self::Harmony => Some(harmony::CALL),
            Self::Gemma => Some("<|tool_response>"),
            Self::Llama => Some("<|eom_id|>"),
            _ => None,
        }
    }

    /// Whether its template takes only one call in a message.
    pub fn is_single(self) -> bool {
        matches!(self, Self::Llama | Self::Harmony)
    }

    /// Whether its template wants ids of nine letters and digits.
    pub fn has_short_ids(self) -> bool {
        matches!(self, Self::Mistral | Self::MistralList)
    }
}

/// What a conversation's template tells of its model's answers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AnswerFormat {
    pub(super) syntax: Option<Syntax>,
    /// The markers before and after reasoning.
    pub(super) reasoning: Option<(&'static str, &'static str)>,
    /// Whether the template reads `tools` at all.
    pub(super) shows_tools: bool,
    /// Whether it writes the `tool_calls` of earlier messages.
    pub(super) shows_calls: bool,
    /// Whether it has its tools under the name `xml_tools`, as SmolLM3's does.
    pub(super) has_xml_tools: bool,
    /// Whether it reads `verbosity`.
    pub has_verbosity: bool,
    has_effort: bool,
    has_thinking_switch: bool,
}

/// Where a prompt leaves its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Opening {
    /// It may reason first.
    Free,
    /// Its reasoning has begun.
    Reasoning,
    /// What follows is the answer itself.
    Content,
}

impl AnswerFormat {
    pub fn of(chat: &Chat, tokenizer: &Tokenizer) -> Self {
        tokenizer.template_source(chat).map(Self::of_template).unwrap_or_default()
    }

    pub(super) fn of_template(source: &str) -> Self {
        // A template's strings may have their quotes escaped.
        let source = source.replace("\\\"", "\"");
        let has = |word: &str| source.contains(word);
        Self {
            syntax: Syntax::SIGNS.into_iter().find(|(_, words)| words.iter().all(|word| has(word))).map(|sign| sign.0),
            reasoning: REASONING_MARKERS.into_iter().find(|(start, end)| has(start) || has(end)),
            shows_tools: has("tools"),
            shows_calls: has("tool_calls"),
            has_xml_tools: has("xml_tools"),
            has_verbosity: has("verbosity"),
            has_effort: has("reasoning_effort"),
            has_thinking_switch: has("enable_thinking"),
        }
    }

    /// Whether the model's calls can be told from its text.
    pub fn reads_calls(&self) -> bool {
        self.shows_tools && self.syntax.is_some()
    }

    /// Why a model that doesn't [read calls](Self::reads_calls) can't have tools.
    pub fn refusal_of_tools(&self) -> &'static str {
        if self.shows_tools {
            "can't be used, because this model's chat template writes calls in a form that is not supported"
        } else {
            "can't be used, because this model's chat template has no tools"
        }
    }

    /// The conversation's tools, if their calls can be read. Otherwise they only go to the template.
    pub(super) fn tools(&self, chat: &Chat) -> Result<Option<Tools>> {
        let is_set = |name| chat.arguments.get(name).is_some_and(|value| !value.is_null() && value != "none");
        let has_tools = chat.arguments.get("tools").and_then(Value::as_array).is_some_and(|tools| !tools.is_empty());
        match ["tool_choice", "parallel_tool_calls"].into_iter().find(|&name| is_set(name)) {
            _ if self.reads_calls() || !has_tools => Tools::of(chat),
            Some(name) => Err(Error::Parameter { name, problem: self.refusal_of_tools().into() }),
            None => Ok(None),
        }
    }

    /// Whether a request's `reasoning_effort` is `none`, and its template can't turn reasoning off.
    pub(super) fn must_prevent_reasoning(&self, chat: &Chat) -> bool {
        let is_unwanted = chat.arguments.get("reasoning_effort").is_some_and(|effort| effort == "none");
        is_unwanted && !self.has_effort && !self.has_thinking_switch
    }

    /// Sets the template's variables for a `reasoning_effort`. One that has only a switch reasons unless it is `none`.
    pub fn set_effort(&self, effort: &str, arguments: &mut Map<String, Value>) -> Result<()> {
        if !self.has_effort && !self.has_thinking_switch && effort != "none" {
            let problem = "can't be applied: this model's chat template has no reasoning_effort or enable_thinking";
            return Err(Error::Parameter { name: "reasoning_effort", problem: problem.into() });
        }
        if self.has_effort || (self.reasoning.is_some() && !self.has_thinking_switch) {
            arguments.insert("reasoning_effort".into(), effort.into());
        }
        if self.has_thinking_switch {
            arguments.entry("enable_thinking").or_insert((effort != "none").into());
        }
        Ok(())
    }

    pub(super) fn opening(&self, chat: &Chat, prompt: &[u32], tokenizer: &Tokenizer) -> Opening {
        if let Some(field) = chat.continued_field() {
            let text = chat.messages.last().and_then(|last| last[field].as_str()).unwrap_or_default();
            let is_open = self.reasoning.is_some_and(|(start, end)| text.rfind(start) > text.rfind(end));
            return if is_open || REASONING_FIELDS.contains(&field) { Opening::Reasoning } else { Opening::Content };
        }
        let tail = tokenizer.spell(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..]);
        let tail = tail.trim_end().trim_end_matches(GEMMA_THOUGHT);
        match self.reasoning {
            _ if self.syntax == Some(Syntax::Harmony) => Opening::Free,
            Some((start, _)) if tail.ends_with(start) => Opening::Reasoning,
            Some((_, end)) if !tail.ends_with(end) => Opening::Free,
            _ => Opening::Content,
        }
    }

    /// Whether a special token with this spelling is part of a marker.
    pub(super) fn is_marker(&self, spelling: &str) -> bool {
        let inner: &[&str] = match self.syntax {
            Some(Syntax::Harmony) => {
                &[harmony::START, harmony::CHANNEL, harmony::CONSTRAIN, harmony::MESSAGE, harmony::END]
            }
            Some(Syntax::Mistral) => &[MISTRAL_ID, MISTRAL_ARGUMENTS],
            Some(Syntax::Gemma) => &[GEMMA_QUOTE],
            _ => &[],
        };
        let outer = self.syntax.into_iter().flat_map(|syntax| [syntax.opener(), syntax.closer()]).flatten();
        let reasoning = self.reasoning.into_iter().flat_map(<[_; 2]>::from);
        inner.iter().copied().chain(outer).chain(reasoning).any(|marker| marker == spelling)
    }
}
