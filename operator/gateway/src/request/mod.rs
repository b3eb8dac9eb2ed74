//! What the gateway reads of a client's request, and its line in the log.

pub(crate) mod body;
pub(crate) mod log;
pub(crate) mod peek;
pub(crate) mod route;
