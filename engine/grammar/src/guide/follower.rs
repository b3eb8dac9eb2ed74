//! The thread that talks to the child. It keeps each request's constraint and output, from which a new child can take
//! over.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use plimsoll_protocol::{Constraint, RequestId, TokenId};

use super::turns::Turns;
use crate::Rejection;
use crate::messages::Masked;
use crate::process::Process;

/// How often it looks whether an idle child has died.
const REAP_EVERY: Duration = Duration::from_secs(1);
/// What a first mask is expected to take: more than a light constraint's, and less than a heavy one's.
const FIRST_MASK: Duration = Duration::from_millis(2);

pub(super) enum Ask {
    Open(Arc<Constraint>, Vec<TokenId>),
    Advance(TokenId),
    Close,
}

pub(super) enum Update {
    Mask(Result<Masked, Rejection>),
    Closed,
}

pub(super) struct Follower {
    process: Process,
    updates: Sender<(RequestId, Update)>,
    requests: HashMap<RequestId, Request>,
    turns: Turns,
}

struct Request {
    constraint: Arc<Constraint>,
    output: Vec<TokenId>,
    /// How long its last mask took.
    took: Duration,
}

impl Follower {
    pub(super) fn new(process: Process, updates: Sender<(RequestId, Update)>) -> Self {
        Self { process, updates, requests: HashMap::new(), turns: Turns::default() }
    }

    /// Returns when the sender of `asks` is dropped.
    pub(super) fn run(mut self, asks: &Receiver<(RequestId, Ask)>) {
        loop {
            match asks.recv_timeout(if self.turns.is_empty() { REAP_EVERY } else { Duration::ZERO }) {
                Ok((id, ask)) => self.hear(id, ask),
                Err(RecvTimeoutError::Timeout) if self.turns.is_empty() => self.process.reap(),
                Err(RecvTimeoutError::Timeout) => self.give_turn(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn hear(&mut self, id: RequestId, ask: Ask) {
        match ask {
            Ask::Open(constraint, output) => {
                self.requests.insert(id, Request { constraint, output, took: FIRST_MASK });
                self.turns.push(id, FIRST_MASK);
            }
            Ask::Advance(token) => {
                let Some(request) = self.requests.get_mut(&id) else { return };
                request.output.push(token);
                self.turns.push(id, request.took);
            }
            Ask::Close => {
                self.requests.remove(&id);
                self.turns.remove(id);
                self.process.close(id);
                _ = self.updates.send((id, Update::Closed));
            }
        }
    }

    fn give_turn(&mut self) {
        let done = self.turns.run(|id| {
            let (start, request) = (Instant::now(), &self.requests[&id]);
            let mask = self.process.mask(id, &request.constraint, &request.output).transpose();
            (start.elapsed(), mask.map(|mask| self.updates.send((id, Update::Mask(mask)))).is_some())
        });
        if let Some((id, took)) = done {
            self.requests.entry(id).and_modify(|request| request.took = took);
        }
    }
}
