//! The instructions as JSON, with all that a trainer needs to find their weights and to differentiate them.

use serde_json::{Map, Value, json};

use super::Instructions;
use crate::checkpoint::description::{MatrixSpec, Part, VectorForm, VectorSpec};
use crate::model::program::{Action, Attend, GateSource, Instruction, MatrixId, Mix, Recur, Rescaling, VectorId};
use crate::numerics::math::{SWIGLU_ALPHA, SWIGLU_LIMIT};
use crate::ops::{DeltaNetShape, GateForm, KvShape, KvSource};

/// The matrices that an action takes, in order.
pub(super) fn matrices(action: Action) -> Vec<MatrixId> {
    match action {
        Action::Embed { tokens, positions } => [tokens].into_iter().chain(positions).collect(),
        Action::Matmul { matrix, .. } => vec![matrix],
        Action::Experts(Mix { gate_up, down, .. }) => vec![gate_up, down],
        Action::Norm { .. } | Action::Attend(_) | Action::DeltaNet(_) | Action::Copy { .. } | Action::Rescale(_) => {
            Vec::new()
        }
    }
}

/// The vectors that an action takes, in order, each after its role.
pub(super) fn vectors(action: Action) -> Vec<(&'static str, VectorId)> {
    let roles = match action {
        Action::Norm { gain, bias, .. } => vec![("gain", Some(gain)), ("bias", bias)],
        Action::Attend(Attend { head_norms: norms, sinks, .. }) => {
            vec![("query_gain", norms.map(|it| it.0)), ("key_gain", norms.map(|it| it.1)), ("sinks", sinks)]
        }
        Action::DeltaNet(Recur { weights, .. }) => {
            ["convolution", "rate", "bias", "gain"].into_iter().zip(weights.map(Some)).collect()
        }
        Action::Experts(Mix { scales, .. }) => vec![("scales", scales)],
        Action::Rescale(Rescaling { norm, gate, .. }) => {
            let gate = if let Some((GateSource::Vector(gate), _)) = gate { Some(gate) } else { None };
            vec![("gain", norm.map(|it| it.0)), ("gate", gate)]
        }
        Action::Embed { .. } | Action::Matmul { .. } | Action::Copy { .. } => Vec::new(),
    };
    roles.into_iter().filter_map(|(role, id)| Some((role, id?))).collect()
}

impl Instructions {
    /// Each instruction in order, with its buffers, its weights and its `options`. Those from `head` on make the logits.
    pub fn outline(&self) -> Value {
        json!({
            "vocabulary": self.vocabulary(),
            "context": self.description.context,
            "ropes": self.program.ropes.iter().map(|&(_, width)| width).collect::<Vec<_>>(),
            "head": self.head_start(),
            "instructions": self.list.iter().map(|instruction| self.describe(instruction)).collect::<Vec<_>>(),
        })
    }

    /// The first thing besides its weights that makes another's result differ.
    pub(super) fn first_difference(&self, other: &Self) -> Option<String> {
        if self.program.ropes != other.program.ropes {
            return Some("its RoPE".into());
        } else if self.list.len() != other.list.len() {
            return Some("its layers".into());
        }
        let settings = |of: &Self, &Instruction { index, action, output, .. }: &Instruction| {
            let (kind, mut options) = of.options(index, action);
            (options["kind"], options["width"]) = (kind.into(), of.program.buffers[output].cols.into());
            options
        };
        self.list.iter().zip(&other.list).find_map(|(own, others)| {
            let (ours, theirs) = (settings(self, own), settings(other, others));
            let (name, value) = ours.as_object()?.iter().find(|&(name, value)| theirs[name] != *value)?;
            Some(format!("the {name} of {}, which is {value}, not {}", own.op, theirs[name]))
        })
    }

    fn describe(&self, instruction: &Instruction) -> Value {
        let (&Instruction { index, layer, action, output, .. }, program) = (instruction, &self.program);
        let (kind, options) = self.options(index, action);
        let vector = |(role, id): (&str, VectorId)| (role.into(), describe_vector(&program.vectors[id]));
        json!({
            "kind": kind,
            "layer": layer,
            "reads": instruction.reads(),
            "output": output,
            "cols": program.buffers[output].cols,
            "is_operand": program.buffers[output].input_of.is_some(),
            "matrices": matrices(action).into_iter().map(|id| describe_matrix(&program.matrices[id])).collect::<Vec<_>>(),
            "vectors": vectors(action).into_iter().map(vector).collect::<Map<_, _>>(),
            "options": options,
        })
    }

