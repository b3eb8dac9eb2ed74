//! Kills, stalls, disconnects and overload at random, while clients check every answer.
//!
//! `CHAOS_FAULTS` and `CHAOS_SEED` make the run longer, or another one.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use plimsoll_tests::models::{TIED, merged, tiny};
use plimsoll_tests::pod::Pod;
use plimsoll_tests::server::{COMPLETIONS, Process, Server, Signal, try_signal};
use plimsoll_tests::{chaos_setting, eventually};
use serde_json::{Value, json};

use crate::{await_nothing_held, await_worker, metric, request, tokens};

const CLIENTS: u64 = 16;
const KINDS: usize = 12;

fn kind(index: usize) -> Value {
    merged(request(vec![index + 1; 1 + 9 * index], 10 + 10 * index), &json!({"temperature": index % 2, "seed": index}))
}

/// Sends one request, and returns how it ended. Whatever came before its end must be right.
fn one_request(server: &Server, wanted: &[Vec<u64>], random: &mut Rng) -> String {
    let (index, is_streamed) = (random.usize(..KINDS), random.bool());
    let response = server.post_raw(COMPLETIONS, merged(kind(index), &json!({"stream": is_streamed})).to_string());
    let mut chunks: Vec<Value> = match is_streamed && response.status() == 200 {
        true if random.u8(..8) == 0 => {
            let seen =
                tokens(Server::events(response).take(random.usize(..5)).take_while(|chunk| chunk["error"].is_null()));
            assert!(wanted[index].starts_with(&seen));
            return "left".into();
        }
        true => Server::events(response).collect(),
        false => vec![response.json().unwrap()],
    };
    let is_an_end = |chunk: &Value| chunk["error"].is_object() || chunk["choices"][0]["finish_reason"].is_string();
    assert_eq!(chunks.iter().position(is_an_end), Some(chunks.len() - 1), "it ends once, and last: {chunks:?}");
    match chunks.pop_if(|last| last["error"].is_object()) {
        Some(last) => {
            assert!(wanted[index].starts_with(&tokens(chunks)));
            last["error"]["type"].as_str().unwrap().into()
        }
        None => {
            assert_eq!(tokens(chunks), wanted[index]);
            "ok".into()
        }
    }
}

/// Returns how many requests it sent and then abandoned.
fn one_fault(pod: &Pod, engine: &mut Process, random: &mut Rng) -> u64 {
    let server = &pod.sidecar;
    thread::sleep(Duration::from_millis(random.u64(..300)));
    // It may be in the middle of its load.
    let report = server.await_report("there is a worker", |report| report["workerPid"] != 0);
    let worker = report["workerPid"].as_u64().unwrap() as u32;
    match random.u8(..10) {
        0..3 => try_signal(worker, Signal::KILL),
        3..5 => {
            try_signal(engine.pid(), Signal::KILL);
            engine.exit();
            thread::sleep(Duration::from_millis(random.u64(..200)));
            *engine = pod.start_engine();
        }
        5 => {
            try_signal(worker, Signal::STOP);
            server.await_report("it is replaced", |later| later["workerPid"] != worker);
        }
        6 => {
            try_signal(worker, Signal::STOP);
            thread::sleep(Duration::from_millis(random.u64(..700)));
            try_signal(worker, Signal::CONT);
        }
        burst => {
            let most = report["plan"]["requests"]["maxOpen"].as_u64().unwrap();
            let count = if burst == 7 { most + 10 } else { random.u64(1..30) };
            let clients = server.send_unread(COMPLETIONS, &merged(kind(KINDS - 1), &json!({"stream": true})), count);
            // With a status line, the server has taken or refused each one.
            clients.iter().for_each(|client| assert_eq!(client.peek(&mut [0]).unwrap(), 1));
            return count;
        }
    }
    0
}

#[test]
fn every_request_ends_exactly_once() {
    let (faults, seed) = (chaos_setting("FAULTS", 25), chaos_setting("SEED", 1));
    let pod =
        Pod::start(&tiny(TIED), "--kv-tokens 512 --max-sequences 8 --stall-after 1 --threads 1 --host-memory 128Mi");
    let (mut engine, server) = (pod.start_engine(), &pod.sidecar);
    server.allow_faults();
    pod.await_state("Serving");
    let wanted: Vec<_> = (0..KINDS).map(|index| tokens([server.answer(COMPLETIONS, &kind(index))])).collect();

    let (is_over, mut abandoned, mut endings) = (AtomicBool::new(false), 0, BTreeMap::<String, u64>::new());
    thread::scope(|scope| {
        let (is_over, wanted) = (&is_over, &wanted);
        let client = move |mut random: Rng| {
            let mut endings = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                endings.push(one_request(server, wanted, &mut random));
                thread::sleep(Duration::from_millis(random.u64(..40)));
            }
            endings
        };
        let mut random = Rng::with_seed(seed);
        let clients: Vec<_> =
            (0..CLIENTS).map(|_| random.fork()).map(|random| scope.spawn(move || client(random))).collect();
        let faults = scope.spawn(|| {
            let mut random = Rng::with_seed(!seed);
            (0..faults).for_each(|_| abandoned += one_fault(&pod, &mut engine, &mut random));
        });
        let outcome = faults.join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
        clients
            .into_iter()
            .flat_map(|client| client.join().unwrap())
            .for_each(|end| *endings.entry(end).or_default() += 1);
    });

    let report = await_worker(server, 1);
    await_nothing_held(server);
    println!(
        "seed {seed}: {faults} faults, {} restarts, {abandoned} requests abandoned, and {endings:?}",
        report["restarts"]
    );
    assert!(endings.keys().all(|end| ["ok", "left", "overloaded", "request_killed_worker"].contains(&end.as_str())));
    let sent = KINDS as u64 + abandoned + endings.values().sum::<u64>();
    let counted = || metric(server, "generations_total") + metric(server, "refusals_total");
    eventually("the server has counted each request", || (counted() >= sent).then_some(()));
    assert!(counted() == sent && endings["ok"] > 0);
}
