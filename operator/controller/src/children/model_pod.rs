//! A replica: the sidecar, which speaks HTTP, and the engine, which holds the weights.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Container, EmptyDirVolumeSource, Lifecycle, LifecycleHandler, PodSpec, PodTemplateSpec, ResourceRequirements,
    SleepAction, Volume,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use plimsoll_api::{Recovery, labels};
use plimsoll_plan::{Bytes, shared_memory};
use plimsoll_protocol::Inspected;

use super::pod::{self, DISK, GPU, SOCKET_FOLDER, VOLUME_PREFIX};
use super::sidecar::{annotations_volume, sidecar};
use super::{DeviceClaim, adapters, digest, keys, mesh, placement, watched};
use crate::resource::validate::Valid;
use crate::runtime::options::Engine;
use crate::size::Needs;

pub(crate) const ENGINE: &str = "engine";
const SOCKET_VOLUME: &str = "plimsoll-socket";
const SHM_VOLUME: &str = "plimsoll-shm";
const SHM_PATH: &str = "/dev/shm";
const EXPENDABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
const ENGINE_CPU: &str = "300m";
const GRACE_SECONDS: i64 = 120;
/// How long an ending pod still takes requests, while the news of its ending reaches every node's proxy.
const LINGER_SECONDS: i64 = 3;
/// What is left of the grace period, after the drain, to give the requests that remain their error.
const FAREWELL_SECONDS: i64 = 2;

pub(crate) fn model_pod(
    valid: &Valid,
    engine: &Engine,
    model: &Inspected,
    needs: &Needs,
    recovery: &Recovery,
) -> PodTemplateSpec {
    let pod = &valid.spec.pod;
    let raised = |limit: Option<i64>| limit.filter(|_| recovery.in_template).map(|bytes| Bytes(bytes.unsigned_abs()));
    let needs = &Needs {
        engine_memory: raised(recovery.engine_memory_bytes).unwrap_or(needs.engine_memory),
        sidecar_memory: raised(recovery.sidecar_memory_bytes).unwrap_or(needs.sidecar_memory),
        ..*needs
    };
    let grace = pod.termination_grace_period_seconds.unwrap_or(GRACE_SECONDS);
    // Compiled kernels are kept beside the socket, for a worker that is restarted.
    let socket = in_memory(SOCKET_VOLUME, Bytes::mib(if valid.spec.gpu.is_some() { 32 } else { 1 }));
    let drain = (grace - linger_seconds(grace) - FAREWELL_SECONDS).max(1);
    let mut spec = PodSpec {
        init_containers: Some(vec![with_socket(sidecar(valid, engine, model, needs, drain))]),
        containers: vec![with_socket(worker(valid, engine, needs, grace))],
        topology_spread_constraints: pod.topology_spread_constraints.clone(),
        termination_grace_period_seconds: Some(grace),
        ..pod::pod_spec(
            valid,
            engine,
            [socket, annotations_volume(valid)].into_iter().chain(pod.volumes.iter().flatten().cloned()),
        )
    };
    let api_keys = valid.model.keys();
    spec.volumes.get_or_insert_default().extend(api_keys.filter(|_| engine.checks_files()).map(keys::volume));
    placement::set_gpu_affinity(valid, &mut spec);
    share_memory(valid, &mut spec);
    adapters::mount(valid, &mut spec);
    DeviceClaim::of(valid, needs).into_iter().for_each(|claim| claim.attach(&mut spec));
    if let Some(claim) = &valid.spec.model.cache_claim {
        pod::cache_on(&mut spec, claim, valid.platform);
    }
    let mut labels = pod::pod_labels(valid, watched(labels::MODEL, valid.model.name()));
    labels.extend(api_keys.map(keys::label));
    let mut annotations = mesh::native_proxy();
    annotations.extend(pod.annotations.clone().unwrap_or_default());
    let_node_go(&spec, &mut annotations);
    annotations.extend((recovery.resets > 0).then(|| (labels::RESETS.into(), recovery.resets.to_string())));
    annotations.insert(labels::TEMPLATE.into(), digest(&(&labels, &annotations, &spec)));
    let metadata = ObjectMeta { labels: Some(labels), annotations: Some(annotations), ..ObjectMeta::default() };
    PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
}

fn in_memory(name: &str, size: Bytes) -> Volume {
    let source = EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: Some(Quantity(size.quantity())) };
    Volume { name: name.into(), empty_dir: Some(source), ..Volume::default() }
}

