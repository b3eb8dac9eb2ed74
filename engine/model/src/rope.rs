//! The frequencies of rotary position embeddings.

use std::f32::consts::TAU;
use std::num::NonZeroUsize;
use std::ops::Range;

use serde::Deserialize;

use crate::config::{Config, ConfigError};
use crate::{Model, Tokens};

/// A rotary embedding, with its scaling applied. A value in a head's first half is paired with its like in the second.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The radians that each pair turns by, for each position. A pair that has 0 is left as it is, with no gain.
    pub frequencies: Vec<f32>,
    /// What the cosines and sines are multiplied by. All of a model's have the same.
    pub gain: f32,
    /// The pairs that turn, which come first.
    turning: usize,
}

impl Rope {
    pub(crate) const USUAL_THETA: f32 = 10_000.0;

    /// In `f32` as in transformers: at long positions the rounding shows.
    pub(crate) fn plain(dim: usize, theta: f32) -> Self {
        let frequencies = (0..dim).step_by(2).map(|index| theta.powf(index as f32 / dim as f32).recip()).collect();
        Self { frequencies, gain: 1.0, turning: dim / 2 }
    }

    /// The order to load the outputs of some heads in. Where only the start of a head turns, a checkpoint pairs values
    /// within that. Queries and keys that are reordered alike give the same scores, and the kernels need no second form.
    pub(crate) fn paired(&self, outputs: &Range<usize>) -> Vec<Range<usize>> {
        let (half, turning) = (self.frequencies.len(), self.turning);
        if turning == half {
            return vec![outputs.clone()];
        }
        let runs = [0..turning, 2 * turning..half + turning, turning..2 * turning, half + turning..2 * half];
        outputs
            .clone()
            .step_by(2 * half)
            .flat_map(|head| runs.clone().map(|run| head + run.start..head + run.end))
            .collect()
    }
}

/// Qwen's way past the context that it was trained to. It is not implemented, so the context ends there.
#[derive(Deserialize)]
struct DualChunk {
    original_max_position_embeddings: Option<NonZeroUsize>,
    chunk_size: Option<NonZeroUsize>,
}

/// `rope_parameters`, or `rope_scaling` as it used to be called.
#[derive(Clone, Default, Deserialize, PartialEq)]
pub(crate) struct Parameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f64>,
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
    short_factor: Option<Vec<f32>>,
    full_attention: Option<Box<Parameters>>,
    sliding_attention: Option<Box<Parameters>>,
    #[serde(skip)]
    chunk: Option<Tokens>,
}

fn head_dim(model: &Model) -> usize {
    model.attentions().next().map_or(0, |attention| attention.heads.head_dim)
}

fn gain(weight: f32, factor: f32) -> f32 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

fn positive(name: &str, value: Option<f32>) -> Result<f32, ConfigError> {
    let value = value.filter(|value| value.is_finite() && *value > 0.0);
    value.ok_or_else(|| ConfigError::Invalid(format!("the rotary embedding needs {name}, as a number above 0")))
}

impl Parameters {
    /// Those of a model that has one rotary embedding.
    pub(crate) fn of_model(config: &mut Config) -> Result<Self, ConfigError> {
        let given = Self::older(config)?.or(config.peek("rope_parameters")?).unwrap_or_default();
        if given.full_attention.is_some() {
            return Err(ConfigError::Unsupported("rope_parameters for each type of layer are not supported".into()));
        }
        let given = given.filled(config, "rope_theta")?;
        // It decides the order of some rows, and so whether they can be quantised.
        given.partial_rotary_factor.inspect(|&factor| config.kept.set("partial_rotary_factor", factor.into()));
        Ok(given)
    }

    /// Those of the layers that see everything, and of those that have a window.
    pub(crate) fn by_layer_type(config: &Config) -> Result<[Self; 2], ConfigError> {
        let Self { full_attention, sliding_attention, .. } = config.peek("rope_parameters")?.unwrap_or_default();
        let [full, sliding] = [full_attention, sliding_attention].map(|it| *it.unwrap_or_default());
        let rope_theta = full.rope_theta;
        let full = Self::older(config)?.map_or(full, |older| Self { rope_theta, ..older });
        Ok([full.filled(config, "rope_theta")?, sliding.filled(config, "rope_local_base_freq")?])
    }

