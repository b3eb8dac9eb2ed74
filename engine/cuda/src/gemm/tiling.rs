//! The shapes that `kernels/gemm.cu` is compiled in, and how each covers a GEMM.

use std::fmt;

use plimsoll_model::Program;
use plimsoll_packed::{PANEL, int8};
use plimsoll_plan::{ComputeCapability, LEAST_EXPERT_TILE, Quantization};

use super::Gemm;

/// The rows and the warps of each tile. A larger one has more outputs too, so that it reads the activations less often.
const TILES: [(usize, usize); 5] = [(8, 4), (16, 4), (32, 4), (64, 8), (128, 8)];
/// The rows of those that are grouped too. An expert's rows are not known beforehand, so finer steps would gain little.
const GROUPED_TILES: [usize; 3] = [LEAST_EXPERT_TILE, 32, 128];
const MOST_STAGES: usize = 4;
/// What the driver and the kernel's own few words take of a thread block's shared memory, at most.
const RESERVED_SHARED: usize = 2 << 10;
/// A split of fewer inputs would spend its time filling its pipeline.
const LEAST_SPLIT_INPUTS: usize = 256;
/// By default, the splits' partial sums move at most this many times the weights' bytes.
const MOST_PARTIAL_TRAFFIC: f64 = 1.5;

/// The form that the layers' matrices are kept in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WeightFormat {
    /// That of the activations.
    Dense,
    Int4 {
        group: usize,
    },
    Int8,
}

impl WeightFormat {
    pub(crate) fn of(program: &Program, quantize: Option<Quantization>) -> Self {
        match (program.int4_group, quantize) {
            (Some(group), _) => Self::Int4 { group },
            (None, Some(Quantization::Int8)) => Self::Int8,
            (None, None) => Self::Dense,
        }
    }

    pub(crate) fn is_quantized(self) -> bool {
        self != Self::Dense
    }

    /// The inputs that share a scale.
    pub(crate) fn group(self) -> Option<usize> {
        match self {
            Self::Dense => None,
            Self::Int4 { group } => Some(group),
            Self::Int8 => Some(int8::GROUP),
        }
    }

    fn bits(self) -> usize {
        match self {
            Self::Dense => 16,
            Self::Int4 { .. } => 4,
            Self::Int8 => 8,
        }
    }

    /// What `inputs` of one output take, with their scales.
    pub(crate) fn bytes(self, inputs: usize) -> usize {
        inputs * self.bits() / 8 + self.group().map_or(0, |group| inputs.div_ceil(group) * size_of::<u32>())
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_quantized() { write!(f, "int{}", self.bits()) } else { write!(f, "dense") }
    }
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
}

impl Tiling {
    /// Those that `program` can use and that fit a card's shared memory. Of each kind, the fewest rows come first.
    pub(crate) fn all(
        program: &Program,
        weights: WeightFormat,
        capability: ComputeCapability,
    ) -> impl Iterator<Item = Self> {
        let grouped =
            TILES.into_iter().filter(|(rows, _)| GROUPED_TILES.contains(rows) && program.experts().next().is_some());
        let tiles = TILES.map(|tile| (tile, false)).into_iter().chain(grouped.map(|tile| (tile, true)));
        tiles.filter_map(move |((rows, warps), is_grouped)| {
            // A stage of 4-bit weights is small, and with few rows there is little to do between two barriers.
            let depth = if weights.bits() == 4 && rows <= 16 { 128 } else { 64 };
            let one_stage = Self { weights, rows, warps, depth, stages: 1, resident: 8 / warps, is_grouped };
            // Where copies are not asynchronous, further stages would gain nothing.
            let most = if capability >= ComputeCapability(80) { MOST_STAGES } else { 2 };
            (1..=one_stage.resident).rev().find_map(|resident| {
                let room = capability.shared_memory().as_usize() / resident - RESERVED_SHARED;
                let stages = (room / one_stage.shared_bytes()).min(most);
                (stages >= 2).then_some(Self { stages, resident, ..one_stage })
            })
        })
    }

    pub(crate) fn outputs(self) -> usize {
        self.warps * 2 * PANEL
    }

    pub(crate) fn shared_bytes(self) -> usize {
        self.stages * (self.outputs() * self.weights.bytes(self.depth) + self.rows * self.depth * size_of::<u16>())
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
        let traffic = (2 * gemm.rows * size_of::<f32>()) as f64 / self.weights.bytes(gemm.inputs) as f64;
        let default = filling.min((MOST_PARTIAL_TRAFFIC / traffic) as usize);
        let most = (gemm.inputs / LEAST_SPLIT_INPUTS).max(1);
        [default, filling, filling / 2, filling + 1, 2 * filling].map(|splits| splits.clamp(1, most))
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grouped = if self.is_grouped { "grouped_" } else { "" };
        write!(f, "{grouped}gemm_{}_{}x{}", self.weights, self.rows, self.outputs())
    }
}
