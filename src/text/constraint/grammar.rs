//! From a form to a grammar in llguidance's Lark, and on to its matcher.
//!
//! What is written here decides tokens, and stored receipts must keep verifying.

use std::fmt::Display;
use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::SimpleVob;
use llguidance::{JsonCompileOptions, Matcher, regex_to_lark};
use serde_json::{Value, json};

use super::{Form, Trie, gbnf, numbers, refuse};
use crate::{Error, Result};

/// Between two parts of JSON. Without a bound, a small model can write white space for ever.
const JSON_SPACE: &str = r"[ \t\n]{1,40}";
/// The compiler follows each reference by recursion, so the number of them is limited, and it has a large stack.
const MAX_REFERENCES: usize = 1000;
const COMPILER_STACK: usize = 64 << 20;

/// A grammar's matcher before its first token.
pub(super) struct Compiled {
    pub trie: Arc<Trie>,
    pub matcher: Matcher,
    /// The tokens that can come first.
    pub first: SimpleVob,
}

impl Compiled {
    pub fn new(form: &Form, trie: &Arc<Trie>) -> Result<Self> {
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK);
            let compiling = compiler.spawn_scoped(scope, || Self::compile(form, trie)).map_err(unenforceable)?;
            compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn compile(form: &Form, trie: &Arc<Trie>) -> Result<Self> {
        let lark = match form {
            Form::Grammar(grammar) => as_lark(grammar)?,
            _ => format!("start: {}", expression(form)?),
        };
        let references = lark.matches("\"$ref\"").count() + lark.lines().filter(|line| line.contains(':')).count();
        if references > MAX_REFERENCES {
            return Err(refuse(format_args!("is too large: it has more than {MAX_REFERENCES} rules and uses of $ref")));
        }
        let parser = trie.factory.create_parser(TopLevelGrammar::from_lark(lark));
        // The cause is at the end of the chain, below the keyword that it is about.
        let mut matcher = Matcher::new(Ok(parser.map_err(|error| unenforceable(format_args!("{error:#}")))?));
        if let Some(warning) = matcher.grammar_warnings().first() {
            return Err(unenforceable(warning));
        }
        let first = matcher.compute_mask_or_eos().map_err(unenforceable)?;
        Ok(Self { trie: trie.clone(), matcher, first })
    }
}

/// A plain clone would share its lexer. Whether a limit is reached would then depend on the other requests.
impl Clone for Compiled {
    fn clone(&self) -> Self {
        Self { trie: self.trie.clone(), matcher: self.matcher.deep_clone(), first: self.first.clone() }
    }
}

/// The right side of a Lark rule.
pub(super) fn expression(form: &Form) -> Result<String> {
    Ok(match form {
        Form::Json(schema) => of_schema(schema)?,
        Form::JsonObject => of_schema(&json!({"type": "object"}))?,
        // As one expression, since the parser can follow only 2,000 strings at once.
        Form::Choice(texts) => {
            format!("/(?:{})/", texts.iter().map(|text| escaped(text)).collect::<Vec<_>>().join("|"))
        }
        Form::Regex(regex) => format!("/(?:{})/", regex_to_lark(regex, "dw")),
        Form::Grammar(grammar) => format!("%lark {{\n{}\n}}", as_lark(grammar)?),
    })
}

pub(super) fn of_schema(schema: &Value) -> Result<String> {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err(refuse("must have a schema that is an object or true")),
    };
    numbers::mend(&mut schema)?;
    // These replace any options in the schema, which could turn keywords off.
    JsonCompileOptions { whitespace_pattern: Some(JSON_SPACE.into()), ..JsonCompileOptions::default() }
        .apply_to(&mut schema);
    Ok(format!("%json {schema}"))
}

/// A Lark string.
pub(in crate::text) fn literal(text: &str) -> String {
    json!(text).to_string().replace('\x7f', r"\u007f")
}

/// An expression for this text alone, which can stand between Lark's slashes.
fn escaped(text: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || c == ' ' || c == '_';
    text.chars().map(|c| if is_plain(c) { c.into() } else { format!(r"\x{{{:x}}}", u32::from(c)) }).collect()
}

fn as_lark(grammar: &str) -> Result<String> {
    if gbnf::is_gbnf(grammar) { gbnf::to_lark(grammar).map_err(unenforceable) } else { Ok(grammar.into()) }
}

/// One line of llguidance's error, without the listing that follows it and its advice on options that we don't offer.
pub(super) fn unenforceable(error: impl Display) -> Error {
    let error = error.to_string();
    let is_listing =
        |line: &str| line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok());
    let lines = error.lines().take_while(|line| !is_listing(line) && !line.starts_with('<')).map(str::trim);
    let problem = lines.collect::<Vec<_>>().join(" ");
    let problem = problem.split(". Enable '").next().unwrap_or_default();
    refuse(format_args!("can't be enforced: {problem:.400}"))
}
