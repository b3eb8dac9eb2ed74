//! What to do next about a model that has not been found yet.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use plimsoll_api::{FailedInspection, labels};
use plimsoll_protocol::{Inspected, Inspection};

use super::attempt::Attempt;
use super::stored;
use crate::runtime::memo::back_off;
use crate::status::whole_seconds;

const FIRST_RETRY: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub(super) enum Next<'a> {
    /// A Job has found the model.
    Use(Inspected),
    /// Create the Job.
    Start,
    /// The Job has not answered yet.
    Await(&'a Attempt),
    /// The Job has failed, and this is the first look at it.
    Record(FailedInspection),
    /// Delete the Job that failed, to make way for another of its name.
    Discard(&'a Attempt),
    /// It is not yet time to try again.
    Rest,
}

/// `wanted` is the Job that this resource would start, and `attempts` are all those in its namespace.
pub(super) fn decide<'a>(
    wanted: &Job,
    attempts: &'a [Attempt],
    failed: Option<&FailedInspection>,
    generation: i64,
    now: Timestamp,
) -> Next<'a> {
    let question = wanted.labels().get(labels::INSPECTION);
    let same_question = attempts.iter().filter(|attempt| attempt.job.labels().get(labels::INSPECTION) == question);
    // Only success is shared so widely: a failure may come from where the other Job ran.
    for answer in same_question.filter_map(Attempt::answer) {
        if let Inspection::Found(found @ Inspected { flaw: None, .. }) = answer {
            return Next::Use(found);
        }
    }

    let standing = failed.filter(|failed| failed.generation == generation);
    let is_due = standing.and_then(|failed| failed.retry_time.as_ref()).is_none_or(|time| time.0 <= now);
    let Some(attempt) = attempts.iter().find(|attempt| attempt.job.metadata.name == wanted.metadata.name) else {
        return if is_due { Next::Start } else { Next::Rest };
    };
    let (failure, config) = match attempt.answer() {
        Some(Inspection::Failed(failure)) => (failure, None),
        // It is retried like any failure, and not pinned, so that mended files are found.
        Some(Inspection::Found(Inspected { flaw: Some(flaw), config, .. })) => (flaw, Some(config)),
        _ => return Next::Await(attempt),
    };

    let job_uid = attempt.job.uid().unwrap_or_default();
    if failed.is_some_and(|failed| failed.job_uid == job_uid) {
        return if is_due { Next::Discard(attempt) } else { Next::Rest };
    }
    let attempts = standing.map_or(1, |failed| failed.attempts.saturating_add(1));
    Next::Record(FailedInspection {
        reason: failure.reason.to_string(),
        message: failure.message,
        description: config.as_ref().map(stored::write_config).unwrap_or_default(),
        generation,
        job_uid,
        attempts,
        retry_time: Some(Time(whole_seconds(now + back_off(FIRST_RETRY, attempts.unsigned_abs())))),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use plimsoll_protocol::{Failure, Reason};
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, object, pod, smollm2};

    fn job(name: &str, question: &str, uid: &str) -> Job {
        object(json!({"metadata": {"name": name, "uid": uid, "labels": {labels::INSPECTION: question}}}))
    }

    fn answered(job: Job, answer: &Inspection) -> [Attempt; 1] {
        let exit = json!({"exitCode": 0, "message": json!(answer).to_string()});
        let status = json!({"containerStatuses": [{"name": "inspect", "state": {"terminated": exit}}]});
        [Attempt { job: Arc::new(job), pod: Some(Arc::new(pod("p", "", status))) }]
    }

    fn not_found() -> Inspection {
        Inspection::Failed(Failure::new(Reason::ModelNotFound, "no such folder"))
    }

    fn recorded(next: Next) -> FailedInspection {
        let Next::Record(failed) = next else { panic!("{next:?}") };
        failed
    }

    #[test]
    fn another_jobs_success_is_used_if_it_had_the_same_question() {
        let next = |attempts| decide(&job("mine", "q", ""), attempts, None, 1, at(0));
        let found = Inspection::Found(smollm2());
        let same = answered(job("theirs", "q", "1"), &found);
        let different = answered(job("theirs", "r", "1"), &found);
        let failed = answered(job("theirs", "q", "1"), &not_found());
        assert_eq!([next(&same), next(&different), next(&failed)], [Next::Use(smollm2()), Next::Start, Next::Start]);
    }

    #[test]
    fn a_failure_is_counted_once_and_retried_ever_more_slowly() {
        let (wanted, first) = (job("j", "q", ""), answered(job("j", "q", "1"), &not_found()));
        let failed = recorded(decide(&wanted, &first, None, 1, at(0)));
        assert_eq!(decide(&wanted, &first, Some(&failed), 1, at(9)), Next::Rest);
        assert_eq!(decide(&wanted, &[], Some(&failed), 1, at(9)), Next::Rest);
        assert_eq!(decide(&wanted, &first, Some(&failed), 1, at(10)), Next::Discard(&first[0]));
        assert_eq!(decide(&wanted, &[], Some(&failed), 1, at(10)), Next::Start);

        let second = answered(job("j", "q", "2"), &not_found());
        let again = recorded(decide(&wanted, &second, Some(&failed), 1, at(12)));
        assert_eq!((again.attempts, again.retry_time), (2, Some(Time(at(32)))));
    }

    #[test]
    fn a_model_with_a_flaw_is_planned_but_not_pinned() {
        let flawed = Inspected { flaw: Some(Failure::new(Reason::InvalidModel, "no weights")), ..smollm2() };
        let attempts = answered(job("j", "q", "1"), &Inspection::Found(flawed.clone()));
        let read = stored::read_failure(&recorded(decide(&job("j", "q", ""), &attempts, None, 1, at(0)))).unwrap();
        assert_eq!((read.config, read.flaw, read.commit), (flawed.config, flawed.flaw, None));
    }

    #[test]
    fn an_edit_is_tried_at_once() {
        let (wanted, first) = (job("j", "q", ""), answered(job("j", "q", "1"), &not_found()));
        let failed = recorded(decide(&wanted, &first, None, 1, at(0)));
        assert_eq!(decide(&wanted, &first, Some(&failed), 2, at(1)), Next::Discard(&first[0]));
        assert_eq!(decide(&wanted, &[], Some(&failed), 2, at(1)), Next::Start);
    }
}
