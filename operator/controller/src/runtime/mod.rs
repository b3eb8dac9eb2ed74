//! The process round the reconciliations: its flags, its watches, its loop, its Lease and its probes.

pub(crate) mod cache;
pub(crate) mod context;
pub(crate) mod controller;
pub(crate) mod health;
pub(crate) mod job;
pub(crate) mod leader;
pub(crate) mod memo;
pub(crate) mod metrics;
pub(crate) mod options;
pub(crate) mod slim;
