//! How many replicas a drain may take at once.

use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use plimsoll_api::PinnedEngine;

use super::{child_of, selector};
use crate::resource::validate::Valid;

/// One at a time, even the only one, and a broken one whenever: so it never blocks a drain for good.
/// A model with no replicas has none, since Kubernetes would keep warning that it matches no pod.
pub(crate) fn disruption_budget(
    valid: &Valid,
    replicas: Option<i32>,
    engine: Option<&PinnedEngine>,
) -> Option<PodDisruptionBudget> {
    // The first release made none, and pods with two budgets cannot be evicted.
    let may_have_its_own = engine.is_some_and(|engine| engine.interface == 0);
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        min_available: None,
        selector: Some(LabelSelector { match_labels: Some(selector(valid.model)), match_expressions: None }),
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
    };
    let budget = PodDisruptionBudget { metadata: child_of(valid.model), spec: Some(spec), status: None };
    (valid.spec.disruption_budget.unwrap_or(!may_have_its_own) && replicas != Some(0)).then_some(budget)
}
