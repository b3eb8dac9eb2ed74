//! The decoder: one step, from token ids to readings.

use std::ops::Range;

use plimsoll_checkpoint::ModelConfig;
use plimsoll_plan::{BufferKind, padded};
use plimsoll_protocol::{Failure, Reason, TokenId};
use plimsoll_scheduler::{Backend, Reading, Step};

use crate::Loader;
use crate::arena::{Arena, Region};
use crate::cache::{self, Cache};
use crate::kernels::attention::Attention;
use crate::kernels::{Output, pointwise, sampler};
use crate::matrix::Shared;
use crate::parameters::{Input, Parameters};
use crate::pool::Pool;
use crate::simd::Simd;

pub(crate) struct Model<S> {
    simd: S,
    pool: Pool,
    config: ModelConfig,
    parameters: Parameters,
    cache: Box<dyn Cache>,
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

impl<S: Simd> Backend for Model<S> {
    fn run(&mut self, step: &Step, readings: &mut [Reading]) -> Result<(), Failure> {
        self.embed(step);
        let last = self.config.shape.layers - 1;
        for layer in 0..last {
            self.cache_keys(layer, step);
            self.attend(layer, step);
            self.project_and_mlp(layer, step.tokens.len());
        }
        // Once the last layer has its keys and values, only the rows that are read out matter.
        self.cache_keys(last, step);
        if !step.readouts.is_empty() {
            self.attend(last, step);
            for region in [&mut self.residual, &mut self.attended] {
                region.keep_rows(step.readouts.iter().map(|readout| readout.row));
            }
            self.project_and_mlp(last, step.readouts.len());
        }
        let tile = self.logits.rows();
        for (index, readings) in readings.chunks_mut(tile).enumerate() {
            self.read(step, index * tile, readings);
        }
        Ok(())
    }

