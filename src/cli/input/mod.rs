//! Input files as people save them. A thread reads ahead, so that a slow pipe never stalls the requests in flight.

mod json;
mod lines;
mod sheet;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{mem, thread};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use samebits::batch::Entry;

use self::lines::Lines;
use super::output;

/// The most bytes in one prompt's line, row or element.
const MAX_PROMPT_BYTES: usize = 64 << 20;
/// The most in a receipt, which holds its prompt and more.
const MAX_RECEIPT_BYTES: usize = 2 * MAX_PROMPT_BYTES;
/// The most of a file that is looked at to tell its form.
const MAX_OPENING_BYTES: u64 = 64 << 10;
/// A file's entries are handed over in groups of about this size, since waking a thread takes longer than a line does.
const GROUP_BYTES: usize = 64 << 10;
/// How often a wait for input looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(50);
/// How long a busy engine waits for a pipe's next entry.
const GLANCE: Duration = Duration::from_micros(200);

/// An entry after the number of its first line, from 1.
pub type Numbered = (usize, Entry);

/// Takes each entry. It fails once nobody wants more.
type Sink<'a> = &'a mut dyn FnMut(usize, Entry) -> Result<()>;

/// What a file's name says of its form.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Named {
    Json,
    Sheet,
    Neither,
}

/// The entries of a file, or of standard input for `-`.
pub struct Entries {
    name: String,
    receiver: Receiver<Result<Vec<Numbered>>>,
    received: VecDeque<Numbered>,
    /// Whether the next entry is always at hand.
    is_file: bool,
    has_ended: bool,
}

impl Entries {
    /// A file of prompts, in any of its forms.
    pub fn prompts(path: &Path) -> Result<Self> {
        let named = match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "json" | "jsonl" | "ndjson" => Named::Json,
            "csv" | "tsv" | "tab" => Named::Sheet,
            _ => Named::Neither,
        };
        Self::open(path, named, MAX_PROMPT_BYTES)
    }

    /// A file of JSON values, whatever its name.
    pub fn receipts(path: &Path) -> Result<Self> {
        Self::open(path, Named::Json, MAX_RECEIPT_BYTES)
    }

    fn open(path: &Path, named: Named, most: usize) -> Result<Self> {
        let (input, name) = (open(path)?, path.display().to_string());
        let (is_file, failure) = (path != "-" && path.is_file(), format!("can't read {name}"));
        let (sender, receiver) = mpsc::sync_channel(4);
        thread::spawn(move || {
            let (mut group, mut bytes) = (Vec::new(), 0);
            let result = read(input, named, most, &mut |line, entry| {
                let (Entry::Text(text) | Entry::Json(text) | Entry::Unreadable(text)) = &entry;
                bytes += size_of::<Numbered>() + text.len();
                group.push((line, entry));
                // A pipe's next entry may be long in coming.
                if is_file && bytes < GROUP_BYTES {
                    return Ok(());
                }
                bytes = 0;
                sender.send(Ok(mem::take(&mut group))).ok().context("the reader has gone")
            });
            _ = sender.send(Ok(group));
            if let Err(error) = result {
                _ = sender.send(Err(error.context(failure)));
            }
        });
        let mut entries = Self { name, receiver, received: VecDeque::new(), is_file, has_ended: false };
        // A file in the wrong form is so refused before a model is loaded.
        if is_file {
            entries.receive(true)?;
        }
        Ok(entries)
    }

    /// The next entry. It is `None` at the end, after Ctrl-C, and unless `wait` is set, when a pipe has none ready.
    /// An error is the end too.
    pub fn next(&mut self, wait: bool) -> Result<Option<Numbered>> {
        self.receive(wait || self.is_file)?;
        Ok(self.received.pop_front_if(|_| !output::interrupted()))
    }

    /// Gives `take` every entry, after its line. Its errors get the file's name.
    pub fn for_each(mut self, mut take: impl FnMut(usize, Entry) -> Result<()>) -> Result<()> {
        while let Some((line, entry)) = self.next(true)? {
            take(line, entry).with_context(|| self.name.clone())?;
        }
        Ok(())
    }

    fn receive(&mut self, wait: bool) -> Result<()> {
        while self.received.is_empty() && !self.has_ended && !output::interrupted() {
            match self.receiver.recv_timeout(if wait { POLL } else { GLANCE }) {
                Ok(group) => self.received = group?.into(),
                Err(RecvTimeoutError::Disconnected) => self.has_ended = true,
                Err(RecvTimeoutError::Timeout) if wait => {}
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}

/// The input as UTF-8, without a byte-order mark. Bytes that aren't text stay, to fail their own line.
fn open(path: &Path) -> Result<impl BufRead + Send + use<>> {
    ensure!(!path.is_dir(), "can't read {}: it is a folder", path.display());
    let input: Box<dyn Read + Send> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).with_context(|| format!("can't read {}", path.display()))?)
    };
    Ok(BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)))
}

