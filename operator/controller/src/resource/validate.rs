//! Checks what the definition's rules cannot, and parses the spec once for all the later steps.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use plimsoll_api::{ApiKeys, Gpu, ModelDeploymentSpec};
use plimsoll_plan::{Bytes, Device, GpuAccess, GpuType, SettingName, Sizing};
use plimsoll_protocol::{Place, RemoteModel};
use serde_json::{Value, json};

use crate::children::platform::Platform;
use crate::children::{CACHE_PATH, CLAIM_PATH, KEYS_FOLDER, SOCKET_FOLDER, STEPS_FOLDER, VOLUME_PREFIX};
use crate::resource::model::ModelResource;
use crate::status::cause::{Cause, Reason};

/// A resource whose spec can be acted on.
#[derive(Debug)]
pub(crate) struct Valid<'a> {
    pub model: &'a ModelResource,
    pub spec: &'a ModelDeploymentSpec,
    pub source: Source,
    /// The user's own settings, and nothing fitted.
    pub sizing: Sizing,
    pub memory: Given,
    pub disk: Given,
    pub grow_to: Option<Bytes>,
    /// If its pods take LoRA adapters, the claims that they mount for those alone.
    pub adapter_claims: Option<Vec<String>>,
    /// The kind of cluster that its children are for.
    pub platform: Platform,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Remote(RemoteModel),
    Claim { name: String, path: String },
}

/// What `spec.resources` says of one resource.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Given {
    pub request: Option<Bytes>,
    pub limit: Option<Bytes>,
}

pub(crate) fn validate(model: &ModelResource) -> Result<Valid<'_>, Cause> {
    let spec = model.spec.as_ref().map_err(|error| invalid(format!("This release cannot read {error}")))?;
    check_reserved_names(spec)?;
    Ok(Valid {
        model,
        spec,
        source: source("spec.model.uri", &spec.model.uri)?,
        sizing: sizing(spec)?,
        memory: given(spec, "memory")?,
        disk: given(spec, "ephemeral-storage")?,
        grow_to: size("spec.memory.growTo", spec.memory.as_ref().and_then(|memory| memory.grow_to.as_ref()))?,
        adapter_claims: None,
        platform: Platform::default(),
    })
}

impl Valid<'_> {
    /// Where the pods have `claim` already, as the model's or as its cache.
    pub fn own_claim_path(&self, claim: &str) -> Option<&'static str> {
        match &self.source {
            Source::Claim { name, .. } => (name == claim).then_some(CLAIM_PATH),
            Source::Remote(_) => (self.spec.model.cache_claim.as_deref() == Some(claim)).then_some(CACHE_PATH),
        }
    }

    /// The model's bucket or registry, if it is in one.
    pub fn store(&self) -> Option<&Place> {
        if let Source::Remote(RemoteModel::Store(model)) = &self.source { Some(&model.place) } else { None }
    }

    pub fn served_names(&self) -> Vec<String> {
        match (&self.spec.served_names, &self.source) {
            (Some(names), _) => names.clone(),
            (None, Source::Remote(RemoteModel::Hub(model))) => vec![self.model.name().into(), model.id().into()],
            (None, _) => vec![self.model.name().into()],
        }
    }
}

fn invalid(message: String) -> Cause {
    Cause::new(Reason::InvalidSpec, message)
}

pub(crate) fn source(field: &str, uri: &str) -> Result<Source, Cause> {
    let Some(location) = uri.strip_prefix("pvc://") else {
        return uri.parse().map(Source::Remote).map_err(|error| invalid(format!("{field}: {error}")));
    };
    let (name, path) = location.split_once('/').unwrap_or((location, ""));
    let folders: Vec<&str> = path.split('/').filter(|folder| !folder.is_empty()).collect();
    if name.is_empty() || folders.contains(&"..") {
        return Err(invalid(format!("{field} is {uri:?}, but must be pvc://claim/path, with no '..'")));
    }
    Ok(Source::Claim { name: name.into(), path: folders.join("/") })
}

fn sizing(spec: &ModelDeploymentSpec) -> Result<Sizing, Cause> {
    let gpu = spec.gpu.as_ref();
    let mut sizing = Sizing {
        device: if gpu.is_some() { Device::Cuda } else { Device::Cpu },
        // The planner refuses a zero.
        gpus: gpu.map(|gpu| usize::try_from(gpu.count).unwrap_or(0)),
        gpu_type: gpu.map(gpu_type).transpose()?.flatten(),
        device_memory: size(SettingName::DeviceMemory.info().field, gpu.and_then(|gpu| gpu.memory.as_ref()))?,
        gpu_access: gpu.filter(|gpu| gpu.is_shared()).map(|_| GpuAccess::Shared),
        ..Sizing::default()
    };
    let given = json!({"spec": {"limits": spec.limits, "task": spec.task}});
    for name in SettingName::ALL {
        let field = name.info().field;
        let text = match given.pointer(&format!("/{}", field.replace('.', "/"))) {
            None | Some(Value::Null) => continue,
            Some(Value::String(choice)) => choice.clone(),
            Some(count) => count.to_string(),
        };
        if let Some(setting) = name.parse(&text).map_err(|error| invalid(format!("{field}: {error}")))? {
            sizing.set(setting);
        }
    }
    Ok(sizing)
}

