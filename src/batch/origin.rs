//! What a record carries over from its entry of the input.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::request::{Member, json};

/// Which prompt an output belongs to. The user's values are kept as they were written.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    /// The prompt's place in the input, from 0.
    #[serde(default)]
    pub index: usize,
    /// The input's own `id`.
    #[serde(default, deserialize_with = "even_null", skip_serializing_if = "Option::is_none")]
    pub id: Option<Box<RawValue>>,
    /// The input's own `custom_id`.
    #[serde(default, deserialize_with = "even_null", skip_serializing_if = "Option::is_none")]
    pub custom_id: Option<Box<RawValue>>,
    /// An object of the input's other keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra: Option<Box<RawValue>>,
}

impl Origin {
    /// Its `id`, or else its `custom_id`, as text. A sheet's cell `7` and the number 7 so name the same prompt.
    pub fn name(&self) -> Option<String> {
        let text = |id: &RawValue| serde_json::from_str::<Option<String>>(id.get()).unwrap_or(Some(id.get().into()));
        [&self.id, &self.custom_id].into_iter().flatten().filter_map(|id| text(id)).find(|name| !name.is_empty())
    }

    pub(super) fn has_ids_of(&self, other: &Self) -> bool {
        is_same(self.id.as_deref(), other.id.as_deref())
            && is_same(self.custom_id.as_deref(), other.custom_id.as_deref())
    }

    pub(super) fn has_extra_of(&self, other: &Self) -> bool {
        is_same(self.extra.as_deref(), other.extra.as_deref())
    }
}

/// A value on one line, as a record must be.
pub(super) fn one_line(value: &RawValue) -> Box<RawValue> {
    RawValue::from_string(json::compact(value.get())).expect("JSON stays JSON without its spaces")
}

/// The object of these members; `None` if there are none.
pub(super) fn object(members: &[Member]) -> Option<Box<RawValue>> {
    if members.is_empty() {
        return None;
    }
    let mut text = Vec::new();
    let pairs = members.iter().map(|(key, value)| (key, one_line(value)));
    serde_json::Serializer::new(&mut text).collect_map(pairs).expect("writing to memory can't fail");
    Some(serde_json::from_slice(&text).expect("it was just written"))
}

/// Whether two values differ at most in how their text is escaped. Parsing would round a long number.
fn is_same(a: Option<&RawValue>, b: Option<&RawValue>) -> bool {
    let (a, b) = (a.map(RawValue::get), b.map(RawValue::get));
    let parsed = |text: Option<&str>| serde_json::from_str::<Value>(text?).ok().filter(|value| !value.is_number());
    a == b || parsed(a).is_some_and(|a| Some(a) == parsed(b))
}

fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Box::deserialize(deserializer).map(Some)
}
