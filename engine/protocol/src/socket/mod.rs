//! The frames between the sidecar and the worker or its keeper. They never leave one image.

pub(crate) mod constraint;
pub mod frame;
pub(crate) mod generation;
pub(crate) mod keeping;
pub(crate) mod messages;
pub(crate) mod packed;
pub(crate) mod sampling;
