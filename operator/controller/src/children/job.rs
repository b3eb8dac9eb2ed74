//! The Job that looks at a model with the user's token or volume, so that the operator needs neither.

use std::collections::BTreeMap;

use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::api::core::v1::{Affinity, Container, PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use plimsoll_api::labels;
use plimsoll_plan::Bytes;

use super::{child_of, digest, fetcher, inheriting, pod, strings, watched};
use crate::resource::validate::Valid;
use crate::runtime::options::Engine;

/// Long enough for an autoscaler to add a node.
const DEADLINE_SECONDS: i64 = 900;
/// How long a finished Job's answer is shared, and its log can be read.
const KEPT_SECONDS: i32 = 120;

/// Its label is a digest of the question, so any Job with that label can answer for this resource. Its name is a
/// digest of its whole pod, so resources share one Job unless one of them could keep the others from running it.
pub(crate) fn inspect_job(valid: &Valid, engine: &Engine, commit: Option<&str>, fingerprint: Option<&str>) -> Job {
    let model = pod::model_argument(&valid.source, commit.or(fingerprint));
    let mut args = vec!["inspect".into(), model, "--output=/dev/termination-log".into()];
    args.extend(pod::fingerprint_flag(engine, fingerprint));
    args.extend(valid.sizing.task.map(|task| format!("--task={task}")));
    let container = Container {
        // The headers of a large mixture of experts on a claim take most of that.
        resources: Some(pod::fixed_resources("50m", Bytes::mib(384))),
        ..fetcher::container(valid, engine, "inspect", &args, false, Vec::new())
    };
    let spec = placed(valid, engine, container);
    let ours = watched(labels::INSPECTION, &digest(&(&spec.containers, &spec.volumes)));
    let template = outside_the_mesh(valid, ours.clone(), spec);
    one_attempt(valid, format!("plimsoll-inspect-{}", digest(&template)), ours, template, DEADLINE_SECONDS)
}

/// A pod that runs once. A mesh's proxy would outlive its work, or start after it.
pub(super) fn outside_the_mesh(valid: &Valid, ours: BTreeMap<String, String>, spec: PodSpec) -> PodTemplateSpec {
    let spec = PodSpec { restart_policy: Some("Never".into()), termination_grace_period_seconds: Some(1), ..spec };
    let mut labels = pod::pod_labels(valid, ours);
    labels.extend(strings([("sidecar.istio.io/inject", "false"), ("kuma.io/sidecar-injection", "disabled")]));
    let mut annotations = valid.spec.pod.annotations.clone().unwrap_or_default();
    annotations.extend(strings([
        ("sidecar.istio.io/inject", "false"),
        ("linkerd.io/inject", "disabled"),
        ("consul.hashicorp.com/connect-inject", "false"),
    ]));
    let metadata = ObjectMeta { labels: Some(labels), annotations: Some(annotations), ..ObjectMeta::default() };
    PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
}

pub(super) fn one_attempt(
    valid: &Valid,
    name: String,
    ours: BTreeMap<String, String>,
    template: PodTemplateSpec,
    deadline_seconds: i64,
) -> Job {
    Job {
        metadata: ObjectMeta { name: Some(name), labels: Some(inheriting(valid.model, ours)), ..child_of(valid.model) },
        spec: Some(JobSpec {
            template,
            // The operator retries, at its own pace.
            backoff_limit: Some(0),
            active_deadline_seconds: Some(deadline_seconds),
            ttl_seconds_after_finished: Some(KEPT_SECONDS),
            ..JobSpec::default()
        }),
        status: None,
    }
}

fn placed(valid: &Valid, engine: &Engine, container: Container) -> PodSpec {
    let pod = &valid.spec.pod;
    let is_mounted = |name: &str| pod.volume_mounts.iter().flatten().any(|mount| mount.name == name);
    // Rules about other pods are meant for the replicas, and could leave the Job with no node.
    let node_affinity = pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.clone());
    PodSpec {
        containers: vec![container],
        affinity: node_affinity.map(|nodes| Affinity { node_affinity: Some(nodes), ..Affinity::default() }),
        ..pod::pod_spec(valid, engine, pod.volumes.iter().flatten().filter(|volume| is_mounted(&volume.name)).cloned())
    }
}
