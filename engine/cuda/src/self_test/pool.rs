//! Pooling, and the dense layers on it.

use plimsoll_model::Value::{Normed, Pooled};
use plimsoll_model::{Dense, Pooling};
use plimsoll_scheduler::{SampleRequest, TokenSource};

use super::pointwise::SLACK;
use super::values::Tolerance;
use super::{SelfTest, reference};
use crate::error::Result;
use crate::tuning::rig::step_within;

impl SelfTest<'_> {
    pub(crate) fn check_pool(&self) -> Result {
        let (program, mut step) = (self.decoder.program(), step_within(&self.rig.limits, &[(0, 19), (0, 1), (0, 2)]));
        let last = |row| SampleRequest { row, choice: TokenSource::Given(0), logprobs: None };
        step.sample_requests = step.chunks.iter().map(|chunk| last(chunk.rows.end - 1)).collect();
        let (pool, hidden, launch) =
            (program.pool().expect("it pools"), program.hidden, self.send_with_idle_row(&step)?);
        let (rows, tolerance) =
            (self.fill(Normed.into(), step.tokens.len(), 2.0)?, Tolerance { relative: SLACK, absolute: SLACK });
        for (part, &pooling) in pool.pooling.iter().enumerate() {
            launch.reduce(pooling, part)?;
            for (index, chunk) in step.chunks.iter().enumerate() {
                let rows = if program.is_encoder() { &rows[chunk.rows.clone()] } else { &rows[index..=index] };
                let expected =
                    Vec::from_iter((0..hidden).map(|column| pooled(pooling, rows.iter().map(|row| row[column]))));
                let got = &self.read_row(Pooled, 0, index)?[part * hidden..][..hidden];
                self.compare(format_args!("{pooling:?} pooling"), got, &expected, tolerance)?;
            }
        }
        pool.dense.iter().try_for_each(|dense @ &Dense { weights, bias, activation, input, output }| {
            let (matrix, inputs) = (self.decoder.arena.buffer(weights), self.fill(input, step.chunks.len(), 1.0)?);
            let all = self.fill_column(Some(weights), matrix.rows * matrix.width, 0.125)?;
            let bias = self.fill_column(bias, matrix.rows, 1.0)?;
            launch.dense(dense)?;
            inputs.iter().enumerate().try_for_each(|(row, input)| {
                let sums =
                    all.chunks(matrix.width).zip(&bias).map(|(weights, bias)| reference::dot(weights, input) + bias);
                let expected = Vec::from_iter(sums.map(|sum| reference::activated(activation, sum)));
                self.compare("a dense layer", &self.read_row(output, 0, row)?[..matrix.rows], &expected, tolerance)
            })
        })
    }
}

fn pooled(pooling: Pooling, column: impl ExactSizeIterator<Item = f64> + Clone) -> f64 {
    let count = column.len();
    let terms = column.clone().enumerate().map(|(index, value)| Some(f64::from(pooling.weight(index, count)?) * value));
    terms.sum::<Option<f64>>().unwrap_or_else(|| column.fold(f64::NEG_INFINITY, f64::max))
}
