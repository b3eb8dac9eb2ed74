//! The ResourceClaimTemplate by which pods ask for GPUs through Dynamic Resource Allocation.

use k8s_openapi::api::core::v1::{PodResourceClaim, PodSpec, ResourceClaim};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PostParams};
use serde_json::{Value, json};

use super::{child_of, digest};
use crate::observe::PodState;
use crate::resource::validate::Valid;
use crate::runtime::context::Context;
use crate::size::Needs;
use crate::status::cause::{Cause, Halt, Reason};

const KIND: &str = "ResourceClaimTemplate";

/// A template cannot be edited, so it is named by what it asks for. Earlier ones stay for their pods, until the resource goes.
pub(crate) struct DeviceClaim {
    /// Its name in a pod.
    name: String,
    template: String,
    request: Value,
}

impl DeviceClaim {
    pub(crate) fn of(valid: &Valid, needs: &Needs) -> Option<Self> {
        let (gpu, memory) = (valid.spec.gpu.as_ref()?, needs.gpu_memory?.quantity());
        let own = "device.capacity[device.driver]";
        let is_large_enough = format!("'memory' in {own} && {own}.memory.compareTo(quantity('{memory}')) >= 0");
        let request = json!({
            "deviceClassName": gpu.device_class.as_ref()?,
            "count": gpu.count,
            "selectors": [{"cel": {"expression": is_large_enough}}],
            // A cluster with no consumable capacity drops this, and gives a whole device.
            "capacity": {"requests": {"memory": memory}},
        });
        let name = format!("gpu-{}", digest(&request));
        Some(Self { template: format!("{}-{name}", valid.model.name()), name, request })
    }

    /// Gives it to the engine's container.
    pub(super) fn attach(self, pod: &mut PodSpec) {
        for resources in pod.containers.iter_mut().filter_map(|engine| engine.resources.as_mut()) {
            resources.claims = Some(vec![ResourceClaim { name: self.name.clone(), request: None }]);
        }
        let (name, resource_claim_template_name) = (self.name, Some(self.template));
        pod.resource_claims =
            Some(vec![PodResourceClaim { name, resource_claim_template_name, resource_claim_name: None }]);
    }

    /// Templates are not watched. One that has been deleted shows as a pod with no node, and is then made again.
    pub(crate) async fn create(self, context: &Context, valid: &Valid<'_>, pods: &[PodState]) -> Result<(), Halt> {
        let (model, key) = (valid.model, (KIND, String::new()));
        let is_known = context.memos.with(model, |memo| memo.applied.get(&key) == Some(&self.template));
        if is_known && pods.iter().all(|seen| seen.pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some())) {
            return Ok(());
        }
        // Kubernetes 1.33, which the rest is built for, has no v1 of it.
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("resource.k8s.io", "v1", KIND));
        let spec = json!({"spec": {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": self.request}]}}}});
        let metadata = ObjectMeta { name: Some(self.template.clone()), ..child_of(model) };
        let template = DynamicObject { metadata, ..DynamicObject::new("", &resource).data(spec) };
        let api = Api::<DynamicObject>::namespaced_with(context.client.clone(), model.namespace(), &resource);
        match api.create(&PostParams::default(), &template).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                let message = "spec.gpu.deviceClass needs resource.k8s.io/v1, which Kubernetes has from 1.34";
                return Err(Cause::new(Reason::InvalidSpec, message).into());
            }
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            outcome => _ = outcome.map_err(Halt::api(KIND))?,
        }
        context.memos.with(model, |memo| memo.applied.insert(key, self.template));
        Ok(())
    }
}
