//! Counts tokens by API key and adapter, in a bounded number of series.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use prometheus::{IntCounterVec, Opts};

/// Keys come and go, and their series stay for as long as the process does.
const MAX_USERS: usize = 4096;
/// No key can have this name.
const OTHERS: &str = "(other)";

/// Whose tokens they are. A name is empty for a key that has none, and for the base model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct User {
    /// The name of the API key.
    pub key: String,
    /// That of the LoRA adapter.
    pub adapter: String,
}

/// The metric `usage_tokens_total`.
pub struct UsageCounters {
    /// To register.
    pub series: IntCounterVec,
    seen: Mutex<HashSet<User>>,
}

impl UsageCounters {
    /// `opts` makes the options of a metric from its name and its help.
    pub fn new(opts: impl FnOnce(&'static str, &'static str) -> Opts) -> prometheus::Result<Self> {
        let opts = opts("usage_tokens_total", "Tokens of the requests that have ended, by API key and adapter.");
        Ok(Self { series: IntCounterVec::new(opts, &["key", "adapter", "kind"])?, seen: Mutex::default() })
    }

    /// Adds a request's prompt, cached and output tokens.
    pub fn count(&self, user: &User, usage: [u64; 3]) {
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let has_series = seen.contains(user) || (seen.len() < MAX_USERS && seen.insert(user.clone()));
        let (key, adapter) = if has_series { (&*user.key, &*user.adapter) } else { (OTHERS, "") };
        for (kind, tokens) in ["prompt", "cached", "output"].into_iter().zip(usage) {
            self.series.with_label_values(&[key, adapter, kind]).inc_by(tokens);
        }
    }
}

#[cfg(test)]
mod tests {
    use prometheus::core::Collector;

    use super::*;

    #[test]
    fn keys_past_the_limit_are_counted_together_and_earlier_ones_keep_their_series() {
        let counters = UsageCounters::new(Opts::new).unwrap();
        for key in (0..MAX_USERS + 10).chain([0]) {
            counters.count(&User { key: key.to_string(), ..User::default() }, [3, 2, 1]);
        }
        assert_eq!(counters.series.collect()[0].get_metric().len(), 3 * (MAX_USERS + 1));
        assert_eq!(["0", OTHERS].map(|key| counters.series.with_label_values(&[key, "", "prompt"]).get()), [6, 30]);
    }
}
