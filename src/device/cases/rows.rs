//! Cases of the ops that take no dot product.

use super::random::{Random, Values};
use super::{Case, FORMATS, output, tensor};
use crate::ops::{Format, Indices, Norm, Reduction, Shape, Softmax, Tensor};
use crate::{Device, Result};

const SHAPES: [(usize, usize); 17] = [
    (0, 5),
    (3, 0),
    (1, 1),
    (2, 15),
    (3, 16),
    (5, 17),
    (17, 96),
    (3, 255),
    (2, 256),
    (33, 257),
    (2, 2047),
    (1, 2048),
    QUICK,
    (2, 4096),
    (40, 6145),
    (1, 300_001),
    (300, 20),
];
const QUICK: (usize, usize) = (3, 2049);

#[derive(Clone, Copy, Debug)]
struct Input(Shape, Values);

impl Input {
    fn make(self, device: &mut Device, random: &mut Random, format: Format) -> Result<Tensor<'static>> {
        let Self(shape, values) = self;
        tensor(device, &values.draw(random, shape.rows, shape.cols), shape, format)
    }

    fn case(
        self,
        op: &'static str,
        detail: impl std::fmt::Debug,
        run: impl Fn(&mut Device, &mut Random, &Tensor) -> Result<Vec<u32>> + Send + Sync + 'static,
    ) -> Case {
        let Self(shape, values) = self;
        let case = Case::new(op, format!("{shape} {values:?} {detail:?}"), move |device, random| {
            let x = self.make(device, random, Format::Plain)?;
            run(device, random, &x)
        });
        case.quick_if((shape.rows, shape.cols) == QUICK && values == Values::Normal)
    }
}

pub fn cases() -> Vec<Case> {
    let shapes = SHAPES.map(|(rows, cols)| Shape::new(rows, cols));
    let mut inputs: Vec<Input> = shapes.iter().map(|&shape| Input(shape, Values::Normal)).collect();
    for shape in [Shape::new(64, 3), Shape::new(48, 41), Shape::new(9, 4100)] {
        inputs.extend([Values::Wide, Values::Tiny, Values::Huge, Values::Special].map(|values| Input(shape, values)));
    }
    let ops = inputs.into_iter().flat_map(|input| [reductions(input), maps(input), copies(input)]);
    // On a GPU this row has more parts than one warp joins.
    let longest = reductions(Input(Shape::new(1, 2_200_003), Values::Wide));
    let in_parts = reductions(Input(Shape::new(1, 16_385), Values::Normal)).into_iter().map(|case| case.quick_if(true));
    ops.flatten().chain(longest).chain(in_parts).chain(ropes()).collect()
}

fn reductions(input: Input) -> Vec<Case> {
    let mut cases = Vec::from([Reduction::Sum, Reduction::Mean, Reduction::Max].map(|reduction| {
        input.case("reduce", reduction, move |device, _, x| {
            let shape = Shape::new(x.shape.rows, 1);
            output(device, shape, Format::Plain, |device, out| device.reduce(x, reduction, out))
        })
    }));
    if input.0.cols > 0 {
        cases.push(input.case("argmax", "and with ties", |device, _, x| {
            let ties: Vec<f32> = device.to_vec(x)?.iter().map(|x| x.round().min(0.0f32.copysign(*x))).collect();
            let ties = device.tensor(&ties, x.shape)?;
            Ok([device.argmax(x)?, device.argmax(&ties)?].concat().into_iter().map(|index| index as u32).collect())
        }));
    }
    cases
}

fn maps(input: Input) -> Vec<Case> {
    let mut cases = Vec::from([Softmax::Probabilities, Softmax::Log].map(|form| {
        input.case("softmax", form, move |device, _, x| {
            output(device, x.shape, Format::Plain, |device, out| device.softmax(x, form, out))
        })
    }));
    for (kind, format) in ["rms", "layer"].into_iter().flat_map(|kind| FORMATS.map(|format| (kind, format))) {
        cases.push(input.case("norm", (kind, format), move |device, random, x| {
            let row = Input(Shape::new(1, x.shape.cols), Values::Normal);
            let (gain, bias) = (row.make(device, random, Format::Plain)?, row.make(device, random, Format::Plain)?);
            let norm = Norm { gain: &gain, bias: (kind == "layer").then_some(&bias), epsilon: 1e-5 };
            output(device, x.shape, format, |device, out| device.norm(x, norm, out))
        }));
    }
    cases.push(input.case("activation", "swiglu", move |device, random, x| {
        let up = input.make(device, random, Format::Plain)?;
        output(device, x.shape, Format::Plain, |device, out| device.swiglu(x, &up, out))
    }));
    cases.push(input.case("activation", "gelu", |device, _, x| {
        output(device, x.shape, Format::Plain, |device, out| device.gelu(x, out))
    }));
    cases
}

fn copies(input: Input) -> Vec<Case> {
    let pairs = [(0, 0), (0, 1), (1, 1), (1, 0), (2, 1), (1, 2)].map(|(from, to)| (FORMATS[from], FORMATS[to]));
    let case = |(from, to): (Format, Format)| {
        input.case("copy_rows", (from, to), move |device, random, _| {
            let x = input.make(device, random, from)?;
            let rows: Vec<u32> = (0..x.shape.rows * 3 / 2).map(|_| random.below(x.shape.rows) as u32).collect();
            let mut indices = Indices::default();
            device.set_indices(&mut indices, &rows)?;
            let shape = Shape::new(rows.len(), x.shape.cols);
            output(device, shape, to, |device, out| device.copy_rows(&x, Some(&indices), out))
        })
    };
    pairs.map(case).into()
}

fn ropes() -> Vec<Case> {
    let mut cases = Vec::new();
    for (rows, heads, head_dim) in [(0, 2, 4), (1, 1, 2), (3, 3, 24), (5, 9, 64), (70, 2, 130), (2, 1, 600)] {
        for values in [Values::Normal, Values::Special] {
            let case =
                Input(Shape::new(rows, heads * head_dim), values).case("rope", head_dim, move |device, random, x| {
                    let rotation =
                        Input(Shape::new(rows, head_dim), Values::Normal).make(device, random, Format::Plain)?;
                    output(device, x.shape, Format::Plain, |device, out| device.rope(x, &rotation, out))
                });
            cases.push(case.quick_if(head_dim == 24));
        }
    }
    cases
}
