//! The parent's side: starts a child, and replaces it when it dies or is late.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use plimsoll_protocol::{Constraint, RequestId, TokenId};
use plimsoll_scheduler::{Allowed, Mask};

use crate::Rejection;
use crate::messages::{Answer, Channel, Job, Setup};

/// For starting and reading the tokenizer.
const START_WITHIN: Duration = Duration::from_secs(60);
/// How often a job that has not ended is looked at.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// However little of the processor a job gets, it may take only this many times its limit by the clock.
const MOST_SLOWDOWN: u32 = 10;

pub(crate) struct Process {
    setup: Setup,
    /// The processor time of one job. By the clock, a busy machine would refuse good constraints.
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
            match running.channel.send(&job).and_then(|()| running.answer(self.deadline)) {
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
            running.channel.socket().set_read_timeout(Some(LOOK_EVERY))?;
            running.channel.socket().set_write_timeout(Some(self.deadline * MOST_SLOWDOWN))?;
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

    /// Fails with `WouldBlock` if the job passes `deadline`.
    fn answer(&mut self, deadline: Duration) -> io::Result<Answer> {
        let (start, mut first_look) = (Instant::now(), None);
        while let Err(error) = self.channel.wait() {
            let used = self.processor_time().unwrap_or(start.elapsed());
            let is_late = used.saturating_sub(*first_look.get_or_insert(used)) >= deadline
                || start.elapsed() >= deadline * MOST_SLOWDOWN;
            if error.kind() != ErrorKind::Interrupted && (is_late || error.kind() != ErrorKind::WouldBlock) {
                return Err(error);
            }
        }
        self.channel.receive()
    }

    fn processor_time(&self) -> Option<Duration> {
        // After the name come 11 fields, and then the user's and the kernel's time, in hundredths of a second.
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id())).ok()?;
        let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        times.map(|ticks| Some(Duration::from_millis(10) * ticks.parse().ok()?)).sum()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
