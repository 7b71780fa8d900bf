//! Reading a call's text from left to right.

use serde_json::Value;
use serde_json::value::RawValue;

use super::format::GEMMA_QUOTE;

const MAX_DEPTH: usize = 32;
/// The words for constants, in JSON and in Python.
const CONSTANTS: [(&str, &str); 3] = [("true", "True"), ("false", "False"), ("null", "None")];

/// The text that is left to read. After a method has returned `None`, its place means nothing.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    /// Moves past white space and `word`, if that comes next.
    pub fn skip(&mut self, word: &str) -> bool {
        self.0.trim_start().strip_prefix(word).map(|rest| self.0 = rest).is_some()
    }

    pub fn expect(&mut self, word: &str) -> Option<()> {
        self.skip(word).then_some(())
    }

    /// The text before `end`, which is passed too.
    pub fn until(&mut self, end: &str) -> Option<&'a str> {
        let text;
        (text, self.0) = self.0.split_once(end)?;
        Some(text)
    }

    /// The characters that `belongs` accepts, after any white space. There must be one.
    pub fn word(&mut self, belongs: fn(char) -> bool) -> Option<&'a str> {
        let (text, word) = (self.0.trim_start(), self.0.trim_start().split(|c| !belongs(c)).next()?);
        self.0 = &text[word.len()..];
        (!word.is_empty()).then_some(word)
    }

    /// A JSON object, list or string, as it is written.
    pub fn json(&mut self) -> Option<&'a str> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter::<&RawValue>();
        let value = values.next()?.ok()?;
        self.0 = &self.0[values.byte_offset()..];
        Some(value.get())
    }

    /// The JSON of a value that is written in JSON, in Python or as Gemma does. A number keeps its digits.
    pub fn literal(&mut self, depth: usize) -> Option<String> {
        if depth > MAX_DEPTH {
            return None;
        } else if self.skip("{") {
            return self.members(":", "}", depth + 1);
        } else if self.skip("[") {
            return Some(format!("[{}]", self.list("]", |cursor| cursor.literal(depth + 1))?));
        } else if self.has_string() {
            return self.string();
        }
        let word = self.word(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))?;
        let word = CONSTANTS.into_iter().find(|&(_, python)| python == word).map_or(word, |(json, _)| json);
        serde_json::from_str::<&RawValue>(word).ok().map(|_| word.into())
    }

    /// The JSON object of keys and values with `sign` between them, up to `end`. A key needs no quotes.
    pub fn members(&mut self, sign: &str, end: &str, depth: usize) -> Option<String> {
        let member = |cursor: &mut Self| {
            let key = if cursor.has_string() { cursor.string()? } else { quote(cursor.word(is_in_bare_key)?) };
            cursor.expect(sign)?;
            Some(format!("{key}: {}", cursor.literal(depth)?))
        };
        Some(format!("{{{}}}", self.list(end, member)?))
    }

    fn list(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Option<String>) -> Option<String> {
        let mut items = Vec::new();
        while !self.skip(end) {
            items.push(item(self)?);
            if !self.skip(",") {
                self.expect(end)?;
                break;
            }
        }
        Some(items.join(", "))
    }

    fn has_string(self) -> bool {
        ["\"", "'", GEMMA_QUOTE].iter().any(|quote| self.0.trim_start().starts_with(quote))
    }

    fn string(&mut self) -> Option<String> {
        if self.skip(GEMMA_QUOTE) {
            return self.until(GEMMA_QUOTE).map(quote);
        } else if !self.skip("'") {
            return self.json().map(String::from);
        }
        // Python's escapes are JSON's, but for the quotes.
        let (mut json, mut characters) = (String::from('"'), self.0.chars());
        loop {
            match characters.next()? {
                '\'' => break,
                '"' => json += "\\\"",
                '\\' => match characters.next()? {
                    '\'' => json.push('\''),
                    other => json.extend(['\\', other]),
                },
                other => json.push(other),
            }
        }
        self.0 = characters.as_str();
        Cursor(&(json + "\"")).json().map(String::from)
    }
}

pub(super) fn is_in_bare_key(character: char) -> bool {
    character.is_alphanumeric() || "_-.$".contains(character)
}

/// A JSON string.
pub(super) fn quote(text: &str) -> String {
    Value::from(text).to_string()
}
