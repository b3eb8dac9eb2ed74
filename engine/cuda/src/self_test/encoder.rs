//! The kernels that only an encoder has.

use fastrand::Rng;
use plimsoll_model::Value::{Attended, Intermediate, Normed, Qkv, Residual};
use plimsoll_model::{Activate, Bidirectional, LayerNorm, Param, Program, Role};

use super::pointwise::SLACK;
use super::values::{Tolerance, decode, encode, random, random_rows, rounding};
use super::{SelfTest, reference};
use crate::error::Result;
use crate::tuning::rig::step_within;

impl SelfTest<'_> {
    /// Fills the first `count` values of `param`, if there is one. They are zeros if not.
    pub(super) fn fill_column(&self, param: Option<Param>, count: usize, scale: f64) -> Result<Vec<f64>> {
        let Some(param) = param else { return Ok(vec![0.0; count]) };
        let values = random(&mut Rng::with_seed(param.kind.variant as u64 * 1000 + param.copy as u64), count, scale);
        self.write_column(param, &values).map(|()| values)
    }

    pub(super) fn check_embed_input(&self, positions: Param, types: Param) -> Result {
        let (rng, &Program { hidden, vocab, .. }) = (&mut Rng::with_seed(12), self.decoder.program());
        let mut step = step_within(&self.rig.limits, &[(0, 3), (0, 2)]);
        step.chunks[0].second_text = Some(1);
        step.tokens.iter_mut().step_by(2).for_each(|token| *token = vocab as u32 - 1);
        let [words, of_types] = [0.5, 0.25].map(|scale| random_rows(rng, 2, hidden, scale));
        let of_positions = random_rows(rng, self.rig.limits.max_context.0.min(3), hidden, 1.0);
        self.write_rows(Role::Embedding, 0, vocab - 1, &words[..1])?;
        self.write_rows(Role::Embedding, 0, 0, &words[1..])?;
        self.write_rows(types, types.copy, 0, &of_types)?;
        self.write_rows(positions, positions.copy, 0, &of_positions)?;
        self.send_with_idle_row(&step)?.embed_input(positions, types)?;
        (0..step.tokens.len()).try_for_each(|row| {
            let (chunk, position) = step.locate(row);
            let word = reference::add(&words[row % 2], &of_types[chunk.token_type(position)]);
            self.compare_row(Residual, row, &reference::add(&word, &of_positions[position]), 0.0)
        })
    }

    pub(super) fn check_layer_norm(&self, norm: &LayerNorm) -> Result {
        let (step, &Program { hidden, norm_epsilon, .. }) =
            (step_within(&self.rig.limits, &[(0, 3)]), self.decoder.program());
        let (bias, shifts) =
            (self.fill_column(norm.bias, hidden, 1.0)?, self.fill_column(Some(norm.shifts), hidden, 1.0)?);
        let scales = self.fill_column(Some(norm.scales), hidden, 2.0)?;
        // With a mean that an RMSNorm would leave in.
        let rows = random_rows(&mut Rng::with_seed(13), step.tokens.len(), hidden, 4.0);
        let rows = Vec::from_iter(rows.iter().map(|row| reference::add(row, &vec![3.0; hidden])));
        self.write_rows(Residual, 0, 0, &rows)?;
        self.send_with_idle_row(&step)?.layer_norm(norm)?;
        rows.iter().enumerate().try_for_each(|(row, values)| {
            let values = reference::add(values, &bias);
            let centred = reference::add(&values, &vec![-values.iter().sum::<f64>() / hidden as f64; hidden]);
            let expected = reference::add(&reference::rms_norm(&centred, &scales, norm_epsilon), &shifts);
            [Residual, Normed].into_iter().try_for_each(|value| self.compare_row(value, row, &expected, SLACK))
        })
    }

    pub(super) fn check_activate(&self, activate @ &Activate { bias, activation }: &Activate) -> Result {
        let rows = self.fill(Intermediate.into(), 3, 8.0)?;
        let bias = self.fill_column(Some(bias), rows[0].len(), 1.0)?;
        self.send_with_idle_row(&step_within(&self.rig.limits, &[(0, 3)]))?.activate(activate)?;
        rows.iter().enumerate().try_for_each(|(row, values)| {
            let expected = reference::add(values, &bias).into_iter().map(|x| reference::activated(activation, x));
            self.compare_row(Intermediate, row, &Vec::from_iter(expected), SLACK)
        })
    }

    /// An input of one token, one over two tiles of keys, and one that follows it.
    pub(super) fn check_bidirectional(&self, attention @ &Bidirectional { heads, bias }: &Bidirectional) -> Result {
        let (step, format) =
            (step_within(&self.rig.limits, &[(0, 1), (0, 131), (0, 17)]), self.decoder.kernels.formats.activation);
        let (rng, width, dim) = (&mut Rng::with_seed(14), heads.query_width(), heads.head_dim);
        let rows =
            Vec::from_iter(step.tokens.iter().map(|_| [4.0, 2.0, 1.0].map(|scale| random(rng, width, scale)).concat()));
        let bias = self.fill_column(Some(bias), heads.qkv_width(), 0.5)?;
        self.write_rows(Qkv, 0, 0, &rows)?;
        self.send_with_idle_row(&step)?.attend_both_ways(attention)?;

        let biased = Vec::from_iter(rows.iter().map(|row| reference::add(row, &bias)));
        let (tolerance, every) = (Tolerance::of(format, rounding(format)), if self.is_strict { 1 } else { 13 });
        (0..rows.len()).step_by(every).try_for_each(|row| {
            let (got, input) = (self.read_row(Attended, 0, row)?, &biased[step.locate(row).0.rows.clone()]);
            (0..width).step_by(dim).try_for_each(|first| {
                let [keys, values] =
                    [1, 2].map(|it| Vec::from_iter(input.iter().map(|row| row[it * width + first..][..dim].to_vec())));
                let query = decode(format, &encode(format, biased[row][first..][..dim].iter().copied()));
                let expected = reference::attend(&query, &keys, &values, dim, &[]);
                self.compare(format_args!("the attention of row {row}"), &got[first..][..dim], &expected, tolerance)
            })
        })
    }
}
