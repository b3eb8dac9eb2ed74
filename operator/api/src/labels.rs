//! The labels and annotations that the operator puts on what it makes.

/// What all of Plimsoll's own keys start with.
pub const PREFIX: &str = "plimsoll.dev/";
/// The resource's name, on its Deployment, its Service and its pods.
pub const MODEL: &str = "plimsoll.dev/model";
/// A digest of what an inspect Job asks, on the Job and its pod. Jobs with the same digest share their answer.
pub const INSPECTION: &str = "plimsoll.dev/inspection";
/// The resource's name, on the Job that checks its API keys and on that Job's pod.
pub const KEY_OF: &str = "plimsoll.dev/key-of";
/// A digest of where its API keys are, on a model pod that has any.
pub const KEYS: &str = "plimsoll.dev/keys";
/// An annotation on the Job that checks keys: when a gateway asked for it.
pub const ASKED: &str = "plimsoll.dev/asked";
/// An annotation on a model pod: a digest of its template, which tells the new pods of a rollout from the old.
pub const TEMPLATE: &str = "plimsoll.dev/template";
/// A label on a Deployment or a model pod: a digest of the labels that it has from its resource.
pub const INHERITED: &str = "plimsoll.dev/inherited-labels";
/// An annotation on a model pod: how many steps its plan is to be lowered by. Its sidecar reads it as a file.
pub const STEP_DOWN: &str = "plimsoll.dev/step-down";
/// An annotation on a model pod: the LoRA adapters that it is to serve. Its sidecar reads it as a file.
pub const ADAPTERS: &str = "plimsoll.dev/adapters";
/// An annotation on a model pod: `status.recovery.resets`, so that taking remedies back replaces the pods.
pub const RESETS: &str = "plimsoll.dev/recovery-resets";
/// The label of a gateway's Lease: see [`HeldRequests`](crate::HeldRequests).
pub const DEMAND: &str = "plimsoll.dev/demand";
/// The annotation of that Lease which counts the requests.
pub const HELD: &str = "plimsoll.dev/held";
/// The annotation of that Lease which asks for a Job to check API keys.
pub const KEY_CHECKS: &str = "plimsoll.dev/key-checks";
/// The label that the operator's watches select on. Its value is [`MANAGER`].
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// The operator's name in labels, events and field ownership.
pub const MANAGER: &str = "plimsoll-operator";
