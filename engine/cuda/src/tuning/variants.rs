//! The operations of a step, the ways in which each can be done, and the table of those that serve.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::iter::successors;

use plimsoll_model::{GemmKind, Op, Projection, Value};
use plimsoll_plan::Bytes;
use plimsoll_protocol::{KernelChoice, KernelReport};

use crate::gemm::{TiledKernels, Tiling, is_tiled};
use crate::step::attention::AttentionKernels;
use crate::step::batch::{buckets, tile_heads, tile_queries};
use crate::step::decoder::Decoder;

/// Up to here a step is short enough for its launches and its weights' bytes to matter.
const SMALL_STEP_ROWS: usize = 512;
/// Two blocks of the large prefill kernel fit in this much shared memory. One alone would leave the tensor cores waiting.
const SHARED_FOR_LARGE_PREFILL: Bytes = Bytes::kib(140);

/// A part of a step that is timed and tested by itself. Each may rely on those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    /// The embedding, with the first norm.
    Embed,
    /// RMSNorm.
    Norm,
    /// RoPE, and the write to the KV cache.
    Rope,
    /// SwiGLU, where the GEMM does not do it.
    Swiglu,
    /// The sampler.
    Sample,
    /// RoPE and attention, for a step in which every sequence decodes.
    Decode,
    /// RoPE and attention, for prompts.
    Prefill,
    /// One operand times another.
    Gate,
    /// An RMSNorm of groups of columns.
    GroupNorm,
    /// The per-layer embeddings.
    EmbedLayers,
    /// Latent attention's GEMM for each head.
    ProjectHeads,
    /// The cap on the logits.
    CapLogits,
    /// Linear attention, for sequences that decode.
    RecurStep,
    /// Linear attention, for prompts.
    RecurChunked,
    /// An encoder's embeddings.
    EmbedInput,
    /// Its LayerNorm.
    LayerNorm,
    /// Its attention.
    Bidirectional,
    /// The activation in its MLP.
    Activate,
    /// Pooling, and the dense layers on it.
    Pool,
    /// What LoRA adapters add.
    Lora,
    /// A GEMM, with its epilogue.
    Gemm(GemmKind),
    /// A variant of a mixture of experts, from the routing to the weighted sum.
    Experts(usize),
    /// How the kernels of a step follow each other.
    Launch,
}

impl Operation {
    /// That of `op`, if it is one of the small ones that only some models have.
    pub fn of(op: &Op) -> Option<Self> {
        match op {
            Op::Gate(_) => Some(Self::Gate),
            Op::GroupNorm(_) => Some(Self::GroupNorm),
            Op::EmbedLayers { .. } => Some(Self::EmbedLayers),
            Op::ProjectHeads(_) => Some(Self::ProjectHeads),
            Op::EmbedInput { .. } => Some(Self::EmbedInput),
            Op::LayerNorm(_) => Some(Self::LayerNorm),
            Op::Bidirectional(_) => Some(Self::Bidirectional),
            Op::Activate(_) => Some(Self::Activate),
            Op::Embed { .. } | Op::EmbedLora(_) | Op::Normalize(_) | Op::Linear(_) | Op::Attend(_) => None,
            Op::Recur(_) | Op::Experts(_) | Op::AllReduce(_) => None,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Embed => "embed",
            Self::Norm => "norm",
            Self::Rope => "rope",
            Self::Swiglu => "swiglu",
            Self::Sample => "sample",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Gate => "gate",
            Self::GroupNorm => "group_norm",
            Self::EmbedLayers => "embed_layers",
            Self::ProjectHeads => "project_heads",
            Self::CapLogits => "cap_logits",
            Self::RecurStep => "recur_step",
            Self::RecurChunked => "recur_chunked",
            Self::EmbedInput => "embed_input",
            Self::LayerNorm => "layer_norm",
            Self::Bidirectional => "attend_bidirectional",
            Self::Activate => "activate",
            Self::Pool => "pool",
            Self::Lora => "lora",
            Self::Gemm(projection) => return projection.fmt(f),
            Self::Experts(0) => "experts",
            Self::Experts(later) => return f.pad(&format!("experts_{}", later + 1)),
            Self::Launch => "launch",
        })
    }
}

/// One way to do an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Variant {
    /// The simplest, which the others give way to. For a GEMM, that is cuBLASLt's first algorithm.
    Plain,
    /// A later algorithm of cuBLASLt, by its index.
    Cublaslt(usize),
    /// Our own GEMM, with its inputs in this many splits.
    Tiled(Tiling, usize),
    /// Prefill with 32 queries a warp.
    LargePrefill,
    /// Prefill on Hopper's `wgmma`.
    WgmmaPrefill,
    /// Decode attention that does RoPE itself.
    FusedRope,
    /// Programmatic dependent launch.
    Programmatic,
}

impl Variant {
    /// The index of cuBLASLt's algorithm.
    pub(crate) fn algorithm(self) -> usize {
        if let Self::Cublaslt(index) = self { index } else { 0 }
    }
}

