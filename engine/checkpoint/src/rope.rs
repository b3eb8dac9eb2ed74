//! The frequencies of rotary position embeddings.

use std::f32::consts::TAU;
use std::num::NonZeroUsize;
use std::path::Path;

use plimsoll_plan::{ModelShape, Tokens};
use plimsoll_protocol::Failure;
use serde::Deserialize;
use serde_json::Value;

use crate::files::{invalid, parse, unsupported};

/// A rotary embedding, with its scaling applied.
pub(crate) struct Rope {
    pub frequencies: Vec<f32>,
    pub gain: f32,
    pub max_positions: Tokens,
}

#[derive(Deserialize)]
struct Outer {
    rope_theta: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    rope_scaling: Option<Parameters>,
    rope_parameters: Option<Parameters>,
    dual_chunk_attention_config: Option<DualChunk>,
}

/// Qwen's way past the context that it was trained to. It is not implemented, so the context ends there.
#[derive(Deserialize)]
struct DualChunk {
    original_max_position_embeddings: Option<NonZeroUsize>,
    chunk_size: Option<NonZeroUsize>,
}

/// `rope_parameters`, or `rope_scaling` as it used to be called.
#[derive(Default, Deserialize, PartialEq)]
struct Parameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    attention_factor: Option<f32>,
    /// vLLM's key. It multiplies the usual gain, where `attention_factor` replaces it.
    attn_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    full_attention: Option<Value>,
}

impl Rope {
    /// That of the `config` at `path`. In `f32` as in transformers: at long positions the rounding shows.
    pub(crate) fn of(config: &Value, shape: &ModelShape, path: &Path) -> Result<Self, Failure> {
        let outer: Outer = parse(config, path)?;
        let older = outer.rope_scaling.filter(|older| *older != Parameters::default());
        let given = older.or(outer.rope_parameters).unwrap_or_default();
        if given.partial_rotary_factor.is_some_and(|factor| factor != 1.0) {
            return Err(unsupported(path, "partial_rotary_factor is not supported"));
        }
        if given.full_attention.is_some() {
            return Err(unsupported(path, "rope_parameters for each type of layer are not supported"));
        }
        let positive = |name: &str, value: Option<f32>| {
            let value = value.filter(|value| value.is_finite() && *value > 0.0);
            value.ok_or_else(|| invalid(path, format!("the rotary embedding needs {name}, as a number above 0")))
        };
        let theta = positive("rope_theta", given.rope_theta.or(outer.rope_theta).or(Some(10_000.0)))?;
        let (dim, longest) = (shape.head_dim, shape.max_positions.0 as f32);
        let plain = (0..dim).step_by(2).map(|index| theta.powf(index as f32 / dim as f32).recip());
        let trained = outer.original_max_position_embeddings.or(given.original_max_position_embeddings);
        let trained = || positive("original_max_position_embeddings", trained.or(Some(longest)));
        let chunk =
            outer.dual_chunk_attention_config.and_then(|it| it.original_max_position_embeddings.or(it.chunk_size));
        let within_chunk = |positions: Tokens| chunk.map_or(positions, |chunk| positions.min(Tokens(chunk.get())));
        let with = |frequencies| Self { frequencies, gain: 1.0, max_positions: within_chunk(shape.max_positions) };
        // Pairs that turn often within the trained context are kept, slow ones are slowed, the rest blended.
        let blend = |frequency: f32, factor: f32, kept: f32| {
            let kept = kept.clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        };

        match given.rope_type.as_deref().or(given.old_type.as_deref()).unwrap_or("default") {
            "default" => Ok(with(plain.collect())),
            "linear" => {
                let factor = positive("factor", given.factor)?;
                Ok(with(plain.map(|frequency| frequency / factor).collect()))
            }
            "llama3" => {
                let (factor, trained) = (positive("factor", given.factor)?, trained()?);
                let low = positive("low_freq_factor", given.low_freq_factor)?;
                let high = positive("high_freq_factor", given.high_freq_factor)?;
                let scale = |frequency| blend(frequency, factor, (trained * frequency / TAU - low) / (high - low));
                Ok(with(plain.map(scale).collect()))
            }
            "yarn" => {
                let trained = trained()?;
                let factor = positive("factor", given.factor.or(Some(longest / trained)))?;
                let pair_that_turns = |name, turns: Option<f32>, default| {
                    let turns = positive(name, turns.filter(|turns| *turns != 0.0).or(Some(default)))?;
                    let radians = f64::from(turns) * std::f64::consts::TAU;
                    Ok::<_, Failure>(dim as f64 / 2.0 * (f64::from(trained) / radians).log(theta.into()))
                };
                let mut fast = pair_that_turns("beta_fast", given.beta_fast, 32.0)?;
                let mut slow = pair_that_turns("beta_slow", given.beta_slow, 1.0)?;
                if given.truncate != Some(false) {
                    (fast, slow) = (fast.floor(), slow.ceil());
                }
                let (fast, slow) = (fast.max(0.0) as f32, slow.min(dim as f64 - 1.0) as f32);
                let ramp = if slow == fast { 0.001 } else { slow - fast };
                let scale = |(pair, frequency)| blend(frequency, factor, 1.0 - (pair as f32 - fast) / ramp);
                let gain = given.yarn_gain(factor) * positive("attn_factor", given.attn_factor.or(Some(1.0)))?;
                Ok(Self {
                    frequencies: plain.enumerate().map(scale).collect(),
                    gain: positive("attention_factor", given.attention_factor.or(Some(gain)))?,
                    // Qwen's instructions add the scaling, and leave `max_position_embeddings` as it was.
                    max_positions: within_chunk(shape.max_positions.max(Tokens((trained * factor) as usize))),
                })
            }
            other => Err(unsupported(
                path,
                format!("rope type {other:?} is not supported: only linear, llama3 and yarn are"),
            )),
        }
    }
}

impl Parameters {
    fn yarn_gain(&self, factor: f32) -> f32 {
        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        match (self.mscale, self.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
            _ => gain(1.0),
        }
    }
}
