//! The outline of a tool's JSON schema, for the syntaxes that don't write arguments as JSON.
//!
//! Only plain schemas are told apart here. A value with any other is written as JSON, which the grammar library holds
//! to every keyword.

use serde_json::{Map, Value};

/// Keywords that say nothing of which values fit.
const ANNOTATIONS: [&str; 11] = [
    "$comment",
    "$defs",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "readOnly",
    "title",
    "writeOnly",
];
const OBJECT_KEYWORDS: [&str; 4] = ["type", "properties", "required", "additionalProperties"];
/// A grammar grows with the square of an object's optional members.
const MAX_MEMBERS: usize = 128;
// References can lead to one part many times over, so a plain part is small.
const MAX_REFERENCES_IN_A_ROW: usize = 8;
const MAX_KEYWORDS: usize = 64;
const MAX_BRANCHES: usize = 16;
const MAX_CHOICES: usize = 1024;

/// A part of a schema, with the whole that its references point into.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a> {
    pub part: &'a Value,
    pub root: &'a Value,
}

/// A property of an object.
pub(super) struct Member<'a> {
    pub name: &'a str,
    pub schema: Schema<'a>,
    pub is_required: bool,
}

/// A schema of nothing but strings, with no limit on their length or form.
pub(super) struct Strings<'a> {
    /// The strings that fit; `None` if all do.
    pub choices: Option<Vec<&'a str>>,
    pub is_nullable: bool,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { part: root, root }.at(root)
    }

    /// Another part, or what it refers to if it says nothing else.
    fn at(self, part: &'a Value) -> Self {
        let follow = |schema: &Self| {
            let pointer = schema.part["$ref"].as_str()?.strip_prefix('#')?;
            let part = self.root.pointer(pointer).filter(|_| schema.keyword_beside(&["$ref"]).is_none())?;
            Some(Self { part, ..self })
        };
        let first = Self { part, ..self };
        std::iter::successors(Some(first), follow).take(MAX_REFERENCES_IN_A_ROW).last().unwrap_or(first)
    }

    /// The first keyword that matters and isn't one of `known`.
    fn keyword_beside(self, known: &[&str]) -> Option<&'a str> {
        let keywords = || self.part.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        let matters = |word: &&str| !known.contains(word) && !ANNOTATIONS.contains(word) && !word.starts_with("x-");
        keywords().nth(MAX_KEYWORDS).or_else(|| keywords().find(matters))
    }

    pub fn property(self, name: &str) -> Option<Self> {
        Some(self.at(self.part["properties"].get(name)?))
    }

    /// The members of a plain object, or `None` if it may have any. The error is the keyword that makes it not plain.
    pub fn members(self) -> Result<Option<Vec<Member<'a>>>, &'a str> {
        self.keyword_beside(&OBJECT_KEYWORDS).map_or(Ok(()), Err)?;
        if self.part.get("type").is_some_and(|kind| kind != "object") {
            return Err("type");
        }
        let properties = self.part["properties"].as_object();
        if properties.map_or(0, Map::len) > MAX_MEMBERS {
            return Err("properties");
        }
        let required = self.part["required"].as_array().map_or(&[][..], Vec::as_slice);
        if required.len() > MAX_MEMBERS
            || !required.iter().all(|name| name.as_str().and_then(|name| properties?.get(name)).is_some())
        {
            return Err("required");
        }
        let member = |(name, part): (&'a String, &'a Value)| Member {
            name,
            schema: self.at(part),
            is_required: required.iter().any(|required| required == name),
        };
        match (properties, &self.part["additionalProperties"]) {
            (Some(properties), others) if !properties.is_empty() || others.is_null() => {
                Ok(Some(properties.iter().map(member).collect()))
            }
            (_, Value::Bool(false)) => Ok(Some(Vec::new())),
            (_, others) if self.at(others).keyword_beside(&[]).is_none() => Ok(None),
            _ => Err("additionalProperties"),
        }
    }

    /// The schema of a plain list's items.
    pub fn items(self) -> Option<Self> {
        let is_plain = self.part["type"] == "array" && self.keyword_beside(&["type", "items"]).is_none();
        Some(self.at(self.part.get("items").filter(|items| is_plain && items.is_object())?))
    }

    /// The branches of a plain `anyOf`.
    pub fn branches(self) -> Option<Vec<Self>> {
        let branches = self.part["anyOf"].as_array().filter(|_| self.keyword_beside(&["anyOf"]).is_none())?;
        (1..=MAX_BRANCHES).contains(&branches.len()).then_some(())?;
        Some(branches.iter().map(|part| self.at(part)).collect())
    }

    fn types(self) -> Vec<&'a str> {
        match &self.part["type"] {
            Value::Array(types) => types.iter().filter_map(Value::as_str).collect(),
            one => one.as_str().into_iter().collect(),
        }
    }

    /// Whether it says that its values are strings, or strings and null.
    pub fn has_only_strings(self) -> bool {
        let is_textual = |schema: &Self| {
            let types = schema.types();
            !types.is_empty() && types.iter().all(|&kind| kind == "string" || kind == "null")
        };
        self.branches().unwrap_or_else(|| vec![self]).iter().all(is_textual)
    }

    pub fn strings(self) -> Option<Strings<'a>> {
        let mut strings = Strings { choices: Some(Vec::new()), is_nullable: false };
        for branch in self.branches().unwrap_or_else(|| vec![self]) {
            let types = branch.types();
            let allows = |kind| types.is_empty() || types.contains(&kind);
            let listed = match branch.part.get("const") {
                Some(one) if branch.keyword_beside(&["type", "const"]).is_none() => Some(std::slice::from_ref(one)),
                _ if branch.keyword_beside(&["type", "enum"]).is_some() => return None,
                _ => branch.part["enum"].as_array().map(Vec::as_slice),
            };
            if listed.map_or_else(|| !branch.has_only_strings(), |listed| listed.len() > MAX_CHOICES) {
                return None;
            }
            strings.is_nullable |= allows("null") && listed.is_none_or(|listed| listed.contains(&Value::Null));
            for value in listed.into_iter().flatten().filter(|value| !value.is_null()) {
                // A string that could be taken for a marker needs JSON's quotes.
                let text = value.as_str().filter(|text| allows("string") && !text.contains('<'))?;
                strings.choices.iter_mut().for_each(|choices| choices.push(text));
            }
            if listed.is_none() && allows("string") {
                strings.choices = None;
            }
        }
        Some(strings).filter(|strings| strings.choices.as_ref().is_none_or(|choices| !choices.is_empty()))
    }

    /// It as a schema of its own, with the definitions that it may refer to. `None` if it refers to anything else.
    pub fn detached(self) -> Option<Value> {
        let mut part = self.part.clone();
        if references(&part).next().is_some() {
            for name in ["$defs", "definitions"] {
                part.as_object_mut()?.extend(self.root.get(name).map(|definitions| (name.into(), definitions.clone())));
            }
        }
        let is_defined = |pointer: &str| pointer.starts_with("#/$defs/") || pointer.starts_with("#/definitions/");
        let is_whole = references(&part).all(is_defined);
        is_whole.then_some(part)
    }
}

fn references(schema: &Value) -> Box<dyn Iterator<Item = &str> + '_> {
    match schema {
        Value::Object(map) => Box::new(schema["$ref"].as_str().into_iter().chain(map.values().flat_map(references))),
        Value::Array(items) => Box::new(items.iter().flat_map(references)),
        _ => Box::new(std::iter::empty()),
    }
}
