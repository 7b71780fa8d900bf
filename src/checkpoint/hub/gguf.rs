//! One GGUF among the many that a repository holds, picked by a tag.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use reqwest::StatusCode;

use super::client::Failure;
use super::{Snapshot, Unknown, write};
use crate::checkpoint::OpenOptions;
use crate::checkpoint::gguf::file_names;
use crate::{Error, Result};

impl Snapshot {
    /// The commit, and the name of the file that `tag` picks. No weights are downloaded yet.
    pub fn open_gguf(id: &str, tag: &str, options: &OpenOptions) -> Result<(Self, String)> {
        let mut snapshot = Self::as_cached(id, options)?;
        let recorded = fs::read(snapshot.listing()).ok();
        let file = match recorded.and_then(|listing| serde_json::from_slice::<Vec<String>>(&listing).ok()) {
            Some(files) => snapshot.choose(&files, tag)?,
            None => snapshot.choose_online(tag)?,
        };
        Ok((snapshot, file))
    }

    /// Gives `read` a file that isn't cached from byte `start` on, and the file's size. Nothing is kept.
    pub fn stream<T: Send>(
        &self,
        file: &str,
        start: u64,
        read: impl FnOnce(&mut dyn Read, u64) -> T + Send,
    ) -> Result<T> {
        let streamed = self.with_client(|client| {
            let remote = client.describe(&self.id, &self.commit, file)?;
            let mut response = client.get(&remote.url, start)?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                io::copy(&mut (&mut response).take(start), &mut io::sink()).map_err(|error| Failure::broken(&error))?;
            }
            Ok(read(&mut response, remote.size.unwrap_or(i64::MAX as u64)))
        });
        streamed.map_err(|cause| self.explain(file, cause))
    }

    /// Where the names of the commit's files are kept, so that a tag picks the same one without the hub.
    fn listing(&self) -> PathBuf {
        self.root.join(".samebits").join(format!("{}.json", self.commit))
    }

    fn choose_online(&mut self, tag: &str) -> Result<String> {
        let wanted = format!("the GGUF {tag:?}");
        let files = match self.files() {
            // Another client may have cached it.
            Err(cause @ (Unknown::Offline | Unknown::Failed(Failure::Unreachable(_)))) => {
                let cached = files_under(&self.folder());
                return file_names::choose(&cached, tag).map(String::from).ok_or_else(|| self.explain(&wanted, cause));
            }
            files => files.map_err(|cause| self.explain(&wanted, cause))?,
        };
        let file = self.choose(&files, tag)?;
        let remote = self.with_client(|client| client.describe(&self.id, &self.commit, &file));
        remote.and_then(|remote| self.pin(remote.commit)).map_err(|cause| self.explain(&file, cause))?;
        // Without the record, the next start merely asks again.
        let _ = write(&self.listing(), &serde_json::Value::from(files).to_string());
        Ok(file)
    }

    fn choose(&self, files: &[String], tag: &str) -> Result<String> {
        file_names::choose(files, tag).map(String::from).ok_or_else(|| {
            Error::Model(match &file_names::tags(files)[..] {
                [] => format!("{} has no GGUF, so it takes no tag", self.id),
                tags => format!("{} has no GGUF with the tag {tag:?}; it has these: {}", self.id, tags.join(", ")),
            })
        })
    }
}

/// The names of the files in a folder and in the folders below it, sorted as the hub lists them.
fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().display().to_string();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_under(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else {
            files.push(name);
        }
    }
    files.sort_unstable();
    files
}
