//! Launches `kernels/gemm.cu`, which multiplies by weights as they are, and `kernels/unpack.cu`.

use plimsoll_model::{Program, WeightFormat};
use plimsoll_packed::PANEL;
use plimsoll_plan::BufferKind::{Arrivals, GemmWorkspace};
use plimsoll_plan::ComputeCapability;

use super::{Gemm, Groups, Operands, Quantizer, Tiling, header_inputs, tiled_formats};
use crate::compile::{Formats, Unit};
use crate::driver::arena::Arena;
use crate::driver::{Address, Argument, Function, Module, Queue};
use crate::error::{Error, Result};
use crate::step::launch::WARP;

const UNPACK_WARPS: usize = 8;

pub(crate) struct TiledKernels {
    gemms: Vec<(Tiling, Function, Option<Quantizer>)>,
    /// For each quantised format.
    unpacks: Vec<(WeightFormat, Function)>,
}

impl TiledKernels {
    pub(crate) fn load(
        program: &Program,
        Formats { activation, quantize, .. }: Formats,
        capability: ComputeCapability,
        load: impl Fn(Unit) -> Result<Module>,
    ) -> Result<Self> {
        let gemm = |tiling: Tiling| {
            let module = load(Unit::gemm(tiling, activation, program.gate, capability))?;
            let function = module.function(&tiling.to_string())?.with_shared(tiling.shared_bytes())?;
            Ok((tiling, function, tiling.is_w8a8.then(|| Quantizer::new(&module)).transpose()?))
        };
        let optional = |tiling: Tiling| match gemm(tiling) {
            // NVRTC has the FP8 `mma` only from CUDA 12.4.
            Err(Error::Other(error)) if tiling.is_w8a8 => {
                tracing::warn!("going on without {tiling}: {error}");
                None
            }
            loaded => Some(loaded),
        };
        let gemms =
            Tiling::all(program, quantize, capability).into_iter().filter_map(optional).collect::<Result<_>>()?;
        let unpack =
            |format| Unit::unpack(format, activation, capability).map(|it| Ok((format, load(it)?.function("unpack")?)));
        Ok(Self {
            gemms,
            unpacks: tiled_formats(program, quantize, false).into_iter().filter_map(unpack).collect::<Result<_>>()?,
        })
    }

    pub(crate) fn all(&self, weights: WeightFormat, is_grouped: bool) -> impl Iterator<Item = Tiling> {
        let tilings = self.gemms.iter().map(|(tiling, ..)| *tiling);
        tilings.filter(move |tiling| (tiling.weights, tiling.is_grouped) == (weights, is_grouped))
    }

    /// Those that multiply inputs of 16 bits with `mma`, with the fewest rows first.
    pub(crate) fn tilings(&self, weights: WeightFormat, is_grouped: bool) -> impl Iterator<Item = Tiling> {
        self.all(weights, is_grouped).filter(|tiling| !tiling.is_w8a8 && !tiling.is_wgmma)
    }

    /// One of those, and then any of its size that has `wgmma`.
    pub(crate) fn with_wgmma(&self, tiling: Tiling) -> impl Iterator<Item = Tiling> {
        self.all(tiling.weights, tiling.is_grouped).filter(move |it| it.rows == tiling.rows && !it.is_w8a8)
    }

    /// The one whose input is in FP8, if there is one and `arena` has room for that of `gemm`.
    pub(crate) fn w8a8(&self, arena: &Arena, gemm: Gemm, weights: WeightFormat, is_grouped: bool) -> Option<Tiling> {
        self.all(weights, is_grouped).find(|tiling| tiling.is_w8a8 && Quantizer::fits(arena, gemm))
    }

    /// As many of the `wanted` splits as `arena` has the scratch for.
    pub(crate) fn fitting_splits(arena: &Arena, gemm: Gemm, tiling: Tiling, wanted: usize) -> usize {
        let (workspace, counters) = (arena.buffer(GemmWorkspace).size().as_usize(), arena.buffer(Arrivals));
        let tiles: usize = tiling.tiles(gemm).into_iter().product();
        let most = if tiles <= counters.rows * counters.width { workspace / tiling.partial_bytes(gemm) } else { 1 };
        wanted.min(most).max(1)
    }

    pub(crate) fn multiply(
        &self,
        queue: Queue,
        arena: &Arena,
        gemm: Gemm,
        (tiling, splits): (Tiling, usize),
        operands: Operands,
        groups: Groups,
    ) -> Result {
        let (_, kernel, quantizer) =
            self.gemms.iter().find(|it| it.0 == tiling).expect("only a loaded tiling is chosen");
        let (gemm, operands) = match quantizer {
            Some(quantizer) => quantizer.quantize(queue, arena, (gemm, operands), groups.rows)?,
            None => (gemm, operands),
        };
        let arguments: [&dyn Argument; _] = [
            &operands.weights,
            &gemm.inputs,
            &gemm.outputs,
            &operands.input,
            &gemm.input_pitch,
            &gemm.rows,
            &operands.output,
            &gemm.output_pitch,
            &(gemm.epilogue as usize),
            &arena.address(GemmWorkspace),
            &arena.address(Arrivals),
            &groups.tiles,
            &groups.routes,
            &groups.biases,
        ];
        let [rows, outputs] = tiling.tiles(gemm);
        kernel.launch(queue, [rows, outputs, splits], tiling.warps * WARP, &arguments)
    }

    /// Queues the writing of the quantised weights of `gemm` to `unpacked`, in 16 bits.
    pub(crate) fn unpack(
        &self,
        queue: Queue,
        gemm: Gemm,
        (format, weights): (WeightFormat, Address),
        unpacked: Address,
    ) -> Result {
        let ((_, kernel), group) = self
            .unpacks
            .iter()
            .find(|(own, _)| *own == format)
            .zip(header_inputs(format))
            .expect("the weights are quantised");
        let grid = [gemm.outputs / PANEL, gemm.inputs.div_ceil(group).div_ceil(UNPACK_WARPS), 1];
        kernel.launch(queue, grid, UNPACK_WARPS * WARP, &[&weights, &gemm.inputs, &unpacked])
    }
}
