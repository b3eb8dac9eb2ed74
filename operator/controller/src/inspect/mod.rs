//! Learns a model's shape and commit: from the status if it is there, or else from a Job.

mod attempt;
mod decide;
mod stored;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use plimsoll_api::labels;
use plimsoll_protocol::Inspected;

use self::attempt::Attempt;
use self::decide::{Next, decide};
use crate::cause::{Cause, Halt, Reason};
use crate::context::Context;
use crate::model::{Model, owns};
use crate::status::Findings;
use crate::validate::Valid;
use crate::{children, job, observe, wording};

const JOB: &str = "inspect Job";

/// A model that is returned with a flaw may be planned, but must not be served.
pub(crate) async fn inspect(context: &Context, valid: &Valid<'_>, findings: &mut Findings) -> Result<Inspected, Halt> {
    let (model, uri) = (valid.model, &valid.spec.model.uri);
    let attempts = job::attempts(context, model, labels::INSPECTION);
    if let Some(known) = findings.model.as_ref().filter(|known| known.uri == *uri).and_then(stored::read_model) {
        findings.failed_inspection = None;
        abandon(context, model, &attempts, None).await?;
        return Ok(known);
    }

    let job = children::inspect_job(valid, &context.engine);
    abandon(context, model, &attempts, Some(&job)).await?;
    match decide(&job, &attempts, findings.failed_inspection.as_ref(), model.generation(), Timestamp::now()) {
        Next::Use(found) => {
            findings.model = Some(stored::write_model(uri, &found));
            findings.failed_inspection = None;
            return Ok(found);
        }
        Next::Start => job::start(context, model, &job).await.map_err(Halt::api(JOB))?,
        Next::Await(attempt) => observe::check_job(context, &attempt.job, attempt.pod.as_deref()).await?,
        Next::Record(failed) => findings.failed_inspection = Some(failed),
        Next::Discard(attempt) => job::delete(context, model, &attempt.job).await.map_err(Halt::api(JOB))?,
        Next::Rest => {}
    }
    // A failure stands while it is retried, so that the conditions do not flap.
    let standing = findings.failed_inspection.as_ref().filter(|failed| failed.generation == model.generation());
    match standing.map(stored::read_failure) {
        Some(outcome) => outcome.map_err(|failure| wording::failure(&failure).into()),
        None => Err(Cause::new(Reason::Inspecting, format!("The Job {} is looking at {uri}", job.name_any())).into()),
    }
}

/// Deletes the resource's unanswered Jobs, other than `wanted`. Any resource that shared one starts its own.
async fn abandon(context: &Context, model: &Model, attempts: &[Attempt], wanted: Option<&Job>) -> Result<(), Halt> {
    for attempt in attempts {
        let is_wanted = wanted.is_some_and(|wanted| wanted.metadata.name == attempt.job.metadata.name);
        if owns(model, &*attempt.job) && !is_wanted && attempt.answer().is_none() {
            job::delete(context, model, &attempt.job).await.map_err(Halt::api(JOB))?;
        }
    }
    Ok(())
}
