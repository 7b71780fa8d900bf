//! The lines of an input file, read ahead on a thread so that a slow pipe never stalls the requests in flight.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::output;

const MAX_LINE_BYTES: u64 = 64 << 20;
/// The most values and keys in the JSON of one prompt. Each takes about 100 bytes once it is parsed.
pub const MAX_VALUES: usize = 1 << 20;
/// How often a wait for input looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(50);
/// How long a busy engine waits for a pipe's next line.
const GLANCE: Duration = Duration::from_micros(200);

/// A line that isn't blank, without its line end.
pub struct Line {
    /// Its number in the file, from 1.
    pub number: usize,
    bytes: Vec<u8>,
}

impl Line {
    pub fn text(&self) -> Result<&str> {
        let text = str::from_utf8(&self.bytes).ok().filter(|text| !text.contains('\0'));
        text.context("the line is not UTF-8 text")
    }
}

pub struct Lines {
    receiver: Receiver<Result<Line>>,
    /// Whether the next line is always at hand.
    is_file: bool,
    ended: bool,
}

impl Lines {
    /// Opens a file, or standard input for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        let (input, name) = (open(path)?, path.display().to_string());
        let (sender, receiver) = mpsc::sync_channel(4);
        thread::spawn(move || {
            if let Err(error) = read(input, |line| sender.send(Ok(line)).is_ok()) {
                let _ = sender.send(Err(error.context(format!("can't read {name}"))));
            }
        });
        Ok(Self { receiver, is_file: path != "-" && path.is_file(), ended: false })
    }

    /// The next line. It is `None` at the end, after Ctrl-C, and unless `wait` is set, when a pipe has none ready.
    pub fn next(&mut self, wait: bool) -> Result<Option<Line>> {
        let wait = wait || self.is_file;
        while !self.ended && !output::interrupted() {
            match self.receiver.recv_timeout(if wait { POLL } else { GLANCE }) {
                Ok(line) => return line.map(Some),
                Err(RecvTimeoutError::Disconnected) => self.ended = true,
                Err(RecvTimeoutError::Timeout) if wait => {}
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        Ok(None)
    }

    pub fn ended(&self) -> bool {
        self.ended
    }
}

fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if path == "-" {
        return Ok(Box::new(io::stdin()));
    }
    ensure!(!path.is_dir(), "can't read {}: it is a folder", path.display());
    Ok(Box::new(File::open(path).with_context(|| format!("can't read {}", path.display()))?))
}

fn read(input: impl Read, mut send: impl FnMut(Line) -> bool) -> Result<()> {
    let mut input = BufReader::new(input);
    for number in 1.. {
        let mut raw = Vec::new();
        match input.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut raw)? as u64 {
            0 => break,
            1..=MAX_LINE_BYTES => {}
            _ => bail!("line {number} is longer than {} MiB", MAX_LINE_BYTES >> 20),
        }
        let bytes = raw.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&raw);
        let bytes = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes);
        if !bytes.trim_ascii().is_empty() && !send(Line { number, bytes: bytes.to_vec() }) {
            break;
        }
    }
    Ok(())
}

/// A whole text file, or standard input for `-`, without a byte-order mark.
pub fn read_all(path: &Path) -> Result<String> {
    let text = io::read_to_string(open(path)?.take(MAX_LINE_BYTES + 1));
    let text = text.with_context(|| format!("can't read {}", path.display()))?;
    ensure!(text.len() as u64 <= MAX_LINE_BYTES, "{} is larger than {} MiB", path.display(), MAX_LINE_BYTES >> 20);
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// `json`, unless it has more than `most` values and keys, which are counted by the marks before them.
pub fn bounded(json: &str, most: usize) -> Result<&str> {
    let (mut bytes, mut in_string, mut values) = (json.bytes(), false, 0);
    while json.len() > most
        && let Some(byte) = bytes.next()
    {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' | b',' | b':' if !in_string => values += 1,
            _ => {}
        }
    }
    ensure!(values <= most, "the JSON has {values} values and keys; the most is {most}");
    Ok(json)
}
