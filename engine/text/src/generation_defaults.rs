//! How a model's makers want it sampled, from `generation_config.json`.

use std::path::Path;

use plimsoll_plan::Tokens;
use plimsoll_protocol::{Failure, Penalties, Sampling};
use serde::Deserialize;

use plimsoll_checkpoint::files::{GENERATION_CONFIG, invalid, read_json};

/// What a request gets for the parameters that it leaves out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GenerationDefaults {
    /// But for the seed.
    pub sampling: Sampling,
    /// The most output for a chat that sets no limit.
    pub max_tokens: Option<Tokens>,
}

/// The fields that vLLM reads. Like vLLM, we do not read `do_sample`.
#[derive(Default, Deserialize)]
struct Given {
    temperature: Option<f32>,
    top_k: Option<f64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    max_new_tokens: Option<f64>,
}

impl GenerationDefaults {
    /// Reads those of the checkpoint in `folder`.
    pub fn read(folder: &Path) -> Result<Self, Failure> {
        let path = folder.join(GENERATION_CONFIG);
        let defaults = Self::from(read_json::<Given>(&path)?.unwrap_or_default());
        defaults.sampling.check().map(|()| defaults).map_err(|refusal| invalid(&path, refusal))
    }
}

impl From<Given> for GenerationDefaults {
    fn from(given: Given) -> Self {
        let sampling = Sampling {
            penalties: Penalties { repetition: given.repetition_penalty.unwrap_or(1.0), ..Penalties::NONE },
            temperature: given.temperature.unwrap_or(1.0),
            // The cast makes -1, which also means "all", into 0.
            top_k: given.top_k.unwrap_or(0.0) as u32,
            top_p: given.top_p.unwrap_or(1.0),
            min_p: given.min_p.unwrap_or(0.0),
            ..Sampling::GREEDY
        };
        let max_tokens = given.max_new_tokens.filter(|&tokens| tokens >= 1.0).map(|tokens| Tokens(tokens as usize));
        Self { sampling, max_tokens }
    }
}

impl Default for GenerationDefaults {
    fn default() -> Self {
        Given::default().into()
    }
}
