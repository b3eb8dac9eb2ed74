//! The shapes that `kernels/gemm.cu` is compiled in, and how each covers a GEMM.

use std::collections::BTreeSet;
use std::fmt;

use plimsoll_model::{ParamSpec, Program, Projection, Role, WeightFormat};
use plimsoll_packed::float::Float;
use plimsoll_packed::{PANEL, int8};
use plimsoll_plan::{ComputeCapability, LEAST_EXPERT_TILE, Processor, Quantization, format_of};

use super::Gemm;

/// The rows and the warps of each tile. A larger one has more outputs too, so that it reads the activations less often.
const TILES: [(usize, usize); 5] = [(8, 4), (16, 4), (32, 4), (64, 8), (128, 8)];
/// The rows of those that are grouped too. An expert's rows are not known beforehand, so finer steps would gain little.
const GROUPED_TILES: [usize; 3] = [LEAST_EXPERT_TILE, 32, 128];
/// With fewer rows a GEMM waits for its weights, so rounding its input to FP8 would gain nothing.
const W8A8_TILE: (usize, usize) = (128, 8);
const MOST_STAGES: usize = 4;
/// With fewer rows, decoding the weights takes longer than multiplying them.
const LEAST_WGMMA_ROWS: usize = 64;
/// A stage is in use for two turns there, and the turns are shorter.
const MOST_WGMMA_STAGES: usize = 6;
/// What `wgmma` reads of a stage starts at a multiple of this.
const SWIZZLE_BYTES: usize = 1024;
/// What the driver and the kernel's own few words take of a thread block's shared memory, at most.
const RESERVED_SHARED: usize = 2 << 10;
/// A split of fewer inputs would spend its time filling its pipeline.
const LEAST_SPLIT_INPUTS: usize = 256;
/// By default, the splits' partial sums move at most this many times the weights' bytes.
const MOST_PARTIAL_TRAFFIC: f64 = 1.5;

/// The inputs that a word of an output's scales serves, as `kernels/quantized.cuh` reads them.
pub(crate) fn header_inputs(format: WeightFormat) -> Option<usize> {
    match format {
        WeightFormat::Dense => None,
        WeightFormat::Int4 { group } => Some(group),
        WeightFormat::Int8 => Some(int8::GROUP),
        WeightFormat::Float(Float::Nvfp4) => Some(64),
        WeightFormat::Float(Float::Fp8 | Float::Fp8Block | Float::Mxfp4) => Some(128),
    }
}

/// Whether our own GEMM can serve these weights. cuBLASLt alone serves the small matrices, and a head in 16 bits.
pub(crate) fn is_tiled(spec: &ParamSpec) -> bool {
    spec.kind.role.is_quantizable() || spec.format.is_quantized()
}

/// The formats that it is needed in, for experts or for the rest.
pub(crate) fn tiled_formats(
    program: &Program,
    quantize: Option<Quantization>,
    is_grouped: bool,
) -> BTreeSet<WeightFormat> {
    let of_experts =
        |spec: &ParamSpec| matches!(spec.kind.role, Role::Matrix(Projection::ExpertGateUp | Projection::ExpertDown));
    let specs = program.params.iter().filter(|spec| is_tiled(spec) && of_experts(spec) == is_grouped);
    specs.map(|spec| format_of(spec, quantize, Processor::Gpu)).collect()
}

/// One kernel. It displays as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub weights: WeightFormat,
    pub rows: usize,
    pub warps: usize,
    /// The inputs in one stage.
    pub depth: usize,
    pub stages: usize,
    /// The thread blocks that it is sized to run at once on a multiprocessor.
    pub resident: usize,
    /// Whether each tile of rows has an expert of its own.
    pub is_grouped: bool,
    /// Whether its input is quantised to FP8 first, as its weights are.
    pub is_w8a8: bool,
    /// Whether it multiplies with Hopper's `wgmma`.
    pub is_wgmma: bool,
}

