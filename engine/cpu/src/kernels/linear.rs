//! Linear attention, for one value head. It takes a row at a time, so a result is the same in any chunk.

use plimsoll_model::{LinearHeads, LinearRule, MAX_HEAD_DIM};

use super::pointwise::{normalize_heads, sigmoid};
use crate::simd::Simd;

/// A layer's weights.
pub(crate) struct LinearLayer<'a> {
    pub heads: LinearHeads,
    pub convolution: &'a [f32],
    /// Empty where the layer has none, as are the scales.
    pub bias: &'a [f32],
    pub decay: &'a [f32],
    pub scales: &'a [f32],
    pub epsilon: f32,
}

impl LinearLayer<'_> {
    /// Takes the `state` of `head` through one row, which has q, k, v and z as `projected`, and b and a as `gates`.
    pub(crate) fn advance(
        &self,
        simd: impl Simd,
        head: usize,
        [projected, gates]: [&[f32]; 2],
        state: &mut [f32],
        output: &mut [f32],
    ) {
        let LinearHeads { rule, value_heads, key_dim, value_dim, .. } = self.heads;
        let step = gates[value_heads + head] + self.decay[value_heads + head];
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        let decay = (-self.decay[head].exp() * softplus).exp();
        let (matrix, inputs) = state.split_at_mut(key_dim * value_dim);
        simd.vectorize(
            #[inline(always)]
            || {
                let (mut convolved, mut updates) = ([0.0; 3 * MAX_HEAD_DIM], [0.0; MAX_HEAD_DIM]);
                let (convolved, updates) = (&mut convolved[..self.heads.channels()], &mut updates[..value_dim]);
                self.convolve(simd, head, projected, inputs, convolved);
                let (queries, rest) = convolved.split_at_mut(key_dim);
                let (keys, values) = rest.split_at_mut(key_dim);
                if rule == LinearRule::GatedDelta {
                    scale_to(queries, (key_dim as f32).sqrt().recip());
                    scale_to(keys, 1.0);
                    for (row, &key) in matrix.chunks_exact(value_dim).zip(&*keys) {
                        updates
                            .iter_mut()
                            .zip(row)
                            .for_each(|(sum, &held)| *sum = simd.scalar_mul_add(held, key, *sum));
                    }
                }
                let (beta, skip) = match rule {
                    LinearRule::GatedDelta => (sigmoid(simd, gates[head]), 0.0),
                    LinearRule::Mamba2 => (softplus, self.decay[2 * value_heads + head]),
                };
                updates.iter_mut().zip(&*values).for_each(|(update, value)| *update = beta * (value - decay * *update));
                output.iter_mut().zip(&*values).for_each(|(sum, value)| *sum = skip * value);
                for (row, (&key, &query)) in matrix.chunks_exact_mut(value_dim).zip(keys.iter().zip(&*queries)) {
                    for ((held, &update), sum) in row.iter_mut().zip(&*updates).zip(&mut *output) {
                        *held = simd.scalar_mul_add(key, update, decay * *held);
                        *sum = simd.scalar_mul_add(*held, query, *sum);
                    }
                }

                if !self.scales.is_empty() {
                    normalize_heads(self.scales, self.epsilon, output);
                }
                let z = &projected[self.heads.convolved_width() + head * value_dim..];
                output.iter_mut().zip(z).for_each(|(value, &z)| *value *= z * sigmoid(simd, z));
            },
        );
    }

    /// `inputs` has the head's channels at the positions before this one, oldest first.
    #[inline(always)]
    fn convolve(&self, simd: impl Simd, head: usize, projected: &[f32], inputs: &mut [f32], convolved: &mut [f32]) {
        let (taps, channels) = (self.heads.taps, self.heads.channels());
        for (channel, column) in self.heads.columns(head).into_iter().flatten().enumerate() {
            let (weights, mut later) = (&self.convolution[column * taps..][..taps], projected[column]);
            convolved[channel] = weights[taps - 1] * later + self.bias.get(column).unwrap_or(&0.0);
            for tap in (0..taps - 1).rev() {
                later = std::mem::replace(&mut inputs[tap * channels + channel], later);
                convolved[channel] += weights[tap] * later;
            }
        }
        convolved.iter_mut().for_each(|value| *value *= sigmoid(simd, *value));
    }
}

#[inline(always)]
fn scale_to(values: &mut [f32], length: f32) {
    let squares = values.iter().map(|value| value * value).sum::<f32>();
    let factor = length / (squares + LinearHeads::LENGTH_EPSILON).sqrt();
    values.iter_mut().for_each(|value| *value *= factor);
}
