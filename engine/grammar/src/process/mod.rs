//! The parent's side: starts a child, replaces it when it dies, and decides whether a constraint is to blame.

mod deaths;
mod watched;

use std::collections::HashMap;
use std::time::Duration;

pub use deaths::{Cause, Deaths};
use plimsoll_plan::GuideBudget;
use plimsoll_protocol::{Constraint, RequestId, TokenId};

use self::watched::Watched;
use crate::messages::{Channel, Command, Masked, Reply, Setup};
use crate::{Coverage, Rejection};

/// The processor time for starting and reading the tokenizer.
const START_WITHIN: Duration = Duration::from_secs(60);
/// After so many deaths in a row that are no constraint's fault, requests stop waiting for a child that lasts.
const MAX_DEATHS_IN_A_ROW: u32 = 20;
/// Each such death adds this to the pause before the next child.
const BACKOFF: Duration = Duration::from_millis(50);

pub(crate) struct Process {
    setup: Setup,
    /// The processor time of one command.
    deadline: Duration,
    running: Option<Running>,
    deaths: Deaths,
    deaths_in_a_row: u32,
}

struct Running {
    channel: Channel<Watched>,
    known: Known,
}

/// The requests that a child has open, and how many tokens of each it has been sent.
type Known = HashMap<RequestId, usize>;

impl Process {
    pub(crate) fn new(setup: Setup, deadline: Duration, deaths: Deaths) -> Self {
        Self { setup, deadline, running: None, deaths, deaths_in_a_row: 0 }
    }

    pub(crate) fn check(&mut self, constraint: &Constraint) -> Result<Coverage, Rejection> {
        match self.ask(constraint.name(), |_| Command::Check(constraint.clone()))? {
            Reply::Passed(coverage) => Ok(coverage),
            _ => Err(out_of_turn()),
        }
    }

    pub(crate) fn validate(&mut self, schema: &str, json: &str) -> Result<Option<String>, Rejection> {
        match self.ask("JSON schema", |_| Command::Validate { schema: schema.into(), json: json.into() })? {
            Reply::Validated(mismatch) => Ok(mismatch),
            _ => Err(out_of_turn()),
        }
    }

    /// What may follow `output`, unless that takes another call.
    pub(crate) fn mask(
        &mut self,
        id: RequestId,
        constraint: &Constraint,
        output: &[TokenId],
    ) -> Result<Option<Masked>, Rejection> {
        let reply = self.ask(constraint.name(), |known| match known.insert(id, output.len()) {
            Some(sent) => Command::Advance(id, output[sent..].to_vec()),
            None => Command::Open(id, constraint.clone(), output.to_vec()),
        });
        Ok(if let Reply::Masked(masked) = reply? { Some(masked) } else { None })
    }

    pub(crate) fn close(&mut self, id: RequestId) {
        if let Some(Running { channel, known }) = &mut self.running
            && known.remove(&id).is_some()
        {
            channel.socket().allow(self.deadline);
            if channel.send(&Command::Close(id)).is_err() {
                self.bury();
            }
        }
    }

    /// Notices a child that has died between commands.
    pub(crate) fn reap(&mut self) {
        if self.running.as_mut().is_some_and(|running| running.channel.socket().has_exited()) {
            self.bury();
        }
    }

    /// `name` is what errors call the constraint.
    fn ask(&mut self, name: &str, command: impl Fn(&mut Known) -> Command) -> Result<Reply, Rejection> {
        let invalid = |problem| Err(Rejection::Invalid(format!("the {name} cannot be used: {problem}")));
        let mut goes_first = false;
        // Whether the child has done nothing but this.
        let mut is_alone = self.running.is_none();
        loop {
            match self.exchange(&command) {
                Ok(Reply::Unfinished { was_evicted }) if was_evicted || goes_first => goes_first = true,
                Ok(Reply::Failed(problem)) => return invalid(problem),
                Ok(reply) => return Ok(reply),
                Err(Cause::TimedOut) => {
                    return invalid(format!("it takes longer than the limit of {:?}", self.deadline));
                }
                Err(Cause::OutOfMemory) if is_alone => {
                    return invalid(format!("it takes more memory than the limit of {}", self.setup.room));
                }
                Err(Cause::StackOverflow) if is_alone => {
                    return invalid(format!("it nests too deeply for the limit of {} of stack", GuideBudget::STACK));
                }
                // Other requests may have filled the heap, so this one is judged by itself in a new child.
                Err(Cause::OutOfMemory | Cause::StackOverflow) => (is_alone, goes_first) = (true, true),
                Err(cause) if self.deaths_in_a_row >= MAX_DEATHS_IN_A_ROW => {
                    let (times, cause) = (self.deaths_in_a_row + 1, cause.name());
                    let problem = format!("the grammar process has died {times} times in a row, the last as `{cause}`");
                    self.deaths_in_a_row = times;
                    return Err(Rejection::Unavailable(problem));
                }
                Err(_) => {
                    std::thread::sleep(BACKOFF * self.deaths_in_a_row);
                    (is_alone, self.deaths_in_a_row) = (true, self.deaths_in_a_row + 1);
                }
            }
        }
    }

    fn exchange(&mut self, command: impl Fn(&mut Known) -> Command) -> Result<Reply, Cause> {
        let running = self.running.take().map_or_else(|| self.start(), Ok)?;
        let Running { channel, known } = self.running.insert(running);
        channel.socket().allow(self.deadline);
        let reply = channel.send(&command(known)).and_then(|()| channel.receive()).map_err(|_| self.bury())?;
        self.deaths_in_a_row = 0;
        Ok(reply)
    }

    /// A child that dies before its first command has seen no constraint, so its cause is never one that blames.
    fn start(&self) -> Result<Running, Cause> {
        let (cause, detail) = match Watched::spawn().map(Channel::new) {
            Err(error) => (Cause::Failed, error.to_string()),
            Ok(mut channel) => {
                channel.socket().allow(START_WITHIN);
                match channel.send(&self.setup).and_then(|()| channel.receive::<Result<(), String>>()) {
                    Ok(Ok(())) => return Ok(Running { channel, known: Known::new() }),
                    Ok(Err(problem)) => (Cause::Failed, problem),
                    Err(_) => channel.socket().end(),
                }
            }
        };
        let cause = if matches!(cause, Cause::Killed | Cause::Stalled) { cause } else { Cause::Failed };
        self.deaths.record(cause, &format!("as it started: {detail}"));
        Err(cause)
    }

    fn bury(&mut self) -> Cause {
        let Some(mut running) = self.running.take() else { return Cause::Failed };
        let (cause, detail) = running.channel.socket().end();
        self.deaths.record(cause, &detail);
        cause
    }
}

fn out_of_turn() -> Rejection {
    Rejection::Unavailable("the grammar process answered another command".into())
}
