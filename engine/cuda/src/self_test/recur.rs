//! Linear attention. The order of a state in memory is the kernels' own, so a state is tested by what later rows make of it.

use std::ops::Range;

use fastrand::Rng;
use plimsoll_model::Value::{LinearGates, LinearIn, LinearOut};
use plimsoll_model::{Gate, LinearHeads, LinearRule, Recur};
use plimsoll_plan::BufferKind::States;
use plimsoll_scheduler::{StateSlots, Step};

use super::SelfTest;
use super::reference::{dot, gated, rms_norm, sigmoid};
use super::values::{Tolerance, random, random_rows, rounding};
use crate::error::Result;
use crate::tuning::rig::step_within;

/// The roundings to 16 bits that a result of the chunked kernel has been through, at the most that they come to.
const ROUNDINGS: f64 = 16.0;
/// Of the heads that the host works out, at most.
const SAMPLED_HEADS: usize = 3;

/// A layer's weights, and one sequence's inputs.
struct Known {
    heads: LinearHeads,
    convolution: Vec<Vec<f64>>,
    bias: Vec<f64>,
    decay: Vec<f64>,
    scales: Vec<f64>,
    projected: Vec<Vec<f64>>,
    gates: Vec<Vec<f64>>,
}

impl SelfTest<'_> {
    /// Runs one sequence in chunks of `lengths`, from slot to slot. Then it goes on once more from each copy made on the way.
    /// Last, it starts again as several sequences of one step, with the lengths in `together`.
    pub(crate) fn check_recur(&self, lengths: &[usize], together: &[usize]) -> Result {
        let (limits, heads) = (&self.rig.limits, self.decoder.linear_heads());
        let lengths = lengths.iter().map(|&length| length.min(step_within(limits, &[(0, length)]).tokens.len()));
        let (recur, rows) =
            (self.decoder.program().recurs().last().expect("it has one"), lengths.clone().sum::<usize>());
        let rng = &mut Rng::with_seed(7);
        let known = Known {
            heads,
            convolution: random_rows(rng, heads.convolved_width(), heads.taps, 1.0),
            bias: random(rng, heads.convolved_width(), if recur.bias.is_some() { 0.5 } else { 0.0 }),
            decay: random(rng, 3 * heads.value_heads, 2.0),
            scales: random(rng, heads.value_dim, 1.0),
            projected: random_rows(rng, rows + 1, heads.convolved_width() + heads.value_width(), 2.0),
            // Mostly slow to decay, so that early rows still show in late ones.
            gates: (0..=rows)
                .map(|_| random(rng, 2 * heads.value_heads, 4.0).iter().map(|it| it - 3.0).collect())
                .collect(),
        };
        self.write_rows(recur.convolution, recur.convolution.copy, 0, &known.convolution)?;
        for (param, values) in
            [(recur.bias, &known.bias), (Some(recur.decay), &known.decay), (recur.norm, &known.scales)]
        {
            param.map(|param| self.write_column(param, values)).transpose()?;
        }
        // NaN, which a sequence that starts must not read.
        self.stream.fill(self.rig.cache.copy(States, recur.copy), self.rig.cache.buffer(States).size(), 0xff)?;

        let every = if self.is_strict { 1 } else { heads.value_heads.div_ceil(SAMPLED_HEADS) };
        let epsilon = self.decoder.program().norm_epsilon;
        let expected: Vec<_> =
            (0..heads.value_heads).rev().step_by(every).map(|head| (head, known.outputs(head, epsilon))).collect();
        let slot = |index: usize| (index % limits.state_slots) as u32;
        let alone = |positions: Range<usize>, state| {
            let mut step = step_within(limits, &[(0, positions.len())]);
            step.chunks[0].state = state;
            self.check_recur_step(recur, &known, &step, &Vec::from_iter(positions), &expected)
        };
        let (mut done, mut from, mut copied) = (0, None, Vec::new());
        for (index, length) in lengths.enumerate() {
            let copy = |rows, slot: usize| (index == 1 && limits.state_slots > slot).then_some((rows, slot as u32));
            let copies = [copy(1, 3), copy(length.div_ceil(2), 2)];
            let state = StateSlots { from, to: slot(usize::from(index < 2)), copies };
            alone(done..done + length, state)?;
            copied.extend(copies.into_iter().flatten().map(|(rows, slot)| (done + rows, slot)));
            (from, done) = (Some(state.to), done + length);
        }
        for (at, slot) in copied {
            alone(at..at + 1, StateSlots { from: Some(slot), ..StateSlots::default() })?;
        }
        let step = step_within(limits, &Vec::from_iter(together.iter().map(|&length| (0, length.min(rows)))));
        let positions = Vec::from_iter(step.chunks.iter().flat_map(|chunk| 0..chunk.rows.len()));
        self.check_recur_step(recur, &known, &step, &positions, &expected)
    }

    /// Runs a `step` whose rows have the inputs of these `positions`.
    fn check_recur_step(
        &self,
        recur: &Recur,
        known: &Known,
        step: &Step,
        positions: &[usize],
        expected: &[(usize, Vec<Vec<f64>>)],
    ) -> Result {
        for (value, rows) in [(LinearIn, &known.projected), (LinearGates, &known.gates)] {
            self.write_rows(value, 0, 0, &Vec::from_iter(positions.iter().map(|&at| rows[at].clone())))?;
        }
        self.decoder.recur(&self.send_with_idle_row(step)?, recur)?;
        let (format, dim) = (self.decoder.kernels.formats.activation, known.heads.value_dim);
        positions.iter().enumerate().try_for_each(|(row, &position)| {
            let got = self.read_row(LinearOut, 0, row)?;
            expected.iter().try_for_each(|(head, outputs)| {
                // With no norm, the roundings are as large as the head's largest values.
                let largest = outputs.iter().flatten().fold(1.0, |most: f64, value| most.max(value.abs() / 2.0));
                let tolerance = Tolerance::of(
                    format,
                    ROUNDINGS * rounding(format) * if recur.norm.is_some() { 1.0 } else { largest },
                );
                let what = format_args!("head {head} at position {position}");
                self.compare(what, &got[head * dim..][..dim], &outputs[position], tolerance)
            })
        })
    }
}

