//! The Job that hashes a model's API key, so that neither the operator nor the gateway reads its Secret.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use plimsoll_api::{ApiKeySecret, labels};
use plimsoll_plan::Bytes;

use super::job::{one_attempt, outside_the_mesh};
use super::{pod, strings, watched};
use crate::options::Engine;
use crate::validate::Valid;

pub(crate) const HASHER: &str = "hash";
/// Requests wait for it, and a node that has to be added first takes about this long.
const DEADLINE_SECONDS: i64 = 180;

/// Any request with any key can start it. So it takes none of the model's placement, priority or volumes: it must not
/// make an autoscaler add a GPU node, or pre-empt a pod.
pub(crate) fn key_job(valid: &Valid, engine: &Engine, secret: &ApiKeySecret, name: String, asked: &Time) -> Job {
    let mut key = pod::from_secret(pod::API_KEY, &secret.name, &secret.key);
    // Without the Secret it then fails at once, where it would wait to start.
    key.value_from.iter_mut().flat_map(|it| &mut it.secret_key_ref).for_each(|it| it.optional = Some(true));
    let salt = format!("--salt={}", valid.model.uid().unwrap_or_default());
    let args = ["key-verifier".into(), salt, "--output=/dev/termination-log".into()];
    let container = Container {
        env: Some(vec![pod::no_gpus(), key]),
        volume_mounts: None,
        resources: Some(pod::fixed_resources("10m", Bytes::mib(64))),
        ..pod::container(valid, engine, HASHER, &args, Vec::new())
    };
    let spec = PodSpec {
        containers: vec![container],
        node_selector: None,
        tolerations: valid.spec.pod.tolerations.clone(),
        priority_class_name: None,
        runtime_class_name: valid.spec.pod.runtime_class_name.clone().filter(|_| valid.spec.gpu.is_none()),
        volumes: None,
        ..pod::pod_spec(valid, [])
    };
    let ours = watched(labels::KEY_OF, valid.model.name());
    let mut job = one_attempt(valid, name, ours.clone(), outside_the_mesh(valid, ours, spec), DEADLINE_SECONDS);
    job.metadata.annotations = Some(strings([(labels::ASKED, &asked.0.to_string())]));
    job
}
