//! Saving a page without losing anything else.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::replace::replace_file;

/// Enough of a file to hold a byte-order mark, blank lines and the opening of a page.
const OPENING_BYTES: u64 = 256;

/// A place for a page: a new or empty file, an older page, or a device such as `/dev/stdout`.
#[derive(Clone, Debug)]
pub struct PageFile(PathBuf, Kind);

#[derive(Clone, Copy, Debug)]
struct Kind {
    name: &'static str,
    /// How a file of this kind can begin, in lower case.
    openings: &'static [&'static str],
}

impl PageFile {
    /// Checks the place, so that no work is done for a page that can't be saved. A file of another kind is refused.
    pub fn new(path: impl Into<PathBuf>) -> io::Result<Self> {
        Self(path.into(), Kind { name: "an HTML page", openings: &["<!doctype html", "<html"] }).checked()
    }

    /// The same for a report in JUnit's XML.
    pub fn junit(path: impl Into<PathBuf>) -> io::Result<Self> {
        Self(path.into(), Kind { name: "a JUnit report", openings: &["<testsuite"] }).checked()
    }

    fn checked(self) -> io::Result<Self> {
        self.check().map_err(|error| self.explain(&error))?;
        Ok(self)
    }

    /// Saves a page in one step, so that a failure leaves the old one whole.
    pub fn write(&self, html: &str) -> io::Result<()> {
        self.write_with(|file| file.write_all(html.as_bytes()))
    }

    /// The same for what `write` writes.
    pub fn write_with(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        // The work may have taken long enough for another file to appear.
        self.check().and_then(|()| self.replace(write)).map_err(|error| self.explain(&error))
    }

    fn check(&self) -> io::Result<()> {
        let has_folder = std::path::absolute(&self.0)?.parent().is_some_and(Path::is_dir);
        if !has_folder || self.0.is_dir() {
            return Err(io::Error::new(io::ErrorKind::NotFound, "it must be a file in a folder that exists"));
        }
        if self.0.is_file() && !self.is_empty_or_page()? {
            let problem = format!("it is not {}, so it is left as it is", self.1.name);
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, problem));
        }
        Ok(())
    }

    fn is_empty_or_page(&self) -> io::Result<bool> {
        let mut opening = Vec::new();
        File::open(&self.0)?.take(OPENING_BYTES).read_to_end(&mut opening)?;
        let text = String::from_utf8_lossy(&opening).trim_start_matches('\u{feff}').trim_start().to_lowercase();
        let declared = text.strip_prefix("<?xml").and_then(|rest| rest.split_once("?>"));
        let text = declared.map_or(&*text, |(_, rest)| rest.trim_start());
        Ok(opening.is_empty() || self.1.openings.iter().any(|opening| text.starts_with(opening)))
    }

    fn replace(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        // A device is written to and never replaced.
        if self.0.exists() && !self.0.is_file() {
            return write(&mut File::create(&self.0)?);
        }
        replace_file(&self.0, write)
    }

    fn explain(&self, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("can't write {}: {error}", self.0.display()))
    }
}
