//! Speculation: decides which sequences add draft tokens to a decode step, and how many.
//!
//! A draft token is one more row, sampled as usual. Samples depend on the seed and the position alone, so as long
//! as each one equals the next row's draft token, they are the very tokens that further steps would have sampled.

mod cost;
mod lookup;

pub use cost::StepCost;
pub(crate) use lookup::{Index, Lookup};
use plimsoll_plan::{Limits, Tokens};

use crate::groups::Pools;
use crate::sequence::Sequence;

/// Costs and chances are estimates, so a row must be expected to repay this many times its cost.
const MARGIN: f32 = 1.25;
/// The most that others' drafts may be expected to slow a sequence down.
const MOST_SLOWDOWN: f32 = 1.125;
/// The tokens indexed in a step, which bound the host's time however long the prompts. It has less to spare as more
/// sequences run. One that the index has not caught up with gets no drafts.
const INDEXED_ALONE: usize = 4096;
const INDEXED_IN_A_CROWD: usize = 512;

/// A row that a sequence could add.
struct Candidate {
    sequence: usize,
    chance: f32,
    cost: f32,
}

/// What a step is expected to yield, and to take.
#[derive(Clone, Copy)]
struct Forecast {
    tokens: f32,
    cost: f32,
}

impl Forecast {
    fn gains_by(self, candidate: &Candidate) -> bool {
        candidate.chance * self.cost > MARGIN * candidate.cost * self.tokens
    }
}

pub(crate) struct Drafter {
    most: Tokens,
    cost: StepCost,
    step_tokens: usize,
    index: Index,
    candidates: Vec<Candidate>,
}

impl Drafter {
    pub(crate) fn new(limits: &Limits, most: Tokens, cost: StepCost) -> Self {
        let (step_tokens, index) = (limits.max_step_tokens.0, Index::new(limits.lookup_slots()));
        Self { most, cost, step_tokens, index, candidates: Vec::with_capacity(step_tokens) }
    }

    /// Whether so many rows are running that not even a sure draft token would pay. The index then waits for quieter steps.
    pub(crate) fn is_too_busy(&self, running: &[Sequence]) -> bool {
        let rows = self.cost_of_rows(running);
        self.cost.fixed + rows <= MARGIN * rows
    }

    fn cost_of_rows(&self, running: &[Sequence]) -> f32 {
        running.iter().map(|sequence| self.cost.of_row(sequence.length())).sum()
    }

    /// Indexes new tokens, those of the oldest sequence first.
    pub(crate) fn follow(&mut self, running: &mut [Sequence]) {
        let mut budget = (INDEXED_ALONE / running.len().max(1)).max(INDEXED_IN_A_CROWD);
        running.iter_mut().for_each(|sequence| sequence.look_up(&mut self.index, &mut budget));
    }

    /// Gives drafts to the sequences of a step that has one row of each, if that is expected to pay.
    pub(crate) fn draft(&mut self, running: &mut [Sequence], pools: &mut Pools) {
        let plain = Forecast { tokens: running.len() as f32, cost: self.cost.fixed + self.cost_of_rows(running) };
        let least_gain = self.gather_candidates(running, plain);
        let taken = self.choose(plain, plain.cost * (1.0 + least_gain) * MOST_SLOWDOWN);
        self.candidates[..taken].iter().for_each(|candidate| running[candidate.sequence].lengthen_draft(pools));
    }

    /// Returns how many more tokens the sequence with the least to offer can expect.
    fn gather_candidates(&mut self, running: &[Sequence], plain: Forecast) -> f32 {
        self.candidates.clear();
        let (spare_rows, mut least_gain) = (self.step_tokens.saturating_sub(running.len()), f32::MAX);
        for (index, sequence) in running.iter().enumerate() {
            let (first, cost) = (self.candidates.len(), self.cost.of_row(sequence.length()));
            let candidates = sequence.draft_tokens().map(|(_, chance)| Candidate { sequence: index, chance, cost });
            let most = self.most.0.min(spare_rows - first);
            self.candidates.extend(candidates.take(most).take_while(|candidate| plain.gains_by(candidate)));
            least_gain = least_gain.min(self.candidates[first..].iter().map(|candidate| candidate.chance).sum());
        }
        least_gain
    }

    /// Puts the best candidates first, and returns how many to take.
    fn choose(&mut self, plain: Forecast, most_cost: f32) -> usize {
        self.candidates.sort_unstable_by(|one, other| (other.chance / other.cost).total_cmp(&(one.chance / one.cost)));
        let (mut step, mut taken) = (Forecast { cost: plain.cost + self.cost.stall, ..plain }, 0);
        for candidate in &self.candidates {
            if !step.gains_by(candidate) || step.cost + candidate.cost > most_cost {
                break;
            }
            (step, taken) =
                (Forecast { tokens: step.tokens + candidate.chance, cost: step.cost + candidate.cost }, taken + 1);
        }
        let repays_the_stall = step.tokens * plain.cost > plain.tokens * step.cost;
        if repays_the_stall { taken } else { 0 }
    }
}
