//! Structured output: a form that an output's text must have, which becomes a mask of tokens at each step.

mod follower;
mod gbnf;
mod grammar;
mod numbers;
mod reasoning;
mod recent;
mod trie;

use std::fmt::{self, Display};
use std::sync::{Arc, Mutex, PoisonError};

pub(crate) use follower::Follower;
pub(super) use grammar::literal;
pub use reasoning::Reasoning;
pub(super) use recent::Recent;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Map, Value, json};
pub(super) use trie::Trie;

use super::Tokenizer;
use crate::{Error, Result};

/// The longest constraint, as JSON.
const MAX_BYTES: usize = 256 << 10;

/// Switches that vLLM's clients send, and that ask for nothing while they are false.
const SWITCHES: [&str; 4] =
    ["disable_fallback", "disable_any_whitespace", "disable_additional_properties", "json_object"];

/// What the text must be.
#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    /// JSON that fits this schema. An object's properties come in the schema's order.
    Json(Value),
    /// Any JSON object.
    JsonObject,
    /// One of these texts.
    Choice(Vec<String>),
    /// A text that this regular expression matches as a whole.
    Regex(String),
    /// A text of this grammar, in Lark or GBNF.
    Grammar(String),
}

/// A [`Form`] that an output must have, after any reasoning. Clones share it, and compile it once between them.
///
/// ```
/// use samebits::engine::{Engine, Request};
/// use samebits::text::{Constraint, ConstraintForm};
///
/// let mut engine = Engine::load(&samebits::checkpoint::Checkpoint::open("random:tiny")?, samebits::Device::cpu()?)?;
/// let structured_outputs = Some(Constraint::new(ConstraintForm::Regex("[0-9]{3}".into()))?);
/// let request = Request { structured_outputs, ..Request::new(vec![72, 105], Default::default(), 8) };
/// assert!(engine.complete(request)?.text.parse::<u16>().is_ok());
/// # Ok::<(), samebits::Error>(())
/// ```
#[derive(Clone)]
pub struct Constraint {
    shared: Arc<Shared>,
    reasoning: Option<Reasoning>,
}

struct Shared {
    form: Form,
    /// The form as JSON. Unlike equal values, equal texts have their properties in the same order.
    text: String,
    compiled: Mutex<Option<Arc<grammar::Compiled>>>,
}

impl Constraint {
    /// Checks only the form's size. It is compiled when it first meets a tokenizer.
    pub fn new(form: Form) -> Result<Self> {
        let text = form.to_json().to_string();
        if text.len() > MAX_BYTES {
            return Err(refuse(format_args!("is too large: it has {} bytes, and the most is {MAX_BYTES}", text.len())));
        }
        Ok(Self { shared: Arc::new(Shared { form, text, compiled: Mutex::default() }), reasoning: None })
    }

    /// Reads an object with one of the keys `json`, `json_object`, `choice`, `regex` and `grammar`, and perhaps
    /// `reasoning`.
    pub fn from_json(value: &Value) -> Result<Self> {
        let members =
            value.as_object().ok_or_else(|| refuse("must be an object, like {\"choice\": [\"a\", \"b\"]}"))?;
        let asks = |(key, value): &(&String, &Value)| {
            !value.is_null() && *key != "reasoning" && !(**value == false && SWITCHES.contains(&key.as_str()))
        };
        let forms =
            members.iter().filter(asks).map(|(key, value)| Form::read(key, value)).collect::<Result<Vec<_>>>()?;
        let Ok([form]) = <[Form; 1]>::try_from(forms) else {
            return Err(refuse("must have exactly one of json, json_object, choice, regex and grammar"));
        };
        let reasoning = Deserialize::deserialize(&value["reasoning"])
            .map_err(|error| refuse(format_args!("has a reasoning that can't be read: {error:.200}")))?;
        Ok(Self { reasoning, ..Self::new(form)? })
    }

    /// The same form, for what follows the model's reasoning.
    #[must_use]
    pub fn after(self, reasoning: Reasoning) -> Self {
        Self { reasoning: Some(reasoning), ..self }
    }

    /// What the text must be.
    pub fn form(&self) -> &Form {
        &self.shared.form
    }

