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
//! `inherit`, `recover`, `observe`, `platform` and `status` call the API.
//! Beside the steps, `key` has API keys checked when a gateway asks.

mod apply;
mod cache;
mod cause;
mod children;
mod claim;
mod context;
mod controller;
#[cfg(test)]
mod fixtures;
mod health;
mod inherit;
mod inspect;
mod job;
mod key;
mod leader;
mod memo;
mod metrics;
mod model;
mod names;
mod observe;
mod options;
mod pin;
mod platform;
mod reconcile;
mod recover;
mod reference;
#[cfg(test)]
mod released;
mod revert;
mod scale;
mod size;
mod slim;
mod status;
mod validate;
mod warnings;
mod wording;
mod yaml;

pub use controller::{StartError, run, run_with};
pub use options::{Engine, Installation, Options};
pub use reference::reference_markdown;
pub use yaml::definition_yaml;
