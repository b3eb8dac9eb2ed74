//! The model's replicas, and how they are replaced.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{child_of, selector, template_digest};
use crate::resource::validate::Valid;

/// A new GPU node and a large download take longer than the usual ten minutes.
const PROGRESS_DEADLINE_SECONDS: i32 = 3600;

/// How the pods of an earlier template make way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rollout {
    /// As new ones become ready.
    Gradual,
    /// At once: they do not serve, or lack the API keys, or have a claim for one node, or the only GPU.
    OldPodsFirst,
    /// Not yet: one of them holds requests for a worker that is restarting.
    Paused,
}

impl Rollout {
    /// Even a paused Deployment ends its old pods once the new ones are available, so those must not count as such.
    pub fn min_ready_seconds(self) -> i32 {
        if self == Self::Paused { PROGRESS_DEADLINE_SECONDS - 1 } else { 0 }
    }
}

pub(crate) fn deployment(
    valid: &Valid,
    template: PodTemplateSpec,
    replicas: Option<i32>,
    rollout: Rollout,
) -> Deployment {
    let spec = DeploymentSpec {
        replicas,
        selector: LabelSelector { match_labels: Some(selector(valid.model)), match_expressions: None },
        strategy: Some(strategy(rollout, can_spare_one(valid, replicas))),
        progress_deadline_seconds: Some(PROGRESS_DEADLINE_SECONDS),
        revision_history_limit: Some(2),
        paused: Some(rollout == Rollout::Paused),
        min_ready_seconds: Some(rollout.min_ready_seconds()),
        template,
    };
    Deployment { metadata: child_of(valid.model), spec: Some(spec), status: None }
}

/// With a second GPU replica to serve meanwhile, a rollout need not wait for a spare GPU.
pub(crate) fn can_spare_one(valid: &Valid, replicas: Option<i32>) -> bool {
    valid.spec.gpu.is_some() && replicas > Some(1)
}

pub(crate) fn strategy(rollout: Rollout, can_spare_one: bool) -> DeploymentStrategy {
    let max_unavailable = match rollout {
        // Kubernetes would keep them until the new ones are ready, which may need the GPU, memory or claim that they hold.
        Rollout::OldPodsFirst => IntOrString::String("100%".into()),
        Rollout::Gradual | Rollout::Paused => IntOrString::Int(can_spare_one.into()),
    };
    let rolling =
        RollingUpdateDeployment { max_surge: Some(IntOrString::Int(1)), max_unavailable: Some(max_unavailable) };
    DeploymentStrategy { type_: Some("RollingUpdate".into()), rolling_update: Some(rolling) }
}

/// The digest of the template that a Deployment has.
pub(crate) fn deployed_template(deployment: &Deployment) -> Option<&str> {
    template_digest(deployment.spec.as_ref()?.template.metadata.as_ref()?)
}
