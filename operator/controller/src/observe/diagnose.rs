//! Says why one pod is not ready, and what to change.

use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition};
use kube::ResourceExt;
use plimsoll_protocol::{Exit, Failure, Progress, Reason as Kind, State};

use super::PodState;
use super::scheduler::{self, Obstacle, Obstacles};
use crate::children::ADMIN_PORT;
use crate::status::cause::{Cause, Reason};
use crate::status::messages;
use crate::status::shortened;

pub(crate) fn condition<'a>(pod: &'a Pod, type_: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.iter().flatten().find(|condition| condition.type_ == type_)
}

pub(crate) fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses])
        .flatten()
        .flatten()
}

pub(super) fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

pub(super) fn has_node(pod: &Pod) -> bool {
    condition(pod, "PodScheduled").is_some_and(|scheduled| scheduled.status == "True")
}

/// Whether the pod has a node but no sandbox. Volumes are mounted then, and only events tell of a failure.
pub(super) fn is_being_set_up(pod: &Pod) -> bool {
    has_node(pod) && condition(pod, "PodReadyToStartContainers").is_none_or(|sandbox| sandbox.status != "True")
}

/// What the scheduler or the kubelet says keeps the pod from starting.
pub(super) fn from_status(pod: &Pod) -> Option<Cause> {
    unschedulable(pod).or_else(|| containers(pod).find_map(|container| cannot_start(pod, container)))
}

pub(super) fn unschedulable(pod: &Pod) -> Option<Cause> {
    let refused = condition(pod, "PodScheduled").filter(|it| it.reason.as_deref() == Some("Unschedulable"))?;
    let verdict = scheduler::summary(refused.message.as_deref().unwrap_or_default());
    let obstacles = Obstacles::parse(verdict);
    let (reason, advice) = if obstacles.has(Obstacle::ClaimNotFound) {
        (Reason::ClaimNotFound, "Create the claim in this namespace, or correct its name")
    } else if obstacles.has(Obstacle::ClaimUnavailable) {
        (Reason::Unschedulable, "Check that the claim is bound, and that no other pod has it to itself")
    } else if obstacles.has(Obstacle::InsufficientGpu) {
        (Reason::InsufficientGpu, "It starts when a node has enough free GPUs: add one, or free some")
    } else if obstacles.has(Obstacle::InsufficientDisk) {
        (Reason::Unschedulable, "Add a node with room on its disk for the download, or set spec.model.cacheClaim")
    } else {
        (
            Reason::Unschedulable,
            "Add a node that suits it, or change spec.gpu.type, spec.resources or the placement in spec.pod",
        )
    };
    Some(Cause::new(reason, format!("The pod {} is Unschedulable: {verdict}. {advice}", pod.name_any())))
}

fn cannot_start(pod: &Pod, container: &ContainerStatus) -> Option<Cause> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let detail = waiting.message.as_deref().unwrap_or_default();
    let (reason, advice) = match waiting.reason.as_deref()? {
        "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
            (Reason::ImageUnavailable, "Check spec.pod.image or the chart's image, and spec.pod.imagePullSecrets")
        }
        "CreateContainerConfigError" if detail.to_lowercase().contains("secret") => {
            (Reason::SecretNotFound, "Create it in this namespace, or correct its name in the spec")
        }
        "CreateContainerConfigError" | "CreateContainerError" => (Reason::ContainerRefused, "Check spec.pod"),
        _ => return None,
    };
    Some(Cause::new(reason, format!("The pod {} cannot start: {detail}. {advice}", pod.name_any())))
}

pub(super) fn from_mount_failure(pod: &Pod, warning: &str) -> Cause {
    let advice = "Check the claim and spec.pod.volumes";
    Cause::new(Reason::VolumeUnavailable, format!("The pod {} lacks a volume: {warning}. {advice}", pod.name_any()))
}

pub(super) fn replica_failure(set: &ReplicaSet) -> Option<&str> {
    let mut conditions = set.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|it| it.type_ == "ReplicaFailure" && it.status == "True")?.message.as_deref()
}

