//! Follows demand: up within seconds, and down only once it has stayed low.

use std::time::{Duration, Instant};

use super::demand::Demand;

/// A burst that is over sooner would be over before a replica could start.
const RISE_AFTER: Duration = Duration::from_secs(3);
/// A queue overstates what its requests need, so replicas at most double, or gain this many, until the new ones serve.
const LEAST_RISE: i32 = 4;
/// How long replicas that nobody waits for may fail to serve before they are given up, with their GPUs.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    pub least: i32,
    pub most: i32,
    /// How long demand must stay low before replicas go, the last one too.
    pub idle: Duration,
}

#[derive(Debug)]
pub(crate) struct Scaler {
    replicas: i32,
    /// Since when demand has been on one side of `replicas`, and the nearest that it has come.
    spell: Option<(Instant, i32)>,
    /// When a request was last open. A replica that has gone may have had a later one than those that remain.
    last_active: Option<Instant>,
}

impl Scaler {
    pub(super) fn new(replicas: i32) -> Self {
        Self { replicas, spell: None, last_active: None }
    }

    pub(super) fn decide(&mut self, policy: &Policy, demand: &Demand, now: Instant) -> i32 {
        let active = if demand.is_awaited { Some(now) } else { demand.idle.and_then(|idle| now.checked_sub(idle)) };
        self.last_active = self.last_active.max(active).or(Some(now));
        let quiet = self.last_active.map_or(Duration::ZERO, |last| now - last);
        let is_abandoned = demand.serving == 0 && quiet >= policy.idle.max(GIVE_UP_AFTER);
        let is_idle = demand.idle >= Some(policy.idle) && quiet >= policy.idle;

        let next = match self.replicas {
            0 => demand.is_awaited.into(),
            _ if (is_idle || is_abandoned) && !demand.is_unsettled => 0,
            _ => self.follow(policy, demand, now),
        };
        let next = next.clamp(policy.least, policy.most);
        if next != self.replicas {
            (self.replicas, self.spell) = (next, None);
        }
        next
    }

    fn follow(&mut self, policy: &Policy, demand: &Demand, now: Instant) -> i32 {
        let (replicas, serving) = (self.replicas, demand.serving);
        let steepest = serving.saturating_add(serving.max(LEAST_RISE)).max(replicas);
        let wanted = demand.replicas.min(steepest).clamp(policy.least, policy.most);
        // While nothing serves, demand cannot be seen, which is not the same as there being none.
        let may_fall = serving > 0 && !demand.is_unsettled;
        self.spell = match self.spell {
            _ if wanted == replicas || (wanted < replicas && !may_fall) => None,
            Some((since, nearest)) if wanted > replicas && nearest > replicas => Some((since, nearest.min(wanted))),
            Some((since, nearest)) if wanted < replicas && nearest < replicas => Some((since, nearest.max(wanted))),
            _ => Some((now, wanted)),
        };
        match self.spell {
            Some((since, nearest)) if now - since >= if nearest > replicas { RISE_AFTER } else { policy.idle } => {
                nearest
            }
            _ => replicas,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: Policy = Policy { least: 0, most: 20, idle: Duration::from_secs(60) };

    fn busy(replicas: i32, serving: i32) -> Demand {
        Demand { replicas, serving, idle: Some(Duration::ZERO), ..Demand::default() }
    }

    fn idle(seconds: u64) -> Demand {
        Demand { idle: Some(Duration::from_secs(seconds)), ..busy(1, 1) }
    }

    /// The replicas after each look, which has its second.
    fn replicas<const N: usize>(policy: Policy, first: i32, looks: [(u64, Demand); N]) -> [i32; N] {
        let (start, mut scaler) = (Instant::now() + Duration::from_secs(1000), Scaler::new(first));
        looks.map(|(second, demand)| scaler.decide(&policy, &demand, start + Duration::from_secs(second)))
    }

    #[test]
    fn it_rises_to_what_demand_has_held_for_a_few_seconds() {
        let looks = [(0, busy(4, 1)), (2, busy(1, 1)), (4, busy(3, 1)), (6, busy(4, 1)), (8, busy(4, 1))];
        assert_eq!(replicas(POLICY, 1, looks), [1, 1, 1, 1, 3]);
    }

    #[test]
    fn a_flood_is_met_in_steps_and_within_the_bounds() {
        let flood = |second, serving| (second, busy(500, serving));
        let looks = [flood(0, 1), flood(4, 1), flood(8, 1), flood(12, 1), flood(16, 16), flood(20, 16)];
        assert_eq!(replicas(POLICY, 1, looks), [1, 5, 5, 5, 5, 20]);
        assert_eq!(replicas(Policy { most: 2, ..POLICY }, 9, [flood(0, 9)]), [2]);
    }

    #[test]
    fn it_falls_to_the_peak_of_a_whole_quiet_window() {
        let looks = [(0, 1), (50, 4), (52, 1), (80, 2), (111, 1), (112, 1), (114, 1)].map(|(at, n)| (at, busy(n, 4)));
        assert_eq!(replicas(POLICY, 4, looks), [4, 4, 4, 4, 4, 2, 2]);
    }

    #[test]
    fn it_sleeps_when_idle_and_a_held_request_wakes_it() {
        let (none, held) = (Demand { replicas: 1, ..Demand::default() }, Demand { is_awaited: true, ..idle(0) });
        let looks = [(59, idle(59)), (60, idle(60)), (61, none), (70, held), (500, none), (560, idle(60))];
        assert_eq!(replicas(POLICY, 1, looks), [1, 0, 0, 1, 1, 0]);
        assert_eq!(replicas(Policy { least: 1, ..POLICY }, 0, [(0, none), (99, idle(99))]), [1, 1]);
    }

    #[test]
    fn a_model_that_never_comes_to_serve_sleeps_again_in_the_end() {
        let none = Demand { replicas: 1, ..Demand::default() };
        assert_eq!(replicas(POLICY, 1, [(0, none), (3599, none), (3600, none)]), [1, 1, 0]);
    }

    #[test]
    fn nothing_is_taken_away_that_may_have_requests() {
        let unsettled = Demand { is_unsettled: true, ..idle(900) };
        assert_eq!(replicas(POLICY, 2, [(0, unsettled), (100, unsettled)]), [2, 2]);
        assert_eq!(replicas(POLICY, 1, [(0, Demand { is_awaited: true, ..idle(900) }), (2, idle(902))]), [1, 1]);
        // The replica that was busy has gone.
        assert_eq!(replicas(POLICY, 1, [(0, busy(1, 2)), (2, idle(900)), (60, idle(958))]), [1, 1, 0]);
    }
}
