//! Learns a model's config, and its commit or fingerprint: from the status if it is there, or else from a Job.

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
use crate::resource::model::{ModelResource, owns};
use crate::resource::validate::{Source, Valid};
use crate::runtime::context::Context;
use crate::runtime::job;
use crate::runtime::options::Engine;
use crate::status::Findings;
use crate::status::cause::{Cause, Halt, Reason};
use crate::status::messages;
use crate::{children, observe};

const JOB: &str = "inspect Job";

/// A model that is returned with a flaw may be planned, but must not be served.
/// `engine` is the one that would serve it, so that it refuses now what it would refuse then.
pub(crate) async fn inspect(
    context: &Context,
    valid: &Valid<'_>,
    engine: &Engine,
    has_exclusive_claim: bool,
    findings: &mut Findings,
) -> Result<Inspected, Halt> {
    let (model, uri) = (valid.model, &valid.spec.model.uri);
    let attempts = job::attempts(context, model, labels::INSPECTION);
    let pinned = findings.model.clone().filter(|known| model.asks_for(known));
    let takes_fingerprint = engine.checks_files() && matches!(valid.source, Source::Claim { .. });
    // A model that has moved to such an engine gets one too, unless its pods may keep a Job from the claim.
    let lacks_fingerprint =
        takes_fingerprint && !has_exclusive_claim && pinned.as_ref().is_some_and(|it| it.fingerprint.is_none());
    if let Some(known) = pinned.as_ref().filter(|_| !lacks_fingerprint).and_then(stored::read_model) {
        findings.failed_inspection = None;
        abandon(context, model, &attempts, None).await?;
        return Ok(known);
    }

    let (commit, fingerprint) = pinned.map(|it| (it.commit, it.fingerprint)).unwrap_or_default();
    let fingerprint = valid.spec.model.fingerprint.clone().or(fingerprint).filter(|it| !it.is_empty());
    let job = children::inspect_job(valid, engine, commit.as_deref(), fingerprint.as_deref());
    abandon(context, model, &attempts, Some(&job)).await?;
    match decide(&job, &attempts, findings.failed_inspection.as_ref(), model.generation(), Timestamp::now()) {
        Next::Use(found) => {
            // The edit may yet be refused or undone, and the branch may have moved since the pods' commit.
            let served = findings.model.take().filter(|known| findings.engine.is_some() && !model.asks_for(known));
            findings.previous_model = findings.previous_model.take().or(served);
            let known = findings.model.insert(stored::write_model(uri, &found));
            // An image of the user's may give none, and is not asked again.
            known.fingerprint = known.fingerprint.take().or(takes_fingerprint.then(String::new));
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
        Some(outcome) => outcome.map_err(|failure| messages::failure(&failure).into()),
        None => Err(Cause::new(Reason::Inspecting, format!("The Job {} is looking at {uri}", job.name_any())).into()),
    }
}

/// Deletes the resource's unanswered Jobs, other than `wanted`. Any resource that shared one starts its own.
async fn abandon(
    context: &Context,
    model: &ModelResource,
    attempts: &[Attempt],
    wanted: Option<&Job>,
) -> Result<(), Halt> {
    for attempt in attempts {
        let is_wanted = wanted.is_some_and(|wanted| wanted.metadata.name == attempt.job.metadata.name);
        if owns(model, &*attempt.job) && !is_wanted && attempt.answer().is_none() {
            job::delete(context, model, &attempt.job).await.map_err(Halt::api(JOB))?;
        }
    }
    Ok(())
}