pub(super) fn is_overdue(deployment: &Deployment) -> bool {
    let status = deployment.status.as_ref().filter(|it| it.observed_generation == deployment.metadata.generation);
    let mut conditions = status.into_iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|it| it.reason.as_deref() == Some("ProgressDeadlineExceeded"))
}

/// What a pod is doing that nothing keeps from starting, but that is not ready.
pub(super) fn from_report(seen: &PodState) -> Cause {
    let pod = &*seen.pod;
    let says = |reason, what: &str| Cause::new(reason, format!("The pod {} {what}", pod.name_any()));
    let crash = containers(pod).find_map(|container| {
        let state = container.state.as_ref()?;
        let exit = state.terminated.as_ref().or(container.last_state.as_ref()?.terminated.as_ref())?;
        Some((container, format!("its {} container {}", container.name, describe_exit(exit))))
    });
    let known = seen.report();
    if let Some(keys) = seen.keys().filter(|_| known.is_some_and(|report| report.has_no_keys)) {
        let advice = "Create it in this namespace, or correct its name in the spec";
        return says(Reason::SecretNotFound, &format!("finds no API key in the Secret {keys}. {advice}"));
    }
    // The sidecar keeps its failure while it retries, so the conditions do not flap.
    if let Some(failure) = known.and_then(|report| report.failure.as_ref()) {
        // A kill while loading has its remedies like any other, so it is not yet a plan that does not fit.
        return match failure.message.contains(Exit::OOM_KILLED) {
            true => says(Reason::Recovering, &format!("is recovering: {}", Exit::OOM_KILLED)),
            false if failure.reason == Kind::DeviceSelfTestFailed => from_self_test(seen, failure),
            false => messages::failure(failure),
        };
    }
    if let Some(shortage) = known.filter(|report| report.state == State::Serving).and_then(|it| it.shortage.as_ref()) {
        return says(Reason::UnderPressure, &format!("is out of the Service for now: {}", shortage.message));
    }
    match (known.map(|report| (report.state, report.progress)), crash) {
        (Some((State::Downloading, done)), _) => says(Reason::Downloading, &format!("is downloading{}", share(done))),
        (Some((State::Recovering, _)), None) => {
            let how = known.and_then(|report| report.last_exit.as_ref()).map(|how| format!(": {how}"));
            says(Reason::Recovering, &format!("is restarting its worker{}", how.unwrap_or_default()))
        }
        (Some((State::Recovering, _)), Some((_, how))) => says(Reason::Recovering, &format!("is recovering: {how}")),
        (Some((State::Loading, done)), _) => says(Reason::Loading, &format!("is loading the model{}", share(done))),
        (Some((State::Serving, _)), _) => says(Reason::Loading, "has loaded the model, and awaits its readiness probe"),
        (_, Some((container, how))) if container.restart_count > 1 => {
            says(Reason::CrashLooping, &format!("keeps failing: {how}"))
        }
        (None, _) if seen.heard.is_some() => {
            let advice = format!(
                "the operator must be let through to port {ADMIN_PORT}, and be in the pod's mesh if it has one"
            );
            says(Reason::Starting, &format!("gives no report: {advice}"))
        }
        _ => says(Reason::Starting, "is starting"),
    }
}

/// The pod is not replaced: its successor would most likely get the same card, which this one keeps from other pods.
fn from_self_test(seen: &PodState, failure: &Failure) -> Cause {
    // Short enough that an event has room for the advice.
    let said = shortened(failure.message.trim_end_matches('.'), 512);
    let advice = "Cordon the node, or keep off it with spec.pod, and then delete the pod";
    let message = format!("{} will not serve, because its GPU computes wrongly: {said}. {advice}", seen.on_its_node());
    Cause::new(Reason::Engine(failure.reason), message)
}

/// In steps of 5%, because every new message is a write of the status, and every write brings another pass.
fn share(progress: Option<Progress>) -> String {
    match progress.filter(|progress| progress.total_bytes.0 > 0) {
        Some(Progress { done_bytes, total_bytes }) => {
            format!(": {}% of {total_bytes}", (done_bytes.min(total_bytes) * 20).0 / total_bytes.0 * 5)
        }
        None => String::new(),
    }
}

