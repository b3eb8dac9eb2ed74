//! What follows the last layer: logits and their samples, or pooled vectors.

use plimsoll_model::{CacheGroup, Dense, OutputLayer, Pool, Pooling, Program, Value};
use plimsoll_plan::padded;
use plimsoll_scheduler::{SampleOutput, Step};

use crate::kernels::{pointwise, sampler};
use crate::matrix::Shared;
use crate::model::{Machine, normalizer};
use crate::simd::Simd;

impl<S: Simd> Machine<S> {
    /// Passes the sample requests through the head and the sampler, a tile at a time.
    pub(crate) fn sample(&mut self, program: &Program, layer: &OutputLayer, step: &Step, outputs: &mut [SampleOutput]) {
        self.normalize(program, &layer.normalize, outputs.len());
        let (simd, vocab, tile) = (self.simd, program.vocab, self.values.get([Value::Logits])[0].rows());
        for (first, outputs) in (0..).step_by(tile).zip(outputs.chunks_mut(tile)) {
            let rows = first..first + outputs.len();
            self.adapters.iter_mut().for_each(|adapters| adapters.select(step, Some(rows.clone())));
            self.multiply(program, &layer.head, rows);

            let ([logits], scratch) = (self.values.get([Value::Logits]), self.sampler.as_mut().expect("it generates"));
            let (logits, scratch) = (Shared::new(&mut logits[0]), Shared::new(&mut scratch[0]));
            let cached_tokens = &self.cached_tokens[0];
            self.pool.for_chunks(outputs, 1, |index, output| {
                let row = |width| index * width..(index + 1) * width;
                // SAFETY: each output has its own row of the tile and of the scratch.
                let (logits, scratch) =
                    unsafe { (logits.part(row(padded(vocab))), scratch.part(row(2 * padded(vocab)))) };
                layer.cap.inspect(|&cap| pointwise::cap(simd, cap, logits));
                let sample_request = &step.sample_requests[first + index];
                let (chunk, last) = step.locate(sample_request.row);
                let history = (0..=last).map(|position| cached_tokens[step.slot(chunk, CacheGroup::Paged, position)]);
                let logits_processor = step.logits_processor_of(sample_request.row);
                output[0] = sampler::read(simd, sample_request, logits_processor, history, vocab, logits, scratch);
            });
        }
    }

    /// Gives each sample request its vector.
    pub(crate) fn pool(&mut self, program: &Program, pool: &Pool, step: &Step) {
        let (simd, hidden, count) = (self.simd, program.hidden, step.sample_requests.len());
        pool.normalize.inspect(|normalize| self.normalize(program, normalize, count));
        let [residual, pooled] = self.values.get([Value::Residual, Value::Pooled]);
        let (width, residual, scales) = (residual.width(), &residual[0], self.parameters.optional(self.norm));
        pooled.for_rows(&mut self.pool, count, |index, pooled| {
            // A decoder has kept only the last row of each input.
            if !program.is_encoder() {
                return normalizer(simd, program, (residual, width), scales)(index, pooled);
            }
            let rows = step.pooled_rows(&step.sample_requests[index]);
            for (&pooling, vector) in pool.pooling.iter().zip(pooled.chunks_mut(hidden)) {
                reduce(pooling, residual[rows.start * width..rows.end * width].chunks_exact(width), vector);
            }
        });
        for &Dense { weights, bias, activation, input, output } in &pool.dense {
            let (inputs, [input, output]) = (program.spec(weights.kind).width, self.values.get([input, output]));
            let (weights, bias) = (self.parameters.vector(weights), self.parameters.optional(bias));
            let (pitch, input) = (input.width(), &input[0]);
            output.for_rows(&mut self.pool, count, |row, output| {
                output.fill(0.0);
                for (value, weights) in output.iter_mut().zip(weights.chunks_exact(inputs)) {
                    *value = pointwise::dot(simd, weights, &input[row * pitch..][..inputs]);
                }
                pointwise::activate(simd, activation, bias, output);
            });
        }
    }
}

fn reduce<'a>(pooling: Pooling, rows: impl ExactSizeIterator<Item = &'a [f32]>, vector: &mut [f32]) {
    let count = rows.len();
    vector.fill(if pooling == Pooling::Max { f32::NEG_INFINITY } else { 0.0 });
    for (index, row) in rows.enumerate() {
        let pairs = vector.iter_mut().zip(row);
        match pooling.weight(index, count) {
            Some(weight) => pairs.for_each(|(sum, value)| *sum += weight * value),
            None => {
                pairs.for_each(|(most, &value)| *most = if value > *most || value.is_nan() { value } else { *most })
            }
        }
    }
}
