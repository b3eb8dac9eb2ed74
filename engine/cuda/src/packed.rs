//! Launches the kernels of `kernels/packed.cu`, which multiply by 4-bit weights or unpack them.

use plimsoll_packed::{PANEL, vectors};

use crate::blas::Product;
use crate::driver::{Address, Argument, Function, Module, Stream};
use crate::error::Result;

const WARPS: usize = 8;
const THREADS: usize = 32 * WARPS;
/// The outputs that one thread block multiplies by.
const OUTPUTS: usize = 2 * PANEL;

pub(crate) struct Packed {
    /// By the rows that one thread block takes, fewest first.
    multiply: [(usize, Function); 3],
    unpack: Function,
    stream: Stream,
    group: usize,
}

impl Packed {
    pub(crate) fn new(module: &Module, stream: Stream, group: usize) -> Result<Self> {
        let multiply = [
            (8, module.function(c"multiply_packed_8")?),
            (16, module.function(c"multiply_packed_16")?),
            (32, module.function(c"multiply_packed_32")?),
        ];
        Ok(Self { multiply, unpack: module.function(c"unpack")?, stream, group })
    }

    /// The inputs of a matrix that has `words` for each output.
    pub(crate) fn inputs(&self, words: usize) -> usize {
        words / vectors(self.group, self.group) * self.group
    }

    /// Queues `product` with the weights as they are.
    pub(crate) fn multiply(&self, product: Product, weights: Address, input: Address, output: Address) -> Result {
        let Product { rows, inputs, outputs, input_pitch, output_pitch, is_wide } = product;
        let (at_once, kernel) = self.multiply.iter().find(|(most, _)| rows <= *most).unwrap_or(&self.multiply[2]);
        let arguments: [&dyn Argument; _] = [
            &weights,
            &(inputs / self.group),
            &input,
            &input_pitch,
            &rows,
            &output,
            &output_pitch,
            &usize::from(is_wide),
        ];
        kernel.launch(self.stream, [rows.div_ceil(*at_once), outputs / OUTPUTS, 1], THREADS, &arguments)
    }

    /// Queues the writing of the weights of `product` to `unpacked`, in 16 bits.
    pub(crate) fn unpack(&self, product: Product, weights: Address, unpacked: Address) -> Result {
        let groups = product.inputs / self.group;
        let grid = [product.outputs / PANEL, groups.div_ceil(WARPS), 1];
        self.unpack.launch(self.stream, grid, THREADS, &[&weights, &groups, &unpacked])
    }
}
