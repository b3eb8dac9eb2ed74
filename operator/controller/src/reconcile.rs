//! One pass over one resource.

use std::time::Duration;

use jiff::Timestamp;
use kube::runtime::controller::Action;

use crate::children::claim::ExclusiveClaim;
use crate::children::{apply, inherit, revert};
use crate::observe::{Circumstances, PodState};
use crate::pin::{Given, Pin, PinDecision};
use crate::recover::{InPlace, NodeCapacity};
use crate::resource::model::{ModelResource, is_ending};
use crate::resource::validate::{Valid, validate};
use crate::runtime::cache::child;
use crate::runtime::context::Context;
use crate::status::cause::{Halt, Outlook, namespace_is_ending};
use crate::status::{Findings, Summary};
use crate::status::{messages, names, warnings};
use crate::{adapters, children, inspect, key, observe, recover, scale, size, status};

/// Goes as far towards the spec as it can, and then, however far that was, says how things stand.
pub(crate) async fn reconcile(model: &ModelResource, context: &Context) -> Result<Action, kube::Error> {
    // Owner references do the cleaning up.
    if is_ending(model) {
        return Ok(Action::await_change());
    }
    let pods = observe::pods(context, model).await;
    let mut findings = Findings::remembered(model);
    (findings.pending_events, findings.counted) = recover::count(&model.status, &pods, Timestamp::now());
    findings.replicas = scale::desired(context, model, &pods);
    findings.url = Some(children::url(model, context.installation.gateway_url.as_deref()));

    let halt = match converge(model, context, &pods, &mut findings).await {
        Ok(()) => None,
        Err(Halt::Api { error, .. }) if namespace_is_ending(&error) => return Ok(Action::await_change()),
        Err(halt) if findings.template.is_some() => Some(halt),
        // The pods that are serving stay as they are, if they check the keys, but can still be scaled.
        Err(halt) => {
            Some(apply::all_but_template(context, model, findings.replicas, &pods, None).await.err().unwrap_or(halt))
        }
    };
    inherit::relabel(context, model, &pods).await;
    adapters::annotate(context, model, &findings, &pods).await;
    findings.adapters = findings.adapters.into_iter().map(|it| adapters::hear(it, &pods)).collect();
    findings.warnings.extend(adapters::warnings(&findings.adapters));
    findings.warnings.extend(revert::standing(model, context.memos.with(model, |memo| memo.reverted.clone())));
    if context.has_gateway() {
        let rivals = names::serving(&context.cache.models, model.namespace(), &findings.served_names);
        findings.warnings.extend(names::warnings(model, &findings.served_names, &rivals));
    }
    findings.warnings.extend(model.keys().filter(|_| apply::needs_fence(context, model, &pods)).map(warnings::fenced));
    let fleet = observe::fleet(context, model, &pods, findings.template.as_deref()).await;
    let summary = Summary::new(model, findings, halt.as_ref().map(Halt::cause), &fleet, &pods, Timestamp::now());
    status::publish(&context.client, model, &summary).await?;

    match halt {
        Some(Halt::Api { error, .. }) => Err(error),
        _ => Ok(Action::requeue(next_look(model, &summary, &pods))),
    }
}

