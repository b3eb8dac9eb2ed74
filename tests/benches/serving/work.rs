//! What is raced, and the least time that the machine could take over it.

use std::fmt;

use plimsoll_cpu::Speed;
use plimsoll_model::{Ffn, Model};
use plimsoll_tests::models::{REAL_GRANITE_MOE as MOE, SMOLLM2, SMOLLM2_LARGE as LARGER};

use self::Format::*;
use self::Target::*;

pub const RACES: [Work; 13] = [
    Work { model: SMOLLM2, clients: 1, prompt: 8, output: 128, format: Half, target: OfFaster(1.3) },
    Work { model: SMOLLM2, clients: 1, prompt: 1024, output: 1, format: Half, target: OfFaster(1.1) },
    Work { model: SMOLLM2, clients: 1, prompt: 6000, output: 1, format: Half, target: OfFaster(1.3) },
    Work { model: SMOLLM2, clients: 16, prompt: 128, output: 64, format: Half, target: OfLlama(1.8) },
    Work { model: SMOLLM2, clients: 64, prompt: 32, output: 32, format: Half, target: OfFaster(1.25) },
    Work { model: SMOLLM2, clients: 1, prompt: 8, output: 128, format: Int8, target: OfLlama(1.3) },
    Work { model: LARGER, clients: 1, prompt: 8, output: 64, format: Half, target: OfFaster(1.1) },
    Work { model: LARGER, clients: 1, prompt: 1024, output: 1, format: Half, target: OfFaster(1.0) },
    Work { model: LARGER, clients: 16, prompt: 32, output: 32, format: Half, target: OfFaster(1.5) },
    Work { model: LARGER, clients: 1, prompt: 8, output: 64, format: Int4, target: OfLlama(1.1) },
    Work { model: LARGER, clients: 1, prompt: 1024, output: 1, format: Int4, target: OfLlama(1.2) },
    Work { model: MOE, clients: 1, prompt: 8, output: 64, format: Half, target: OfLlama(1.1) },
    Work { model: MOE, clients: 1, prompt: 1024, output: 1, format: Half, target: OfLlama(1.5) },
];

/// Some requests that arrive at once.
#[derive(Clone, Copy)]
pub struct Work {
    pub model: &'static str,
    pub clients: usize,
    pub prompt: usize,
    pub output: usize,
    pub format: Format,
    pub target: Target,
}

/// The rate that is aimed for, as a multiple of llama-server's or of the faster peer's.
#[derive(Clone, Copy)]
pub enum Target {
    OfLlama(f64),
    OfFaster(f64),
}

/// How the weights are kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Ours in bf16, and the peer's in f16, which is faster for it.
    Half,
    /// Ours in int8, and the peer's in Q8_0. Both take 8.5 bits a weight.
    Int8,
    /// Ours in AWQ with groups of 64, and the peer's in Q4_0. Both take 4.5 bits a weight, but our head has 16.
    Int4,
}

impl Work {
    fn is_prefill(&self) -> bool {
        self.output == 1
    }

    /// The tokens that its rate counts. The time is always that of the prompts and the answers together.
    pub fn counted_tokens(&self) -> f64 {
        (self.clients * if self.is_prefill() { self.prompt } else { self.output }) as f64
    }

    /// One pass for all the prompts, and one for each further token. A pass takes as long as the slower of reading the
    /// weights and the cache once, and multiplying in `f32` or in integers, whichever is faster.
    /// Nothing else takes any time.
    pub fn least_seconds(&self, model: &Model, speed: Speed) -> f64 {
        let (&Model { hidden, vocab, .. }, shape) = (model, model.program().cache.heads[0]);
        // Only a token's own experts count, which is exact for one stream. A prefill is bound by arithmetic.
        let intermediate = match model.layers[0].ffn.unwrap() {
            Ffn::Dense(mlp) => mlp.intermediate,
            Ffn::Experts(moe) => moe.top_k * moe.expert.intermediate,
        };
        let layers = model.layers.len();
        let (qkv, rest, head) =
            (hidden * shape.qkv_width(), hidden * (shape.query_width() + 3 * intermediate), hidden * vocab);
        let (bits, head_bits) = match self.format {
            Format::Half => (16.0, 16.0),
            Format::Int8 => (8.5, 8.5),
            Format::Int4 => (4.5, 16.0),
        };
        let weight_bytes = ((layers * (qkv + rest)) as f64 * bits + head as f64 * head_bits) / 8.0;
        let pass = |positions: std::ops::Range<usize>| {
            // Of the last layer, all but the last position need only their keys and values.
            let by_weights = positions.len() * (layers * qkv + (layers - 1) * rest) + rest + head;
            let seen = (layers - 1) * positions.clone().map(|position| position + 1).sum::<usize>() + positions.end;
            let each = (by_weights + 2 * shape.query_width() * seen) as f64 / speed.flops.max(speed.integer_operations);
            let cache_bytes = self.clients * positions.start * layers * 2 * shape.kv_width() * size_of::<u16>();
            (2.0 * self.clients as f64 * each).max((weight_bytes + cache_bytes as f64) / speed.bytes_per_second)
        };
        pass(0..self.prompt) + (self.prompt..self.prompt + self.output - 1).map(|at| pass(at..at + 1)).sum::<f64>()
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { clients, prompt, output, .. } = self;
        match clients {
            _ if self.is_prefill() => write!(f, "Prefill of {}", plimsoll_plan::Tokens(*prompt))?,
            1 => write!(f, "1 stream, {prompt} in, {output} out")?,
            _ => write!(f, "{clients} at once, {prompt} in, {output} out")?,
        }
        f.write_str(match self.format {
            Format::Half => "",
            Format::Int8 => ", in 8 bits",
            Format::Int4 => ", in 4 bits",
        })
    }
}
