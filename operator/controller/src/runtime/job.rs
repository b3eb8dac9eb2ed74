//! Starts and deletes the short Jobs that do what the operator may not, and reads how they ended.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use plimsoll_api::labels;

use crate::observe::describe_exit;
use crate::resource::model::{ModelResource, is_ending, owns};
use crate::runtime::context::Context;

/// A Job, and its pod once it has one.
#[derive(Debug, PartialEq)]
pub(crate) struct Attempt {
    pub job: Arc<Job>,
    pub pod: Option<Arc<Pod>>,
}

impl Attempt {
    /// What `read` makes of the container's exit, or else how the Job ended. Nothing, while it runs.
    pub fn outcome<T>(
        &self,
        container: &str,
        read: impl Fn(&ContainerStateTerminated) -> Option<T>,
    ) -> Option<Result<T, String>> {
        let silent = |how: &str| Some(Err(how.into()));
        let Some(pod) = &self.pod else {
            let mut conditions = self.job.status.as_ref()?.conditions.iter().flatten();
            let end = conditions.find(|it| it.status == "True" && matches!(&*it.type_, "Failed" | "Complete"))?;
            return silent(end.message.as_deref().filter(|_| end.type_ == "Failed").unwrap_or("its pod is gone"));
        };
        let status = pod.status.as_ref()?;
        let container = status.container_statuses.iter().flatten().find(|it| it.name == container);
        match container.and_then(|container| container.state.as_ref()?.terminated.as_ref()) {
            Some(exit) => Some(read(exit).ok_or_else(|| describe_exit(exit))),
            None if status.phase.as_deref() == Some("Failed") => {
                silent(status.message.as_deref().unwrap_or("its pod failed"))
            }
            None => None,
        }
    }
}

/// The Jobs in the model's namespace that have `label`, whoever owns them.
pub(crate) fn attempts(context: &Context, model: &ModelResource, label: &str) -> Vec<Attempt> {
    let is_wanted = |job: &Job| model.is_beside(job) && job.labels().contains_key(label) && !is_ending(job);
    let with_pod = |job: Arc<Job>| Attempt { pod: context.cache.pods.find(|pod| owns(&*job, pod)), job };
    context.cache.jobs.state_filter(is_wanted).into_iter().map(with_pod).collect()
}

fn jobs(context: &Context, model: &ModelResource) -> Api<Job> {
    Api::namespaced(context.client.clone(), model.namespace())
}

pub(crate) async fn start(context: &Context, model: &ModelResource, job: &Job) -> Result<(), kube::Error> {
    let params = PostParams { field_manager: Some(labels::MANAGER.into()), dry_run: false };
    match jobs(context, model).create(&params, job).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        created => created.map(drop),
    }
}

pub(crate) async fn delete(context: &Context, model: &ModelResource, job: &Job) -> Result<(), kube::Error> {
    // Another resource may have replaced it already.
    let params = DeleteParams::background().preconditions(Preconditions { uid: job.uid(), resource_version: None });
    match jobs(context, model).delete(&job.name_any(), &params).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        deleted => deleted.map(drop),
    }
}