impl Decoder {
    /// Those that its program has.
    pub(crate) fn operations(&self) -> Vec<Operation> {
        use Operation::*;
        let (program, gate) = (self.program(), self.arena.has(Value::GateUp).then_some(Swiglu));
        let own = program.ops().filter_map(|op| {
            Operation::of(op).or(if let Op::Experts(it) = op { Some(Experts(it.variant)) } else { None })
        });
        let recur = program.cache.state.iter().flat_map(|_| [RecurStep, RecurChunked]);
        let decoder = [Embed, Norm, Rope, Decode, Prefill].into_iter().filter(|_| !program.is_encoder());
        // A model that pools has only large steps, whose launches do not matter.
        let head = if program.pool().is_some() { &[Pool][..] } else { &[Sample, Launch] };
        let optional = [gate, program.logit_cap().map(|_| CapLogits), self.kernels.lora.as_ref().map(|_| Lora)];
        let all = decoder.chain(head.iter().copied()).chain(self.projections().map(Gemm)).chain(own).chain(recur);
        BTreeSet::from_iter(all.chain(optional.into_iter().flatten())).into_iter().collect()
    }

    /// The numbers of rows for which `operation` has a choice of its own. It serves fewer rows too.
    pub(crate) fn row_counts(&self, operation: Operation) -> Vec<usize> {
        let step = self.arena.buffer(Value::Residual).rows;
        let growing = |first: usize, factor, most: usize| {
            successors(Some(first.min(most)), |&rows| (rows < most).then(|| most.min(rows * factor))).collect()
        };
        match operation {
            Operation::Gemm(projection) => buckets(self.most_rows(projection)).collect(),
            Operation::Prefill => growing(64, 2, step),
            Operation::Experts(_) => growing(8, 4, step),
            Operation::Decode | Operation::Launch => growing(8, 8, step.min(SMALL_STEP_ROWS)),
            _ => vec![step],
        }
    }

    /// The variants that may serve `rows`. The first is likely to be fastest, and serves unless it has been timed.
    pub(crate) fn candidates(&self, operation: Operation, rows: usize) -> Vec<Variant> {
        let (gpu, heads) = (&self.kernels.gpu, tile_heads(&self.program().cache));
        let attention = || AttentionKernels::of(&self.kernels.attention, heads);
        match operation {
            Operation::Gemm(projection) => self.gemm_candidates(projection, rows),
            Operation::Prefill => {
                let fills_card = rows * heads.heads >= gpu.multiprocessors() * tile_queries(Variant::LargePrefill);
                let large = attention().large_prefill.as_ref().map(|_| Variant::LargePrefill);
                let mma = match fills_card && gpu.card().capability.shared_memory() >= SHARED_FOR_LARGE_PREFILL {
                    true => [large, Some(Variant::Plain)],
                    false => [Some(Variant::Plain), large],
                };
                mma.into_iter()
                    .chain([attention().wgmma_prefill.as_ref().map(|_| Variant::WgmmaPrefill)])
                    .flatten()
                    .collect()
            }
            Operation::Experts(variant) => self.expert_candidates(self.experts_of(variant), rows),
            Operation::Decode if attention().fused_decode.is_some() => vec![Variant::FusedRope, Variant::Plain],
            // NCCL's kernels and the copies between them would break the chain.
            Operation::Launch if gpu.has_programmatic_launch() && self.peers.is_none() => {
                vec![Variant::Programmatic, Variant::Plain]
            }
            _ => vec![Variant::Plain],
        }
    }

    fn gemm_candidates(&self, projection: GemmKind, rows: usize) -> Vec<Variant> {
        let algorithms = self.parts(projection, rows).map(|(_, part)| self.blas.algorithms(part)).max().unwrap_or(1);
        let library: Vec<_> = [Variant::Plain].into_iter().chain((1..algorithms).map(Variant::Cublaslt)).collect();
        let (is_quantized, is_small) = (self.weight_format(projection).is_quantized(), rows <= SMALL_STEP_ROWS);
        if !is_tiled(self.program().spec(self.gemms[&projection].weights)) || !is_quantized && !is_small {
            return library;
        }
        let tiled = self.tiled_candidates(projection, rows);
        let reads_weights_once =
            self.kernels.tiled.tilings(self.weight_format(projection), false).any(|tiling| tiling.rows >= rows);
        let exact = if is_quantized && is_small {
            // Unpacking moves nine times the bytes of 4-bit weights.
            tiled
        } else if projection.projection == Projection::GateUp && reads_weights_once {
            // Only here does it save a launch.
            [tiled, library].concat()
        } else {
            [library, tiled].concat()
        };
        exact.into_iter().chain(self.w8a8_candidate(projection, rows)).collect()
    }

    /// It rounds more than the others, so it serves only where it is measured to be faster, and never for the logits.
    fn w8a8_candidate(&self, projection: GemmKind, rows: usize) -> Option<Variant> {
        let gemm = self.gemm(projection, rows);
        let tiling = self.kernels.tiled.w8a8(&self.arena, gemm, self.weight_format(projection), false)?;
        let [splits, ..] = tiling.splits(gemm, self.kernels.gpu.multiprocessors());
        (2 * rows > tiling.rows && projection.projection != Projection::Head)
            .then(|| Variant::Tiled(tiling, TiledKernels::fitting_splits(&self.arena, gemm, tiling, splits)))
    }

