//! Passes the resource's labels on to its children and its pods.
//!
//! Pods are labelled where they run and not in their template, so that a change of label replaces none.

use std::collections::BTreeMap;
use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use plimsoll_api::labels;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::children::{digest, is_reserved_label};
use crate::observe::PodState;
use crate::resource::model::ModelResource;
use crate::runtime::cache::child;
use crate::runtime::context::Context;
use crate::status::cause::in_words;

type Labels = BTreeMap<String, String>;

/// It owns only these labels, so each apply also removes those that the resource has lost.
const MANAGER: &str = "plimsoll-operator-labels";
/// The beginnings of labels by which a tool knows the objects that it applied, and may prune.
const OF_OWNERS: [&str; 7] = [
    "app.kubernetes.io/instance",
    "applyset.kubernetes.io/",
    "argocd.argoproj.io/",
    "helm.toolkit.fluxcd.io/",
    "kapp.k14s.io/",
    "kustomize.toolkit.fluxcd.io/",
    "pod-template-hash",
];
/// A chart puts these on all that it makes, and its own Services select pods by them.
const OF_SELECTORS: [&str; 4] = ["app", "app.kubernetes.io/component", "app.kubernetes.io/name", "k8s-app"];

pub(crate) fn for_children(model: &ModelResource) -> Labels {
    let mut passed = model.labels().clone();
    passed.retain(|key, _| !is_reserved_label(key) && !OF_OWNERS.iter().any(|start| key.starts_with(start)));
    passed
}

fn for_pods(model: &ModelResource) -> Labels {
    let own = model.spec.as_ref().ok().and_then(|spec| spec.pod.labels.as_ref());
    let mut passed = for_children(model);
    passed.retain(|key, _| !OF_SELECTORS.contains(&&**key) && own.is_none_or(|own| !own.contains_key(key)));
    passed
}

/// Labels what is not applied afresh in each pass: the pods, and a Deployment whose template is pinned.
pub(crate) async fn relabel(context: &Context, model: &ModelResource, pods: &[PodState]) {
    if let Some(deployment) = child(&context.cache.deployments, model) {
        label(&context.client, &*deployment, for_children(model)).await;
    }
    for seen in pods.iter().filter(|seen| seen.is_live()) {
        label(&context.client, &*seen.pod, for_pods(model)).await;
    }
}

/// What to apply to an object that has `present`, unless it has `wanted` already.
fn change(present: &Labels, mut wanted: Labels) -> Option<Labels> {
    let mark = (!wanted.is_empty()).then(|| digest(&wanted));
    (present.get(labels::INHERITED) != mark.as_ref()).then(|| {
        wanted.extend(mark.map(|mark| (labels::INHERITED.into(), mark)));
        wanted
    })
}

/// A failure keeps no model from serving, and the next pass tries again.
async fn label<K>(client: &Client, object: &K, wanted: Labels)
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned,
{
    let Some(labels) = change(object.labels(), wanted) else { return };
    let (name, api) =
        (object.name_any(), Api::<K>::namespaced(client.clone(), &object.namespace().unwrap_or_default()));
    let metadata = json!({"name": name, "uid": object.uid(), "labels": labels});
    let patch = Patch::Apply(json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata}));
    if let Err(error) = api.patch(&name, &PatchParams::apply(MANAGER).force(), &patch).await {
        tracing::warn!(name, error = in_words(&error), "cannot pass on the resource's labels");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{model, object};

    #[test]
    fn no_label_is_passed_on_that_would_hand_a_child_to_another_tool_or_a_pod_to_another_service() {
        let mut model = model(json!({"pod": {"labels": {"tier": "own"}}}));
        model.metadata.labels = object(json!({
            "team": "search", "tier": "gold", "app": "shop", "app.kubernetes.io/instance": "shop",
            "kustomize.toolkit.fluxcd.io/name": "apps", labels::MANAGED_BY: "Helm", labels::MODEL: "other",
        }));
        assert_eq!(Vec::from_iter(for_children(&model).into_keys()), ["app", "team", "tier"]);
        assert_eq!(Vec::from_iter(for_pods(&model).into_keys()), ["team"]);
    }

    #[test]
    fn an_object_is_written_once_for_each_change_of_the_labels() {
        let team = |name: &str| Labels::from([("team".into(), name.into())]);
        assert_eq!(change(&Labels::new(), Labels::new()), None);
        let labelled = change(&Labels::new(), team("a")).unwrap();
        assert_eq!(change(&labelled, team("a")), None);
        assert_eq!(change(&labelled, team("b")).unwrap()["team"], "b");
        assert_eq!(change(&labelled, Labels::new()), Some(Labels::new()));
    }
}
