//! A replica: the sidecar, which speaks HTTP, and the engine, which holds the weights.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Container, ContainerPort, DownwardAPIVolumeFile, DownwardAPIVolumeSource, EmptyDirVolumeSource, EnvVar,
    HTTPGetAction, Lifecycle, LifecycleHandler, ObjectFieldSelector, PodSpec, PodTemplateSpec, Probe,
    ResourceRequirements, SleepAction, Volume,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use plimsoll_api::{PressureLevel, Recovery, labels};
use plimsoll_plan::{Bytes, Sizing};
use plimsoll_protocol::Inspected;

use super::pod::{self, API_KEY, GPU, SOCKET_FOLDER, STEPS_FOLDER, VOLUME_PREFIX};
use super::{digest, placement, watched};
use crate::options::Engine;
use crate::size::Needs;
use crate::validate::Valid;

pub(crate) const SIDECAR: &str = "sidecar";
pub(crate) const ENGINE: &str = "engine";
pub(crate) const ADMIN_PORT: u16 = 9000;
pub(super) const API_PORT: u16 = 8000;
const SOCKET_VOLUME: &str = "plimsoll-socket";
const STEPS_VOLUME: &str = "plimsoll-steps";
const STEPS_FILE: &str = "step-down";
const EXPENDABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
const SIDECAR_CPU: &str = "100m";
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
    let size = Quantity(if valid.spec.gpu.is_some() { "32Mi" } else { "1Mi" }.into());
    let in_memory = EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: Some(size) };
    let socket = Volume { name: SOCKET_VOLUME.into(), empty_dir: Some(in_memory), ..Volume::default() };
    let mut spec = PodSpec {
        init_containers: Some(vec![with_socket(sidecar(valid, engine, model, needs, grace))]),
        containers: vec![with_socket(worker(valid, engine, needs, grace))],
        affinity: placement::affinity(valid),
        topology_spread_constraints: pod.topology_spread_constraints.clone(),
        termination_grace_period_seconds: Some(grace),
        ..pod::pod_spec(valid, [socket, steps_volume()].into_iter().chain(pod.volumes.iter().flatten().cloned()))
    };
    if let Some(claim) = &valid.spec.model.cache_claim {
        pod::cache_on(&mut spec, claim);
    }
    let labels = pod::pod_labels(valid, watched(labels::MODEL, valid.model.name()));
    let mut annotations = pod.annotations.clone().unwrap_or_default();
    let_node_go(&spec, &mut annotations);
    annotations.insert(labels::PLACEMENT.into(), digest(&(&spec.node_selector, &spec.affinity, &spec.tolerations)));
    annotations.extend((recovery.resets > 0).then(|| (labels::RESETS.into(), recovery.resets.to_string())));
    annotations.insert(labels::TEMPLATE.into(), digest(&(&labels, &annotations, &spec)));
    let metadata = ObjectMeta { labels: Some(labels), annotations: Some(annotations), ..ObjectMeta::default() };
    PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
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

/// Shows the sidecar an annotation of its pod, which the operator can change while it runs.
fn steps_volume() -> Volume {
    let annotation = ObjectFieldSelector {
        field_path: format!("metadata.annotations['{}']", labels::STEP_DOWN),
        api_version: Some("v1".into()),
    };
    let file = DownwardAPIVolumeFile {
        path: STEPS_FILE.into(),
        field_ref: Some(annotation),
        ..DownwardAPIVolumeFile::default()
    };
    let source = DownwardAPIVolumeSource { items: Some(vec![file]), default_mode: None };
    Volume { name: STEPS_VOLUME.into(), downward_api: Some(source), ..Volume::default() }
}

fn linger_seconds(grace_seconds: i64) -> i64 {
    LINGER_SECONDS.min(grace_seconds / 2)
}

fn with_socket(mut container: Container) -> Container {
    container.args.get_or_insert_default().push(format!("--socket={SOCKET_FOLDER}/worker.sock"));
    container.volume_mounts.get_or_insert_default().push(pod::mount(SOCKET_VOLUME, SOCKET_FOLDER));
    container
}

