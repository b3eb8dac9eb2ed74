//! The sidecar's dealings with its workers, and with the keeper that runs them.

mod conversation;
mod group_kill;
mod keeper;
mod launcher;
mod socket;
mod watchdog;

pub(crate) use conversation::{Conversation, End};
pub(crate) use keeper::Keeper;
pub(crate) use launcher::Launcher;
