//! Lowers a gated DeltaNet. A shard has some key heads, with their value heads.

use super::{Lowering, Section, accumulating};
use crate::program::*;
use crate::tensors::Place;
use crate::{DeltaInputs, GatedDelta, Names, padded};

impl Lowering<'_> {
    /// Returns the output projection.
    pub(super) fn delta(&mut self, delta: &GatedDelta) -> Linear {
        let (whole, own, hidden) = (delta.heads, self.shard.delta_heads(delta.heads), self.model.hidden);
        let (keys, values) = (whole.key_dim, whole.group() * whole.value_dim);
        let [q, k, v, z] = self.sections(delta, [keys, keys, values, values]);
        let (qkv, gates) = ([q, k, v], self.sections(delta, [whole.group(); 2]));

        let (width, gate_width) = (own.convolved_width() + own.value_width(), 2 * own.value_heads);
        let inputs = self.param(Role::Matrix(Projection::DeltaIn), padded(width), hidden);
        let of_gates = self.param(Role::Matrix(Projection::DeltaGates), padded(gate_width), hidden);
        match delta.inputs {
            DeltaInputs::Apart { qkv: of_qkv, z: of_z, gates: modules } => {
                self.merge(Names::Fused(of_qkv), &qkv, hidden, inputs);
                self.merge(Names::Fused(of_z), &[z], hidden, inputs);
                self.merge(Names::Apart(modules), &gates, hidden, of_gates);
            }
            DeltaInputs::ByKeyHead { qkvz, gates } => {
                self.read_by_key_head(delta, qkvz, &[keys, keys, values, values], inputs);
                self.read_by_key_head(delta, gates, &[whole.group(); 2], of_gates);
            }
        }
        let outputs = [self.value(Value::DeltaIn, width), self.value(Value::DeltaGates, gate_width)];
        self.multiply(Projection::DeltaIn, inputs, outputs[0], Epilogue::Store);
        self.multiply(Projection::DeltaGates, of_gates, outputs[1], Epilogue::Store);

        let convolution = self.param(Role::Convolution, own.convolved_width(), whole.taps);
        self.merge(Names::Fused(delta.convolution), &qkv, whole.taps, convolution);
        let decay = self.param(Role::Decay, gate_width, 1);
        self.merge(Names::Apart(delta.decay), &gates, 1, decay);
        let (norm, dim) = (self.param(Role::DeltaNorm, 1, whole.value_dim), whole.value_dim);
        self.read(delta.norm, [1, dim], [0..1, 0..dim], Place { param: norm, first_row: 0 });
        let state = self.state.get_or_insert(StateSpec { layers: 0, heads: own });
        self.ops.push(Op::Delta(Delta { copy: state.layers, convolution, decay, norm }));
        state.layers += 1;

        let weights = self.param(Role::Matrix(Projection::DeltaOut), padded(hidden), own.value_width());
        let window = [0..hidden, self.shard.range(own.value_width(), whole.value_width())];
        self.read(delta.out, [hidden, whole.value_width()], window, Place { param: weights, first_row: 0 });
        accumulating(Projection::DeltaOut, weights, self.value(Value::DeltaOut, own.value_width()), own.value_width())
    }

    /// The shard's parts, end to end, of matrices that have `sizes` outputs for each key head.
    fn sections<const N: usize>(&self, delta: &GatedDelta, sizes: [usize; N]) -> [Section; N] {
        let mut end = 0;
        sizes.map(|size| {
            let outputs = size * delta.heads.key_heads;
            let run = self.shard.range(outputs / self.shard.gpus, outputs);
            end += run.len();
            Section { outputs, first_row: end - run.len(), runs: vec![run] }
        })
    }

    /// Reads the same from one tensor, in which each key head has its outputs of all those matrices together.
    fn read_by_key_head(&mut self, delta: &GatedDelta, module: &'static str, sizes: &[usize], param: Param) {
        let (all, pitch) = (delta.heads.key_heads, sizes.iter().sum::<usize>());
        let heads = self.shard.range(all / self.shard.gpus, all);
        let runs = (0..sizes.len()).flat_map(|index| {
            let start = sizes[..index].iter().sum::<usize>();
            heads.clone().map(move |head| head * pitch + start..head * pitch + start + sizes[index])
        });
        let section = Section { outputs: all * pitch, runs: runs.collect(), first_row: 0 };
        self.merge(Names::Fused(module), &[section], self.model.hidden, param);
    }
}