/// A card need not be known if its memory is given.
fn gpu_type(gpu: &Gpu) -> Result<Option<GpuType>, Cause> {
    match gpu.type_.as_deref().map(str::parse).transpose() {
        Err(_) if gpu.memory.is_some() => Ok(None),
        parsed => parsed.map_err(|error| invalid(format!("{}: {error}", SettingName::GpuType.info().field))),
    }
}

fn given(spec: &ModelDeploymentSpec, resource: &str) -> Result<Given, Cause> {
    let read = |list: &str, quantities: &Option<BTreeMap<String, Quantity>>| {
        size(&format!("spec.resources.{list}.{resource}"), quantities.as_ref().and_then(|all| all.get(resource)))
    };
    Ok(Given { request: read("requests", &spec.resources.requests)?, limit: read("limits", &spec.resources.limits)? })
}

fn size(field: &str, quantity: Option<&Quantity>) -> Result<Option<Bytes>, Cause> {
    quantity.map(|quantity| quantity.0.parse()).transpose().map_err(|error| invalid(format!("{field}: {error}")))
}

fn check_reserved_names(spec: &ModelDeploymentSpec) -> Result<(), Cause> {
    let pod = &spec.pod;
    let sets = |name: &str| pod.env.iter().flatten().any(|variable| variable.name == name);
    let ours = [CACHE_PATH, CLAIM_PATH, KEYS_FOLDER, SOCKET_FOLDER, STEPS_FOLDER];

    let problem = if sets("HF_HOME") {
        "spec.pod.env sets HF_HOME, but downloads go to a volume that the plan has sized: remove it".into()
    } else if sets("HF_TOKEN") && spec.model.token_secret.is_some() {
        "spec.pod.env sets HF_TOKEN, and so does spec.model.tokenSecret: remove one".into()
    } else if sets(ApiKeys::VARIABLE) {
        format!("spec.pod.env sets {}, which the gateway would not know of: use spec.apiKeySecret", ApiKeys::VARIABLE)
    } else if let Some(volume) = pod.volumes.iter().flatten().find(|volume| volume.name.starts_with(VOLUME_PREFIX)) {
        format!("spec.pod.volumes has {}, but names in {VOLUME_PREFIX} are the operator's: rename it", volume.name)
    } else if let Some(mount) = pod.volume_mounts.iter().flatten().find(|mount| ours.contains(&&*mount.mount_path)) {
        format!("spec.pod.volumeMounts uses {}, where the operator mounts its own: choose another", mount.mount_path)
    } else {
        return Ok(());
    };
    Err(invalid(problem))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::model;

    fn refusal(spec: Value) -> Cause {
        validate(&model(spec)).unwrap_err()
    }

    #[test]
    fn a_path_stays_inside_its_claim() {
        assert_eq!(source("uri", "pvc://c//a/b/"), Ok(Source::Claim { name: "c".into(), path: "a/b".into() }));
        assert_eq!(source("uri", "pvc://c"), Ok(Source::Claim { name: "c".into(), path: String::new() }));
        assert_eq!(source("uri", "pvc://c/a/../../etc").unwrap_err().reason, Reason::InvalidSpec);
    }

    #[test]
    fn an_unknown_card_needs_its_memory() {
        assert!(refusal(json!({"gpu": {"type": "x9"}})).message.contains("one of t4, a10g, l4"));
        let described = model(json!({"gpu": {"type": "x9", "memory": "48Gi"}}));
        assert_eq!(validate(&described).unwrap().sizing.device_memory, Some(Bytes(48 << 30)));
    }

    #[test]
    fn each_of_the_definitions_limits_is_a_setting_with_the_same_choices() {
        let definition = json!(plimsoll_api::definition());
        let spec = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
        let defined = spec["properties"]["limits"]["properties"].as_object().unwrap().iter().map(|(key, schema)| {
            let choices = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
            (format!("spec.limits.{key}"), choices.collect())
        });
        let rows = SettingName::ALL.iter().map(|name| name.info()).filter(|it| it.field.starts_with("spec.limits."));
        let rows = rows.map(|it| (it.field.to_owned(), it.choices.to_vec()));
        assert_eq!(BTreeMap::from_iter(defined), BTreeMap::from_iter(rows));
    }

    #[test]
    fn a_refusal_names_the_field() {
        for (field, spec) in [
            ("spec.resources.limits.memory", json!({"resources": {"limits": {"memory": 512}}})),
            ("spec.pod.env", json!({"pod": {"env": [{"name": "HF_HOME", "value": "/x"}]}})),
            ("spec.apiKeySecret", json!({"pod": {"env": [{"name": "PLIMSOLL_API_KEY", "value": "k"}]}})),
            ("spec.pod.volumes", json!({"pod": {"volumes": [{"name": "plimsoll-model"}]}})),
            ("spec.pod.volumeMounts", json!({"pod": {"volumeMounts": [{"name": "v", "mountPath": "/models"}]}})),
            ("spec.replicas", json!({"replicas": "two"})),
        ] {
            assert!(refusal(spec).message.contains(field), "{field}");
        }
    }
}
