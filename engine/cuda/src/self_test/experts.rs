//! A mixture of experts: each of its launches, on known inputs.

use fastrand::Rng;
use plimsoll_model::{Experts, Projection, Value};
use plimsoll_plan::BufferKind::{ExpertHidden, ExpertOutput, Routes};

use super::gemm::KnownGemm;
use super::values::{Tolerance, random_rows};
use super::{SelfTest, reference};
use crate::error::Result;
use crate::step::records::{NONE, Route};
use crate::tuning::rig::step_within;
use crate::tuning::variants::Variant;

/// Of the routes that are read back, at most.
const SAMPLED_ROUTES: usize = 24;

impl SelfTest<'_> {
    /// All the `rows` favour the last expert, so it has several tiles. The others have a few rows each, or none.
    pub(crate) fn check_experts(&self, variant: Variant, rows: usize) -> Result {
        let (decoder, step) = (self.decoder, step_within(&self.rig.limits, &[(0, rows)]));
        let experts @ &Experts { count, top_k, .. } = decoder.program().experts().next().expect("it has experts");
        let (rows, tiling) = (step.tokens.len(), decoder.expert_tiling(variant));
        let mut logits = random_rows(&mut Rng::with_seed(6), rows, count, 2.0);
        logits.iter_mut().for_each(|row| row[count - 1] = 2.5);
        self.write_rows(Value::RouterLogits, 0, 0, &logits)?;
        let launch = self.send_with_idle_row(&step)?;
        decoder.route(&launch, experts, tiling)?;
        let routes: Vec<Route> = self.stream.read(decoder.arena.address(Routes), launch.counts.rows * top_k)?;
        let (routes, idle) = routes.split_at(rows * top_k);
        self.ensure(idle.iter().all(|route| route.expert == NONE), || "an idle row was routed".into())?;
        self.check_routes(experts, &logits, routes)?;

        let sampled = || (0..routes.len()).rev().step_by(self.sampling_step(routes.len()));
        let known = self.write_gemm(Projection::ExpertGateUp)?;
        decoder.project_experts(&launch, experts, Projection::ExpertGateUp, tiling)?;
        for (row, route) in sampled().map(|index| (index / top_k, routes[index])) {
            let (got, expected) =
                (self.read_row(ExpertHidden, 0, route.slot as usize)?, self.result(&known, row, route));
            self.compare(
                format_args!("row {row} of expert {}", route.expert),
                &got,
                &expected,
                self.tolerance(&known, true),
            )?;
        }

        let known = self.write_gemm(Projection::ExpertDown)?;
        decoder.project_experts(&launch, experts, Projection::ExpertDown, tiling)?;
        decoder.combine(&launch, experts)?;
        sampled().map(|index| index / top_k).try_for_each(|row| {
            let mut sums = vec![0.0; decoder.arena.buffer(ExpertOutput).width];
            for &route in &routes[row * top_k..][..top_k] {
                let output = self.result(&known, route.slot as usize, route);
                sums.iter_mut().zip(output).for_each(|(sum, value)| *sum += f64::from(route.weight) * value);
            }
            let got = self.read_row(Value::Projected, 0, row)?;
            self.compare(format_args!("the experts' sum for row {row}"), &got, &sums, self.tolerance(&known, true))
        })
    }

    fn sampling_step(&self, routes: usize) -> usize {
        // An odd step reaches every place in a row's routes.
        if self.is_strict { 1 } else { (routes / SAMPLED_ROUTES) | 1 }
    }

    fn result(&self, known: &KnownGemm, row: usize, route: Route) -> Vec<f64> {
        self.finish(known, row, route.expert as usize, 0.0)
    }

    fn check_routes(&self, experts: &Experts, logits: &[Vec<f64>], routes: &[Route]) -> Result {
        for (row, (logits, own)) in logits.iter().zip(routes.chunks(experts.top_k)).enumerate() {
            let (count, top_k) = experts.routed();
            let (mut chosen, mut weights) = reference::route(&logits[..count], top_k, experts.renormalizes);
            chosen.extend(count..experts.count);
            weights.extend(logits[count..].iter().copied().map(reference::sigmoid));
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
