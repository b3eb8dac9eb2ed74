//! The parent's side: starts a child, and replaces it when it dies or is late.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use plimsoll_protocol::{Constraint, RequestId, TokenId};
use plimsoll_scheduler::{Allowed, Mask};

use crate::Rejection;
use crate::messages::{Answer, Channel, Job, Setup};

/// For starting and reading the tokenizer.
const START_WITHIN: Duration = Duration::from_secs(60);

pub(crate) struct Process {
    setup: Setup,
    /// For one job.
    deadline: Duration,
    running: Option<Running>,
}

struct Running {
    child: Child,
    channel: Channel,
    /// The requests that this child has a matcher for.
    known: HashSet<RequestId>,
}

impl Process {
    pub(crate) const fn new(setup: Setup, deadline: Duration) -> Self {
        Self { setup, deadline, running: None }
    }

    /// What may follow `output`. If the request has been asked about before, only the last token is new.
    pub(crate) fn allowed(
        &mut self,
        id: RequestId,
        constraint: &Constraint,
        output: &[TokenId],
    ) -> Result<Allowed, Rejection> {
        let invalid = |problem| Rejection::Invalid(format!("the {} cannot be used: {problem}", constraint.name()));
        loop {
            let is_alone = self.running.is_none();
            let mut running = self.running.take().map_or_else(|| self.start(), Ok)?;
            let job = match output.last() {
                Some(&token) if running.known.contains(&id) => Job::Advance(id, token),
                _ => Job::Open(id, constraint.clone(), output.to_vec()),
            };
            match running.channel.send(&job).and_then(|()| running.channel.receive::<Answer>()) {
                Ok(answer) => {
                    self.running.insert(running).known.insert(id);
                    return answer.map(|(words, may_end)| Allowed { tokens: Mask(words), may_end }).map_err(invalid);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Err(invalid(format!("it takes longer than the limit of {:?}", self.deadline)));
                }
                Err(_) if is_alone => {
                    let heap = self.setup.heap;
                    return Err(invalid(format!("it nests too deeply, or takes more than the limit of {heap}")));
                }
                // Other requests may have filled the heap, so this one is judged by itself in a new child.
                Err(error) => tracing::debug!("a grammar process has ended, and is replaced: {error}"),
            }
        }
    }

    pub(crate) fn close(&mut self, id: RequestId) {
        if let Some(running) = &mut self.running
            && running.known.remove(&id)
        {
            // If the child has died, the next job finds out.
            _ = running.channel.send(&Job::Close(id));
        }
    }

    fn start(&self) -> Result<Running, Rejection> {
        let started = Running::spawn().and_then(|mut running| {
            running.channel.socket().set_read_timeout(Some(START_WITHIN))?;
            running.channel.send(&self.setup)?;
            running.channel.receive::<Result<(), String>>()?.map_err(io::Error::other)?;
            running.channel.socket().set_read_timeout(Some(self.deadline))?;
            running.channel.socket().set_write_timeout(Some(self.deadline))?;
            Ok(running)
        });
        started.map_err(|error| Rejection::Unavailable(format!("`plimsoll guide` did not start: {error}")))
    }
}

impl Running {
    /// Its own process group keeps a terminal's Ctrl-C from it while requests drain. Its output could quote a request.
    fn spawn() -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // The link leads to the running program even if its file has been replaced since.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut command = Command::new(program);
        command.arg0("plimsoll").arg("guide").env("RUST_BACKTRACE", "0").process_group(0);
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { child, channel: Channel::new(ours), known: HashSet::new() })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
