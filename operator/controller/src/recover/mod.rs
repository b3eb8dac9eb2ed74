//! Counts what has befallen the pods, chooses remedies, and puts them into effect.
//!
//! A remedy is first written to the status, and carried out by the pass that reads it there. So none is taken twice or
//! goes unrecorded, wherever the operator is stopped. Remedies change live pods and not their template, because a pod
//! that is replaced takes its held requests with it.

mod capacity;
mod count;
mod exits;
mod incident;
mod remedy;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, ResourceExt};
use plimsoll_api::{Recovery, labels};
use plimsoll_plan::Bytes;
use serde_json::{Value, json};

pub(crate) use self::capacity::NodeCapacity;
pub(crate) use self::count::count;
pub(crate) use self::incident::{Kind, PendingEvent, is_recent, record};
pub(crate) use self::remedy::{exhausted, in_force, respond, take_back};
use crate::children::{ENGINE, SIDECAR};
use crate::observe::{PodState, condition};
use crate::resource::validate::Valid;
use crate::runtime::context::Context;
use crate::status::cause::Halt;

/// How long a node may put off a resize for want of room, before the raise is taken back.
const DEFERRAL_SECONDS: i64 = 30;

/// Whether raised limits reach the pods without a new template.
pub(crate) enum InPlace {
    Works,
    /// The cluster cannot resize pods.
    Fails,
    /// A node or a quota has no room for the raise, and might have none for a new pod either.
    Refused(String),
}

/// Brings `pods` into line with the remedies that the status records.
pub(crate) async fn tend(
    context: &Context,
    valid: &Valid<'_>,
    recorded: &Recovery,
    pods: &[&PodState],
) -> Result<InPlace, Halt> {
    let api = Api::<Pod>::namespaced(context.client.clone(), valid.model.namespace());
    let params = PatchParams { field_manager: Some(labels::MANAGER.into()), ..PatchParams::default() };
    let mut in_place = InPlace::Works;
    for seen in pods {
        let (name, uid) = (seen.pod.name_any(), seen.pod.uid());
        if recorded.replaced.iter().any(|it| Some(&it.uid) == uid.as_ref()) && !seen.holds_requests() {
            let this_one = DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
            unless_gone(api.delete(&name, &this_one).await).map_err(Halt::api("pod's deletion"))?;
            continue;
        }
        if should_step_down(valid, recorded, seen) {
            let patch = json!({"metadata": {"annotations": {labels::STEP_DOWN: recorded.steps_down.to_string()}}});
            unless_gone(api.patch(&name, &params, &Patch::Merge(patch)).await).map_err(Halt::api("pod's step down"))?;
        }
        if let Some(patch) = resize(valid, recorded, seen) {
            match unless_gone(api.patch_subresource("resize", &name, &params, &Patch::Strategic(patch)).await) {
                // There is no such subresource before Kubernetes 1.33, and not every node or pod allows it.
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 405 | 422) => in_place = InPlace::Fails,
                Err(kube::Error::Api(status)) if status.code == 403 => in_place = InPlace::Refused(status.message),
                resized => resized.map_err(Halt::api("pod's larger memory limit"))?,
            }
        } else if has_no_room(&seen.pod, Timestamp::now()) && remedy::raises_a_limit(recorded) {
            in_place = InPlace::Refused(format!("the node of the pod {name} has no room for it"));
        }
    }
    Ok(in_place)
}

/// A 404 that names no object is about the route, and stays an error.
fn unless_gone<T>(outcome: Result<T, kube::Error>) -> Result<(), kube::Error> {
    match outcome {
        Err(kube::Error::Api(status)) if status.is_conflict() => Ok(()),
        Err(kube::Error::Api(status)) if status.code == 404 && status.details.iter().any(|it| !it.name.is_empty()) => {
            Ok(())
        }
        outcome => outcome.map(drop),
    }
}

/// A step restarts the worker, so a replica that serves and has never been killed is left in peace.
fn should_step_down(valid: &Valid, recorded: &Recovery, seen: &PodState) -> bool {
    let was_killed = valid.model.status.oom.recent.iter().any(|oom| Some(&oom.pod) == seen.pod.metadata.name.as_ref());
    seen.steps_given() < recorded.steps_down && (was_killed || !seen.is_ready())
}

