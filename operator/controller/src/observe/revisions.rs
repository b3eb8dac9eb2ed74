//! The ReplicaSets of a model's Deployment. `kubectl rollout restart` makes a new one without changing the digest.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::children::template_digest;
use crate::resource::model::{ModelResource, owns};
use crate::runtime::cache::{Cache, child};

pub(crate) const REVISION: &str = "deployment.kubernetes.io/revision";

pub(super) struct Revisions(Vec<Arc<ReplicaSet>>);

impl Revisions {
    pub fn of(cache: &Cache, model: &ModelResource) -> Self {
        let deployment = child(&cache.deployments, model);
        Self(deployment.map(|owner| cache.replica_sets.state_filter(|set| owns(&*owner, set))).unwrap_or_default())
    }

    /// The one that makes the pods of `template` now.
    pub fn latest(&self, template: &str) -> Option<&ReplicaSet> {
        let sets = self.0.iter().map(Arc::as_ref).filter(|set| template_of(set) == Some(template));
        sets.max_by_key(|set| set.annotations().get(REVISION).and_then(|it| it.parse::<u64>().ok()))
    }

    /// Whether a later one has the pod's template. The cache may show a pod before its own.
    pub fn has_superseded(&self, pod: &Pod) -> bool {
        let latest = template_digest(&pod.metadata).and_then(|template| self.latest(template));
        self.0.iter().any(|set| owns(&**set, pod)) && latest.is_some_and(|set| !owns(set, pod))
    }
}

fn template_of(set: &ReplicaSet) -> Option<&str> {
    template_digest(set.spec.as_ref()?.template.as_ref()?.metadata.as_ref()?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{object, pod};

    #[test]
    fn a_restart_supersedes_the_pods_of_its_template_and_no_others() {
        let set = |(revision, template): (&str, &str)| {
            let metadata = json!({"uid": revision, "annotations": {REVISION: revision}});
            let spec = json!({"selector": {}, "template": {"metadata": pod("p", template, json!({})).metadata}});
            let mut set = object(json!({"metadata": metadata, "spec": spec}));
            crate::runtime::slim::replica_set(&mut set);
            Arc::new(set)
        };
        let revisions = Revisions([("10", "a"), ("9", "a"), ("8", "b")].map(set).into());
        let is_superseded = |(owner, template)| {
            let mut pod = pod("p", template, json!({}));
            pod.metadata.owner_references = object(json!([{"apiVersion": "", "kind": "", "name": "", "uid": owner}]));
            revisions.has_superseded(&pod)
        };
        assert_eq!([("9", "a"), ("10", "a"), ("8", "b"), ("11", "a")].map(is_superseded), [true, false, false, false]);
    }
}
