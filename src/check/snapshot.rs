//! A file of answers, by case.

use std::collections::HashMap;

use serde::Deserialize;

use super::Case;
use super::answer::Stored;
use super::key::{Ids, Key, Keys};
use super::spool::{Place, Spool};
use crate::batch::{Entry, Origin};
use crate::request::json::{self, MAX_VALUES};
use crate::{Error, Result};

/// Receipts as `generate --json` writes them, or a server's answers as a check of it does.
pub struct Snapshot {
    pub(super) spool: Spool,
    /// Each case's line in the file, and its place in the spool.
    stored: Vec<(usize, Place)>,
    /// The index of each case that hasn't been taken.
    untaken: HashMap<Key, usize>,
    keys: Keys,
    /// The prompts that failed, and so have no answer.
    failures: Vec<Place>,
}

/// A case's line, which prompt it answers, and its answer.
type Found = (usize, Origin, Stored);

#[derive(Deserialize)]
struct Failure {
    error: String,
}

impl Snapshot {
    /// An empty snapshot.
    pub fn new() -> Result<Self> {
        let (stored, untaken, keys, failures) = Default::default();
        Ok(Self { spool: Spool::new()?, stored, untaken, keys, failures })
    }

    /// Adds the record that starts on this line. Anything else is an error, and so is a duplicate id.
    pub fn push(&mut self, line: usize, entry: Entry) -> Result<()> {
        let at_line = |error| Error::Request(format!("line {line}: {error}"));
        let record = match entry {
            Entry::Json(text) | Entry::Text(text) if text.contains('\n') => json::compact(&text),
            Entry::Json(text) | Entry::Text(text) => text,
            Entry::Unreadable(cause) => return Err(at_line(Error::Request(cause))),
        };
        json::check_size(record.as_bytes(), 4 * MAX_VALUES).map_err(|refusal| at_line(refusal.into()))?;
        let origin = Ids::read(&record).into_answer_origin();
        match Stored::parse(&record) {
            Ok(stored) => {
                let (prompt, sample) = stored.prompt_and_sample();
                self.untaken.insert(self.keys.next(line, &origin, prompt, sample)?, self.stored.len());
                self.stored.push((line, self.spool.push_text(&record)?));
            }
            Err(error) => {
                let failure = serde_json::from_str(&record).ok().filter(|_| record.starts_with(r#"{"index":"#));
                let Failure { error } = failure.ok_or_else(|| at_line(error))?;
                self.failures.push(self.spool.push(&Case::new(line, &origin, None, 0).failing(error))?);
            }
        }
        Ok(())
    }

    /// Whether it has no record.
    pub fn is_empty(&self) -> bool {
        self.stored.is_empty() && self.failures.is_empty()
    }

    /// The answer of a case, and where its line is.
    pub(super) fn take(&mut self, key: Key) -> Result<Option<(Place, Stored)>> {
        let Some(index) = self.untaken.remove(&key) else { return Ok(None) };
        let (_, place) = self.stored[index];
        Ok(Some((place, Stored::parse(&self.spool.text(place)?)?)))
    }

    pub(super) fn cases(&self) -> impl Iterator<Item = Result<Found>> {
        (0..self.stored.len()).map(|index| self.case(index))
    }

    /// The indices of the cases that were never taken, in order.
    pub(super) fn untaken(&self) -> Vec<usize> {
        let mut indices: Vec<usize> = self.untaken.values().copied().collect();
        indices.sort_unstable();
        indices
    }

    pub(super) fn case(&self, index: usize) -> Result<Found> {
        let (line, place) = self.stored[index];
        let record = self.spool.text(place)?;
        Ok((line, Ids::read(&record).into_answer_origin(), Stored::parse(&record)?))
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = Result<Case>> {
        self.failures.iter().map(|&place| self.spool.get(place))
    }
}
