//! What the operator remembers of a resource between passes. Losing it costs one apply that changes nothing, and a
//! longer wait before it scales down.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use kube::runtime::reflector::{ObjectRef, Store};
use plimsoll_api::Warning;

use crate::children::claim::KnownClaim;
use crate::resource::model::ModelResource;
use crate::scale::Scaler;

#[derive(Default)]
pub(crate) struct Memo {
    /// Passes that have failed in a row.
    pub errors: u32,
    /// For each child's kind and name, a digest of what was last applied and of the version that resulted.
    pub applied: HashMap<(&'static str, String), String>,
    /// The last edit of a child that was put back, with the resource's generation then. The status may not have it yet.
    pub reverted: Option<(i64, Warning)>,
    pub scaler: Option<Scaler>,
    pub claim: Option<KnownClaim>,
    /// A resource that is made again under the same name starts afresh.
    uid: Option<String>,
}

#[derive(Default)]
pub(crate) struct Memos(Mutex<HashMap<ObjectRef<ModelResource>, Memo>>);

impl Memos {
    pub fn with<T>(&self, model: &ModelResource, use_memo: impl FnOnce(&mut Memo) -> T) -> T {
        let mut memos = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let memo = memos.entry(model.into()).or_default();
        if memo.uid != model.metadata.uid {
            *memo = Memo { uid: model.metadata.uid.clone(), ..Memo::default() };
        }
        use_memo(memo)
    }

    pub fn forget_deleted(&self, models: &Store<ModelResource>) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|model, _| models.get(model).is_some());
    }
}

/// `first`, doubled for each failure after the first, up to five minutes.
pub(crate) fn back_off(first: Duration, failures: u32) -> Duration {
    first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(Duration::from_secs(300))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn back_off_doubles_up_to_its_cap() {
        let waits = [1, 2, 5, 10, u32::MAX].map(|failures| back_off(Duration::from_secs(1), failures).as_secs());
        assert_eq!(waits, [1, 2, 16, 300, 300]);
    }
}
