//! The kernels' source, and how it is specialised for a model and a card.

use std::fmt;

use plimsoll_model::{DeltaHeads, Gate, Program};
use plimsoll_plan::{ComputeCapability, Dtype, Quantization};

use super::cache::digest;
use crate::gemm::{Tiling, WeightFormat};

/// A file's name and text.
pub(crate) type Source = (&'static str, &'static str);

macro_rules! source {
    ($name:literal) => {
        ($name, include_str!(concat!("../../kernels/", $name)))
    };
}

pub(crate) const HEADERS: [Source; 11] = [
    source!("cache.cuh"),
    source!("copy.cuh"),
    source!("dependent.cuh"),
    source!("numbers.cuh"),
    source!("quantized.cuh"),
    source!("reduce.cuh"),
    source!("rope.cuh"),
    source!("routes.cuh"),
    source!("softmax.cuh"),
    source!("stage.cuh"),
    source!("step.cuh"),
];

/// The formats that the kernels work in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Formats {
    /// Of the weights, and so of what they multiply.
    pub activation: Dtype,
    /// Of the keys and values, and so of the queries. With fp8, they are multiplied in f16.
    pub cached: Dtype,
    /// What the layers' matrices are rounded to. They are still multiplied in the format of the activations.
    pub quantize: Option<Quantization>,
}

/// A translation unit: one source file, with all that decides what it compiles to.
pub(crate) struct Unit {
    pub source: Source,
    pub capability: ComputeCapability,
    /// All but the architecture, which depends on what NVRTC knows.
    pub options: Vec<String>,
}

impl Unit {
    /// The pointwise kernels, prefill attention, decode attention and the sampler.
    pub(crate) fn all(program: &Program, formats: Formats, capability: ComputeCapability) -> [Self; 4] {
        let cache = [
            format!("-DACTIVATION={}", name(formats.activation)),
            format!("-DCACHED={}", name(formats.cached)),
            format!("-DFP8={}", u8::from(formats.cached == Dtype::Fp8)),
            format!("-DHEAD_DIM={}", program.cache.heads.head_dim),
        ];
        let attention = [&cache[..], &[format!("-DGROUP={}", program.cache.heads.group())]].concat();
        // Each takes only the definitions that it uses, so that models share what they can.
        [
            Self::new(source!("pointwise.cu"), capability, &[&cache[..], &define(program.gate)].concat()),
            Self::new(source!("prefill.cu"), capability, &attention),
            Self::new(source!("decode.cu"), capability, &attention),
            Self::new(source!("sampler.cu"), capability, &[]),
        ]
    }

    /// What routes rows to experts and adds their outputs up, if there are any.
    pub(crate) fn experts(program: &Program, capability: ComputeCapability) -> Option<Self> {
        program.experts().next().map(|_| Self::new(source!("experts.cu"), capability, &[]))
    }

    /// Gated DeltaNet, if any layer is one.
    pub(crate) fn delta(program: &Program, activation: Dtype, capability: ComputeCapability) -> Option<Self> {
        let DeltaHeads { key_dim, value_dim, taps, .. } = program.cache.state?.heads;
        let own = [
            format!("-DACTIVATION={}", name(activation)),
            format!("-DKEY_DIM={key_dim}"),
            format!("-DVALUE_DIM={value_dim}"),
            format!("-DTAPS={taps}"),
        ];
        Some(Self::new(source!("delta.cu"), capability, &own))
    }

    /// The GEMM in one tiling.
    pub(crate) fn gemm(tiling: Tiling, activation: Dtype, gate: Gate, capability: ComputeCapability) -> Self {
        let own = [
            format!("-DNAME={tiling}"),
            format!("-DGROUPED={}", u8::from(tiling.is_grouped)),
            format!("-DTILE_ROWS={}", tiling.rows),
            format!("-DWARPS={}", tiling.warps),
            format!("-DDEPTH={}", tiling.depth),
            format!("-DSTAGES={}", tiling.stages),
            format!("-DSHARED_BYTES={}", tiling.shared_bytes()),
        ];
        Self::new(
            source!("gemm.cu"),
            capability,
            &[&describe(tiling.weights, activation)[..], &own, &define(gate)].concat(),
        )
    }

    /// What writes `weights` out in 16 bits, if they are quantised.
    pub(crate) fn unpack(weights: WeightFormat, activation: Dtype, capability: ComputeCapability) -> Option<Self> {
        weights.is_quantized().then(|| Self::new(source!("unpack.cu"), capability, &describe(weights, activation)))
    }

    /// All that the model uses.
    pub(crate) fn needed(program: &Program, formats: Formats, on: ComputeCapability) -> impl Iterator<Item = Self> {
        let weights = WeightFormat::of(program, formats.quantize);
        let gemm = move |tiling| Self::gemm(tiling, formats.activation, program.gate, on);
        let others = [
            Self::unpack(weights, formats.activation, on),
            Self::experts(program, on),
            Self::delta(program, formats.activation, on),
        ];
        Self::all(program, formats, on)
            .into_iter()
            .chain(Tiling::all(program, weights, on).map(gemm))
            .chain(others.into_iter().flatten())
    }

    /// In the cache. NVRTC's version is left out, so that a hit needs no NVRTC.
    pub(crate) fn file_name(&self) -> String {
        let (name, source) = self.source;
        let texts = HEADERS.into_iter().map(|(_, text)| text).chain([source]);
        let digest = digest(texts.chain(self.options.iter().map(String::as_str)));
        format!("{}-{}-{digest}.cubin", name.trim_end_matches(".cu"), self.capability)
    }

    fn new(source: Source, capability: ComputeCapability, definitions: &[String]) -> Self {
        // Line information costs no speed. It gives profilers the source, and keeps the PTX in the cubin.
        let common = ["-std=c++17", "-lineinfo", "--ptxas-options=-v"].map(String::from);
        Self { source, capability, options: [&common, definitions].concat() }
    }
}

fn define(gate: Gate) -> Vec<String> {
    match gate {
        Gate::Silu => Vec::new(),
        Gate::GeluTanh => vec!["-DGELU".into()],
    }
}

/// The definitions that `kernels/quantized.cuh` needs.
fn describe(weights: WeightFormat, activation: Dtype) -> [String; 3] {
    let format = match weights {
        WeightFormat::Dense => "Dense",
        WeightFormat::Int4 { .. } => "Int4",
        WeightFormat::Int8 => "Int8",
    };
    let group = weights.group().unwrap_or(1);
    [format!("-DACTIVATION={}", name(activation)), format!("-DWEIGHTS={format}"), format!("-DWEIGHT_GROUP={group}")]
}

/// What the kernels call the format that values of `dtype` are multiplied in.
fn name(dtype: Dtype) -> &'static str {
    if dtype == Dtype::Bf16 { "Bf16" } else { "F16" }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {}", self.source.0, self.capability)
    }
}