    fn options(&self, index: usize, action: Action) -> (&'static str, Value) {
        let activation =
            |epilogue| json!({"name": format!("{epilogue:?}"), "limit": SWIGLU_LIMIT, "alpha": SWIGLU_ALPHA});
        match action {
            Action::Embed { .. } => ("embed", json!({})),
            Action::Copy { .. } => ("copy", json!({})),
            Action::Norm { epsilon, .. } => ("norm", json!({"epsilon": epsilon})),
            Action::Matmul { epilogue, .. } => ("matmul", json!({"epilogue": activation(epilogue)})),
            Action::Experts(Mix { top_k, normalise, activation: epilogue, add, .. }) => (
                "experts",
                json!({"top_k": top_k, "normalise": normalise, "epilogue": activation(epilogue), "add": add}),
            ),
            Action::Attend(attend) => ("attention", self.attention_options(index, attend)),
            Action::DeltaNet(Recur { shape, epsilon, .. }) => ("delta_net", delta_net_options(shape, epsilon)),
            Action::Rescale(rescaling) => ("rescale", rescale_options(rescaling)),
        }
    }

    fn attention_options(&self, index: usize, attend: Attend) -> Value {
        let Attend { heads, scale, window, head_norms, rope, soft_cap, gated, source, .. } = attend;
        let layer = self.states[index].expect("attention has a layer of the cache");
        let KvShape { kv_heads, head_dim, .. } = self.program.cache[layer];
        let writes_layer =
            |other: &usize| matches!(self.list[*other].action, Action::Attend(_)) && self.states[*other] == Some(layer);
        json!({
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "scale": scale,
            "window": window,
            "epsilon": head_norms.map(|norms| norms.2),
            "norm_scope": head_norms.map(|norms| format!("{:?}", norms.3)),
            "rope": rope,
            "soft_cap": soft_cap,
            "gated": gated,
            "values_are_keys": source == KvSource::Keys,
            "lender": (0..index).find(writes_layer),
        })
    }
}

fn delta_net_options(shape: DeltaNetShape, epsilon: f32) -> Value {
    let DeltaNetShape { key_heads, value_heads, key_dim, value_dim, taps, .. } = shape;
    let heads: Vec<_> = (0..value_heads).map(|head| shape.columns(head)).collect();
    // Consecutive value heads share a key head in every checkpoint that a trainer reads.
    let first_sharers = || heads.iter().step_by(value_heads / key_heads);
    let mut columns: Vec<usize> = Vec::new();
    columns.extend(first_sharers().flat_map(|head| head.inputs[0].clone()));
    columns.extend(first_sharers().flat_map(|head| head.inputs[1].clone()));
    columns.extend(heads.iter().flat_map(|head| head.inputs[2].clone()));
    columns.extend(heads.iter().flat_map(|head| head.z.clone()));
    columns.extend(heads.iter().map(|head| head.b));
    columns.extend(heads.iter().map(|head| head.a));
    json!({
        "key_heads": key_heads,
        "value_heads": value_heads,
        "key_dim": key_dim,
        "value_dim": value_dim,
        "taps": taps,
        "epsilon": epsilon,
        "columns": columns,
    })
}

fn rescale_options(Rescaling { input, norm, factor, gate, soft_cap, add }: Rescaling) -> Value {
    let mut options = json!({
        "in_place": input.is_none(),
        "epsilon": norm.map(|norm| norm.1),
        "factor": factor,
        "soft_cap": soft_cap,
        "add": add,
    });
    if let Some((source, form)) = gate {
        options["gate"] = match form {
            GateForm::Columns { first } => json!({"form": "columns", "first": first}),
            GateForm::Scalar { cols } => json!({"form": "scalar", "cols": cols}),
            GateForm::Sigmoid => json!({"form": "sigmoid"}),
        };
        if let GateSource::Rotations(rope) = source {
            options["rope"] = rope.into();
        }
    }
    options
}

fn describe_matrix(matrix: &MatrixSpec) -> Value {
    let tensors = |part: &Part| matrix.tensors(part);
    json!({
        "parts": matrix.parts.iter().map(tensors).collect::<Vec<_>>(),
        "groups": matrix.groups,
        "transposed": matrix.transposed,
        "interleaved": matrix.interleaved,
    })
}

fn describe_vector(vector: &VectorSpec) -> Value {
    json!({
        "name": vector.name,
        "shape": vector.shape,
        "plus_one": vector.plus_one,
        "is_log": vector.form == VectorForm::LogOfNegated,
    })
}
