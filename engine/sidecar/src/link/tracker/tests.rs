//! The tracker against a worker that dies at random, and of some requests.

use plimsoll_protocol::Scored;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const CONTEXT: Tokens = Tokens(64);
const MAX_OPEN: usize = 5;

/// A worker that does one position of its first few requests in a step. Each token is its own position.
#[derive(Default)]
struct Worker {
    requests: BTreeMap<RequestId, (Generation, Option<usize>)>,
}

fn scored(position: usize) -> Scored {
    Scored { token: position as u32, logprob: None, top: Vec::new() }
}

impl Worker {
    const SEQUENCES: usize = 3;

    fn admit(&mut self, tracker: &mut RequestTracker<usize>) -> Vec<(RequestId, Event)> {
        while let Some(message) = tracker.next_message(CONTEXT, MAX_OPEN) {
            match message {
                ToWorker::Submit(id, generation) => _ = self.requests.insert(id, (generation, None)),
                ToWorker::Cancel(id) => _ = self.requests.remove(&id),
                other => panic!("{other:?}"),
            }
        }
        assert!(self.requests.len() <= MAX_OPEN);
        let fresh = self.requests.iter_mut().take(Self::SEQUENCES).filter(|(_, (_, next))| next.is_none());
        let start = |(&id, (generation, next)): (&RequestId, &mut (Generation, Option<usize>))| {
            *next = Some(if generation.score_prompt { 1 } else { generation.size().0 });
            (id, Event::Started { cached: Tokens(0) })
        };
        fresh.map(start).collect()
    }

    /// `None` if a request has reached the position that its seed names, which is fatal.
    fn step(&mut self) -> Option<Vec<(RequestId, Event)>> {
        let mut events = Vec::new();
        for (&id, (generation, next)) in &mut self.requests {
            let Some(position) = next else { continue };
            if *position as u64 == generation.sampling.seed {
                return None;
            }
            let kind = if *position < generation.prompt.len() { Event::Prompt } else { Event::Output };
            events.push((id, kind(scored(*position))));
            *position += 1;
            events.extend((*position == generation.longest().0).then_some((id, Event::Finished(Finish::Length))));
        }
        self.requests.retain(|_, (generation, next)| *next != Some(generation.longest().0));
        Some(events)
    }
}

fn generations() -> impl Strategy<Value = Generation> {
    (1..6usize, 1..9usize, any::<bool>(), prop_oneof![4 => Just(0), 1 => 1..9u64]).prop_map(
        |(prompt, max_tokens, score_prompt, fatal)| {
            let mut generation = Generation { score_prompt, ..Generation::greedy(vec![0; prompt], Tokens(max_tokens)) };
            generation.sampling.seed = fatal;
            generation
        },
    )
}

/// All that a request is told if nothing goes wrong, and how much of that comes before its fatal position.
fn undisturbed(generation: &Generation) -> (Vec<Event>, Option<usize>) {
    let prompt = generation.prompt.len();
    let positions = if generation.score_prompt { 1 } else { prompt }..generation.longest().0;
    let fatal = positions.clone().position(|position| position as u64 == generation.sampling.seed);
    let tokens = positions.map(|at| if at < prompt { Event::Prompt(scored(at)) } else { Event::Output(scored(at)) });
    let events = [Event::Started { cached: Tokens(0) }].into_iter().chain(tokens);
    (events.chain([Event::Finished(Finish::Length)]).collect(), fatal.map(|index| index + 1))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_lost_or_repeated_and_only_a_request_that_kills_is_ended(
        requests in vec(generations(), 1..10),
        restarts in vec(0..40usize, 0..8),
        pauses in vec(0..40usize, 0..8),
    ) {
        let (mut tracker, mut worker) = (RequestTracker::new(), Worker::default());
        let handles = Vec::from_iter((0..).zip(&requests).map(|(index, request)| tracker.add(request.clone(), false, index)));
        let (mut told, mut condemned) = (vec![Vec::new(); requests.len()], Vec::new());
        for step in 0..1000 {
            if step % 5 == 0 {
                handles.iter().for_each(|&handle| tracker.resume(handle));
            }
            let mut pass_on = |&mut index: &mut usize, event| {
                let has_more = told[index].len() + 2 < undisturbed(&requests[index]).0.len();
                let is_paused = pauses.contains(&step) && has_more && matches!(event, Event::Output(_));
                told[index].push(event);
                if is_paused { Flow::Pause } else { Flow::GoOn }
            };
            let started = worker.admit(&mut tracker);
            tracker.deliver(started, &mut pass_on);
            let is_restarted = restarts.contains(&step);
            match worker.step().filter(|_| !is_restarted) {
                Some(events) => tracker.deliver(events, &mut pass_on),
                None => {
                    condemned.extend(tracker.lose_worker(!is_restarted).condemned);
                    worker = Worker::default();
                }
            }
        }
        prop_assert_eq!((tracker.open.len(), tracker.sent.len(), tracker.unsent.len(), tracker.suspects.len()), (0, 0, 0, 0));
        for (index, request) in requests.iter().enumerate() {
            let (events, fatal) = undisturbed(request);
            prop_assert_eq!(&told[index][..], &events[..fatal.unwrap_or(events.len())]);
            prop_assert_eq!(condemned.iter().filter(|&&ended| ended == index).count(), usize::from(fatal.is_some()));
        }
    }
}

