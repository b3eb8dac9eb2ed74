//! Runs a program's operations: one step, from token ids to outputs.

use std::ops::Range;

use plimsoll_model::{Attend, CacheGroup, Epilogue, Gate, Linear, Normalize, Op, Param, Program, Value};
use plimsoll_plan::{BufferKind, padded};
use plimsoll_protocol::{Failure, Reason, TokenId};
use plimsoll_scheduler::{Backend, SampleOutput, Step};

use crate::Loader;
use crate::arena::{Arena, Prepare, Region};
use crate::cache::{self, Cache};
use crate::experts::ExpertScratch;
use crate::kernels::attention::Attention;
use crate::kernels::{Output, pointwise, sampler};
use crate::matrix::Shared;
use crate::parameters::{Input, Parameters};
use crate::pool::Pool;
use crate::simd::Simd;

pub(crate) struct CpuBackend<S> {
    program: Program,
    machine: Machine<S>,
}

/// What operations work on. A norm or a gate is left to the GEMM that reads it, whose threads then have its rows.
pub(crate) struct Machine<S> {
    pub simd: S,
    pub pool: Pool,
    pub parameters: Parameters,
    pub values: Values,
    pub experts: Option<ExpertScratch>,
    /// The scales of the norm that `Normed` stands for.
    pub norm: Param,
    pub states: Option<Region<f32>>,
    /// By group.
    caches: [Option<Box<dyn Cache>>; 2],
    cached_tokens: Region<TokenId>,
    rotation: Region<f32>,
    sampler: Region<f32>,
}

pub(crate) struct Values(Vec<(Value, Region<f32>)>);

impl Values {
    pub(crate) fn get<const N: usize>(&mut self, values: [Value; N]) -> [&mut Region<f32>; N] {
        let places =
            values.map(|value| self.0.iter().position(|(held, _)| *held == value).expect("the program has it"));
        self.0.get_disjoint_mut(places).expect("an operation's values differ").map(|(_, region)| region)
    }
}

impl<S: Simd> Backend for CpuBackend<S> {
    fn run(&mut self, step: &Step, outputs: &mut [SampleOutput]) -> Result<(), Failure> {
        let (Self { program, machine }, mut rows) = (self, step.tokens.len());
        // Once the last mixer has cached what it keeps, only the rows that are sampled matter.
        let last_mixer = program.ops().filter(|op| matches!(op, Op::Attend(_) | Op::Delta(_))).last();
        for op in program.ops() {
            let is_last = last_mixer.is_some_and(|last| std::ptr::eq(last, op));
            match op {
                Op::Embed { scale, norm } => machine.embed(program, step, *scale, *norm),
                Op::Normalize(normalize) => machine.normalize(program, normalize, rows),
                Op::Linear(linear) => machine.multiply(program, linear, 0..rows),
                Op::Attend(attend) => {
                    machine.cache_keys(program, attend, step);
                    if is_last && step.sample_requests.is_empty() {
                        return Ok(());
                    }
                    machine.attend(program, attend, step);
                }
                Op::GateOutput => machine.gate_output(rows),
                Op::Delta(delta) => machine.run_delta(program, delta, step),
                Op::Experts(experts) => machine.run_experts(program, experts, rows),
                Op::AllReduce(_) => unreachable!("the CPU runs a whole model"),
            }
            if is_last {
                let mixed = if let Op::Delta(_) = op { Value::DeltaOut } else { Value::Attended };
                for region in machine.values.get([Value::Residual, mixed]) {
                    region.keep_rows(step.sample_requests.iter().map(|sample_request| sample_request.row));
                }
                rows = step.sample_requests.len();
                if rows == 0 {
                    return Ok(());
                }
            }
        }
        machine.normalize(program, &program.output_layer.normalize, rows);
        let tile = machine.sampler.rows();
        for (index, outputs) in outputs.chunks_mut(tile).enumerate() {
            machine.read(program, step, index * tile, outputs);
        }
        Ok(())
    }

    fn discard_cache(&mut self) {
        self.machine.caches.iter_mut().flatten().for_each(|cache| cache.discard());
        self.machine.states.iter_mut().for_each(Region::discard);
    }
}