async fn converge(
    model: &ModelResource,
    context: &Context,
    pods: &[PodState],
    findings: &mut Findings,
) -> Result<(), Halt> {
    let mut valid = Valid { platform: context.platform().await?, ..validate(model)? };
    let of_adapters = adapters::make_room(context, &mut valid, findings).await;
    key::check(context, &valid, &mut findings.api_key).await;
    let of_model = ExclusiveClaim::of(context, &valid).await;
    let exclusive_claim = of_model.clone().or(of_adapters);
    findings.warnings = warnings::warnings(valid.spec, exclusive_claim.as_ref(), context.has_gateway());

    let (recorded, deployment) = (findings.recovery.clone(), child(&context.cache.deployments, model));
    let given = Given {
        pinned: findings.engine.as_ref(),
        deployed: deployment.as_deref().and_then(children::deployed_template),
        offered: &context.engine,
        update: context.installation.engine_update,
    };
    let pin = Pin::new(&valid, &recorded, given);
    findings.warnings.extend(warnings::outdated(&valid, &pin.engine, &context.engine));
    let inspected = inspect::inspect(context, &valid, &pin.engine, of_model.is_some(), findings).await?;

    let mut estimate = size::estimate(&valid, &inspected)?;
    // That engine plans for itself, and it fitted when it was pinned.
    findings.planned = match pin.keeps_another_engine && estimate.waive_shortfall() {
        true => model.status.plan.as_ref().and_then(|plan| plan.planned.clone()),
        false => Some(estimate.figures()),
    };
    let needs = estimate.needs(&valid)?;
    // After the plan: there is no point in mending the files of a model that will not fit.
    if let Some(flaw) = &inspected.flaw {
        return Err(messages::failure(flaw).into());
    }

    if let Some(claim) = children::DeviceClaim::of(&valid, &needs) {
        claim.create(context, &valid, pods).await?;
    }
    let pod = children::model_pod(&valid, &pin.engine, &inspected, &needs, &recorded);
    let PinDecision { template, mut pinned } = pin.choose(pod);
    let given = Circumstances {
        has_exclusive_claim: exclusive_claim.is_some(),
        has_gateway: context.has_gateway(),
        is_fenced: apply::needs_fence(context, model, pods),
    };
    let rollout = observe::rollout(pods, &pinned.template, given, Timestamp::now());
    let deployment = template.map(|pod| children::deployment(&valid, pod, findings.replicas, rollout));
    let keeps_template = deployment.is_none();
    apply::children(context, model, children::service(model, given.is_fenced), deployment).await?;
    if keeps_template {
        let strategy = children::strategy(rollout, children::can_spare_one(&valid, findings.replicas));
        apply::all_but_template(context, model, findings.replicas, pods, Some(strategy)).await?;
    }
    let current: Vec<_> = pods.iter().filter(|seen| seen.is_live() && seen.is_of(&pinned.template)).collect();
    pinned.is_untried &= !current.iter().any(|seen| seen.is_ready());
    findings.previous_model.take_if(|_| pods.iter().filter(|seen| seen.is_live()).count() == current.len());
    findings.adapters = adapters::wanted(&valid, &findings.adapters);
    let reachable = findings.adapters.iter().filter(|it| it.source.is_some()).map(|it| it.name.clone());
    findings.served_names = valid.served_names().into_iter().chain(reachable).collect();
    (findings.template, findings.engine) = (Some(pinned.template.clone()), Some(pinned));

    let room = || NodeCapacity::new(&valid, &inspected, &estimate, &needs);
    recover::respond(&mut findings.recovery, &mut findings.pending_events, &current, room, Timestamp::now());
    match recover::tend(context, &valid, &recorded, &current).await? {
        InPlace::Works => {}
        InPlace::Fails => findings.recovery.in_template = true,
        InPlace::Refused(why) => recover::take_back(&mut findings.recovery, &why, &room(), Timestamp::now()),
    }
    apply::budget(context, model, children::disruption_budget(&valid, findings.replicas, findings.engine.as_ref()))
        .await?;
    apply::headless_service(context, model, pods).await?;
    recover::exhausted(&findings.recovery, &current, Timestamp::now()).map_or(Ok(()), |cause| Err(cause.into()))
}

/// Watches and the poll of the sidecars bring most news. Demand, an event and a retry's time have to be looked for.
fn next_look(model: &ModelResource, summary: &Summary, pods: &[PodState]) -> Duration {
    Duration::from_secs(match summary.outlook {
        _ if model.autoscales() && summary.status.ready_replicas > 0 => 2,
        Some(Outlook::Progress) => 2,
        Some(Outlook::Trouble | Outlook::Stalled) => 5,
        None if pods.iter().any(PodState::is_resizing) => 5,
        None if !summary.status.adapters.iter().all(adapters::is_settled) => 5,
        None => 60,
    })
}
