//! Measures what the card can do, as a yardstick for a benchmark.

use std::fmt;

use plimsoll_plan::{Bytes, Dtype};
use plimsoll_protocol::{DevicePhase, Failure};

use crate::Gpu;
use crate::driver::{Allocation, Stream};
use crate::error::{Result, during};
use crate::gemm::{Blas, Epilogue, Gemm, Operands};

/// Of the square matrices: large enough to fill any card, and to miss its caches.
const SIDE: usize = 8192;
const MATRIX: Bytes = Bytes(2 * (SIDE * SIDE) as u64);
const REPEATS: usize = 20;

/// The two limits on a card's speed.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// The bytes that a copy on the device reads and writes each second.
    pub bytes_per_second: f64,
    /// The operations each second of a large GEMM in 16 bits, summed in `f32`.
    pub flops: f64,
}

impl Speed {
    /// Takes 1 GiB of the card, and frees it again.
    pub fn measure(gpu: &Gpu) -> Result<Self, Failure> {
        during(DevicePhase::Running, || {
            Blas::check(gpu)?;
            let (stream, half) = (gpu.stream, MATRIX * 4);
            let memory = Allocation::new(half * 2)?;
            let [weights, input, output, workspace, far] =
                [0, 1, 2, 3, 4].map(|index| memory.address() + MATRIX * index);
            // Zeros draw less power, and so run faster, than real weights. These are about 1, in either format.
            let noise = |index: u32| (index.wrapping_mul(0x9e37_79b9) >> 16) as u16 & 0x83ff | 0x3c00;
            stream.write(weights, &(0..(SIDE * SIDE) as u32).map(noise).collect::<Vec<_>>())?;
            stream.copy(input, weights, MATRIX)?;

            let mut blas = Blas::new(stream, gpu.card().capability.format_for(Dtype::Bf16), (workspace, MATRIX))?;
            let gemm = Gemm {
                rows: SIDE,
                inputs: SIDE,
                outputs: SIDE,
                input_pitch: SIDE,
                output_pitch: SIDE,
                epilogue: Epilogue::Store,
            };
            blas.prepare(gemm)?;
            Ok(Self {
                flops: 2.0 * (SIDE as f64).powi(3)
                    / seconds(stream, || blas.multiply(gemm, 0, Operands { weights, input, output }))?,
                bytes_per_second: 2.0 * half.0 as f64 / seconds(stream, || stream.copy(far, weights, half))?,
            })
        })
    }
}

/// The time that the work of `enqueue` takes, once it is warm.
fn seconds(stream: Stream, enqueue: impl Fn() -> Result) -> Result<f64> {
    enqueue()?;
    Ok(stream.time(|| (0..REPEATS).try_for_each(|_| enqueue()))? / REPEATS as f64)
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.0} GB/s of memory bandwidth, {:.1} TFLOP/s of GEMM",
            self.bytes_per_second / 1e9,
            self.flops / 1e12
        )
    }
}
