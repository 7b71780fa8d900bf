//! The reference as a back end. It shows each fused op as a composition of the row functions.

use super::arrays::{read_row, write_row};
use super::integer::IntegerRow;
use super::paged::{self, Cache};
use crate::Result;
use crate::numerics::integer::{Grouping, Quantised};
use crate::numerics::{Numerics, Order};
use crate::ops::strided::{KeysAndValues, PageSource, Strided};
use crate::ops::{
    Attention, Backend, Data, DeltaNet, Epilogue, Experts, Format, Indices, Norm, Opaque, Outcome, PAGE, Pool,
    PoolShape, Readout, Reduction, Shape, Softmax, Tensor, Weights, WeightsSource,
};

/// Tensors of every format are row-major f32 here. A quantised one keeps what was written, and is quantised when read.
pub(crate) struct Reference {
    numerics: Numerics,
    order: Order,
}

struct Rows {
    rows: Vec<Row>,
    bias: Option<Vec<f32>>,
}

enum Row {
    Floats(Vec<f32>),
    Integers(IntegerRow, Grouping),
}

impl Reference {
    pub fn new(numerics: Numerics) -> Self {
        Self { numerics, order: numerics.order() }
    }

    /// One row of operands times one group of weights, plus the bias, through the epilogue's activation.
    fn project(&self, x: &[f32], weights: &Weights, group: usize, epilogue: Epilogue) -> Vec<f32> {
        let Rows { rows, bias } = weights.data.get();
        let quantised = std::cell::OnceCell::new();
        let output = |row: usize| {
            let dot = match &rows[row] {
                Row::Floats(w) => super::dot(x, w, self.numerics, self.order),
                &Row::Integers(ref w, grouping) => {
                    w.dot(quantised.get_or_init(|| Quantised::new(x, grouping)), grouping, self.order)
                }
            };
            bias.as_ref().map_or(dot, |bias| dot + bias[row])
        };
        let y: Vec<f32> = (group * weights.shape.rows..(group + 1) * weights.shape.rows).map(output).collect();
        match epilogue {
            Epilogue::Store | Epilogue::Add => y,
            Epilogue::Gelu => super::gelu(&y),
            gated => super::glu(gated, &y[..y.len() / 2], &y[y.len() / 2..]),
        }
    }
}

/// Sets each row of `out` to `compute(row)`, or adds that to it.
fn write(out: &mut Tensor, epilogue: Epilogue, mut compute: impl FnMut(usize) -> Vec<f32>) -> Result<()> {
    let (Shape { rows, cols }, format) = (out.shape, out.format);
    for (row, values) in out.host_mut().chunks_exact_mut(cols).take(rows).enumerate() {
        for (value, y) in values.iter_mut().zip(compute(row)) {
            *value = format.round(if epilogue == Epilogue::Add { *value + y } else { y });
        }
    }
    Ok(())
}

fn store(out: &mut Tensor, compute: impl FnMut(usize) -> Vec<f32>) -> Result<()> {
    write(out, Epilogue::Store, compute)
}

impl Backend for Reference {
    fn name(&self) -> String {
        "cpu (scalar)".into()
    }

    fn shares_host_memory(&self) -> bool {
        true
    }

    fn set_order(&mut self, order: Order) {
        self.order = order;
    }

