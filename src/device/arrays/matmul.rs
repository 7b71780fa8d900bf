//! Matmul by NumPy's rules: a vector is a matrix of one row or column, and leading axes broadcast.

use std::borrow::BorrowMut;

use super::{Array, Axis, Kernels, require, require_floats, require_result, rows_at_once};
use crate::ops::strided::{Axes, Strided};
use crate::ops::{Format, Tensor};
use crate::{Device, Error, Result};

/// A CPU arranges the weights anew for about this many rows anyway, so taking no more at once costs nothing.
const BAND_ROWS: usize = 264;
/// A product whose three matrices have no more elements than this is quickest in one core's cache.
const SMALL_PRODUCT: usize = 1 << 19;
/// Elements that repay a task's own working memory.
const LEAST_TASK: usize = 1 << 15;

/// The leading axes, the axis that is kept if there is one, and the axis that is summed over.
fn split<'a>(array: &'a Array, is_left: bool) -> Option<(&'a [Axis], Option<Axis>, Axis)> {
    match array.axes[..] {
        [] => None,
        [summed] => Some((&[], None, summed)),
        [ref leading @ .., kept, summed] if is_left => Some((leading, Some(kept), summed)),
        [ref leading @ .., summed, kept] => Some((leading, Some(kept), summed)),
    }
}

/// The shape of `a @ b`.
pub fn product_shape(a: &Array, b: &Array) -> Result<Vec<usize>> {
    let shape = || {
        let ((left, rows, depth), (right, cols, inputs)) = (split(a, true)?, split(b, false)?);
        let size = |axes: &[Axis], from_end| axes.iter().rev().nth(from_end).map_or(1, |axis| axis.size);
        let common = |from_end| match (size(left, from_end), size(right, from_end)) {
            (1, size) | (size, 1) => Some(size),
            (first, second) => (first == second).then_some(first),
        };
        let leading = (0..left.len().max(right.len())).rev().map(common);
        let shape = leading.chain([rows, cols].into_iter().flatten().map(|axis| Some(axis.size))).collect();
        if depth.size == inputs.size { shape } else { None }
    };
    shape().ok_or_else(|| Error::Shape { op: "matmul", problem: format!("{a} can't be multiplied by {b}") })
}

impl<D: BorrowMut<Device>> Kernels<D> {
    /// `a @ b`, plus a bias for each column. `a` and `b` have one type, which decides the operand; `out` may have any.
    pub fn matmul(&mut self, a: &Array, b: &Array, bias: Option<&Array>, out: &Array) -> Result<()> {
        let shape = product_shape(a, b)?;
        require_floats("matmul", [a, b].into_iter().chain(bias))?;
        require("matmul", a.dtype == b.dtype, || format!("the sides differ in type: {:?} and {:?}", a.dtype, b.dtype))?;
        let format = self.device().format_for_unpacked(a.dtype.storage())?;
        require_result("matmul", out, &shape)?;
        let (leading, cols, inputs) = split(b, false).expect("it has a product");
        let outputs = cols.map_or(1, |axis| axis.size);
        require("matmul", bias.is_none_or(|bias| bias.shape() == [outputs]), || {
            format!("the bias must be [{outputs}] to go with {b}")
        })?;
        if shape.contains(&0) {
            return Ok(());
        }

        // Where every item meets the same matrix, all are rows of one product.
        let is_shared = leading.iter().all(|axis| axis.size == 1 || axis.stride == 0);
        let (rows, columns) = (usize::from(a.axes.len() > 1), usize::from(cols.is_some()));
        let batch = &shape[..shape.len() - rows - columns];
        let stretched = |array: &Array<'_>, last: usize| {
            let shape = [batch, &array.shape()[array.axes.len() - last..]].concat();
            array.broadcast(&shape).expect("it has a product").axes
        };
        let (left, right) = (stretched(a, rows + 1), stretched(b, columns + 1));
        let looped = if is_shared { 0 } else { batch.len() };
        let (x_rows, out_rows) = (&left[looped..left.len() - 1], &out.axes[looped..shape.len() - columns]);
        let x = a.matrix(x_rows, &left[left.len() - 1..])?;
        let weights = b.matrix(cols.as_slice(), &[inputs])?;
        let result = out.matrix(out_rows, &out.axes[shape.len() - columns..])?;
        let items = [&left, &right, &out.axes].map(|axes| Axes::merged(&axes[..looped]));
        let [x_items, weights_items, out_items] = items;
        let (x_items, weights_items, out_items) = (x_items?, weights_items?, out_items?);
        let (count, tasks) = (out_items.size(), self.tasks_for(out_items.size(), [&x, &weights, &result]));
        let item = |item| {
            [(x, x_items), (weights, weights_items), (result, out_items)]
                .map(|(first, items)| first.shifted(items.offset(item)))
        };
        self.read_bias(bias, |kernels, bias| {
            if tasks < 2 {
                return (0..count).try_for_each(|index| kernels.multiply(item(index), format, bias));
            }
            kernels.device().share(tasks, |task, device| {
                let (mut kernels, mut own) = (Kernels::new(device)?, count * task / tasks..count * (task + 1) / tasks);
                own.try_for_each(|index| kernels.multiply(item(index), format, bias))
            })
        })
    }

    /// Into how many tasks to divide `count` products like this one. With fewer than two, the threads share each product.
    fn tasks_for(&mut self, count: usize, matrices: [&Strided; 3]) -> usize {
        let elements = matrices.iter().fold(0, |sum, matrix| matrix.shape().elements().saturating_add(sum));
        let threads = if self.device().is_cpu() { self.device().threads() } else { 1 };
        if threads == 1 || count < threads || elements > SMALL_PRODUCT {
            return 1;
        }
        count.min(4 * threads).min(count.saturating_mul(elements) / LEAST_TASK)
    }

    fn multiply(&mut self, [x, weights, out]: [Strided; 3], format: Format, bias: Option<&Tensor>) -> Result<()> {
        let at_once = rows_at_once(x.shape(), BAND_ROWS).min(rows_at_once(out.shape(), BAND_ROWS));
        let at_once = if self.device().is_cpu() { at_once } else { x.shape().rows };
        x.slices(at_once).zip(out.slices(at_once)).try_for_each(|(x, out)| {
            self.map((&x, format), &out, |kernels, x, out| kernels.device().matmul_strided(x, &weights, bias, out))
        })
    }
}
