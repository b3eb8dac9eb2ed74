//! The small kernels that only some models have.

use fastrand::Rng;
use plimsoll_model::{CacheGroup, Gate, GateBy, Gating, GroupNorm, Op, Operand, ProjectHeads, Role, Squares, Value};
use plimsoll_plan::BufferKind::CachedTokens;

use super::pointwise::SLACK;
use super::values::{Tolerance, random_rows};
use super::{SelfTest, reference};
use crate::error::Result;
use crate::tuning::rig::step_within;
use crate::tuning::variants::Operation;

/// More than one tile of `project_heads`.
const ROWS: usize = 35;

impl SelfTest<'_> {
    /// Each op of that kind in the layers that differ.
    pub(crate) fn check_rows(&self, operation: Operation) -> Result {
        let program = self.decoder.program();
        let ops = program.embed.iter().chain(program.layers[..program.distinct_layers()].iter().flatten());
        ops.filter(|op| Operation::of(op) == Some(operation)).try_for_each(|op| match op {
            Op::GroupNorm(norm) => self.check_group_norm(norm),
            Op::Gate(gating) => self.check_gate(gating),
            Op::ProjectHeads(project) => self.check_project_heads(project),
            Op::EmbedLayers { scale } => self.check_embed_layers(*scale),
            Op::EmbedInput { positions, types } => self.check_embed_input(*positions, *types),
            Op::LayerNorm(norm) => self.check_layer_norm(norm),
            Op::Bidirectional(attention) => self.check_bidirectional(attention),
            Op::Activate(activate) => self.check_activate(activate),
            _ => unreachable!("{op:?} has a test of its own"),
        })
    }

    /// Fills as many of `rows` as a step has, and returns them. They depend on the operand alone.
    pub(super) fn fill(&self, operand: Operand, rows: usize, scale: f64) -> Result<Vec<Vec<f64>>> {
        let rows =
            step_within(&self.rig.limits, &[(0, rows)]).tokens.len().min(self.decoder.arena.buffer(operand).rows);
        let values = random_rows(
            &mut Rng::with_seed(operand.value as u64),
            rows,
            self.decoder.arena.buffer(operand).width,
            scale,
        );
        self.write_rows(operand, 0, 0, &values).map(|()| values)
    }

    fn check_group_norm(&self, norm @ &GroupNorm { input, output, groups, width, .. }: &GroupNorm) -> Result {
        let scales = random_rows(&mut Rng::with_seed(9), self.decoder.arena.buffer(norm.scales).rows, 1, 2.0);
        self.write_rows(norm.scales, norm.scales.copy, 0, &scales)?;
        let added = norm.add.map(|operand| self.fill(operand, 3, 2.0)).transpose()?;
        let (mut expected, inputs) = (self.fill(output.operand, 3, 2.0)?, self.fill(input.operand, 3, 2.0)?);
        let launch = self.send_with_idle_row(&step_within(&self.rig.limits, &[(0, 3)]))?;
        // With no sum over the GPUs between the two passes, the mean is this one's part of it.
        let (passes, shards) = match norm.squares {
            Squares::Own => (vec![Squares::Own], 1.0),
            Squares::Store(at) | Squares::Load(at) => {
                (vec![Squares::Store(at), Squares::Load(at)], self.decoder.program().shard.gpus as f64)
            }
        };
        passes.into_iter().try_for_each(|squares| launch.group_norm(&GroupNorm { squares, ..*norm }))?;
        expected.iter_mut().enumerate().try_for_each(|(row, expected)| {
            for (group, own) in inputs[row][input.first..].chunks(width).take(groups).enumerate() {
                let root = (reference::dot(own, own) / width as f64 / shards + f64::from(norm.epsilon)).sqrt();
                for (index, at) in (group * width..(group + 1) * width).enumerate() {
                    let normed = own[index] / root * scales[group * norm.scales_pitch + index][0];
                    expected[output.first + at] = normed + added.as_ref().map_or(0.0, |added| added[row][at]);
                }
            }
            self.compare_row(output.operand, row, expected, SLACK)
        })
    }

    fn check_gate(&self, gating @ &Gating { target, other, by }: &Gating) -> Result {
        let (values, others) = (self.fill(target, 3, 4.0)?, self.fill(other.operand, 3, 8.0)?);
        self.send_with_idle_row(&step_within(&self.rig.limits, &[(0, 3)]))?.gate(gating)?;
        let activation: Gate = self.decoder.program().gate;
        values.iter().zip(others).enumerate().try_for_each(|(row, (values, others))| {
            let expected = match (by, &others[other.first..]) {
                (GateBy::RowSigmoid, logits) => values.iter().map(|it| it * reference::sigmoid(logits[0])).collect(),
                (GateBy::Sigmoid, logits) => {
                    values.iter().zip(logits).map(|(value, &logit)| value * reference::sigmoid(logit)).collect()
                }
                (GateBy::Activation, others) => reference::gated(activation, values, others),
            };
            self.compare_row(target, row, &expected, SLACK)
        })
    }

    fn check_project_heads(
        &self,
        project @ &ProjectHeads { weights, heads, operands, widths, pitches }: &ProjectHeads,
    ) -> Result {
        let all = random_rows(&mut Rng::with_seed(10), heads * widths[1], widths[0], 0.125);
        self.write_rows(weights, weights.copy, 0, &all)?;
        let (inputs, mut expected) = (self.fill(operands[0], ROWS, 1.0)?, self.fill(operands[1], ROWS, 1.0)?);
        self.send_with_idle_row(&step_within(&self.rig.limits, &[(0, ROWS)]))?.project_heads(project)?;
        let rows = expected.iter_mut().enumerate().rev().step_by(if self.is_strict { 1 } else { 11 });
        rows.into_iter().try_for_each(|(row, expected)| {
            for (index, weights) in all.iter().enumerate() {
                let (head, output) = (index / widths[1], index % widths[1]);
                expected[head * pitches[1] + output] = reference::dot(weights, &inputs[row][head * pitches[0]..]);
            }
            self.compare_row(operands[1], row, expected, 5.0 * SLACK)
        })
    }

    fn check_embed_layers(&self, scale: f32) -> Result {
        let (step, table) =
            (step_within(&self.rig.limits, &[(15, 2)]), self.decoder.arena.buffer(Role::LayerEmbedding));
        let rows = random_rows(&mut Rng::with_seed(11), step.tokens.len(), table.width, 1.0);
        for (row, token) in (0..rows.len()).zip([self.decoder.program().vocab - 1, 0]) {
            let (chunk, position) = step.locate(row);
            let slot = plimsoll_plan::Bytes(4) * step.slot(chunk, CacheGroup::Paged, position);
            self.stream.write(self.rig.cache.address(CachedTokens) + slot, &[token as i32])?;
            self.write_rows(Role::LayerEmbedding, 0, token, &rows[row..=row])?;
        }
        self.send_with_idle_row(&step)?.embed_layers(scale)?;
        rows.iter().enumerate().try_for_each(|(row, values)| {
            let expected: Vec<f64> = values.iter().map(|value| value * f64::from(scale)).collect();
            self.compare_row(Value::LayerInputs, row, &expected, SLACK)
        })
    }

    pub(crate) fn check_cap(&self) -> Result {
        let (cap, logits) =
            (self.decoder.program().logit_cap().expect("it has one"), self.fill(Value::Logits.into(), 1, 64.0)?);
        self.decoder.launcher(self.decoder.batcher.decoding(0)).cap_logits(cap, 1)?;
        let expected: Vec<f64> =
            logits[0].iter().map(|logit| f64::from(cap) * (logit / f64::from(cap)).tanh()).collect();
        let tolerance = Tolerance { relative: 0.0, absolute: 1e-6 * f64::from(cap) };
        self.compare("the capped logits", &self.read_row(Value::Logits, 0, 0)?, &expected, tolerance)
    }
}
