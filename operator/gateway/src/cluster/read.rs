//! What the gateway takes from a ModelDeployment and from a pod.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use plimsoll_api::{ApiKeys, ModelDeployment, ModelDeploymentStatus, labels};
use plimsoll_protocol::HubModel;
use serde::Deserialize;
use serde_json::Value;

use crate::{Endpoint, KeyChecker, KeyState, Listing, ModelId};

/// Reading one never fails, because a failure would end the watch for every model.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ModelDeployment)]
pub(super) struct Stored {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

pub(super) fn listing(model: &Stored) -> Option<(ModelId, Listing)> {
    let id = ModelId { namespace: model.namespace()?, name: model.name_any() };
    let status = ModelDeploymentStatus::read(model.status.clone());
    let stalled = status.condition("Stalled").filter(|stalled| stalled.status == "True");
    let state = stalled.or(status.condition("Ready")).map_or("The operator has yet to see it", |it| &it.reason);
    let key = ApiKeys::of_spec(&model.spec).map(|keys| {
        let failed =
            status.api_key.as_ref().filter(|check| check.secret == keys.to_string() && check.failure.is_some());
        KeyState { keys, failed: failed.and_then(|check| Some(check.check_time.as_ref()?.0)) }
    });
    let listing = Listing {
        created: model.creation_timestamp().map_or(0, |time| time.0.as_second()),
        traffic_weight: u32::deserialize(&model.spec["trafficWeight"]).ok(),
        max_context: status.plan.as_ref().and_then(|plan| plan.limits).map(|limits| limits.max_context),
        is_asleep: model.status["desiredReplicas"] == 0,
        is_stalled: stalled.is_some(),
        // Only the reason, since a condition's message is for those who may read the resource.
        state: format!("Its state: {state}"),
        key,
        is_pending: status.served_names.is_empty(),
        served_names: if status.served_names.is_empty() { names_in_spec(model) } else { status.served_names },
    };
    model.metadata.deletion_timestamp.is_none().then_some((id, listing))
}

/// The names are a resource's from its creation. Until it had a status, another namespace could answer to them.
fn names_in_spec(model: &Stored) -> Vec<String> {
    Vec::deserialize(&model.spec["servedNames"]).unwrap_or_else(|_| {
        let hub = model.spec["model"]["uri"].as_str().and_then(|uri| uri.parse::<HubModel>().ok());
        [model.name_any()].into_iter().chain(hub.map(|hub| hub.id().into())).collect()
    })
}

pub(super) fn endpoint(pod: &Pod) -> Option<(ModelId, Endpoint)> {
    let keys = ApiKeys::of_pod(pod.spec.as_ref()?);
    Some((model_by(pod, labels::MODEL)?, Endpoint { api: address(pod, "http")?, admin: address(pod, "admin")?, keys }))
}

pub(super) fn checker(pod: &Pod) -> Option<(ModelId, KeyChecker)> {
    let checker = KeyChecker { address: address(pod, "http")?, keys: ApiKeys::of_pod(pod.spec.as_ref()?)? };
    Some((model_by(pod, labels::KEY_OF)?, checker))
}

fn model_by(pod: &Pod, label: &str) -> Option<ModelId> {
    Some(ModelId::new(pod.metadata.namespace.as_ref()?, pod.labels().get(label)?))
}

/// Nothing, unless the pod is ready and not ending. A mesh may add containers, with ports of the same names.
fn address(pod: &Pod, port_name: &str) -> Option<SocketAddr> {
    let (spec, status) =
        (pod.spec.as_ref()?, pod.status.as_ref().filter(|_| pod.metadata.deletion_timestamp.is_none())?);
    status.conditions.as_ref()?.iter().find(|it| it.type_ == "Ready" && it.status == "True")?;
    let mut containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let ours = containers.find(|container| ["sidecar", "check-keys"].contains(&&*container.name))?;
    let port = ours.ports.as_ref()?.iter().find(|port| port.name.as_deref() == Some(port_name))?;
    Some(SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, port.container_port.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn listed(spec: Value, status: Value) -> Listing {
        let stored = json!({"metadata": {"namespace": "team", "name": "chat"}, "spec": spec, "status": status});
        listing(&serde_json::from_value(stored).unwrap()).unwrap().1
    }

    #[test]
    fn a_key_is_needed_whatever_the_status_says_and_a_check_of_another_secret_does_not_count() {
        let spec = json!({"apiKeySecret": {"name": "keys", "key": "chat"}});
        let checked =
            |secret| json!({"apiKey": {"secret": secret, "failure": "f", "checkTime": "2026-01-01T00:00:00Z"}});
        assert!(listed(spec.clone(), checked("keys/chat")).key.unwrap().failed.is_some());
        for status in [checked("keys/other"), json!({"replicas": "unreadable"}), json!(null)] {
            let listing = listed(spec.clone(), status);
            assert_eq!((listing.key.unwrap().failed, listing.served_names), (None, vec!["chat".into()]));
        }
        assert_eq!(listed(json!({}), checked("keys/chat")).key, None);
    }

    #[test]
    fn a_resource_has_its_names_before_it_has_a_status() {
        let names = |spec| listed(spec, json!(null)).served_names;
        assert_eq!(names(json!({"model": {"uri": "hf://acme/tiny@v2"}})), ["chat", "acme/tiny"]);
        assert_eq!(names(json!({"model": {"uri": "hf://acme/tiny"}, "servedNames": ["acme/own"]})), ["acme/own"]);
        assert_eq!(names(json!({"model": {"uri": "pvc://acme/tiny"}})), ["chat"]);
        let statuses = [json!(null), json!({"servedNames": ["chat"]})];
        assert_eq!(statuses.map(|status| listed(json!({}), status).is_pending), [true, false]);
    }

    #[test]
    fn a_pod_is_sent_to_only_while_it_is_ready_and_not_ending() {
        let address = |ready: &str, deleted: Option<&str>| {
            let ports = json!([{"name": "admin", "containerPort": 9000}, {"name": "http", "containerPort": 8000}]);
            let pod = json!({
                "metadata": {"namespace": "team", "labels": {labels::MODEL: "chat"}, "deletionTimestamp": deleted},
                "spec": {"containers": [], "initContainers": [{"name": "sidecar", "ports": ports}]},
                "status": {"podIP": "2001:db8::7", "conditions": [{"type": "Ready", "status": ready}]},
            });
            endpoint(&serde_json::from_value(pod).unwrap()).map(|(_, endpoint)| endpoint.api.to_string())
        };
        assert_eq!(address("True", None).unwrap(), "[2001:db8::7]:8000");
        assert_eq!([address("False", None), address("True", Some("2026-01-01T00:00:00Z"))], [None, None]);
    }
}
