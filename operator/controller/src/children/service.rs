//! The model's address.

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::sidecar::API_PORT;
use super::{child_of, keys, selector};
use crate::resource::model::ModelResource;
use crate::runtime::options::Engine;

/// While `is_fenced`, it leaves out the pods that were not made for the keys that the spec asks for.
pub(crate) fn service(model: &ModelResource, is_fenced: bool) -> Service {
    let port = ServicePort {
        name: Some("http".into()),
        port: 80,
        protocol: Some("TCP".into()),
        // By number, because not every cluster looks for a named port among the init containers.
        target_port: Some(IntOrString::Int(API_PORT.into())),
        ..ServicePort::default()
    };
    let mut selector = selector(model);
    selector.extend(model.keys().filter(|_| is_fenced).map(keys::label));
    // A restored resource has its pin before its status does, and a Service keeps a second family once it has one.
    let pinned = model.status.engine.clone().or_else(|| model.backed_up_status()?.engine);
    let is_dual_stack = pinned.is_none_or(|pinned| Engine::is_dual_stack(pinned.interface));
    let ip_family_policy = is_dual_stack.then(|| "PreferDualStack".into());
    let spec =
        ServiceSpec { selector: Some(selector), ports: Some(vec![port]), ip_family_policy, ..ServiceSpec::default() };
    Service { metadata: child_of(model), spec: Some(spec), status: None }
}

/// The Service's leaves out the cluster's domain, which the pods' search path supplies.
pub(crate) fn url(model: &ModelResource, gateway: Option<&str>) -> String {
    match gateway {
        Some(gateway) => format!("{gateway}/{}", model.path()),
        None => format!("http://{}.{}.svc", model.name(), model.namespace()),
    }
}
