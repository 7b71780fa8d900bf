//! What a check found, and the snapshot that would replace the old one.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde_json::json;

use super::spool::{Place, Spool};
use super::{Case, Cause, Snapshot};
use crate::replace::replace_file;
use crate::{Error, Result};

/// Every case, in the order of the new file. Those that were removed come last.
pub struct Report {
    pub(super) old: Snapshot,
    spool: Spool,
    /// `None` while a case waits for its answer.
    cases: Vec<Option<Finished>>,
    pub(super) causes: BTreeMap<Cause, usize>,
    errors: usize,
    /// The changes in which a server's own answers differed from each other.
    pub(super) varying: usize,
}

#[derive(Clone, Copy)]
struct Finished {
    place: Place,
    is_change: bool,
    is_error: bool,
    line: Option<Line>,
}

/// A line of the next snapshot.
#[derive(Clone, Copy)]
pub(super) enum Line {
    Old(Place),
    New(Place),
}

impl Report {
    pub(super) fn new(old: Snapshot) -> Result<Self> {
        Ok(Self { old, spool: Spool::new()?, cases: Vec::new(), causes: BTreeMap::new(), errors: 0, varying: 0 })
    }

    /// The number of the next case.
    pub(super) fn reserve(&mut self) -> usize {
        self.cases.push(None);
        self.cases.len() - 1
    }

    pub(super) fn keep(&mut self, record: &impl Serialize) -> Result<Line> {
        self.spool.push(record).map(Line::New)
    }

    pub(super) fn set(&mut self, number: usize, case: &Case, line: Option<Line>) -> Result<()> {
        let (is_change, is_error) = (case.cause.is_some(), case.error.is_some());
        self.cases[number] = Some(Finished { place: self.spool.push(case)?, is_change, is_error, line });
        case.cause.iter().for_each(|&cause| *self.causes.entry(cause).or_default() += 1);
        self.errors += usize::from(is_error);
        self.varying += usize::from(case.repeats.as_ref().is_some_and(|repeats| repeats.varies));
        Ok(())
    }

    /// Adds a case that has no line in the next snapshot.
    pub(super) fn push(&mut self, case: &Case) -> Result<()> {
        let number = self.reserve();
        self.set(number, case, None)
    }

    /// Adds the snapshot's cases that nothing was compared with.
    pub(super) fn finish(mut self) -> Result<Self> {
        for index in self.old.untaken() {
            let (line, origin, old) = self.old.case(index)?;
            let (prompt, sample) = old.prompt_and_sample();
            self.push(&Case::new(line, &origin, Some(prompt), sample).comparing(Some(&old.answer()), None))?;
        }
        Ok(self)
    }

    /// How many cases there are.
    pub fn case_count(&self) -> usize {
        self.cases.len()
    }

    /// How many of them have changed.
    pub fn change_count(&self) -> usize {
        self.causes.values().sum()
    }

    /// How many have no answer.
    pub fn error_count(&self) -> usize {
        self.errors
    }

    /// Every case.
    pub fn cases(&self) -> impl Iterator<Item = Result<Case>> {
        self.select(|_| true)
    }

    /// The cases that have changed.
    pub fn changes(&self) -> impl Iterator<Item = Result<Case>> {
        self.select(|case| case.is_change)
    }

    /// The cases that have no answer.
    pub fn errors(&self) -> impl Iterator<Item = Result<Case>> {
        self.select(|case| case.is_error)
    }

    fn select(&self, is_wanted: fn(&&Finished) -> bool) -> impl Iterator<Item = Result<Case>> {
        self.cases.iter().flatten().filter(is_wanted).map(|case| self.spool.get(case.place))
    }

    pub(super) fn unchanged_count(&self) -> usize {
        self.case_count() - self.change_count() - self.errors
    }

    /// Writes the report as one line of JSON.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let (cases, unchanged, causes) = (self.case_count(), self.unchanged_count(), json!(self.causes));
        write!(out, r#"{{"version":1,"cases":{cases},"unchanged":{unchanged},"causes":{causes},"changes":["#)?;
        write_list(out, self.changes())?;
        write!(out, r#"],"errors":["#)?;
        write_list(out, self.errors())?;
        writeln!(out, "]}}")
    }

    /// Replaces the snapshot in one step, if any case has changed. It is an error if one has no answer.
    pub fn update(&self, path: &Path) -> Result<()> {
        if self.errors > 0 {
            return Err(Error::Request(format!("{} is left as it was, since some prompts failed", path.display())));
        } else if self.change_count() == 0 {
            return Ok(());
        }
        let write = |out: &mut dyn Write| {
            self.cases.iter().flatten().filter_map(|case| case.line).try_for_each(|line| {
                let text = match line {
                    Line::Old(place) => self.old.spool.text(place),
                    Line::New(place) => self.spool.text(place),
                };
                writeln!(out, "{}", text.map_err(io::Error::other)?)
            })
        };
        replace_file(path, write).map_err(|error| Error::Request(format!("can't write {}: {error}", path.display())))
    }
}

fn write_list(out: &mut dyn Write, cases: impl Iterator<Item = Result<Case>>) -> io::Result<()> {
    for (index, case) in cases.enumerate() {
        out.write_all(if index == 0 { b"" } else { b"," })?;
        serde_json::to_writer(&mut *out, &case.map_err(io::Error::other)?)?;
    }
    Ok(())
}
