//! Each kernel alone, against the reference, with a guarded allocation for each matrix.

mod attention;
mod pointwise;
mod sampler;

use half::{bf16, f16};
use plimsoll_checkpoint::ModelConfig;
use plimsoll_plan::{Blocks, BufferKind, Dtype, Layout, Limits, ModelShape, Processor, Tokens};
use plimsoll_scheduler::{Chunk, Step};

use super::{SHAPES, on_every_gpu, settings};
use crate::Gpu;
use crate::arena::Arena;
use crate::batch::Work;
use crate::compile::Formats;
use crate::driver::Stream;
use crate::launch::{Kernels, Launcher};
use crate::library::call;

/// A step whose chunks have these first positions and lengths, in blocks that are scattered over the cache.
fn step_of(chunks: &[(usize, usize)]) -> Step {
    let mut step = Step::default();
    for &(position, length) in chunks {
        let (row, block, blocks) = (step.tokens.len(), step.blocks.len(), Tokens(position + length).blocks().0);
        step.tokens.resize(row + length, 0);
        step.blocks.extend(block as u32..(block + blocks) as u32);
        step.chunks.push(Chunk { rows: row..row + length, position, blocks: block..block + blocks });
    }
    fastrand::Rng::with_seed(1).shuffle(&mut step.blocks);
    step
}

/// The kernels, and buffers that are only just large enough for a step.
struct Rig {
    config: ModelConfig,
    formats: Formats,
    stream: Stream,
    kernels: Kernels,
    arena: Arena,
    cache: Arena,
}

fn for_every_shape(body: impl Fn(&Gpu, ModelShape, Dtype)) {
    on_every_gpu(|gpu| SHAPES.into_iter().for_each(|(shape, cached)| body(gpu, shape, cached)));
}

impl Rig {
    fn new(gpu: &Gpu, shape: ModelShape, cached: Dtype, step: &Step, rows: usize) -> Self {
        let frequency = |pair| 10_000f32.powf(-2.0 * pair as f32 / shape.head_dim as f32);
        let rope_frequencies = (0..shape.head_dim / 2).map(frequency).collect();
        let config = ModelConfig { shape, norm_epsilon: 1e-2, rope_frequencies, eos_tokens: Vec::new() };
        let [activation, cached] = [shape.dtype, cached].map(|dtype| gpu.card().architecture.format_for(dtype));
        let (formats, stream, all) = (Formats { activation, cached }, gpu.stream, Blocks(step.blocks.len()).tokens());
        let max_sequences = step.steering.len().max(1);
        let limits = Limits { max_context: all, max_sequences, max_step_tokens: Tokens(rows), kv_tokens: all };
        let layout = Layout::new(&shape, &limits, Processor::Gpu, cached);
        let kernels = Kernels::load(gpu, &config, formats, settings().kernel_cache.as_deref()).unwrap();
        let arena = Arena::fixed(stream, &layout, true).unwrap();
        let cache = arena.attach_cache(stream, &layout, true).unwrap();
        Self { config, formats, stream, kernels, arena, cache }
    }

    fn group(&self) -> usize {
        self.config.shape.heads / self.config.shape.kv_heads
    }

    /// Sends the records of `step`, filled up to those of `work`.
    fn send(&self, step: &Step, work: Work) -> Launcher<'_> {
        let mut words = vec![0u64; self.arena.buffer(BufferKind::StepInputs).size().as_usize().div_ceil(8)];
        let bytes = bytemuck::cast_slice_mut(&mut words);
        let length = work.pack(step, self.group(), bytes);
        self.stream.write(self.arena.address(BufferKind::StepInputs), &bytes[..length]).unwrap();
        self.kernels.on(&self.arena, work)
    }

    fn home(&self, kind: BufferKind) -> &Arena {
        if kind.is_cache() { &self.cache } else { &self.arena }
    }

    /// Writes rows of a matrix from the first on, padding each with zeros.
    fn write(&self, kind: BufferKind, copy: usize, format: Dtype, rows: &[Vec<f64>]) {
        let width = self.home(kind).buffer(kind).width;
        let values = rows.iter().flat_map(|row| row.iter().copied().chain(std::iter::repeat(0.0)).take(width));
        let bytes: Vec<u8> = match format {
            Dtype::F16 => values.flat_map(|value| f16::from_f64(value).to_ne_bytes()).collect(),
            Dtype::Bf16 => values.flat_map(|value| bf16::from_f64(value).to_ne_bytes()).collect(),
            Dtype::F32 => values.flat_map(|value| (value as f32).to_ne_bytes()).collect(),
        };
        self.stream.write(self.home(kind).copy(kind, copy), &bytes).unwrap();
    }

    fn read(&self, kind: BufferKind, copy: usize, format: Dtype) -> Vec<Vec<f64>> {
        let values: Vec<f64> = match format {
            Dtype::F16 => self.read_as(kind, copy).into_iter().map(f16::to_f64).collect(),
            Dtype::Bf16 => self.read_as(kind, copy).into_iter().map(bf16::to_f64).collect(),
            Dtype::F32 => self.read_as::<f32>(kind, copy).into_iter().map(f64::from).collect(),
        };
        values.chunks(self.home(kind).buffer(kind).width).map(<[f64]>::to_vec).collect()
    }

    fn read_as<T: bytemuck::Pod>(&self, kind: BufferKind, copy: usize) -> Vec<T> {
        let (from, size) = (self.home(kind).copy(kind, copy), self.home(kind).buffer(kind).size().as_usize());
        let mut values = vec![T::zeroed(); size / size_of::<T>()];
        // SAFETY: the values have that size, and are not touched until the stream has been waited for.
        unsafe { call!(driver::cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from.0, size, self.stream.0)) }
            .unwrap();
        self.stream.wait().unwrap();
        values
    }
}

/// The most that rounding to `format` changes a value, as a share of it.
fn rounding(format: Dtype) -> f64 {
    match format {
        Dtype::Bf16 => 2f64.powi(-8),
        Dtype::F16 => 2f64.powi(-11),
        Dtype::F32 => 2f64.powi(-24),
    }
}

/// Asserts that `got` is `expected` rounded to `format`, give or take `slack`, and then zeros.
#[track_caller]
fn assert_close(got: &[f64], expected: &[f64], format: Dtype, slack: f64) {
    assert!(got.len() >= expected.len());
    for (index, got) in got.iter().enumerate() {
        let expected = expected.get(index).copied().unwrap_or(0.0);
        assert!((got - expected).abs() <= expected.abs() * rounding(format) + slack, "{index}: {got}, not {expected}");
    }
}