/// The patch that gives the pod its raised limits, unless it has them. A request that the user chose stays.
fn resize(valid: &Valid, recorded: &Recovery, seen: &PodState) -> Option<Value> {
    let raises = [
        ("containers", ENGINE, recorded.engine_memory_bytes, valid.memory.request.is_none()),
        ("initContainers", SIDECAR, recorded.sidecar_memory_bytes, true),
    ];
    let lists = raises.into_iter().filter_map(|(list, name, raised, with_request)| {
        let limit = remedy::bytes(raised).filter(|&raised| seen.memory_limit(name) < Some(raised))?;
        // Between two runs of a container, the kubelet may raise its cgroup and leave the pod's as it was.
        if seen.is_between_runs(name) {
            return None;
        }
        let memory = json!({"memory": Bytes::quantity(limit)});
        let resources = json!({"limits": memory, "requests": if with_request { memory.clone() } else { json!({}) }});
        Some((list.into(), json!([{"name": name, "resources": resources}])))
    });
    let spec: serde_json::Map<_, _> = lists.collect();
    (!spec.is_empty()).then(|| json!({"spec": spec}))
}

fn has_no_room(pod: &Pod, now: Timestamp) -> bool {
    condition(pod, "PodResizePending").is_some_and(|pending| {
        let waited = pending.last_transition_time.as_ref().map_or(0, |since| now.duration_since(since.0).as_secs());
        pending.reason.as_deref() == Some("Infeasible") || waited >= DEFERRAL_SECONDS
    })
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;
    use crate::fixtures::{at, model, object, pod, pod_state, ready};
    use crate::resource::validate::validate;

    #[test]
    fn a_resize_raises_what_is_short_and_keeps_the_users_request() {
        let patch = |spec: Value, mib: i64| {
            let recorded = Recovery { engine_memory_bytes: Some(mib << 20), ..Recovery::default() };
            resize(&validate(&model(spec)).unwrap(), &recorded, &pod_state(ready(), json!({})))
        };
        let resources = |spec| patch(spec, 900).unwrap()["spec"]["containers"][0]["resources"].take();
        assert_eq!(resources(json!({})), json!({"limits": {"memory": "900Mi"}, "requests": {"memory": "900Mi"}}));
        assert_eq!(resources(json!({"resources": {"requests": {"memory": "1Mi"}}}))["requests"], json!({}));
        assert_eq!(patch(json!({}), 800), None);
    }

    #[test]
    fn a_container_is_not_resized_while_it_is_down() {
        let recorded = Recovery { engine_memory_bytes: Some(900 << 20), ..Recovery::default() };
        let is_resized = |state: Value, last: Value| {
            let status = json!({"containerStatuses": [{"name": ENGINE, "state": state, "lastState": last}]});
            resize(&validate(&model(json!({}))).unwrap(), &recorded, &pod_state(status, json!({}))).is_some()
        };
        let (killed, waiting) = (json!({"terminated": {"exitCode": 137}}), json!({"waiting": {}}));
        assert!(!is_resized(killed.clone(), json!({})) && !is_resized(waiting.clone(), killed.clone()));
        assert!(is_resized(waiting, json!({})) && is_resized(json!({"running": {}}), killed));
    }

    #[test]
    fn a_node_that_lacks_room_is_waited_for_but_not_for_long() {
        let pending = |reason: &str| {
            let it =
                json!({"type": "PodResizePending", "status": "True", "reason": reason, "lastTransitionTime": at(0)});
            pod("p", "t", json!({"conditions": [it]}))
        };
        assert!(has_no_room(&pending("Infeasible"), at(0)));
        assert!(!has_no_room(&pending("Deferred"), at(29)));
        assert!(has_no_room(&pending("Deferred"), at(30)));
    }

    #[test]
    fn a_missing_pod_is_told_from_a_missing_subresource() {
        let missing = |details: Value| {
            let status: Status = object(json!({"code": 404, "reason": "NotFound", "details": details}));
            unless_gone::<()>(Err(kube::Error::Api(status.boxed())))
        };
        assert!(missing(json!({"name": "p", "kind": "pods"})).is_ok());
        assert!(missing(json!({})).is_err());
    }
}
