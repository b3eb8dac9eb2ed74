//! Reads the answer of an inspect Job.

use plimsoll_protocol::{Failure, Inspection, Reason};

pub(super) use crate::runtime::job::Attempt;

impl Attempt {
    /// What it found, or nothing while it runs. A Job that ends without a word has failed in a way that may pass.
    pub(super) fn answer(&self) -> Option<Inspection> {
        let silent =
            |how| Err(Failure::new(Reason::EngineError, format!("The inspect Job gave no answer: {how}"))).into();
        Some(self.outcome("inspect", |exit| serde_json::from_str(exit.message.as_ref()?).ok())?.unwrap_or_else(silent))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{object, pod};

    fn failure(job_status: Value, pod_status: Option<Value>) -> Option<String> {
        let job = Arc::new(object(json!({"metadata": {}, "status": job_status})));
        match (Attempt { job, pod: pod_status.map(|status| Arc::new(pod("p", "", status))) }).answer()? {
            Inspection::Failed(failure) if failure.reason.is_transient() => Some(failure.message),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_job_that_ends_without_an_answer_says_how() {
        let killed = json!({"name": "inspect", "state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}});
        assert!(failure(json!({}), Some(json!({"containerStatuses": [killed]}))).unwrap().contains("137 (OOMKilled)"));
        assert!(
            failure(json!({}), Some(json!({"phase": "Failed", "message": "evicted"}))).unwrap().contains("evicted")
        );
        let late = json!({"conditions": [{"type": "Failed", "status": "True", "message": "past its deadline"}]});
        assert!(failure(late, None).unwrap().contains("past its deadline"));
    }

    #[test]
    fn a_job_that_is_seen_to_end_before_its_pod_is_waited_for() {
        let complete = json!({"conditions": [{"type": "Complete", "status": "True"}]});
        assert_eq!(failure(complete, Some(json!({"phase": "Running"}))), None);
    }
}
