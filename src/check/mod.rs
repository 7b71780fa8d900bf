//! Regression tests for prompts: comparing answers with a snapshot of earlier ones, case by case.
//!
//! Only a few words for each case stay in memory. The prompts, answers and changes wait in temporary files.
//!
//! ```
//! use samebits::batch::{Batch, Entry};
//! use samebits::check::{Cause, Check, Prompts, Snapshot};
//! use samebits::receipt::Settings;
//!
//! let checkpoint = samebits::checkpoint::Checkpoint::open("random:tiny")?;
//! let mut engine = samebits::engine::Engine::load(&checkpoint, samebits::Device::cpu()?)?;
//! let batch = Batch::new(&engine, Default::default(), Settings::default(), 1, 0)?;
//! let mut prompts = Prompts::new()?;
//! prompts.push(1, Entry::Json(r#"{"id": "hi", "prompt": "Hi", "max_tokens": 4}"#.into()))?;
//! let go_on = |_| std::ops::ControlFlow::Continue(());
//! let report = Check::new(Snapshot::new()?)?.run(&mut engine, batch, &prompts, go_on)?;
//! assert_eq!(report.changes().next().unwrap()?.cause, Some(Cause::Added));
//! # Ok::<(), samebits::Error>(())
//! ```

mod answer;
mod case;
mod key;
mod local;
mod prompts;
#[cfg(feature = "openai")]
mod remote;
mod report;
mod snapshot;
mod spool;
mod view;

pub use case::{Case, Cause, Difference, Drift, FirstToken, Repeats, Token};
pub use prompts::Prompts;
pub use report::Report;
pub use snapshot::Snapshot;

use self::answer::{Answer, Stored};
use self::key::Keys;
use self::report::Line;
use crate::batch::Origin;
use crate::receipt::Receipt;
use crate::text::Prompt;
use crate::{Error, Result};

/// A comparison with a snapshot, before it has been given the new answers.
pub struct Check {
    keys: Keys,
    report: Report,
}

/// A case that has its place in the report, and waits for its answer.
struct Pending {
    number: usize,
    case: Case,
    /// Its line in the snapshot, and what that holds.
    old: Option<(Line, Stored)>,
}

impl Check {
    /// Takes the snapshot to compare with.
    pub fn new(snapshot: Snapshot) -> Result<Self> {
        Ok(Self { keys: Keys::default(), report: Report::new(snapshot)? })
    }

    /// Compares with answers that are already made. A prompt that failed in either file is an error in the report.
    pub fn diff(mut self, new: &Snapshot) -> Result<Report> {
        for stored in new.cases() {
            let (line, origin, answer) = stored?;
            let (prompt, sample) = answer.prompt_and_sample();
            let pending = self.begin(line, &origin, prompt, sample)?;
            let case = match &answer {
                Stored::Receipt(receipt) => pending.compared_with_receipt(receipt),
                Stored::Server(_) => pending.compared(&answer.answer()),
            };
            self.report.set(pending.number, &case, None)?;
        }
        for failure in self.report.old.failures().chain(new.failures()).collect::<Result<Vec<_>>>()? {
            self.report.push(&failure)?;
        }
        self.report.finish()
    }

    fn begin(&mut self, line: usize, origin: &Origin, prompt: &Prompt, sample: u64) -> Result<Pending> {
        let key = self.keys.next(line, origin, prompt, sample)?;
        let old = self.report.old.take(key)?.map(|(place, answer)| (Line::Old(place), answer));
        Ok(Pending { number: self.report.reserve(), case: Case::new(line, origin, Some(prompt), sample), old })
    }

    /// Adds a prompt that can't be run. If it has an id, the snapshot's samples of it are not reported as removed.
    fn fail(&mut self, line: usize, origin: &Origin, error: &Error) -> Result<()> {
        if let Some(id) = origin.name() {
            for sample in 0.. {
                if self.report.old.take(self.keys.of_id(line, &id, sample)?)?.is_none() {
                    break;
                }
            }
        }
        self.report.push(&Case::new(line, origin, None, 0).failing(error))
    }
}

impl Pending {
    fn compared(&self, new: &Answer) -> Case {
        self.case.clone().comparing(self.old.as_ref().map(|(_, old)| old.answer()).as_ref(), Some(new))
    }

    fn compared_with_receipt(&self, new: &Receipt) -> Case {
        match &self.old {
            Some((_, old)) if old.is(new) => self.case.clone(),
            _ => self.compared(&Answer::from(new)),
        }
    }

    /// Ends with `case`, whose answer is in `record`. An unchanged case keeps its line of the snapshot.
    fn end(self, case: &Case, record: &impl serde::Serialize, report: &mut Report) -> Result<()> {
        let line = match self.old {
            Some((line, _)) if case.cause.is_none() => line,
            _ => report.keep(record)?,
        };
        report.set(self.number, case, Some(line))
    }
}

fn interrupted() -> Error {
    Error::Request("the check was interrupted".into())
}
