//! A mixture of experts, in four launches: the routing, two grouped GEMMs, and the weighted sum.

use plimsoll_model::{Experts, Value};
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
    /// Those of its first GEMM, where the second has one of as many rows.
    pub(crate) fn expert_tilings(&self, experts: &Experts) -> impl Iterator<Item = Tiling> {
        let [first, second] = experts.gemms().map(|kind| self.weight_format(kind));
        let tilings = |format| self.kernels.tiled.tilings(format, true);
        tilings(first).filter(move |tiling| tilings(second).any(|other| other.rows == tiling.rows))
    }

    /// The first mixture of a `variant`.
    pub(crate) fn experts_of(&self, variant: usize) -> &Experts {
        self.program().experts().find(|it| it.variant == variant).expect("the program has it")
    }

    /// The plain variant has the smallest tile.
    pub(crate) fn expert_tiling(&self, experts: &Experts, variant: Variant) -> Tiling {
        let Variant::Tiled(tiling, _) = variant else {
            return self.expert_tilings(experts).next().expect("the smallest tile fits any card");
        };
        tiling
    }

    /// First, the smallest tile that holds an expert's rows if it gets twice its share.
    pub(crate) fn expert_candidates(&self, experts: &Experts, rows: usize) -> Vec<Variant> {
        let (likely, tilings) = (rows.min(2 * rows * experts.top_k / experts.count), self.expert_tilings(experts));
        let sizes: Vec<Tiling> = tilings.collect();
        let covering = sizes.iter().position(|tiling| tiling.rows >= likely).unwrap_or(sizes.len() - 1);
        let exact = sizes[..=covering].iter().rev().take(2).flat_map(|&it| self.kernels.tiled.with_wgmma(it));
        let w8a8 = self.expert_w8a8(experts, rows).filter(|tiling| 2 * likely > tiling.rows);
        exact.chain(w8a8).map(|it| if it == sizes[0] { Variant::Plain } else { Variant::Tiled(it, 1) }).collect()
    }

    /// That of its first GEMM, if both can have the inputs of so many `rows` in FP8.
    pub(crate) fn expert_w8a8(&self, experts: &Experts, rows: usize) -> Option<Tiling> {
        let of =
            |kind, rows| self.kernels.tiled.w8a8(&self.arena, self.gemm(kind, rows), self.weight_format(kind), true);
        of(experts.gemms()[1], rows * experts.top_k).and(of(experts.gemms()[0], rows))
    }

    pub(crate) fn run_experts(&self, launch: &Launcher, experts: &Experts, variant: Variant) -> Result {
        let tiling = self.expert_tiling(experts, variant);
        self.route(launch, experts, tiling)?;
        self.project_experts(launch, experts, 0, tiling)?;
        self.project_experts(launch, experts, 1, tiling)?;
        self.combine(launch, experts)
    }

    pub(crate) fn route(&self, launch: &Launcher, experts: &Experts, tiling: Tiling) -> Result {
        let (arena, rows, routing) = (&self.arena, launch.counts.rows, experts.routing);
        let arguments: [&dyn Argument; _] = [
            &arena.address(StepInputs),
            &rows,
            &arena.address(Value::RouterLogits),
            &arena.buffer(Value::RouterLogits).width,
            &experts.count,
            &experts.top_k,
            &experts.shared.iter().len(),
            &usize::from(experts.shared == Some(true)),
            &usize::from(routing.is_sigmoid),
            &usize::from(routing.renormalizes),
            &routing.scale,
            &routing.groups.0,
            &routing.groups.1,
            &arena.param(routing.logit_bias),
            &arena.param(routing.choice_bias),
            &arena.param(routing.expert_scales),
            &tiling.rows,
            &most_tiles(experts, rows, tiling),
            &arena.address(Routes),
            &arena.address(ExpertTiles),
            &arena.address(Arrivals),
        ];
        let grid = [rows.div_ceil(LARGEST_BLOCK / WARP), 1, 1];
        self.expert_kernels().route.launch(launch.queue, grid, LARGEST_BLOCK, &arguments)
    }

    /// The first of its two GEMMs or the second, in tiles like those of the `first`.
    pub(crate) fn project_experts(&self, launch: &Launcher, experts: &Experts, which: usize, first: Tiling) -> Result {
        let (arena, is_first, projection) = (&self.arena, which == 0, experts.gemms()[which]);
        let is_alike = |it: &Tiling| (it.rows, it.is_w8a8, it.is_wgmma) == (first.rows, first.is_w8a8, first.is_wgmma);
        let tiling = self.kernels.tiled.all(self.weight_format(projection), true).find(is_alike).expect("both have it");
        let gemm = self.gemm(projection, most_tiles(experts, launch.counts.rows, tiling) * tiling.rows);
        // Only a few rows leave the card unfilled, and then each has a tile to itself.
        let wanted =
            tiling.splits(Gemm { rows: 1, ..gemm }, self.kernels.gpu.multiprocessors() / tiling.tiles(gemm)[0]);
        let splits = TiledKernels::fitting_splits(arena, gemm, tiling, wanted[0]);
        let routes = if is_first { arena.address(Routes) } else { Address::NULL };
        let operands = self.operands(projection, if is_first { experts.gate_up } else { experts.down }.copy);
        let groups = Groups {
            rows: launch.counts.rows * if is_first { 1 } else { experts.top_k },
            tiles: arena.address(ExpertTiles),
            routes,
            biases: arena.param(experts.biases.map(|both| both[which])),
        };
        self.kernels.tiled.multiply(launch.queue, arena, gemm, (tiling, splits), operands, groups)
    }

    pub(crate) fn combine(&self, launch: &Launcher, experts: &Experts) -> Result {
        let (arena, width) = (&self.arena, self.arena.buffer(ExpertOutput).width);
        let (routes, outputs, sums) =
            (arena.address(Routes), arena.address(ExpertOutput), arena.address(experts.output));
        let grid = [launch.counts.rows, (width / VECTOR).div_ceil(SMALL_BLOCK), 1];
        let arguments: [&dyn Argument; _] =
            [&routes, &experts.top_k, &outputs, &width, &sums, &usize::from(experts.output.value.is_f32())];
        self.expert_kernels().combine.launch(launch.queue, grid, SMALL_BLOCK, &arguments)
    }

    fn expert_kernels(&self) -> &ExpertKernels {
        self.kernels.experts.as_ref().expect("the program has experts")
    }
}
