//! Drops from cached objects the large parts that no step reads.

use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use plimsoll_api::{ApiKeys, labels};

use crate::children::revert::RESTARTED_AT;
use crate::children::{DISK, placement_digest};
use crate::observe::REVISION;
use crate::resource::model::{LAST_APPLIED, ModelResource};

/// An annotation that only the cache's pods have. It stands for the parts of the spec that decide which nodes suit them.
pub(crate) const PLACEMENT: &str = "plimsoll.dev/placement";

/// What was last applied is of use only until the status has pins.
pub(crate) fn model(model: &mut ModelResource) {
    let is_new = model.status.engine.is_none();
    model.metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| is_new && key == LAST_APPLIED));
}

pub(crate) fn deployment(deployment: &mut Deployment) {
    deployment.metadata.annotations = None;
    let Some(spec) = &mut deployment.spec else { return };
    spec.selector = LabelSelector::default();
    spec.template.spec = spec.template.spec.take().filter(|pod| ApiKeys::of_pod(pod).is_some()).map(pod_spec);
    if let Some(template) = &mut spec.template.metadata {
        template.labels = None;
        keep_our_annotations(template);
    }
}

pub(crate) fn replica_set(set: &mut ReplicaSet) {
    set.metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| key == REVISION));
    set.metadata.labels.iter_mut().for_each(|all| all.retain(|key, _| key == labels::MODEL));
    let Some(spec) = &mut set.spec else { return };
    spec.selector = LabelSelector::default();
    if let Some(template) = &mut spec.template {
        let annotations = template.metadata.take().and_then(|it| it.annotations?.remove_entry(labels::TEMPLATE));
        let metadata = ObjectMeta { annotations: annotations.map(|digest| [digest].into()), ..ObjectMeta::default() };
        (template.metadata, template.spec) = (Some(metadata), None);
    }
}

pub(crate) fn pod(pod: &mut Pod) {
    keep_our_annotations(&mut pod.metadata);
    let placement = pod.spec.as_ref().map(|spec| (PLACEMENT.into(), placement_digest(spec)));
    pod.metadata.annotations.get_or_insert_default().extend(placement);
    pod.spec = pod.spec.take().map(pod_spec);
    let Some(status) = &mut pod.status else { return };
    for containers in [&mut status.init_container_statuses, &mut status.container_statuses].into_iter().flatten() {
        containers.shrink_to_fit();
        for container in containers {
            (container.resources, container.allocated_resources, container.volume_mounts) = (None, None, None);
        }
    }
}

/// Only the node, the containers' limits, the request for disk and the source of the API keys are kept.
fn pod_spec(spec: PodSpec) -> PodSpec {
    let slim = |containers: Vec<Container>| {
        let slimmed = containers.into_iter().map(|Container { name, resources, env, .. }| {
            let resources = resources.map(|all| {
                let disk = all.requests.and_then(|mut requests| requests.remove_entry(DISK));
                ResourceRequirements { requests: disk.map(|disk| [disk].into()), ..all }
            });
            let env = env.into_iter().flatten().find(|it| it.name == ApiKeys::VARIABLE).map(|key| vec![key]);
            Container { name, resources, env, ..Container::default() }
        });
        // Collected in place, a list of one would keep the room for four that it was parsed into.
        slimmed.collect::<Box<[_]>>().into_vec()
    };
    PodSpec {
        node_name: spec.node_name,
        containers: slim(spec.containers),
        init_containers: spec.init_containers.map(slim),
        volumes: spec.volumes.into_iter().flatten().find(|it| it.name == ApiKeys::VOLUME).map(|keys| vec![keys]),
        ..PodSpec::default()
    }
}

fn keep_our_annotations(metadata: &mut ObjectMeta) {
    if let Some(annotations) = &mut metadata.annotations {
        annotations.retain(|key, _| key.starts_with(labels::PREFIX) || key == RESTARTED_AT);
    }
}
