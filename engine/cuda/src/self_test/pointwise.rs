//! The embedding, the norms and SwiGLU.

use fastrand::Rng;
use plimsoll_model::Value::{GateUp, Normed, Projected, Residual};
use plimsoll_model::{CacheGroup, Gate, Normalize, Op, Program, Role};
use plimsoll_plan::BufferKind::{CachedTokens, Rotation, Sampled};
use plimsoll_scheduler::{Carried, SampleRequest, Step, TokenSource};

use super::values::{random, random_rows};
use super::{SelfTest, reference};
use crate::error::Result;
use crate::step::batch::LaunchCounts;
use crate::step::launch::Launcher;
use crate::step::records::{NONE, Scored};
use crate::tuning::rig::step_within;
use crate::tuning::variants::Variant;

/// For sums in `f32`, and for the fast functions.
pub(super) const SLACK: f64 = 2e-5;

impl SelfTest<'_> {
    /// Sends `step` with an idle row after its own, if there is room for one.
    pub(super) fn send_with_idle_row(&self, step: &Step) -> Result<Launcher<'_>> {
        let rows = self.rig.limits.max_step_tokens.0.min(step.tokens.len() + 1);
        let counts = LaunchCounts { rows, ..self.decoder.batcher.counts(step, Variant::Plain) };
        self.rig.send(step, counts).map(|()| self.decoder.launcher(counts))
    }

    /// The cosines and the sines of `position` for each rotary embedding, times `gain` in the pairs that turn.
    pub(super) fn rotations(&self, position: usize, gain: f64) -> Vec<Vec<f64>> {
        let rotation = |frequencies: &[f32]| {
            let gains = frequencies.iter().map(|&frequency| if frequency == 0.0 { 1.0 } else { gain });
            reference::rotate(&[gains.collect(), vec![0.0; frequencies.len()]].concat(), position, frequencies)
        };
        self.decoder.frequencies().iter().map(|frequencies| rotation(frequencies)).collect()
    }

    /// With tokens that are carried over from the step before, and the farthest position that the cache holds.
    pub(crate) fn check_embed(&self) -> Result {
        let (&Program { hidden, norm_epsilon, ref tokens, ref ropes, .. }, arena) =
            (self.decoder.program(), &self.decoder.arena);
        let Op::Embed { scale, norm } = self.decoder.program().embed[0] else { unreachable!("a step starts with it") };
        let rng = &mut Rng::with_seed(2);
        let mut step = step_within(&self.rig.limits, &[(14, 3), (0, 1), (usize::MAX, 1)]);
        let own = |share: usize| tokens.start + tokens.len().saturating_sub(1) * share / 4;
        // A sequence that sampled no token gets token 0, which on another GPU than the first is zeros.
        let expected = [own(4), own(0), own(1), 0, own(3)];
        step.tokens.iter_mut().zip(&expected[..3]).for_each(|(place, &token)| *place = token as u32);
        step.carried = (3..step.tokens.len()).map(|row| Carried { row, sample_request: row - 3 }).collect();
        let sampled = [NONE, own(3) as i32].map(|token| Scored { token, logprob: 0.0 });
        self.stream.write(arena.address(Sampled), &sampled[..sampled.len().min(step.tokens.len())])?;

        let row_of =
            |token| random(&mut Rng::with_seed(token as u64), hidden, if tokens.contains(&token) { 0.5 } else { 0.0 });
        for token in expected.into_iter().filter(|token| tokens.contains(token)) {
            self.write_rows(Role::Embedding, 0, token - tokens.start, &[row_of(token)])?;
        }
        let (scales, slots) = (random_rows(rng, 1, hidden, 2.0), self.rig.limits.kv_tokens.blocks().tokens().0);
        self.write_rows(norm, norm.copy, 0, &scales)?;
        self.decoder.write_frequencies()?;
        self.stream.write(self.rig.cache.address(CachedTokens), &vec![NONE; slots])?;

        self.send_with_idle_row(&step)?.embed(scale, norm)?;
        let mut cached = vec![NONE; slots];
        for (row, token) in (0..step.tokens.len()).zip(expected) {
            let (chunk, position) = step.locate(row);
            cached[step.slot(chunk, CacheGroup::Paged, position)] = token as i32;
            let embedding: Vec<f64> = row_of(token).into_iter().map(|value| value * f64::from(scale)).collect();
            self.compare_row(Residual, row, &embedding, 0.0)?;
            self.compare_row(Normed, row, &reference::rms_norm(&embedding, &scales[0], norm_epsilon), SLACK)?;
            for (index, rotation) in (row * ropes.len()..).zip(self.rotations(position, ropes[0].gain.into())) {
                self.compare_row(Rotation, index, &rotation, 3e-6)?;
            }
        }
        let got: Vec<i32> = self.stream.read(self.rig.cache.address(CachedTokens), slots)?;
        self.ensure(got == cached, || "the cached tokens are not those of the step".into())
    }

    /// Each of the first layer's, one after them, and the last.
    pub(crate) fn check_norms(&self) -> Result {
        let program = self.decoder.program();
        let in_layers = program.ops().filter_map(|op| if let Op::Normalize(it) = op { Some(it) } else { None });
        let last =
            program.output_layer().map(|it| &it.normalize).or(program.pool().and_then(|it| it.normalize.as_ref()));
        in_layers.take(6).chain(last).try_for_each(|normalize| self.check_norm(normalize))
    }

    /// Gathered from the residual stream, and over all of it.
    fn check_norm(&self, normalize @ &Normalize { update, norm }: &Normalize) -> Result {
        let (rng, &Program { hidden, norm_epsilon, .. }) = (&mut Rng::with_seed(3), self.decoder.program());
        let mut step = step_within(&self.rig.limits, &[(0, 5)]);
        let rows = step.tokens.len();
        let gathered: Vec<usize> = (0..rows).rev().step_by(2).collect();
        step.sample_requests =
            gathered.iter().map(|&row| SampleRequest { row, choice: TokenSource::Given(0), logprobs: None }).collect();

        let (scales, mut residual) = (random_rows(rng, 1, hidden, 2.0), random_rows(rng, rows, hidden, 4.0));
        // An outlier whose square f16 cannot hold.
        residual[0][hidden - 1] = 30_000.0;
        norm.map(|norm| self.write_rows(norm, norm.copy, 0, &scales)).transpose()?;
        self.write_rows(Residual, 0, 0, &residual)?;
        if let Some(update) = update {
            let (projected, scales) = (random_rows(rng, rows, hidden, 0.25), random_rows(rng, 1, hidden, 1.0));
            self.write_rows(Projected, 0, 0, &projected)?;
            update.norm.map(|norm| self.write_rows(norm, norm.copy, 0, &scales)).transpose()?;
            let bias = random(rng, hidden, if update.bias.is_some() { 1.0 } else { 0.0 });
            update.bias.map(|param| self.write_column(param, &bias)).transpose()?;
            let factor =
                update.stream_scale.map_or(Ok(1.0), |param| self.write_column(param, &[0.75]).map(|()| 0.75))?;
            for (sums, row) in residual.iter_mut().zip(projected) {
                let row = if update.norm.is_some() { reference::rms_norm(&row, &scales[0], norm_epsilon) } else { row };
                let updates = row.into_iter().zip(&bias).map(|(value, bias)| f64::from(update.scale) * value + bias);
                sums.iter_mut().zip(updates).for_each(|(sum, update)| *sum = (*sum + update) * factor);
            }
        }
        let compare = |(place, row): (usize, usize)| {
            let normed = norm.map(|_| reference::rms_norm(&residual[row], &scales[0], norm_epsilon));
            self.compare_row(Normed, place, normed.as_ref().unwrap_or(&residual[row]), SLACK)
        };

        // The last sample request is idle, if there is room for it.
        let counts = LaunchCounts {
            sample_requests: rows.min(gathered.len() + 1),
            ..self.decoder.batcher.counts(&step, Variant::Plain)
        };
        self.rig.send(&step, counts)?;
        self.decoder.launcher(counts).gather_norm(normalize, &(0..counts.sample_requests))?;
        gathered.into_iter().enumerate().try_for_each(compare)?;
        self.decoder.launcher(counts).norm(normalize)?;
        (0..rows).try_for_each(|row| {
            compare((row, row)).and_then(|()| self.compare_row(Residual, row, &residual[row], SLACK))
        })
    }

    pub(crate) fn check_swiglu(&self) -> Result {
        let (rng, gate) = (&mut Rng::with_seed(5), self.decoder.program().gate);
        let width = self.decoder.arena.buffer(GateUp).width / gate.inputs();
        // The square of a larger gate would not fit f16.
        let largest = if gate == Gate::Relu2 { 128.0 } else { 256.0 };
        let scales = [1.0, 8.0, largest].into_iter().take(self.rig.limits.max_step_tokens.0);
        let rows: Vec<_> = scales.map(|scale| [random(rng, width, scale), random(rng, width, 8.0)]).collect();
        self.write_rows(GateUp, 0, 0, &rows.iter().map(|row| row.concat()).collect::<Vec<_>>())?;
        self.decoder.launcher(self.decoder.batcher.decoding(0)).swiglu(GateUp.into(), rows.len())?;
        rows.into_iter().enumerate().try_for_each(|(row, [gates, up])| {
            self.compare_row(GateUp, row, &[reference::gated(gate, &gates, &up), up][..gate.inputs()].concat(), SLACK)
        })
    }
}
