//! The tensors of a checkpoint. Each is mapped only while it is in use, so loading never holds the weights twice.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::path::{Component, Path};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};

use super::fields::Fields;
use super::layout::{self, Inventory};
use super::source::Source;
use super::{Config, random};
use crate::numerics::Operand;
use crate::numerics::digest::Digest;
use crate::ops::Elements;
use crate::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The bytes in view at once when a tensor is only read through.
const WINDOW: usize = 4 << 20;

pub(crate) struct Tensors {
    entries: BTreeMap<String, Entry>,
    /// The narrowest operand that holds every matrix exactly.
    pub operand: Operand,
    /// Whether the output matrix is the embedding.
    pub tied: bool,
}

struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: usize,
    place: Place,
}

enum Place {
    File { file: Arc<File>, offset: usize },
    Random { seed: u64 },
}

/// The numbers of one tensor, in host memory.
pub(crate) struct View {
    dtype: Dtype,
    memory: Memory,
}

enum Memory {
    Mapped(Mmap),
    /// Words, to be aligned for any element, and the count of bytes in use.
    Owned(Vec<u64>, usize),
}

impl Tensors {
    /// Reads the headers, and checks every name, shape and type against `config`.
    pub(super) fn open(source: &Source, config: &Config) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for shard in shards(source)? {
            let missing = || Error::Model(format!("the shard {shard:?}, which {INDEX} lists, is missing"));
            let path = source.path(&shard)?.ok_or_else(missing)?;
            for (name, entry) in read_header(&path)? {
                let name = name.strip_prefix("transformer.").unwrap_or(&name);
                if entries.insert(name.to_owned(), entry).is_some() {
                    return Err(Error::Model(format!("the weight {name:?} is stored twice")));
                }
            }
        }
        let mut tensors = Self { entries, operand: Operand::Bf16, tied: config.tied };
        let output = format!("{}.weight", layout::OUTPUT);
        let has_output = tensors.entries.contains_key(&output);
        tensors.check(&Inventory::of(config, config.tied && !has_output)?)?;
        // Some tied checkpoints store the matrix twice. If the copies differ, transformers uses both.
        if config.tied && has_output {
            let embedding = format!("{}.weight", layout::embedding_stem(config));
            tensors.tied = tensors.entries[&embedding].equals(&tensors.entries[&output])?;
        }
        Ok(tensors)
    }

    pub(super) fn random(config: &Config) -> Result<Self> {
        let entry = |(seed, (name, shape)): (u64, (String, Vec<usize>))| {
            let bytes = 2 * shape.iter().product::<usize>();
            (name, Entry { dtype: Dtype::BF16, shape, bytes, place: Place::Random { seed } })
        };
        let entries = (0..).zip(Inventory::of(config, config.tied)?.0).map(entry).collect();
        Ok(Self { entries, operand: Operand::Bf16, tied: config.tied })
    }

    fn check(&mut self, inventory: &Inventory) -> Result<()> {
        for (name, shape) in &inventory.0 {
            let refuse = |problem: String| Err(Error::Model(format!("the weight {name:?} {problem}")));
            let Some(entry) = self.entries.get(name) else { return refuse("is missing".into()) };
            if !matches!(entry.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
                return refuse(format!("has the type {}; only bf16, f16 and f32 are supported", entry.dtype));
            }
            if entry.shape != *shape {
                return refuse(format!("has the shape {:?}, but config.json implies {shape:?}", entry.shape));
            }
            if shape.len() == 2 && entry.dtype != Dtype::BF16 {
                self.operand = Operand::F32;
            }
        }
        let expected: HashSet<&String> = inventory.0.iter().map(|(name, _)| name).collect();
        match self.entries.keys().find(|name| !expected.contains(name) && !layout::is_buffer(name)) {
            Some(name) => {
                Err(Error::Model(format!("the weight {name:?} is unexpected: config.json has no use for it")))
            }
            None => Ok(()),
        }
    }

    /// A tensor of the inventory.
    pub fn view(&self, name: &str) -> Result<View> {
        let entry = &self.entries[name];
        entry.view(0, entry.bytes)
    }

    /// A hash of every tensor's name, type, shape and data, which doesn't depend on how they are split into files.
    pub(super) fn digest(&self) -> Result<Digest> {
        let line = |(name, entry): (&String, &Entry)| {
            let mut data = blake3::Hasher::new();
            for window in entry.windows() {
                data.update(window?.bytes());
            }
            let shape: Vec<String> = entry.shape.iter().map(usize::to_string).collect();
            Ok(format!("{name} {} {} {}\n", entry.dtype, shape.join("x"), data.finalize()))
        };
        let listing: String = self.entries.par_iter().map(line).collect::<Result<_>>()?;
        Ok(Digest(blake3::hash(listing.as_bytes()).into()))
    }
}

