//! Sends a request to a replica, and passes its answer on.

mod events;
pub(crate) mod forward;
pub(crate) mod keep_alive;
pub(crate) mod relay;
mod resume;
mod upstream;
