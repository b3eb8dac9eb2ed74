//! What a container needs in order to download a model or adapters.

use k8s_openapi::api::core::v1::{Container, EnvFromSource, EnvVar, SecretEnvSource};
use plimsoll_protocol::Place;

use super::pod::{self, CACHE_PATH};
use crate::resource::validate::{Source, Valid};
use crate::runtime::options::Engine;

const DOCKER_CONFIG: &str = "DOCKER_AUTH_CONFIG";

/// A container that fetches the model, and perhaps adapters. `env` comes after its own variables.
pub(super) fn container(
    valid: &Valid,
    engine: &Engine,
    name: &str,
    args: &[String],
    fetches_adapters: bool,
    env: Vec<EnvVar>,
) -> Container {
    let (model, mut own) = (&valid.spec.model, vec![pod::no_gpus()]);
    let downloads = fetches_adapters || matches!(valid.source, Source::Remote(_));
    let credentials = model.credentials_secret.as_ref().map(|it| &it.name).filter(|_| downloads);
    if downloads {
        own.push(pod::variable("HF_HOME", CACHE_PATH));
        own.extend(model.token_secret.iter().map(|it| pod::from_secret("HF_TOKEN", &it.name, &it.key)));
        own.extend(credentials.or_else(|| pull_secret(valid)).and_then(|secret| docker_config(valid, secret)));
    }
    let whole = |name: &String| {
        let secret_ref = Some(SecretEnvSource { name: name.clone(), optional: None });
        vec![EnvFromSource { secret_ref, ..EnvFromSource::default() }]
    };
    Container { env_from: credentials.map(whole), ..pod::container(valid, engine, name, args, [own, env].concat()) }
}

/// A model in a registry is an image like any other.
fn pull_secret<'a>(valid: &'a Valid) -> Option<&'a String> {
    let first = valid.spec.pod.image_pull_secrets.as_ref()?.first()?;
    matches!(valid.store(), Some(Place::Oci { .. })).then_some(&first.name)
}

/// It is optional, since a bucket's Secret has no such key.
fn docker_config(valid: &Valid, secret: &str) -> Option<EnvVar> {
    let mut variable = pod::from_secret(DOCKER_CONFIG, secret, ".dockerconfigjson");
    variable.value_from.as_mut()?.secret_key_ref.as_mut()?.optional = Some(true);
    valid.spec.pod.env.iter().flatten().all(|given| given.name != DOCKER_CONFIG).then_some(variable)
}