impl<S: Simd> CpuBackend<S> {
    pub(crate) fn new(simd: S, loader: Loader) -> Result<Self, Failure> {
        let mut pool = Pool::new(loader.threads).map_err(|error| {
            Failure::new(Reason::EngineError, format!("cannot start {} threads: {error}", loader.threads))
        })?;
        let (mut arena, program) = (Arena::new(loader.layout, &mut pool)?, loader.model.program());
        let mut parameters = Parameters::take::<S>(&mut arena, loader.layout, &program, loader.weights.matrix_dtype());
        parameters.load(loader.weights, loader.on_progress)?;
        let mut caches = [None, None];
        for (group, _) in program.cache.groups() {
            caches[group as usize] =
                Some(cache::take(simd, &mut arena, program.cache.heads, group, loader.layout.kv_dtype));
        }
        let machine = Machine {
            simd,
            pool,
            parameters,
            values: Values(program.values.iter().map(|spec| (spec.value, arena.take(spec.value))).collect()),
            experts: program.experts().next().map(|_| ExpertScratch::take(&mut arena)),
            norm: program.output_layer.normalize.norm,
            states: program.cache.state.map(|_| arena.take(BufferKind::States)),
            caches,
            cached_tokens: arena.take(BufferKind::CachedTokens),
            rotation: arena.take(BufferKind::Rotation),
            sampler: arena.take(BufferKind::Sampler),
        };
        Ok(Self { program, machine })
    }
}

impl<S: Simd> Machine<S> {
    fn embed(&mut self, program: &Program, step: &Step, scale: f32, norm: Param) {
        for (row, &token) in step.tokens.iter().enumerate() {
            let (chunk, position) = step.locate(row);
            self.cached_tokens[0][step.slot(chunk, CacheGroup::Paged, position)] = token;
        }
        let [residual] = self.values.get([Value::Residual]);
        self.parameters.embed(&mut self.pool, &step.tokens, scale, residual);
        let ropes = &program.ropes;
        self.rotation.for_rows(&mut self.pool, step.tokens.len() * ropes.len(), |index, rotation| {
            pointwise::rotation(&ropes[index % ropes.len()], step.locate(index / ropes.len()).1, rotation);
        });
        self.norm = norm;
    }

    fn normalize(&mut self, program: &Program, &Normalize { update, norm }: &Normalize, rows: usize) {
        self.norm = norm;
        let Some(update) = update else { return };
        let ([residual, projected], simd) = (self.values.get([Value::Residual, Value::Projected]), self.simd);
        let (projected, scales) = (&projected[0], update.norm.map(|norm| self.parameters.vector(norm)));
        residual.for_rows(&mut self.pool, rows, |row, residual| {
            let projected = &projected[row * residual.len()..][..residual.len()];
            let norm = scales.map(|scales| (scales, program.hidden, program.norm_epsilon));
            pointwise::add_update(simd, projected, norm, update.scale, residual);
        });
    }

    /// Biases, normalises and turns the heads, and caches the keys and values.
    fn cache_keys(&mut self, program: &Program, attend: &Attend, step: &Step) {
        let (heads, epsilon, ropes) = (program.cache.heads, program.norm_epsilon, program.ropes.len());
        let ([qkv], rotation) = (self.values.get([Value::Qkv]), &self.rotation[0]);
        let biases = attend.bias.map_or(&[][..], |bias| self.parameters.vector(bias));
        let head_norms = attend.qk_norm.map(|norms| self.parameters.vector(norms).split_at(heads.head_dim));
        let cache = self.caches[attend.group as usize].as_mut().expect("the group has this layer");
        cache.write(&mut self.pool, attend, step, qkv, &|row, qkv| {
            qkv.iter_mut().zip(biases).for_each(|(value, bias)| *value += bias);
            let queries_and_keys = &mut qkv[..heads.query_width() + heads.kv_width()];
            if let Some((of_queries, of_keys)) = head_norms {
                let (queries, keys) = queries_and_keys.split_at_mut(heads.query_width());
                pointwise::normalize_heads(of_queries, epsilon, queries);
                pointwise::normalize_heads(of_keys, epsilon, keys);
            }
            let rotation = &rotation[(row * ropes + attend.rope) * heads.head_dim..][..heads.head_dim];
            pointwise::rotate(rotation, queries_and_keys);
        });
    }