    /// What may come before that text.
    pub fn reasoning(&self) -> Option<&Reasoning> {
        self.reasoning.as_ref()
    }

    /// The bytes of its form, as JSON.
    pub fn size(&self) -> usize {
        self.shared.text.len()
    }

    /// A Lark expression for JSON that fits a schema.
    pub fn lark_of_schema(schema: &Value) -> Result<String> {
        grammar::of_schema(schema)
    }

    /// A Lark expression for its form.
    pub fn lark_rule(&self) -> Result<String> {
        grammar::expression(self.form())
    }

    /// Compiles it for a tokenizer, which an engine would otherwise do when it is given the request.
    pub fn compile(&self, tokenizer: &Tokenizer) -> Result<()> {
        self.reasoning.iter().try_for_each(|reasoning| reasoning.check(tokenizer).map(drop))?;
        self.compiled(tokenizer).map(drop)
    }

    /// Starts on one output.
    pub(crate) fn follow(&self, tokenizer: &Tokenizer) -> Result<Follower> {
        Follower::new(grammar::Compiled::clone(&*self.compiled(tokenizer)?), self.reasoning(), tokenizer)
    }

    fn compiled(&self, tokenizer: &Tokenizer) -> Result<Arc<grammar::Compiled>> {
        let (Shared { form, text, compiled }, trie) = (&*self.shared, tokenizer.trie()?);
        let mut kept = compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let (own, recent) = (kept.clone().filter(|own| Arc::ptr_eq(&own.trie, trie)), tokenizer.recent_constraints());
        let compiled = match own.or_else(|| recent?.find(text)) {
            Some(compiled) => compiled,
            None => {
                let compiled = Arc::new(grammar::Compiled::new(form, trie)?);
                recent.into_iter().for_each(|recent| recent.add(text, &compiled));
                compiled
            }
        };
        *kept = Some(Arc::clone(&compiled));
        Ok(compiled)
    }

    fn to_json(&self) -> Value {
        let mut value = self.form().to_json();
        if let Some(reasoning) = &self.reasoning {
            value["reasoning"] = json!(reasoning);
        }
        value
    }
}

impl Form {
    fn read(key: &str, value: &Value) -> Result<Self> {
        let wrong = |rule| refuse(format_args!("must have {rule} as its {key}"));
        match (key, value) {
            ("json", Value::Object(_) | Value::Bool(_)) => Ok(Self::Json(value.clone())),
            ("json", _) => {
                let schema = value.as_str().and_then(|text| serde_json::from_str::<Map<_, _>>(text).ok());
                schema.map(|schema| Self::Json(schema.into())).ok_or_else(|| wrong("a JSON schema"))
            }
            ("json_object", Value::Bool(true)) => Ok(Self::JsonObject),
            ("json_object", _) => Err(wrong("true")),
            ("choice", _) => {
                let texts = Vec::deserialize(value).ok().filter(|texts| !texts.is_empty());
                texts.map(Self::Choice).ok_or_else(|| wrong("a list of one or more strings"))
            }
            ("regex", Value::String(regex)) => Ok(Self::Regex(regex.clone())),
            ("grammar", Value::String(grammar)) => Ok(Self::Grammar(grammar.clone())),
            ("regex" | "grammar", _) => Err(wrong("a string")),
            _ => Err(refuse(format_args!("has the key {key:.100}, which is not supported"))),
        }
    }

    fn to_json(&self) -> Value {
        match self {
            Self::Json(schema) => json!({"json": schema}),
            Self::JsonObject => json!({"json_object": true}),
            Self::Choice(texts) => json!({"choice": texts}),
            Self::Regex(regex) => json!({"regex": regex}),
            Self::Grammar(grammar) => json!({"grammar": grammar}),
        }
    }
}

fn refuse(problem: impl Display) -> Error {
    Error::Parameter { name: "structured_outputs", problem: problem.to_string() }
}

impl PartialEq for Constraint {
    fn eq(&self, other: &Self) -> bool {
        self.shared.text == other.shared.text && self.reasoning == other.reasoning
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.to_json())
    }
}

impl Serialize for Constraint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_json().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Constraint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_json(&Value::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