/// Tells the form from the name and the first line, and reads every entry.
fn read(mut input: impl BufRead, named: Named, most: usize, sink: Sink) -> Result<()> {
    let mut opening = Vec::new();
    let mut limited = input.by_ref().take(MAX_OPENING_BYTES);
    while opening.trim_ascii().is_empty() && limited.read_until(b'\n', &mut opening)? > 0 {}
    ensure!(!opening.starts_with(b"PK\x03\x04"), "it is a workbook or an archive; save the sheet as CSV in UTF-8");
    let first_line = String::from_utf8_lossy(opening.trim_ascii()).into_owned();
    let input = Cursor::new(opening).chain(input);
    match named {
        Named::Sheet => sheet::read(input, most, sink),
        Named::Json if first_line.starts_with('[') => json::read_array(input, most, sink),
        Named::Neither if json::opens_array(&first_line) => json::read_array(input, most, sink),
        Named::Neither if sheet::is_header(&first_line) => sheet::read(input, most, sink),
        _ => read_lines(Lines::new(input, most), named == Named::Json || first_line == "{", sink),
    }
}

/// Each line is a prompt's text or a JSON object.
fn read_lines(mut lines: Lines<impl BufRead>, only_json: bool, sink: Sink) -> Result<()> {
    while let Some((number, line)) = lines.next()? {
        let entry = match line {
            Err(cause) => Entry::Unreadable(cause),
            Ok(line) if line.trim_ascii().is_empty() => continue,
            Ok(line) if only_json && line.trim() == "{" => json::read_indented(&mut lines)?,
            Ok(line) if only_json || json::opens_object(&line) => Entry::Json(line),
            Ok(line) if line.trim_end().contains('\r') => {
                Entry::Unreadable("the line has a carriage return inside; lines end in LF or CRLF".into())
            }
            Ok(line)
                if number <= sheet::MAX_LINES_ABOVE && line.contains(['\t', ',', ';']) && sheet::is_header(&line) =>
            {
                bail!("line {number} looks like a sheet's header; remove the lines above it, or name the file .csv")
            }
            Ok(line) => Entry::Text(line),
        };
        sink(number, entry)?;
    }
    Ok(())
}

/// A whole text file, or standard input for `-`.
pub fn read_all(path: &Path) -> Result<String> {
    let text = io::read_to_string(open(path)?.take(MAX_PROMPT_BYTES as u64 + 1));
    let text = text.with_context(|| format!("can't read {}", path.display()))?;
    ensure!(text.len() <= MAX_PROMPT_BYTES, "{} is larger than {} MiB", path.display(), MAX_PROMPT_BYTES >> 20);
    Ok(text)
}

/// The text of an argument, or for `-` all of standard input without its last line end.
pub fn text(argument: &str) -> Result<String> {
    if argument != "-" {
        return Ok(argument.into());
    }
    Ok(read_all(Path::new("-"))?.lines().collect::<Vec<_>>().join("\n"))
}