#[test]
fn a_request_is_ended_at_the_third_death_with_no_progress_between() {
    let (mut tracker, mut worker) = (RequestTracker::new(), Worker::default());
    tracker.add(Generation::greedy(vec![0], Tokens(9)), false, 0);
    let mut is_ended_after = |steps| {
        let mut events = worker.admit(&mut tracker);
        (0..steps).for_each(|_| events.extend(worker.step().unwrap()));
        tracker.deliver(events, |_, _| Flow::GoOn);
        worker = Worker::default();
        tracker.lose_worker(true).condemned.is_some()
    };
    assert_eq!([0, 0, 1, 0, 0].map(&mut is_ended_after), [false, false, false, false, true]);
}

#[test]
fn only_a_limit_that_the_user_did_not_give_follows_a_smaller_context() {
    let max_tokens = [true, false].map(|is_open_ended| {
        let mut tracker = RequestTracker::new();
        tracker.add(Generation::greedy(vec![0; 10], Tokens(90)), is_open_ended, ());
        let Some(ToWorker::Submit(_, generation)) = tracker.next_message(CONTEXT, MAX_OPEN) else { panic!() };
        generation.max_tokens
    });
    assert_eq!(max_tokens, [Tokens(54), Tokens(90)]);
}

#[test]
fn a_request_that_is_resumed_names_its_first_id() {
    let mut tracker = RequestTracker::new();
    let handle = tracker.add(Generation::greedy(vec![0], Tokens(9)), false, ());
    let Some(ToWorker::Submit(first, _)) = tracker.next_message(CONTEXT, MAX_OPEN) else { panic!() };
    tracker.deliver(vec![(first, Event::Output(scored(1)))], |_, _| Flow::Pause);
    tracker.resume(handle);
    assert!(matches!(tracker.next_message(CONTEXT, MAX_OPEN), Some(ToWorker::Cancel(_))));
    let Some(ToWorker::Submit(second, resumed)) = tracker.next_message(CONTEXT, MAX_OPEN) else { panic!() };
    assert!(second > first && resumed.first_id == Some(first));
}

/// Two requests that have each been in two deaths.
fn two_suspects() -> (RequestTracker<usize>, [Handle; 2]) {
    let mut tracker = RequestTracker::new();
    let handles = [0, 1].map(|index| tracker.add(Generation::greedy(vec![0], Tokens(9)), false, index));
    for _ in 0..2 {
        let started = Worker::default().admit(&mut tracker);
        tracker.deliver(started, |_, _| Flow::GoOn);
        tracker.lose_worker(true);
    }
    (tracker, handles)
}

#[test]
fn a_suspect_is_not_blamed_for_a_worker_that_the_one_before_it_hung() {
    let (mut tracker, [first, _]) = two_suspects();
    let started = Worker::default().admit(&mut tracker);
    tracker.deliver(started, |_, _| Flow::GoOn);
    tracker.remove(first);
    while tracker.next_message(CONTEXT, MAX_OPEN).is_some() {}
    assert_eq!((tracker.lose_worker(true).condemned, tracker.len()), (None, 1));
}

#[test]
fn two_that_are_condemned_in_a_row_put_the_machine_in_doubt() {
    let (mut tracker, _) = two_suspects();
    let losses = [(); 2].map(|()| {
        let started = Worker::default().admit(&mut tracker);
        tracker.deliver(started, |_, _| Flow::GoOn);
        let loss = tracker.lose_worker(true);
        (loss.condemned, loss.is_failing_all)
    });
    assert_eq!(losses, [(Some(0), false), (Some(1), true)]);
}

#[test]
fn an_answer_with_no_limit_that_has_passed_a_smaller_context_just_ends() {
    let (mut tracker, mut told) = (RequestTracker::new(), None);
    tracker.add(Generation { resumed: vec![0; 70], ..Generation::greedy(vec![0], Tokens(99)) }, true, ());
    let Some(ToWorker::Submit(id, left)) = tracker.next_message(CONTEXT, MAX_OPEN) else { panic!() };
    let refusal = Refusal::TooLong { prompt: Tokens(1), max_tokens: left.max_tokens, max_context: CONTEXT };
    tracker.deliver(vec![(id, Event::Finished(Finish::Refused(refusal)))], |_, event| {
        told = Some(event);
        Flow::GoOn
    });
    assert_eq!(told, Some(Event::Finished(Finish::Length)));
}
