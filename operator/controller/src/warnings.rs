//! What does not stop a model from serving, but must not pass in silence.

use plimsoll_api::{ModelDeploymentSpec, Warning};

use crate::children::is_reserved_label;
use crate::claim::ExclusiveClaim;

pub(crate) fn warnings(spec: &ModelDeploymentSpec, claim: Option<&ExclusiveClaim>) -> Vec<Warning> {
    let not_implemented = |field: &str, effect: &str| {
        warning("NotImplemented", format!("This release does not act on spec.{field}: {effect}"))
    };
    let reserved_labels = spec.pod.labels.iter().flatten().filter(|(key, _)| is_reserved_label(key)).map(|(key, _)| {
        warning("ReservedLabel", format!("{key} in spec.pod.labels is left out, because the operator sets it"))
    });
    let grows = spec.memory.as_ref().is_some_and(|memory| memory.grow_to.is_some());
    let is_limited = spec.resources.limits.as_ref().is_some_and(|limits| limits.contains_key("memory"));
    [
        claim.filter(|_| spec.replicas > 1).map(|claim| unshareable(claim, spec.replicas)),
        spec.autoscaling.as_ref().map(|_| not_implemented("autoscaling", "spec.replicas decides")),
        (grows && is_limited).then(|| {
            let message = "spec.memory.growTo has no effect: the limit in spec.resources is never raised";
            warning("GrowToIgnored", message.into())
        }),
    ]
    .into_iter()
    .flatten()
    .chain(reserved_labels.take(8))
    .collect()
}

fn unshareable(ExclusiveClaim { name, mode }: &ExclusiveClaim, replicas: i32) -> Warning {
    let user = if mode == "ReadWriteOncePod" { "one pod" } else { "the pods of one node" };
    let message = format!(
        "The claim {name} is {mode}, so only {user} can use it, but spec.replicas is {replicas}. \
         Use a ReadOnlyMany or ReadWriteMany claim"
    );
    warning("ReadWriteOnceClaim", message)
}

fn warning(reason: &str, message: String) -> Warning {
    Warning { reason: reason.into(), message }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{model, object};

    fn reasons(spec: Value, modes: &[&str]) -> Vec<String> {
        let claim = object(json!({"metadata": {"name": "c"}, "spec": {"accessModes": modes}}));
        warnings(&model(spec).spec.unwrap(), ExclusiveClaim::new(&claim).as_ref())
            .into_iter()
            .map(|warning| warning.reason)
            .collect()
    }

    #[test]
    fn only_several_replicas_on_a_claim_for_one_node_are_warned_of() {
        assert_eq!(reasons(json!({"replicas": 2}), &["ReadWriteOnce"]), ["ReadWriteOnceClaim"]);
        assert!(reasons(json!({"replicas": 1}), &["ReadWriteOnce"]).is_empty());
        assert!(reasons(json!({"replicas": 2}), &["ReadWriteOnce", "ReadOnlyMany"]).is_empty());
    }

    #[test]
    fn nothing_is_ignored_in_silence() {
        let spec = json!({
            "memory": {"growTo": "2Gi"},
            "resources": {"limits": {"memory": "1Gi"}},
            "autoscaling": {},
            "pod": {"labels": {"plimsoll.dev/model": "x", "a": "b"}},
        });
        assert_eq!(reasons(spec, &[]), ["NotImplemented", "GrowToIgnored", "ReservedLabel"]);
    }
}
