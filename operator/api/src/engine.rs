//! Which release of the engine a model's pods run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `Pinned` keeps the pods on `status.engine` when the operator is upgraded. `Automatic` rolls them onto the operator's
/// images, now and after each upgrade. The default is the chart's `engineUpdate`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EngineUpdate {
    /// Nothing: they keep the images in `status.engine`.
    #[default]
    Pinned,
    /// They are rolled out on the operator's images.
    Automatic,
}

/// The images that the pods run, and what the operator needs in order to leave them alone after its own upgrade.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PinnedEngine {
    /// The sidecar's image, and the engine's on the CPU. It is empty while `spec.pod.image` is set.
    pub image: String,
    /// The engine's image on a GPU, likewise.
    pub cuda_image: String,
    /// `spec.pod.image`, while that takes the place of both.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_image: Option<String>,
    /// The version of the flags that those images take.
    pub interface: i32,
    /// Whether no pod has yet been ready on them. If they cannot be pulled, the operator's then take their place.
    #[serde(rename = "untried", skip_serializing_if = "std::ops::Not::not")]
    pub is_untried: bool,
    /// If the pods take LoRA adapters, the claims that they mount for those alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_claims: Option<Vec<String>>,
    /// A digest of the Deployment's pod template.
    pub template: String,
    /// A digest of what that template was made from.
    pub inputs: String,
}
