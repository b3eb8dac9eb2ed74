//! The open requests, and a cache of their grammars and matchers that is held to the plan's room.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use plimsoll_plan::{Bytes, GuideBudget};
use plimsoll_protocol::{Constraint, RequestId, TokenId};

use super::compiled::Compiled;
use super::compiler::Compiler;
use super::output::Output;
use super::{check, syntax, validate};
use crate::messages::{Command, Footprint, Masked, Reply, Setup};
use crate::phase::{Part, Phase};

/// For the process itself, for what one slice or mask adds, and for the errors of our estimates.
const HEADROOM: Bytes = Bytes::mib(4);

/// Equal constraints are one allocation, so its address names a grammar, with the tool if there is one.
type Key = (*const Constraint, Option<usize>);

pub(super) struct Matchers {
    compiler: Compiler,
    room: Bytes,
    /// The bytes of the longest token, if long strings are to be shortened.
    reach: Option<usize>,
    requests: HashMap<RequestId, Request>,
    /// Only those that an open request needs.
    grammars: HashMap<Key, Compiled>,
}

struct Request {
    constraint: Rc<Constraint>,
    phase: Phase,
    /// Without the reasoning.
    output: Output,
    is_rebuilding: bool,
}

impl Request {
    fn followed(&self) -> &Constraint {
        self.phase.followed(&self.constraint)
    }

    fn key(&self) -> Key {
        (self.followed(), self.output.tool)
    }

    /// What cannot be evicted, with its part of the constraint.
    fn size(&self) -> Bytes {
        self.output.size() + Bytes((self.constraint.size() / Rc::strong_count(&self.constraint)) as u64)
    }
}

impl Matchers {
    pub(super) fn new(setup: &Setup) -> Result<Self, String> {
        let compiler = Compiler::new(setup)?;
        let reach = (!setup.is_check).then(|| compiler.trie().max_token_len());
        Ok(Self { compiler, room: setup.room, reach, requests: HashMap::new(), grammars: HashMap::new() })
    }

    pub(super) fn run(&mut self, command: Command) -> Option<Reply> {
        let reply = match command {
            Command::Check(constraint) => check::run(self, &constraint).map(Reply::Passed),
            Command::Validate { schema, json } => validate::mismatch(&schema, &json).map(Reply::Validated),
            Command::Open(id, constraint, output) => {
                self.open(id, constraint);
                self.advance(id, &output)
            }
            Command::Advance(id, tokens) => self.advance(id, &tokens),
            Command::Close(id) => {
                self.close(id);
                return None;
            }
        };
        Some(reply.unwrap_or_else(Reply::Failed))
    }

    /// It replaces whatever had that id.
    pub(super) fn open(&mut self, id: RequestId, constraint: Constraint) {
        self.close(id);
        let same = self.requests.values().map(|request| &request.constraint).find(|other| ***other == constraint);
        let constraint = same.cloned().unwrap_or_else(|| Rc::new(constraint));
        let output = Output::new(Phase::default().followed(&constraint), self.reach);
        self.requests.insert(id, Request { constraint, phase: Phase::default(), output, is_rebuilding: false });
    }

    pub(super) fn close(&mut self, id: RequestId) {
        if let Some(request) = self.requests.remove(&id) {
            self.release(id, request.key());
        }
    }

    /// Drops a request's matcher, and its grammar if no request needs that.
    fn release(&mut self, id: RequestId, key: Key) {
        if self.requests.values().all(|request| request.key() != key) {
            self.grammars.remove(&key);
        } else if let Some(compiled) = self.grammars.get_mut(&key) {
            compiled.matchers.remove(&id);
        }
    }

    pub(super) fn advance(&mut self, id: RequestId, tokens: &[TokenId]) -> Result<Reply, String> {
        let request = self.requests.get_mut(&id).ok_or("it is not open")?;
        let (before, mut is_stale) = (request.key(), false);
        for &token in tokens {
            let part = request.phase.advance(&request.constraint, token);
            let followed = request.phase.followed(&request.constraint);
            match part {
                Part::Answer => {
                    is_stale |= request.output.push(token, &self.compiler.trie().decode_raw(&[token]), followed);
                }
                Part::CallOpener => (request.output, is_stale) = (Output::new(followed, self.reach), true),
                Part::Markup | Part::Reasoning | Part::Text => {}
            }
        }
        let key = request.key();
        if is_stale {
            self.release(id, before);
        }
        self.make_room(id, key);
        let reply = catch_unwind(AssertUnwindSafe(|| self.work(id, key)));
        // An error stays in the lexer, where it would fail all who share that.
        reply.unwrap_or_else(|_| Err("llguidance fails on it".into())).inspect_err(|_| _ = self.grammars.remove(&key))
    }

    fn work(&mut self, id: RequestId, key: Key) -> Result<Reply, String> {
        let request = self.requests.get_mut(&id).ok_or("it is not open")?;
        let compiled = match self.grammars.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Compiled::new(syntax::grammar(request.followed(), &request.output)?, &self.compiler)?)
            }
        };
        // Room has been made, so all that is left of the grammar is what this request cannot do without.
        let (size, most) = (compiled.size(), self.room - HEADROOM);
        if size > most {
            return Err(format!("with its output so far it takes {size}, but the limit is {most}"));
        }
        let was_evicted = request.is_rebuilding && !compiled.matchers.contains_key(&id);
        let next = request.phase.next(&request.constraint);
        // Outside the constraint a matcher is made only so that its room is counted.
        let answer = match next.part != Part::Answer && compiled.matchers.contains_key(&id) {
            true => Some(Default::default()),
            false => compiled.mask(id, &request.output, &self.compiler)?,
        };
        let mask = answer.map(|answer| self.compiler.mask_for(next, answer));
        request.is_rebuilding = mask.is_none();

        let shared = compiled.shared_size() + Bytes(request.constraint.size() as u64);
        let own = compiled.matchers[&id].size + request.output.size();
        match mask {
            Some((words, may_end)) => {
                Ok(Reply::Masked(Masked { words, may_end, footprint: Footprint { shared, own } }))
            }
            None => Ok(Reply::Unfinished { was_evicted }),
        }
    }

    /// Whether llguidance has left nothing out of the grammars that are compiled now.
    pub(super) fn are_exact(&self) -> bool {
        self.grammars.values().all(Compiled::is_exact)
    }

    pub(super) fn used(&self) -> Bytes {
        self.grammars.values().map(Compiled::size).chain(self.requests.values().map(Request::size)).sum()
    }

    /// Evicts from the largest grammar first, so that the heavy constraints pay for a shortage. If nothing is left to
    /// evict, the request has the heap to itself.
    fn make_room(&mut self, id: RequestId, key: Key) {
        loop {
            let needed = match self.grammars.get(&key) {
                // The largest of the tables may double.
                Some(compiled) => HEADROOM + Bytes(compiled.tables().unwrap_or_default().0 / 2),
                None => GuideBudget::GRAMMAR_CHECK,
            };
            if self.used() + needed <= self.room {
                return;
            }
            let evictable =
                self.grammars.iter_mut().filter(|(other, compiled)| **other != key || compiled.can_shrink(id));
            match evictable.max_by_key(|(_, compiled)| compiled.size()) {
                Some((_, compiled)) if compiled.can_shrink(id) => compiled.shrink(id),
                Some((&other, _)) => _ = self.grammars.remove(&other),
                None => return,
            }
        }
    }
}
