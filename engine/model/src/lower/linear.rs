//! Lowers linear attention. A shard has some key heads, with their value heads.

use super::{Lowering, Section};
use crate::program::*;
use crate::{LinearAttention, LinearInputs, Names};

impl Lowering<'_> {
    /// Returns the output projection.
    pub(super) fn linear_attention(&mut self, layer: &LinearAttention) -> Linear {
        let (whole, own, hidden) = (layer.heads, self.shard.linear_heads(layer.heads), self.model.hidden);
        let (keys, values) = (whole.key_dim, whole.group() * whole.value_dim);
        let [q, k, v, z] = self.sections(layer, [keys, keys, values, values]);
        let [b, a, third] = self.sections(layer, [whole.group(); 3]);
        let mut convolved = [q.clone(), k.clone(), v.clone()];

        let inputs = self.matrix(Projection::LinearIn, own.convolved_width() + own.value_width(), hidden);
        let gates = self.matrix(Projection::LinearGates, 2 * own.value_heads, hidden);
        let decay = self.column(Role::Scalars, 3 * own.value_heads, Names::Apart(layer.decay), &[b.clone(), a.clone()]);
        match layer.inputs {
            LinearInputs::Apart { qkv, z: of_z, gates: modules } => {
                self.merge(Names::Fused(qkv), &convolved, hidden, inputs);
                self.merge(Names::Fused(of_z), &[z], hidden, inputs);
                self.merge(Names::Apart(modules), &[b, a], hidden, gates);
            }
            LinearInputs::ByKeyHead { qkvz, gates: module } => {
                self.read_by_key_head(layer, qkvz, &[keys, keys, values, values], inputs);
                self.read_by_key_head(layer, module, &[whole.group(); 2], gates);
            }
            LinearInputs::Mamba { all, skip } => {
                let unread = |outputs| Section { outputs, runs: Vec::new(), first_row: 0 };
                self.merge(Names::Fused(all), &[z, v, k, q, unread(whole.value_heads)], hidden, inputs);
                self.merge(
                    Names::Fused(all),
                    &[unread(whole.convolved_width() + whole.value_width()), a],
                    hidden,
                    gates,
                );
                self.merge(Names::Fused(skip), &[third], 1, decay);
                convolved.reverse();
            }
        }
        self.multiply(Projection::LinearIn, inputs, Value::LinearIn, Epilogue::Store);
        self.multiply(Projection::LinearGates, gates, Value::LinearGates, Epilogue::Store);

        let (names, is_mamba) = (Names::Fused(layer.convolution), matches!(layer.inputs, LinearInputs::Mamba { .. }));
        let convolution = self.vector(Role::Convolution, own.convolved_width(), whole.taps);
        self.merge(names, &convolved, whole.taps, convolution);
        let bias = is_mamba
            .then(|| self.column(Role::Bias, own.convolved_width(), Names::Fused(layer.convolution), &convolved));
        let [scaled] =
            if is_mamba { self.sections(layer, [values]) } else { [Section::of(whole.value_dim, 0..whole.value_dim)] };
        let scales = self.column(Role::GroupNorm, scaled.runs[0].len(), Names::Fused(layer.norm), &[scaled]);
        let state = self.state.get_or_insert(StateSpec { layers: 0, heads: own });
        let copy = state.layers;
        state.layers += 1;
        self.ops.push(Op::Recur(Recur { copy, convolution, bias, decay, norm: (!is_mamba).then_some(scales) }));

        let output = self.value(Value::LinearOut, own.value_width());
        let norm = GroupNorm {
            groups: own.key_heads,
            scales_pitch: values,
            ..self.group_norm(output.into(), output.into(), values, scales)
        };
        self.ops.extend(is_mamba.then_some(Op::GroupNorm(norm)));
        self.output(Projection::LinearOut, layer.out, output, own.value_width(), whole.value_width())
    }

    /// The shard's parts, end to end, of matrices that have `sizes` outputs for each key head.
    fn sections<const N: usize>(&self, layer: &LinearAttention, sizes: [usize; N]) -> [Section; N] {
        let mut end = 0;
        sizes.map(|size| {
            let outputs = size * layer.heads.key_heads;
            let run = self.shard.range(outputs / self.shard.gpus, outputs);
            end += run.len();
            Section { first_row: end - run.len(), ..Section::of(outputs, run) }
        })
    }

    /// Reads the same from one tensor, in which each key head has its outputs of all those matrices together.
    fn read_by_key_head(&mut self, layer: &LinearAttention, module: &'static str, sizes: &[usize], param: Param) {
        let (all, pitch) = (layer.heads.key_heads, sizes.iter().sum::<usize>());
        let heads = self.shard.range(all / self.shard.gpus, all);
        let runs = (0..sizes.len()).flat_map(|index| {
            let start = sizes[..index].iter().sum::<usize>();
            heads.clone().map(move |head| head * pitch + start..head * pitch + start + sizes[index])
        });
        let section = Section { outputs: all * pitch, runs: runs.collect(), first_row: 0 };
        self.merge(Names::Fused(module), &[section], self.model.hidden, param);
    }
}
