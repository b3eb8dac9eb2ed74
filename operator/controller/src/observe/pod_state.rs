//! One pod as a pass finds it: its status, and its sidecar's report.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use plimsoll_api::{ApiKeys, labels};
use plimsoll_plan::Bytes;
use plimsoll_protocol::Report;

use super::diagnose;
use super::reports::Unreachable;
use crate::children::template_digest;
use crate::resource::model::is_ending;
use crate::status::cause::Cause;

#[derive(Debug)]
pub(crate) struct PodState {
    pub pod: Arc<Pod>,
    /// Nothing, unless the pod is live and its sidecar has started.
    pub heard: Option<Result<Arc<Report>, Unreachable>>,
    /// What an autoscaler has said of it, if it has no node.
    pub verdict: Option<Cause>,
    /// Whether a restart of the Deployment is to replace it with a pod of the same template.
    pub is_superseded: bool,
}

/// Whether the pod is neither ending nor ended.
pub(super) fn is_live(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    !is_ending(pod) && !matches!(phase, Some("Failed" | "Succeeded"))
}

impl PodState {
    pub fn report(&self) -> Option<&Report> {
        self.heard.as_ref()?.as_deref().ok()
    }

    pub fn is_live(&self) -> bool {
        is_live(&self.pod)
    }

    pub fn is_ready(&self) -> bool {
        diagnose::is_ready(&self.pod)
    }

    pub fn has_node(&self) -> bool {
        diagnose::has_node(&self.pod)
    }

    /// The pod and its node, to begin a message about the node's hardware.
    pub fn on_its_node(&self) -> String {
        let node = self.pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
        format!("The pod {} on the node {}", self.pod.name_any(), node.unwrap_or("(unknown)"))
    }

    pub fn is_of(&self, template: &str) -> bool {
        template_digest(&self.pod.metadata) == Some(template) && !self.is_superseded
    }

    /// The API keys that it checks.
    pub fn keys(&self) -> Option<ApiKeys> {
        ApiKeys::of_pod(self.pod.spec.as_ref()?)
    }

    /// Whether it may answer a request that has none of the `wanted` keys. One that is ending does while it is ready.
    pub fn bypasses(&self, wanted: Option<&ApiKeys>) -> bool {
        (self.is_live() || self.is_ready()) && !ApiKeys::are_enforced(wanted, self.keys().as_ref())
    }

    /// Whether requests wait in it for a worker. The kubelet restarts nothing in an ending pod, so they would fail.
    pub fn holds_requests(&self) -> bool {
        self.report().is_some_and(|report| report.held_requests > 0)
    }

    /// Whether the container has run, and does not now.
    pub fn is_between_runs(&self, container: &str) -> bool {
        diagnose::containers(&self.pod).filter(|status| status.name == container).any(|status| {
            let states = || status.state.iter().chain(&status.last_state);
            states().any(|state| state.terminated.is_some()) && states().all(|state| state.running.is_none())
        })
    }

    /// Whether its spec shows a limit that the kubelet has yet to apply.
    pub fn is_resizing(&self) -> bool {
        ["PodResizePending", "PodResizeInProgress"].iter().any(|type_| diagnose::condition(&self.pod, type_).is_some())
    }

    /// The steps down that the operator has told it to take.
    pub fn steps_given(&self) -> i32 {
        self.pod.annotations().get(labels::STEP_DOWN).and_then(|steps| steps.parse().ok()).unwrap_or(0)
    }

    pub fn memory_limit(&self, container: &str) -> Option<Bytes> {
        self.limit(container, "memory")?.parse().ok()
    }

    pub fn limit(&self, container: &str, resource: &str) -> Option<&str> {
        let spec = self.pod.spec.as_ref()?;
        let container =
            spec.containers.iter().chain(spec.init_containers.iter().flatten()).find(|it| it.name == container)?;
        Some(&container.resources.as_ref()?.limits.as_ref()?.get(resource)?.0)
    }
}
