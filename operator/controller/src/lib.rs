//! The operator: it turns a `ModelDeployment` into pods that fit, and says how they fare.
//!
//! ```text
//! Model ─► validate ─► inspect ─► size ─► children ─► apply ─► recover
//!              │          │         │                   │         │     a step that cannot go on gives a Cause
//!              └──────────┴────┬────┴───────────────────┴─────────┘
//! pods, /report ─► observe ─► status ─► conditions, events
//! ```
//!
//! `reconcile` drives the steps. What they decide and build is pure; only `inspect`, `apply`, `recover`, `observe`
//! and `status` call the API, each from its top module.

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
mod inspect;
mod memo;
mod model;
mod observe;
mod reconcile;
mod recover;
mod size;
mod status;
mod validate;
mod warnings;
mod wording;
mod yaml;

pub use context::Engine;
pub use controller::{StartError, run};
pub use yaml::definition_yaml;
