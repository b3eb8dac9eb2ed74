//! The operator: it turns a `ModelDeployment` into pods that fit, and says how they fare.
//!
//! ```text
//! pods, /report ─► observe ─► scale ─────────────────────────┐
//!                                                            ▼
//! Model ─► validate ─► pin ─► inspect ─► size ─► children ─► apply ─► recover
//!              │                 │         │                   │         │   a step that cannot go on gives a Cause
//!              └───────────────┬─┴─────────┴───────────────────┴─────────┘
//!                            status ─► conditions, events
//! ```
//!
//! `reconcile` drives the steps. What they decide and build is pure; only `job`, `apply`, `revert`,
//! `inherit`, `adapters`, `recover`, `observe`, `platform` and `status` call the API.
//! Beside the steps, `key` has API keys checked when a gateway asks.

mod adapters;
mod children;
#[cfg(test)]
mod fixtures;
mod inspect;
mod key;
mod observe;
mod pin;
mod reconcile;
mod recover;
mod resource;
mod runtime;
mod scale;
mod size;
mod status;

pub use resource::reference::reference_markdown;
pub use resource::yaml::definition_yaml;
pub use runtime::controller::{StartError, run, run_with};
pub use runtime::options::{Engine, Installation, Options};
