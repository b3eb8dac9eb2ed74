//! One pass over one resource.

use std::time::Duration;

use jiff::Timestamp;
use kube::runtime::controller::Action;

use crate::cause::{Halt, Outlook, namespace_is_ending};
use crate::claim::ExclusiveClaim;
use crate::context::Context;
use crate::model::{Model, is_ending};
use crate::observe::Sighting;
use crate::recover::{InPlace, Room};
use crate::status::{Findings, Summary};
use crate::validate::validate;
use crate::{apply, children, inspect, observe, recover, size, status, warnings, wording};

/// Goes as far towards the spec as it can, and then, however far that was, says how things stand.
pub(crate) async fn reconcile(model: &Model, context: &Context) -> Result<Action, kube::Error> {
    // Owner references do the cleaning up.
    if is_ending(model) {
        return Ok(Action::await_change());
    }
    let pods = observe::pods(context, model).await;
    let mut findings = Findings::remembered(model);
    (findings.news, findings.counted) = recover::count(&model.status, &pods, Timestamp::now());
    let halt = match converge(model, context, &pods, &mut findings).await {
        Ok(()) => None,
        Err(Halt::Api { error, .. }) if namespace_is_ending(&error) => return Ok(Action::await_change()),
        Err(halt) if findings.template.is_some() => Some(halt),
        // The pods that are serving stay as they are, but can still be scaled.
        Err(halt) => Some(apply::replicas_only(context, model, &pods).await.err().unwrap_or(halt)),
    };
    let fleet = observe::fleet(context, model, &pods, findings.template.as_deref()).await;
    let summary = Summary::new(model, findings, halt.as_ref().map(Halt::cause), &fleet, &pods, Timestamp::now());
    status::publish(&context.client, model, &summary).await?;

    match halt {
        Some(Halt::Api { error, .. }) => Err(error),
        _ => Ok(Action::requeue(next_look(summary.outlook))),
    }
}

async fn converge(model: &Model, context: &Context, pods: &[Sighting], findings: &mut Findings) -> Result<(), Halt> {
    let valid = validate(model)?;
    let exclusive_claim = ExclusiveClaim::of(&context.client, &valid).await;
    findings.warnings = warnings::warnings(valid.spec, exclusive_claim.as_ref());
    let inspected = inspect::inspect(context, &valid, findings).await?;

    let estimate = size::estimate(&valid, &inspected)?;
    findings.planned = Some(estimate.figures());
    let needs = estimate.needs(&valid)?;
    // After the plan: there is no point in mending the files of a model that will not fit.
    if let Some(flaw) = &inspected.flaw {
        return Err(wording::failure(flaw).into());
    }

    let recorded = findings.recovery.clone();
    let pod = children::model_pod(&valid, &context.engine, &inspected, &needs, &recorded);
    let template = pod.metadata.as_ref().and_then(children::template_digest).unwrap_or_default().to_owned();
    let deployment = children::deployment(&valid, pod, observe::rollout(pods, &template, exclusive_claim.is_some()));
    apply::children(context, model, children::service(&valid), deployment).await?;
    findings.template = Some(template.clone());
    findings.served_names = valid.served_names();

    let current: Vec<_> = pods.iter().filter(|seen| seen.is_live() && seen.is_of(&template)).collect();
    let room = || Room::new(&valid, &inspected, &estimate, &needs);
    recover::respond(&mut findings.recovery, &mut findings.news, &current, room, Timestamp::now());
    findings.recovery.in_template |= recover::tend(context, &valid, &recorded, &current).await? == InPlace::Fails;
    recover::exhausted(&findings.recovery, &current, Timestamp::now()).map_or(Ok(()), |cause| Err(cause.into()))
}

/// Watches and the poll of the sidecars bring most news. An event and a retry's time have to be looked for.
fn next_look(outlook: Option<Outlook>) -> Duration {
    Duration::from_secs(match outlook {
        Some(Outlook::Progress) => 2,
        Some(Outlook::Trouble | Outlook::Stalled) => 5,
        None => 60,
    })
}
