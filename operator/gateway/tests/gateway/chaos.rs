//! Replicas are killed, drained and lost at random, while clients check every stream.
//!
//! `CHAOS_FAULTS` and `CHAOS_SEED` make the run longer, or another one.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use plimsoll_tests::models::merged;
use plimsoll_tests::server::{Server, Signal, signal, try_signal};
use plimsoll_tests::{chaos_setting, eventually};
use serde_json::{Value, json};

use crate::front::{COMPLETIONS, Front, id, question, real};
use crate::resuming::events;

const CLIENTS: usize = 8;

fn request(seed: usize) -> Value {
    merged(question(), &json!({"stream": true, "max_tokens": 300, "temperature": 1, "seed": seed}))
}

fn text(events: impl IntoIterator<Item = Value>) -> String {
    events.into_iter().filter_map(|event| event["choices"][0]["text"].as_str().map(str::to_owned)).collect()
}

fn start(front: &Front, name: u64) -> Server {
    // Its requests take turns, so that most of them are open at any time.
    let (server, endpoint) = real("--max-sequences 2 --drain-for 1 --stall-after 600");
    server.allow_faults();
    front.add(&name.to_string(), endpoint);
    server
}

#[test]
fn every_stream_is_whole_through_the_loss_of_replicas() {
    // Each takes a second or more, where a worker's takes a fraction.
    let (faults, seed) = (chaos_setting("FAULTS", 30) / 5, chaos_setting("SEED", 1));
    let (front, mut random, is_over) = (Front::start(""), Rng::with_seed(seed), AtomicBool::new(false));
    let mut replicas = [0, 1].map(|name| (name, start(&front, name)));
    let wanted = Vec::from_iter((0..CLIENTS).map(|seed| text(replicas[0].1.stream("/v1/completions", &request(seed)))));
    let answers = [const { AtomicUsize::new(0) }; CLIENTS];
    let counts = || answers.each_ref().map(|count| count.load(Relaxed));
    thread::scope(|scope| {
        for (seed, wanted) in wanted.iter().enumerate() {
            let (front, is_over, answered) = (&front, &is_over, &answers[seed]);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    assert_eq!(text(events(front.post(COMPLETIONS, &request(seed)))), *wanted);
                    answered.fetch_add(1, Relaxed);
                }
            });
        }
        let faults = scope.spawn(|| {
            for next in 2..faults + 2 {
                thread::sleep(Duration::from_millis(random.u64(300..600)));
                let (name, server) = &mut replicas[random.usize(..2)];
                let worker = server.worker();
                signal(worker, Signal::STOP);
                // A kill, a drain that runs out, and the silence of a lost node.
                signal(
                    server.process.pid(),
                    [Signal::KILL, Signal::KILL, Signal::TERM, Signal::STOP][random.usize(..4)],
                );
                front.gateway.directory.set_replica(&id("team/chat"), &name.to_string(), None);
                let (answered, lost) = (counts(), std::mem::replace(server, start(&front, next)));
                eventually("all have gone on", || counts().iter().zip(answered).all(|(a, b)| *a > b).then_some(()));
                [worker, lost.process.pid()].into_iter().for_each(|pid| try_signal(pid, Signal::KILL));
                *name = next;
            }
        });
        let outcome = faults.join();
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
    let metrics = front.admin("/metrics").text().unwrap();
    let resumes = Vec::from_iter(metrics.lines().filter(|line| line.starts_with("plimsoll_gateway_resumes_total")));
    println!("seed {seed}: {faults} faults, and {resumes:?}");
    assert!(resumes.iter().any(|line| line.contains(r#"outcome="ok""#) && !line.ends_with(" 0")));
}
