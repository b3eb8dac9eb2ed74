//! Lowers an MLP, or a mixture of experts.

use super::{Lowering, Section, accumulating};
use crate::program::*;
use crate::tensors::Place;
use crate::{Mlp, Moe, padded};

impl Lowering<'_> {
    /// Returns the down projection.
    pub(super) fn mlp(&mut self, mlp: &Mlp) -> Linear {
        let ([gate_up, down], intermediate) = self.mlp_weights(mlp, [Projection::GateUp, Projection::Down], 1);
        self.read_mlp(mlp, [gate_up, down], 0, None);
        let gated = self.value(Value::GateUp, 2 * padded(intermediate));
        self.multiply(Projection::GateUp, gate_up, gated, Epilogue::Gate);
        accumulating(Projection::Down, down, gated, intermediate)
    }

    /// A shared expert goes through the same GEMMs as the others, and its gate is one more row of the router.
    pub(super) fn experts(&mut self, &Moe { router, expert, count, top_k, renormalizes, shared }: &Moe) {
        let (hidden, has_shared) = (self.model.hidden, shared.is_some());
        let [all, top_k] = [count, top_k].map(|routed| routed + usize::from(has_shared));
        let param = self.param(Role::Matrix(Projection::Router), padded(all), hidden);
        self.read(router, [count, hidden], [0..count, 0..hidden], Place { param, first_row: 0 });
        let logits = self.value(Value::RouterLogits, all);
        self.multiply(Projection::Router, param, logits, Epilogue::Store);

        let projections = [Projection::ExpertGateUp, Projection::ExpertDown];
        let ([gate_up, down], intermediate) = self.mlp_weights(&expert, projections, all);
        self.read_mlp(&expert, [gate_up, down], 0, Some(count));
        if let Some(shared) = shared {
            self.read(shared.gate, [1, hidden], [0..1, 0..hidden], Place { param, first_row: count });
            self.read_mlp(&Mlp { gate_up: shared.gate_up, down: shared.down, ..expert }, [gate_up, down], count, None);
        }
        self.ops.push(Op::Experts(Experts {
            gate_up,
            down,
            intermediate,
            count: all,
            top_k,
            renormalizes,
            has_shared,
        }));
    }

    fn own_width(&self, mlp: &Mlp) -> usize {
        mlp.intermediate.div_ceil(self.shard.gpus).next_multiple_of(self.model.int4_group.unwrap_or(1))
    }

    /// The two matrices that hold so many `copies` of an MLP, and the shard's inner width.
    fn mlp_weights(&mut self, mlp: &Mlp, projections: [Projection; 2], copies: usize) -> ([Param; 2], usize) {
        let (hidden, own) = (self.model.hidden, self.own_width(mlp));
        let gate_up = self.param(Role::Matrix(projections[0]), copies * 2 * padded(own), hidden);
        ([gate_up, self.param(Role::Matrix(projections[1]), copies * padded(hidden), own)], own)
    }

    /// Reads an MLP, or so many `experts`, into those matrices from the copy `first` on.
    fn read_mlp(&mut self, mlp: &Mlp, [gate_up, down]: [Param; 2], first: usize, experts: Option<usize>) {
        let (hidden, whole, own) = (self.model.hidden, mlp.intermediate, self.own_width(mlp));
        let (range, first_part) = (self.shard.range(own, whole), self.parts.len());
        let sections =
            [0, padded(own)].map(|first_row| Section { outputs: whole, runs: vec![range.clone()], first_row });
        self.merge(mlp.gate_up, &sections, hidden, gate_up);
        self.read(mlp.down, [hidden, whole], [0..hidden, range], Place { param: down, first_row: 0 });
        for part in &mut self.parts[first_part..] {
            let pitch = if part.place.param == down { padded(hidden) } else { 2 * padded(own) };
            part.place.first_row += first * pitch;
            part.experts = experts.map(|count| (count, pitch));
        }
    }
}
