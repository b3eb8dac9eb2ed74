//! How a token is sampled from the logits.

use serde::{Deserialize, Serialize};

use crate::Refusal;

/// How to choose each token. The settings apply in this order: penalties, temperature, top-k, top-p, min-p.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Makes tokens that have come before less likely.
    pub penalties: Penalties,
    /// Divides the logits. 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens that have this share of the probability.
    pub top_p: f32,
    /// Keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    /// With a token's position, this alone decides the random number that samples it.
    pub seed: u64,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self =
        Self { penalties: Penalties::NONE, temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// Whether it always takes the likeliest token. Dividing by a tiny temperature would only lose precision.
    pub fn is_greedy(&self) -> bool {
        self.temperature < 1e-5 || self.top_k == 1
    }

    /// Refuses values that mean nothing.
    pub fn check(&self) -> Result<(), Refusal> {
        let Penalties { repetition, frequency, presence } = self.penalties;
        for (name, given, is_valid, range) in [
            ("repetition_penalty", repetition, (0.01..=100.0).contains(&repetition), "from 0.01 to 100"),
            ("frequency_penalty", frequency, (-2.0..=2.0).contains(&frequency), "from -2 to 2"),
            ("presence_penalty", presence, (-2.0..=2.0).contains(&presence), "from -2 to 2"),
            ("temperature", self.temperature, (0.0..f32::INFINITY).contains(&self.temperature), "0 or more"),
            ("top_p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1"),
            ("min_p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1"),
        ] {
            if !is_valid {
                return Err(Refusal::invalid(name, format!("{name} is {given}, but must be {range}")));
            }
        }
        Ok(())
    }
}

/// What is taken from the logits of tokens that have come before, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Penalties {
    /// Divides a positive logit and multiplies a negative one, for each token that is in the prompt or the output.
    pub repetition: f32,
    /// Is subtracted once for each time that the token is in the output.
    pub frequency: f32,
    /// Is subtracted if the token is in the output.
    pub presence: f32,
}

impl Penalties {
    /// No change.
    pub const NONE: Self = Self { repetition: 1.0, frequency: 0.0, presence: 0.0 };
}
