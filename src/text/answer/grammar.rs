//! Grammars of whole answers, in Lark: calls that fit their tools, beside any other form that a request asks for.
//!
//! A receipt holds the grammar itself, so a change here doesn't touch those that are stored.

use serde_json::{Value, json};

use super::calls::END_OF_PARAMETER;
use super::cursor::{is_in_bare_key, quote};
use super::format::{GEMMA_QUOTE, MISTRAL_ARGUMENTS, Syntax, harmony};
use super::schema::{Member, Schema};
use super::tools::{Tool, Tools};
use crate::text::constraint::literal;
use crate::text::{Constraint, Tokenizer};
use crate::{Error, Result};

/// How each of these grammars begins.
pub(super) const HEADING: &str = "// A whole answer, in the form of the chat template\n";
/// More than a constraint may have. A schema's references can make a grammar far larger than itself.
const MAX_BYTES: usize = 1 << 20;
/// Values that are nested deeper are written as JSON, which Gemma's reader takes too.
const MAX_GEMMA_DEPTH: usize = 4;
const ANY_TEXT: &str = "/(?s:.*)/";
const ANY_KEY: &str = "/[a-zA-Z0-9_]+/";
/// What [`read_bare`](super::calls::read_bare) takes for a call.
const BARE_CALL: &str = r#"/\s*\[?\s*\{\s*"(name|type)"(?s:.*)/"#;

/// An answer of calls, if it may make any, or else of `content`, or of any text if that is `None`.
pub(super) fn of_answer(
    syntax: Syntax,
    tools: Option<&Tools>,
    content: Option<&Constraint>,
    tokenizer: &Tokenizer,
) -> Result<String> {
    let mut writer = Writer { syntax, tokenizer, rules: Vec::new(), json_bytes: 0 };
    let content = content.map(Constraint::lark_rule).transpose()?;
    let start = match tools.filter(|tools| !tools.callable.is_empty()) {
        Some(tools) if syntax != Syntax::Harmony => writer.answer(tools, content)?,
        tools => writer.harmony_answer(tools, content)?,
    };
    Ok(format!("{HEADING}start: {start}\n{}", writer.rules.join("\n")))
}

/// Each method returns a Lark expression, and adds the rules that it names.
struct Writer<'a> {
    syntax: Syntax,
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
    /// The size of all expressions for values so far.
    json_bytes: usize,
}

