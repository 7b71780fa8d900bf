//! Cases of `rescale`.

use super::random::Values;
use super::{Case, FORMATS, output, tensor};
use crate::ops::{Format, Gate, GateForm, Rescale, Shape};

#[derive(Clone, Copy, Debug)]
struct Steps {
    /// How many runs a row is normalised in.
    runs: Option<usize>,
    /// The gate, and whether one row of it serves all.
    gate: Option<(GateForm, bool)>,
    soft_cap: Option<f32>,
    place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Input,
    Sum,
    New(Format),
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let sizes = [(0, 8, 2), (2, 0, 1), (1, 1, 1), (3, 17, 1), (5, 60, 3), (33, 257, 1), (2, 4104, 2), (70, 300, 1)];
    let special = [Values::Wide, Values::Tiny, Values::Huge, Values::Special].map(|values| ((12, 24, 2), values));
    for ((rows, cols, runs), values) in sizes.map(|size| (size, Values::Normal)).into_iter().chain(special) {
        let none = Steps { runs: None, gate: None, soft_cap: None, place: Place::Input };
        let columns = Some((GateForm::Columns { first: 3 }, false));
        let mut all = vec![
            Steps { soft_cap: Some(1.5), ..none },
            Steps { runs: Some(runs), ..none },
            Steps { runs: Some(runs), gate: columns, soft_cap: Some(30.0), place: Place::Sum },
            Steps { gate: Some((GateForm::Scalar { cols }, true)), ..none },
            Steps { gate: Some((GateForm::Scalar { cols: cols / 3 }, false)), ..none },
            Steps { gate: Some((GateForm::Sigmoid, false)), place: Place::Sum, ..none },
        ];
        for place in FORMATS.map(Place::New) {
            all.extend([Steps { gate: columns, place, ..none }, Steps { runs: Some(runs), place, ..none }]);
        }
        cases.extend(all.into_iter().map(|steps| case(Shape::new(rows, cols), values, steps).quick_if(rows == 5)));
    }
    cases
}

fn case(shape: Shape, values: Values, steps: Steps) -> Case {
    Case::new("rescale", format!("{shape} {values:?} {steps:?}"), move |device, random| {
        let mut draw = |values: Values, rows, cols| {
            tensor(device, &values.draw(random, rows, cols), Shape::new(rows, cols), Format::Plain)
        };
        let x = draw(values, shape.rows, shape.cols)?;
        let gain = draw(Values::Normal, 1, shape.cols / steps.runs.unwrap_or(1))?;
        let gates = draw(values, if matches!(steps.gate, Some((_, true))) { 1 } else { shape.rows }, shape.cols + 3)?;
        let rescale = Rescale {
            norm: steps.runs.map(|_| (&gain, 1e-5)),
            factor: if steps.place == Place::Sum { 1.0 } else { 0.7 },
            gate: steps.gate.map(|(form, _)| Gate { values: &gates, form }),
            soft_cap: steps.soft_cap,
            add: steps.place == Place::Sum,
        };
        let format = if let Place::New(format) = steps.place { format } else { Format::Plain };
        output(device, shape, format, |device, out| {
            if steps.place == Place::Input {
                device.copy_rows(&x, None, out)?;
            }
            device.rescale((steps.place != Place::Input).then_some(&x), rescale, out)
        })
    })
}