impl Entry {
    fn view(&self, start: usize, len: usize) -> Result<View> {
        let memory = match &self.place {
            Place::Random { seed } => Memory::Owned(random::words(*seed, &self.shape, start / 8, len.div_ceil(8)), len),
            Place::File { file, offset } => {
                let map = map(file, MmapOptions::new().offset((offset + start) as u64).len(len).populate())
                    .map_err(|error| Error::Model(format!("can't read the weights: {error}")))?;
                let aligned = map.as_ptr().addr().is_multiple_of(self.dtype.bitsize().div_ceil(8));
                if aligned { Memory::Mapped(map) } else { Memory::Owned(bytemuck::pod_collect_to_vec(&map), len) }
            }
        };
        Ok(View { dtype: self.dtype, memory })
    }

    fn windows(&self) -> impl Iterator<Item = Result<View>> {
        (0..self.bytes).step_by(WINDOW).map(|start| self.view(start, WINDOW.min(self.bytes - start)))
    }

    fn equals(&self, other: &Self) -> Result<bool> {
        for (own, others) in self.windows().zip(other.windows()) {
            if own?.bytes() != others?.bytes() {
                return Ok(false);
            }
        }
        Ok(self.dtype == other.dtype)
    }
}

impl View {
    fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Mapped(map) => map,
            Memory::Owned(words, len) => &bytemuck::cast_slice(words)[..*len],
        }
    }

    pub fn elements(&self) -> Elements<'_> {
        match self.dtype {
            Dtype::BF16 => Elements::Bf16(bytemuck::cast_slice(self.bytes())),
            Dtype::F16 => Elements::F16(bytemuck::cast_slice(self.bytes())),
            _ => Elements::F32(bytemuck::cast_slice(self.bytes())),
        }
    }
}

#[allow(unsafe_code)]
fn map(file: &File, options: &MmapOptions) -> std::io::Result<Mmap> {
    // SAFETY: the mapping is read-only and every bit pattern is a valid number. As with any loader that maps weights,
    // nothing may rewrite the file in place meanwhile; the hub's cache only ever renames finished files.
    unsafe { options.map(file) }
}

/// The names of the files that hold the weights.
fn shards(source: &Source) -> Result<Vec<String>> {
    // Looking in the cache first spares a sharded model a request for the single file.
    if !source.has_locally(SINGLE) && (source.has_locally(INDEX) || source.path(SINGLE)?.is_none()) {
        let index = Fields::parse(INDEX, &source.text(INDEX)?.ok_or_else(|| source.lacks(SINGLE))?)?;
        let map: BTreeMap<String, String> = index.or("weight_map", BTreeMap::new())?;
        let mut names: Vec<String> = map.into_values().collect();
        names.sort_unstable();
        names.dedup();
        let inside = |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        return match names.iter().find(|name| !inside(name)) {
            Some(name) => Err(index.error(format_args!("the shard {name:?} is outside the model's folder"))),
            None => Ok(names),
        };
    }
    Ok(vec![SINGLE.into()])
}

fn read_header(path: &Path) -> Result<Vec<(String, Entry)>> {
    let unreadable = |error| Error::Model(format!("can't read {}: {error}", path.display()));
    let file = Arc::new(File::open(path).map_err(unreadable)?);
    let map = map(&file, &MmapOptions::new()).map_err(unreadable)?;
    let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|error| {
        let lfs = map.starts_with(b"version https://git-lfs");
        let problem = if lfs { "is a Git LFS pointer; run `git lfs pull`" } else { "is truncated or damaged" };
        Error::Model(format!("{} {problem} ({error})", path.display()))
    })?;
    let entries = metadata.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let place = Place::File { file: Arc::clone(&file), offset: size_of::<u64>() + header + start };
        (name, Entry { dtype: info.dtype, shape: info.shape.clone(), bytes: end - start, place })
    });
    Ok(entries.collect())
}
