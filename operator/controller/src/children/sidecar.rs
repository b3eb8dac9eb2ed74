//! The container that downloads the model, speaks HTTP and answers the probes.

use k8s_openapi::api::core::v1::{
    Container, ContainerPort, DownwardAPIVolumeFile, DownwardAPIVolumeSource, HTTPGetAction, ObjectFieldSelector,
    Probe, Volume,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use plimsoll_api::{ApiKeys, PressureLevel, labels};
use plimsoll_plan::Sizing;
use plimsoll_protocol::Inspected;

use super::pod::{self, STEPS_FOLDER};
use super::{fetcher, keys};
use crate::resource::validate::Valid;
use crate::runtime::options::Engine;
use crate::size::Needs;

pub(crate) const SIDECAR: &str = "sidecar";
pub(crate) const ADMIN_PORT: u16 = 9000;
pub(super) const API_PORT: u16 = 8000;
const STEPS_VOLUME: &str = "plimsoll-steps";
const STEPS_FILE: &str = "step-down";
const ADAPTERS_FILE: &str = "adapters";
const SIDECAR_CPU: &str = "100m";

pub(super) fn sidecar(
    valid: &Valid,
    engine: &Engine,
    model: &Inspected,
    needs: &Needs,
    drain_seconds: i64,
) -> Container {
    let unready_at = match valid.spec.memory.as_ref().map(|memory| memory.unready_at).unwrap_or_default() {
        PressureLevel::High => "high",
        PressureLevel::Critical => "critical",
    };
    let mut args = vec![
        "sidecar".into(),
        pod::model_argument(&valid.source, model.commit.as_deref()),
        format!("--host={}", if Engine::is_dual_stack(engine.interface) { "::" } else { "0.0.0.0" }),
        format!("--port={API_PORT}"),
        format!("--admin-port={ADMIN_PORT}"),
    ];
    args.extend(valid.served_names().iter().map(|name| format!("--served-name={name}")));
    args.extend(pod::fingerprint_flag(engine, model.fingerprint.as_deref()));
    args.extend(sizing_flags(Sizing { host_memory: needs.host_memory, ..valid.sizing }));
    args.extend([
        format!("--unready-at={unready_at}"),
        format!("--drain-for={drain_seconds}"),
        format!("--step-down-file={STEPS_FOLDER}/{STEPS_FILE}"),
    ]);
    args.extend(valid.adapter_claims.as_ref().map(|_| format!("--adapters-file={STEPS_FOLDER}/{ADAPTERS_FILE}")));
    let mut env = Vec::from_iter(pod::json_logs(valid));
    let variable = valid.spec.api_key_secret.iter().filter(|_| !engine.checks_files());
    env.extend(variable.map(|it| pod::from_secret(ApiKeys::VARIABLE, &it.name, &it.key)));
    let mut container = fetcher::container(valid, engine, SIDECAR, &args, valid.adapter_claims.is_some(), env);
    if valid.model.keys().is_some() && engine.checks_files() {
        keys::read_by(&mut container);
    }
    container.volume_mounts.get_or_insert_default().push(pod::mount(STEPS_VOLUME, STEPS_FOLDER));
    Container {
        restart_policy: Some("Always".into()),
        ports: Some(vec![port("http", API_PORT), port("admin", ADMIN_PORT)]),
        // No startup probe: the engine can wait for the socket. With one, the first kubelets of 1.35 may never restart
        // the engine, and a pod waits in Init for a mesh's proxy that answers the probe but starts after it.
        liveness_probe: Some(probe("/livez", 10, 3)),
        readiness_probe: Some(probe("/readyz", 1, 2)),
        resources: Some(pod::fixed_resources(SIDECAR_CPU, needs.sidecar_memory)),
        ..container
    }
}

pub(super) fn port(name: &str, number: u16) -> ContainerPort {
    ContainerPort {
        name: Some(name.into()),
        container_port: number.into(),
        protocol: Some("TCP".into()),
        ..ContainerPort::default()
    }
}

/// Shows the sidecar the annotations of its pod that the operator can change while it runs.
pub(super) fn annotations_volume(valid: &Valid) -> Volume {
    let file = |(path, annotation): (&str, &str)| {
        let field_path = format!("metadata.annotations['{annotation}']");
        let field_ref = Some(ObjectFieldSelector { field_path, api_version: Some("v1".into()) });
        DownwardAPIVolumeFile { path: path.into(), field_ref, ..DownwardAPIVolumeFile::default() }
    };
    let adapters = valid.adapter_claims.as_ref().map(|_| (ADAPTERS_FILE, labels::ADAPTERS));
    let items = [(STEPS_FILE, labels::STEP_DOWN)].into_iter().chain(adapters).map(file).collect();
    let source = DownwardAPIVolumeSource { items: Some(items), default_mode: None };
    Volume { name: STEPS_VOLUME.into(), downward_api: Some(source), ..Volume::default() }
}

fn sizing_flags(sizing: Sizing) -> impl Iterator<Item = String> {
    let device = format!("--device={}", if sizing.wants_gpu() { "cuda" } else { "cpu" });
    [device].into_iter().chain(sizing.given().map(|setting| setting.argument()))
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