impl Writer<'_> {
    fn answer(&mut self, tools: &Tools, content: Option<String>) -> Result<String> {
        let (syntax, call) = (self.syntax, self.any_call(tools)?);
        let [opener, closer] = [syntax.opener(), syntax.closer()].map(|text| self.marker(text.unwrap_or_default()));
        let more = |expression: String| if tools.is_parallel { format!("({expression})*") } else { String::new() };
        let after_opener = match syntax {
            Syntax::Llama | Syntax::Harmony => call,
            Syntax::Hermes | Syntax::Xml => {
                format!("{call} {closer} {}", more(format!(r#""\n" {opener} {call} {closer}"#)))
            }
            Syntax::Mistral | Syntax::Gemma => format!("{call} {closer} {}", more(format!("{opener} {call} {closer}"))),
            Syntax::Olmo => format!("{call} {} {closer}", more(format!(r#""\n" {call}"#))),
            Syntax::MistralList | Syntax::Granite | Syntax::Phi => {
                format!(r#""[" {call} {} "]" {closer}"#, more(format!(r#"", " {call}"#)))
            }
        };
        let calls = self.rule("calls", after_opener);
        if tools.is_required {
            return Ok(format!("{opener} {calls}"));
        } else if let Some(content) = content {
            return Ok(format!("{opener} {calls} | {content}"));
        }
        let not_bare = syntax.bare_start().map(|_| format!(" & ~{BARE_CALL}")).unwrap_or_default();
        let text = syntax.opener().map_or(ANY_TEXT.into(), without);
        let text = self.rule("CONTENT", text + &not_bare);
        let before = syntax.opener().map(|opener| self.text_and("preamble", opener)).unwrap_or_default();
        Ok(format!("{text} | {before} {calls}"))
    }

    fn harmony_answer(&mut self, tools: Option<&Tools>, content: Option<String>) -> Result<String> {
        let [start, channel, constrain, message] =
            [harmony::START, harmony::CHANNEL, harmony::CONSTRAIN, harmony::MESSAGE].map(|text| self.marker(text));
        let text = self.text_and("thought", harmony::END);
        let aside = |name| format!(r#"({channel} "{name}" {message} {text} {start} "assistant")?"#);
        let content = content.unwrap_or(ANY_TEXT.into());
        let last = format!(r#"{channel} "final" (" " {constrain} "json")? {message} {content}"#);
        let Some(tools) = tools else { return Ok(format!("{} {last}", aside("analysis"))) };
        let call = format!("{channel} {}", self.any_call(tools)?);
        let rest = if tools.is_required { call } else { format!("{} {call} | {last}", aside("commentary")) };
        Ok(format!("{} ({rest})", aside("analysis")))
    }

    fn any_call(&mut self, tools: &Tools) -> Result<String> {
        let call = |tool: &Tool| {
            let open = json!({"type": "object"});
            self.call(&tool.name, if tool.is_strict || tools.is_required { &tool.parameters } else { &open })
        };
        let calls: Vec<String> = tools.callable.iter().map(call).collect::<Result<_>>()?;
        Ok(self.rule("call", calls.join("\n    | ")))
    }

    /// One call, without its opener and closer.
    fn call(&mut self, name: &str, parameters: &Value) -> Result<String> {
        let text = |text: String| literal(&text);
        let object = |key: &str| format!("{{\"name\": {}, \"{key}\": ", quote(name));
        let (before, after) = match self.syntax {
            Syntax::Hermes => (text(format!("\n{}", object("arguments"))), "}\n"),
            Syntax::MistralList | Syntax::Granite | Syntax::Phi => (text(object("arguments")), "}"),
            Syntax::Llama => (text(object("parameters")), "}"),
            Syntax::Mistral => (format!("{} {}", literal(name), self.marker(MISTRAL_ARGUMENTS)), ""),
            Syntax::Harmony => {
                let recipient = text(format!("commentary {}{name} ", harmony::RECIPIENT));
                let [constrain, message] = [harmony::CONSTRAIN, harmony::MESSAGE].map(|text| self.marker(text));
                (format!(r#"{recipient} {constrain} "json" {message}"#), "")
            }
            Syntax::Xml => (text(format!("\n<function={name}>\n")), "</function>\n"),
            Syntax::Gemma => (text(format!("call:{name}{{")), "}"),
            Syntax::Olmo => (text(format!("{name}(")), ")"),
        };
        let schema = Schema::new(parameters);
        let arguments = match (self.syntax, schema.members()) {
            (Syntax::Xml | Syntax::Gemma | Syntax::Olmo, Ok(Some(members))) => self.members(members, 0)?,
            (Syntax::Xml | Syntax::Gemma | Syntax::Olmo, Ok(None)) => self.any_members()?,
            (Syntax::Xml | Syntax::Gemma | Syntax::Olmo, Err(keyword)) => {
                let place = "at the top of its parameters, in this model's form of calls";
                return Err(refuse(format!("can't be enforced: {name} has such a use of {keyword:.100} {place}")));
            }
            (_, members) => self.json(&as_arguments(parameters, matches!(members, Ok(Some(_)))))?,
        };
        Ok(format!("{before} {arguments} {}", literal(after)))
    }

    fn separator(&self) -> &'static str {
        match self.syntax {
            Syntax::Gemma => r#"",""#,
            Syntax::Olmo => r#"", ""#,
            _ => "",
        }
    }

    /// The members in their order, less any that aren't required.
    fn members(&mut self, mut members: Vec<Member>, depth: usize) -> Result<String> {
        if self.syntax == Syntax::Gemma {
            // Its template sorts them, so that is the order that the model knows.
            members.sort_by_key(|member| member.name.to_lowercase());
        }
        let mut written = Vec::new();
        for Member { name, schema, is_required } in members {
            written.push((self.member(name, schema, depth)?, is_required));
        }
        if written.len() > 1 && self.syntax != Syntax::Xml && !written[0].1 {
            // Any may be the first, which has no separator, so each is needed several times.
            written.iter_mut().for_each(|(member, _)| *member = self.new_rule(member));
        }
        let separator = self.separator();
        let after = |place: usize| -> String {
            let each = |(member, is_required): &(String, bool)| {
                format!(" ({separator} {member}){}", if *is_required { "" } else { "?" })
            };
            written[place..].iter().map(each).collect()
        };
        if self.syntax == Syntax::Xml {
            return Ok(after(0));
        }
        let first_required = written.iter().position(|&(_, is_required)| is_required);
        let firsts = 0..first_required.map_or(written.len(), |place| place + 1);
        let mut lists: Vec<String> = firsts.map(|place| written[place].0.clone() + &after(place + 1)).collect();
        lists.extend(first_required.is_none().then(|| literal("")));
        self.counted(format!("({})", lists.join(" | ")))
    }

    fn member(&mut self, name: &str, schema: Schema, depth: usize) -> Result<String> {
        let key = if !name.is_empty() && name.chars().all(is_in_bare_key) { name.into() } else { quote(name) };
        let (before, value) = match self.syntax {
            Syntax::Gemma => (format!("{key}:"), self.gemma_value(schema, depth)?),
            Syntax::Olmo => (format!("{key}="), self.value(schema)?),
            _ if name.contains('>') => return Err(refuse("can't be enforced: a name in properties has a >".into())),
            _ => (format!("<parameter={name}>\n"), self.xml_value(schema)? + r#" "\n""#),
        };
        Ok(format!("{} {value}", literal(&before)))
    }

    fn any_members(&mut self) -> Result<String> {
        let member = match self.syntax {
            Syntax::Gemma => {
                let (string, scalar) =
                    (self.gemma_string(), self.json(&json!({"type": ["number", "boolean", "null"]}))?);
                let list = r#""[" (any_value ("," any_value)*)? "]""#;
                self.rule("any_value", format!(r#"{string} | {scalar} | {list} | "{{" any_members "}}""#));
                format!(r#"{ANY_KEY} ":" any_value"#)
            }
            Syntax::Olmo => format!(r#"{ANY_KEY} "=" {}"#, self.json(&json!({}))?),
            _ => format!(r#""<parameter=" {ANY_KEY} ">\n" {} "\n""#, self.text_and("value", END_OF_PARAMETER)),
        };
        Ok(self.rule("any_members", format!("({member} ({} {member})*)?", self.separator())))
    }

    /// A value with its end tag. A string with limits keeps JSON's quotes, so that they can be enforced.
    fn xml_value(&mut self, schema: Schema) -> Result<String> {
        let end = |text: &str| literal(&format!("{text}\n{END_OF_PARAMETER}"));
        let Some(strings) = schema.strings() else { return Ok(format!("{} {}", self.value(schema)?, end(""))) };
        let Some(choices) = strings.choices else { return Ok(self.text_and("value", END_OF_PARAMETER)) };
        let choices: Vec<_> = choices.into_iter().chain(strings.is_nullable.then_some("null")).map(end).collect();
        self.counted(format!("({})", choices.join(" | ")))
    }

    fn gemma_value(&mut self, schema: Schema, depth: usize) -> Result<String> {
        let may_nest = depth < MAX_GEMMA_DEPTH;
        let mut forms = Vec::new();
        if let Some(strings) = schema.strings() {
            let quote = self.marker(GEMMA_QUOTE);
            match strings.choices {
                Some(choices) => forms.extend(choices.iter().map(|text| format!("{quote} {} {quote}", literal(text)))),
                None => forms.push(self.gemma_string()),
            }
            forms.extend(strings.is_nullable.then(|| literal("null")));
        } else if let Some(branches) = schema.branches().filter(|_| may_nest) {
            forms = branches.into_iter().map(|branch| self.gemma_value(branch, depth + 1)).collect::<Result<_>>()?;
        } else if let Some(items) = schema.items().filter(|_| may_nest) {
            let item = self.gemma_value(items, depth + 1)?;
            let item = self.new_rule(&item);
            forms.push(format!(r#""[" ({item} ("," {item})*)? "]""#));
        } else if let (true, Ok(members)) = (may_nest && schema.part["type"] == "object", schema.members()) {
            let members = match members {
                Some(members) => self.members(members, depth + 1)?,
                None => self.any_members()?,
            };
            forms.push(format!(r#""{{" {members} "}}""#));
        } else {
            return self.value(schema);
        }
        self.counted(format!("({})", forms.join(" | ")))
    }

    fn gemma_string(&mut self) -> String {
        format!("{} {}", self.marker(GEMMA_QUOTE), self.text_and("string", GEMMA_QUOTE))
    }

    fn value(&mut self, schema: Schema) -> Result<String> {
        let problem = "can't be enforced: in this model's form of calls, a $ref must point into $defs or definitions";
        self.json(&schema.detached().ok_or_else(|| refuse(problem.into()))?)
    }

    fn json(&mut self, schema: &Value) -> Result<String> {
        self.counted(Constraint::lark_of_schema(schema)?)
    }

    fn counted(&mut self, expression: String) -> Result<String> {
        self.json_bytes += expression.len();
        if self.json_bytes > MAX_BYTES {
            return Err(refuse(format!("is too large: its grammar has more than {MAX_BYTES} bytes")));
        }
        Ok(expression)
    }

    fn special_token(&self, marker: &str) -> Option<u32> {
        self.tokenizer.token_id(marker).filter(|&token| self.tokenizer.output_bytes(token).is_empty())
    }

    fn marker(&self, marker: &str) -> String {
        self.special_token(marker).map_or_else(|| literal(marker), |token| format!("<[{token}]>"))
    }

    /// Any text up to the first `marker`, and the marker.
    fn text_and(&mut self, name: &str, marker: &str) -> String {
        if self.special_token(marker).is_some() {
            return format!("{} {}", self.rule(&name.to_uppercase(), without(marker)), self.marker(marker));
        }
        self.rule(&format!("{name}[lazy]"), format!("{ANY_TEXT} {}", literal(marker)));
        name.into()
    }

    /// Adds a rule unless it is there, and returns its name.
    fn rule(&mut self, name: &str, expression: String) -> String {
        let rule = format!("{name}: {expression}");
        if !self.rules.contains(&rule) {
            self.rules.push(rule);
        }
        name.into()
    }

    fn new_rule(&mut self, expression: &str) -> String {
        let name = format!("part{}", self.rules.len());
        self.rules.push(format!("{name}: {expression}"));
        name
    }
}

/// A terminal for any text that doesn't hold `marker`.
fn without(marker: &str) -> String {
    format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", literal(marker))
}

/// Arguments are an object, and a function takes none that it doesn't list.
fn as_arguments(parameters: &Value, lists_members: bool) -> Value {
    let mut schema = parameters.clone();
    if let Some(keywords) = schema.as_object_mut().filter(|keywords| !keywords.contains_key("$ref")) {
        keywords.entry("type").or_insert("object".into());
        if lists_members {
            keywords.entry("additionalProperties").or_insert(false.into());
        }
    }
    schema
}

fn refuse(problem: String) -> Error {
    Error::Parameter { name: "tools", problem }
}
