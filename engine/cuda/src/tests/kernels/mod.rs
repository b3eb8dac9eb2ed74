//! Each kernel alone, against the reference, with a guarded allocation for each matrix.

mod attention;
mod packed;
mod pointwise;
mod sampler;

use std::sync::LazyLock;

use half::{bf16, f16};
use plimsoll_checkpoint::ModelConfig;
use plimsoll_plan::{Blocks, BufferKind, Dtype, Layout, Limits, ModelShape, Processor, Tokens};
use plimsoll_scheduler::{Chunk, Step};

use super::{SHAPES, formats, on_every_gpu, settings};
use crate::Gpu;
use crate::arena::Arena;
use crate::batch::Work;
use crate::compile::Formats;
use crate::driver::Stream;
use crate::launch::{Kernels, Launcher};
use crate::library::call;

/// That of the first layer: more than a tile of keys, and not whole blocks. The second has none.
const WINDOW: usize = 83;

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
        Self::in_formats(gpu, shape, formats(&shape, cached, gpu.card().architecture), step, rows)
    }

    fn in_formats(gpu: &Gpu, shape: ModelShape, formats: Formats, step: &Step, rows: usize) -> Self {
        let frequency = |pair| 10_000f32.powf(-2.0 * pair as f32 / shape.head_dim as f32);
        let rope_frequencies = (0..shape.head_dim / 2).map(frequency).collect();
        let (windows, eos_tokens) = (vec![Tokens(WINDOW), ModelConfig::NO_WINDOW], Vec::new());
        let config = ModelConfig { shape, norm_epsilon: 1e-2, rope_frequencies, rope_gain: 1.25, windows, eos_tokens };
        let (stream, all) = (gpu.stream, Blocks(step.blocks.len()).tokens());
        let max_sequences = step.steering.len().max(1);
        let limits = Limits { max_context: all, max_sequences, max_step_tokens: Tokens(rows), kv_tokens: all };
        let layout = Layout::quantized(&shape, &limits, Processor::Gpu, formats.cached, formats.quantize);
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
            Dtype::Fp8 => values.map(to_fp8).collect(),
        };
        self.stream.write(self.home(kind).copy(kind, copy), &bytes).unwrap();
    }

    fn read(&self, kind: BufferKind, copy: usize, format: Dtype) -> Vec<Vec<f64>> {
        let values: Vec<f64> = match format {
            Dtype::F16 => self.read_as(kind, copy).into_iter().map(f16::to_f64).collect(),
            Dtype::Bf16 => self.read_as(kind, copy).into_iter().map(bf16::to_f64).collect(),
            Dtype::F32 => self.read_as::<f32>(kind, copy).into_iter().map(f64::from).collect(),
            Dtype::Fp8 => self.read_as(kind, copy).into_iter().map(from_fp8).collect(),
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

/// E4M3 by its definition, in which the code with every bit set is NaN.
fn from_fp8(code: u8) -> f64 {
    let magnitude = match (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0) {
        _ if code & 0x7f == 0x7f => f64::NAN,
        (0, fraction) => fraction / 64.0,
        (exponent, fraction) => (1.0 + fraction) * 2f64.powi(exponent - 7),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The nearest code, or of two the even one.
fn to_fp8(value: f64) -> u8 {
    static MIDPOINTS: LazyLock<Vec<f64>> =
        LazyLock::new(|| (0..126).map(|code| from_fp8(code).midpoint(from_fp8(code + 1))).collect());
    let code = match MIDPOINTS.binary_search_by(|midpoint| midpoint.total_cmp(&value.abs())) {
        _ if value.is_nan() => 0x7f,
        Ok(tie) => tie.next_multiple_of(2),
        Err(nearest) => nearest,
    };
    code as u8 | u8::from(value < 0.0) << 7
}

/// What attention multiplies in, and so keeps its queries in, if the cache is in `cached`.
fn multiplied_in(cached: Dtype) -> Dtype {
    if cached == Dtype::Fp8 { Dtype::F16 } else { cached }
}

/// The most that rounding to `format` changes a value, as a share of it.
fn rounding(format: Dtype) -> f64 {
    match format {
        Dtype::Bf16 => 2f64.powi(-8),
        Dtype::F16 => 2f64.powi(-11),
        Dtype::F32 => 2f64.powi(-24),
        Dtype::Fp8 => 2f64.powi(-4),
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