/// NCCL needs more than the 64 MiB that a container is given. A user's own mount there stands.
fn share_memory(valid: &Valid, spec: &mut PodSpec) {
    let is_mounted = valid.spec.pod.volume_mounts.iter().flatten().any(|mount| mount.mount_path == SHM_PATH);
    let Some(size) = shared_memory(valid.sizing.gpu_count()).filter(|_| !is_mounted) else { return };
    spec.volumes.get_or_insert_default().push(in_memory(SHM_VOLUME, size));
    for engine in &mut spec.containers {
        engine.volume_mounts.get_or_insert_default().push(pod::mount(SHM_VOLUME, SHM_PATH));
    }
}

/// The cluster autoscaler keeps a node for the sake of any volume on its disk that is not listed as expendable.
fn let_node_go(spec: &PodSpec, annotations: &mut BTreeMap<String, String>) {
    let ours = spec.volumes.iter().flatten().filter(|it| it.empty_dir.is_some() && it.name.starts_with(VOLUME_PREFIX));
    let names: Vec<_> = ours.map(|volume| volume.name.clone()).chain(annotations.remove(EXPENDABLE_VOLUMES)).collect();
    annotations.insert(EXPENDABLE_VOLUMES.into(), names.join(","));
}

/// Which template a pod, or a template, is of.
pub(crate) fn template_digest(metadata: &ObjectMeta) -> Option<&str> {
    metadata.annotations.as_ref()?.get(labels::TEMPLATE).map(String::as_str)
}

fn linger_seconds(grace_seconds: i64) -> i64 {
    LINGER_SECONDS.min(grace_seconds / 2)
}

fn with_socket(mut container: Container) -> Container {
    container.args.get_or_insert_default().push(format!("--socket={SOCKET_FOLDER}/worker.sock"));
    container.volume_mounts.get_or_insert_default().push(pod::mount(SOCKET_VOLUME, SOCKET_FOLDER));
    container
}

fn worker(valid: &Valid, engine: &Engine, needs: &Needs, grace_seconds: i64) -> Container {
    // The sidecar keeps the small image, so the model downloads while the node pulls the large one.
    let (image, env) = match valid.spec.gpu {
        Some(_) => (&engine.cuda_image, pod::variable("PLIMSOLL_KERNEL_CACHE", &format!("{SOCKET_FOLDER}/kernels"))),
        None => (&engine.image, pod::no_gpus()),
    };
    let seconds = linger_seconds(grace_seconds);
    let linger = LifecycleHandler { sleep: Some(SleepAction { seconds }), ..LifecycleHandler::default() };
    Container {
        image: Some(valid.spec.pod.image.as_ref().unwrap_or(image).clone()),
        resources: Some(worker_resources(valid, needs)),
        lifecycle: (seconds > 0).then(|| Lifecycle { pre_stop: Some(linger), ..Lifecycle::default() }),
        ..pod::container(
            valid,
            engine,
            ENGINE,
            &["worker".into()],
            [env].into_iter().chain(pod::json_logs(valid)).collect(),
        )
    }
}

/// The user's resources, with the plan's where they give none.
fn worker_resources(valid: &Valid, needs: &Needs) -> ResourceRequirements {
    let mut requests = valid.spec.resources.requests.clone().unwrap_or_default();
    let mut limits = valid.spec.resources.limits.clone().unwrap_or_default();

    let memory = limits.entry("memory".into()).or_insert_with(|| Quantity(needs.engine_memory.quantity()));
    requests.entry("memory".into()).or_insert_with(|| memory.clone());
    // A limit alone is also the request, as anywhere in Kubernetes.
    let cpu = limits.get("cpu").cloned().unwrap_or_else(|| match valid.sizing.gpu_count() {
        ..=1 => Quantity(ENGINE_CPU.into()),
        // Each GPU has a thread, and they wait for each other at every collective.
        gpus => Quantity(gpus.to_string()),
    });
    requests.entry("cpu".into()).or_insert(cpu);
    // In bytes, since rounding up could pass the user's limit.
    requests.extend(needs.disk.map(|disk| (DISK.into(), Quantity(disk.0.to_string()))));
    if let Some(gpu) = valid.spec.gpu.as_ref().filter(|gpu| gpu.device_class.is_none()) {
        for list in [&mut requests, &mut limits] {
            list.insert(gpu.resource_name.as_deref().unwrap_or(GPU).into(), Quantity(gpu.count.to_string()));
        }
    }
    ResourceRequirements { requests: Some(requests), limits: Some(limits), claims: None }
}
