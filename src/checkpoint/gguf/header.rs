//! The start of one GGUF file: its metadata, and where each tensor lies.
//!
//! No count in the file is trusted. Memory grows only with the bytes that have been read.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;

use serde_json::{Map, Value};

use super::types;
use crate::checkpoint::tensors::NumberType;
use crate::numerics::digest::Digest;

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
/// The largest real header, with 262,144 tokens and their merges, has 16 MiB.
const MAX_BYTES: usize = 256 << 20;
/// The most keys, and the most tensors.
const MAX_ENTRIES: u64 = 1 << 16;
/// The most elements in all lists together, apart from the vocabulary's.
const MAX_ELEMENTS: usize = 1 << 20;
const MAX_NAME: usize = 256;
const MAX_DIMENSIONS: u32 = 4;
const READ_AHEAD: usize = 256 << 10;

/// The lists with an element for each token or merge. They are decoded only when a tokenizer is built.
const LONG_LISTS: [&str; 4] =
    ["tokenizer.ggml.tokens", "tokenizer.ggml.merges", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"];

// The numbers of the metadata's types.
const I32: u32 = 5;
const F32: u32 = 6;
const STRING: u32 = 8;
const LIST: u32 = 9;

/// What is wrong, as a clause that can follow the file's name.
type Problem = String;

pub(super) struct Header {
    /// The header as it is stored.
    pub bytes: Vec<u8>,
    /// All metadata but the long lists.
    pub values: Map<String, Value>,
    /// Where each key's entry is in `bytes`.
    entries: BTreeMap<String, Range<usize>>,
    long_lists: BTreeMap<String, LongList>,
    pub tensors: Vec<StoredTensor>,
}

struct LongList {
    element_type: u32,
    elements: Range<usize>,
}

#[derive(Clone)]
pub(super) struct StoredTensor {
    pub name: String,
    pub number_type: NumberType,
    /// The outermost dimension first, as in safetensors. The file has them the other way round.
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: usize,
    pub bytes: usize,
}

impl Header {
    /// Reads the header of a file of `size` bytes, and checks that every tensor lies inside it.
    pub fn read(file: &mut dyn Read, size: u64) -> Result<Self, Problem> {
        let mut reader = Reader { file, size, bytes: Vec::new(), position: 0, elements: 0 };
        reader.magic_and_version()?;
        let (tensor_count, key_count) = (reader.count("tensors")?, reader.count("keys")?);
        let (mut values, mut entries, mut long_lists) = (Map::new(), BTreeMap::new(), BTreeMap::new());
        for _ in 0..key_count {
            let start = reader.position;
            let (key, value_type) = (reader.name()?, reader.u32()?);
            if value_type == LIST && LONG_LISTS.contains(&key.as_str()) {
                long_lists.insert(key.clone(), reader.long_list()?);
            } else {
                values.insert(key.clone(), reader.value(value_type)?);
            }
            if entries.insert(key.clone(), start..reader.position).is_some() {
                return Err(format!("is damaged: it has the key {key:?} twice"));
            }
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>, _>>()?;

        let alignment = values.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment = alignment.filter(|&bytes| bytes.is_power_of_two() && bytes <= 1 << 30);
        let alignment = alignment.ok_or("is damaged: general.alignment is not a power of two")? as usize;
        place(&mut tensors, reader.position.next_multiple_of(alignment), size)?;
        reader.bytes.truncate(reader.position);
        reader.bytes.shrink_to_fit();
        Ok(Self { bytes: reader.bytes, values, entries, long_lists, tensors })
    }

    /// The elements of a long list of strings.
    pub fn strings(&self, key: &str) -> Option<impl Iterator<Item = &[u8]>> {
        let list = self.long_lists.get(key).filter(|list| list.element_type == STRING)?;
        let mut rest = &self.bytes[list.elements.clone()];
        Some(std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            let string;
            (string, rest) = after.split_at(u64::from_le_bytes(*length) as usize);
            Some(string)
        }))
    }

    /// The elements of a long list of f32 or i32.
    pub fn numbers(&self, key: &str) -> Option<Vec<f32>> {
        let list = self.long_lists.get(key)?;
        let numbers = self.bytes[list.elements.clone()].as_chunks().0.iter();
        match list.element_type {
            F32 => Some(numbers.map(|&bytes| f32::from_le_bytes(bytes)).collect()),
            I32 => Some(numbers.map(|&bytes| i32::from_le_bytes(bytes) as f32).collect()),
            _ => None,
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// The hash of the entries whose keys start with `prefix`, as they are stored, in the order of their keys.
    pub fn digest(&self, prefix: &str) -> Digest {
        let mut hasher = blake3::Hasher::new();
        for (_, entry) in self.entries.iter().filter(|(key, _)| key.starts_with(prefix)) {
            hasher.update(&self.bytes[entry.clone()]);
        }
        Digest(hasher.finalize().into())
    }
}

/// Makes each offset count from the start of the file, and not from `data`, where the first tensor lies.
fn place(tensors: &mut [StoredTensor], data: usize, size: u64) -> Result<(), Problem> {
    tensors.sort_by_key(|tensor| tensor.offset);
    let mut end = data;
    for StoredTensor { name, offset, bytes, .. } in tensors {
        *offset = offset.saturating_add(data);
        if *offset < end {
            return Err(format!("is damaged: the tensor {name:?} overlaps another"));
        }
        end = offset.saturating_add(*bytes);
        if end as u64 > size {
            return Err(format!("is truncated: it has {size} bytes, and the tensor {name:?} ends at byte {end}"));
        }
    }
    Ok(())
}

struct Reader<'a> {
    file: &'a mut dyn Read,
    size: u64,
    /// All that has been read, which may go beyond `position`.
    bytes: Vec<u8>,
    position: usize,
    /// The elements of the lists that have been decoded.
    elements: usize,
}

impl Reader<'_> {
    fn take(&mut self, count: u64) -> Result<&[u8], Problem> {
        let (start, end) = (self.position, count.saturating_add(self.position as u64));
        if end > self.bytes.len() as u64 {
            self.read_to(end)?;
        }
        self.position = end as usize;
        Ok(&self.bytes[start..self.position])
    }

    #[cold]
    fn read_to(&mut self, end: u64) -> Result<(), Problem> {
        let truncated = || "is truncated or damaged: it ends inside its header".into();
        if end > self.size {
            return Err(truncated());
        } else if end > MAX_BYTES as u64 {
            return Err(format!("is damaged: its header would have more than {} MiB", MAX_BYTES >> 20));
        }
        let wanted = (end as usize - self.bytes.len()).max(READ_AHEAD) as u64;
        self.file.take(wanted).read_to_end(&mut self.bytes).map_err(|error| format!("can't be read: {error}"))?;
        if end > self.bytes.len() as u64 { Err(truncated()) } else { Ok(()) }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        Ok(self.take(N as u64)?.try_into().expect("N bytes were taken"))
    }

    fn u32(&mut self) -> Result<u32, Problem> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Problem> {
        self.array().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<&[u8], Problem> {
        let length = self.u64()?;
        self.take(length)
    }

    /// A key, or the name of a tensor.
    fn name(&mut self) -> Result<String, Problem> {
        let name = str::from_utf8(self.string()?).ok().filter(|name| (1..=MAX_NAME).contains(&name.len()));
        name.map(String::from).ok_or_else(|| format!("is damaged: a name is not 1 to {MAX_NAME} bytes of UTF-8"))
    }

    fn count(&mut self, of: &str) -> Result<u64, Problem> {
        match self.u64()? {
            count @ ..=MAX_ENTRIES => Ok(count),
            count => Err(format!("is damaged: it claims {count} {of}, and the most is {MAX_ENTRIES}")),
        }
    }

    fn magic_and_version(&mut self) -> Result<(), Problem> {
        if self.array()? != *MAGIC {
            let is_pointer = self.bytes.starts_with(b"version https://git-lfs");
            return Err(if is_pointer { "is a Git LFS pointer; run `git lfs pull`" } else { "is not a GGUF" }.into());
        }
        match self.u32()? {
            2 | 3 => Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => Err("is big-endian, which is not supported".into()),
            version => Err(format!("has the GGUF version {version}; only 2 and 3 are supported")),
        }
    }

    fn value(&mut self, value_type: u32) -> Result<Value, Problem> {
        if value_type != LIST {
            return self.scalar(value_type);
        }
        let (element_type, count) = (self.u32()?, self.u64()?);
        self.elements = self.elements.saturating_add(count as usize);
        if self.elements > MAX_ELEMENTS {
            return Err(format!("is damaged: its lists have more than {MAX_ELEMENTS} elements"));
        }
        (0..count).map(|_| self.scalar(element_type)).collect()
    }

    fn scalar(&mut self, value_type: u32) -> Result<Value, Problem> {
        Ok(match value_type {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            I32 => i32::from_le_bytes(self.array()?).into(),
            F32 => decimal(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            STRING => String::from_utf8_lossy(self.string()?).into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => decimal(f64::from_le_bytes(self.array()?)),
            _ => return Err(format!("is damaged: a value has the type {value_type}")),
        })
    }

    fn long_list(&mut self) -> Result<LongList, Problem> {
        let (element_type, count) = (self.u32()?, self.u64()?);
        let start = self.position;
        match element_type {
            STRING => (0..count).try_for_each(|_| self.string().map(drop))?,
            F32 | I32 => _ = self.take(count.saturating_mul(4))?,
            _ => return Err(format!("is damaged: a list of its vocabulary has the type {element_type}")),
        }
        Ok(LongList { element_type, elements: start..self.position })
    }

    fn tensor(&mut self) -> Result<StoredTensor, Problem> {
        let (name, dimensions) = (self.name()?, self.u32()?);
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return Err(format!("is damaged: the tensor {name:?} has {dimensions} dimensions"));
        }
        let mut shape = (0..dimensions).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>, Problem>>()?;
        let number_type = types::of_id(self.u32()?).map_err(|problem| format!("has the tensor {name:?} {problem}"))?;
        let bytes = number_type.bytes(shape[0]).filter(|_| !shape.contains(&0));
        let bytes = bytes.and_then(|row| shape[1..].iter().copied().try_fold(row, usize::checked_mul));
        shape.reverse();
        let impossible = || format!("is damaged: the tensor {name:?} of {number_type} can't have the shape {shape:?}");
        let bytes = bytes.ok_or_else(impossible)?;
        Ok(StoredTensor { name, number_type, shape, offset: self.u64()? as usize, bytes })
    }
}

/// A setting as the converter found it in config.json: 1e-5 or 0.22, and not the f32 nearest to that. One that is not
/// finite stays as text, so that whatever reads it refuses it.
pub(super) fn decimal(value: f64) -> Value {
    let text = if f64::from(value as f32) == value { (value as f32).to_string() } else { value.to_string() };
    text.parse().ok().and_then(serde_json::Number::from_f64).map_or(text.into(), Value::Number)
}
