//! Finding each of a description's tensors among a GGUF's, which may hold several of them, or in another order.

use std::collections::HashSet;
use std::ops::Range;

use super::Gguf;
use super::header::StoredTensor;
use crate::checkpoint::description::{MatrixSpec, NormSpec, Part, VectorSpec};
use crate::checkpoint::tensors::NumberType;
use crate::{Error, Result};

/// One of a description's tensors, as neighbouring rows of a stored one.
pub(in crate::checkpoint) struct Slice {
    /// Its name in the description.
    pub name: String,
    pub shape: Vec<usize>,
    pub stored: String,
    /// Its place in the stored tensor.
    pub bytes: Range<usize>,
    /// Set if the rows are heads of this size, in which RoPE's pairs have been made neighbours.
    pub paired_heads: Option<usize>,
}

/// One of the matrices in each group of a stack.
#[derive(Clone)]
pub(super) struct Member {
    /// Its tensors are `MODULE.weight` and `MODULE.bias`, with the rows of every group.
    pub module: String,
    pub rows: usize,
    /// Its first row in the module and the module's rows, if it isn't the whole of that.
    pub within: Option<(usize, usize)>,
    pub paired_heads: Option<usize>,
}

impl Member {
    pub fn new(module: String, rows: usize) -> Self {
        Self { module, rows, within: None, paired_heads: None }
    }
}

/// The slices so far.
pub(super) struct Slices<'a> {
    pub gguf: &'a Gguf,
    pub list: Vec<Slice>,
    /// The stored tensors that they are from.
    pub used: HashSet<&'a str>,
}

impl<'a> Slices<'a> {
    pub fn has(&self, module: &str) -> bool {
        self.gguf.tensor(&format!("{module}.weight")).is_some()
    }

    pub fn vector(&mut self, vector: &mut VectorSpec, stored: &str) -> Result<()> {
        let tensor = self.gguf.required(stored)?;
        if tensor.shape.iter().product::<usize>() != vector.len {
            return Err(misshapen(tensor, &[vector.len]));
        }
        // The converter has added the 1.
        vector.plus_one = false;
        self.push(vector.name.clone(), vec![vector.len], tensor, 0..tensor.bytes, None);
        Ok(())
    }

    pub fn norm(&mut self, norm: &mut NormSpec, module: &str) -> Result<()> {
        self.vector(&mut norm.gain, &format!("{module}.weight"))?;
        norm.bias.iter_mut().try_for_each(|bias| self.vector(bias, &format!("{module}.bias")))
    }

    /// A matrix that is one stored tensor.
    pub fn matrix(&mut self, matrix: &mut MatrixSpec, module: String) -> Result<()> {
        self.stack(matrix, &[Member::new(module, matrix.shape().rows)], None)
    }

    /// Gives `matrix` a part for each member of each group, and the storage that they need. The file may have the
    /// members as one `fused` module.
    pub fn stack(&mut self, matrix: &mut MatrixSpec, members: &[Member], fused: Option<&str>) -> Result<()> {
        let has = |module: &str, suffix: &str| self.gguf.tensor(&format!("{module}.{suffix}")).is_some();
        let fused_for = |suffix| fused.filter(|fused| has(fused, suffix) && !has(&members[0].module, suffix));
        let (fused_weight, fused_bias) = (fused_for("weight"), fused_for("bias"));
        matrix.bias |= fused_bias.is_some() || has(&members[0].module, "bias");

        let (groups, height) = (matrix.groups, members.iter().map(|member| member.rows).sum::<usize>());
        let (mut parts, mut storages) = (Vec::new(), Vec::new());
        for group in 0..groups {
            let mut above = 0;
            for member in members {
                let (first, total) = member.within.unwrap_or((group * member.rows, groups * member.rows));
                let module = if first == 0 { member.module.clone() } else { format!("{}[{first}..]", member.module) };
                let part = Part { module, outputs: member.rows };
                let locate = |fused: Option<&str>, suffix: &str| match fused {
                    Some(fused) => (format!("{fused}.{suffix}"), group * height + above, groups * height),
                    None => (format!("{}.{suffix}", member.module), first, total),
                };
                let weight = locate(fused_weight, "weight");
                storages.push(self.rows(part.weight(), member, Some(matrix.inputs), weight)?.storage());
                if matrix.bias {
                    self.rows(part.bias(), member, None, locate(fused_bias, "bias"))?;
                }
                parts.push(part);
                above += member.rows;
            }
        }
        matrix.parts = parts;
        matrix.store_rows(&storages);
        Ok(())
    }

    /// Slices a member's rows from `first` on out of a stored tensor that must have `total` rows. A bias has no `cols`.
    fn rows(
        &mut self,
        name: String,
        member: &Member,
        cols: Option<usize>,
        (stored, first, total): (String, usize, usize),
    ) -> Result<NumberType> {
        let tensor = self.gguf.required(&stored)?;
        let shape_with = |rows| [rows].into_iter().chain(cols).collect::<Vec<_>>();
        let has_cols = cols.is_none_or(|cols| tensor.shape.last() == Some(&cols));
        let row_bytes = tensor.number_type.bytes(cols.unwrap_or(1));
        let row_bytes = row_bytes.filter(|bytes| has_cols && bytes.checked_mul(total) == Some(tensor.bytes));
        let row_bytes = row_bytes.ok_or_else(|| misshapen(tensor, &shape_with(total)))?;
        let bytes = first * row_bytes..(first + member.rows) * row_bytes;
        self.push(name, shape_with(member.rows), tensor, bytes, member.paired_heads);
        Ok(tensor.number_type)
    }

    fn push(
        &mut self,
        name: String,
        shape: Vec<usize>,
        tensor: &'a StoredTensor,
        bytes: Range<usize>,
        paired_heads: Option<usize>,
    ) {
        self.used.insert(&tensor.name);
        self.list.push(Slice { name, shape, stored: tensor.name.clone(), bytes, paired_heads });
    }
}

fn misshapen(tensor: &StoredTensor, implied: &[usize]) -> Error {
    let StoredTensor { name, number_type, shape, .. } = tensor;
    Error::Model(format!("the tensor {name:?} is {number_type} {shape:?}, but the metadata implies {implied:?}"))
}
