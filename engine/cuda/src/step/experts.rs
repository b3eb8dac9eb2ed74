//! A mixture of experts, in four launches: the routing, two grouped GEMMs, and the weighted sum.

use plimsoll_model::{Experts, Projection, Value};
use plimsoll_plan::BufferKind::{Arrivals, ExpertOutput, ExpertTiles, Routes, StepInputs};

use crate::driver::{Address, Argument, Function, Module};
use crate::error::Result;
use crate::gemm::{Gemm, Groups, TiledKernels, Tiling};
use crate::step::decoder::Decoder;
use crate::step::launch::{LARGEST_BLOCK, Launcher, SMALL_BLOCK, VECTOR, WARP};
use crate::tuning::variants::Variant;

/// Those of `kernels/experts.cu`.
pub(crate) struct ExpertKernels {
    route: Function,
    combine: Function,
}

impl ExpertKernels {
    pub(crate) fn new(module: &Module) -> Result<Self> {
        Ok(Self { route: module.function("route")?, combine: module.function("combine")? })
    }
}

/// The most tiles that `rows` can need, however they are routed: each expert's last may be nearly empty.
pub(crate) fn most_tiles(experts: &Experts, rows: usize, tiling: Tiling) -> usize {
    let routes = rows * experts.top_k;
    let busy = routes.min(experts.count);
    busy + (routes - busy) / tiling.rows
}

impl Decoder {
    /// The plain variant has the smallest tile.
    pub(crate) fn expert_tiling(&self, variant: Variant) -> Tiling {
        let Variant::Tiled(tiling, _) = variant else {
            return self.kernels.tiled.tilings(true).next().expect("the program has experts");
        };
        tiling
    }

    /// First, the smallest tile that holds an expert's rows if it gets twice its share.
    pub(crate) fn expert_candidates(&self, experts: &Experts, rows: usize) -> Vec<Variant> {
        let (likely, tilings) = (rows.min(2 * rows * experts.top_k / experts.count), self.kernels.tiled.tilings(true));
        let variant = |(index, tiling)| (if index == 0 { Variant::Plain } else { Variant::Tiled(tiling, 1) }, tiling);
        let all: Vec<(Variant, Tiling)> = tilings.enumerate().map(variant).collect();
        let covering = all.iter().position(|(_, tiling)| tiling.rows >= likely).unwrap_or(all.len() - 1);
        all[..=covering].iter().rev().take(2).map(|(variant, _)| *variant).collect()
    }

    pub(crate) fn run_experts(&self, launch: &Launcher, experts: &Experts, variant: Variant) -> Result {
        let tiling = self.expert_tiling(variant);
        self.route(launch, experts, tiling)?;
        self.project_experts(launch, experts, Projection::ExpertGateUp, tiling)?;
        self.project_experts(launch, experts, Projection::ExpertDown, tiling)?;
        self.combine(launch, experts)
    }

    pub(crate) fn route(&self, launch: &Launcher, experts: &Experts, tiling: Tiling) -> Result {
        let (arena, rows) = (&self.arena, launch.counts.rows);
        let arguments: [&dyn Argument; _] = [
            &arena.address(StepInputs),
            &rows,
            &arena.address(Value::RouterLogits),
            &arena.buffer(Value::RouterLogits).width,
            &experts.count,
            &experts.top_k,
            &usize::from(experts.renormalizes),
            &usize::from(experts.has_shared),
            &tiling.rows,
            &most_tiles(experts, rows, tiling),
            &arena.address(Routes),
            &arena.address(ExpertTiles),
            &arena.address(Arrivals),
        ];
        let grid = [rows.div_ceil(LARGEST_BLOCK / WARP), 1, 1];
        self.expert_kernels().route.launch(launch.queue, grid, LARGEST_BLOCK, &arguments)
    }

    pub(crate) fn project_experts(
        &self,
        launch: &Launcher,
        experts: &Experts,
        projection: Projection,
        tiling: Tiling,
    ) -> Result {
        let (arena, is_first) = (&self.arena, projection == Projection::ExpertGateUp);
        let gemm = self.gemm(projection, most_tiles(experts, launch.counts.rows, tiling) * tiling.rows);
        // Only a few rows leave the card unfilled, and then each has a tile to itself.
        let wanted =
            tiling.splits(Gemm { rows: 1, ..gemm }, self.kernels.gpu.multiprocessors() / tiling.tiles(gemm)[0]);
        let splits = TiledKernels::fitting_splits(arena, gemm, tiling, wanted[0]);
        let routes = if is_first { arena.address(Routes) } else { Address::NULL };
        let operands = self.operands(projection, if is_first { experts.gate_up } else { experts.down }.copy);
        let groups = Groups { tiles: arena.address(ExpertTiles), routes };
        self.kernels.tiled.multiply(launch.queue, arena, gemm, (tiling, splits), operands, groups)
    }

    pub(crate) fn combine(&self, launch: &Launcher, experts: &Experts) -> Result {
        let (arena, width) = (&self.arena, self.arena.buffer(ExpertOutput).width);
        let (routes, outputs, sums) =
            (arena.address(Routes), arena.address(ExpertOutput), arena.address(Value::Projected));
        let grid = [launch.counts.rows, (width / VECTOR).div_ceil(SMALL_BLOCK), 1];
        let arguments: [&dyn Argument; _] = [&routes, &experts.top_k, &outputs, &width, &sums];
        self.expert_kernels().combine.launch(launch.queue, grid, SMALL_BLOCK, &arguments)
    }

    fn expert_kernels(&self) -> &ExpertKernels {
        self.kernels.experts.as_ref().expect("the program has experts")
    }
}
