//! What a replica needs in a service mesh.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::sidecar::{ADMIN_PORT, API_PORT};
use super::{child_of, selector, strings};
use crate::observe::containers;
use crate::resource::model::ModelResource;

/// A proxy that is an ordinary container starts after our sidecar, whose download and probes need it, and stops before
/// the drain is over. These ask for one that starts first and stops last.
pub(super) fn native_proxy() -> BTreeMap<String, String> {
    strings([
        ("sidecar.istio.io/nativeSidecar", "true"),
        ("config.alpha.linkerd.io/proxy-enable-native-sidecar", "true"),
    ])
}

/// Istio's proxy uses mutual TLS to a pod's own address only if a headless Service lists it, and the operator and the
/// gateway call no other. There is none outside Istio, where it would only use up the namespace's quota.
pub(crate) fn headless_service<'a>(model: &ModelResource, pods: impl IntoIterator<Item = &'a Pod>) -> Option<Service> {
    pods.into_iter().flat_map(containers).find(|container| container.name == "istio-proxy")?;
    // A port that is named for HTTP would be routed by its Host header instead.
    let ports = [("api", API_PORT), ("admin", ADMIN_PORT)].map(|(name, number)| ServicePort {
        name: Some(name.into()),
        port: number.into(),
        protocol: Some("TCP".into()),
        ..ServicePort::default()
    });
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        selector: Some(selector(model)),
        ports: Some(ports.into()),
        // A pod's report matters most while it is not ready.
        publish_not_ready_addresses: Some(true),
        ..ServiceSpec::default()
    };
    let metadata = ObjectMeta { name: Some(format!("{}-headless", model.name())), ..child_of(model) };
    Some(Service { metadata, spec: Some(spec), status: None })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{model, pod};
    use crate::resource::yaml::to_yaml;

    #[test]
    fn only_pods_with_istios_proxy_get_a_headless_service() {
        let service =
            |list: &str, name| headless_service(&model(json!({})), [&pod("p", "t", json!({list: [{"name": name}]}))]);
        assert_eq!(service("containerStatuses", "engine"), None);
        assert_eq!(service("containerStatuses", "istio-proxy"), service("initContainerStatuses", "istio-proxy"));
        insta::assert_snapshot!(to_yaml(&service("containerStatuses", "istio-proxy").unwrap()));
    }
}
