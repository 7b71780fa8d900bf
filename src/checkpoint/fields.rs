//! Typed reading of the JSON files of a checkpoint, with errors that name the file and the field.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// The largest size that a config may state. Below it, no product of two sizes overflows.
const MAX_SIZE: usize = (1 << 24) - 1;

/// A JSON object in which `null` counts as absent.
#[derive(Clone, Debug)]
pub(crate) struct Fields {
    file: &'static str,
    map: Map<String, Value>,
}

impl Fields {
    pub fn parse(file: &'static str, text: &str) -> Result<Self> {
        let map = serde_json::from_str(text).map_err(|error| Error::Model(format!("{file} is damaged: {error}")))?;
        Ok(Self { file, map })
    }

    pub fn new(file: &'static str, map: Map<String, Value>) -> Self {
        Self { file, map }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error::Model(format!("{}: {problem}", self.file))
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.map.get(key).filter(|value| !value.is_null())
    }

    /// Whether the key is written at all, if only as `null`.
    pub fn mentions(&self, key: &str) -> bool {
        self.map.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.map.keys().map(String::as_str).filter(|key| self.value(key).is_some())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |value| T::deserialize(value).map_err(|error| self.error(format_args!("{key}: {error}")));
        self.value(key).map(read).transpose()
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key)?.filter(|map: &Map<_, _>| !map.is_empty()).map(|map| Self { file: self.file, map }))
    }

    /// A count of at least 1. Without a default it is required.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.get(key)?.or(default) {
            Some(size @ 1..=MAX_SIZE) => Ok(size),
            Some(size) => Err(self.error(format_args!("{key} must be from 1 to {MAX_SIZE}, not {size}"))),
            None => Err(self.error(format_args!("{key} is missing"))),
        }
    }

    /// A positive number of ordinary magnitude. Without a default it is required.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        match self.get(key)?.or(default) {
            Some(value) if (1e-30..=1e30).contains(&value) => Ok(value),
            Some(value) => Err(self.error(format_args!("{key} must be from 1e-30 to 1e30, not {value:?}"))),
            None => Err(self.error(format_args!("{key} is missing"))),
        }
    }

    /// Refuses the key unless it is absent or has the one supported value.
    pub fn only(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let same = |value: &Value| *value == supported || value.as_f64().is_some_and(|x| supported.as_f64() == Some(x));
        match self.value(key) {
            Some(value) if !same(value) => {
                Err(self.error(format_args!("{key} = {value} is not supported; only {supported} is")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses the key unless it is absent or one of these names.
    pub fn one_of(&self, key: &str, supported: &[&str]) -> Result<()> {
        match self.get::<String>(key)? {
            Some(name) if !supported.contains(&name.as_str()) => {
                Err(self.error(format_args!("{key} = {name:?} is not supported; these are: {}", supported.join(", "))))
            }
            _ => Ok(()),
        }
    }

    /// A copy in which each absent key has the value of its alias.
    pub fn with_aliases(&self, aliases: &[(&str, &str)]) -> Self {
        let mut copy = self.clone();
        for &(key, alias) in aliases {
            if let (None, Some(value)) = (self.value(key), self.value(alias)) {
                copy.map.insert(key.into(), value.clone());
            }
        }
        copy
    }

    /// A copy in which each key that isn't written has its value in the object `defaults`.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut map = if let Value::Object(map) = defaults { map } else { Map::new() };
        map.extend(self.map.clone());
        Self { file: self.file, map }
    }

    /// A copy that lacks these keys.
    pub fn without(&self, keys: &[&str]) -> Self {
        let mut copy = self.clone();
        copy.map.retain(|key, _| !keys.contains(&key.as_str()));
        copy
    }

    /// A token id or a list of them.
    pub fn token_ids(&self, key: &str) -> Result<Option<Vec<u32>>> {
        if self.value(key).is_some_and(Value::is_array) { self.get(key) } else { Ok(self.get(key)?.map(|id| vec![id])) }
    }
}
