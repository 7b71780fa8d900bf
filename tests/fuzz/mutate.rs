//! Seeded changes to a valid input: of its JSON structure, or of its bytes.

use samebits::device::cases::Random;
use serde_json::Value;

/// Boundary numbers and wrong types, as text, since `Value` can't hold all of them.
const ODD_VALUES: &str = r#"0 1 -1 2 3 -0.0 0.5 1.0000001 127 128 256 258 259 16777215 16777216 2147483648 4294967295
    4294967296 9223372036854775807 -9223372036854775808 18446744073709551615 18446744073709551616 1e-30 1e30 1e39 1e308
    -1e308 5e-324 1e999 NaN null true false "" "0" "é" "\u0000" "\ud800" "../x" "/" "<|im_end|>" [] [[]] [0] [-1] [null]
    [""] {} {"":{}} {"0":1e38} {"4294967295":1}"#;
const ODD_BYTES: [&[u8]; 8] = [b"\n", b"\r\n", b"\0", b"\xff", b"\xef\xbb\xbf", b"\"", b"\\", b"\n\ndata: "];
/// Stands for text that is put in once the JSON has been written.
const HOLE: &str = "\u{e000}";

pub struct Mutator(Random);

impl Mutator {
    pub fn new(name: &str) -> Self {
        Self(Random::named(name))
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.0.below(items.len())]
    }

    /// `json` after one to three changes. Most results are still JSON, and so get past the first check.
    pub fn mutate(&mut self, json: &Value) -> Vec<u8> {
        let mut bytes = json.to_string().into_bytes();
        for _ in 0..*self.pick(&[1, 1, 1, 2, 3]) {
            match serde_json::from_slice(&bytes) {
                Ok(json) if self.0.below(8) > 0 => bytes = self.change_structure(json).into(),
                _ => self.change_bytes(&mut bytes),
            }
        }
        bytes
    }

    fn change_structure(&mut self, mut json: Value) -> String {
        let odd = self.pick(&ODD_VALUES.split_whitespace().collect::<Vec<_>>()).to_string();
        let other = self.node(&mut json).to_string();
        let node = self.node(&mut json);
        let text = match (self.0.below(12), node.take()) {
            (0..=2, Value::Object(mut map)) if !map.is_empty() => {
                let key = self.pick(&map.keys().collect::<Vec<_>>()).to_string();
                if self.0.below(3) == 0 {
                    format!("{{{}:{odd},{}", Value::from(key), &Value::from(map).to_string()[1..])
                } else {
                    map.shift_remove(&key);
                    Value::from(map).to_string()
                }
            }
            (0..=3, Value::Array(items)) => {
                items.iter().cycle().take(self.0.below(2 * items.len() + 1)).cloned().collect::<Value>().to_string()
            }
            (0..=3, Value::Number(number)) => (number.as_f64().unwrap() * self.pick(&[0.5, 2.0, -1.0])).to_string(),
            (0..=1, Value::String(text)) => Value::from(text.repeat(*self.pick(&[2, 100]))).to_string(),
            (4, _) => other,
            (5, old) => {
                let depth = *self.pick(&[1, 100, 1000]);
                format!("{}{old}{}", "[".repeat(depth), "]".repeat(depth))
            }
            _ => odd,
        };
        *node = HOLE.into();
        json.to_string().replace(&format!("\"{HOLE}\""), &text)
    }

    /// The end of a random walk from the root, so that a long list doesn't draw every change to itself.
    fn node<'a>(&mut self, json: &'a mut Value) -> &'a mut Value {
        let children = json.as_object().map(|map| map.len()).or(json.as_array().map(Vec::len)).unwrap_or(0);
        if children == 0 || self.0.below(6) == 0 {
            return json;
        }
        let index = self.0.below(children);
        self.node(match json {
            Value::Object(map) => map.values_mut().nth(index).unwrap(),
            list => &mut list[index],
        })
    }

    pub fn change_bytes(&mut self, bytes: &mut Vec<u8>) {
        let start = self.0.below(bytes.len() + 1);
        let end = bytes.len().min(start + 1 + self.0.below(8));
        match self.0.below(4) {
            0 => bytes.truncate(start),
            1 => drop(bytes.drain(start..end)),
            2 => drop(bytes.splice(start..start, self.pick(&ODD_BYTES).to_vec())),
            _ => bytes[start..end].iter_mut().take(1).for_each(|byte| *byte ^= 1 << self.0.below(8)),
        }
    }
}
