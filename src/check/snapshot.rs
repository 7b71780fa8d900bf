//! A file of answers, by case.

use std::collections::HashMap;

use serde::Deserialize;

use super::Case;
use super::answer::Answer;
use super::key::{Key, Keys};
use super::spool::{Place, Spool};
use crate::batch::{Entry, Origin};
use crate::request::json::{self, MAX_VALUES};
use crate::{Error, Result};

/// Receipts as `generate --json` writes them, or a server's answers as a check of it does.
pub struct Snapshot {
    pub(super) spool: Spool,
    stored: Vec<Stored>,
    /// The index of each case that hasn't been taken.
    untaken: HashMap<Key, usize>,
    keys: Keys,
    /// The prompts that failed, and so have no answer.
    failures: Vec<Place>,
}

struct Stored {
    line: usize,
    place: Place,
}

/// A case's line, which prompt it answers, and its answer.
type Found = (usize, Origin, Answer);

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
        let origin = origin_of(&record);
        match (Answer::parse(&record), serde_json::from_str(&record)) {
            (Ok(answer), _) => {
                self.untaken.insert(self.keys.next(line, &origin, &answer.prompt, answer.sample)?, self.stored.len());
                self.stored.push(Stored { line, place: self.spool.push_text(&record)? });
            }
            (Err(_), Ok(Failure { error })) if record.starts_with(r#"{"index":"#) => {
                self.failures.push(self.spool.push(&Case::new(line, &origin, None, 0).failing(error))?);
            }
            (Err(error), _) => return Err(at_line(error)),
        }
        Ok(())
    }

    /// Whether it has no record.
    pub fn is_empty(&self) -> bool {
        self.stored.is_empty() && self.failures.is_empty()
    }

    /// The answer of a case, and where its line is.
    pub(super) fn take(&mut self, key: Key) -> Result<Option<(Place, Answer)>> {
        let Some(index) = self.untaken.remove(&key) else { return Ok(None) };
        let place = self.stored[index].place;
        Ok(Some((place, Answer::parse(&self.spool.text(place)?)?)))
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
        let Stored { line, place } = self.stored[index];
        let record = self.spool.text(place)?;
        Ok((line, origin_of(&record), Answer::parse(&record)?))
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = Result<Case>> {
        self.failures.iter().map(|&place| self.spool.get(place))
    }
}

fn origin_of(record: &str) -> Origin {
    /// A line of `serve --receipts`, whose `id` is its response's and names no prompt.
    #[derive(Deserialize)]
    struct Served {
        #[serde(rename = "system_fingerprint")]
        _fingerprint: String,
    }
    let is_served = serde_json::from_str::<Served>(record).is_ok();
    serde_json::from_str(record).ok().filter(|_| !is_served).unwrap_or_default()
}
