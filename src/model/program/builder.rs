//! Turning a description into instructions. The order of the ops is stated here and nowhere else.

use std::collections::HashMap;

use super::{
    Action, Attend, Buffer, BufferId, GateSource, Instruction, MatrixId, Mix, Phase, Program, Recur, Rescaling, Role,
    VectorId, live_before,
};
use crate::checkpoint::description::{
    AttentionSpec, DeltaNetSpec, Dense, Description, FeedForward, Layer, LayerEmbeddingsSpec, LayerInputSpec,
    MatrixSpec, Mixer, MixtureSpec, MlpSpec, NormSpec, State, VectorSpec, WeightSpec,
};
use crate::model::Op;
use crate::ops::{Epilogue, GateForm, KvShape};

/// A program in the making.
pub(super) struct Builder<'a> {
    description: &'a Description,
    program: Program,
    instructions: Vec<Instruction>,
    /// The id of each matrix and each vector, by name.
    ids: HashMap<String, usize>,
    residual: BufferId,
    /// The buffers that hold the residual stream as it now is, each with the gains of its norm, if it had one.
    copies: HashMap<BufferId, Option<VectorId>>,
    /// The layer of the cache that each layer so far attends over.
    cache_layers: HashMap<usize, usize>,
    /// The layer that new instructions belong to.
    layer: Option<usize>,
}

impl<'a> Builder<'a> {
    pub fn new(description: &'a Description) -> Self {
        let (mut program, mut ids) = (Program::default(), HashMap::new());
        for weight in description.weights() {
            match weight {
                WeightSpec::Matrix(matrix) => {
                    ids.insert(matrix.name().into(), program.matrices.len());
                    program.matrices.push(matrix);
                }
                WeightSpec::Vector(vector) => {
                    ids.insert(vector.name.clone(), program.vectors.len());
                    program.vectors.push(vector);
                }
            }
        }
        let residual = Buffer { role: Role::Residual, cols: description.hidden(), input_of: None };
        let residual = find_or_add(&mut program.buffers, residual);
        let (instructions, copies, cache_layers) = Default::default();
        Self { description, program, instructions, ids, residual, copies, cache_layers, layer: None }
    }

    pub fn build(mut self) -> Program {
        self.embed();
        let mut trunk_len = self.instructions.len();
        for (index, layer) in self.description.layers.iter().enumerate() {
            self.layer = Some(index);
            let (mixed, projection) = self.mix(layer);
            if !matches!(layer.state, State::Borrowed { .. }) {
                trunk_len = self.instructions.len();
            }
            self.branch(layer.mixer_post_norm.as_ref(), layer.branch_factor, |this, sum| {
                this.matmul_into(Op::Projection, mixed, projection, sum);
            });
            self.branch(layer.feed_forward_post_norm.as_ref(), layer.branch_factor, |this, sum| {
                this.feed_forward(layer, sum);
            });
            self.end_layer(index, layer);
        }
        self.layer = None;
        let (final_norm, head) = (&self.description.final_norm, self.description.head());
        let normed = self.normed(Op::FinalNorm, Some(final_norm), head);
        let head_start = self.instructions.len();
        let logits = self.logits(normed);

        let phase = |instructions: Vec<_>| Phase { inputs: live_before(&instructions), instructions };
        let head = phase(self.instructions.split_off(head_start));
        let tail = phase(self.instructions.split_off(trunk_len));
        Program { trunk: phase(self.instructions), tail, head, logits, ..self.program }
    }

    fn embed(&mut self) {
        let Description { embedding, embedding_factor, positions, layer_embeddings, .. } = self.description;
        let positions = positions.as_ref().map(|table| self.matrix(table));
        self.push(Op::Embed, Action::Embed { tokens: self.matrix(embedding), positions }, self.residual);
        if *embedding_factor != 1.0 {
            self.push(Op::Embed, Action::Rescale(Rescaling::by(*embedding_factor)), self.residual);
        }
        if let Some(LayerEmbeddingsSpec { table, projection, norm, factor }) = layer_embeddings {
            let op = Op::LayerInput;
            let [sum, projected] = [Role::LayerEmbeddings, Role::Branch].map(|role| self.plain(role, table.inputs));
            self.push(op, Action::Embed { tokens: self.matrix(table), positions: None }, sum);
            let input = self.normed(op, None, projection);
            self.matmul(op, input, projection, Epilogue::Store, projected);
            let normed = Rescaling { factor: *factor, add: true, ..self.rescaling(projected, Some(norm)) };
            self.push(op, Action::Rescale(normed), sum);
        }
    }

