//! Runs a program's operations: one step, from token ids to outputs.

use std::ops::Range;
use std::sync::Arc;

use plimsoll_model::{
    Activate, Attend, CacheGroup, Columns, Epilogue, Gate, Head, Latent, Linear, LoraBlock, MAX_HEAD_DIM, Normalize,
    Op, Operand, Param, Program, Role, Value,
};
use plimsoll_plan::BufferKind;
use plimsoll_protocol::{Failure, Reason, TokenId};
use plimsoll_scheduler::{Backend, SampleOutput, Step};

use crate::Loader;
use crate::arena::{Arena, Found, Prepare, Region};
use crate::cache::{self, Cache};
use crate::experts::ExpertScratch;
use crate::kernels::attention::Attention;
use crate::kernels::{Output, pointwise};
use crate::lora::Adapters;
use crate::parameters::{Input, Parameters};
use crate::pool::Pool;
use crate::simd::Simd;

/// An operand's values, and the pitch of its rows.
type Rows<'a> = (&'a [f32], usize);

pub(crate) struct CpuBackend<S> {
    program: Program,
    machine: Machine<S>,
}

/// What operations work on. A norm, a gate or an activation is left to the GEMM that reads it, whose threads then have its rows.
pub(crate) struct Machine<S> {
    pub simd: S,
    pub pool: Pool,
    pub parameters: Parameters,
    pub values: Values,
    pub experts: Option<ExpertScratch>,
    /// The scales of the norm that `Normed` stands for.
    pub norm: Option<Param>,
    /// What `Intermediate` has yet to go through.
    activate: Option<Activate>,
    pub adapters: Option<Adapters>,
    pub states: Option<Region<f32>>,
    /// By group.
    caches: [Option<Box<dyn Cache>>; 2],
    pub cached_tokens: Region<TokenId>,
    rotation: Region<f32>,
    pub sampler: Option<Region<f32>>,
}

pub(crate) struct Values(Vec<(Operand, Region<f32>)>);

impl Values {
    fn place(&self, operand: Operand) -> usize {
        self.0.iter().position(|(held, _)| *held == operand).expect("the program has it")
    }

    pub(crate) fn get<const N: usize>(&mut self, operands: [impl Into<Operand>; N]) -> [&mut Region<f32>; N] {
        let places = operands.map(|operand| self.place(operand.into()));
        self.0.get_disjoint_mut(places).expect("an operation's values differ").map(|(_, region)| region)
    }

    /// One to write, and what gives any other to read, with its width. That gives `None` for the one itself.
    pub(crate) fn split<'a>(
        &'a mut self,
        operand: Operand,
    ) -> (&'a mut Region<f32>, impl Fn(Operand) -> Option<Rows<'a>>) {
        let place = self.place(operand);
        let (before, rest) = self.0.split_at_mut(place);
        let ((_, own), after) = rest.split_first_mut().expect("it is there");
        let others = before.iter().chain(&*after);
        (own, move |other| {
            others.clone().find(|(held, _)| *held == other).map(|(_, region)| (&region[0], region.width()))
        })
    }
}

