//! The file that every answer's receipt is appended to.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use axum::body::Bytes;
use serde::Serialize;

use super::error::{ApiError, Result};
use crate::Error;
use crate::receipt::Receipt;
use crate::text::Answer;

/// A receipt, with what ties it to its response.
#[derive(Serialize)]
pub(super) struct Line<'a> {
    pub id: &'a str,
    pub index: usize,
    pub system_fingerprint: &'a str,
    #[serde(flatten)]
    pub receipt: &'a Receipt,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Answer>,
}

pub(super) struct ReceiptFile(Mutex<File>);

impl ReceiptFile {
    pub fn open(path: &Path) -> crate::Result<Self> {
        let open = || {
            let mut options = OpenOptions::new();
            // It holds every user's prompts.
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
            let mut file = options.create(true).append(true).open(path)?;
            // A server that was killed may have left part of a line.
            if file.metadata()?.len() > 0 && last_byte(path)? != b'\n' {
                file.write_all(b"\n")?;
            }
            io::Result::Ok(Self(file.into()))
        };
        open().map_err(|error| Error::Request(format!("can't append receipts to {}: {error}", path.display())))
    }

    /// Writes a whole line or none of it. It may wait for the disk, so the HTTP thread must not call it.
    pub fn append(&self, line: VecDeque<Bytes>) -> Result<()> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let written = file.metadata().and_then(|before| {
            line.iter().try_for_each(|block| file.write_all(block)).inspect_err(|_| _ = file.set_len(before.len()))
        });
        written.map_err(|error| ApiError::internal(format!("the answer's receipt can't be saved: {error}")))
    }
}

fn last_byte(path: &Path) -> io::Result<u8> {
    let (mut file, mut last) = (File::open(path)?, [0]);
    file.seek(SeekFrom::End(-1))?;
    file.read_exact(&mut last).map(|()| last[0])
}
