//! One commit of a model on the Hugging Face Hub, in the cache that Python's libraries use too.
//!
//! The cache is asked first, and the hub only about a file that the cache knows nothing of. A model's part of the
//! cache has `blobs/HASH`, links to them in `snapshots/COMMIT/`, each branch's commit in `refs/`, and an empty file
//! in `.no_exist/COMMIT/` for each that the hub lacks.

mod blob;
mod client;
mod environment;
mod gguf;

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{io, thread};

use reqwest::StatusCode;

use self::blob::Transfer;
use self::client::{Client, Failure, RemoteFile};
use super::adapter::ADAPTER_CONFIG;
use super::gguf::file_names;
use super::{CONFIG, Download, OnDownload, OpenOptions};
use crate::{Error, Result};

/// A cached file up to this size is held to its hash at each start. An error page that another client saved in place
/// of weights is among them. Real weights are checked once, as they arrive.
const RECHECKED_BYTES: u64 = 32 << 20;

pub(super) struct Snapshot {
    id: String,
    pub commit: String,
    /// The model's part of the cache.
    root: PathBuf,
    /// The cached files that are known to be good.
    checked: Mutex<HashSet<String>>,
    client: OnceLock<Client>,
    on_download: Option<OnDownload>,
}

/// Why it isn't known what a file holds, or whether there is one.
enum Unknown {
    Offline,
    /// The cached copy is damaged, and can't be replaced offline.
    Spoilt,
    Failed(Failure),
}

impl Snapshot {
    pub fn open(id: &str, options: &OpenOptions) -> Result<Self> {
        let mut snapshot = Self::as_cached(id, options)?;
        if !snapshot.folder().join(snapshot.known_file()).is_file() {
            let other_files = snapshot.settle_commit().map_err(|cause| snapshot.explain(CONFIG, cause))?;
            if let Some(error) = file_names::needs_tag(id, CONFIG, &other_files) {
                return Err(error);
            }
        }
        Ok(snapshot)
    }

    /// The commit that the cache has for the revision, or else the revision itself.
    fn as_cached(id: &str, options: &OpenOptions) -> Result<Self> {
        if id.split('/').count() > 2 || !id.split('/').all(is_name) {
            return Err(Error::Model(format!("there is no model folder {id:?}, and it is not a hub id either")));
        }
        let pinned = (id == super::DEFAULT_MODEL).then_some(super::DEFAULT_REVISION);
        let revision = options.revision.as_deref().or(pinned).unwrap_or("main");
        if !revision.split('/').all(is_name) {
            return Err(Error::Model(format!("{revision:?} is not a branch, a tag or a commit")));
        }
        let root = environment::cache().join(format!("models--{}", id.replace('/', "--")));
        let cached = fs::read_to_string(root.join("refs").join(revision)).ok();
        Ok(Self {
            id: id.into(),
            commit: cached.as_deref().map(str::trim).filter(|commit| is_name(commit)).unwrap_or(revision).into(),
            root,
            checked: Mutex::default(),
            client: OnceLock::new(),
            on_download: options.on_download.clone(),
        })
    }