impl<S: Simd> Backend for CpuBackend<S> {
    fn run(&mut self, step: &Arc<Step>, outputs: &mut [SampleOutput]) -> Result<(), Failure> {
        let (Self { program, machine }, mut rows) = (self, step.tokens.len());
        // Once the last mixer has cached what it keeps, only the rows that are sampled matter.
        let last_mixer = program.ops().rfind(|op| matches!(op, Op::Attend(_) | Op::Recur(_)));
        machine.adapters.iter_mut().for_each(|adapters| adapters.select(step, None));
        for op in program.ops() {
            let is_last = last_mixer.is_some_and(|last| std::ptr::eq(last, op));
            match op {
                Op::Embed { scale, norm } => machine.embed(program, step, *scale, *norm),
                Op::EmbedLayers { scale } => {
                    let [inputs] = machine.values.get([Value::LayerInputs]);
                    machine.parameters.embed(&mut machine.pool, Role::LayerEmbedding, &step.tokens, *scale, inputs);
                }
                Op::EmbedLora(lora) => {
                    let (adapters, [residual]) = (machine.adapters.as_mut(), machine.values.get([Value::Residual]));
                    if let Some(adapters) = adapters.filter(|adapters| adapters.changes(lora)) {
                        adapters.look_up(&mut machine.pool, lora, &step.tokens);
                        adapters.expand(machine.simd, &mut machine.pool, lora, residual);
                    }
                }
                Op::EmbedInput { positions, types } => machine.embed_input(program, step, [*positions, *types]),
                Op::LayerNorm(norm) => machine.layer_norm(program, norm, rows),
                Op::Bidirectional(attention) => machine.attend_both_ways(attention, step),
                Op::Activate(activate) => machine.activate = Some(*activate),
                Op::Normalize(normalize) => machine.normalize(program, normalize, rows),
                Op::GroupNorm(norm) => machine.group_norm(norm, rows),
                Op::Linear(linear) => machine.multiply(program, linear, 0..rows),
                Op::ProjectHeads(project) => machine.project_heads(project, rows),
                Op::Attend(attend) => {
                    machine.cache_keys(program, attend, step);
                    if !(is_last && step.sample_requests.is_empty()) {
                        machine.attend(attend, step);
                    }
                }
                Op::Gate(gating) => machine.gate(program, gating, rows),
                Op::Recur(recur) => machine.recur(program, recur, step),
                Op::Experts(experts) => machine.run_experts(program, experts, rows),
                Op::AllReduce(_) => unreachable!("the CPU runs a whole model"),
            }
            if is_last {
                let is_live =
                    |value| matches!(value, Value::Residual | Value::Attended | Value::LinearOut | Value::LayerInputs);
                for (_, region) in machine.values.0.iter_mut().filter(|(operand, _)| is_live(operand.value)) {
                    region.keep_rows(step.sample_requests.iter().map(|sample_request| sample_request.row));
                }
                rows = step.sample_requests.len();
                if rows == 0 {
                    return Ok(());
                }
                machine.adapters.iter_mut().for_each(|adapters| adapters.select(step, Some(0..rows)));
            }
        }
        match &program.head {
            Head::Logits(layer) => machine.sample(program, layer, step, outputs),
            Head::Pool(pool) => machine.pool(program, pool, step),
        }
        Ok(())
    }

    fn pooled(&self) -> (&[f32], usize) {
        let region = self.program.pool().map(|pool| &self.machine.values.0[self.machine.values.place(pool.output)].1);
        region.map_or((&[], 0), |region| (&region[0], region.width()))
    }

