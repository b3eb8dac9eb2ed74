//! A mixture of experts. Rows are grouped by expert, so each expert's weights are read once, and only if it is chosen.

use plimsoll_model::{Experts, Program, Value};
use plimsoll_plan::{BufferKind, padded};

use crate::arena::{Arena, Region};
use crate::kernels::Output;
use crate::model::{Machine, gater, normalizer};
use crate::parameters::Input;
use crate::simd::Simd;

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
        let [residual, normed, logits, sums] =
            values.get([Value::Residual, Value::Normed, Value::RouterLogits, Value::Projected]);

        let routes: &mut [Route] = &mut routes[0].as_chunks_mut().0[..rows * experts.top_k];
        let logits = logits[0].chunks_exact(padded(experts.count));
        for (row, (routes, logits)) in routes.chunks_exact_mut(experts.top_k).zip(logits).enumerate() {
            let (count, top_k) = experts.routed();
            route(&logits[..count], experts.renormalizes, row, &mut routes[..top_k]);
            if experts.has_shared {
                routes[top_k] = [count as u32, row as u32, (1.0 + (-logits[count]).exp()).recip().to_bits(), 0];
            }
        }
        routes.sort_unstable();

        let width = sums.width();
        sums[0][..rows * width].fill(0.0);
        let (normalize, gate) =
            (normalizer(*simd, program, &residual[0], parameters.vector(*norm)), gater(*simd, program.gate));
        for own in routes.chunk_by(|one, next| one[0] == next[0]) {
            let (which, rows) = (Some((own[0][0] as usize, experts.count)), own.len());
            let gather = |index: usize, normed: &mut [f32]| normalize(own[index][1] as usize, normed);
            let input = Input { region: normed, rows, width: program.hidden, prepare: Some(&gather) };
            parameters.multiply(*simd, pool, input, (experts.gate_up, which), &mut hidden[0], Output::Replace);
            let input = Input { region: hidden, rows, width: experts.intermediate, prepare: Some(&gate) };
            parameters.multiply(*simd, pool, input, (experts.down, which), &mut output[0], Output::Replace);

            for (&[_, row, weight, _], output) in own.iter().zip(output[0].chunks_exact(width)) {
                let (sums, weight) = (&mut sums[0][row as usize * width..][..width], f32::from_bits(weight));
                sums.iter_mut().zip(output).for_each(|(sum, value)| *sum += weight * value);
            }
        }
    }
}

/// Fills `routes` with the experts whose logits are highest. Logits that are not finite give weights that are not.
fn route(logits: &[f32], renormalizes: bool, row: usize, routes: &mut [Route]) {
    let order = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    let mut last = None;
    for route in &mut *routes {
        last = (0..logits.len()).filter(|expert| last.is_none_or(|last| order(&last, expert).is_lt())).min_by(order);
        *route = [last.expect("there are no fewer experts than routes") as u32, row as u32, 0, 0];
    }
    let most = logits[routes[0][0] as usize];
    let weight = |expert: usize| (logits[expert] - most).exp();
    let total: f32 = match renormalizes {
        true => routes.iter().map(|route| weight(route[0] as usize)).sum(),
        false => (0..logits.len()).map(weight).sum(),
    };
    routes.iter_mut().for_each(|route| route[2] = (weight(route[0] as usize) / total).to_bits());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_logits_go_by_their_numbers_and_the_softmax_is_over_the_chosen_or_over_all() {
        let routed = |renormalizes| {
            let mut routes = [[0; 4]; 2];
            route(&[0.0, 0.0, 2f32.ln(), 0.0], renormalizes, 7, &mut routes);
            routes.map(|[expert, row, weight, _]| (expert, row, (f32::from_bits(weight) * 15.0).round()))
        };
        assert_eq!([routed(true), routed(false)], [[(2, 7, 10.0), (0, 7, 5.0)], [(2, 7, 6.0), (0, 7, 3.0)]]);
    }
}
