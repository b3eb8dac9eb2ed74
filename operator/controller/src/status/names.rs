//! Names that several resources of a namespace serve. The gateway gives each such name to one of those that have no weight.

use std::collections::HashMap;
use std::sync::Arc;

use kube::runtime::reflector::{ObjectRef, Store};
use plimsoll_api::{Warning, name_rank};

use crate::resource::model::{ModelResource, is_ending};

const NAME_SHARED: &str = "NameShared";

/// Whether it shares its names on purpose.
fn has_weight(model: &ModelResource) -> bool {
    model.spec.as_ref().is_ok_and(|spec| spec.traffic_weight.is_some())
}

/// The resources in `namespace` that serve one of `names`.
pub(crate) fn serving(models: &Store<ModelResource>, namespace: &str, names: &[String]) -> Vec<Arc<ModelResource>> {
    let serves = |model: &ModelResource| model.status.served_names.iter().any(|name| names.contains(name));
    models.state_filter(|model| model.namespace() == namespace && !is_ending(model) && serves(model))
}

/// What each resource served when it last changed.
#[derive(Default)]
pub(crate) struct ServedNames(HashMap<ObjectRef<ModelResource>, Vec<String>>);

impl ServedNames {
    /// Takes in a change to `changed`, and returns those whose warnings it may have outdated.
    pub fn note(
        &mut self,
        models: &Store<ModelResource>,
        changed: &ObjectRef<ModelResource>,
    ) -> Vec<Arc<ModelResource>> {
        let now = models
            .get(changed)
            .filter(|it| !is_ending(&**it) && !has_weight(it))
            .map(|it| it.status.served_names.clone());
        let before = match &now {
            Some(names) => self.0.insert(changed.clone(), names.clone()),
            None => self.0.remove(changed),
        };
        if now.is_some() && now == before {
            return Vec::new();
        }
        let namespace = changed.namespace.as_deref().unwrap_or_default();
        let is_warned =
            |model: &ModelResource| model.status.warnings.iter().any(|warning| warning.reason == NAME_SHARED);
        let warned = models.state_filter(|model| model.namespace() == namespace && is_warned(model));
        [warned, serving(models, namespace, &now.unwrap_or_default())].concat()
    }
}

/// It names one other resource, so that a thousand of one model do not rewrite each other's status.
pub(crate) fn warnings(model: &ModelResource, names: &[String], others: &[Arc<ModelResource>]) -> Vec<Warning> {
    let of = |name: &String| {
        let rivals = others.iter().filter(|other| {
            other.name() != model.name() && other.status.served_names.contains(name) && !has_weight(other)
        });
        let rival = rivals.map(|other| other.name()).min_by_key(|other| name_rank(other, name))?;
        let answers = std::cmp::min_by_key(model.name(), rival, |resource| name_rank(resource, name));
        let message = format!(
            "The resource {rival} serves the name {name:?} too, and at the gateway that name means {answers}. \
             To choose, take it out of the other's spec.servedNames, or share it by spec.trafficWeight"
        );
        Some(Warning { reason: NAME_SHARED.into(), message })
    };
    names.iter().filter(|_| !has_weight(model)).filter_map(of).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn both_say_which_has_the_name() {
        let serving = |name: &str, served: &[&str]| -> Arc<ModelResource> {
            Arc::new(object(json!({"metadata": {"name": name}, "status": {"servedNames": served}})))
        };
        let (a, b) = (serving("a", &["a", "b", "org/id"]), serving("b", &["b", "org/id"]));
        for (model, other) in [(&a, &b), (&b, &a)] {
            let said = warnings(model, &model.status.served_names, std::slice::from_ref(other));
            let wanted = [
                r#""b" too, and at the gateway that name means b."#,
                r#"id" too, and at the gateway that name means a."#,
            ];
            assert!(said.len() == 2 && said.iter().zip(wanted).all(|(it, part)| it.message.contains(part)), "{said:?}");
        }
    }
}
