//! The scheduler's [`Guide`]: a thread that talks to the child, so that the steps never wait for it.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use plimsoll_plan::{Bytes, GuideBudget, Plan, Processor};
use plimsoll_protocol::{Constraint, Failure, Orders, Reason, RequestId, TokenId};
use plimsoll_scheduler::{Allowed, Guide};

use crate::messages::{Job, Setup};
use crate::process::Process;
use crate::vocabulary::Vocabulary;

/// For a mask, or for compiling and then replaying a resumed request's output.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// A step waits this long for masks. A sequence whose mask comes later joins a later step.
const PATIENCE: Duration = Duration::from_millis(3);
/// With nothing to run it waits longer, but not so long that a new request would notice.
const STALLED_PATIENCE: Duration = Duration::from_millis(20);

enum Reply {
    Answer(Result<Allowed, String>),
    Closed,
}

/// Follows constraints in `plimsoll guide`.
///
/// Its queues hold at most two messages for each request that is charged to the budget, and a request stays charged
/// until the thread has seen it closed.
pub struct ProcessGuide {
    jobs: Sender<Job>,
    replies: Receiver<(RequestId, Reply)>,
    room: Bytes,
    charges: HashMap<RequestId, Bytes>,
    unanswered: usize,
    last_asked: Instant,
}

impl ProcessGuide {
    /// The guide of a worker that serves `orders` by `plan`. This program must be `plimsoll`.
    pub fn start(orders: &Orders, plan: &Plan, vocab: usize) -> Result<Self, Failure> {
        let budget = GuideBudget::new(vocab, if plan.device.is_some() { Processor::Gpu } else { Processor::Cpu });
        let vocabulary = if orders.random_weights {
            Vocabulary::StandIn(vocab)
        } else {
            Vocabulary::Checkpoint(orders.folder.clone(), vocab)
        };
        let process = Process::new(Setup { vocabulary, heap: budget.heap }, ANSWER_WITHIN);
        let ((jobs, inbox), (outbox, replies)) = (channel(), channel());
        let spawned = thread::Builder::new().name("guide".into()).spawn(move || follow(process, &inbox, &outbox));
        spawned.map_err(|error| Failure::new(Reason::EngineError, format!("cannot start a thread: {error}")))?;
        Ok(Self {
            jobs,
            replies,
            room: budget.matchers,
            charges: HashMap::new(),
            unanswered: 0,
            last_asked: Instant::now(),
        })
    }

    fn send(&mut self, job: Job) {
        if !matches!(job, Job::Close(_)) {
            (self.unanswered, self.last_asked) = (self.unanswered + 1, Instant::now());
        }
        self.jobs.send(job).expect("the thread runs until this is dropped");
    }
}

impl Guide for ProcessGuide {
    fn has_room_for(&self, constraint: &Constraint) -> bool {
        let charged: Bytes = self.charges.values().copied().sum();
        self.charges.is_empty() || charged + GuideBudget::matcher(constraint.size()) <= self.room
    }

    fn open(&mut self, id: RequestId, constraint: Constraint, output: Vec<TokenId>) {
        self.charges.insert(id, GuideBudget::matcher(constraint.size()));
        self.send(Job::Open(id, constraint, output));
    }

    fn advance(&mut self, id: RequestId, token: TokenId) {
        self.send(Job::Advance(id, token));
    }

    fn close(&mut self, id: RequestId) {
        self.send(Job::Close(id));
    }

    fn next(&mut self, is_stalled: bool) -> Option<(RequestId, Result<Allowed, String>)> {
        while !self.charges.is_empty() {
            let patience = match self.unanswered {
                _ if is_stalled => STALLED_PATIENCE,
                0 => Duration::ZERO,
                _ => PATIENCE.saturating_sub(self.last_asked.elapsed()),
            };
            match self.replies.recv_timeout(patience).ok()? {
                (id, Reply::Closed) => _ = self.charges.remove(&id),
                (id, Reply::Answer(answer)) => {
                    self.unanswered -= 1;
                    return Some((id, answer));
                }
            }
        }
        None
    }
}

/// It keeps each request's constraint and output, from which a new child can take over.
fn follow(mut process: Process, jobs: &Receiver<Job>, replies: &Sender<(RequestId, Reply)>) {
    let mut open = HashMap::<RequestId, (Constraint, Vec<TokenId>)>::new();
    for job in jobs {
        let id = match job {
            Job::Open(id, constraint, output) => {
                open.insert(id, (constraint, output));
                id
            }
            Job::Advance(id, token) => {
                open.entry(id).and_modify(|(_, output)| output.push(token));
                id
            }
            Job::Close(id) => {
                open.remove(&id);
                process.close(id);
                id
            }
        };
        let reply = open.get(&id).map_or(Reply::Closed, |(constraint, output)| {
            Reply::Answer(process.allowed(id, constraint, output).map_err(|rejection| rejection.to_string()))
        });
        _ = replies.send((id, reply));
    }
}
