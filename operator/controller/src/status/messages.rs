//! Puts the engine's findings in the user's terms: fields of the spec, not flags.

use plimsoll_plan::{Remedy, Setting, SettingName, Shortfall, Terms};
use plimsoll_protocol::{Failure, Reason as Kind};

use crate::status::cause::{Cause, Reason};

/// A plan that does not fit, with the edits that make it fit.
pub(crate) fn shortfall(shortfall: &Shortfall) -> Cause {
    let remedies: Vec<String> = shortfall.remedies.iter().map(remedy).collect();
    let advice = match remedies.as_slice() {
        [] => "Choose a smaller model".into(),
        remedies => format!("It fits with {}", remedies.join(", or with ")),
    };
    Cause::new(Reason::DoesNotFit(shortfall.memory.into()), format!("The model {shortfall}. {advice}"))
}

fn remedy(remedy: &Remedy) -> String {
    let edits: Vec<String> = remedy.settings.iter().map(|setting| setting.describe(Terms::Fields)).collect();
    match remedy.settings.as_slice() {
        [Setting::MaxContext(_)] => edits.concat(),
        _ => format!("{} (for a context of {} tokens)", edits.join(" and "), remedy.context),
    }
}

/// A failure that the planner, an inspect Job or a sidecar gave.
pub(crate) fn failure(failure: &Failure) -> Cause {
    let Failure { reason: kind, message, spec_message, .. } = failure;
    let in_fields = || spec_message.clone().unwrap_or_else(|| from_released_engine(message));
    let advised = |advice: &str| format!("{}. {advice}", message.trim_end_matches('.'));
    match kind {
        Kind::DeviceMemoryTooSmall | Kind::HostMemoryTooSmall => Cause::new(Reason::DoesNotFit(*kind), in_fields()),
        Kind::DiskTooSmall => Cause::new(Reason::DoesNotFit(*kind), message),
        Kind::InvalidSizing => Cause::new(Reason::Engine(*kind), in_fields()),
        Kind::ModelNotFound => Cause::new(Reason::Engine(*kind), advised("Check spec.model.uri")),
        Kind::ModelAccessDenied => {
            let advice = "Check spec.model.uri, and spec.model.tokenSecret for a hub or spec.model.credentialsSecret \
                          for a store";
            Cause::new(Reason::Engine(*kind), advised(advice))
        }
        Kind::ModelChanged => Cause::new(
            Reason::Engine(*kind),
            advised("Put the pinned files back, or roll out the new ones by setting spec.model.fingerprint to theirs"),
        ),
        Kind::DeviceUnavailable => Cause::new(Reason::Engine(*kind), advised("To serve on the CPU, remove spec.gpu")),
        // Many drivers of ReadWriteMany volumes ignore fsGroup.
        Kind::EngineError if message.contains("model cache") && message.contains("Permission denied") => {
            let advice = "Make the claim in spec.model.cacheClaim writable by the pod's user, or put the group that \
                          owns it in spec.pod.securityContext.supplementalGroups";
            Cause::new(Reason::VolumeUnavailable, advised(advice))
        }
        _ => Cause::new(Reason::Engine(*kind), message),
    }
}

/// An engine of interface 2 has no `spec_message`, so its flags are picked out of its words.
fn from_released_engine(message: &str) -> String {
    let field =
        |flag: &str| SettingName::ALL.iter().map(|name| name.info()).find(|it| it.flag == flag).map(|it| it.field);
    let word = |word: &str| {
        let (name, comma) = word.split_at(word.trim_end_matches(',').len());
        match name.strip_prefix("--") {
            Some(flag) => field(flag).map(|field| format!("{field}:")),
            None => field(name).map(|field| format!("{field}{comma}")),
        }
        .unwrap_or_else(|| word.into())
    };
    message.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reported(json: Value) -> Cause {
        failure(&serde_json::from_value(json).unwrap())
    }

    #[test]
    fn a_sidecars_failure_is_told_in_fields() {
        let failed = Failure::about_settings(Kind::DeviceMemoryTooSmall, |terms| {
            format!("all gpus are full: set {}", Setting::Gpus(2).describe(terms))
        });
        let cause = reported(json!(failed));
        assert_eq!(cause.reason.to_string(), "DoesNotFit");
        assert_eq!(cause.message, "all gpus are full: set spec.gpu.count: 2");
    }

    #[test]
    fn a_released_sidecars_flags_become_fields() {
        let told = |reason: &str, message: &str| reported(json!({"reason": reason, "message": message})).message;
        assert_eq!(
            told("DeviceMemoryTooSmall", "It fits with --max-context 4096, or --gpus 2"),
            "It fits with spec.limits.maxContext: 4096, or spec.gpu.count: 2"
        );
        assert_eq!(
            told("InvalidSizing", "device is cpu, so gpus, gpu-type and device-memory do not apply"),
            "device is cpu, so spec.gpu.count, spec.gpu.type and spec.gpu.memory do not apply"
        );
    }

    #[test]
    fn a_path_that_looks_like_a_flag_is_left_alone() {
        let cause = failure(&Failure::new(Kind::ModelNotFound, "/models/max-context is not a folder."));
        assert_eq!(cause.message, "/models/max-context is not a folder. Check spec.model.uri");
    }
}