impl Tiling {
    /// Those that `program` can use and that fit a card's shared memory. Of each kind, the fewest rows come first.
    pub(crate) fn all(program: &Program, quantize: Option<Quantization>, capability: ComputeCapability) -> Vec<Self> {
        let tiles = [false, true].into_iter().flat_map(|is_grouped| {
            let own = TILES.into_iter().filter(move |(rows, _)| !is_grouped || GROUPED_TILES.contains(rows));
            let in_format = move |weights| {
                let is_fp8 = matches!(weights, WeightFormat::Float(Float::Fp8 | Float::Fp8Block));
                let w8a8 = (is_fp8 && !program.is_weight_only && capability >= ComputeCapability(89)).then_some((
                    W8A8_TILE,
                    true,
                    capability.has_wgmma(),
                ));
                let mma = own.clone().map(|tile| (tile, false, false));
                let wgmma = own.clone().filter(move |&(rows, _)| capability.has_wgmma() && rows >= LEAST_WGMMA_ROWS);
                let all = mma.chain(wgmma.map(|tile| (tile, false, true))).chain(w8a8);
                all.map(move |(tile, is_w8a8, is_wgmma)| (weights, tile, is_grouped, is_w8a8, is_wgmma))
            };
            tiled_formats(program, quantize, is_grouped).into_iter().flat_map(in_format)
        });
        let fitting = tiles.filter_map(move |(weights, (rows, warps), is_grouped, is_w8a8, is_wgmma)| {
            // A stage of 4-bit weights is small, and with few rows there is little to do between two barriers.
            let depth = if weights.bits() == 4 && rows <= 16 || is_wgmma && is_w8a8 { 128 } else { 64 };
            let one_stage =
                Self { weights, rows, warps, depth, stages: 1, resident: 8 / warps, is_grouped, is_w8a8, is_wgmma };
            let most = match capability {
                _ if is_wgmma => MOST_WGMMA_STAGES,
                ComputeCapability(80..) => MOST_STAGES,
                // Where copies are not asynchronous, further stages would gain nothing.
                _ => 2,
            };
            (1..=one_stage.resident).rev().find_map(|resident| {
                let room = capability.shared_memory().as_usize() / resident - RESERVED_SHARED;
                let stages = (room / one_stage.shared_bytes()).min(most);
                (stages >= 2).then_some(Self { stages, resident, ..one_stage })
            })
        });
        fitting.collect()
    }

    pub(crate) fn outputs(self) -> usize {
        self.warps * 2 * PANEL
    }

    pub(crate) fn shared_bytes(self) -> usize {
        let headers = header_inputs(self.weights).map_or(0, |inputs| self.depth.div_ceil(inputs));
        let weights = self.depth * self.weights.bits() / 8 + headers * size_of::<u32>();
        let row = if self.is_w8a8 { self.depth + size_of::<f32>() } else { self.depth * size_of::<u16>() };
        let aligned = |bytes: usize| bytes.next_multiple_of(if self.is_wgmma { SWIZZLE_BYTES } else { 1 });
        self.stages * (aligned(self.outputs() * weights) + aligned(self.rows * row))
    }

    /// The tiles of `gemm`, by rows and by outputs.
    pub(crate) fn tiles(self, gemm: Gemm) -> [usize; 2] {
        [gemm.rows.div_ceil(self.rows), gemm.outputs.div_ceil(self.outputs())]
    }

    /// The bytes of one split's partial sums.
    pub(crate) fn partial_bytes(self, gemm: Gemm) -> usize {
        self.tiles(gemm).into_iter().product::<usize>() * self.rows * self.outputs() * size_of::<f32>()
    }

    /// The numbers of splits that are worth timing, the default first.
    pub(crate) fn splits(self, gemm: Gemm, multiprocessors: usize) -> [usize; 5] {
        let filling = multiprocessors * self.resident / self.tiles(gemm).into_iter().product::<usize>();
        // Each partial sum is written and then read.
        let traffic = (2 * gemm.rows) as f64 / self.weights.words(gemm.inputs) as f64;
        let default = filling.min((MOST_PARTIAL_TRAFFIC / traffic) as usize);
        let most = (gemm.inputs / LEAST_SPLIT_INPUTS).max(1);
        [default, filling, filling / 2, filling + 1, 2 * filling].map(|splits| splits.clamp(1, most))
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grouped = if self.is_grouped { "grouped_" } else { "" };
        let w8a8 = if self.is_w8a8 { "_w8a8" } else { "" };
        let wgmma = if self.is_wgmma { "_wgmma" } else { "" };
        write!(f, "{grouped}gemm_{}{w8a8}{wgmma}_{}x{}", self.weights, self.rows, self.outputs())
    }
}