/// How a container ended, with the last line that it wrote, unless a signal cut it off in the middle of something else.
pub(crate) fn describe_exit(exit: &ContainerStateTerminated) -> String {
    let reason = exit.reason.as_deref().unwrap_or("Error");
    let last_line = exit.message.as_deref().filter(|_| exit.exit_code < 128).and_then(|log| log.trim().lines().last());
    let said = last_line.map(|line| format!(": {line}")).unwrap_or_default();
    format!("exited with code {} ({reason}){said}", exit.exit_code)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{self, pod, pod_state};
    use crate::status::cause::Outlook;

    fn waiting(reason: &str, message: &str) -> Value {
        let state = json!({"waiting": {"reason": reason, "message": message}});
        json!({"initContainerStatuses": [{"name": "sidecar", "state": state}]})
    }

    fn reported(report: Value) -> Cause {
        from_report(&pod_state(json!({}), report))
    }

    #[test]
    fn what_kubernetes_says_is_sorted_by_what_to_do_about_it() {
        let unplaced = |why: &str| fixtures::unschedulable(&format!("0/1 nodes are available: {why}. preemption: no."));
        for (status, reason) in [
            (unplaced("1 Insufficient nvidia.com/gpu"), Some(Reason::InsufficientGpu)),
            (unplaced("1 Insufficient memory"), Some(Reason::Unschedulable)),
            (unplaced("persistentvolumeclaim \"c\" not found"), Some(Reason::ClaimNotFound)),
            (waiting("ImagePullBackOff", "Back-off pulling image"), Some(Reason::ImageUnavailable)),
            (waiting("CreateContainerConfigError", "secret \"hf\" not found"), Some(Reason::SecretNotFound)),
            (waiting("CreateContainerConfigError", "couldn't find key k in Secret n/hf"), Some(Reason::SecretNotFound)),
            (waiting("CreateContainerConfigError", "image will run as root"), Some(Reason::ContainerRefused)),
            (waiting("PodInitializing", ""), None),
        ] {
            assert_eq!(from_status(&pod("p", "t", status.clone())).map(|cause| cause.reason), reason, "{status}");
        }
    }

    #[test]
    fn progress_moves_in_steps() {
        let at = |done: u64| {
            reported(json!({"state": "Downloading", "progress": {"doneBytes": done << 20, "totalBytes": 100 << 20}}))
        };
        assert_eq!(at(41).message, "The pod p is downloading: 40% of 100.0 MiB");
        assert_eq!(at(41), at(44));
    }

    #[test]
    fn a_failure_stands_while_the_sidecar_retries() {
        let failed =
            |reason: &str| reported(json!({"state": "Loading", "failure": {"reason": reason, "message": "m"}}));
        assert_eq!(failed("InvalidModel").reason.outlook(), Outlook::Stalled);
        assert_eq!(failed("HubUnavailable").reason.outlook(), Outlook::Trouble);
        let killed = json!({"failure": {"reason": "HostMemoryTooSmall", "message": Exit::OOM_KILLED}});
        assert_eq!(reported(killed).reason, Reason::Recovering);
    }

    #[test]
    fn a_failed_self_test_stalls_and_names_the_kernel_the_pod_and_the_node() {
        let failure = json!({"reason": "DeviceSelfTestFailed", "message": "the kernel add_norm is wrong."});
        let Cause { reason, message } = reported(json!({"state": "Failed", "failure": failure}));
        assert_eq!((&*reason.to_string(), reason.outlook()), ("DeviceSelfTestFailed", Outlook::Stalled));
        assert!(
            message.starts_with("The pod p on the node n ") && message.contains("add_norm is wrong. C"),
            "{message}"
        );
    }

    #[test]
    fn a_container_that_keeps_failing_is_quoted() {
        let exit = json!({"terminated": {"exitCode": 2, "message": "first\nerror: bad flag\n"}});
        let sidecar = json!({"name": "sidecar", "restartCount": 3, "state": {"waiting": {}}, "lastState": exit});
        let cause = from_report(&pod_state(json!({"initContainerStatuses": [sidecar]}), Value::Null));
        assert_eq!(cause.reason, Reason::CrashLooping);
        assert!(cause.message.ends_with("sidecar container exited with code 2 (Error): error: bad flag"));
    }
}
