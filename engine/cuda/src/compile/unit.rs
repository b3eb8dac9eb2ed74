//! The kernels' source, and how it is specialised for a model and a card.

use std::fmt;

use plimsoll_model::{Gate, Heads, LinearHeads, LinearRule, Op, Program, WeightFormat};
use plimsoll_plan::{ComputeCapability, Dtype, Quantization, is_wide};

use super::cache::digest;
use crate::gemm::{Tiling, header_inputs, tiled_formats};
use crate::step::attention::wgmma_prefill_shared_bytes;

/// A file's name and text.
pub(crate) type Source = (&'static str, &'static str);

macro_rules! source {
    ($name:literal) => {
        ($name, include_str!(concat!("../../kernels/", $name)))
    };
}

pub(crate) const HEADERS: [Source; 17] = [
    source!("activation.cuh"),
    source!("cache.cuh"),
    source!("copy.cuh"),
    source!("dependent.cuh"),
    source!("fragments.cuh"),
    source!("linear.cuh"),
    source!("numbers.cuh"),
    source!("partials.cuh"),
    source!("quantized.cuh"),
    source!("reduce.cuh"),
    source!("rope.cuh"),
    source!("routes.cuh"),
    source!("softmax.cuh"),
    source!("stage.cuh"),
    source!("step.cuh"),
    source!("w8a8.cuh"),
    source!("wgmma.cuh"),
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
    /// The kernels between the GEMMs. Each unit takes only the definitions that it uses, so that models share what they can.
    pub(crate) fn pointwise(program: &Program, activation: Dtype, capability: ComputeCapability) -> Self {
        let own = [
            format!("-DACTIVATION={}", name(activation)),
            format!("-DROTATION_DIM={}", program.rotation_width().max(2)),
        ];
        Self::new(source!("pointwise.cu"), capability, &[&own[..], &define(program.gate)].concat())
    }

    pub(crate) fn sampler(capability: ComputeCapability) -> Self {
        Self::new(source!("sampler.cu"), capability, &[])
    }

    pub(crate) fn checksum(capability: ComputeCapability) -> Self {
        Self::new(source!("checksum.cu"), capability, &[])
    }

    /// What writes to the cache comes first, and what decodes last.
    pub(crate) fn attention(
        program: &Program,
        heads: Heads,
        formats: Formats,
        capability: ComputeCapability,
    ) -> Vec<Self> {
        let cache = [
            format!("-DACTIVATION={}", name(formats.activation)),
            format!("-DCACHED={}", name(formats.cached)),
            format!("-DFP8={}", u8::from(formats.cached == Dtype::Fp8)),
            format!("-DHEAD_DIM={}", heads.head_dim),
            format!("-DROTATION_DIM={}", program.rotation_width()),
        ];
        let own = [format!("-DGROUP={}", heads.group()), format!("-DENCODER={}", u8::from(program.is_encoder()))];
        let (attention, latent) = ([&cache[..], &own].concat(), program.cache.latent);
        if program.is_encoder() {
            return vec![Self::new(source!("prefill.cu"), capability, &attention)];
        }
        let wide =
            [format!("-DVALUE_DIM={}", latent.unwrap_or(heads.head_dim)), format!("-DLATENT={}", latent.iter().len())];
        let own = match is_wide(&program.cache, heads) {
            true => vec![Self::new(source!("wide.cu"), capability, &[&attention[..], &wide].concat())],
            false => {
                let [prefill, decode] =
                    [source!("prefill.cu"), source!("decode.cu")].map(|it| Self::new(it, capability, &attention));
                let wgmma = wgmma_prefill_shared_bytes(heads.head_dim, capability).map(|bytes| {
                    let own = [&attention[..], &[format!("-DSHARED_BYTES={bytes}")]].concat();
                    Self::new(source!("prefill_wgmma.cu"), capability, &own)
                });
                [prefill].into_iter().chain(wgmma).chain([decode]).collect()
            }
        };
        latent.is_none().then(|| Self::new(source!("rope.cu"), capability, &cache)).into_iter().chain(own).collect()
    }

    /// What routes rows to experts and adds their outputs up, if there are any.
    pub(crate) fn experts(program: &Program, activation: Dtype, capability: ComputeCapability) -> Option<Self> {
        program.experts().next().map(|_| Self::plain(source!("experts.cu"), activation, capability))
    }

    /// An encoder's attention, and its kernels between the GEMMs.
    pub(crate) fn encoder(program: &Program, activation: Dtype, capability: ComputeCapability) -> Option<[Self; 2]> {
        let formats = Formats { activation, cached: activation, quantize: None };
        let attention =
            program.is_encoder().then(|| Self::attention(program, program.cache.heads[0], formats, capability));
        Some([attention?.pop()?, Self::plain(source!("encoder.cu"), activation, capability)])
    }

    /// What pools, if the model does.
    pub(crate) fn pool(program: &Program, activation: Dtype, capability: ComputeCapability) -> Option<Self> {
        program.pool().map(|_| Self::plain(source!("pool.cu"), activation, capability))
    }

    /// What applies LoRA adapters, if the model takes them.
    pub(crate) fn lora(program: &Program, activation: Dtype, capability: ComputeCapability) -> Option<Self> {
        program.adapted.terms.first().map(|_| Self::plain(source!("lora.cu"), activation, capability))
    }

    /// The small kernels that only some models have, if this one has any.
    pub(crate) fn rows(program: &Program, activation: Dtype, capability: ComputeCapability) -> Option<Self> {
        let is_own =
            |op: &Op| matches!(op, Op::Gate(_) | Op::GroupNorm(_) | Op::EmbedLayers { .. } | Op::ProjectHeads(_));
        let is_needed = program.logit_cap().is_some() || program.ops().any(is_own);
        let own = [vec![format!("-DACTIVATION={}", name(activation))], define(program.gate)].concat();
        is_needed.then(|| Self::new(source!("rows.cu"), capability, &own))
    }

    /// Linear attention, if any layer has it: what prepares a prompt, and the recurrence.
    pub(crate) fn linear(program: &Program, activation: Dtype, capability: ComputeCapability) -> Option<[Self; 2]> {
        let LinearHeads { rule, key_dim, value_dim, taps, .. } = program.cache.state?.heads;
        let own = [
            format!("-DACTIVATION={}", name(activation)),
            format!("-DDELTA={}", u8::from(rule == LinearRule::GatedDelta)),
            format!("-DKEY_DIM={key_dim}"),
            format!("-DVALUE_DIM={value_dim}"),
            format!("-DTAPS={taps}"),
        ];
        Some([source!("linear_prepare.cu"), source!("linear.cu")].map(|it| Self::new(it, capability, &own)))
    }

    /// The GEMM in one tiling.
    pub(crate) fn gemm(tiling: Tiling, activation: Dtype, gate: Gate, capability: ComputeCapability) -> Self {
        let own = [
            format!("-DNAME={tiling}"),
            format!("-DGROUPED={}", u8::from(tiling.is_grouped)),
            format!("-DW8A8={}", u8::from(tiling.is_w8a8)),
            format!("-DWGMMA={}", u8::from(tiling.is_wgmma)),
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
        let (Formats { activation, quantize, .. }, gate) = (formats, program.gate);
        let attention =
            program.cache.distinct_heads().flat_map(move |heads| Self::attention(program, heads, formats, on));
        let gemms = Tiling::all(program, quantize, on).into_iter().map(move |it| Self::gemm(it, activation, gate, on));
        let unpacks =
            tiled_formats(program, quantize, false).into_iter().map(move |it| Self::unpack(it, activation, on));
        let optional = [Self::experts, Self::rows, Self::pool, Self::lora].map(|unit| unit(program, activation, on));
        let always = [Self::pointwise(program, activation, on), Self::sampler(on), Self::checksum(on)];
        let pairs =
            [Self::encoder, Self::linear].into_iter().filter_map(move |units| units(program, activation, on)).flatten();
        always.into_iter().chain(attention).chain(pairs).chain(gemms).chain(unpacks.chain(optional).flatten())
    }

    /// In the cache. NVRTC's version is left out, so that a hit needs no NVRTC.
    pub(crate) fn file_name(&self) -> String {
        let (name, source) = self.source;
        let texts = HEADERS.into_iter().map(|(_, text)| text).chain([source]);
        let digest = digest(texts.chain(self.options.iter().map(String::as_str)));
        format!("{}-{}-{digest}.cubin", name.trim_end_matches(".cu"), self.capability)
    }

    pub(crate) fn log_name(&self) -> String {
        self.file_name().replace(".cubin", ".log")
    }

    fn plain(source: Source, activation: Dtype, capability: ComputeCapability) -> Self {
        Self::new(source, capability, &[format!("-DACTIVATION={}", name(activation))])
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
        Gate::ClampedSwiglu => vec!["-DCLAMPED".into()],
        Gate::Relu2 => vec!["-DRELU2".into()],
    }
}

/// The definitions that `kernels/quantized.cuh` needs.
fn describe(weights: WeightFormat, activation: Dtype) -> [String; 3] {
    let format = match weights {
        WeightFormat::Dense => "Dense".into(),
        WeightFormat::Int4 { .. } => "Int4".into(),
        WeightFormat::Int8 => "Int8".into(),
        WeightFormat::Float(float) => format!("{float:?}"),
    };
    let group = header_inputs(weights).unwrap_or(1);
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