    fn logits(&mut self, normed: BufferId) -> BufferId {
        let &Description { logit_factor, logit_cap: soft_cap, .. } = self.description;
        let logits = self.plain(Role::Logits, self.description.vocabulary());
        self.matmul(Op::Logits, normed, self.description.head(), Epilogue::Store, logits);
        if logit_factor != 1.0 || soft_cap.is_some() {
            self.push(Op::LogitScale, Action::Rescale(Rescaling { soft_cap, ..Rescaling::by(logit_factor) }), logits);
        }
        logits
    }

    /// Adds a branch to the residual stream, after a norm and a factor. `compute` is given the buffer to put it in,
    /// which is the stream itself if there is neither.
    fn branch(&mut self, norm: Option<&NormSpec>, factor: f32, compute: impl FnOnce(&mut Self, BufferId)) {
        if norm.is_none() && factor == 1.0 {
            return compute(self, self.residual);
        }
        let branch = self.plain(Role::Branch, self.description.hidden());
        compute(self, branch);
        let added = Rescaling { factor, add: true, ..self.rescaling(branch, norm) };
        self.push(Op::Residual, Action::Rescale(added), self.residual);
    }

    /// A layer's mixer, as far as it uses the state. Returns the result, and the matrix that projects it.
    fn mix<'l>(&mut self, layer: &'l Layer) -> (BufferId, &'l MatrixSpec) {
        match &layer.mixer {
            Mixer::Attention(attention) => {
                let normed = self.normed(Op::AttentionNorm, layer.mixer_norm.as_ref(), &attention.qkv);
                (self.attention(normed, attention, layer.state), &attention.projection)
            }
            Mixer::DeltaNet(delta_net) => {
                let normed = self.normed(Op::AttentionNorm, layer.mixer_norm.as_ref(), &delta_net.input);
                (self.delta_net(normed, delta_net), &delta_net.projection)
            }
        }
    }

    fn delta_net(&mut self, normed: BufferId, spec: &DeltaNetSpec) -> BufferId {
        let (input, mixed) =
            (self.plain(Role::Qkv, spec.input.outputs()), self.input_of(Role::Attended, &spec.projection));
        self.matmul(Op::Qkv, normed, &spec.input, Epilogue::Store, input);
        let weights = [&spec.convolution, &spec.rate, &spec.bias, &spec.gain].map(|vector| self.vector(vector));
        let (shape, state_layer) = (spec.shape, self.program.recurrent.len());
        self.program.recurrent.push(shape);
        self.push(
            Op::DeltaNet,
            Action::DeltaNet(Recur { input, state_layer, shape, weights, epsilon: spec.epsilon }),
            mixed,
        );
        mixed
    }

    fn attention(&mut self, input: BufferId, attention: &AttentionSpec, state: State) -> BufferId {
        let AttentionSpec { heads, kv_heads, head_dim, scale, window, soft_cap, gated, source, .. } = *attention;
        let qkv = self.plain(Role::Qkv, attention.qkv.outputs());
        self.matmul(Op::Qkv, input, &attention.qkv, Epilogue::Store, qkv);
        if let Some(factors) = &attention.query_factors {
            let table = find_or_add(&mut self.program.ropes, (factors.clone(), 2));
            let gate = Some((GateSource::Rotations(table), GateForm::Scalar { cols: heads * head_dim }));
            self.push(Op::Qkv, Action::Rescale(Rescaling { gate, ..Rescaling::by(1.0) }), qkv);
        }

        let cache_layer = match state {
            State::Paged { operand } => {
                self.program.cache.push(KvShape { kv_heads, head_dim, operand });
                self.program.cache.len() - 1
            }
            State::Borrowed { layer } => self.cache_layers[&layer],
            State::Recurrent => unreachable!("attention has pages"),
        };
        self.cache_layers.extend(self.layer.map(|layer| (layer, cache_layer)));
        let head_norms = attention.head_norms.as_ref().map(|norms| {
            let key = norms.key.as_ref().unwrap_or(&norms.query);
            (self.vector(&norms.query), self.vector(key), norms.epsilon, norms.scope)
        });
        let rope = attention.rope.as_ref();
        let rope = rope.map(|rope| find_or_add(&mut self.program.ropes, (rope.clone(), rope.width(head_dim))));
        let sinks = attention.sinks.as_ref().map(|sinks| self.vector(sinks));
        let attended = self.input_of(Role::Attended, &attention.projection);
        let attend =
            Attend { qkv, cache_layer, heads, scale, window, head_norms, rope, soft_cap, sinks, gated, source };
        self.push(Op::Attention, Action::Attend(attend), attended);
        attended
    }

    fn feed_forward(&mut self, layer: &Layer, sum: BufferId) {
        let norm = layer.feed_forward_norm.as_ref();
        match &layer.feed_forward {
            FeedForward::Mlp(mlp) => self.mlp(norm, mlp, sum),
            FeedForward::Mixture(mixture) => self.mixture(norm, mixture, sum),
        }
    }

    fn mlp(&mut self, norm: Option<&NormSpec>, MlpSpec { up, activation, down }: &MlpSpec, sum: BufferId) {
        let (normed, activated) = (self.normed(Op::MlpNorm, norm, up), self.input_of(Role::Activated, down));
        self.matmul(Op::GateUp, normed, up, activation.epilogue(), activated);
        self.matmul_into(Op::Down, activated, down, sum);
    }

    /// Everything that reads the residual stream comes before the first write to `sum`, which may be that stream.
    fn mixture(&mut self, norm: Option<&NormSpec>, mixture: &MixtureSpec, sum: BufferId) {
        let hidden = self.description.hidden();
        match mixture.dense.as_deref() {
            None => {
                let input = self.normed(Op::MlpNorm, norm, &mixture.router);
                self.experts(input, norm, mixture, sum);
            }
            Some(Dense::Shared { mlp, gate }) => {
                let (dense, gates) = (self.plain(Role::Dense, hidden), self.plain(Role::Gate, 1));
                self.mlp(norm, mlp, dense);
                let input = self.normed(Op::MlpNorm, norm, gate);
                self.matmul(Op::Router, input, gate, Epilogue::Store, gates);
                let input = self.normed(Op::MlpNorm, norm, &mixture.router);
                self.experts(input, norm, mixture, sum);
                let gate = Some((GateSource::Buffer(gates), GateForm::Sigmoid));
                self.push(
                    Op::Residual,
                    Action::Rescale(Rescaling { gate, add: true, ..self.rescaling(dense, None) }),
                    sum,
                );
            }
            Some(Dense::Parallel {
                mlp,
                mlp_post_norm,
                router_norm,
                router_factor,
                experts_norm,
                experts_post_norm,
            }) => {
                let [dense, mixed] = [Role::Dense, Role::Mixed].map(|role| self.plain(role, hidden));
                self.mlp(norm, mlp, dense);
                let input = self.input_of(Role::Normed, &mixture.router);
                let normed = Rescaling { factor: *router_factor, ..self.rescaling(self.residual, Some(router_norm)) };
                self.push(Op::MlpNorm, Action::Rescale(normed), input);
                self.experts(input, Some(experts_norm), mixture, mixed);
                for (part, norm, add) in
                    [(dense, mlp_post_norm, sum == self.residual), (mixed, experts_post_norm, true)]
                {
                    self.push(
                        Op::Residual,
                        Action::Rescale(Rescaling { add, ..self.rescaling(part, Some(norm)) }),
                        sum,
                    );
                }
            }
        }
    }

    fn experts(&mut self, router_input: BufferId, norm: Option<&NormSpec>, mixture: &MixtureSpec, sum: BufferId) {
        let &MixtureSpec { ref router, ref experts, top_k, normalise, ref scales, .. } = mixture;
        let logits = self.plain(Role::Router, router.outputs());
        self.matmul(Op::Router, router_input, router, Epilogue::Store, logits);
        let mix = Mix {
            input: self.normed(Op::MlpNorm, norm, &experts.up),
            router: logits,
            gate_up: self.matrix(&experts.up),
            down: self.matrix(&experts.down),
            top_k,
            normalise,
            scales: scales.as_ref().map(|scales| self.vector(scales)),
            activation: experts.activation.epilogue(),
            add: sum == self.residual,
        };
        self.push(Op::Experts, Action::Experts(mix), sum);
    }

    /// The layer's own embedding of the token, and the factor on its output.
    fn end_layer(&mut self, index: usize, layer: &Layer) {
        if let Some(LayerInputSpec { gate, factor, projection, post_norm }) = &layer.layer_input {
            let (op, width) = (Op::LayerInput, gate.outputs());
            let (input, gates) = (self.normed(op, None, gate), self.plain(Role::Gate, width));
            self.matmul(op, input, gate, Epilogue::Gelu, gates);
            let embeddings = self.plain(Role::LayerEmbeddings, width * self.description.layers.len());
            let gate = Some((GateSource::Buffer(embeddings), GateForm::Columns { first: index * width }));
            let activated = self.input_of(Role::Activated, projection);
            self.push(
                op,
                Action::Rescale(Rescaling { factor: *factor, gate, ..self.rescaling(gates, None) }),
                activated,
            );
            self.branch(Some(post_norm), 1.0, |this, sum| this.matmul_into(op, activated, projection, sum));
        }
        if let Some(factor) = &layer.output_factor {
            let form = GateForm::Scalar { cols: self.description.hidden() };
            let gate = Some((GateSource::Vector(self.vector(factor)), form));
            self.push(Op::Residual, Action::Rescale(Rescaling { gate, ..Rescaling::by(1.0) }), self.residual);
        }
    }

    /// The residual stream after `norm`, as an input for `reader`. Readers that take one format share the work.
    fn normed(&mut self, op: Op, norm: Option<&NormSpec>, reader: &MatrixSpec) -> BufferId {
        let (input, normed) = (self.residual, self.input_of(Role::Normed, reader));
        let gain = norm.map(|norm| self.vector(&norm.gain));
        if self.copies.get(&normed) != Some(&gain) {
            let action = norm.zip(gain).map_or(Action::Copy { input }, |(norm, gain)| Action::Norm {
                input,
                gain,
                bias: norm.bias.as_ref().map(|bias| self.vector(bias)),
                epsilon: norm.epsilon,
            });
            self.push(op, action, normed);
            self.copies.insert(normed, gain);
        }
        normed
    }

    fn rescaling(&self, input: BufferId, norm: Option<&NormSpec>) -> Rescaling {
        let norm = norm.map(|norm| (self.vector(&norm.gain), norm.epsilon));
        Rescaling { input: Some(input), norm, ..Rescaling::by(1.0) }
    }

    /// A matmul that ends a branch: it adds to the residual stream, and fills any other buffer.
    fn matmul_into(&mut self, op: Op, input: BufferId, matrix: &MatrixSpec, sum: BufferId) {
        self.matmul(op, input, matrix, if sum == self.residual { Epilogue::Add } else { Epilogue::Store }, sum);
    }

    fn matmul(&mut self, op: Op, input: BufferId, matrix: &MatrixSpec, epilogue: Epilogue, output: BufferId) {
        self.push(op, Action::Matmul { input, matrix: self.matrix(matrix), epilogue }, output);
    }

    fn push(&mut self, op: Op, action: Action, output: BufferId) {
        self.copies.retain(|&copy, _| copy != output && output != self.residual);
        self.instructions.push(Instruction { index: self.instructions.len(), layer: self.layer, op, action, output });
    }

    fn plain(&mut self, role: Role, cols: usize) -> BufferId {
        find_or_add(&mut self.program.buffers, Buffer { role, cols, input_of: None })
    }

    fn input_of(&mut self, role: Role, reader: &MatrixSpec) -> BufferId {
        find_or_add(&mut self.program.buffers, Buffer { role, cols: reader.inputs, input_of: Some(reader.storage) })
    }

    fn matrix(&self, matrix: &MatrixSpec) -> MatrixId {
        self.ids[matrix.name()]
    }

    fn vector(&self, vector: &VectorSpec) -> VectorId {
        self.ids[&vector.name]
    }
}

fn find_or_add<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
