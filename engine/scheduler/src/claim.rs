//! Which running sequences a waiting one may pre-empt.
//!
//! Requests that are alike never pre-empt each other, so a plain overload is served in order, and nothing is redone.

use std::cmp::Reverse;

use plimsoll_plan::Limits;
use plimsoll_protocol::{Owner, RequestId};

use crate::groups::{Counts, Pools};
use crate::sequence::{SHORT_OUTPUT, Sequence};
use crate::shares::Shares;

/// The steps for which a sequence that finds no room lets later ones take it. It then keeps its own for as many.
pub(crate) const PATIENCE: usize = 64;
/// A short prompt takes no more steps than this.
const SHORT_PREFILL: usize = 4;

/// A waiting sequence's claim to a slot and to blocks.
pub(crate) struct Claim {
    id: RequestId,
    owner: Owner,
    weight: usize,
    /// How many sequences its request has running.
    siblings: usize,
    needs_guide: bool,
    step_rows: usize,
    brevity: Option<Brevity>,
    overdue: Option<Reach>,
}

/// A sequence whose whole output is expected to be short, and which is the only one of its request to run.
#[derive(Clone, Copy)]
struct Brevity {
    steps: usize,
    /// Whether its own limit says so.
    is_certain: bool,
    /// Whether so few of its key wait that giving each a start redoes little.
    is_rare: bool,
}

/// Whose later sequences an overdue one may pre-empt.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    OwnKey,
    AllKeys,
}

impl Claim {
    pub(crate) fn new(
        sequence: &Sequence,
        running: &[Sequence],
        shares: &Shares,
        limits: &Limits,
        is_overdue: bool,
    ) -> Self {
        let (id, owner, step_rows) = (sequence.id, sequence.owner, limits.max_step_tokens.0);
        let (share, prefill) = (shares.of(owner.key), sequence.length().div_ceil(step_rows));
        let siblings = share.running_of(owner.request);
        let brevity =
            (siblings == 0 && sequence.output().max(sequence.expected_output()) <= SHORT_OUTPUT).then(|| Brevity {
                steps: prefill + sequence.expected_output(),
                is_certain: sequence.output_left() <= SHORT_OUTPUT && prefill <= SHORT_PREFILL,
                is_rare: share.waiting() <= shares.slots().div_ceil(8),
            });
        let overdue = (is_overdue && siblings == 0).then(|| {
            let mut elders = running.iter().take_while(|other| other.id < id);
            if elders.any(|elder| elder.owner.key == owner.key) { Reach::OwnKey } else { Reach::AllKeys }
        });
        let (weight, needs_guide) = (shares.weight(sequence), sequence.rules.unopened().is_some());
        Self { id, owner, weight, siblings, needs_guide, step_rows, brevity, overdue }
    }

    /// Whether it is short enough to pre-empt others of its key for that reason alone.
    pub(crate) fn is_brief(&self) -> bool {
        self.brevity.is_some_and(|brevity| brevity.is_certain || brevity.is_rare)
    }

    /// Whether it may pre-empt `other`.
    fn beats(&self, other: &Sequence, shares: &Shares) -> bool {
        let is_same_key = other.owner.key == self.owner.key;
        if other.id > self.id && self.overdue.is_some_and(|reach| is_same_key || reach == Reach::AllKeys) {
            return true;
        }
        // One that waits for a mask makes no use of its grace, but would lose the guide's work to another constraint.
        if other.is_fully_scheduled() || (other.has_grace() && (self.needs_guide || other.rows_ready() > 0)) {
            return false;
        }
        let (its_load, its_siblings, _) = shares.excess(other);
        if is_same_key {
            return its_siblings >= 2 * self.siblings + 2 || self.is_far_shorter_than(other);
        }
        let load = shares.of(self.owner.key).load;
        load + self.weight + shares.weight(other) <= its_load
            || ((load == 0 || load + self.weight <= its_load) && self.is_far_shorter_than(other))
    }

    fn is_far_shorter_than(&self, other: &Sequence) -> bool {
        self.brevity.is_some_and(|Brevity { steps, is_certain, is_rare }| {
            let output = match (is_certain || other.runs_to_its_limit(), is_rare) {
                (true, _) => other.output_left(),
                (false, true) => other.expected_output(),
                (false, false) => 0,
            };
            // There is no telling how long one that waits for a mask will take.
            let is_stalled = other.rows_ready() == 0 && !self.needs_guide;
            is_stalled || other.rows_ready() / self.step_rows + output > 2 * steps
        })
    }

    /// The sequences to pre-empt, in order, for a slot and the blocks that it lacks. None, if they would not be enough.
    pub(crate) fn victims(
        &self,
        running: &[Sequence],
        shares: &mut Shares,
        pools: &Pools,
        lacking: impl FnOnce() -> Counts,
    ) -> Vec<RequestId> {
        let beaten = self.beaten(running.iter(), shares);
        if beaten.is_empty() {
            return Vec::new();
        }
        let (mut lacking, mut victims) = (lacking(), Vec::new());
        for other in beaten {
            if (victims.is_empty() || !lacking.is_zero()) && self.beats(other, shares) {
                shares.stop(other);
                lacking = lacking.minus(other.own_blocks(pools));
                victims.push(other);
            }
        }
        victims.iter().for_each(|victim| shares.restart(victim));
        let is_enough = lacking.is_zero() || victims.len() == running.len();
        victims.iter().filter(|_| is_enough).map(|victim| victim.id).collect()
    }

    /// All the sequences that it could pre-empt for their room in the guide, in order.
    pub(crate) fn constrained_victims<'a>(&self, running: &'a [Sequence], shares: &mut Shares) -> Vec<&'a Sequence> {
        let mut victims = self.beaten(running.iter().filter(|other| other.rules.is_open()), shares);
        victims.retain(|other| self.beats(other, shares).then(|| shares.stop(other)).is_some());
        victims.iter().for_each(|victim| shares.restart(victim));
        victims
    }

    /// Those of `others` that it beats, the first to go first. Each that goes lowers its owner's share, and so weakens
    /// the claim on the next.
    fn beaten<'a>(&self, others: impl Iterator<Item = &'a Sequence>, shares: &Shares) -> Vec<&'a Sequence> {
        let are_all_alike = shares.keys().len() == 1 && !shares.of(self.owner.key).has_batch();
        if are_all_alike && self.brevity.is_none() && self.overdue.is_none() {
            return Vec::new();
        }
        let mut beaten: Vec<&Sequence> = others.filter(|other| self.beats(other, shares)).collect();
        beaten.sort_by_cached_key(|other| Reverse(shares.excess(other)));
        beaten
    }
}
