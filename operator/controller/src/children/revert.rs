//! Tells the user when their edit of a child is put back, and undoes `kubectl rollout undo` in full.
//!
//! Such an edit shows as a conflict in the operator's next apply, which names who changed which fields.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::Status;
use plimsoll_api::{Warning, labels};
use serde_json::{Value, json};

use crate::resource::model::ModelResource;
use crate::status::{shortened, whole_seconds};

pub(crate) const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
/// The field manager of the write that puts a template back.
pub(crate) const MANAGER: &str = "plimsoll-operator-revert";
const ROLLBACK_REVERTED: &str = "RollbackReverted";
const EDIT_REVERTED: &str = "EditReverted";

/// The fields of a child that others have changed, each with its field manager.
pub(crate) struct Edit(Vec<(String, String)>);

impl Edit {
    /// The operator's own patches conflict with its applies too, and are left out.
    pub fn of(conflict: &Status) -> Self {
        let causes = conflict.details.iter().flat_map(|details| &details.causes);
        let fields =
            causes.filter_map(|cause| Some((cause.field.clone(), cause.message.split('"').nth(1)?.to_owned())));
        Self(fields.filter(|(_, manager)| !manager.starts_with(labels::MANAGER)).collect())
    }

    /// Whether the template is one that the operator wrote earlier.
    pub fn is_rollback(&self) -> bool {
        self.0.iter().any(|(field, _)| field.ends_with(labels::TEMPLATE))
    }

    /// With its time, so that each is an event of its own.
    pub fn warning(&self, kind: &str, now: Timestamp) -> Option<Warning> {
        let ((_, manager), now) = (self.0.first()?, whole_seconds(now));
        let (reason, message) = if self.is_rollback() {
            let advice = "To roll back, apply the earlier ModelDeployment";
            (
                ROLLBACK_REVERTED,
                format!("A rollout undo of the {kind} was reverted at {now}: the spec decides. {advice}"),
            )
        } else {
            let fields = shortened(&Vec::from_iter(self.0.iter().map(|(field, _)| &**field)).join(", "), 400);
            let advice = "Change the ModelDeployment instead";
            (EDIT_REVERTED, format!("An edit of the {kind} by {manager} was reverted at {now}: {fields}. {advice}"))
        };
        Some(Warning { reason: reason.into(), message })
    }
}

/// A strategic merge patch that makes the template `wanted`'s. An apply would leave what only the earlier one had.
pub(crate) fn whole_template(mut wanted: Value, restarted_at: Option<&String>) -> Value {
    let mut template = wanted["spec"]["template"].take();
    template["$patch"] = "replace".into();
    // Or the pods that were restarted would be replaced again.
    if let Some(time) = restarted_at {
        template["metadata"]["annotations"][RESTARTED_AT] = json!(time);
    }
    json!({"metadata": {"uid": wanted["metadata"]["uid"]}, "spec": {"template": template}})
}

/// A merge patch that ends that write's share in the fields, if it has one. No later apply could remove them.
pub(crate) fn release_fields(stored: &ObjectMeta) -> Option<Value> {
    let all = stored.managed_fields.as_ref()?;
    let others: Vec<_> = all.iter().filter(|entry| entry.manager.as_deref() != Some(MANAGER)).collect();
    (others.len() < all.len()).then(|| json!({"metadata": {"uid": stored.uid, "managedFields": others}}))
}

/// The latest warning stands until the spec is edited. `noted` has the generation in which it arose.
pub(crate) fn standing(model: &ModelResource, noted: Option<(i64, Warning)>) -> Option<Warning> {
    let stored = model.status.warnings.iter().find(|it| [ROLLBACK_REVERTED, EDIT_REVERTED].contains(&&*it.reason));
    let stored = stored.map(|warning| (model.status.observed_generation, warning.clone()));
    noted.or(stored).filter(|(generation, _)| *generation == model.generation()).map(|(_, warning)| warning)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{at, model, object};

    fn warning(manager: &str, field: &str) -> Option<Warning> {
        let cause = json!({"field": field, "message": format!("conflict with \"{manager}\" using apps/v1")});
        Edit::of(&object(json!({"code": 409, "details": {"causes": [cause]}}))).warning("Deployment", at(0))
    }

    #[test]
    fn only_the_edits_of_others_are_warned_of() {
        assert_eq!(warning(labels::MANAGER, ".spec.replicas"), None);
        let scaled = warning("kubectl", ".spec.replicas").unwrap();
        assert!(scaled.reason == EDIT_REVERTED && scaled.message.contains("by kubectl"), "{scaled:?}");
    }

    #[test]
    fn a_warning_outlasts_the_operator_but_not_an_edit_of_the_spec() {
        let (mut model, warning) = (model(json!({})), warning("kubectl", ".spec.replicas"));
        model.status = object(json!({"observedGeneration": 1, "warnings": [warning]}));
        assert_eq!(standing(&model, None), warning);
        model.metadata.generation = Some(2);
        assert_eq!([standing(&model, None), standing(&model, warning.map(|it| (1, it)))], [None, None]);
    }
}
