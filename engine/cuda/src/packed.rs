//! Launches the kernels of `kernels/packed.cu`, which multiply by weights of 4 bits or 8 or unpack them.

use plimsoll_packed::{PANEL, int8};
use plimsoll_plan::{ModelShape, Quantization};

use crate::blas::Product;
use crate::driver::{Address, Argument, Function, Module, Stream};
use crate::error::Result;

const WARPS: usize = 8;
const THREADS: usize = 32 * WARPS;
/// The outputs that one thread block multiplies by.
const OUTPUTS: usize = 2 * PANEL;

/// The form that the layers' matrices are kept in, if not in 16 bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub bits: usize,
    /// The inputs that share a scale.
    pub group: usize,
}

impl Packing {
    pub(crate) fn of(shape: &ModelShape, quantize: Option<Quantization>) -> Option<Self> {
        let rounded = quantize.map(|Quantization::Int8| Self { bits: 8, group: int8::GROUP });
        shape.quantization_group.map(|group| Self { bits: 4, group }).or(rounded)
    }
}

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

    /// Queues `product` with the weights as they are.
    pub(crate) fn multiply(&self, product: Product, weights: Address, input: Address, output: Address) -> Result {
        let Product { rows, inputs, outputs, input_pitch, output_pitch, is_wide } = product;
        let (at_once, kernel) = self.multiply.iter().find(|(most, _)| rows <= *most).unwrap_or(&self.multiply[2]);
        let arguments: [&dyn Argument; _] =
            [&weights, &inputs, &outputs, &input, &input_pitch, &rows, &output, &output_pitch, &usize::from(is_wide)];
        kernel.launch(self.stream, [rows.div_ceil(*at_once), outputs.div_ceil(OUTPUTS), 1], THREADS, &arguments)
    }

    /// Queues the writing of the weights of `product` to `unpacked`, in 16 bits.
    pub(crate) fn unpack(&self, product: Product, weights: Address, unpacked: Address) -> Result {
        let groups = product.inputs.div_ceil(self.group);
        let grid = [product.outputs / PANEL, groups.div_ceil(WARPS), 1];
        self.unpack.launch(self.stream, grid, THREADS, &[&weights, &product.inputs, &unpacked])
    }
}
