//! What a model pod and an inspect pod have in common.

use std::collections::BTreeMap;

use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::{
    Capabilities, Container, EmptyDirVolumeSource, EnvVar, EnvVarSource, PersistentVolumeClaimVolumeSource,
    PodSecurityContext, PodSpec, ResourceRequirements, SeccompProfile, SecretKeySelector, SecurityContext, Toleration,
    Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use plimsoll_api::labels;
use plimsoll_plan::Bytes;

use crate::children::platform::Platform;
use crate::resource::validate::{Source, Valid};
use crate::runtime::options::Engine;

pub(super) const GPU: &str = "nvidia.com/gpu";
pub(crate) const DISK: &str = "ephemeral-storage";
pub(crate) const CLAIM_PATH: &str = "/models";
pub(crate) const CACHE_PATH: &str = "/var/cache/plimsoll";
pub(crate) const SOCKET_FOLDER: &str = "/run/plimsoll";
pub(crate) const STEPS_FOLDER: &str = "/run/plimsoll-steps";
pub(crate) const VOLUME_PREFIX: &str = "plimsoll-";
/// The image's user and group.
const USER: i64 = 65532;
const MODEL_VOLUME: &str = "plimsoll-model";

pub(crate) fn is_reserved_label(key: &str) -> bool {
    key.starts_with(labels::PREFIX) || key == labels::MANAGED_BY
}

/// The user's labels, with `ours` over them.
pub(super) fn pod_labels(valid: &Valid, ours: BTreeMap<String, String>) -> BTreeMap<String, String> {
    valid.spec.pod.labels.clone().into_iter().flatten().filter(|(key, _)| !is_reserved_label(key)).chain(ours).collect()
}

/// A pod with the user's placement and identity, and the model's volume, but no containers yet.
pub(super) fn pod_spec(valid: &Valid, engine: &Engine, more_volumes: impl IntoIterator<Item = Volume>) -> PodSpec {
    let pod = &valid.spec.pod;
    let mut security = PodSecurityContext {
        run_as_non_root: Some(true),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
        ..PodSecurityContext::default()
    };
    security.merge_from(pod.security_context.clone().unwrap_or_default());

    let gpu_taint = Toleration { key: Some(GPU.into()), operator: Some("Exists".into()), ..Toleration::default() };
    let gpu_taint = valid.spec.gpu.as_ref().map(|_| gpu_taint);
    let tolerations: Vec<_> = pod.tolerations.iter().flatten().cloned().chain(gpu_taint).collect();
    let mut node_selector = architecture_selector(engine).filter(|_| pod.image.is_none());
    if let Some(own) = &pod.node_selector {
        node_selector.get_or_insert_default().extend(own.clone());
    }
    PodSpec {
        node_selector,
        tolerations: (!tolerations.is_empty()).then_some(tolerations),
        priority_class_name: pod.priority_class_name.clone(),
        runtime_class_name: pod.runtime_class_name.clone(),
        service_account_name: pod.service_account_name.clone(),
        image_pull_secrets: pod.image_pull_secrets.clone(),
        security_context: Some(security),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        volumes: Some([model_volume(&valid.source)].into_iter().chain(more_volumes).collect()),
        ..PodSpec::default()
    }
}

pub(super) fn architecture_selector(engine: &Engine) -> Option<BTreeMap<String, String>> {
    engine.architecture.as_ref().map(|architecture| [("kubernetes.io/arch".into(), architecture.clone())].into())
}

/// Keeps the downloads of `pod` on a claim, which a new volume's owner would not let it write to.
pub(super) fn cache_on(pod: &mut PodSpec, claim: &str, platform: Platform) {
    let claim = PersistentVolumeClaimVolumeSource { claim_name: claim.into(), read_only: None };
    for volume in pod.volumes.iter_mut().flatten().filter(|volume| volume.name == MODEL_VOLUME) {
        (volume.empty_dir, volume.persistent_volume_claim) = (None, Some(claim.clone()));
    }
    let security = pod.security_context.get_or_insert_default();
    // OpenShift sets the namespace's own group.
    if platform != Platform::OpenShift {
        security.fs_group.get_or_insert(USER);
    }
    security.fs_group_change_policy.get_or_insert_with(|| "OnRootMismatch".into());
}

/// The whole claim is mounted, because a hub's cache holds links that lead out of the model's folder.
fn model_volume(source: &Source) -> Volume {
    let volume = Volume { name: MODEL_VOLUME.into(), ..Volume::default() };
    match source {
        Source::Remote(_) => Volume { empty_dir: Some(EmptyDirVolumeSource::default()), ..volume },
        Source::Claim { name, .. } => {
            let claim = PersistentVolumeClaimVolumeSource { claim_name: name.clone(), read_only: Some(true) };
            Volume { persistent_volume_claim: Some(claim), ..volume }
        }
    }
}

/// The MODEL argument, at `commit` if there is one to pin.
pub(super) fn model_argument(source: &Source, commit: Option<&str>) -> String {
    match source {
        Source::Remote(model) => model.pinned(commit).to_string(),
        Source::Claim { path, .. } => format!("{CLAIM_PATH}/{path}"),
    }
}

pub(super) fn fingerprint_flag(engine: &Engine, fingerprint: Option<&str>) -> Option<String> {
    fingerprint.filter(|_| engine.checks_files()).map(|fingerprint| format!("--fingerprint={fingerprint}"))
}

/// A container that runs `plimsoll` with the model in reach, at the `restricted` level. `env` goes over the user's.
pub(super) fn container(valid: &Valid, engine: &Engine, name: &str, args: &[String], env: Vec<EnvVar>) -> Container {
    let pod = &valid.spec.pod;
    let users_env: Vec<_> =
        pod.env.iter().flatten().filter(|given| env.iter().all(|ours| ours.name != given.name)).cloned().collect();
    let env = [env, users_env].concat();
    let model_mount = match valid.source {
        Source::Remote(_) => mount(MODEL_VOLUME, CACHE_PATH),
        Source::Claim { .. } => VolumeMount { read_only: Some(true), ..mount(MODEL_VOLUME, CLAIM_PATH) },
    };
    Container {
        name: name.into(),
        image: Some(pod.image.as_ref().unwrap_or(&engine.image).clone()),
        image_pull_policy: Some(engine.pull_policy.clone()),
        command: Some(vec!["/usr/local/bin/plimsoll".into()]),
        // The kubelet would read $(NAME) as a variable, and could put the token into a served name.
        args: Some(args.iter().map(|arg| arg.replace('$', "$$")).collect()),
        env: (!env.is_empty()).then_some(env),
        volume_mounts: Some([model_mount].into_iter().chain(pod.volume_mounts.iter().flatten().cloned()).collect()),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            capabilities: Some(Capabilities { add: None, drop: Some(vec!["ALL".into()]) }),
            read_only_root_filesystem: Some(true),
            ..SecurityContext::default()
        }),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Container::default()
    }
}

