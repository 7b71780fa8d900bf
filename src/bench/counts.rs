//! A model's shapes, and the work of a step, read off its forward pass.

use std::ops::Range;

use super::attention::Heads;
use super::meter::Cost;
use crate::Operand;
use crate::checkpoint::Checkpoint;
use crate::model::Op;
use crate::model::program::{Action, Attend, Instruction, MatrixId, Mix, Program, Recur};
use crate::ops::{KvShape, Shape};

/// The different shapes of the matmuls in a model's layers, apart from routers. An expert's count once.
pub fn matmul_shapes(checkpoint: &Checkpoint) -> Vec<Shape> {
    let program = Program::new(checkpoint.description());
    let matrices = in_layers(&program).flat_map(|instruction| match instruction.action {
        Action::Matmul { matrix, .. } if instruction.op != Op::Router => vec![matrix],
        Action::Experts(Mix { gate_up, down, .. }) => vec![gate_up, down],
        _ => Vec::new(),
    });
    distinct(matrices.map(|matrix| program.matrices[matrix].shape()))
}

/// The different heads of a model's attention layers, at the precision `operand`.
pub fn attention_heads(checkpoint: &Checkpoint, operand: Operand) -> Vec<Heads> {
    let program = Program::new(checkpoint.description());
    distinct(in_layers(&program).filter_map(|instruction| match instruction.action {
        Action::Attend(attend) => Some(Heads { operand, ..heads_of(&program, attend) }),
        _ => None,
    }))
}

pub(super) fn in_layers(program: &Program) -> impl Iterator<Item = &Instruction> {
    program.trunk.instructions.iter().chain(&program.tail.instructions)
}

fn heads_of(program: &Program, attend: Attend) -> Heads {
    let KvShape { kv_heads, head_dim, operand } = program.cache[attend.cache_layer];
    Heads { heads: attend.heads, kv_heads, head_dim, operand }
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut distinct = Vec::new();
    for item in items {
        if !distinct.contains(&item) {
            distinct.push(item);
        }
    }
    distinct
}

/// A step whose work is counted.
pub(super) enum Counted {
    /// A whole prompt, of which only the last row is an output.
    Prefill { tokens: usize },
    /// One row for each of `batch` sequences: the mean over the steps at `positions`.
    Decode { batch: usize, positions: Range<usize> },
}

impl Counted {
    /// The work of its matmuls and its mixers.
    pub fn cost(&self, program: &Program) -> Cost {
        let (rows, outputs) = match *self {
            Self::Prefill { tokens } => (tokens, 1),
            Self::Decode { batch, .. } => (batch, batch),
        };
        let mut total = Cost::default();
        for (phase, rows) in [(&program.trunk, rows), (&program.tail, outputs), (&program.head, outputs)] {
            for instruction in &phase.instructions {
                let cost = self.cost_of(program, instruction.action, rows);
                total.flops += cost.flops;
                total.bytes += cost.bytes;
            }
        }
        total
    }

    fn cost_of(&self, program: &Program, action: Action, rows: usize) -> Cost {
        match action {
            Action::Embed { .. } | Action::Norm { .. } | Action::Copy { .. } | Action::Rescale(_) => Cost::default(),
            Action::Matmul { matrix, .. } => matmul_cost(program, matrix, rows, 1),
            Action::Experts(Mix { gate_up, down, top_k, .. }) => {
                let [gate_up, down] = [gate_up, down].map(|matrix| matmul_cost(program, matrix, rows, top_k));
                Cost { flops: gate_up.flops + down.flops, bytes: gate_up.bytes + down.bytes }
            }
            Action::DeltaNet(Recur { shape, .. }) => {
                // Each element of the state is decayed, updated, and used in two products. A prefill only writes it.
                let elements = (shape.outputs() * shape.key_dim) as f64;
                let moves = if matches!(self, Self::Prefill { .. }) { 1 } else { 2 * rows };
                Cost { flops: 7.0 * elements * rows as f64, bytes: 4.0 * elements * moves as f64 }
            }
            Action::Attend(attend) => {
                let visible = |position: usize| (position + 1).min(attend.window.unwrap_or(usize::MAX)) as f64;
                let (pairs, keys) = match self {
                    &Self::Prefill { tokens } => {
                        // The rows are the prompt's last: all of it, or in the tail its one output.
                        let first = tokens - rows;
                        ((first..tokens).map(visible).sum(), visible(first) + (rows - 1) as f64)
                    }
                    Self::Decode { positions, .. } => {
                        let keys = rows as f64 * positions.clone().map(visible).sum::<f64>() / positions.len() as f64;
                        (keys, keys)
                    }
                };
                heads_of(program, attend).cost(rows, pairs, keys)
            }
        }
    }
}

/// Each row goes through `chosen` of the matrix's groups, taken at random. A group that no row takes is not read.
fn matmul_cost(program: &Program, matrix: MatrixId, rows: usize, chosen: usize) -> Cost {
    let matrix = &program.matrices[matrix];
    let passed_over = 1.0 - chosen as f64 / matrix.groups as f64;
    let unread = (0..rows).fold(1.0, |unread, _| unread * passed_over);
    Cost {
        flops: 2.0 * (rows * chosen) as f64 * matrix.shape().elements() as f64,
        bytes: (1.0 - unread) * matrix.bytes() as f64,
    }
}
