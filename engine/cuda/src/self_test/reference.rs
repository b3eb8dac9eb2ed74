//! The arithmetic of a decoder in `f64`, the plain way.

use plimsoll_model::{Gate, Routing};
use plimsoll_protocol::{Penalties, Sampling, TokenId};

pub(crate) fn dot(one: &[f64], other: &[f64]) -> f64 {
    one.iter().zip(other).map(|(a, b)| a * b).sum()
}

pub(crate) fn add(one: &[f64], other: &[f64]) -> Vec<f64> {
    one.iter().zip(other).map(|(a, b)| a + b).collect()
}

pub(crate) fn rms_norm(input: &[f64], scales: &[f64], epsilon: f32) -> Vec<f64> {
    let root = (dot(input, input) / input.len() as f64 + f64::from(epsilon)).sqrt();
    input.iter().zip(scales).map(|(value, scale)| value / root * scale).collect()
}

pub(crate) fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

pub(crate) fn activated(activation: plimsoll_model::Activation, x: f64) -> f64 {
    use plimsoll_model::Activation::*;
    match activation {
        Identity => x,
        Relu => x.max(0.0),
        Tanh => x.tanh(),
        Gelu => {
            // The series of the normal distribution's integral, which has no term that cancels another.
            let clamped = x.clamp(-8.0, 8.0);
            let terms = (1..200).scan(clamped, |term, n| {
                Some(std::mem::replace(term, *term * clamped * clamped / f64::from(2 * n + 1)))
            });
            x * (0.5 + terms.sum::<f64>() * (-clamped * clamped / 2.0).exp() / std::f64::consts::TAU.sqrt())
        }
        GeluTanh => gated(Gate::GeluTanh, &[x], &[1.0])[0],
    }
}

pub(crate) fn gated(activation: Gate, gate: &[f64], up: &[f64]) -> Vec<f64> {
    let activate = |(&x, &up): (&f64, &f64)| match activation {
        Gate::Silu => x * sigmoid(x) * up,
        Gate::ClampedSwiglu => x.min(7.0) * sigmoid(1.702 * x.min(7.0)) * (up.clamp(-7.0, 7.0) + 1.0),
        Gate::Relu2 => x.max(0.0).powi(2),
        Gate::GeluTanh => {
            up * x / 2.0 * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    };
    gate.iter().zip(up).map(activate).collect()
}

/// The experts that a row goes to, best first, and their weights.
pub(crate) fn route(logits: &[f64], top_k: usize, routing: &Routing<Vec<f64>>) -> (Vec<usize>, Vec<f64>) {
    let plus =
        |values: &[f64], biases: &Option<Vec<f64>>| biases.as_ref().map_or(values.to_vec(), |it| add(values, it));
    let logits = plus(logits, &routing.logit_bias);
    let scores: Vec<f64> = match routing.is_sigmoid {
        true => logits.iter().copied().map(sigmoid).collect(),
        false => log_softmax(&logits).into_iter().map(f64::exp).collect(),
    };
    let (choices, size) = (plus(&scores, &routing.choice_bias), scores.len() / routing.groups.0);
    let best_two = choices.chunks(size).map(|own| ranking(own).into_iter().take(2).map(|at| own[at]).sum());
    let open = &ranking(&best_two.collect::<Vec<f64>>())[..routing.groups.1];
    let chosen: Vec<usize> =
        ranking(&choices).into_iter().filter(|expert| open.contains(&(expert / size))).take(top_k).collect();
    let total = if routing.renormalizes { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
    let own = |expert: usize| f64::from(routing.scale) * routing.expert_scales.as_ref().map_or(1.0, |it| it[expert]);
    let weights = chosen.iter().map(|&expert| scores[expert] / total * own(expert)).collect();
    (chosen, weights)
}

/// Turns `values` in pairs of neighbours, at angles that are rounded to `f32`.
pub(crate) fn rotate_neighbours(values: &[f64], position: usize, frequencies: &[f32]) -> Vec<f64> {
    let pairs = values.chunks(2).zip(frequencies);
    pairs.flat_map(|(pair, &frequency)| rotate(pair, position, &[frequency])).collect()
}

/// Turns each of `heads`. The angles are rounded to `f32`, as they are in training.
pub(crate) fn rotate(heads: &[f64], position: usize, frequencies: &[f32]) -> Vec<f64> {
    let half = frequencies.len();
    let turn = |index: usize| {
        let (sine, cosine) = f64::from(position as f32 * frequencies[index % half]).sin_cos();
        let partner = if index % (2 * half) < half { -heads[index + half] } else { heads[index - half] };
        heads[index] * cosine + partner * sine
    };
    (0..heads.len()).map(turn).collect()
}

pub(crate) fn log_softmax(logits: &[f64]) -> Vec<f64> {
    let most = logits.iter().copied().fold(f64::MIN, f64::max);
    let log_sum = logits.iter().map(|logit| (logit - most).exp()).sum::<f64>().ln();
    logits.iter().map(|logit| logit - most - log_sum).collect()
}

/// The attention of one row's `queries` to the `keys` and `values` of each position so far.
pub(crate) fn attend(
    queries: &[f64],
    keys: &[Vec<f64>],
    values: &[Vec<f64>],
    head_dim: usize,
    sinks: &[f64],
) -> Vec<f64> {
    let group = queries.len() / keys[0].len();
    let attend_head = |(head, query): (usize, &[f64])| {
        let start = head / group * head_dim;
        let scores = keys.iter().map(|key| dot(query, &key[start..]) / (head_dim as f64).sqrt());
        let scores: Vec<f64> = scores.chain(sinks.get(head).copied()).collect();
        let weights: Vec<f64> = log_softmax(&scores).into_iter().map(f64::exp).collect();
        (start..start + head_dim).map(move |dim| weights.iter().zip(values).map(|(w, value)| w * value[dim]).sum())
    };
    queries.chunks(head_dim).enumerate().flat_map(attend_head).collect()
}

pub(crate) fn penalise(logits: &[f64], penalties: Penalties, history: &[TokenId], prompt_length: usize) -> Vec<f64> {
    let [repetition, frequency, presence] =
        [penalties.repetition, penalties.frequency, penalties.presence].map(f64::from);
    let mut penalised = logits.to_vec();
    for &token in history {
        let count = history[prompt_length..].iter().filter(|&&other| other == token).count() as f64;
        let logit = logits[token as usize];
        let repeated = if logit > 0.0 { logit / repetition } else { logit * repetition };
        penalised[token as usize] = repeated - frequency * count - presence * count.min(1.0);
    }
    penalised
}

/// The tokens, likeliest first, and the lower id first among equals.
pub(crate) fn ranking(logits: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).expect("no logit is NaN"));
    order
}

