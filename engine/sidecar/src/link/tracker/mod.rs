//! The open requests, as they are remembered from one worker to the next. It does no I/O.
//!
//! A worker's death counts against each request that had started in it, and any progress wipes a request's count.
//! At two it is a suspect: the suspects run alone, in turn, until each has made progress, while the rest wait. A third
//! death can then be nobody else's doing, and ends that request.
//!
//! A request that is paused is taken back from the worker, where it then holds nothing, and is later resumed like one
//! whose worker has died.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use plimsoll_plan::Tokens;
use plimsoll_protocol::{Event, Finish, Generation, Refusal, RequestId, ToWorker};

const SUSPECT_AT: u32 = 2;
pub(crate) const CONDEMNED_AT: u32 = 3;

/// Names a request for as long as it is open, in order of arrival. Each time that it is sent, it gets a new id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handle(u64);

/// `Sink` is what its owner keeps with each request.
pub(crate) struct RequestTracker<Sink> {
    open: BTreeMap<Handle, Entry<Sink>>,
    unsent: BTreeSet<Handle>,
    sent: HashMap<RequestId, Handle>,
    suspects: BTreeSet<Handle>,
    /// They go before any submission, so there are never more than the worker has requests.
    cancellations: Vec<RequestId>,
    /// Whether any request has started in this worker, even one that has left since.
    any_started: bool,
    /// Whether a request has been condemned, and none has finished since.
    is_failing_all: bool,
    last_handle: Handle,
    last_id: RequestId,
    /// The latest id that a worker has said it has.
    acknowledged: RequestId,
}

struct Entry<Sink> {
    /// With its output so far as `resumed`.
    generation: Generation,
    /// Whether its `max_tokens` is only what the context had left.
    is_open_ended: bool,
    has_started: bool,
    /// How many tokens of its prompt have been scored.
    scored: usize,
    deaths: u32,
    attempt: Option<Attempt>,
    sink: Sink,
}

/// A request's time in one worker.
struct Attempt {
    id: RequestId,
    has_started: bool,
    scored: usize,
}

/// What is to become of a request that has had an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    GoOn,
    Pause,
    End,
}

/// What came of a worker's end.
pub(crate) struct Loss<Sink> {
    /// How many requests were in it, and will go on in the next.
    pub resumed: usize,
    /// The request that has now killed too many.
    pub condemned: Option<Sink>,
    /// Whether the one before it was condemned too, with none finished between: the machine is then in doubt.
    pub is_failing_all: bool,
}

impl<Sink> RequestTracker<Sink> {
    pub(crate) fn new() -> Self {
        Self {
            open: BTreeMap::new(),
            unsent: BTreeSet::new(),
            sent: HashMap::new(),
            suspects: BTreeSet::new(),
            cancellations: Vec::new(),
            any_started: false,
            is_failing_all: false,
            last_handle: Handle::default(),
            last_id: RequestId::WARM_UP,
            acknowledged: RequestId::WARM_UP,
        }
    }

    /// How many requests are open and not paused.
    pub(crate) fn len(&self) -> usize {
        self.unsent.len() + self.sent.len()
    }

    /// The tokens that those have so far.
    pub(crate) fn tokens(&self) -> Tokens {
        Tokens(self.unsent.iter().chain(self.sent.values()).map(|handle| self.open[handle].generation.size().0).sum())
    }

    pub(crate) fn add(&mut self, generation: Generation, is_open_ended: bool, sink: Sink) -> Handle {
        self.last_handle.0 += 1;
        let entry = Entry { generation, is_open_ended, has_started: false, scored: 0, deaths: 0, attempt: None, sink };
        self.open.insert(self.last_handle, entry);
        self.unsent.insert(self.last_handle);
        self.last_handle
    }

    /// Ends a request, if it is open, and cancels it in the worker.
    pub(crate) fn remove(&mut self, handle: Handle) -> Option<Sink> {
        self.recall(handle);
        self.unsent.remove(&handle);
        self.suspects.remove(&handle);
        self.open.remove(&handle).map(|entry| entry.sink)
    }

    /// Ends every request.
    pub(crate) fn remove_all(&mut self) -> Vec<Sink> {
        let handles: Vec<Handle> = self.open.keys().copied().collect();
        handles.into_iter().filter_map(|handle| self.remove(handle)).collect()
    }

    /// Takes a request back from the worker.
    fn recall(&mut self, handle: Handle) {
        if let Some(Attempt { id, .. }) = self.open.get_mut(&handle).and_then(|entry| entry.attempt.take()) {
            self.sent.remove(&id);
            self.cancellations.push(id);
            self.unsent.insert(handle);
        }
    }

    /// Lets a request that was paused go on, if it is open.
    pub(crate) fn resume(&mut self, handle: Handle) {
        self.unsent.extend(self.open.get(&handle).filter(|entry| entry.attempt.is_none()).map(|_| handle));
    }

    /// The worker has taken in all up to `last_id`. `note` gets each of those that it had not acknowledged before.
    pub(crate) fn acknowledge(&mut self, last_id: RequestId, mut note: impl FnMut(&mut Sink)) {
        while self.acknowledged < last_id {
            self.acknowledged.0 += 1;
            if let Some(entry) = self.sent.get(&self.acknowledged).and_then(|handle| self.open.get_mut(handle)) {
                note(&mut entry.sink);
            }
        }
    }

