//! The tensors of a checkpoint. Each is mapped only while it is in use, so loading never holds the weights twice.

mod computed;
mod number_type;
mod sliced;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Component, Path};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};

use self::computed::Formula;
pub(super) use self::computed::Lora;
pub(super) use self::number_type::NumberType;
use self::sliced::Change;
use super::description::Description;
use super::fields::Fields;
use super::random;
use super::source::Source;
use crate::numerics::digest::Digest;
use crate::ops::{BlockType, Elements};
use crate::{Error, Result};

pub(super) const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The bytes in view at once when a tensor is only read through.
const WINDOW: usize = 4 << 20;

pub(crate) struct Tensors<'a> {
    entries: BTreeMap<String, Entry<'a>>,
    /// What the description's names start with and the stored names lack, such as `model.`. It is usually empty.
    omitted_prefix: String,
    /// The files' own tensors, if the entries are only slices of them.
    stored: Option<BTreeMap<String, Entry<'a>>>,
}

#[derive(Clone)]
pub(super) struct Entry<'a> {
    pub dtype: NumberType,
    pub shape: Vec<usize>,
    bytes: usize,
    place: Place<'a>,
}

#[derive(Clone)]
enum Place<'a> {
    File { file: Arc<File>, offset: usize },
    Random { seed: u64 },
    Changed { stored: Box<Entry<'a>>, change: Change },
    Computed(Arc<Formula>),
    Lent(&'a [u8]),
}

/// The numbers of one tensor, in host memory.
pub(crate) struct View<'a> {
    dtype: NumberType,
    memory: Memory<'a>,
}

enum Memory<'a> {
    Lent(&'a [u8]),
    Mapped(Mmap),
    /// Words, to be aligned for any element, and the count of bytes in use.
    Owned(Vec<u64>, usize),
}

impl<'a> Tensors<'a> {
    /// Tensors with the description's own names.
    pub(super) fn new(entries: BTreeMap<String, Entry<'a>>) -> Self {
        Self { entries, omitted_prefix: String::new(), stored: None }
    }