/// Each token's chance of being sampled, by sorting.
pub(crate) fn distribution(logits: &[f64], sampling: &Sampling) -> Vec<f64> {
    let mut kept = ranking(logits);
    let best = kept[0];
    if sampling.temperature < 1e-5 || sampling.top_k == 1 {
        return (0..logits.len()).map(|token| f64::from(token == best)).collect();
    }
    let weight = |token: &usize| ((logits[*token] - logits[best]) / f64::from(sampling.temperature)).exp();
    let keep_with_ties = |kept: &mut Vec<usize>, count: usize| {
        let floor = logits[kept[count.min(kept.len()) - 1]];
        kept.retain(|&token| logits[token] >= floor);
    };
    keep_with_ties(&mut kept, if sampling.top_k == 0 { usize::MAX } else { sampling.top_k as usize });
    let mut missing = f64::from(sampling.top_p) * kept.iter().map(weight).sum::<f64>();
    let too_few = kept.iter().take_while(|token| {
        missing -= weight(token);
        missing > 0.0
    });
    let enough = too_few.count() + 1;
    keep_with_ties(&mut kept, enough);
    kept.retain(|token| weight(token) >= f64::from(sampling.min_p));

    let (total, mut chances) = (kept.iter().map(weight).sum::<f64>(), vec![0.0; logits.len()]);
    kept.iter().for_each(|token| chances[*token] = weight(token) / total);
    chances
}

/// Whether `token` is the one at `uniform` of the way through `chances`, give or take `slack`.
pub(crate) fn is_sampled(chances: &[f64], uniform: f64, token: usize, slack: f64) -> bool {
    let before: f64 = chances[..token].iter().sum();
    chances[token] > 0.0 && (before - slack..before + chances[token] + slack).contains(&uniform)
}