fn sidecar(valid: &Valid, engine: &Engine, model: &Inspected, needs: &Needs, grace_seconds: i64) -> Container {
    let drain_seconds = (grace_seconds - linger_seconds(grace_seconds) - FAREWELL_SECONDS).max(1);
    let unready_at = match valid.spec.memory.as_ref().map(|memory| memory.unready_at).unwrap_or_default() {
        PressureLevel::High => "high",
        PressureLevel::Critical => "critical",
    };
    let mut args = vec![
        "sidecar".into(),
        pod::model_argument(&valid.source, model.commit.as_deref()),
        "--host=0.0.0.0".into(),
        format!("--port={API_PORT}"),
        format!("--admin-port={ADMIN_PORT}"),
    ];
    args.extend(valid.served_names().iter().map(|name| format!("--served-name={name}")));
    args.extend(sizing_flags(Sizing { host_memory: needs.host_memory, ..valid.sizing }));
    args.extend([
        format!("--unready-at={unready_at}"),
        format!("--drain-for={drain_seconds}"),
        format!("--step-down-file={STEPS_FOLDER}/{STEPS_FILE}"),
    ]);
    let mut env = pod::fetching_env(valid);
    env.extend(json_logs(valid));
    env.extend(valid.spec.api_key_secret.iter().map(|it| pod::from_secret(API_KEY, &it.name, &it.key)));
    let port = |name: &str, number: u16| ContainerPort {
        name: Some(name.into()),
        container_port: number.into(),
        protocol: Some("TCP".into()),
        ..ContainerPort::default()
    };
    let mut container = pod::container(valid, engine, SIDECAR, &args, env);
    container.volume_mounts.get_or_insert_default().push(pod::mount(STEPS_VOLUME, STEPS_FOLDER));
    Container {
        restart_policy: Some("Always".into()),
        ports: Some(vec![port("http", API_PORT), port("admin", ADMIN_PORT)]),
        // The engine starts only once this passes, so it must not wait for the model.
        startup_probe: Some(probe("/livez", 1, 60)),
        liveness_probe: Some(probe("/livez", 10, 3)),
        readiness_probe: Some(probe("/readyz", 1, 2)),
        resources: Some(pod::fixed_resources(SIDECAR_CPU, needs.sidecar_memory)),
        ..container
    }
}

/// Unless the user has chosen a format.
fn json_logs(valid: &Valid) -> Option<EnvVar> {
    let variable = pod::variable("PLIMSOLL_LOG_FORMAT", "json");
    valid.spec.pod.env.iter().flatten().all(|given| given.name != variable.name).then_some(variable)
}

fn sizing_flags(sizing: Sizing) -> impl Iterator<Item = String> {
    fn flag(name: &str, value: Option<impl std::fmt::Display>) -> Option<String> {
        value.map(|value| format!("--{name}={value}"))
    }
    [
        flag("device", Some(if sizing.wants_gpu() { "cuda" } else { "cpu" })),
        flag("gpus", sizing.gpus),
        flag("gpu-type", sizing.gpu_type),
        flag("device-memory", sizing.device_memory.map(|bytes| bytes.0)),
        flag("host-memory", sizing.host_memory.map(|bytes| bytes.0)),
        flag("threads", sizing.threads),
        flag("max-context", sizing.max_context.map(|tokens| tokens.0)),
        flag("max-sequences", sizing.max_sequences),
        flag("max-step-tokens", sizing.max_step_tokens.map(|tokens| tokens.0)),
        flag("kv-tokens", sizing.kv_tokens.map(|tokens| tokens.0)),
        flag("kv-dtype", sizing.kv_dtype),
    ]
    .into_iter()
    .flatten()
}

fn probe(path: &str, period_seconds: i32, failures: i32) -> Probe {
    let port = IntOrString::Int(ADMIN_PORT.into());
    Probe {
        http_get: Some(HTTPGetAction { path: Some(path.into()), port, ..HTTPGetAction::default() }),
        period_seconds: Some(period_seconds),
        timeout_seconds: Some(5),
        failure_threshold: Some(failures),
        ..Probe::default()
    }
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
        ..pod::container(valid, engine, ENGINE, &["worker".into()], [env].into_iter().chain(json_logs(valid)).collect())
    }
}

/// The user's resources, with the plan's where they give none.
fn worker_resources(valid: &Valid, needs: &Needs) -> ResourceRequirements {
    let mut requests = valid.spec.resources.requests.clone().unwrap_or_default();
    let mut limits = valid.spec.resources.limits.clone().unwrap_or_default();

    let memory = limits.entry("memory".into()).or_insert_with(|| Quantity(needs.engine_memory.quantity()));
    requests.entry("memory".into()).or_insert_with(|| memory.clone());
    // A limit alone is also the request, as anywhere in Kubernetes.
    let cpu = limits.get("cpu").cloned().unwrap_or_else(|| Quantity(ENGINE_CPU.into()));
    requests.entry("cpu".into()).or_insert(cpu);
    // In bytes, since rounding up could pass the user's limit.
    requests.extend(needs.disk.map(|disk| ("ephemeral-storage".into(), Quantity(disk.0.to_string()))));
    if let Some(gpu) = &valid.spec.gpu {
        for list in [&mut requests, &mut limits] {
            list.insert(GPU.into(), Quantity(gpu.count.to_string()));
        }
    }
    ResourceRequirements { requests: Some(requests), limits: Some(limits), claims: None }
}
