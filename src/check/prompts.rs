//! The prompts to check. All are read first, so that a duplicate id is found before any work is done.

use super::key::{Ids, Keys};
use super::spool::{Place, Spool};
use crate::Result;
use crate::batch::Entry;

/// The entries of a file of prompts.
pub struct Prompts {
    spool: Spool,
    places: Vec<Place>,
    ids: Keys,
}

impl Prompts {
    /// No prompts yet.
    pub fn new() -> Result<Self> {
        Ok(Self { spool: Spool::new()?, places: Vec::new(), ids: Keys::default() })
    }

    /// Adds the entry that starts on this line.
    pub fn push(&mut self, line: usize, entry: Entry) -> Result<()> {
        if let Entry::Json(json) = &entry
            && let Some(id) = Ids::read(json).into_prompt_origin().name()
        {
            self.ids.of_id(line, &id, 0)?;
        }
        self.places.push(self.spool.push(&(line, entry))?);
        Ok(())
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.places.len()
    }

    /// Each entry, after its line.
    pub(super) fn entries(&self) -> impl Iterator<Item = Result<(usize, Entry)>> {
        self.places.iter().map(|&place| self.spool.get(place))
    }
}
