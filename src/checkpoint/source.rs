//! Where a checkpoint's files come from: a folder, the hub or a seed.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::adapter::ADAPTER_CONFIG;
use super::gguf::{self, file_names};
use super::{OpenOptions, random};
use crate::{Error, Result};

const ONLY_SAFETENSORS: &str = "only a GGUF, or a folder with config.json and safetensors, is supported";

pub(super) enum Source {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Box<super::hub::Snapshot>),
    Random(serde_json::Value),
}

impl Source {
    /// Where the model with this name is, and its file there if it is a GGUF.
    pub fn open(name: &str, options: &OpenOptions) -> Result<(Self, Option<String>)> {
        let path = Path::new(name);
        let local = if name.starts_with(random::PREFIX) {
            (Self::Random(random::config(name)?), None)
        } else if path.is_dir() {
            (Self::Folder(path.into()), None)
        } else if let (true, Some(folder), Some(file)) = (gguf::is_gguf(path), path.parent(), path.file_name()) {
            (Self::Folder(folder.into()), Some(file.display().to_string()))
        } else if path.exists() {
            let kind = foreign_format(name).unwrap_or("a single");
            return Err(Error::Model(format!("{name:?} is {kind} file; {ONLY_SAFETENSORS}")));
        } else if name.ends_with(".gguf") && !name.contains(':') {
            return Err(Error::Model(format!("there is no file {name:?}; for one on the hub, give OWNER/REPO:TAG")));
        } else {
            return Self::remote(name, options);
        };
        match &options.revision {
            Some(_) => Err(Error::Model(format!("a revision applies only to a model on the hub, not to {name:?}"))),
            None => Ok(local),
        }
    }

    #[cfg(feature = "hub")]
    fn remote(name: &str, options: &OpenOptions) -> Result<(Self, Option<String>)> {
        use super::hub::Snapshot;
        let (snapshot, file) = match name.split_once(':') {
            Some((id, tag)) => Snapshot::open_gguf(id, tag, options).map(|(snapshot, file)| (snapshot, Some(file)))?,
            None => (Snapshot::open(name, options)?, None),
        };
        Ok((Self::Hub(snapshot.into()), file))
    }

    #[cfg(not(feature = "hub"))]
    fn remote(name: &str, _: &OpenOptions) -> Result<(Self, Option<String>)> {
        Err(Error::Model(format!("there is no model folder {name:?}, and this build has no hub client")))
    }

    /// The commit of a model from the hub.
    pub fn revision(&self) -> Option<&str> {
        match self {
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => Some(&snapshot.commit),
            _ => None,
        }
    }

    fn folder(&self) -> Option<PathBuf> {
        match self {
            Self::Folder(folder) => Some(folder.clone()),
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => Some(snapshot.folder()),
            Self::Random(_) => None,
        }
    }

    pub fn has_locally(&self, file: &str) -> bool {
        self.folder().is_some_and(|folder| folder.join(file).is_file())
    }

    /// Where a file is, once it is downloaded; `None` if the model has no such file.
    pub fn path(&self, file: &str) -> Result<Option<PathBuf>> {
        match self {
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => snapshot.path(file),
            _ => Ok(self.folder().map(|folder| folder.join(file)).filter(|path| path.is_file())),
        }
    }

    /// Gives `read` a file from byte `start` on, and the file's size. Of one on the hub, only what is read is fetched.
    pub fn read<T: Send>(
        &self,
        file: &str,
        start: u64,
        read: impl FnOnce(&mut dyn Read, u64) -> T + Send,
    ) -> Result<T> {
        #[cfg(feature = "hub")]
        if let Self::Hub(snapshot) = self
            && !self.has_locally(file)
        {
            return snapshot.stream(file, start, read);
        }
        let path = self.path(file)?.ok_or_else(|| Error::Model(format!("the file {file:?} is missing")))?;
        let open = || {
            let mut file = File::open(&path)?;
            file.seek(SeekFrom::Start(start))?;
            Ok(read(&mut &file, file.metadata()?.len()))
        };
        open().map_err(|error| unreadable(&path, &error))
    }

    /// A text file, without what an editor or a Git checkout may have added: a byte-order mark and CRLF line ends.
    pub fn text(&self, file: &str) -> Result<Option<String>> {
        match self {
            Self::Random(config) => Ok(random::text(config, file)),
            _ => self.path(file)?.as_deref().map(read_text).transpose(),
        }
    }

    /// [`text`](Self::text), except that a cached model lacks the file if the hub can't be asked about it.
    pub fn text_if_known(&self, file: &str) -> Result<Option<String>> {
        match self {
            Self::Random(_) => self.text(file),
            _ => self.path_if_known(file)?.as_deref().map(read_text).transpose(),
        }
    }

    /// The same file as it is.
    pub fn bytes_if_known(&self, file: &str) -> Result<Option<Vec<u8>>> {
        let read = |path: PathBuf| fs::read(&path).map_err(|error| unreadable(&path, &error));
        match self {
            Self::Random(_) => Ok(self.text(file)?.map(String::into_bytes)),
            _ => self.path_if_known(file)?.map(read).transpose(),
        }
    }

    pub fn has_adapter(&self) -> Result<bool> {
        Ok(self.path_if_known(ADAPTER_CONFIG)?.is_some())
    }

    fn path_if_known(&self, file: &str) -> Result<Option<PathBuf>> {
        match self {
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => snapshot.path_if_known(file),
            _ => self.path(file),
        }
    }

    /// The error for a file that the model must have.
    pub fn lacks(&self, file: &str) -> Error {
        let (place, mut names): (String, Vec<String>) = match self {
            #[cfg(feature = "hub")]
            Self::Hub(snapshot) => (snapshot.id().into(), snapshot.list()),
            _ => {
                let folder = self.folder().unwrap_or_default();
                let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
                (folder.display().to_string(), entries.map(|entry| entry.file_name().display().to_string()).collect())
            }
        };
        names.sort_unstable();
        let ggufs: Vec<_> = file_names::models(&names).collect();
        if matches!(self, Self::Folder(_)) && !ggufs.is_empty() {
            let ggufs = ggufs.join(", ");
            return Error::Model(format!("{place} has no {file}, but it has GGUFs; give the path of one: {ggufs}"));
        } else if let Some(error) = file_names::needs_tag(&place, file, &names) {
            return error;
        }
        let foreign = names.iter().filter_map(|name| Some((name, foreign_format(name)?))).min();
        Error::Model(match foreign.filter(|_| !names.iter().any(|name| name.ends_with(".safetensors"))) {
            Some((name, kind)) => format!("{place} has no {file}, and {name:?} is {kind} file; {ONLY_SAFETENSORS}"),
            None => format!("{place} has no {file}"),
        })
    }
}

fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).map_err(|error| unreadable(path, &error))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    Error::Model(format!("can't read {}: {error}", path.display()))
}

fn foreign_format(name: &str) -> Option<&'static str> {
    match Path::new(name).extension()?.to_str()? {
        "bin" | "pt" | "pth" | "ckpt" | "pkl" if !name.contains("training_args") => Some("a pickle"),
        _ => None,
    }
}
