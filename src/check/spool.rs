//! Values that wait in a temporary file, so that memory doesn't grow with their text.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Values are written to the file once this much has gathered.
const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Spool {
    file: File,
    /// The file's length.
    written: u64,
    /// The values that follow it.
    buffer: String,
}

/// Where a value is in its spool.
#[derive(Clone, Copy)]
pub(super) struct Place {
    start: u64,
    bytes: usize,
}

impl Spool {
    pub fn new() -> Result<Self> {
        Ok(Self { file: tempfile::tempfile().map_err(failed)?, written: 0, buffer: String::new() })
    }

    pub fn push_text(&mut self, text: &str) -> Result<Place> {
        let start = self.written + self.buffer.len() as u64;
        self.buffer += text;
        if self.buffer.len() >= BUFFER_BYTES {
            let full = std::mem::take(&mut self.buffer);
            self.file.seek(SeekFrom::End(0)).and_then(|_| self.file.write_all(full.as_bytes())).map_err(failed)?;
            self.written += full.len() as u64;
        }
        Ok(Place { start, bytes: text.len() })
    }

    pub fn push(&mut self, value: &impl Serialize) -> Result<Place> {
        self.push_text(&serde_json::to_string(value).map_err(failed)?)
    }

    pub fn text(&self, place: Place) -> Result<String> {
        if let Some(start) = place.start.checked_sub(self.written) {
            return Ok(self.buffer[start as usize..][..place.bytes].into());
        }
        let (mut file, mut bytes) = (&self.file, vec![0; place.bytes]);
        file.seek(SeekFrom::Start(place.start)).and_then(|_| file.read_exact(&mut bytes)).map_err(failed)?;
        String::from_utf8(bytes).map_err(|error| failed(io::Error::other(error)))
    }

    pub fn get<T: DeserializeOwned>(&self, place: Place) -> Result<T> {
        serde_json::from_str(&self.text(place)?).map_err(failed)
    }
}

fn failed(error: impl Into<io::Error>) -> Error {
    Error::Request(format!("can't use a temporary file: {}", error.into()))
}
