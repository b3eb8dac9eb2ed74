//! Why a resource is not yet as its spec asks.

use std::fmt;

use plimsoll_protocol as protocol;

/// The reason of a condition or an event. docs/guides/troubleshooting.md says what to do about each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Inspecting,
    Starting,
    Downloading,
    Loading,
    RollingOut,

    Recovering,
    UnderPressure,
    CrashLooping,
    InsufficientGpu,
    Unschedulable,
    WaitingForScaleUp,
    NoNodeGroupFits,
    ScaleUpFailed,
    VolumeUnavailable,
    ApiError,

    InvalidSpec,
    /// With what is too small.
    DoesNotFit(protocol::Reason),
    NameTaken,
    ClaimNotFound,
    SecretNotFound,
    ImageUnavailable,
    ContainerRefused,
    QuotaExceeded,
    PodSecurityViolation,
    ApiRefused,
    RecoveryExhausted,
    RolloutStuck,

    /// As an inspect Job or a sidecar gave it.
    Engine(protocol::Reason),
}

/// What is likely to happen if nobody acts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outlook {
    /// It is on its way.
    Progress,
    /// Something is wrong that may pass.
    Trouble,
    /// Somebody must change something.
    Stalled,
}

impl Reason {
    pub fn outlook(self) -> Outlook {
        use Reason::*;
        match self {
            Inspecting | Starting | Downloading | Loading | RollingOut | WaitingForScaleUp => Outlook::Progress,
            Recovering | UnderPressure | CrashLooping | InsufficientGpu | Unschedulable | NoNodeGroupFits
            | ScaleUpFailed | VolumeUnavailable | ApiError => Outlook::Trouble,
            Engine(reason) if reason.is_transient() => Outlook::Trouble,
            Engine(_) | InvalidSpec | DoesNotFit(_) | NameTaken | ClaimNotFound | SecretNotFound | ImageUnavailable
            | ContainerRefused | QuotaExceeded | PodSecurityViolation | ApiRefused | RecoveryExhausted
            | RolloutStuck => Outlook::Stalled,
        }
    }

    /// Whether it means that a pod has no node.
    pub fn is_about_scheduling(self) -> bool {
        self.is_for_want_of_room() || matches!(self, Self::WaitingForScaleUp | Self::ClaimNotFound)
    }

    /// Whether it means that no node has room for a pod, and none is coming.
    pub fn is_for_want_of_room(self) -> bool {
        matches!(self, Self::InsufficientGpu | Self::Unschedulable | Self::NoNodeGroupFits | Self::ScaleUpFailed)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DoesNotFit(_) => f.write_str("DoesNotFit"),
            Self::Engine(reason) => reason.fmt(f),
            _ => fmt::Debug::fmt(self, f),
        }
    }
}

/// A reason, with what it means for this resource and what to change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// The API server's refusal of `what`, whether the operator asked for it or one of Kubernetes's controllers did.
    pub fn refusal(what: &str, refusal: &str) -> Self {
        let (reason, advice) = if refusal.contains("exceeded quota") {
            (Reason::QuotaExceeded, "Raise the namespace's ResourceQuota, or lower spec.replicas or spec.resources")
        } else if refusal.contains("failed quota") {
            (Reason::QuotaExceeded, "Give the namespace a LimitRange with defaults for what the quota requires")
        } else if refusal.contains("violates PodSecurity") {
            (Reason::PodSecurityViolation, "Change spec.pod, or the namespace's Pod Security level")
        } else if ["usage per Container", "usage per Pod", "limit to request ratio"]
            .iter()
            .any(|it| refusal.contains(it))
        {
            (Reason::ApiRefused, "Change spec.resources, or the namespace's LimitRange")
        } else if refusal.contains("autogke-gpu-limitation") {
            (Reason::ApiRefused, "Set spec.gpu.type to a card that Autopilot has")
        } else {
            (Reason::ApiRefused, "Change the spec, or what refuses it")
        };
        Self::new(reason, format!("{what} was refused: {}. {advice}", refusal.trim_end_matches('.')))
    }
}

/// Why a step could not go on.
#[derive(Debug)]
pub(crate) enum Halt {
    /// It is waiting for something, or has decided against going on.
    Because(Cause),
    /// A call about `what` failed, and is tried again with back-off.
    Api { what: &'static str, error: kube::Error },
}

impl Halt {
    pub fn api(what: &'static str) -> impl FnOnce(kube::Error) -> Self {
        move |error| Self::Api { what, error }
    }

    pub fn cause(&self) -> Cause {
        match self {
            Self::Because(cause) => cause.clone(),
            Self::Api { what, error: kube::Error::Api(status) } if matches!(status.code, 400 | 403 | 422) => {
                Cause::refusal(&format!("The {what}"), &status.message)
            }
            Self::Api { what, error } => {
                let message = format!("A request about the {what} failed, and is retried: {}", in_words(error));
                Cause::new(Reason::ApiError, message)
            }
        }
    }
}

/// The API server's own message. kube's repeats it inside a dump of the whole reply.
pub(crate) fn in_words(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}

/// Whether the call failed because its namespace is being deleted, and the resource with it.
pub(crate) fn namespace_is_ending(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.details.iter().flat_map(|details| &details.causes).any(|cause| cause.reason == "NamespaceTerminating")
}

impl From<Cause> for Halt {
    fn from(cause: Cause) -> Self {
        Self::Because(cause)
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    fn answered(code: u16, message: &str) -> Cause {
        Halt::api("Service")(kube::Error::Api(Status::failure(message, "").with_code(code).boxed())).cause()
    }

    #[test]
    fn a_refusal_stalls_and_an_outage_does_not() {
        let refused = answered(403, "services \"m\" is forbidden: exceeded quota: q, requested: services=1");
        assert_eq!((refused.reason, refused.reason.outlook()), (Reason::QuotaExceeded, Outlook::Stalled));
        assert_eq!(answered(422, "spec.template: Invalid value").reason, Reason::ApiRefused);
        assert_eq!(answered(500, "etcdserver: leader changed").reason.outlook(), Outlook::Trouble);
    }
}
