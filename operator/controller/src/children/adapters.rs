//! What a model pod needs in order to take LoRA adapters as it runs.

use k8s_openapi::api::core::v1::{
    EmptyDirVolumeSource, PersistentVolumeClaimVolumeSource, PodSpec, Volume, VolumeMount,
};

use super::pod::{self, CACHE_PATH, VOLUME_PREFIX};
use crate::resource::validate::{Source, Valid};

/// Each claim is mounted below it, by its name.
pub(crate) const ADAPTERS_PATH: &str = "/adapters";

/// Gives every container the adapters' claims, and a folder for downloads if the model has none.
pub(super) fn mount(valid: &Valid, spec: &mut PodSpec) {
    let Some(claims) = &valid.adapter_claims else { return };
    let of_claims = claims.iter().enumerate().map(|(index, claim)| {
        let source = PersistentVolumeClaimVolumeSource { claim_name: claim.clone(), read_only: Some(true) };
        let name = format!("{VOLUME_PREFIX}adapters-{index}");
        let mount = VolumeMount { read_only: Some(true), ..pod::mount(&name, &format!("{ADAPTERS_PATH}/{claim}")) };
        (Volume { name, persistent_volume_claim: Some(source), ..Volume::default() }, mount)
    });
    let downloads = matches!(valid.source, Source::Claim { .. }).then(|| {
        let name = format!("{VOLUME_PREFIX}adapters");
        let mount = pod::mount(&name, CACHE_PATH);
        (Volume { name, empty_dir: Some(EmptyDirVolumeSource::default()), ..Volume::default() }, mount)
    });
    for (volume, mount) in of_claims.chain(downloads) {
        spec.volumes.get_or_insert_default().push(volume);
        for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
            container.volume_mounts.get_or_insert_default().push(mount.clone());
        }
    }
}
