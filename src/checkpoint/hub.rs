//! One commit of a model on the Hugging Face Hub, in the cache that Python's libraries use too.
//!
//! The cache is asked first, and the client is started only for a file that it knows nothing about.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError};

use super::{CONFIG, Download, OnDownload, OpenOptions};
use crate::{Error, Result};

pub(super) struct Snapshot {
    id: String,
    pub commit: String,
    pub folder: PathBuf,
    /// The model's part of the cache.
    root: PathBuf,
    client: OnceLock<Result<HFClientSync>>,
    on_download: Option<OnDownload>,
}

impl Snapshot {
    pub fn open(id: &str, options: &OpenOptions) -> Result<Self> {
        if id.split('/').count() > 2 || !id.split('/').all(is_name) {
            return Err(Error::Model(format!("there is no model folder {id:?}, and it is not a hub id either")));
        }
        let revision = options.revision.as_deref().unwrap_or("main");
        if !revision.split('/').all(is_name) {
            return Err(Error::Model(format!("{revision:?} is not a branch, a tag or a commit")));
        }
        let root = hf_hub::resolve_cache_dir().join(format!("models--{}", id.replace('/', "--")));
        let commit = fs::read_to_string(root.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        let mut snapshot = Self {
            id: id.into(),
            commit: commit.trim().into(),
            folder: root.join("snapshots").join(commit.trim()),
            root,
            client: OnceLock::new(),
            on_download: options.on_download.clone(),
        };
        if !snapshot.folder.join(CONFIG).is_file() {
            // The first download settles the commit, so that all files come from the same one.
            if let Some(folder) = snapshot.download(CONFIG)?.as_deref().and_then(Path::parent) {
                snapshot.commit = folder.file_name().unwrap_or_default().display().to_string();
                snapshot.folder = folder.into();
            }
        }
        Ok(snapshot)
    }

    pub fn describe(&self) -> String {
        if offline() { format!("HF_HUB_OFFLINE is set, and the cache of {}", self.id) } else { self.id.clone() }
    }

    pub fn download(&self, file: &str) -> Result<Option<PathBuf>> {
        let marker = self.root.join(".no_exist").join(&self.commit).join(file);
        if offline() || marker.exists() || self.listed(file) == Some(false) {
            return Ok(None);
        }
        let (owner, name) = hf_hub::split_id(&self.id);
        let progress = self.on_download.clone().map(|report| Progress::new(Reporter { file: file.into(), report }));
        let repository = self.client()?.model(owner, name);
        match repository.download_file().filename(file).revision(&self.commit).maybe_progress(progress).send() {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) if self.folder.is_dir() => {
                // The client leaves this marker only if the answer named the commit, which a mirror's may not.
                // Without it the next start merely asks again.
                let _ = marker.parent().map(fs::create_dir_all).map(|_| fs::write(&marker, ""));
                Ok(None)
            }
            // The client reports every 404 as a missing file. The listing tells a missing model from that.
            Err(HFError::EntryNotFound { .. }) => self.files().map(|_| None),
            Err(error) => Err(self.explain(file, &error)),
        }
    }

    /// The model's files, as far as they can be found out.
    pub fn list(&self) -> Vec<String> {
        if offline() { Vec::new() } else { self.files().unwrap_or_default() }
    }

    fn files(&self) -> Result<Vec<String>> {
        let (owner, name) = hf_hub::split_id(&self.id);
        let info = self.client()?.model(owner, name).info().revision(&self.commit).send();
        let files = info.map_err(|error| self.explain(CONFIG, &error))?.siblings.unwrap_or_default();
        Ok(files.into_iter().map(|file| file.rfilename).collect())
    }

    /// Whether the commit has this file, if Python has cached its listing.
    fn listed(&self, file: &str) -> Option<bool> {
        let listing = fs::read(self.root.join("trees").join(format!("{}.json", self.commit))).ok()?;
        Some(serde_json::from_slice::<serde_json::Value>(&listing).ok()?.get("files")?.as_object()?.contains_key(file))
    }

    fn client(&self) -> Result<&HFClientSync> {
        let build = || HFClient::builder().build_sync().map_err(|e| Error::Model(format!("the hub's client: {e}")));
        self.client.get_or_init(build).as_ref().map_err(Error::clone)
    }

    fn explain(&self, file: &str, error: &HFError) -> Error {
        let id = &self.id;
        Error::Model(match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => format!(
                "{id:?} is not a folder, and on the hub it is missing, gated or private; for a gated model, request \
                 access on its page and set HF_TOKEN to a token of that account"
            ),
            HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
                format!("{id:?} is neither a folder nor a model that the hub has at revision {}", self.commit)
            }
            HFError::Request { .. } if self.folder.is_dir() => {
                format!("can't download {file} of {id}; set HF_HUB_OFFLINE=1 to use only what is cached: {error}")
            }
            _ => format!("can't download {file} of {id}: {error}"),
        })
    }
}

/// Whether this can be one part of a model's id or of a revision. It then stays inside the cache as part of a path.
fn is_name(part: &str) -> bool {
    !part.is_empty() && !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
}

fn offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
}

struct Reporter {
    file: String,
    report: OnDownload,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let report = |done, total| (self.report)(Download { file: &self.file, done, total });
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| report(file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                report(*bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
