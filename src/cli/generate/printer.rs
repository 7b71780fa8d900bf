//! Where the results of `generate` go: as text or records to standard output, or as records to a file.

use anyhow::{Result, bail};
use samebits::batch::{Output, OutputFile, Record};
use samebits::engine::{Completion, Finish};
use samebits::receipt::Identity;

use super::source::Line;
use crate::cli::output;
use crate::cli::progress::Bar;

pub struct Printer {
    /// Set if the outputs are receipts, and not text.
    pub identity: Option<Identity>,
    pub file: Option<OutputFile>,
    pub bar: Bar,
    pub outputs: usize,
    pub failed: usize,
    /// The bytes of the current text that have been printed, once it has begun.
    streamed: Option<usize>,
}

impl Printer {
    pub fn new(identity: Option<Identity>, file: Option<OutputFile>, bar: Bar) -> Self {
        let outputs = file.as_ref().map_or(0, OutputFile::kept);
        Self { identity, file, bar, outputs, failed: 0, streamed: None }
    }

    /// Prints what is new of the current text. A blank line parts it from the last.
    pub fn stream(&mut self, text: &str) -> Result<()> {
        if self.identity.is_some() || self.streamed == Some(text.len()) {
            return Ok(());
        }
        if self.streamed.is_none() && self.outputs > 0 {
            output::print_line("")?;
        }
        output::print_text(&text[self.streamed.replace(text.len()).unwrap_or(0)..])
    }

    pub fn end_text(&mut self) -> Result<()> {
        self.streamed.take().map_or(Ok(()), |_| output::print_line(""))
    }

    /// A fault in a lone prompt is an error here; one in a file is that line's own.
    pub fn finish(&mut self, line: Line, output: Output, result: samebits::Result<Completion>) -> Result<()> {
        if let Ok(completion) = &result {
            self.stream(&completion.text)?;
        }
        self.end_text()?;
        match (&result, line) {
            (Err(error), None) => bail!(error.clone()),
            (Err(error), Some(line)) => {
                self.bar.suspend(|| output::note(output::one_line(format_args!("line {line}: {error}"))));
                self.failed += 1;
            }
            (Ok(completion), None) if self.identity.is_none() && completion.finish == Some(Finish::Length) => {
                output::note(format_args!("cut off after {} tokens", completion.steps.len()));
            }
            (Ok(_), _) => {}
        }
        self.outputs += 1;
        self.bar.set_position(self.outputs as u64);
        let Some(identity) = &self.identity else { return Ok(()) };
        let (sample, record) = (output.sample, Record::new(output, identity, result));
        match &mut self.file {
            Some(file) => Ok(file.append(&record, sample)?),
            None => output::print_json(&record),
        }
    }
}
