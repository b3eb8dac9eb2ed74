//! Launches `kernels/gemm.cu`, which multiplies by weights as they are, and `kernels/unpack.cu`.

use plimsoll_model::Program;
use plimsoll_packed::PANEL;
use plimsoll_plan::BufferKind::{Arrivals, GemmWorkspace};
use plimsoll_plan::{ComputeCapability, Dtype};

use super::{Gemm, Groups, Operands, Tiling, WeightFormat};
use crate::compile::Unit;
use crate::driver::arena::Arena;
use crate::driver::{Address, Argument, Function, Module, Queue};
use crate::error::Result;
use crate::step::launch::WARP;

const UNPACK_WARPS: usize = 8;

pub(crate) struct TiledKernels {
    pub weights: WeightFormat,
    gemms: Vec<(Tiling, Function)>,
    /// For quantised weights.
    unpack: Option<Function>,
}

impl TiledKernels {
    pub(crate) fn load(
        program: &Program,
        weights: WeightFormat,
        activation: Dtype,
        capability: ComputeCapability,
        load: impl Fn(Unit) -> Result<Module>,
    ) -> Result<Self> {
        let gemm = |tiling: Tiling| {
            let function =
                load(Unit::gemm(tiling, activation, program.gate, capability))?.function(&tiling.to_string())?;
            Ok((tiling, function.with_shared(tiling.shared_bytes())?))
        };
        let gemms = Tiling::all(program, weights, capability).map(gemm).collect::<Result<_>>()?;
        let unpack = Unit::unpack(weights, activation, capability).map(|it| load(it)?.function("unpack"));
        Ok(Self { weights, gemms, unpack: unpack.transpose()? })
    }

    /// Fewest rows first.
    pub(crate) fn tilings(&self, is_grouped: bool) -> impl Iterator<Item = Tiling> {
        self.gemms.iter().map(|(tiling, _)| *tiling).filter(move |tiling| tiling.is_grouped == is_grouped)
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
        let (_, kernel) = self.gemms.iter().find(|(own, _)| *own == tiling).expect("only a loaded tiling is chosen");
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
        ];
        let [rows, outputs] = tiling.tiles(gemm);
        kernel.launch(queue, [rows, outputs, splits], tiling.warps * WARP, &arguments)
    }

    /// Queues the writing of the quantised weights of `gemm` to `unpacked`, in 16 bits.
    pub(crate) fn unpack(&self, queue: Queue, gemm: Gemm, weights: Address, unpacked: Address) -> Result {
        let (kernel, group) = self.unpack.as_ref().zip(self.weights.group()).expect("the weights are quantised");
        let grid = [gemm.outputs / PANEL, gemm.inputs.div_ceil(group).div_ceil(UNPACK_WARPS), 1];
        kernel.launch(queue, grid, UNPACK_WARPS * WARP, &[&weights, &gemm.inputs, &unpacked])
    }
}
