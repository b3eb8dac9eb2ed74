//! What the operator reads. It crosses releases.

pub(crate) mod adapters;
pub(crate) mod inspection;
pub(crate) mod kernels;
pub(crate) mod report;
