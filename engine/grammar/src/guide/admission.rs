//! How many constrained requests run at once. The child would finish any number, but it would spend its time on
//! compiling what it had just evicted.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use plimsoll_plan::{Bytes, GuideBudget};
use plimsoll_protocol::{Constraint, RequestId};

use crate::messages::Footprint;

/// What a grammar is taken for until the child has compiled it: this much, and so many times its text.
const GRAMMAR: (Bytes, usize) = (Bytes::kib(96), 200);
/// The least that a request is charged, since its matcher will grow.
const MATCHER: Bytes = Bytes::kib(32);

#[derive(Clone)]
pub(super) struct Admission {
    room: Bytes,
    /// Each constraint's grammar, and all of its requests' matchers.
    constraints: BTreeMap<Arc<Constraint>, Footprint>,
    requests: HashMap<RequestId, (Arc<Constraint>, Bytes)>,
    total: Bytes,
    /// The part of the total that light constraints have.
    light: Bytes,
    /// What each request gave back whose closing is yet to be confirmed, and their sum.
    closing: HashMap<RequestId, Bytes>,
    unconfirmed: Bytes,
}

impl Admission {
    pub(super) fn new(budget: GuideBudget) -> Self {
        // What is admitted must stay in the cache while another grammar compiles.
        let room = budget.matchers - GuideBudget::GRAMMAR_CHECK;
        Self {
            room,
            constraints: BTreeMap::new(),
            requests: HashMap::new(),
            total: Bytes(0),
            light: Bytes(0),
            closing: HashMap::new(),
            unconfirmed: Bytes(0),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.closing.is_empty()
    }

    pub(super) fn has_room_for(&self, constraint: &Constraint) -> bool {
        !self.is_behind() && self.fits(constraint)
    }

    /// How many of `open`, from the first on, must be released for `constraint` to fit.
    pub(super) fn releases_for(&self, constraint: &Constraint, open: &[RequestId]) -> Option<usize> {
        if open.is_empty() || self.is_behind() {
            return None;
        }
        let mut remaining = self.clone();
        let is_enough = |&id: &RequestId| {
            remaining.release(id);
            remaining.fits(constraint)
        };
        open.iter().position(is_enough).map(|last| last + 1)
    }

    /// The child hears of a closing before any later request, so room is free at once. But messages must not pile up.
    fn is_behind(&self) -> bool {
        self.unconfirmed > self.room
    }

    /// A quarter of the room is kept for light constraints, so that heavy ones cannot shut them out.
    fn fits(&self, constraint: &Constraint) -> bool {
        let (held, added) = match self.constraints.get(constraint) {
            Some(charge) => (charge.shared + charge.own, MATCHER),
            None => (Bytes(0), self.expected(constraint) + MATCHER),
        };
        self.total + added <= self.part(4) * 3 || (self.is_light(held + added) && self.light + added <= self.part(4))
    }

    /// Returns the copy of the constraint that its requests share.
    pub(super) fn admit(&mut self, id: RequestId, constraint: Constraint) -> Arc<Constraint> {
        let (constraint, shared) = match self.constraints.get_key_value(&constraint) {
            Some((known, charge)) => (Arc::clone(known), charge.shared),
            None => (Arc::new(constraint), Bytes(0)),
        };
        let shared = if shared == Bytes(0) { self.expected(&constraint) } else { shared };
        self.requests.insert(id, (Arc::clone(&constraint), Bytes(0)));
        self.charge(id, Some(shared), MATCHER);
        constraint
    }

    /// Takes in what the child has measured. No one request or grammar counts for so much that it keeps the rest out.
    pub(super) fn measured(&mut self, id: RequestId, Footprint { shared, own }: Footprint) {
        self.charge(id, Some(shared.min(self.part(4))), own.clamp(MATCHER, self.part(16)));
    }

    pub(super) fn release(&mut self, id: RequestId) {
        let before = self.total;
        self.charge(id, None, Bytes(0));
        self.requests.remove(&id);
        self.closing.insert(id, before - self.total);
        self.unconfirmed = self.unconfirmed + (before - self.total);
    }

    /// The child has been told of a release.
    pub(super) fn confirm(&mut self, id: RequestId) {
        self.unconfirmed = self.unconfirmed - self.closing.remove(&id).unwrap_or_default();
    }

    /// Sets what a request is charged, and its grammar too if `shared` is given. A grammar goes with its last request.
    fn charge(&mut self, id: RequestId, shared: Option<Bytes>, own: Bytes) {
        let Some((constraint, charged)) = self.requests.get_mut(&id) else { return };
        let before = self.constraints.remove(constraint).unwrap_or_default();
        let own = before.own - std::mem::replace(charged, own) + own;
        let mut after = Footprint::default();
        if own > Bytes(0) {
            after = Footprint { shared: shared.unwrap_or(before.shared), own };
            self.constraints.insert(Arc::clone(constraint), after);
        }
        let [before, after] = [before, after].map(|charge| charge.shared + charge.own);
        let if_light = |size| if self.is_light(size) { size } else { Bytes(0) };
        (self.total, self.light) = (self.total - before + after, self.light - if_light(before) + if_light(after));
    }

    fn expected(&self, constraint: &Constraint) -> Bytes {
        (GRAMMAR.0 + Bytes(constraint.size() as u64) * GRAMMAR.1).min(self.part(4))
    }

    /// `size` is that of a grammar with all of its matchers.
    fn is_light(&self, size: Bytes) -> bool {
        size <= self.part(16)
    }

    fn part(&self, parts: u64) -> Bytes {
        Bytes(self.room.0 / parts)
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_plan::Processor;

    use super::*;

    /// It has 6 MiB.
    fn smallest() -> Admission {
        Admission::new(GuideBudget::new(320, Processor::Cpu))
    }

    /// Admits requests from `first` on until one has to wait, and returns how many that were.
    fn fill(admission: &mut Admission, first: u64, constraint: impl Fn(u64) -> Constraint) -> usize {
        let admit = |&id: &u64| {
            let has_room = admission.has_room_for(&constraint(id));
            has_room.then(|| admission.admit(RequestId(id), constraint(id))).is_some()
        };
        (first..).take_while(admit).count()
    }

    fn heavy(id: u64) -> Constraint {
        Constraint::Regex(format!("{id:03000}"))
    }

    #[test]
    fn requests_share_the_charge_for_a_grammar_and_give_all_back() {
        let mut admission = smallest();
        assert_eq!(fill(&mut admission, 0, |_| heavy(0)), 122);
        (0..122).for_each(|id| admission.release(RequestId(id)));
        (0..122).for_each(|id| admission.confirm(RequestId(id)));
        assert!(admission.is_empty() && admission.constraints.is_empty());
        assert_eq!(fill(&mut admission, 0, heavy), 6);
    }

    #[test]
    fn heavy_constraints_leave_room_for_light_ones_however_they_grow() {
        let mut admission = smallest();
        let huge = Footprint { shared: Bytes::mib(12), own: Bytes::mib(3) };
        admission.admit(RequestId(0), heavy(0));
        admission.measured(RequestId(0), huge);
        assert_eq!(fill(&mut admission, 1, heavy), 3);
        (1..4).for_each(|id| admission.measured(RequestId(id), huge));
        assert_eq!(fill(&mut admission, 4, |id| Constraint::Regex(id.to_string())), 11);
    }

    #[test]
    fn a_grammar_that_requests_share_makes_room_only_with_the_last_of_them() {
        let mut admission = smallest();
        fill(&mut admission, 0, |id| heavy(id / 2));
        let releases =
            |open: &[u64]| admission.releases_for(&heavy(99), &Vec::from_iter(open.iter().copied().map(RequestId)));
        assert_eq!([releases(&[0, 2, 4]), releases(&[0, 2, 1, 3])], [None, Some(3)]);
    }

    #[test]
    fn room_is_free_as_soon_as_it_is_released_until_the_child_falls_behind() {
        let mut admission = smallest();
        let open_and_close = |&id: &u64| {
            admission.admit(RequestId(id), heavy(id));
            admission.release(RequestId(id));
            admission.has_room_for(&heavy(id + 1))
        };
        assert_eq!((0..99).take_while(open_and_close).count(), 8);
        admission.confirm(RequestId(0));
        assert!(admission.has_room_for(&heavy(9)));
    }

    #[test]
    fn a_grammar_that_proves_small_makes_room() {
        let mut admission = smallest();
        fill(&mut admission, 0, heavy);
        admission.measured(RequestId(0), Footprint { shared: Bytes::kib(100), own: Bytes(0) });
        assert!(admission.has_room_for(&heavy(6)));
    }
}