    /// The smallest tile that covers the rows, and the two before it, which make more thread blocks.
    fn tiled_candidates(&self, projection: GemmKind, rows: usize) -> Vec<Variant> {
        let (gemm, tilings) = (
            self.gemm(projection, rows),
            self.kernels.tiled.tilings(self.weight_format(projection), false).collect::<Vec<_>>(),
        );
        let covering = tilings.iter().position(|tiling| tiling.rows >= rows).unwrap_or(tilings.len() - 1);
        let mut candidates = Vec::new();
        let sizes = tilings[..=covering].iter().rev().take(if rows <= SMALL_STEP_ROWS { 3 } else { 1 });
        for tiling in sizes.flat_map(|&tiling| self.kernels.tiled.with_wgmma(tiling)) {
            for splits in tiling.splits(gemm, self.kernels.gpu.multiprocessors()) {
                let variant = Variant::Tiled(tiling, TiledKernels::fitting_splits(&self.arena, gemm, tiling, splits));
                if !candidates.contains(&variant) {
                    candidates.push(variant);
                }
            }
        }
        candidates
    }

    /// Keeps the kernel of `variant` from serving anywhere, with a warning.
    pub(crate) fn rule_out(&self, report: &mut KernelReport, operation: Operation, variant: Variant, problem: &str) {
        let [name, plain] = [variant, Variant::Plain].map(|variant| self.name(operation, variant));
        let warning = format!("{name} failed on {}, so {plain} serves: {problem}", self.kernels.gpu);
        tracing::warn!("{warning}");
        report.warnings.push(warning);
        report.failed.insert(self.kernel(operation, variant));
    }

    /// The name of the kernel or the algorithm that `variant` runs.
    pub(crate) fn kernel(&self, operation: Operation, variant: Variant) -> String {
        if let Variant::Tiled(tiling, _) = variant { tiling.to_string() } else { self.name(operation, variant) }
    }

    /// The same, with its splits.
    pub(crate) fn name(&self, operation: Operation, variant: Variant) -> String {
        match (variant, operation) {
            (Variant::Tiled(tiling, 1), _) => tiling.to_string(),
            (Variant::Tiled(tiling, splits), _) => format!("{tiling}_split_{splits}"),
            (_, Operation::Gemm(projection)) => {
                let unpack = if self.weight_format(projection).is_quantized() { "unpack+" } else { "" };
                format!("{unpack}cublaslt_{}", variant.algorithm() + 1)
            }
            (_, Operation::Experts(own)) => self.expert_tiling(self.experts_of(own), variant).to_string(),
            (_, Operation::Norm) => "rms_norm".into(),
            (_, Operation::Rope) => "rotate_and_cache".into(),
            (Variant::Plain, Operation::Prefill) => "attend_prefill".into(),
            (Variant::WgmmaPrefill, _) => "attend_prefill_wgmma".into(),
            (_, Operation::Prefill) => "attend_prefill_large".into(),
            (Variant::Plain, Operation::Decode) => "attend_decode".into(),
            (_, Operation::Decode) => "attend_decode_rope".into(),
            (Variant::Plain, Operation::Launch) => "serial".into(),
            (_, Operation::Launch) => "programmatic".into(),
            _ => operation.to_string(),
        }
    }
}

/// The variant that serves each operation, by the most rows that it serves.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Choices(pub BTreeMap<(Operation, usize), Variant>);

impl Choices {
    /// What `choose` takes from each list of candidates.
    pub(crate) fn new(decoder: &Decoder, choose: impl Fn(Vec<Variant>) -> Variant) -> Self {
        let keys = decoder
            .operations()
            .into_iter()
            .flat_map(|it| decoder.row_counts(it).into_iter().map(move |rows| (it, rows)));
        Self(keys.map(|(operation, rows)| ((operation, rows), choose(decoder.candidates(operation, rows)))).collect())
    }

    pub(crate) fn get(&self, operation: Operation, rows: usize) -> Variant {
        let next = self.0.range((operation, rows)..=(operation, usize::MAX)).next();
        next.map_or(Variant::Plain, |(_, variant)| *variant)
    }

    /// For the report, with neighbours that are alike as one.
    pub(crate) fn describe(&self, decoder: &Decoder) -> Vec<KernelChoice> {
        let describe = |(&(operation, max_rows), &variant): (&(Operation, usize), _)| KernelChoice {
            operation: operation.to_string(),
            max_rows,
            variant: decoder.name(operation, variant),
        };
        let all: Vec<KernelChoice> = self.0.iter().map(describe).collect();
        let runs = all.chunk_by(|one, next| (&one.operation, &one.variant) == (&next.operation, &next.variant));
        runs.filter_map(<[_]>::last).cloned().collect()
    }
}
