//! What `plimsoll inspect` finds out, for the operator to plan from.

use plimsoll_model::{Bytes, NormalizedConfig};
use serde::{Deserialize, Serialize};

use crate::Failure;

/// The outcome of looking at a model without loading it. As JSON it fits a container's termination message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Inspection {
    /// The model is there, and the engine supports it.
    Found(Inspected),
    /// It is not, or it does not.
    Failed(Failure),
}

/// A model that the engine supports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Inspected {
    /// What its plan is made from. An engine of interface 2 gives a shape, which reads as one.
    #[serde(alias = "shape")]
    pub config: NormalizedConfig,
    /// The commit that its revision named on a hub, or its digest in a store.
    pub commit: Option<String>,
    /// A digest of its files, if it is in a folder.
    pub fingerprint: Option<String>,
    /// The size of the files that serving it reads.
    pub disk_bytes: Bytes,
    /// What is wrong with its files, if its config is sound. It cannot be served, but it can still be planned.
    pub flaw: Option<Failure>,
}

impl From<Result<Inspected, Failure>> for Inspection {
    fn from(outcome: Result<Inspected, Failure>) -> Self {
        match outcome {
            Ok(model) => Self::Found(Inspected { flaw: model.flaw.map(brief), ..model }),
            Err(failure) => Self::Failed(brief(failure)),
        }
    }
}

/// The kubelet keeps 4,096 bytes, and JSON writes a character in six at most.
fn brief(failure: Failure) -> Failure {
    Failure { message: failure.message.chars().take(600).collect(), ..failure }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reason;

    #[test]
    fn the_longest_failure_fits_a_termination_message() {
        let failed = Inspection::from(Err(Failure::new(Reason::DeviceMemoryTooSmall, "\u{1}".repeat(10_000))));
        assert!(serde_json::to_string(&failed).unwrap().len() <= 4096);
    }

    #[test]
    fn a_reason_from_a_later_release_keeps_its_message() {
        let read: Inspection =
            serde_json::from_str(r#"{"failed": {"reason": "New", "message": "m", "more": 1}}"#).unwrap();
        assert_eq!(read, Inspection::Failed(Failure::new(Reason::EngineError, "m")));
    }
}
