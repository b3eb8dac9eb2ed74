//! The sidecar's dealings with its workers, and with the keeper that runs them.

mod group_kill;
mod keeper;
mod launcher;
mod session;
mod socket;
mod watchdog;

pub(crate) use keeper::Keeper;
pub(crate) use launcher::Launcher;
pub(crate) use session::{End, Session, Worker};