    fn older(config: &Config) -> Result<Option<Self>, ConfigError> {
        Ok(config.peek("rope_scaling")?.filter(|older| *older != Self::default()))
    }

    /// With what older configs have beside it.
    fn filled(self, config: &Config, theta_key: &str) -> Result<Self, ConfigError> {
        let chunks: Option<DualChunk> = config.peek("dual_chunk_attention_config")?;
        let trained = config.peek("original_max_position_embeddings")?;
        Ok(Self {
            rope_theta: self.rope_theta.or(config.peek(theta_key)?),
            partial_rotary_factor: self.partial_rotary_factor.or(config.peek("partial_rotary_factor")?),
            original_max_position_embeddings: trained.or(self.original_max_position_embeddings),
            chunk: chunks
                .and_then(|it| it.original_max_position_embeddings.or(it.chunk_size))
                .map(|it| Tokens(it.get())),
            ..self
        })
    }

    /// For a family in whose configs the type `alias` stands for `meant`.
    pub(crate) fn with_alias(self, alias: &str, meant: &str) -> Self {
        let rope_type = self.rope_type.clone().or(self.old_type.clone());
        Self { rope_type: rope_type.map(|given| if given == alias { meant.into() } else { given }), ..self }
    }

    pub(crate) fn is_partial(&self) -> bool {
        self.partial_rotary_factor.is_some_and(|factor| factor != 1.0)
    }

    /// Makes this the model's first rotary embedding, which also settles its context.
    pub(crate) fn give_to(&self, model: &mut Model) -> Result<(), ConfigError> {
        let (rope, longest) = self.rope(head_dim(model), model)?;
        (model.ropes, model.max_positions) = (vec![rope], self.chunk.map_or(longest, |chunk| longest.min(chunk)));
        Ok(())
    }

    /// A further rotary embedding for the model.
    pub(crate) fn beside(&self, model: &Model) -> Result<Rope, ConfigError> {
        let (rope, first) = (self.rope(head_dim(model), model)?.0, &model.ropes[0]);
        let is_alike = rope.gain == first.gain && [&rope, first].iter().all(|it| it.turning == it.frequencies.len());
        let problem = "rotary embeddings for each type of layer are supported only over whole heads, and with one gain";
        is_alike.then_some(rope).ok_or(ConfigError::Unsupported(problem.into()))
    }

    /// The embedding for heads of `head_dim`, in a model that has other heads too.
    pub(crate) fn plain_for(&self, head_dim: usize, model: &Model) -> Result<Rope, ConfigError> {
        let rope = self.rope(head_dim, model)?.0;
        let problem = "rotary embeddings for each type of layer are supported only over whole heads, and with no gain";
        (rope.gain == 1.0 && 2 * rope.turning == head_dim)
            .then_some(rope)
            .ok_or(ConfigError::Unsupported(problem.into()))
    }

    /// What YaRN multiplies all of a query and all of a key by, in a model that turns only a part of them.
    pub(crate) fn gain_of_all_dimensions(&self) -> f32 {
        let is_scaled = self.rope_type.as_deref().or(self.old_type.as_deref()).is_some_and(|name| name != "default");
        self.mscale_all_dim.zip(self.factor).filter(|_| is_scaled).map_or(1.0, |(weight, factor)| gain(weight, factor))
    }

    /// The embedding, and the longest context that it is for.
    fn rope(&self, head_dim: usize, model: &Model) -> Result<(Rope, Tokens), ConfigError> {
        let dim = (head_dim as f64 * self.partial_rotary_factor.unwrap_or(1.0)) as usize;
        if !(2..=head_dim).contains(&dim) || !dim.is_multiple_of(2) {
            return Err(ConfigError::Invalid(format!(
                "partial_rotary_factor turns {dim} of a head's {head_dim} values"
            )));
        }
        let theta = positive("rope_theta", self.rope_theta.or(Some(Rope::USUAL_THETA)))?;
        // That one has the frequencies of a whole head, and leaves out the slow ones.
        let is_proportional = self.rope_type.as_deref() == Some("proportional");
        let mut rope = Rope::plain(if is_proportional { head_dim } else { dim }, theta);
        rope.frequencies.truncate(dim / 2);
        let longest = self.scale(&mut rope, theta, model.max_positions)?;
        rope.frequencies.resize(head_dim / 2, 0.0);
        Ok((rope, longest))
    }

