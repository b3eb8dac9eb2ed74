//! What does not stop a model from serving, but must not pass in silence.

use plimsoll_api::{ApiKeys, ModelDeploymentSpec, PlanFigures, Warning};
use plimsoll_plan::Bytes;

use crate::children::claim::ExclusiveClaim;
use crate::children::is_reserved_label;
use crate::observe::PodState;
use crate::resource::validate::Valid;
use crate::runtime::options::Engine;
use crate::status::shortened;

const KERNEL_FELL_BACK: &str = "KernelFellBack";
/// A bad driver may be on every node, and the status must stay small.
const MAX_PODS_WARNED_OF: usize = 8;

pub(crate) fn warnings(spec: &ModelDeploymentSpec, claim: Option<&ExclusiveClaim>, has_gateway: bool) -> Vec<Warning> {
    let scaling = spec.autoscaling.as_ref();
    let most = scaling.map_or(spec.replicas, |scaling| scaling.max_replicas.unwrap_or(scaling.min_replicas));
    let reserved_labels = spec.pod.labels.iter().flatten().filter(|(key, _)| is_reserved_label(key)).map(|(key, _)| {
        warning("ReservedLabel", format!("{key} in spec.pod.labels is left out, because the operator sets it"))
    });
    let grows = spec.memory.as_ref().is_some_and(|memory| memory.grow_to.is_some());
    let is_limited = spec.resources.limits.as_ref().is_some_and(|limits| limits.contains_key("memory"));
    [
        claim.filter(|_| most > 1).map(|claim| {
            unshareable(claim, if scaling.is_some() { "autoscaling.maxReplicas" } else { "replicas" }, most)
        }),
        scaling.filter(|_| spec.replicas != 1).map(|_| {
            let message = "spec.replicas is ignored, and so are kubectl scale and any HPA: spec.autoscaling decides";
            warning("ReplicasIgnored", message.into())
        }),
        scaling.filter(|scaling| scaling.min_replicas == 0 && !has_gateway).map(|_| {
            warning("NoGateway", "One replica is kept, since there is no gateway to wake the model from 0".into())
        }),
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

/// That the pods are pinned to another engine than the operator's.
pub(crate) fn outdated(valid: &Valid, pinned: &Engine, offered: &Engine) -> Option<Warning> {
    let (has, could_have) = match valid.spec.gpu.is_some() && pinned.image == offered.image {
        true => (&pinned.cuda_image, &offered.cuda_image),
        false => (&pinned.image, &offered.image),
    };
    let keeps_old_key = valid.model.keys().is_some() && !pinned.checks_files();
    let loss = if keeps_old_key { ", which reads its API key only as a pod starts" } else { "" };
    let message = match &valid.spec.pod.image {
        Some(own) => keeps_old_key
            .then(|| format!("The pods stay on {own}{loss}. Put an image of the operator's release in spec.pod.image")),
        None => (has != could_have || keeps_old_key).then(|| {
            format!("The pods stay on {has}{loss}. To roll them onto {could_have}, set spec.engineUpdate: Automatic")
        }),
    };
    message.map(|message| warning("EnginePinned", message))
}

/// That pods are stopped before others are ready, since they would answer without `keys`.
pub(crate) fn fenced(keys: &ApiKeys) -> Warning {
    let message = format!("The pods that do not check the keys in the Secret {keys} get no requests, and are stopped");
    warning("KeysNotEnforced", message)
}

/// That a replica has found a GPU with other memory than `spec.gpu` describes.
pub(crate) fn other_gpu(planned: &PlanFigures, measured: &PlanFigures) -> Option<Warning> {
    let [expected, found] =
        [planned, measured].map(|plan| Some(Bytes(plan.device.as_ref()?.budget_bytes.unsigned_abs())));
    let (expected, found, pod) = (expected?, found?, measured.pod.as_ref()?);
    // Cards of one type differ by less, with their driver and its settings.
    (expected.0.abs_diff(found.0) > expected.0 / 25).then(|| {
        let message = format!(
            "The pod {pod} has a GPU with {found} to use, where spec.gpu describes {expected}: it is another card, \
             or a shared one. The pod has planned for what it found: see status.plan.measured"
        );
        warning("OtherGpu", message)
    })
}

/// That a faster kernel failed a pod's self-test. One that misses a report keeps its `last`, or it would flap.
pub(crate) fn kernel_fallbacks(pods: &[PodState], last: &[Warning]) -> Vec<Warning> {
    let of = |seen: &PodState| {
        let start = format!("{} serves with slower kernels: ", seen.on_its_node());
        let Some(report) = seen.report() else {
            return last.iter().find(|it| it.reason == KERNEL_FELL_BACK && it.message.starts_with(&start)).cloned();
        };
        let failed = &report.kernels.as_ref().filter(|kernels| !kernels.warnings.is_empty())?.warnings;
        let said = shortened(&Vec::from_iter(failed.iter().map(|it| it.trim_end_matches('.'))).join("; "), 512);
        Some(warning(KERNEL_FELL_BACK, format!("{start}{said}. Check the node's GPU and its driver")))
    };
    pods.iter().filter(|seen| seen.is_live()).filter_map(of).take(MAX_PODS_WARNED_OF).collect()
}

fn unshareable(ExclusiveClaim { name, mode }: &ExclusiveClaim, field: &str, replicas: i32) -> Warning {
    let user = if mode == "ReadWriteOncePod" { "one pod" } else { "the pods of one node" };
    let message = format!(
        "The claim {name} is {mode}, so only {user} can use it, but spec.{field} is {replicas}. \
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
    use crate::fixtures::{engine, model, object, pod_state, ready};
    use crate::resource::validate::validate;

    fn reasons(spec: Value, modes: &[&str]) -> Vec<String> {
        let claim = object(json!({"metadata": {"name": "c"}, "spec": {"accessModes": modes}}));
        warnings(&model(spec).spec.unwrap(), ExclusiveClaim::new(&claim).as_ref(), false)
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
    fn an_engine_that_misses_a_revoked_key_is_warned_of_whoever_chose_its_image() {
        for pod in [json!({}), json!({"image": "own"})] {
            let model = model(json!({"apiKeySecret": {"name": "s"}, "pod": pod}));
            let said = |interface| outdated(&validate(&model).unwrap(), &Engine { interface, ..engine() }, &engine());
            assert!(said(2).unwrap().message.contains("reads its API key only as a pod starts"));
            assert_eq!(said(3), None);
        }
    }

    #[test]
    fn kernel_warnings_are_bounded_whatever_the_pods_say() {
        let report = json!({"kernels": {"warnings": vec!["a long story".repeat(50); 100]}});
        let pods = Vec::from_iter((0..100).map(|_| pod_state(ready(), report.clone())));
        let warned = kernel_fallbacks(&pods, &[]);
        assert!(warned.len() == 8 && warned.iter().all(|it| it.message.len() < 700), "{warned:?}");
    }

    #[test]
    fn nothing_is_ignored_in_silence() {
        let spec = json!({
            "memory": {"growTo": "2Gi"},
            "resources": {"limits": {"memory": "1Gi"}},
            "replicas": 3,
            "autoscaling": {"minReplicas": 0},
            "pod": {"labels": {"plimsoll.dev/model": "x", "a": "b"}},
        });
        assert_eq!(reasons(spec, &[]), ["ReplicasIgnored", "NoGateway", "GrowToIgnored", "ReservedLabel"]);
    }
}
