//! A mixture of experts. Rows are grouped by expert, so each expert's weights are read once, and only if it is chosen.

use plimsoll_model::{Experts, Program, Routing, Value};
use plimsoll_plan::BufferKind;

use crate::arena::{Arena, Region};
use crate::kernels::pointwise::sigmoid;
use crate::kernels::{Output, pointwise};
use crate::model::{Machine, gater, normalizer};
use crate::parameters::Input;
use crate::simd::{Portable, Simd};

/// An expert, a row, the bits of the weight that the one has for the other, and a word that only a GPU uses.
type Route = [u32; 4];

pub(crate) struct ExpertScratch {
    routes: Region<u32>,
    hidden: Region<f32>,
    output: Region<f32>,
}

impl ExpertScratch {
    pub(crate) fn take(arena: &mut Arena) -> Self {
        use BufferKind::{ExpertHidden, ExpertOutput, Routes};
        Self { routes: arena.take(Routes), hidden: arena.take(ExpertHidden), output: arena.take(ExpertOutput) }
    }
}

impl<S: Simd> Machine<S> {
    /// A row's experts are added up in the order of their numbers, so its result is the same in any batch.
    pub(crate) fn run_experts(&mut self, program: &Program, experts: &Experts, rows: usize) {
        let Self { simd, pool, parameters, values, norm, .. } = self;
        let ExpertScratch { routes, hidden, output } = self.experts.as_mut().expect("the program has experts");
        let routes: &mut [Route] = &mut routes[0].as_chunks_mut().0[..rows * experts.top_k];
        let ([logits], routing) = (values.get([Value::RouterLogits]), experts.routing.map(|it| parameters.vector(it)));
        let pitch = logits.width();
        let logits = logits[0].chunks_exact_mut(pitch);
        for (row, (routes, logits)) in routes.chunks_exact_mut(experts.top_k).zip(logits).enumerate() {
            let (count, top_k) = experts.routed();
            route(&mut logits[..count], &routing, row, &mut routes[..top_k]);
            if let Some(is_gated) = experts.shared {
                routes[top_k] = [
                    count as u32,
                    row as u32,
                    if is_gated { sigmoid(Portable, logits[count]) } else { 1.0 }.to_bits(),
                    0,
                ];
            }
        }
        routes.sort_unstable();

        // Rows are gathered into `Normed`, which is wide enough for any input.
        let is_normed = experts.input.value == Value::Normed;
        let source = if is_normed { Value::Residual.into() } else { experts.input };
        let [source, normed, sums] = values.get([source, Value::Normed.into(), experts.output]);
        let (width, source) = (sums.width(), &source[0]);
        sums[0][..rows * width].fill(0.0);
        let normalize = normalizer(*simd, program, (source, width), parameters.optional(norm.filter(|_| is_normed)));
        let gate = gater(*simd, program.gate);
        for own in routes.chunk_by(|one, next| one[0] == next[0]) {
            let (expert, rows) = (own[0][0] as usize, own.len());
            let [of_gate_up, of_down] = [0, 1].map(|which| {
                let all = parameters.optional(experts.biases.map(|both| both[which]));
                &all[all.len() / experts.count * expert..][..all.len() / experts.count]
            });
            let gather = |index: usize, normed: &mut [f32]| normalize(own[index][1] as usize, normed);
            let (input, which) = (
                Input { region: normed, rows, width: experts.width, prepare: Some(&gather) },
                Some((expert, experts.count)),
            );
            parameters.multiply(*simd, pool, input, (experts.gate_up, which), &mut hidden[0], Output::Replace);
            let activate = |index: usize, row: &mut [f32]| {
                pointwise::add(of_gate_up, row);
                gate(index, row);
            };
            let input = Input { region: hidden, rows, width: experts.intermediate, prepare: Some(&activate) };
            parameters.multiply(*simd, pool, input, (experts.down, which), &mut output[0], Output::Replace);

            for (&[_, row, weight, _], output) in own.iter().zip(output[0].chunks_exact_mut(width)) {
                let (sums, weight) = (&mut sums[0][row as usize * width..][..width], f32::from_bits(weight));
                pointwise::add(of_down, output);
                sums.iter_mut().zip(output).for_each(|(sum, value)| *sum += weight * *value);
            }
        }
    }
}

/// Those of `all` whose `score` is highest, best first. Of equal ones, the first is the better.
fn ranking(all: impl Iterator<Item = usize> + Clone, score: impl Fn(usize) -> f32) -> impl Iterator<Item = usize> {
    let (order, mut last) = (move |a: &usize, b: &usize| score(*b).total_cmp(&score(*a)).then(a.cmp(b)), None);
    std::iter::from_fn(move || {
        last = all.clone().filter(|next| last.is_none_or(|last| order(&last, next).is_lt())).min_by(&order);
        last
    })
}

/// Fills `routes` with the chosen experts. Logits that are not finite give weights that are not.
fn route(logits: &mut [f32], routing: &Routing<&[f32]>, row: usize, routes: &mut [Route]) {
    pointwise::add(routing.logit_bias.unwrap_or_default(), logits);
    logits.iter_mut().filter(|_| routing.is_sigmoid).for_each(|logit| *logit = sigmoid(Portable, *logit));
    let score = |expert: usize| logits[expert] + routing.choice_bias.map_or(0.0, |biases| biases[expert]);
    let ((groups, chosen), size) = (routing.groups, logits.len() / routing.groups.0);
    let best_two = |group: usize| ranking(group * size..(group + 1) * size, score).take(2).map(score).sum();
    let open = if chosen < groups {
        ranking(0..groups, best_two).take(chosen).fold(0, |all, group| all | 1 << group)
    } else {
        u32::MAX
    };
    let best = ranking((0..logits.len()).filter(|expert| chosen == groups || open >> (expert / size) & 1 == 1), score);
    routes.iter_mut().zip(best).for_each(|(route, expert)| *route = [expert as u32, row as u32, 0, 0]);

    let most = logits[routes[0][0] as usize];
    let weight = |expert: usize| if routing.is_sigmoid { logits[expert] } else { (logits[expert] - most).exp() };
    let total: f32 = match (routing.renormalizes, routing.is_sigmoid) {
        (true, _) => routes.iter().map(|route| weight(route[0] as usize)).sum::<f32>() + 1e-20,
        (false, true) => 1.0,
        (false, false) => (0..logits.len()).map(weight).sum(),
    };
    for [expert, _, bits, _] in routes {
        let own = routing.expert_scales.map_or(1.0, |scales| scales[*expert as usize]);
        *bits = (weight(*expert as usize) / total * routing.scale * own).to_bits();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_logits_go_by_their_numbers_and_the_softmax_is_over_the_chosen_or_over_all() {
        let routed = |renormalizes| {
            let mut routes = [[0; 4]; 2];
            route(&mut [0.0, 0.0, 2f32.ln(), 0.0], &Routing { renormalizes, ..Routing::SOFTMAX }, 7, &mut routes);
            routes.map(|[expert, row, weight, _]| (expert, row, (f32::from_bits(weight) * 15.0).round()))
        };
        assert_eq!([routed(true), routed(false)], [[(2, 7, 10.0), (0, 7, 5.0)], [(2, 7, 6.0), (0, 7, 3.0)]]);
    }
}