    pub(super) fn into_entries(self) -> BTreeMap<String, Entry<'a>> {
        self.entries
    }

    /// Reads the headers.
    pub(super) fn open(source: &Source, description: &Description) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for shard in shards(source, description)? {
            let missing = || Error::Model(format!("the shard {shard:?}, which {INDEX} lists, is missing"));
            let path = source.path(&shard)?.ok_or_else(missing)?;
            for (name, entry) in read_header(&path)? {
                let Some(name) = own_name(&name, description) else { continue };
                if entries.insert(name.clone(), entry).is_some() {
                    return Err(Error::Model(format!("the weight {name:?} is stored twice")));
                }
            }
        }
        // A decoder that was saved without its head has no module above its own.
        let name = &description.final_norm.gain.name;
        let omitted_prefix = match name.split_once('.') {
            Some((module, rest)) if !entries.contains_key(name) && entries.contains_key(rest) => format!("{module}."),
            _ => String::new(),
        };
        Ok(Self { entries, omitted_prefix, stored: None })
    }

    /// Seeded numbers for each tensor of `description`. Those in `blocks` are quantised.
    pub(super) fn random(description: &Description, blocks: &[(String, BlockType)]) -> Self {
        let blocks: BTreeMap<_, _> = blocks.iter().cloned().collect();
        let entry = |(seed, (name, shape)): (u64, (String, Vec<usize>))| {
            let plain = NumberType::Plain(if is_mxfp4(&name) { Dtype::U8 } else { Dtype::BF16 });
            let dtype = blocks.get(&name).map_or(plain, |&kind| NumberType::Blocks(kind));
            let bytes = dtype.bytes(shape.iter().product()).expect("a quantised row is whole blocks");
            (name, Entry { dtype, shape, bytes, place: Place::Random { seed } })
        };
        Self::new((0..).zip(description.tensors()).map(entry).collect())
    }

    pub(super) fn stored_names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// What the files call one of the description's tensors. The methods below take the description's names.
    pub(super) fn stored_name<'n>(&self, name: &'n str) -> &'n str {
        name.strip_prefix(&self.omitted_prefix).unwrap_or(name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(self.stored_name(name))
    }

    pub(super) fn type_and_shape(&self, name: &str) -> Option<(NumberType, &[usize])> {
        self.entries.get(self.stored_name(name)).map(|entry| (entry.dtype, &entry.shape[..]))
    }

    /// Whether two tensors that it has are the same in type, shape and every byte.
    pub(super) fn are_equal(&self, first: &str, second: &str) -> Result<bool> {
        if self.type_and_shape(first) != self.type_and_shape(second) {
            return Ok(false);
        }
        for (first, second) in self.entry(first).windows().zip(self.entry(second).windows()) {
            if first?.bytes() != second?.bytes() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The numbers of a tensor that it has.
    pub fn view(&self, name: &str) -> Result<View<'_>> {
        self.entry(name).whole()
    }

    /// The same numbers as f32.
    pub fn widened(&self, name: &str) -> Result<Vec<f32>> {
        Ok(self.view(name)?.widened())
    }

    pub(super) fn entry(&self, name: &str) -> &Entry<'a> {
        &self.entries[self.stored_name(name)]
    }

    /// A hash of every tensor's name, type, shape and data, which doesn't depend on how they are split into files.
    pub fn digest(&self) -> Result<Digest> {
        let line = |(name, entry): (&String, &Entry)| {
            let mut data = blake3::Hasher::new();
            for window in entry.windows() {
                data.update(window?.bytes());
            }
            let shape: Vec<String> = entry.shape.iter().map(usize::to_string).collect();
            Ok(format!("{name} {} {} {}\n", entry.dtype, shape.join("x"), data.finalize()))
        };
        let listing: String =
            self.stored.as_ref().unwrap_or(&self.entries).par_iter().map(line).collect::<Result<_>>()?;
        Ok(Digest(blake3::hash(listing.as_bytes()).into()))
    }
}

impl<'a> Entry<'a> {
    /// A caller's floats; `None` for other elements.
    pub fn lent(shape: &[usize], elements: Elements<'a>) -> Option<Self> {
        let (dtype, bytes): (_, &[u8]) = match elements {
            Elements::Bf16(values) => (Dtype::BF16, bytemuck::cast_slice(values)),
            Elements::F16(values) => (Dtype::F16, bytemuck::cast_slice(values)),
            Elements::F32(values) => (Dtype::F32, bytemuck::cast_slice(values)),
            Elements::Blocks(..) | Elements::Mxfp4 { .. } => return None,
        };
        let (dtype, shape) = (NumberType::Plain(dtype), shape.into());
        Some(Self { dtype, shape, bytes: bytes.len(), place: Place::Lent(bytes) })
    }

    fn whole(&self) -> Result<View<'_>> {
        self.view(0, self.bytes)
    }

    fn view(&self, start: usize, len: usize) -> Result<View<'_>> {
        let memory = match &self.place {
            Place::Lent(bytes) => Memory::Lent(&bytes[start..start + len]),
            Place::Computed(formula) => formula.compute(self, start, len)?,
            &Place::Random { seed } => {
                let (first, count) = (start / 8, len.div_ceil(8));
                let words = match self.dtype {
                    NumberType::Blocks(kind) => random::blocks::words(kind, seed, self.shape[1], first, count),
                    NumberType::Plain(Dtype::U8) => random::mxfp4_words(seed, &self.shape, first, count),
                    NumberType::Plain(_) => random::words(seed, &self.shape, first, count),
                };
                Memory::Owned(words, len)
            }
            Place::Changed { stored, change } => change.undo(stored, start, len)?,
            Place::File { file, offset } => {
                let map = map(file, MmapOptions::new().offset((offset + start) as u64).len(len).populate())
                    .map_err(|error| Error::Model(format!("can't read the weights: {error}")))?;
                let aligned = map.as_ptr().addr().is_multiple_of(self.dtype.bytes(1).unwrap_or(1));
                if aligned { Memory::Mapped(map) } else { Memory::Owned(bytemuck::pod_collect_to_vec(&map), len) }
            }
        };
        Ok(View { dtype: self.dtype, memory })
    }

    fn windows(&self) -> impl Iterator<Item = Result<View<'_>>> {
        (0..self.bytes).step_by(WINDOW).map(|start| self.view(start, WINDOW.min(self.bytes - start)))
    }
}