    fn attend(&mut self, program: &Program, attend: &Attend, step: &Step) {
        let ([qkv, attended], shape) = (self.values.get([Value::Qkv, Value::Attended]), program.cache.heads);
        let scale = (shape.head_dim as f32).sqrt().recip() * attend.query_scale;
        let attention = Attention { shape, step, group: attend.group, window: attend.window.0, scale, qkv: &qkv[0] };
        let cache = self.caches[attend.group as usize].as_ref().expect("the group has this layer");
        cache.attend(&mut self.pool, attend.copy, &attention, &mut attended[0]);
    }

    fn gate_output(&mut self, rows: usize) {
        let ([logits, attended], simd) = (self.values.get([Value::OutputGate, Value::Attended]), self.simd);
        let logits = &logits[0];
        attended.for_rows(&mut self.pool, rows, |row, values| {
            pointwise::gate_output(simd, &logits[row * values.len()..], values);
        });
    }

    /// Takes some `rows` of the residual stream if its input is their norm, and puts the results first in the output.
    fn multiply(&mut self, program: &Program, linear: &Linear, rows: Range<usize>) {
        let (simd, pool, parameters) = (self.simd, &mut self.pool, &self.parameters);
        let mut multiply = |region: &mut Region<f32>, prepare: Option<Prepare>, output: &mut Region<f32>| {
            let input = Input { region, rows: rows.len(), width: linear.inputs, prepare };
            let mode = if linear.epilogue == Epilogue::Accumulate { Output::Add } else { Output::Replace };
            parameters.multiply(simd, pool, input, (linear.weights, None), &mut output[0], mode);
        };
        if linear.input == Value::Normed {
            let [residual, normed, output] = self.values.get([Value::Residual, Value::Normed, linear.output]);
            let normalize = normalizer(simd, program, &residual[0], parameters.vector(self.norm));
            multiply(normed, Some(&|row, normed| normalize(rows.start + row, normed)), output);
        } else {
            let ([input, output], gate) = (self.values.get([linear.input, linear.output]), gater(simd, program.gate));
            multiply(input, (linear.input == Value::GateUp).then_some(&gate), output);
        }
    }

    /// Passes one tile of sample requests, from the `first`, through the head and the sampler.
    fn read(&mut self, program: &Program, step: &Step, first: usize, outputs: &mut [SampleOutput]) {
        let (simd, vocab) = (self.simd, program.vocab);
        self.multiply(program, &program.output_layer.head, first..first + outputs.len());

        let [logits] = self.values.get([Value::Logits]);
        let (logits, scratch) = (Shared::new(&mut logits[0]), Shared::new(&mut self.sampler[0]));
        let cached_tokens = &self.cached_tokens[0];
        self.pool.for_chunks(outputs, 1, |index, output| {
            let row = |width| index * width..(index + 1) * width;
            // SAFETY: each output has its own row of the tile and of the scratch.
            let (logits, scratch) = unsafe { (logits.part(row(padded(vocab))), scratch.part(row(2 * padded(vocab)))) };
            let sample_request = &step.sample_requests[first + index];
            let (chunk, last) = step.locate(sample_request.row);
            let history = (0..=last).map(|position| cached_tokens[step.slot(chunk, CacheGroup::Paged, position)]);
            let logits_processor = step.logits_processor_of(sample_request.row);
            output[0] = sampler::read(simd, sample_request, logits_processor, history, vocab, logits, scratch);
        });
    }
}

/// What fills a row with the norm of one row of `residual`.
pub(crate) fn normalizer(
    simd: impl Simd,
    program: &Program,
    residual: &[f32],
    scales: &[f32],
) -> impl Fn(usize, &mut [f32]) + Sync {
    move |row, normed| {
        let input = &residual[row * normed.len()..][..normed.len()];
        pointwise::rms_norm(simd, input, scales, program.hidden, program.norm_epsilon, normed);
    }
}

/// What applies the gate in a row.
pub(crate) fn gater(simd: impl Simd, gate: Gate) -> impl Fn(usize, &mut [f32]) + Sync {
    move |_, row| pointwise::gate(simd, gate, row)
}
