//! Which API keys a spec asks for, and which a pod checks. The operator and the gateway both keep requests from a pod
//! that would let in more than the spec does.

use std::fmt;

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::Value;

/// Some of the entries of a Secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiKeys {
    /// The Secret's name.
    pub secret: String,
    /// The only entry that counts, or else they all do.
    pub entry: Option<String>,
}

impl ApiKeys {
    /// The volume in which a pod has them.
    pub const VOLUME: &str = "plimsoll-keys";
    /// The variable in which an engine of interface 2 has its one key.
    pub const VARIABLE: &str = "PLIMSOLL_API_KEY";

    /// Read from the spec's JSON, so that no fault in another field leaves the model open.
    pub fn of_spec(spec: &Value) -> Option<Self> {
        let named = |field: &str| spec.get(field).filter(|secret| !secret.is_null());
        let (secret, entry) = match (named("apiKeySecret"), named("apiKeysSecret")) {
            (Some(secret), _) => (secret, Some(secret["key"].as_str().unwrap_or("key").into())),
            (None, secret) => (secret?, None),
        };
        Some(Self { secret: secret["name"].as_str().unwrap_or_default().into(), entry })
    }

    /// Those that a pod was given.
    pub fn of_pod(pod: &PodSpec) -> Option<Self> {
        let mounted = pod.volumes.iter().flatten().find(|volume| volume.name == Self::VOLUME).and_then(|volume| {
            let source = volume.secret.as_ref()?;
            let entry = source.items.iter().flatten().next().map(|item| item.key.clone());
            Some(Self { secret: source.secret_name.clone()?, entry })
        });
        mounted.or_else(|| {
            let mut env = pod.init_containers.iter().flatten().flat_map(|container| container.env.iter().flatten());
            let source = env.find(|it| it.name == Self::VARIABLE)?.value_from.as_ref()?.secret_key_ref.as_ref()?;
            Some(Self { secret: source.name.clone(), entry: Some(source.key.clone()) })
        })
    }

    /// Whether a pod that checks `checked` lets in nobody whom `wanted` keeps out. Nothing means an open API.
    pub fn are_enforced(wanted: Option<&Self>, checked: Option<&Self>) -> bool {
        wanted.is_none_or(|wanted| {
            checked.is_some_and(|it| it.secret == wanted.secret && (wanted.entry.is_none() || it.entry == wanted.entry))
        })
    }
}

impl fmt::Display for ApiKeys {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.secret)?;
        self.entry.iter().try_for_each(|entry| write!(out, "/{entry}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_may_serve_only_if_each_key_that_it_takes_is_one_of_the_specs() {
        let specs = [
            json!({"apiKeySecret": null}),
            json!({"apiKeysSecret": {"name": "s"}}),
            json!({"apiKeySecret": {"name": "s"}}),
            json!({"apiKeySecret": {"name": "s", "key": "other"}}),
            json!({"apiKeySecret": {"name": "t"}}),
        ]
        .map(|spec| ApiKeys::of_spec(&spec));
        let may_serve = |wanted: &Option<_>| {
            specs.each_ref().map(|checked| u8::from(ApiKeys::are_enforced(wanted.as_ref(), checked.as_ref())))
        };
        let table = [[1, 1, 1, 1, 1], [0, 1, 1, 1, 0], [0, 0, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 1]];
        assert_eq!(specs.each_ref().map(may_serve), table);
    }
}
