//! The `plimsoll` program, from outside: real processes, sockets, weights and cgroups.
#![allow(clippy::unwrap_used)]

mod accuracy;
mod adapters;
mod api;
mod checkpoints;
mod commands;
mod constraint_limits;
mod early_load;
mod hub;
mod lifecycle;
mod memory;
mod plan;
mod refusals;
mod retrieval;
mod speculation;
mod stores;
mod structured;
mod telemetry;
