//! A mixture of experts: each of its launches, on known inputs.

use fastrand::Rng;
use plimsoll_model::{Experts, Routing, Value};
use plimsoll_plan::BufferKind::{ExpertHidden, ExpertOutput, Routes};

use super::values::{Tolerance, random, random_rows};
use super::{SelfTest, reference};
use crate::error::Result;
use crate::step::records::{NONE, Route};
use crate::tuning::rig::step_within;
use crate::tuning::variants::Variant;

/// Of the routes that are read back, at most.
const SAMPLED_ROUTES: usize = 24;

impl SelfTest<'_> {
    /// All the `rows` favour the last expert, so it has several tiles. The others have a few rows each, or none.
    pub(crate) fn check_experts(
        &self,
        experts @ &Experts { count, top_k, .. }: &Experts,
        variant: Variant,
        rows: usize,
    ) -> Result {
        let (decoder, step) = (self.decoder, step_within(&self.rig.limits, &[(0, rows)]));
        let (rows, tiling) = (step.tokens.len(), decoder.expert_tiling(experts, variant));
        let mut logits = random_rows(&mut Rng::with_seed(6), rows, count, 2.0);
        logits.iter_mut().for_each(|row| row[count - 1] = 2.5);
        self.write_rows(Value::RouterLogits, 0, 0, &logits)?;
        // Steps that no logit has, so that no two scores are equal but for their rounding.
        let rng = &mut Rng::with_seed(9);
        let routing = experts
            .routing
            .map(|param| (param, Vec::from_iter((0..experts.routed().0).map(|_| f64::from(rng.f32() / 4.0 + 0.5)))));
        for (param, values) in [&routing.logit_bias, &routing.choice_bias, &routing.expert_scales].into_iter().flatten()
        {
            self.write_column(*param, values)?;
        }
        let biases = experts.biases.map(|both| both.map(|param| random(rng, decoder.arena.buffer(param).rows, 1.0)));
        experts
            .biases
            .iter()
            .flatten()
            .zip(biases.iter().flatten())
            .try_for_each(|(&param, values)| self.write_column(param, values))?;
        let biases = biases.unwrap_or_default();
        let launch = self.send_with_idle_row(&step)?;
        decoder.route(&launch, experts, tiling)?;
        let routes: Vec<Route> = self.stream.read(decoder.arena.address(Routes), launch.counts.rows * top_k)?;
        let (routes, idle) = routes.split_at(rows * top_k);
        self.ensure(idle.iter().all(|route| route.expert == NONE), || "an idle row was routed".into())?;
        self.check_routes(experts, &routing.map(|(_, values)| values), &logits, routes)?;

        let sampled = || (0..routes.len()).rev().step_by(self.sampling_step(routes.len()));
        let known = self.write_gemm(experts.gemms()[0])?;
        decoder.project_experts(&launch, experts, 0, tiling)?;
        for (row, route) in sampled().map(|index| (index / top_k, routes[index])) {
            let (got, expected) = (
                self.read_row(ExpertHidden, 0, route.slot as usize)?,
                self.finish(&known, row, (route.expert as usize, &biases[0]), 0.0),
            );
            self.compare(
                format_args!("row {row} of expert {}", route.expert),
                &got,
                &expected,
                self.tolerance(&known, Some(tiling)),
            )?;
        }

        let known = self.write_gemm(experts.gemms()[1])?;
        decoder.project_experts(&launch, experts, 1, tiling)?;
        decoder.combine(&launch, experts)?;
        sampled().map(|index| index / top_k).try_for_each(|row| {
            let mut sums = vec![0.0; decoder.arena.buffer(ExpertOutput).width];
            for &route in &routes[row * top_k..][..top_k] {
                let output = self.finish(&known, route.slot as usize, (route.expert as usize, &biases[1]), 0.0);
                sums.iter_mut().zip(output).for_each(|(sum, value)| *sum += f64::from(route.weight) * value);
            }
            let (got, format) = (self.read_row(experts.output, 0, row)?, self.locate(experts.output, 0, 0).2);
            let weight: f32 = routes[row * top_k..][..top_k].iter().map(|route| route.weight).sum();
            let tolerance =
                Tolerance::of(format, self.tolerance(&known, Some(tiling)).absolute * f64::from(weight.max(1.0)));
            self.compare(format_args!("the experts' sum for row {row}"), &got, &sums, tolerance)
        })
    }

    fn sampling_step(&self, routes: usize) -> usize {
        // An odd step reaches every place in a row's routes.
        if self.is_strict { 1 } else { (routes / SAMPLED_ROUTES) | 1 }
    }

    fn check_routes(
        &self,
        experts: &Experts,
        routing: &Routing<Vec<f64>>,
        logits: &[Vec<f64>],
        routes: &[Route],
    ) -> Result {
        for (row, (logits, own)) in logits.iter().zip(routes.chunks(experts.top_k)).enumerate() {
            let (count, top_k) = experts.routed();
            let (mut chosen, mut weights) = reference::route(&logits[..count], top_k, routing);
            chosen.extend(count..experts.count);
            weights.extend(
                logits[count..]
                    .iter()
                    .map(|&logit| if experts.shared == Some(true) { reference::sigmoid(logit) } else { 1.0 }),
            );
            let is_right = |(route, &expert): (&Route, &usize)| {
                let at_slot = routes.get(route.slot as usize);
                route.expert == expert as i32 && at_slot.is_some_and(|at_slot| at_slot.row_of_slot == row as i32)
            };
            self.ensure(own.iter().zip(&chosen).all(is_right), || {
                format!("row {row} went to {own:?}, not {chosen:?}")
            })?;
            let got: Vec<f64> = own.iter().map(|route| route.weight.into()).collect();
            self.compare(
                format_args!("the weights of row {row}"),
                &got,
                &weights,
                Tolerance { relative: 1e-5, absolute: 0.0 },
            )?;
        }
        Ok(())
    }
}