impl View<'_> {
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Lent(bytes) => bytes,
            Memory::Mapped(map) => map,
            Memory::Owned(words, len) => &bytemuck::cast_slice(words)[..*len],
        }
    }

    fn widened(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.elements().len()];
        self.elements().widen(0, &mut values);
        values
    }

    pub fn elements(&self) -> Elements<'_> {
        match self.dtype {
            NumberType::Blocks(kind) => Elements::Blocks(kind, self.bytes()),
            NumberType::Plain(Dtype::BF16) => Elements::Bf16(bytemuck::cast_slice(self.bytes())),
            NumberType::Plain(Dtype::F16) => Elements::F16(bytemuck::cast_slice(self.bytes())),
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

/// The file that holds the weights, or else the index of their shards.
pub(super) fn weights_file(source: &Source) -> Result<&'static str> {
    // Looking in the cache first spares a sharded model a request for the single file.
    let is_single = source.has_locally(SINGLE) || (!source.has_locally(INDEX) && source.path(SINGLE)?.is_some());
    Ok(if is_single { SINGLE } else { INDEX })
}

/// Whether a description's tensor is one of the two, of bytes, that hold a matrix in MXFP4.
pub(super) fn is_mxfp4(name: &str) -> bool {
    name.ends_with("_blocks") || name.ends_with("_scales")
}

/// A stored tensor's name without what wraps the text model, which checkpoints come with and without; `None` for one
/// that isn't loaded. The hash of the weights goes by these names.
pub(super) fn own_name(stored: &str, description: &Description) -> Option<String> {
    const WRAPPERS: [(&str, &str); 3] =
        [("transformer.", ""), ("model.language_model.", "model."), ("language_model.", "")];
    let unwrapped = WRAPPERS.iter().find_map(|(wrapper, own)| Some(format!("{own}{}", stored.strip_prefix(wrapper)?)));
    let name = unwrapped.unwrap_or_else(|| stored.into());
    (!description.unloaded.iter().any(|prefix| name.starts_with(prefix))).then_some(name)
}

/// The names of the files that hold the weights that are loaded.
fn shards(source: &Source, description: &Description) -> Result<Vec<String>> {
    if weights_file(source)? == SINGLE {
        return Ok(vec![SINGLE.into()]);
    }
    let index = Fields::parse(INDEX, &source.text(INDEX)?.ok_or_else(|| source.lacks(SINGLE))?)?;
    let mut map: BTreeMap<String, String> = index.or("weight_map", BTreeMap::new())?;
    map.retain(|name, _| own_name(name, description).is_some());
    let mut names: Vec<String> = map.into_values().collect();
    names.sort_unstable();
    names.dedup();
    let inside = |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    match names.iter().find(|name| !inside(name)) {
        Some(name) => Err(index.error(format_args!("the shard {name:?} is outside the model's folder"))),
        None => Ok(names),
    }
}

pub(super) fn read_header(path: &Path) -> Result<Vec<(String, Entry<'static>)>> {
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
        (name, Entry { dtype: NumberType::Plain(info.dtype), shape: info.shape.clone(), bytes: end - start, place })
    });
    Ok(entries.collect())
}