    fn allocate(&mut self, shape: Shape, _: Format) -> Result<Data<'static>> {
        Data::zeroed(shape.elements())
    }

    fn import(&mut self, from: &Strided, to: &mut Tensor) -> Result<()> {
        store(to, |row| read_row(from, row))
    }

    fn export(&mut self, from: &Tensor, to: &Strided) -> Result<()> {
        (0..from.shape.rows).for_each(|row| write_row(to, row, from.row(row)));
        Ok(())
    }

    fn upload(&mut self, values: &[f32], out: &mut Tensor) -> Result<()> {
        out.host_mut()[..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn download(&mut self, x: &Tensor, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&x.host()[..out.len()]);
        if let Format::Quantised(grouping) = x.format {
            for row in out.chunks_mut(x.shape.cols) {
                row.copy_from_slice(&Quantised::new(row, grouping).restore(grouping, x.shape.cols));
            }
        }
        Ok(())
    }

    fn pack(&mut self, source: &WeightsSource) -> Result<Opaque> {
        let (shape, format) = (source.group_shape(), source.storage.input_format(self.numerics)?);
        let row = |row: usize| {
            if let Format::Quantised(grouping) = format {
                return Row::Integers(IntegerRow::new(source, row), grouping);
            }
            let (elements, start) = source.locate(row);
            let mut values = vec![0.0; shape.cols];
            elements.widen(start, &mut values);
            Row::Floats(values.into_iter().map(|x| format.round(x)).collect())
        };
        let rows = (0..shape.rows * source.groups).map(row).collect();
        Ok(Opaque::new(Rows { rows, bias: source.bias.map(<[f32]>::to_vec) }))
    }

    fn refill(&mut self, source: &WeightsSource, weights: &mut Weights) -> Result<()> {
        weights.data = self.pack(source)?;
        Ok(())
    }

    fn allocate_cache(&mut self, _: PoolShape) -> Result<Opaque> {
        Ok(Opaque::new(Cache::default()))
    }

    fn store_pages(&mut self, from: &KeysAndValues, pages: &[PageSource], cache: &mut Pool) -> Result<()> {
        let PoolShape { kv_heads, head_dim, operand, .. } = cache.shape;
        for (page, &PageSource { item, first, positions }) in (0..).zip(pages) {
            for (slot, head) in (0..PAGE).flat_map(|slot| (0..kv_heads).map(move |head| (slot, head))) {
                let row = (item * kv_heads + head) * from.length + first + slot;
                let read = |array| if slot < positions { read_row(array, row) } else { vec![0.0; head_dim] };
                let pair: [&[f32]; 2] = [&read(&from.keys), &read(&from.values)];
                cache.data.get_mut::<Cache>().store((0, page, slot, head), pair, operand);
            }
        }
        Ok(())
    }

    fn copy_rows(&mut self, x: &Tensor, rows: Option<&Indices>, out: &mut Tensor) -> Result<()> {
        store(out, |row| x.row(rows.map_or(row, |rows| rows.values[row] as usize)).to_vec())
    }

    fn embed(&mut self, table: &Weights, ids: &Indices, epilogue: Epilogue, out: &mut Tensor) -> Result<()> {
        write(out, epilogue, |row| match &table.data.get::<Rows>().rows[ids.values[row] as usize] {
            Row::Floats(values) => values.clone(),
            Row::Integers(weights, grouping) => weights.values(*grouping),
        })
    }

    fn reduce(&mut self, x: &Tensor, reduction: Reduction, out: &mut Tensor) -> Result<()> {
        let reduce = match reduction {
            Reduction::Sum => super::sum,
            Reduction::Mean => super::mean,
            Reduction::Max => super::max,
        };
        store(out, |row| vec![reduce(x.row(row))])
    }

    fn argmax(&mut self, x: &Tensor) -> Result<Vec<usize>> {
        Ok((0..x.shape.rows).filter_map(|row| super::argmax(x.row(row))).collect())
    }

    fn softmax(&mut self, x: &Tensor, form: Softmax, out: &mut Tensor) -> Result<()> {
        store(out, |row| match form {
            Softmax::Probabilities => super::softmax(x.row(row)),
            Softmax::Log => super::log_softmax(x.row(row)),
        })
    }

    fn norm(&mut self, x: &Tensor, norm: Norm, out: &mut Tensor) -> Result<()> {
        store(out, |row| match norm.bias {
            None => super::rms_norm(x.row(row), norm.gain.row(0), norm.epsilon),
            Some(bias) => super::layer_norm(x.row(row), norm.gain.row(0), bias.row(0), norm.epsilon),
        })
    }

    fn rescale(&mut self, x: Option<&Tensor>, rescale: crate::ops::Rescale, out: &mut Tensor) -> Result<()> {
        let input = x.unwrap_or(out);
        let rows: Vec<_> =
            (0..input.shape.rows).map(|row| super::rescale::rescale(input.row(row), row, rescale)).collect();
        write(out, if rescale.add { Epilogue::Add } else { Epilogue::Store }, |row| rows[row].clone())
    }

    fn rope(&mut self, x: &Tensor, rotation: &Tensor, out: &mut Tensor) -> Result<()> {
        let heads = |row| x.row(row).chunks(rotation.shape.cols);
        store(out, |row| heads(row).flat_map(|head| super::rope(head, rotation.row(row))).collect())
    }

    fn activate(&mut self, x: &Tensor, up: Option<&Tensor>, out: &mut Tensor) -> Result<()> {
        store(out, |row| up.map_or_else(|| super::gelu(x.row(row)), |up| super::swiglu(x.row(row), up.row(row))))
    }

    fn matmul(&mut self, x: &Tensor, weights: &Weights, epilogue: Epilogue, out: &mut Tensor) -> Result<()> {
        write(out, epilogue, |row| self.project(x.row(row), weights, 0, epilogue))
    }

    fn matmul_strided(&mut self, x: &Tensor, weights: &Strided, bias: Option<&Tensor>, out: &mut Tensor) -> Result<()> {
        let (shape, storage) = (weights.shape(), weights.dtype.storage());
        let row = |row| Row::Floats(read_row(weights, row).into_iter().map(|w| storage.operand().round(w)).collect());
        let rows = Rows { rows: (0..shape.rows).map(row).collect(), bias: bias.map(|bias| bias.row(0).to_vec()) };
        self.matmul(
            x,
            &Weights::for_one_call(x, shape, storage, bias.is_some(), Opaque::new(rows)),
            Epilogue::Store,
            out,
        )
    }

    fn experts(&mut self, x: &Tensor, experts: Experts, out: &mut Tensor) -> Result<()> {
        write(out, if experts.add { Epilogue::Add } else { Epilogue::Store }, |row| {
            let mut mixture = vec![0.0; experts.down.outputs()];
            for (expert, share) in super::route(experts.router.row(row), experts.top_k, experts.normalise) {
                let share = experts.scales.map_or(share, |scales| share * scales.row(0)[expert]);
                let hidden = self.project(x.row(row), experts.gate_up, expert, experts.activation);
                let hidden: Vec<f32> = hidden.into_iter().map(|x| experts.down.input_format.round(x)).collect();
                for (sum, y) in mixture.iter_mut().zip(self.project(&hidden, experts.down, expert, Epilogue::Store)) {
                    *sum = share.mul_add(y, *sum);
                }
            }
            mixture
        })
    }

    fn attend(&mut self, qkv: &Tensor, attention: Attention, cache: &mut Pool, out: &mut Tensor) -> Result<()> {
        let mut places = attention.batch.sequences.iter().flat_map(|s| (s.start..s.end()).map(move |at| (s, at)));
        store(out, |row| {
            let place = places.next().expect("the batch has a place for each row");
            paged::attend_row((qkv, row), place, attention, cache, (self.numerics, self.order))
        })
    }

    fn delta_net(&mut self, x: &Tensor, op: DeltaNet, states: &mut Tensor, out: &mut Tensor) -> Result<()> {
        let mut rows = super::delta_net::delta_net(x, op, states, self.order);
        store(out, |row| std::mem::take(&mut rows[row]))
    }

    fn read_out(&mut self, logits: &Tensor, readouts: &[Readout]) -> Result<Vec<Result<Outcome>>> {
        Ok(readouts.iter().enumerate().map(|(row, readout)| super::read_out(logits.row(row), readout)).collect())
    }
}
