//! Measures what the cores can do, as a yardstick for a benchmark.

use std::hint::black_box;
use std::time::Instant;
use std::{fmt, io};

use plimsoll_plan::{Bytes, LANES};

use crate::kernels::totals::Totals;
use crate::pages::Pages;
use crate::pool::Pool;
use crate::simd::{INPUT_ORDER, Simd};

/// Enough to miss the caches.
const MEMORY: Bytes = Bytes::mib(1024);
/// A core reads several streams at once faster than one.
const STREAMS: usize = 6;
const MULTIPLICATIONS: usize = 1 << 21;
/// The quads of inputs that are multiplied again and again, in integers.
const QUADS: usize = 32;
const REPEATS: usize = 15;

/// The limits on a processor's speed. Each is the best of several tries.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// The bytes that the threads read from memory each second.
    pub bytes_per_second: f64,
    /// Their operations each second on `f32`s that stay in registers. A multiply-add is two.
    pub flops: f64,
    /// The same on 16-bit integers that stay in the first-level cache, with sums of 32 bits. The GEMM's own
    /// micro-kernel does them, so those that Winograd's inner product saves count too.
    pub integer_operations: f64,
}

impl Speed {
    pub(crate) fn with<S: Simd>(simd: S, threads: usize) -> io::Result<Self> {
        let pool = &mut Pool::new(threads)?;
        let pages = Pages::new(MEMORY.as_usize())?;
        // SAFETY: the pages are new, and outlive the slice, which is all that refers to them.
        let memory = unsafe {
            pages.touch(pool, 0..pages.len(), false);
            std::slice::from_raw_parts(pages.at(0), pages.len())
        };
        let vectors: &[[f32; LANES]] = bytemuck::cast_slice(memory);
        let share = vectors.len() / threads / STREAMS * STREAMS;
        let output = seconds(pool, &|thread| read(simd, &vectors[thread * share..][..share]));
        let multiplying = seconds(pool, &|_| multiply(simd));
        // The largest tile that a GEMM has.
        let integer_operations = match (S::WINOGRAD, S::SUMS) {
            (true, _) => integer_rate::<S, 6, 3>(simd, pool),
            (false, 16..) => integer_rate::<S, 4, 4>(simd, pool),
            (false, _) => integer_rate::<S, 4, 1>(simd, pool),
        };
        Ok(Self {
            bytes_per_second: size_of_val(&vectors[..threads * share]) as f64 / output,
            flops: (threads * MULTIPLICATIONS * chains::<S>() * LANES * 2) as f64 / multiplying,
            integer_operations,
        })
    }
}

/// The least time that it takes every thread to run `task` once.
fn seconds(pool: &mut Pool, task: &(dyn Fn(usize) + Sync)) -> f64 {
    let time = |_| {
        let start = Instant::now();
        pool.run(pool.threads(), task);
        start.elapsed().as_secs_f64()
    };
    (0..REPEATS).map(time).fold(f64::INFINITY, f64::min)
}

fn read(simd: impl Simd, vectors: &[[f32; LANES]]) {
    simd.vectorize(
        #[inline(always)]
        || {
            let (length, one) = (vectors.len() / STREAMS, simd.splat(1.0));
            let mut sums = [one; STREAMS];
            for index in 0..length {
                for (stream, sum) in sums.iter_mut().enumerate() {
                    *sum = simd.mul_add(simd.load(&vectors[stream * length + index]), one, *sum);
                }
            }
            black_box(sums);
        },
    );
}

/// Enough vectors of sums to hide the latency of each, and no more than the registers hold.
const fn chains<S: Simd>() -> usize {
    if S::SUMS > 6 { S::SUMS } else { 6 }
}

fn multiply<S: Simd>(simd: S) {
    simd.vectorize(
        #[inline(always)]
        || {
            // Each register starts at a value that the compiler cannot know, or it would merge them.
            let (factor, mut sums) = (simd.splat(black_box(0.5)), black_box([simd.splat(1.0); 32]));
            for _ in 0..MULTIPLICATIONS {
                for sum in &mut sums[..chains::<S>()] {
                    *sum = simd.mul_add(factor, factor, *sum);
                }
            }
            black_box(sums);
        },
    );
}

/// The operations each second of the micro-kernel, with tiles of one shape.
fn integer_rate<S: Simd, const ROWS: usize, const PANELS: usize>(simd: S, pool: &mut Pool) -> f64 {
    #[repr(align(64))]
    struct Weights<const PANELS: usize>([[[[u32; LANES]; 2]; PANELS]; QUADS]);
    let (weights, inputs) = (Weights([[[[1; LANES]; 2]; PANELS]; QUADS]), [[[1; 2]; ROWS]; QUADS]);
    let turns = MULTIPLICATIONS / QUADS / PANELS;
    let task = |_| {
        simd.vectorize(
            #[inline(always)]
            || {
                let mut totals = Totals::<S, ROWS, PANELS>::new(simd);
                for _ in 0..turns {
                    for (words, inputs) in black_box(&weights.0).iter().zip(black_box(&inputs)) {
                        totals.add(|panel| simd.load_wide_quants(&words[panel]), |row| &inputs[row]);
                    }
                }
                black_box(totals);
            },
        );
    };
    (pool.threads() * turns * QUADS * ROWS * PANELS * INPUT_ORDER.len() * LANES * 2) as f64 / seconds(pool, &task)
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [bytes, floats, integers] = [self.bytes_per_second, self.flops, self.integer_operations].map(|it| it / 1e9);
        write!(f, "{bytes:.0} GB/s, {floats:.0} GFLOP/s, and {integers:.0} GOP/s in 16-bit integers")
    }
}