impl Known {
    /// Those of one value head, by position.
    fn outputs(&self, head: usize, epsilon: f32) -> Vec<Vec<f64>> {
        let LinearHeads { rule, value_heads, key_dim, value_dim, taps, .. } = self.heads;
        let (mut matrix, is_delta) = (vec![vec![0.0; key_dim]; value_dim], rule == LinearRule::GatedDelta);
        let output = |(position, gates): (usize, &Vec<f64>)| {
            let convolve = |column: usize| {
                let inputs = self.projected[..=position].iter().rev().take(taps).map(|row| row[column]);
                inputs.zip(self.convolution[column].iter().rev()).map(|(input, weight)| input * weight).sum::<f64>()
                    + self.bias[column]
            };
            let [q, k, v] = self.heads.columns(head).map(|columns| {
                gated(Gate::Silu, &columns.map(convolve).collect::<Vec<_>>(), &vec![1.0; key_dim.max(value_dim)])
            });
            let [q, k] = [(q, key_dim as f64), (k, 1.0)].map(|(it, divisor)| {
                let length = ((dot(&it, &it) + f64::from(LinearHeads::LENGTH_EPSILON)) * divisor).sqrt();
                it.iter().map(|value| if is_delta { value / length } else { *value }).collect::<Vec<_>>()
            });
            let step = (gates[value_heads + head] + self.decay[value_heads + head]).exp().ln_1p();
            let (decay, beta) = ((-self.decay[head].exp() * step).exp(), sigmoid(gates[head]));
            for (row, value) in matrix.iter_mut().zip(&v) {
                let update = if is_delta { beta * (value - decay * dot(row, &k)) } else { step * value };
                row.iter_mut().zip(&k).for_each(|(held, key)| *held = decay * *held + key * update);
            }
            let skip = if is_delta { 0.0 } else { self.decay[2 * value_heads + head] };
            let recalled: Vec<f64> = matrix.iter().zip(v).map(|(row, value)| dot(row, &q) + skip * value).collect();
            let z = &self.projected[position][self.heads.convolved_width() + head * value_dim..][..value_dim];
            gated(Gate::Silu, z, &if is_delta { rms_norm(&recalled, &self.scales, epsilon) } else { recalled })
        };
        self.gates.iter().enumerate().map(output).collect()
    }
}
