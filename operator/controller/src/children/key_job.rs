//! The Job that tells the gateway which keys are right while the model has no replica. The keys stay in its pod, so
//! there is nothing in any object to test a guess against.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use plimsoll_api::{ApiKeys, HeldRequests, labels};
use plimsoll_plan::Bytes;

use super::job::{one_attempt, outside_the_mesh};
use super::sidecar::{API_PORT, port};
use super::{keys, pod, strings, watched};
use crate::resource::validate::Valid;
use crate::runtime::options::Engine;

pub(crate) const CHECKER: &str = "check-keys";
/// Requests wait for it, and a node that has to be added first takes about three minutes.
const DEADLINE_SECONDS: i64 = 210;

/// Any request with any key can start it. So it takes none of the model's placement, priority or volumes: it must not
/// make an autoscaler add a GPU node, or pre-empt a pod. It runs the operator's image, as the gateway that asks it does.
pub(crate) fn key_job(valid: &Valid, engine: &Engine, api_keys: &ApiKeys, name: String, asked: &Time) -> Job {
    let seconds = HeldRequests::KEY_CHECK_SECONDS;
    let args = [CHECKER.into(), format!("--address=[::]:{API_PORT}"), format!("--seconds={seconds}")];
    let mut container = Container {
        image: Some(engine.image.clone()),
        env: Some(vec![pod::no_gpus()]),
        volume_mounts: None,
        ports: Some(vec![port("http", API_PORT)]),
        resources: Some(pod::fixed_resources("10m", Bytes::mib(64))),
        ..pod::container(valid, engine, CHECKER, &args, Vec::new())
    };
    keys::read_by(&mut container);
    let spec = PodSpec {
        containers: vec![container],
        node_selector: pod::architecture_selector(engine),
        tolerations: valid.spec.pod.tolerations.clone(),
        priority_class_name: None,
        runtime_class_name: valid.spec.pod.runtime_class_name.clone().filter(|_| valid.spec.gpu.is_none()),
        volumes: Some(vec![keys::volume(api_keys)]),
        ..pod::pod_spec(valid, engine, [])
    };
    let ours = watched(labels::KEY_OF, valid.model.name());
    let mut job = one_attempt(valid, name, ours.clone(), outside_the_mesh(valid, ours, spec), DEADLINE_SECONDS);
    job.metadata.annotations = Some(strings([(labels::ASKED, &asked.0.to_string())]));
    job
}