    fn write_adapter(&mut self, block: LoraBlock) -> Result<(), Failure> {
        self.machine.adapters.as_mut().expect("the plan has slots").write(block);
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
        let (program, layout) = (loader.model.program(), loader.layout);
        let no_memory = |error| {
            Failure::new(Reason::HostMemoryTooSmall, format!("cannot allocate the planned {}: {error}", layout.total()))
        };
        let mut arena = Arena::new(layout).map_err(no_memory)?;
        let found = arena.touch(simd, &mut pool, &loader).map_err(no_memory)?;
        let mut parameters = Parameters::take::<S>(&mut arena, layout, &program, loader.weights.matrix_dtype());
        if let Found::Zeros(kept) = found {
            parameters.load(simd, &mut pool, loader.weights, loader.on_progress)?;
            kept.map_or(Ok(()), |kept| kept.seal(simd, &mut pool)).map_err(no_memory)?;
        }
        let mut caches = [None, None];
        for (group, _, heads) in program.cache.groups() {
            caches[group as usize] = Some(cache::take(simd, &mut arena, heads, group, loader.layout.kv_dtype));
        }
        let machine = Machine {
            simd,
            pool,
            parameters,
            values: Values(program.values.iter().map(|spec| (spec.operand, arena.take(spec.operand))).collect()),
            experts: program.experts().next().map(|_| ExpertScratch::take(&mut arena)),
            norm: None,
            activate: None,
            adapters: (!program.adapted.terms.is_empty()).then(|| Adapters::take(&mut arena, &program)),
            states: program.cache.state.map(|_| arena.take(BufferKind::States)),
            caches,
            cached_tokens: arena.take(BufferKind::CachedTokens),
            rotation: arena.take(BufferKind::Rotation),
            sampler: program.output_layer().map(|_| arena.take(BufferKind::Sampler)),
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
        self.parameters.embed(&mut self.pool, Role::Embedding, &step.tokens, scale, residual);
        let ropes = &program.ropes;
        self.rotation.for_rows(&mut self.pool, step.tokens.len() * ropes.len(), |index, rotation| {
            pointwise::rotation(&ropes[index % ropes.len()], step.locate(index / ropes.len()).1, rotation);
        });
        self.norm = Some(norm);
    }

    pub(crate) fn normalize(&mut self, program: &Program, &Normalize { update, norm }: &Normalize, rows: usize) {
        self.norm = norm;
        let Some(update) = update else { return };
        let ([residual, projected], simd) = (self.values.get([Value::Residual, Value::Projected]), self.simd);
        let (projected, scales) = (&projected[0], update.norm.map(|norm| self.parameters.vector(norm)));
        let [bias, stream_scale] = [update.bias, update.stream_scale].map(|it| self.parameters.optional(it));
        residual.for_rows(&mut self.pool, rows, |row, residual| {
            let projected = &projected[row * residual.len()..][..residual.len()];
            let norm = scales.map(|scales| (scales, program.hidden, program.norm_epsilon));
            pointwise::add_update(simd, projected, norm, update.scale, residual);
            pointwise::add(bias, residual);
            stream_scale.iter().for_each(|scale| residual.iter_mut().for_each(|value| *value *= scale));
        });
    }

    /// Biases, normalises and turns the heads, and caches the keys and values.
    fn cache_keys(&mut self, program: &Program, attend @ &Attend { heads, .. }: &Attend, step: &Step) {
        let (epsilon, ropes, turning) =
            (program.norm_epsilon, program.ropes.len(), 2 * program.ropes[attend.rope].frequencies.len());
        let ((qkv, others), pitch, rotation) =
            (self.values.split(attend.qkv), self.rotation.width(), &self.rotation[0]);
        let biases = self.parameters.optional(attend.bias);
        let head_norms = attend.qk_norm.map(|norms| self.parameters.vector(norms).split_at(heads.head_dim));
        let columns =
            |it: Columns| others(it.operand).map(|(all, width)| move |row: usize| &all[row * width + it.first..]);
        let latent = attend.latent.and_then(|latent| Some((latent, columns(latent.key)?, columns(latent.queries)?)));
        let cache = self.caches[attend.group as usize].as_mut().expect("the group has this layer");
        cache.write(&mut self.pool, attend, step, qkv, &|row, qkv| {
            let rotation = &rotation[(row * ropes + attend.rope) * pitch..][..turning];
            pointwise::add(biases, qkv);
            let (queries, rest) = qkv[..heads.qkv_width()].split_at_mut(heads.query_width());
            let (keys, values) = rest.split_at_mut(heads.kv_width());
            if let Some((Latent { rank, query_pitch, .. }, key, ends)) = latent {
                for (head, query) in queries.chunks_exact_mut(heads.head_dim).enumerate() {
                    pointwise::rotate_neighbours(rotation, &ends(row)[head * query_pitch..], &mut query[rank..]);
                }
                keys[..rank].copy_from_slice(&key(row)[..rank]);
                pointwise::rotate_neighbours(rotation, &key(row)[rank..], &mut keys[rank..]);
                return values.copy_from_slice(keys);
            }
            if let Some((of_queries, of_keys)) = head_norms {
                pointwise::normalize_heads(of_queries, epsilon, queries);
                pointwise::normalize_heads(of_keys, epsilon, keys);
            }
            if attend.normalizes_values {
                pointwise::normalize_heads(&[1.0; MAX_HEAD_DIM][..heads.head_dim], epsilon, values);
            }
            [queries, keys].into_iter().for_each(|heads| pointwise::rotate(rotation, heads));
        });
    }

    fn attend(&mut self, attend @ &Attend { heads: shape, group, .. }: &Attend, step: &Step) {
        let ([qkv, attended], sinks) =
            (self.values.get([attend.qkv, attend.attended]), self.parameters.optional(attend.sinks));
        let scale = (shape.head_dim as f32).sqrt().recip() * attend.query_scale;
        let attention = Attention { shape, step, group, window: attend.window.0, scale, sinks, qkv: &qkv[0] };
        let cache = self.caches[group as usize].as_ref().expect("the group has this layer");
        cache.attend(&mut self.pool, attend.copy, &attention, &mut attended[0]);
    }

    /// Takes some `rows` of the residual stream if its input is their norm, and puts the results first in the output.
    pub(crate) fn multiply(&mut self, program: &Program, linear: &Linear, rows: Range<usize>) {
        let (simd, pool, parameters) = (self.simd, &mut self.pool, &self.parameters);
        let mut adapted = self.adapters.as_mut().zip(linear.lora).filter(|(adapters, lora)| adapters.changes(lora));
        let mut multiply = |region: &mut Region<f32>, mut prepare: Option<Prepare>, output: &mut Region<f32>| {
            // Adapters read the input before the GEMM rounds it.
            if let Some((adapters, lora)) = &mut adapted {
                prepare.take().inspect(|prepare| region.for_rows(pool, rows.len(), prepare));
                adapters.shrink(simd, pool, lora, region.input(rows.len(), linear.inputs));
            }
            let input = Input { region, rows: rows.len(), width: linear.inputs, prepare };
            let mode = if linear.epilogue == Epilogue::Accumulate { Output::Add } else { Output::Replace };
            parameters.multiply(simd, pool, input, (linear.weights, None), &mut output[0], mode);
            adapted.iter_mut().for_each(|(adapters, lora)| adapters.expand(simd, pool, lora, output));
        };
        if linear.input.value == Value::Normed {
            let [residual, normed, output] = self.values.get([Value::Residual.into(), linear.input, linear.output]);
            let normalize = normalizer(simd, program, (&residual[0], residual.width()), parameters.optional(self.norm));
            multiply(normed, Some(&|row, normed| normalize(rows.start + row, normed)), output);
        } else if let Some(Activate { bias, activation }) = self.activate.take() {
            let ([input, output], bias) = (self.values.get([linear.input, linear.output]), parameters.vector(bias));
            multiply(input, Some(&|_, row| pointwise::activate(simd, activation, bias, row)), output);
        } else {
            let ([input, output], gate) = (self.values.get([linear.input, linear.output]), gater(simd, program.gate));
            multiply(input, (linear.input.value == Value::GateUp).then_some(&gate), output);
        }
    }
}

/// What fills a row with the norm of one row of a matrix that has a `width`, or with no `scales` with that row itself.
pub(crate) fn normalizer(
    simd: impl Simd,
    program: &Program,
    (all, width): (&[f32], usize),
    scales: &[f32],
) -> impl Fn(usize, &mut [f32]) + Sync {
    move |row, normed| match &all[row * width..][..width] {
        input if scales.is_empty() => normed[..width].copy_from_slice(input),
        input => pointwise::rms_norm(simd, input, scales, program.hidden, program.norm_epsilon, normed),
    }
}

/// What applies the gate in a row.
pub(crate) fn gater(simd: impl Simd, gate: Gate) -> impl Fn(usize, &mut [f32]) + Sync {
    move |_, row| {
        let (gates, ups) = row.split_at_mut(row.len() / gate.inputs());
        pointwise::gate(simd, gate, gates, ups);
    }
}