    fn discard_cache(&mut self) {
        self.cache.discard();
    }
}

impl<S: Simd> Model<S> {
    pub(crate) fn new(simd: S, loader: Loader) -> Result<Self, Failure> {
        use BufferKind::*;
        let mut pool = Pool::new(loader.threads).map_err(|error| {
            Failure::new(Reason::EngineError, format!("cannot start {} threads: {error}", loader.threads))
        })?;
        let mut arena = Arena::new(loader.layout, &mut pool)?;
        let shape = loader.config.shape;
        let mut parameters = Parameters::take::<S>(&mut arena, loader.layout, &shape, loader.weights.matrix_dtype());
        parameters.load(loader.weights, loader.on_progress)?;
        Ok(Self {
            simd,
            pool,
            config: loader.config.clone(),
            parameters,
            cache: cache::take(simd, &mut arena, shape, loader.layout.kv_dtype),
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
        self.parameters.embed(&mut self.pool, &step.tokens, &mut self.residual);
        let (frequencies, gain) = (&self.config.rope_frequencies, self.config.rope_gain);
        self.rotation.for_rows(&mut self.pool, step.tokens.len(), |row, rotation| {
            pointwise::rotation(frequencies, gain, step.locate(row).1, rotation);
        });
    }

    /// Works out the queries, keys and values, and caches the last two.
    fn cache_keys(&mut self, layer: usize, step: &Step) {
        let (shape, rows) = (self.config.shape, step.tokens.len());
        self.normalize_and_multiply(2 * layer, 0..rows, (BufferKind::QkvWeights, layer));
        let (pool, parameters) = (&mut self.pool, &self.parameters);

        let (rotation, epsilon) = (&self.rotation[0], self.config.norm_epsilon);
        let biases = if shape.qkv_bias { &parameters.biases[layer] } else { &[][..] };
        let head_norms = shape.qk_norm.then(|| parameters.head_norms[layer].split_at(shape.head_dim));
        self.cache.write(pool, layer, step, &mut self.qkv, &|row, qkv| {
            qkv.iter_mut().zip(biases).for_each(|(value, bias)| *value += bias);
            let queries_and_keys = &mut qkv[..shape.query_width() + shape.kv_width()];
            if let Some((of_queries, of_keys)) = head_norms {
                let (queries, keys) = queries_and_keys.split_at_mut(shape.query_width());
                pointwise::normalize_heads(of_queries, epsilon, queries);
                pointwise::normalize_heads(of_keys, epsilon, keys);
            }
            pointwise::rotate(&rotation[row * shape.head_dim..][..shape.head_dim], queries_and_keys);
        });
    }

    fn attend(&mut self, layer: usize, step: &Step) {
        let attention =
            Attention { shape: &self.config.shape, step, window: self.config.windows[layer].0, qkv: &self.qkv[0] };
        self.cache.attend(&mut self.pool, layer, &attention, &mut self.attended[0]);
    }

    /// Adds the output of attention to the residual stream, and then that of the MLP.
    fn project_and_mlp(&mut self, layer: usize, rows: usize) {
        use BufferKind::*;
        let (simd, shape) = (self.simd, self.config.shape);
        let attended = Input { region: &mut self.attended, rows, width: shape.query_width(), prepare: None };
        self.parameters.multiply(
            simd,
            &mut self.pool,
            attended,
            (OutWeights, layer),
            &mut self.residual[0],
            Output::Add,
        );

        self.normalize_and_multiply(2 * layer + 1, 0..rows, (GateUpWeights, layer));
        let gate = |_, row: &mut [f32]| pointwise::swiglu(simd, row);
        let gated = Input { region: &mut self.gate_up, rows, width: shape.intermediate, prepare: Some(&gate) };
        self.parameters.multiply(simd, &mut self.pool, gated, (DownWeights, layer), &mut self.residual[0], Output::Add);
    }

    /// Passes one tile of readouts, from the `first`, through the head and the sampler.
    fn read(&mut self, step: &Step, first: usize, readings: &mut [Reading]) {
        let (simd, shape, rows) = (self.simd, self.config.shape, readings.len());
        self.normalize_and_multiply(2 * shape.layers, first..first + rows, (self.parameters.head, 0));

        let (logits, scratch) = (Shared::new(&mut self.logits[0]), Shared::new(&mut self.sampler[0]));
        let cached_tokens = &self.cached_tokens[0];
        self.pool.for_chunks(readings, 1, |index, reading| {
            let row = |width| index * width..(index + 1) * width;
            // SAFETY: each reading has its own row of the tile and of the scratch.
            let (logits, scratch) =
                unsafe { (logits.part(row(padded(shape.vocab))), scratch.part(row(2 * padded(shape.vocab)))) };
            let readout = &step.readouts[first + index];
            let (chunk, last) = step.locate(readout.row);
            let history = (0..=last).map(|position| cached_tokens[step.slot(chunk, position)]);
            let steering = step.steering_of(readout.row);
            reading[0] = sampler::read(simd, readout, steering, history, shape.vocab, logits, scratch);
        });
    }

    /// Multiplies some `rows` of the residual stream, after a norm, by a matrix. Its kind says where the product goes.
    fn normalize_and_multiply(&mut self, norm: usize, rows: Range<usize>, matrix: (BufferKind, usize)) {
        let (simd, hidden, epsilon) = (self.simd, self.config.shape.hidden, self.config.norm_epsilon);
        let (residual, scales) = (&self.residual[0], &self.parameters.norms[norm]);
        let normalize = |row, normed: &mut [f32]| {
            let input = &residual[(rows.start + row) * normed.len()..][..normed.len()];
            pointwise::rms_norm(simd, input, scales, hidden, epsilon, normed);
        };
        let normed = Input { region: &mut self.normed, rows: rows.len(), width: hidden, prepare: Some(&normalize) };
        let output = match matrix.0 {
            BufferKind::QkvWeights => &mut self.qkv,
            BufferKind::GateUpWeights => &mut self.gate_up,
            BufferKind::Embedding | BufferKind::Head => &mut self.logits,
            kind => unreachable!("no norm comes before {kind:?}"),
        };
        self.parameters.multiply(simd, &mut self.pool, normed, matrix, &mut output[0], Output::Replace);
    }
}