    /// The file that shows the commit to exist: config.json, or the config of an adapter that is cached without one.
    fn known_file(&self) -> &'static str {
        let has = |file| self.folder().join(file).is_file();
        if has(ADAPTER_CONFIG) && !has(CONFIG) { ADAPTER_CONFIG } else { CONFIG }
    }

    /// Downloads config.json, or else an adapter's config, which fixes the commit that all other files come from. If the
    /// model has neither, it returns the names of the files that it does have.
    fn settle_commit(&mut self) -> Result<Vec<String>, Unknown> {
        let commit = match self.download(CONFIG) {
            // The listing tells a missing model from one that has other files.
            Err(Unknown::Failed(Failure::NoSuchFile | Failure::Status(StatusCode::NOT_FOUND))) => match self.files()? {
                files if files.iter().any(|file| file == ADAPTER_CONFIG) => self.download(ADAPTER_CONFIG),
                files => return Ok(files),
            },
            commit => commit,
        };
        self.pin(commit?).map(|()| Vec::new())
    }

    /// Records the commit that the revision stands for.
    fn pin(&mut self, commit: String) -> Result<(), Unknown> {
        if commit != self.commit {
            let reference = self.root.join("refs").join(&self.commit);
            write(&reference, &commit).map_err(|error| Unknown::Failed(error.into()))?;
            self.commit = commit;
        }
        Ok(())
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    /// Where a file is, once it is downloaded; `None` if the model is known to have no such file.
    pub fn path(&self, file: &str) -> Result<Option<PathBuf>> {
        self.find(file).map_err(|cause| self.explain(file, cause))
    }

    /// [`path`](Self::path) for a file that other clients don't ask for. If the weights are cached and there is no
    /// network, the model is taken to be complete without it.
    pub fn path_if_known(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.find(file) {
            Err(Unknown::Offline | Unknown::Failed(Failure::Unreachable(_))) if self.has_weights() => Ok(None),
            Err(cause @ Unknown::Failed(_)) if self.has_weights() => {
                Err(Error::Model(format!("{}; HF_HUB_OFFLINE=1 runs what is cached", self.explain(file, cause))))
            }
            found => found.map_err(|cause| self.explain(file, cause)),
        }
    }

    /// The model's files, as far as they can be found out.
    pub fn list(&self) -> Vec<String> {
        self.files().unwrap_or_default()
    }

    fn find(&self, file: &str) -> Result<Option<PathBuf>, Unknown> {
        let (path, marker) = (self.folder().join(file), self.root.join(".no_exist").join(&self.commit).join(file));
        let is_cached = path.is_file();
        if is_cached && self.is_intact(file, &path) {
            return Ok(Some(path));
        } else if !is_cached && (marker.exists() || self.is_listed(file) == Some(false)) {
            return Ok(None);
        }
        match self.download(file) {
            Ok(_) => Ok(Some(path)),
            Err(Unknown::Offline | Unknown::Failed(Failure::Unreachable(_))) if is_cached => Err(Unknown::Spoilt),
            Err(Unknown::Failed(Failure::NoSuchFile)) if !is_cached => {
                // Without the marker, the next start merely asks again.
                let _ = self.folder().is_dir().then(|| write(&marker, ""));
                Ok(None)
            }
            Err(cause) => Err(cause),
        }
    }

    /// Whether a cached file has the hash that its blob is named by. A copy has no such name.
    fn is_intact(&self, file: &str, path: &Path) -> bool {
        let Ok(blob) = fs::read_link(path) else { return true };
        let etag = blob.file_name().unwrap_or_default().to_string_lossy();
        let is_intact = self.checked().contains(file)
            || fs::metadata(path).is_ok_and(|found| found.len() > RECHECKED_BYTES)
            || blob::has_hash(path, &etag).unwrap_or(false);
        if is_intact {
            self.checked().insert(file.into());
        }
        is_intact
    }

    fn checked(&self) -> MutexGuard<'_, HashSet<String>> {
        self.checked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_weights(&self) -> bool {
        let mut files = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        files.any(|file| file.path().extension().is_some_and(|extension| extension == "safetensors"))
    }

    /// Whether the commit has this file, if Python has cached its listing.
    fn is_listed(&self, file: &str) -> Option<bool> {
        let listing = fs::read(self.root.join("trees").join(format!("{}.json", self.commit))).ok()?;
        Some(serde_json::from_slice::<serde_json::Value>(&listing).ok()?.get("files")?.as_object()?.contains_key(file))
    }

    fn files(&self) -> Result<Vec<String>, Unknown> {
        self.with_client(|client| client.list(&self.id, &self.commit))
    }

    /// Puts a file in the cache, and returns the commit that it is from.
    fn download(&self, file: &str) -> Result<String, Unknown> {
        self.with_client(|client| {
            let remote = match client.describe(&self.id, &self.commit, file) {
                // A mirror's 404 doesn't say what is missing. It is the file only if the mirror has the model.
                Err(Failure::Status(StatusCode::NOT_FOUND)) if file != self.known_file() => {
                    client.describe(&self.id, &self.commit, self.known_file()).and(Err(Failure::NoSuchFile))
                }
                remote => remote,
            }?;
            match self.store(client, file, &remote) {
                // The hub has just said that the file exists, and that it may be read.
                Err(Failure::Status(status)) => Err(Failure::Refused(status)),
                Err(Failure::NoSuchFile) => Err(Failure::Refused(StatusCode::NOT_FOUND)),
                stored => stored.map(|()| remote.commit),
            }
        })
    }

    fn store(&self, client: &Client, file: &str, remote: &RemoteFile) -> Result<(), Failure> {
        let progress = |done| {
            let download = Download { file, done, total: remote.size.unwrap_or(done) };
            self.on_download.iter().for_each(|report| report(download));
        };
        progress(0);
        let _lock = self.lock(&remote.etag)?;
        let blobs = self.root.join("blobs");
        fs::create_dir_all(&blobs)?;
        let blob = blobs.join(&remote.etag);
        Transfer { client, remote, blob: &blob, progress: &progress }.run()?;
        progress(remote.size.unwrap_or(0));

        let path = self.root.join("snapshots").join(&remote.commit).join(file);
        create_parent(&path)?;
        // Another process may be reading the old link, so it is replaced in one step.
        let fresh = blob.with_added_extension("link");
        let _ = fs::remove_file(&fresh);
        let relative = format!("{}blobs/{}", "../".repeat(file.split('/').count() + 1), remote.etag);
        symlink(&relative, &fresh).or_else(|_| fs::rename(&blob, &fresh))?;
        Ok(fs::rename(fresh, path)?)
    }

    /// Waits for any other process that is downloading this blob. Python takes the same lock.
    fn lock(&self, etag: &str) -> io::Result<File> {
        let model = self.root.file_name().unwrap_or_default();
        let path = self.root.with_file_name(".locks").join(model).join(format!("{etag}.lock"));
        create_parent(&path)?;
        let lock = File::create(&path).or_else(|_| File::open(&path))?;
        // On a file system without locks, the hash still keeps a mixed-up file out.
        let _ = lock.lock();
        Ok(lock)
    }

    fn with_client<T: Send>(&self, work: impl FnOnce(&Client) -> Result<T, Failure> + Send) -> Result<T, Unknown> {
        if environment::is_offline() {
            return Err(Unknown::Offline);
        }
        let run = || match self.client.get() {
            Some(client) => work(client),
            None => Client::new().and_then(|client| work(self.client.get_or_init(|| client))),
        };
        // The blocking client panics on a thread that runs async code, as the caller's may.
        let result = thread::scope(|scope| scope.spawn(run).join());
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(Unknown::Failed)
    }

    fn explain(&self, file: &str, cause: Unknown) -> Error {
        let id = &self.id;
        Error::Model(match cause {
            Unknown::Offline => format!(
                "HF_HUB_OFFLINE is set, and the cache has neither {file} of {id} nor a record that there is none; run \
                 once online, or give the model's folder"
            ),
            Unknown::Spoilt => {
                format!("the cached {file} of {id} doesn't have the hub's hash; run once online to replace it")
            }
            Unknown::Failed(Failure::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) => format!(
                "{id:?} is not a folder, and on the hub it is missing, gated or private; for a gated model, request \
                 access on its page and set HF_TOKEN to a token of that account"
            ),
            Unknown::Failed(Failure::Status(StatusCode::NOT_FOUND)) => {
                format!("{id:?} is neither a folder nor a model that the hub has at revision {}", self.commit)
            }
            Unknown::Failed(failure) => format!("can't download {file} of {id}: {failure}"),
        })
    }
}

/// Whether this can be one part of a model's id or of a revision. It then stays inside the cache as part of a path.
fn is_name(part: &str) -> bool {
    !part.is_empty() && !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    create_parent(path).and_then(|()| fs::write(path, text))
}

#[cfg(unix)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// Links need a privilege on Windows, so the blob itself moves into the snapshot, as in Python.
#[cfg(not(unix))]
fn symlink(_: &str, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