pub(super) fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.into(), mount_path: path.into(), ..VolumeMount::default() }
}

/// The NVIDIA runtime may show every GPU to a container that asks for none.
pub(super) fn no_gpus() -> EnvVar {
    variable("NVIDIA_VISIBLE_DEVICES", "void")
}

pub(super) fn from_secret(variable: &str, secret: &str, key: &str) -> EnvVar {
    let key = SecretKeySelector { name: secret.into(), key: key.into(), optional: None };
    let source = EnvVarSource { secret_key_ref: Some(key), ..EnvVarSource::default() };
    EnvVar { name: variable.into(), value: None, value_from: Some(source) }
}

pub(super) fn variable(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.into()), value_from: None }
}

/// Memory that is both requested and limited, and a share of the CPU with no limit.
pub(super) fn fixed_resources(cpu: &str, memory: Bytes) -> ResourceRequirements {
    let memory = (String::from("memory"), Quantity(memory.quantity()));
    ResourceRequirements {
        requests: Some([("cpu".into(), Quantity(cpu.into())), memory.clone()].into()),
        limits: Some([memory].into()),
        claims: None,
    }
}

/// Unless the user has chosen a format.
pub(super) fn json_logs(valid: &Valid) -> Option<EnvVar> {
    let variable = variable("PLIMSOLL_LOG_FORMAT", "json");
    valid.spec.pod.env.iter().flatten().all(|given| given.name != variable.name).then_some(variable)
}
