//! The gateway with no cluster: in front of real servers, and of scripted ones where a fault must come at a set point.
#![allow(clippy::unwrap_used)]

mod agents;
mod canaries;
mod chaos;
mod forwarding;
mod front;
mod holding;
mod keys;
mod resuming;
mod routing;
mod scripted;
mod streams;
mod usage;
mod wire;
