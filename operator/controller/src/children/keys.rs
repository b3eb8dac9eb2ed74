//! How a pod is given the API keys.

use k8s_openapi::api::core::v1::{Container, KeyToPath, SecretVolumeSource, Volume, VolumeMount};
use plimsoll_api::{ApiKeys, labels};

use super::{digest, pod};

pub(crate) const KEYS_FOLDER: &str = "/run/plimsoll-keys";

/// The kubelet keeps a volume up to date, which it does not a variable.
pub(super) fn volume(keys: &ApiKeys) -> Volume {
    let only = |entry: &String| vec![KeyToPath { key: entry.clone(), path: "key".into(), mode: None }];
    let source = SecretVolumeSource {
        secret_name: Some(keys.secret.clone()),
        items: keys.entry.as_ref().map(only),
        // Or it would leave the last keys in place when the Secret, or that entry, is deleted.
        optional: Some(true),
        default_mode: None,
    };
    Volume { name: ApiKeys::VOLUME.into(), secret: Some(source), ..Volume::default() }
}

pub(super) fn read_by(container: &mut Container) {
    container.args.get_or_insert_default().push(format!("--api-keys-dir={KEYS_FOLDER}"));
    let mount = VolumeMount { read_only: Some(true), ..pod::mount(ApiKeys::VOLUME, KEYS_FOLDER) };
    container.volume_mounts.get_or_insert_default().push(mount);
}

/// It names the Secret, and says nothing of what is in it.
pub(super) fn label(keys: &ApiKeys) -> (String, String) {
    (labels::KEYS.into(), digest(&keys.to_string()))
}
