//! Tensors that are parts of a GGUF's, with the converter's changes undone.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use safetensors::Dtype;

use super::{Entry, Memory, NumberType, Place, Tensors};
use crate::Result;
use crate::checkpoint::gguf::Slice;
use crate::ops::Elements;

/// What is undone as a tensor is read.
#[derive(Clone, Copy)]
pub(super) enum Change {
    /// In each head of this many rows, the two halves were interleaved, so that RoPE's pairs are neighbours.
    PairedHeads(usize),
    /// Its bf16 numbers were widened to f32.
    Widened,
}

impl Tensors<'static> {
    pub(in crate::checkpoint) fn sliced(stored: BTreeMap<String, Entry<'static>>, slices: &[Slice]) -> Self {
        let entry = |slice: &Slice| {
            let Entry { dtype, place: Place::File { file, offset }, .. } = &stored[&slice.stored] else {
                unreachable!("a stored tensor lies in a file")
            };
            let bytes = offset + slice.bytes.start..offset + slice.bytes.end;
            let entry = Entry::in_file(*dtype, slice.shape.clone(), Arc::clone(file), bytes);
            (slice.name.clone(), slice.paired_heads.into_iter().map(Change::PairedHeads).fold(entry, Entry::undoing))
        };
        Self { entries: slices.iter().map(entry).collect(), omitted_prefix: String::new(), stored: Some(stored) }
    }

    /// Makes a tensor bf16 if its numbers are. Returns whether it is bf16 now.
    pub(in crate::checkpoint) fn narrow(&mut self, name: &str) -> Result<bool> {
        match self.view(name)?.elements() {
            Elements::F32(values) if values.iter().all(|value| value.to_bits() & 0xffff == 0) => {
                let wide = self.entries.remove(name).expect("it was just read");
                self.entries.insert(name.into(), wide.undoing(Change::Widened));
                Ok(true)
            }
            elements => Ok(matches!(elements, Elements::Bf16(_))),
        }
    }
}

impl Entry<'static> {
    pub(in crate::checkpoint) fn in_file(
        dtype: NumberType,
        shape: Vec<usize>,
        file: Arc<File>,
        bytes: Range<usize>,
    ) -> Self {
        Self { dtype, shape, bytes: bytes.len(), place: Place::File { file, offset: bytes.start } }
    }

    fn undoing(self, change: Change) -> Self {
        let (dtype, bytes) = match change {
            Change::PairedHeads(_) => (self.dtype, self.bytes),
            Change::Widened => (NumberType::Plain(Dtype::BF16), self.bytes / 2),
        };
        Self { dtype, shape: self.shape.clone(), bytes, place: Place::Changed { stored: self.into(), change } }
    }
}

impl Change {
    /// The bytes from `start` on of the tensor as it was before this change.
    pub(super) fn undo(self, stored: &Entry, start: usize, len: usize) -> Result<Memory<'static>> {
        let view = stored.whole()?;
        let mut words = vec![0_u64; stored.bytes.div_ceil(8)];
        let (changed, out) = (view.bytes(), &mut bytemuck::cast_slice_mut(&mut words)[..stored.bytes]);
        match self {
            Self::PairedHeads(head_dim) => {
                let row = stored.bytes / stored.shape[0];
                let heads = out.par_chunks_mut(head_dim * row).zip(changed.par_chunks(head_dim * row));
                heads.for_each(|(out, head): (&mut [u8], _)| {
                    let halves = head.chunks(row).step_by(2).chain(head.chunks(row).skip(1).step_by(2));
                    out.chunks_mut(row).zip(halves).for_each(|(out, row)| out.copy_from_slice(row));
                });
            }
            Self::Widened => {
                out.chunks_mut(2).zip(changed.chunks(4)).for_each(|(out, wide)| out.copy_from_slice(&wide[2..]));
            }
        }
        if start > 0 {
            out.copy_within(start..start + len, 0);
        }
        Ok(Memory::Owned(words, len))
    }
}
