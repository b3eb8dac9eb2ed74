//! Puts the engine's findings in the user's terms: fields of the spec, not flags.

use plimsoll_plan::{Remedy, Setting, Shortfall};
use plimsoll_protocol::{Failure, Reason as Kind};

use crate::status::cause::{Cause, Reason};

const FIELDS: [(&str, &str); 11] = [
    ("max-context", "spec.limits.maxContext"),
    ("max-sequences", "spec.limits.maxSequences"),
    ("draft-tokens", "spec.limits.draftTokens"),
    ("max-step-tokens", "spec.limits.maxStepTokens"),
    ("kv-tokens", "spec.limits.kvTokens"),
    ("kv-dtype", "spec.limits.kvDtype"),
    ("quantize", "spec.limits.quantize"),
    ("gpus", "spec.gpu.count"),
    ("gpu-type", "spec.gpu.type"),
    ("device-memory", "spec.gpu.memory"),
    ("host-memory", "spec.resources.limits.memory"),
];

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
    let edits: Vec<String> = remedy.settings.iter().map(|setting| as_fields(&setting.to_string())).collect();
    match remedy.settings.as_slice() {
        [Setting::MaxContext(_)] => edits.concat(),
        _ => format!("{} (for a context of {} tokens)", edits.join(" and "), remedy.context),
    }
}

/// A failure that the planner, an inspect Job or a sidecar gave.
pub(crate) fn failure(failure: &Failure) -> Cause {
    let Failure { reason: kind, message, .. } = failure;
    let advised = |advice: &str| format!("{}. {advice}", message.trim_end_matches('.'));
    match kind {
        Kind::DeviceMemoryTooSmall | Kind::HostMemoryTooSmall | Kind::DiskTooSmall => {
            Cause::new(Reason::DoesNotFit(*kind), as_fields(message))
        }
        Kind::InvalidSizing => Cause::new(Reason::Engine(*kind), as_fields(message)),
        Kind::ModelNotFound => Cause::new(Reason::Engine(*kind), advised("Check spec.model.uri")),
        Kind::ModelAccessDenied => {
            Cause::new(Reason::Engine(*kind), advised("Check spec.model.uri, and the token in spec.model.tokenSecret"))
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

fn as_fields(text: &str) -> String {
    FIELDS.iter().fold(text.into(), |text: String, (flag, field)| {
        text.replace(&format!("--{flag} "), &format!("{flag}: ")).replace(flag, field)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sidecars_flags_become_fields() {
        let reported = Failure::new(Kind::DeviceMemoryTooSmall, "It fits with --max-context 4096, or --gpus 2");
        let cause = failure(&reported);
        assert_eq!(cause.reason.to_string(), "DoesNotFit");
        assert_eq!(cause.message, "It fits with spec.limits.maxContext: 4096, or spec.gpu.count: 2");
    }

    #[test]
    fn a_path_that_looks_like_a_flag_is_left_alone() {
        let cause = failure(&Failure::new(Kind::ModelNotFound, "/models/max-context is not a folder."));
        assert_eq!(cause.message, "/models/max-context is not a folder. Check spec.model.uri");
    }
}
