//! A model in llama.cpp's format, in one file or several.
//!
//! Its metadata becomes the config.json of a family (`config`), and the family's description is then pointed at the
//! file's tensors (`layout`). So no forward pass is described here.

mod architectures;
mod config;
pub(super) mod file_names;
mod header;
mod layout;
mod slices;
mod types;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use self::architectures::Architecture;
use self::config::Translation;
use self::file_names::SplitName;
use self::header::{Header, MAGIC, StoredTensor};
pub(super) use self::slices::Slice;
use super::description::Description;
use super::fields::Fields;
use super::source::Source;
use super::tensors::{Entry, NumberType, Tensors};
use crate::numerics::digest::Digest;
use crate::ops::Storage;
use crate::{Error, Result};

/// What errors call the metadata.
const METADATA: &str = "the GGUF's metadata";

/// The headers of a model's files.
pub(crate) struct Gguf {
    /// Each file's name in its [`Source`], and its header. The first has the metadata.
    files: Vec<(String, Header)>,
    /// Each tensor, with the index of its file.
    tensors: BTreeMap<String, (usize, StoredTensor)>,
    metadata: Fields,
    /// Where each of the description's tensors is.
    slices: Vec<Slice>,
}

/// What a GGUF has in place of a checkpoint's two configs.
pub(super) struct Configs {
    pub fields: Fields,
    /// The hash of the architecture's metadata.
    pub digest: Digest,
    pub generation: Fields,
}

/// Whether a file is meant to be a GGUF. Ollama's have no extension.
pub(super) fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let mut has_magic = || File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *MAGIC;
    path.is_file() && (path.extension().is_some_and(|extension| extension == "gguf") || has_magic())
}

impl Gguf {
    /// Reads the header of `file`, and those of the other parts if the model is split. It downloads no weights.
    pub(super) fn open(source: &Source, file: &str) -> Result<Self> {
        let split = SplitName::of(file);
        let count = split.as_ref().map_or(1, |split| split.count);
        let (mut files, mut tensors) = (Vec::new(), BTreeMap::new());
        for index in 0..count {
            let name = split.as_ref().map_or(file.into(), |split| split.part(index));
            let refuse = |problem: &dyn Display| Error::Model(format!("{name:?} {problem}"));
            let header = source.read(&name, 0, Header::read)?.map_err(|problem| refuse(&problem))?;
            let stated = |key| header.values.get(key).and_then(serde_json::Value::as_u64).unwrap_or(0) as usize;
            let (stated_index, stated_count) = (stated("split.no"), stated("split.count").max(1));
            if (stated_index, stated_count) != (index, count) {
                let part = format!("part {} of {stated_count}", stated_index.saturating_add(1));
                return Err(refuse(&format_args!(
                    "is {part}, which its name must say, as in NAME-00001-of-00002.gguf"
                )));
            }
            for tensor in &header.tensors {
                if tensors.insert(tensor.name.clone(), (index, tensor.clone())).is_some() {
                    return Err(refuse(&format_args!("is damaged: the tensor {:?} is stored twice", tensor.name)));
                }
            }
            files.push((name, header));
        }
        let metadata = Fields::new(METADATA, std::mem::take(&mut files[0].1.values));
        Ok(Self { files, tensors, metadata, slices: Vec::new() })
    }

    /// All metadata but the lists that [`strings`](Self::strings) and [`numbers`](Self::numbers) give.
    pub fn metadata(&self) -> &Fields {
        &self.metadata
    }

    /// The vocabulary's tokens or merges.
    pub fn strings(&self, key: &str) -> Result<impl Iterator<Item = &[u8]>> {
        self.files[0].1.strings(key).ok_or_else(|| self.metadata.error(format_args!("{key} must be a list of strings")))
    }

    /// A number for each of the vocabulary's `count` tokens; `default` for all if the key is absent.
    pub fn numbers(&self, key: &str, count: usize, default: f32) -> Result<Vec<f32>> {
        let header = &self.files[0].1;
        let numbers = if header.has(key) { header.numbers(key) } else { Some(vec![default; count]) };
        let wrong = || self.metadata.error(format_args!("{key} must have a number for each of {count} tokens"));
        numbers.filter(|numbers| numbers.len() >= count).ok_or_else(wrong)
    }

    /// The hash of the metadata whose keys start with `prefix`.
    pub fn digest(&self, prefix: &str) -> Digest {
        self.files[0].1.digest(prefix)
    }

    /// Whether any tensor is stored in blocks of integers.
    pub(super) fn is_quantised(&self) -> bool {
        self.tensors.values().any(|(_, tensor)| matches!(tensor.number_type, NumberType::Blocks(_)))
    }