    pub(crate) fn may_have_messages(&self) -> bool {
        !(self.cancellations.is_empty() && self.unsent.is_empty())
    }

    /// The next thing to tell a worker that serves `max_context`, and takes `max_open` requests.
    pub(crate) fn next_message(&mut self, max_context: Tokens, max_open: usize) -> Option<ToWorker> {
        if let Some(id) = self.cancellations.pop() {
            return Some(ToWorker::Cancel(id));
        }
        let handle = match self.suspects.first() {
            Some(&suspect) => self.unsent.take(&suspect)?,
            None if self.sent.len() < max_open => self.unsent.pop_first()?,
            None => return None,
        };
        self.last_id.0 += 1;
        self.sent.insert(self.last_id, handle);
        let entry = self.open.get_mut(&handle)?;
        entry.generation.first_id.get_or_insert(self.last_id);
        entry.attempt = Some(Attempt { id: self.last_id, has_started: false, scored: 0 });
        Some(ToWorker::Submit(self.last_id, entry.what_is_left(max_context)))
    }

    /// Takes in a step's events. `pass_on` gets those that are new.
    pub(crate) fn deliver(
        &mut self,
        events: Vec<(RequestId, Event)>,
        mut pass_on: impl FnMut(&mut Sink, Event) -> Flow,
    ) {
        for (id, event) in events {
            // What was cancelled or recalled meanwhile is not here.
            let Some(&handle) = self.sent.get(&id) else { continue };
            let Some(entry) = self.open.get_mut(&handle) else { continue };
            let event = entry.as_the_client_sees(event);
            let is_last = matches!(event, Event::Finished(_));
            self.any_started |= matches!(event, Event::Started { .. });
            self.is_failing_all &= !is_last;
            if is_last {
                entry.attempt = None;
                self.sent.remove(&id);
            }
            let flow = if entry.note(&event) { pass_on(&mut entry.sink, event) } else { Flow::GoOn };
            if is_last || flow == Flow::End {
                self.remove(handle);
            } else if flow == Flow::Pause {
                self.recall(handle);
                self.unsent.remove(&handle);
            }
        }
        // Only now, since a request's last token and its end come together.
        if let Some(&handle) = self.suspects.first().filter(|handle| self.open[handle].deaths == 0) {
            self.suspects.remove(&handle);
            if !self.suspects.is_empty() {
                self.recall(handle);
            }
        }
    }

    /// The worker has gone, so all that it had is to be sent again. `was_sudden` unless it was ended in good health.
    pub(crate) fn lose_worker(&mut self, was_sudden: bool) -> Loss<Sink> {
        self.cancellations.clear();
        let attempts: Vec<(Handle, bool)> = (self.sent.drain())
            .filter_map(|(_, handle)| Some((handle, self.open.get_mut(&handle)?.attempt.take()?.has_started)))
            .collect();
        // If none had started, merely taking one in may have been what killed it.
        let any_started = std::mem::take(&mut self.any_started);
        let mut condemned = None;
        for &(handle, has_started) in &attempts {
            self.unsent.insert(handle);
            let is_blamed = was_sudden && has_started == any_started;
            let Some(entry) = self.open.get_mut(&handle).filter(|_| is_blamed) else { continue };
            entry.deaths += 1;
            match entry.deaths {
                CONDEMNED_AT.. => condemned = self.remove(handle),
                SUSPECT_AT.. => _ = self.suspects.insert(handle),
                _ => {}
            }
        }
        let is_failing_all = condemned.is_some() && std::mem::replace(&mut self.is_failing_all, true);
        Loss { resumed: attempts.len() - usize::from(condemned.is_some()), condemned, is_failing_all }
    }
}

impl<Sink> Entry<Sink> {
    /// What a worker is to do. If it no longer fits, the worker refuses it, with the numbers.
    fn what_is_left(&self, max_context: Tokens) -> Generation {
        let mut left = self.generation.clone();
        left.score_prompt &= self.scored + 1 < left.prompt.len();
        if self.is_open_ended && left.longest() > max_context {
            left.max_tokens = Tokens(max_context.0.saturating_sub(left.prompt.len()).max(left.resumed.len() + 1));
        }
        left
    }

    /// An answer with no limit of its own, which has filled a smaller context already, has simply reached its end.
    fn as_the_client_sees(&self, event: Event) -> Event {
        let has_run_on = self.is_open_ended && !self.generation.resumed.is_empty();
        match event {
            Event::Finished(Finish::Refused(Refusal::TooLong { .. })) if has_run_on => Event::Finished(Finish::Length),
            event => event,
        }
    }

    /// Remembers `event`, and returns whether it is new. A prompt that was partly scored is scored again.
    fn note(&mut self, event: &Event) -> bool {
        match (event, &mut self.attempt) {
            (Event::Started { .. }, Some(attempt)) => {
                attempt.has_started = true;
                return !std::mem::replace(&mut self.has_started, true);
            }
            (Event::Prompt(_), Some(attempt)) => {
                attempt.scored += 1;
                if attempt.scored <= self.scored {
                    return false;
                }
                self.scored += 1;
            }
            (Event::Output(scored), _) => self.generation.resumed.push(scored.token),
            _ => {}
        }
        self.deaths = 0;
        true
    }
}

#[cfg(test)]
mod tests;
