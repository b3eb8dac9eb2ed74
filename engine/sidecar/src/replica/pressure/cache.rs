//! Tells a KV cache that stays full from one that is full for a moment.

use std::time::{Duration, Instant};

use plimsoll_protocol::Pressure;

const RAISE_AFTER: Duration = Duration::from_secs(2);
const CLEAR_AFTER: Duration = Duration::from_secs(5);

/// Follows spells of a full cache. A spell lasts through gaps shorter than [`CLEAR_AFTER`].
#[derive(Debug, Default)]
pub(super) struct CacheGauge {
    /// When the latest spell began, and when the cache was last known to be full.
    spell: Option<(Instant, Instant)>,
    is_full: bool,
}

impl CacheGauge {
    pub(super) fn observe(&mut self, is_full: bool, now: Instant) {
        self.spell = match self.spell_at(now) {
            Some((start, _)) if is_full => Some((start, now)),
            None if is_full => Some((now, now)),
            unchanged => unchanged,
        };
        self.is_full = is_full;
    }

    pub(super) fn level(&self, now: Instant) -> Pressure {
        match self.spell_at(now) {
            Some((start, last)) if last - start >= RAISE_AFTER => Pressure::High,
            _ => Pressure::Normal,
        }
    }

    fn spell_at(&self, now: Instant) -> Option<(Instant, Instant)> {
        let (start, last) = self.spell?;
        let last = if self.is_full { now } else { last };
        (now - last < CLEAR_AFTER).then_some((start, last))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_rises_only_when_the_cache_stays_full_and_falls_only_when_it_stays_clear() {
        let (start, mut gauge) = (Instant::now(), CacheGauge::default());
        let mut level_after = |second, is_full| {
            let now = start + Duration::from_secs(second);
            gauge.observe(is_full, now);
            gauge.level(now)
        };
        let blip = [level_after(0, true), level_after(1, false), level_after(9, false)];
        assert_eq!(blip, [Pressure::Normal; 3]);
        let spell = [level_after(10, true), level_after(12, true), level_after(13, false), level_after(17, false)];
        assert_eq!(spell, [Pressure::Normal, Pressure::High, Pressure::High, Pressure::High]);
        assert_eq!(level_after(18, false), Pressure::Normal);
    }
}
