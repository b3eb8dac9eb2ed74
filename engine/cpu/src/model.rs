//! The decoder: one step, from token ids to readings.

use plimsoll_checkpoint::ModelConfig;
use plimsoll_plan::{BufferKind, padded};
use plimsoll_protocol::{Failure, Reason, TokenId};
use plimsoll_scheduler::{Backend, Reading, Readout, Step};

use crate::Loader;
use crate::arena::{Arena, Region};
use crate::element::Element;
use crate::kernels::attention::Cache;
use crate::kernels::{Output, pointwise, sampler};
use crate::load::Parameters;
use crate::matrix::{Rows, Shared};
use crate::pool::Pool;
use crate::simd::Simd;

/// A row is too little work for a task of its own.
const ROWS_A_TASK: usize = 8;

/// A model with weights of type `W` and a cache of type `K`.
pub(crate) struct Model<S, W, K> {
    simd: S,
    pool: Pool,
    config: ModelConfig,
    parameters: Parameters<W>,
    keys: Region<K>,
    values: Region<K>,
    cached_tokens: Region<TokenId>,
    residual: Region<f32>,
    normed: Region<f32>,
    qkv: Region<f32>,
    attended: Region<f32>,
    gate_up: Region<f32>,
    rotation: Region<f32>,
    logits: Region<f32>,
    sampler: Region<f32>,
}

impl<S: Simd, W: Element, K: Element> Backend for Model<S, W, K> {
    fn run(&mut self, step: &Step, readings: &mut [Reading]) -> Result<(), Failure> {
        self.embed(step);
        for layer in 0..self.config.shape.layers {
            self.attention(layer, step);
            self.mlp(layer, step.tokens.len());
        }
        let tile = self.logits.rows();
        for (readouts, readings) in step.readouts.chunks(tile).zip(readings.chunks_mut(tile)) {
            self.read(step, readouts, readings);
        }
        Ok(())
    }

    fn discard_cache(&mut self) {
        self.keys.discard();
        self.values.discard();
    }
}

impl<S: Simd, W: Element, K: Element> Model<S, W, K> {
    pub(crate) fn new(simd: S, loader: Loader) -> Result<Self, Failure> {
        use BufferKind::*;
        let mut pool = Pool::new(loader.threads).map_err(|error| {
            Failure::new(Reason::EngineError, format!("cannot start {} threads: {error}", loader.threads))
        })?;
        let mut arena = Arena::new(loader.layout, &mut pool)?;
        Ok(Self {
            simd,
            pool,
            config: loader.config.clone(),
            parameters: Parameters::load(&mut arena, &loader.config.shape, loader.weights, loader.on_progress)?,
            keys: arena.take(Keys),
            values: arena.take(Values),
            cached_tokens: arena.take(CachedTokens),
            residual: arena.take(Residual),
            normed: arena.take(Normed),
            qkv: arena.take(Qkv),
            attended: arena.take(Attended),
            gate_up: arena.take(GateUp),
            rotation: arena.take(Rotation),
            logits: arena.take(Logits),
            sampler: arena.take(Sampler),
        })
    }

    fn embed(&mut self, step: &Step) {
        for (row, &token) in step.tokens.iter().enumerate() {
            let (chunk, position) = step.locate(row);
            self.cached_tokens[0][step.slot(chunk, position)] = token;
        }
        let (rows, table) = (step.tokens.len(), self.parameters.embedding());
        for_rows(&mut self.pool, &mut self.residual, rows, |row, residual| {
            // The padding too, or a NaN from one step would stay in it.
            residual.fill(0.0);
            residual
                .iter_mut()
                .zip(table.output(step.tokens[row] as usize))
                .for_each(|(value, stored)| *value = stored.to_f32());
        });
        let (frequencies, gain) = (&self.config.rope_frequencies, self.config.rope_gain);
        for_rows(&mut self.pool, &mut self.rotation, rows, |row, rotation| {
            pointwise::rotation(frequencies, gain, step.locate(row).1, rotation);
        });
    }

