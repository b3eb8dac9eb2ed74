//! Kernels that overlap must give the very bits that they give in turn, where each has been checked already.

use plimsoll_model::Value::{Logits, Residual};
use plimsoll_model::{Op, Slots};
use plimsoll_plan::BufferKind::{ExpertHidden, ExpertOutput, GemmWorkspace, Partials, Rotation, Shrunk};
use plimsoll_scheduler::{SampleRequest, TokenSource};

use super::SelfTest;
use super::values::Tolerance;
use crate::error::Result;
use crate::tuning::rig::step_within;
use crate::tuning::variants::{Choices, Operation, Variant};

/// A race need not show every time.
const RUNS: usize = 3;

impl SelfTest<'_> {
    /// It runs on the first layer's weights, as the tests before it have left them.
    pub(crate) fn check_launch(&self, variant: Variant, choices: &Choices) -> Result {
        // No test has written these, and zeros would wipe the stream out.
        let norms =
            self.decoder.program().ops().filter_map(|op| if let Op::Normalize(it) = op { it.update } else { None });
        norms.filter_map(|update| update.stream_scale).try_for_each(|scale| self.write_column(scale, &[1.0]))?;
        for spans in [[(200, 1), (15, 1), (0, 1)], [(3, 20), (15, 1), (0, 1)]] {
            let mut step = step_within(&self.rig.limits, &spans);
            let last = step.tokens.len() - 1;
            step.chunks[0].adapter = Slots(self.decoder.batcher.adapter_slots.min(1) as u64);
            step.sample_requests = vec![SampleRequest { row: last, choice: TokenSource::Given(0), logprobs: None }];
            let counts = self.decoder.batcher.counts(&step, choices.get(Operation::Prefill, step.tokens.len()));
            self.rig.send(&step, counts)?;
            let [serial, overlapping] = [Variant::Plain, variant].map(|variant| {
                let mut choices = choices.clone();
                choices.0.insert((Operation::Launch, counts.rows), variant);
                move || self.decoder.enqueue(&choices, counts, self.decoder.program().distinct_layers())
            });
            // This also loads the kernels' code, which a capture must not.
            let expected = self.results_of(serial, last)?;
            self.ensure(expected.iter().any(|&value| value != 0.0), || "a step gave only zeros".into())?;
            let (replay, exactly) = (self.rig.replay(overlapping)?, Tolerance { relative: 0.0, absolute: 0.0 });
            (0..RUNS).try_for_each(|_| {
                self.compare("a step's results", &self.results_of(&replay, last)?, &expected, exactly)
            })?;
        }
        Ok(())
    }

    /// A kernel that reads too soon finds NaN, and not the right values that the run before has left.
    fn results_of(&self, enqueue: impl Fn() -> Result, last: usize) -> Result<Vec<f64>> {
        let arena = &self.decoder.arena;
        let values = self.decoder.program().values.iter().map(|spec| spec.operand.into());
        let scratch = [Rotation, Partials, GemmWorkspace, ExpertHidden, ExpertOutput, Shrunk];
        for kind in scratch.into_iter().filter(|&kind| arena.has(kind)).chain(values) {
            self.stream.fill(arena.address(kind), arena.buffer(kind).size(), 0xff)?;
        }
        self.rig.cache.zero(self.stream)?;
        enqueue()?;
        Ok([self.read_row(Residual, 0, 0)?, self.read_row(Residual, 0, last)?, self.read_row(Logits, 0, 0)?].concat())
    }
}
