//! Lowers an MLP, or a mixture of experts.

use super::{Lowering, Section};
use crate::program::*;
use crate::tensors::Place;
use crate::{Mlp, Moe, Names, Shared, padded};

/// The matrices that hold some MLPs of one size.
#[derive(Clone, Copy)]
struct Matrices {
    gate_up: Param,
    down: Param,
    /// Of the input and the output, and the shard's inner width.
    width: usize,
    own: usize,
}

impl Lowering<'_> {
    /// Returns the down projection.
    pub(super) fn mlp(&mut self, mlp: &Mlp) -> Linear {
        let matrices = self.mlp_matrices(mlp, [Projection::GateUp, Projection::Down], self.model.hidden, 1);
        self.read_mlp(mlp, matrices, 0, None);
        let gated = self.multiply(Projection::GateUp, matrices.gate_up, Value::GateUp, Epilogue::Gate);
        self.accumulating(Projection::Down, matrices.down, gated, matrices.own)
    }

    /// Leaves its result in `Projected`. Returns whether that has yet to be summed over the shards.
    pub(super) fn experts(&mut self, moe: &Moe) -> bool {
        let (hidden, projected) = (self.model.hidden, self.value(Value::Projected, self.model.hidden));
        let Some(Shared::Normed { mlp, norms: [of_router, of_input, after_mlp, after_experts] }) = moe.shared else {
            self.route(moe);
            self.run_experts(moe);
            if let Some(Shared::Beside { mlp, gate }) = &moe.shared {
                let (down, other) = (self.mlp(mlp), Columns { operand: Value::RouterLogits.into(), first: moe.count });
                self.ops.extend(gate.map(|_| Op::Gate(Gating { target: down.input, other, by: GateBy::RowSigmoid })));
                self.push(Linear { output: projected, ..down });
            }
            return true;
        };
        let beside = self.value(Value::Beside, hidden);
        let norm_output = |lowering: &mut Self, module, output: Operand, add| {
            lowering.all_reduce(projected);
            let scales =
                lowering.scales(Role::GroupNorm, hidden, Names::Fused(module), &[Section::of(hidden, 0..hidden)], 1.0);
            lowering.ops.push(Op::GroupNorm(GroupNorm {
                add,
                ..lowering.group_norm(projected.into(), output.into(), hidden, scales)
            }));
        };
        let down = self.mlp(&mlp);
        self.push(Linear { output: projected, epilogue: Epilogue::Store, ..down });
        norm_output(self, after_mlp, beside, None);
        self.normalize(Some(of_router), (hidden as f32).sqrt().recip());
        self.route(moe);
        self.normalize(Some(of_input), 1.0);
        self.run_experts(moe);
        norm_output(self, after_experts, projected, Some(beside));
        false
    }

    /// A shared expert's gate is one more row of the router.
    fn route(&mut self, &Moe { router, count, shared, .. }: &Moe) {
        let has_shared = matches!(shared, Some(Shared::Expert { .. } | Shared::Beside { gate: Some(_), .. }));
        let hidden = self.model.hidden;
        let param = self.matrix(Projection::Router, count + usize::from(has_shared), hidden);
        self.read(router, [count, hidden], [0..count, 0..hidden], Place { param, first_row: 0 });
        if let Some(Shared::Expert { gate: Some(gate), .. } | Shared::Beside { gate: Some(gate), .. }) = shared {
            self.read(gate, [1, hidden], [0..1, 0..hidden], Place { param, first_row: count });
        }
        self.multiply(Projection::Router, param, Value::RouterLogits, Epilogue::Store);
    }

    /// A shared expert of their size goes through the same GEMMs as the others.
    fn run_experts(&mut self, moe @ &Moe { expert, count, .. }: &Moe) {
        let (hidden, projected) = (self.model.hidden, self.value(Value::Projected, self.model.hidden));
        let (width, input, output) = match moe.latent {
            None => (hidden, Value::Normed.into(), projected),
            Some((width, [module, _])) => {
                let weights = self.whole_matrix(Projection::ExpertsIn, module, width, hidden);
                let input = self.multiply(Projection::ExpertsIn, weights, Value::ExpertsIn, Epilogue::Store);
                (width, input, self.value(Value::ExpertsOut, width))
            }
        };
        let shared =
            if let Some(Shared::Expert { mlp, gate }) = moe.shared { Some((mlp, gate.is_some())) } else { None };
        let [all, top_k] = [count, moe.top_k].map(|routed| routed + shared.iter().len());
        let matrices @ Matrices { gate_up, down, own, .. } =
            self.mlp_matrices(&expert, [Projection::ExpertGateUp, Projection::ExpertDown], width, all);
        let first_part = self.parts.len();
        self.read_mlp(&expert, matrices, 0, Some(count));
        self.parts[first_part..]
            .iter_mut()
            .for_each(|part| part.transposed = moe.is_transposed.then_some(part.whole[0]));
        shared.inspect(|(mlp, _)| self.read_mlp(mlp, matrices, count, None));

        let biases = moe.biases.map(|names| self.expert_biases(moe, names, matrices));
        let routing = moe
            .routing
            .map(|name| self.column(Role::Scalars, count, Names::Fused(name), &[Section::of(count, 0..count)]));
        let kinds = [gate_up.kind, down.kind];
        self.expert_kinds.extend(Some(kinds).filter(|it| !self.expert_kinds.contains(it)));
        let variant = self.expert_kinds.iter().take_while(|it| **it != kinds).count();
        let (shared, intermediate, count) = (shared.map(|(_, is_gated)| is_gated), own, all);
        self.ops.push(Op::Experts(Experts {
            variant,
            input,
            output,
            width,
            gate_up,
            down,
            biases,
            intermediate,
            count,
            top_k,
            routing,
            shared,
        }));
        if let Some((_, [_, module])) = moe.latent {
            let weights = self.whole_matrix(Projection::ExpertsOut, module, hidden, width);
            self.linear(Projection::ExpertsOut, weights, (output, width), projected, Epilogue::Store);
        }
    }

    fn expert_biases(&mut self, moe: &Moe, [of_gate_up, of_down]: [&'static str; 2], matrices: Matrices) -> [Param; 2] {
        let [gate_up, down] =
            [matrices.gate_up, matrices.down].map(|it| self.vector(Role::Bias, self.spec(it).rows, 1));
        let (mlp, first_part) =
            (Mlp { gate_up: moe.expert.gate_up.renamed(of_gate_up), ..moe.expert }, self.parts.len());
        self.read_gate_up(&mlp, matrices.own, 1, gate_up);
        // Every shard adds it, and their outputs are summed.
        let (width, share) = (matrices.width, (self.shard.gpus as f32).recip());
        self.read(of_down, [width, 1], [0..width, 0..1], Place { param: down, first_row: 0 }).affine[1] = share;
        self.repeat_parts(first_part, Matrices { down, ..matrices }, 0, Some(moe.count));
        [gate_up, down]
    }

    /// Those for so many `copies` of an MLP.
    fn mlp_matrices(&mut self, mlp: &Mlp, [gate_up, down]: [Projection; 2], width: usize, copies: usize) -> Matrices {
        let [of_gate_up, of_down] = [gate_up, down].map(|projection| self.format(projection));
        let unit = if self.shard.gpus == 1 {
            1
        } else {
            of_down.cut_unit().max(if of_gate_up.is_quantized() { crate::LANES } else { 1 })
        };
        let own = mlp.intermediate.div_ceil(self.shard.gpus).next_multiple_of(unit);
        let gate_up = self.matrix(gate_up, copies * self.model.gate.inputs() * padded(own), width);
        Matrices { gate_up, down: self.matrix(down, copies * padded(width), own), width, own }
    }

    /// Reads an MLP, or so many `experts`, into those from the copy `first` on.
    fn read_mlp(&mut self, mlp: &Mlp, matrices: Matrices, first: usize, experts: Option<usize>) {
        let (Matrices { gate_up, down, width, own }, first_part) = (matrices, self.parts.len());
        self.read_gate_up(mlp, own, width, gate_up);
        let window = [0..width, self.shard.range(own, mlp.intermediate)];
        self.read(mlp.down, [width, mlp.intermediate], window, Place { param: down, first_row: 0 });
        self.repeat_parts(first_part, matrices, first, experts);
    }

    fn read_gate_up(&mut self, mlp: &Mlp, own: usize, width: usize, param: Param) {
        let gate = Section::of(mlp.intermediate, self.shard.range(own, mlp.intermediate));
        let up = if self.model.gate.inputs() == 2 {
            Section { first_row: padded(own), ..gate.clone() }
        } else {
            Section::of(0, 0..0)
        };
        self.merge(mlp.gate_up, &[gate, up], width, param);
    }

    fn repeat_parts(&mut self, first_part: usize, matrices: Matrices, first: usize, experts: Option<usize>) {
        let inner = self.model.gate.inputs() * padded(matrices.own);
        for part in &mut self.parts[first_part..] {
            let pitch = if part.place.param == matrices.down { padded(matrices.width) } else { inner };
            part.place.first_row += first * pitch;
            part.experts = experts.map(|count| (count, pitch));
        }
    }
}