    fn attention(&mut self, layer: usize, step: &Step) {
        let (simd, shape, rows) = (self.simd, self.config.shape, step.tokens.len());
        self.normalize(2 * layer, rows, |row| row);
        let (pool, parameters) = (&mut self.pool, &self.parameters);
        let normed = input(&self.normed, rows, shape.hidden);
        parameters.multiply(simd, pool, normed, (BufferKind::QkvWeights, layer), &mut self.qkv[0], Output::Replace);

        let (rotation, epsilon) = (&self.rotation[0], self.config.norm_epsilon);
        let biases = if shape.qkv_bias { &parameters.biases[layer] } else { &[][..] };
        let head_norms = shape.qk_norm.then(|| parameters.head_norms[layer].split_at(shape.head_dim));
        for_rows(pool, &mut self.qkv, rows, |row, qkv| {
            qkv.iter_mut().zip(biases).for_each(|(value, bias)| *value += bias);
            let queries_and_keys = &mut qkv[..shape.query_width() + shape.kv_width()];
            if let Some((of_queries, of_keys)) = head_norms {
                let (queries, keys) = queries_and_keys.split_at_mut(shape.query_width());
                pointwise::normalize_heads(of_queries, epsilon, queries);
                pointwise::normalize_heads(of_keys, epsilon, keys);
            }
            pointwise::rotate(&rotation[row * shape.head_dim..][..shape.head_dim], queries_and_keys);
        });
        let (qkv, window) = (&self.qkv[0][..rows * self.qkv.width()], self.config.windows[layer].0);
        let mut cache = Cache { shape: &shape, window, keys: &mut self.keys[layer], values: &mut self.values[layer] };
        cache.write(step, qkv);
        cache.attend(simd, pool, step, qkv, &mut self.attended[0]);

        let attended = input(&self.attended, rows, shape.query_width());
        parameters.multiply(simd, pool, attended, (BufferKind::OutWeights, layer), &mut self.residual[0], Output::Add);
    }

    fn mlp(&mut self, layer: usize, rows: usize) {
        let (simd, shape) = (self.simd, self.config.shape);
        self.normalize(2 * layer + 1, rows, |row| row);
        let (pool, parameters, gate_up) = (&mut self.pool, &self.parameters, &mut self.gate_up);
        let normed = input(&self.normed, rows, shape.hidden);
        parameters.multiply(simd, pool, normed, (BufferKind::GateUpWeights, layer), &mut gate_up[0], Output::Replace);
        for_rows(pool, gate_up, rows, |_, row| pointwise::swiglu(simd, row));
        let gated = input(gate_up, rows, shape.intermediate);
        parameters.multiply(simd, pool, gated, (BufferKind::DownWeights, layer), &mut self.residual[0], Output::Add);
    }

    /// Passes one tile of readouts through the head and the sampler.
    fn read(&mut self, step: &Step, readouts: &[Readout], readings: &mut [Reading]) {
        let (simd, shape, rows) = (self.simd, self.config.shape, readouts.len());
        self.normalize(2 * shape.layers, rows, |index| readouts[index].row);
        let (normed, head) = (input(&self.normed, rows, shape.hidden), (BufferKind::Head, 0));
        self.parameters.multiply(simd, &mut self.pool, normed, head, &mut self.logits[0], Output::Replace);

        let (logits, scratch) = (Shared::new(&mut self.logits[0]), Shared::new(&mut self.sampler[0]));
        let cached_tokens = &self.cached_tokens[0];
        self.pool.for_chunks(readings, 1, |index, reading| {
            let row = |width| index * width..(index + 1) * width;
            // SAFETY: each reading has its own row of the tile and of the scratch.
            let (logits, scratch) =
                unsafe { (logits.part(row(padded(shape.vocab))), scratch.part(row(2 * padded(shape.vocab)))) };
            let (chunk, last) = step.locate(readouts[index].row);
            let history = (0..=last).map(|position| cached_tokens[step.slot(chunk, position)]);
            let steering = step.steering_of(readouts[index].row);
            reading[0] = sampler::read(simd, &readouts[index], steering, history, shape.vocab, logits, scratch);
        });
    }

    /// Fills `rows` rows of `normed`, each from the row of the residual stream that `source` names.
    fn normalize(&mut self, norm: usize, rows: usize, source: impl Fn(usize) -> usize + Sync) {
        let (simd, hidden, epsilon) = (self.simd, self.config.shape.hidden, self.config.norm_epsilon);
        let (residual, scales) = (&self.residual[0], &self.parameters.norms[norm]);
        for_rows(&mut self.pool, &mut self.normed, rows, |row, normed| {
            let input = &residual[source(row) * normed.len()..][..normed.len()];
            pointwise::rms_norm(simd, input, scales, hidden, epsilon, normed);
        });
    }
}

/// The first `width` values of the first `rows` rows of `region`.
fn input(region: &Region<f32>, rows: usize, width: usize) -> Rows<'_> {
    Rows::new(&region[0][..rows * region.width()], width, region.width())
}

fn for_rows(pool: &mut Pool, region: &mut Region<f32>, rows: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
    let width = region.width();
    pool.for_chunks(&mut region[0][..rows * width], ROWS_A_TASK * width, |index, chunk| {
        chunk.chunks_exact_mut(width).zip(index * ROWS_A_TASK..).for_each(|(values, row)| task(row, values));
    });
}