    pub(super) fn configs(&self, source: &Source) -> Result<Configs> {
        let architecture = Architecture::of(self)?;
        Ok(Configs {
            fields: Translation::run(self, source, architecture)?,
            digest: self.digest(&format!("{}.", architecture.name)),
            generation: config::generation(&self.metadata),
        })
    }

    /// Points the description that its family makes of [`configs`](Self::configs) at this model's tensors, and settles
    /// each matrix's storage.
    pub(super) fn lay_out(&mut self, description: &mut Description) -> Result<()> {
        self.slices = layout::lay_out(self, Architecture::of(self)?, description)?;
        // Converters leave a few small matrices in F32, such as routers. Those alone don't widen a model.
        let matrices: Vec<_> = description.matrices_mut().collect();
        let weights = |storage| {
            let stored_so = matrices.iter().filter(|matrix| matrix.storage == storage);
            stored_so.map(|matrix| matrix.bytes() / storage.bytes(1)).sum::<usize>()
        };
        if !self.is_quantised() && weights(Storage::F32) > weights(Storage::Bf16) {
            description.widen();
        }
        Ok(())
    }

    /// Fetches the files, and returns the description's tensors.
    ///
    /// An F32 matrix among BF16 ones becomes BF16 again if that loses nothing, as when the converter has widened it.
    /// The model then has the bits of its safetensors.
    pub(super) fn weights(&self, source: &Source, description: &mut Description) -> Result<Tensors<'static>> {
        let mut tensors = Tensors::sliced(self.entries(source)?, &self.slices);
        let mut matrices: Vec<_> = description.matrices_mut().collect();
        if matrices.iter().any(|matrix| matrix.storage == Storage::Bf16) {
            for matrix in matrices.iter_mut().filter(|matrix| matrix.storage == Storage::F32) {
                let mut is_narrow = true;
                for part in &matrix.parts {
                    is_narrow &= tensors.narrow(&part.weight())?;
                }
                matrix.storage = if is_narrow { Storage::Bf16 } else { Storage::F32 };
            }
        }
        Ok(tensors)
    }

    /// Fetches the files, and returns every tensor as it is stored.
    fn entries(&self, source: &Source) -> Result<BTreeMap<String, Entry<'static>>> {
        let open = |(name, header): &(String, Header)| {
            let path = source.path(name)?.ok_or_else(|| source.lacks(name))?;
            let unreadable = |error| Error::Model(format!("can't read {}: {error}", path.display()));
            let (mut file, mut start) = (File::open(&path).map_err(unreadable)?, vec![0; header.bytes.len()]);
            // The header may have come from the hub, ahead of the download whose hash was checked.
            file.read_exact(&mut start).map_err(unreadable)?;
            let end = header.tensors.last().map_or(0, |last| last.offset + last.bytes);
            if start != header.bytes || file.metadata().map_err(unreadable)?.len() < end as u64 {
                return Err(Error::Model(format!("{name:?} has changed since its header was read")));
            }
            Ok(Arc::new(file))
        };
        let files = self.files.iter().map(open).collect::<Result<Vec<_>>>()?;
        let entries = self.tensors.iter().map(|(name, (file, tensor))| {
            let StoredTensor { number_type, shape, offset, bytes, .. } = tensor.clone();
            (name.clone(), Entry::in_file(number_type, shape, Arc::clone(&files[*file]), offset..offset + bytes))
        });
        Ok(entries.collect())
    }

    fn required(&self, name: &str) -> Result<&StoredTensor> {
        self.tensor(name).ok_or_else(|| Error::Model(format!("the tensor {name:?} is missing")))
    }

    fn tensor(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(name).map(|(_, tensor)| tensor)
    }

    /// A short vector that belongs to the config, if the model has it.
    fn settings(&self, source: &Source, name: &str) -> Result<Option<Vec<f32>>> {
        const MAX_BYTES: usize = 4096;
        let Some((file, tensor)) = self.tensors.get(name) else { return Ok(None) };
        if tensor.number_type != NumberType::Plain(safetensors::Dtype::F32) || tensor.bytes > MAX_BYTES {
            return Err(Error::Model(format!("the tensor {name:?} must be a short vector of F32")));
        }
        let mut bytes = vec![0; tensor.bytes];
        let read = source.read(&self.files[*file].0, tensor.offset as u64, |file, _| file.read_exact(&mut bytes))?;
        read.map_err(|error| Error::Model(format!("can't read the tensor {name:?}: {error}")))?;
        Ok(Some(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()))
    }
}
