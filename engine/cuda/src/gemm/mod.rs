//! Matrix multiplication: by cuBLASLt, or by our own tiled kernel, which also reads quantised weights.

mod blas;
mod tiled;
mod tiling;
mod w8a8;

pub(crate) use blas::Blas;
pub(crate) use tiled::TiledKernels;
pub(crate) use tiling::{Tiling, header_inputs, is_tiled, tiled_formats};
pub(crate) use w8a8::{INPUT_GROUP, Quantizer};

use crate::driver::Address;

/// The shape of `output = input x transposed(weights)`, with each matrix stored a row after a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gemm {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// From one row of the input to the next, in values.
    pub input_pitch: usize,
    /// The same for the output.
    pub output_pitch: usize,
    pub epilogue: Epilogue,
}

/// What becomes of the sums, in the order of `kernels/gemm.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Epilogue {
    /// They are stored in the format of the input.
    Store,
    StoreF32,
    /// They are added to the output, which is in `f32`.
    Accumulate,
    /// The first half of a row is a gate for the second, and the result is stored in its place.
    Swiglu,
}

impl Epilogue {
    pub(crate) fn is_f32(self) -> bool {
        matches!(self, Self::StoreF32 | Self::Accumulate)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub weights: Address,
    pub input: Address,
    pub output: Address,
}

/// What a grouped GEMM takes besides.
#[derive(Clone, Copy)]
pub(crate) struct Groups {
    /// Those of the input.
    pub rows: usize,
    pub tiles: Address,
    /// Null if the input has a row for each slot already.
    pub routes: Address,
    /// Null if there are none.
    pub biases: Address,
}

impl Groups {
    /// For a GEMM of `rows` that is not grouped.
    pub(crate) fn none(rows: usize) -> Self {
        Self { rows, tiles: Address::NULL, routes: Address::NULL, biases: Address::NULL }
    }
}
