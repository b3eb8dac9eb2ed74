//! The child's side: `plimsoll guide`.
//!
//! ```text
//! Matchers ─┬─ a request ─► its constraint and its Output, from which all the rest can be made again
//!           └─ a Compiled grammar ─► the lexer's tables, and a Matcher for each request that shares them
//! ```

mod calls;
mod check;
mod compiled;
mod compiler;
mod lengths;
mod matcher;
mod matchers;
mod narrow;
mod output;
mod relax;
mod syntax;
#[cfg(test)]
mod tests;
mod validate;

use std::io;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::time::Duration;
use std::{process, thread};

use plimsoll_plan::{Bytes, GuideBudget};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::matchers::Matchers;
use crate::messages::{Channel, Setup};

/// Answers the process at the other end of `socket`, until it fails or the socket closes.
pub fn serve(socket: UnixStream) -> io::Result<()> {
    let mut parent = Channel::new(socket);
    let setup: Setup = parent.receive()?;
    exit_with_parent()?;
    let loaded = Matchers::new(&setup);
    for (resource, most) in
        [(Resource::Data, setup.heap), (Resource::Stack, GuideBudget::STACK), (Resource::Core, Bytes(0))]
    {
        let most = Some(most.0.min(getrlimit(resource).maximum.unwrap_or(u64::MAX)));
        setrlimit(resource, Rlimit { current: most, maximum: most })?;
    }
    parent.send(&loaded.as_ref().map(drop))?;
    let mut matchers = loaded.map_err(io::Error::other)?;
    loop {
        if let Some(reply) = matchers.run(parent.receive()?) {
            parent.send(&reply)?;
        }
    }
}

/// In the middle of a command that never ends, the closing of the socket would go unseen.
fn exit_with_parent() -> io::Result<()> {
    let parent = parent_id();
    let watch = move || {
        while parent_id() == parent {
            thread::sleep(Duration::from_secs(1));
        }
        process::exit(0)
    };
    thread::Builder::new().stack_size(64 << 10).spawn(watch).map(drop)
}
