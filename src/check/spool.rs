//! Values that wait in a temporary file, so that memory doesn't grow with their text.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

pub(super) struct Spool(File);

/// Where a value is in its spool.
#[derive(Clone, Copy)]
pub(super) struct Place {
    start: u64,
    bytes: usize,
}

impl Spool {
    pub fn new() -> Result<Self> {
        tempfile::tempfile().map(Self).map_err(failed)
    }

    pub fn push_text(&mut self, text: &str) -> Result<Place> {
        let start = self.0.seek(SeekFrom::End(0)).map_err(failed)?;
        self.0.write_all(text.as_bytes()).map_err(failed)?;
        Ok(Place { start, bytes: text.len() })
    }

    pub fn push(&mut self, value: &impl Serialize) -> Result<Place> {
        self.push_text(&serde_json::to_string(value).map_err(failed)?)
    }

    pub fn text(&self, place: Place) -> Result<String> {
        let mut bytes = vec![0; place.bytes];
        (&self.0).seek(SeekFrom::Start(place.start)).and_then(|_| (&self.0).read_exact(&mut bytes)).map_err(failed)?;
        String::from_utf8(bytes).map_err(|error| failed(io::Error::other(error)))
    }

    pub fn get<T: DeserializeOwned>(&self, place: Place) -> Result<T> {
        serde_json::from_str(&self.text(place)?).map_err(failed)
    }
}

fn failed(error: impl Into<io::Error>) -> Error {
    Error::Request(format!("can't use a temporary file: {}", error.into()))
}
