//! A request's way to a replica, and its response's way back.

pub(crate) mod events;
pub(crate) mod forward;
pub(crate) mod relay;
