//! The `tojson` filter as transformers defines it: Python's `json.dumps`, which keeps key order and escapes no markup.

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Error, ErrorKind, State};

const MAX_DEPTH: usize = 64;
const MAX_INDENT: usize = 64;

struct Writer<'a, 'render, 'env> {
    state: &'a State<'render, 'env>,
    ascii: bool,
    sorted: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
    out: String,
}

pub(super) fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(|flag| flag == Some(true));
    let (ascii, sorted) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    let mut writer = Writer { state, ascii, sorted, indent, comma, colon, out: String::new() };
    writer.value(value, 0)?;
    Ok(writer.out)
}

impl Writer<'_, '_, '_> {
    /// Output is paid for as it is written, since a small value can refer to its parts many times over.
    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(1 + text.len() as u64 / 64)?;
        self.out += text;
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.write("null"),
            ValueKind::Bool => self.write(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => self.write(&python_str(value)),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < MAX_DEPTH => self.container(value, depth),
            kind => Err(Error::new(ErrorKind::InvalidOperation, format!("tojson can't write this {kind}"))),
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ascii {
            return self.write(&quoted);
        }
        quoted.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => self.write(char::from(byte).encode_utf8(&mut [0])),
            _ => self.write(&format!("\\u{unit:04x}")),
        })
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.sorted {
            items = Box::new(items.collect::<std::collections::BTreeSet<_>>().into_iter());
        }
        self.write(if is_map { "{" } else { "[" })?;
        let mut empty = true;
        for item in items {
            if !std::mem::take(&mut empty) {
                self.write(&self.comma.clone())?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.to_string())?;
                self.write(&self.colon.clone())?;
            }
            self.value(&if is_map { value.get_item(&item)? } else { item }, depth + 1)?;
        }
        if !empty {
            self.new_line(depth)?;
        }
        self.write(if is_map { "}" } else { "]" })
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        self.indent.map_or(Ok(()), |indent| self.write(&format!("\n{}", " ".repeat(indent * depth))))
    }
}

/// A value as Python's `str` writes it, where that differs from the template engine's way.
pub(super) fn python_str(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(x) if value.is_number() && !value.is_integer() => python_float(x),
        _ => value.to_string(),
    }
}

/// Rust's `{:?}` changes to an exponent at the same sizes as Python, which also writes its sign and two digits.
fn python_float(x: f64) -> String {
    let text = format!("{x:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or_else(|| text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}