    fn scale(&self, rope: &mut Rope, theta: f32, longest: Tokens) -> Result<Tokens, ConfigError> {
        let trained = self.original_max_position_embeddings.or(Some(longest.0 as f32));
        let trained = || positive("original_max_position_embeddings", trained);
        let (dim, frequencies) = (2 * rope.turning, rope.frequencies.iter_mut());
        // Pairs that turn often within the trained context are kept, slow ones are slowed, the rest blended.
        let blend = |frequency: &mut f32, factor: f32, kept: f32| {
            let kept = kept.clamp(0.0, 1.0);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        };

        match self.rope_type.as_deref().or(self.old_type.as_deref()).unwrap_or("default") {
            "default" => {}
            "proportional" => {
                let factor = positive("factor", self.factor.or(Some(1.0)))?;
                frequencies.for_each(|frequency| *frequency /= factor);
            }
            "linear" => {
                let factor = positive("factor", self.factor)?;
                frequencies.for_each(|frequency| *frequency /= factor);
            }
            "llama3" => {
                let (factor, trained) = (positive("factor", self.factor)?, trained()?);
                let low = positive("low_freq_factor", self.low_freq_factor)?;
                let high = positive("high_freq_factor", self.high_freq_factor)?;
                frequencies.for_each(|it| blend(it, factor, (trained * *it / TAU - low) / (high - low)));
            }
            "yarn" => {
                let trained = trained()?;
                let factor = positive("factor", self.factor.or(Some(longest.0 as f32 / trained)))?;
                let pair_that_turns = |name, turns: Option<f32>, default| {
                    let turns = positive(name, turns.filter(|turns| *turns != 0.0).or(Some(default)))?;
                    let radians = f64::from(turns) * std::f64::consts::TAU;
                    Ok::<_, ConfigError>(dim as f64 / 2.0 * (f64::from(trained) / radians).log(theta.into()))
                };
                let mut fast = pair_that_turns("beta_fast", self.beta_fast, 32.0)?;
                let mut slow = pair_that_turns("beta_slow", self.beta_slow, 1.0)?;
                if self.truncate != Some(false) {
                    (fast, slow) = (fast.floor(), slow.ceil());
                }
                let (fast, slow) = (fast.max(0.0) as f32, slow.min(dim as f64 - 1.0) as f32);
                let ramp = if slow == fast { 0.001 } else { slow - fast };
                frequencies.enumerate().for_each(|(pair, it)| blend(it, factor, 1.0 - (pair as f32 - fast) / ramp));
                let gain = self.yarn_gain(factor) * positive("attn_factor", self.attn_factor.or(Some(1.0)))?;
                rope.gain = positive("attention_factor", self.attention_factor.or(Some(gain)))?;
                // Qwen's instructions add the scaling, and leave `max_position_embeddings` as it was.
                return Ok(longest.max(Tokens((trained * factor) as usize)));
            }
            // Past the trained context every position, the early ones too, takes other factors. So the context ends there.
            "longrope" | "su" => {
                let (trained, factors) = (trained()?, self.short_factor.as_deref().unwrap_or_default());
                for (pair, frequency) in frequencies.enumerate() {
                    *frequency /= positive("a short_factor for each pair", factors.get(pair).copied())?;
                }
                let factor = self.factor.unwrap_or(longest.0 as f32 / trained).max(1.0);
                let gain = (1.0 + factor.ln() / trained.ln()).sqrt();
                rope.gain = positive("attention_factor", self.attention_factor.or(Some(gain)))?;
                return Ok(longest.min(Tokens(trained.ceil() as usize)));
            }
            other => {
                let known = "only linear, proportional, llama3, yarn and longrope are";
                return Err(ConfigError::Unsupported(format!("rope type {other:?} is not supported: {known}")));
            }
        }
        Ok(longest)
    }

    fn yarn_gain(&self, factor: f32) -> f32 {
        match (self.mscale, self.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own, factor) / gain(all, factor),
            _ => gain(1.0, factor),
        }
    }
}
