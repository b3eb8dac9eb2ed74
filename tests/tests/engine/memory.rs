//! The plan against the kernel's own accounts, in real cgroups.

use std::thread;

use plimsoll_tests::cgroup::Cgroup;
use plimsoll_tests::models::{TIED, smollm2, tiny};
use plimsoll_tests::program::{plimsoll, run};
use plimsoll_tests::server::{COMPLETIONS, Server, anonymous_memory, peak_memory};
use serde_json::json;

#[test]
fn it_fills_its_cgroup_and_each_half_stays_within_its_plan_under_the_worst_requests() {
    let Some(cgroup) = Cgroup::memory(768) else { return };
    let server = Server::start(&mut cgroup.wrap(plimsoll("serve").arg(smollm2()))).ready();
    let host = server.report()["plan"]["host"].take();
    assert_eq!(host["budgetBytes"], 768 << 20);
    let (total, sidecar) = (host["totalBytes"].as_u64().unwrap(), host["items"]["sidecar"].as_u64().unwrap());
    assert!((767 << 20..=768 << 20).contains(&total));

    thread::scope(|scope| {
        let server = &server;
        for filler in ["1 ", "🙂", " ", "a"].repeat(9) {
            let too_long = json!({"prompt": filler.repeat(1_500_000 / filler.len())});
            scope.spawn(move || assert!([400, 429].contains(&server.post(COMPLETIONS, &too_long).0)));
        }
        for _ in 0..3 {
            scope.spawn(|| {
                let word = |_| (0..250).map(|_| fastrand::lowercase()).chain([' ']);
                for _ in 0..150 {
                    let novel = json!({"prompt": (0..30).flat_map(word).collect::<String>(), "max_tokens": 8192});
                    assert!([400, 429].contains(&server.post(COMPLETIONS, &novel).0));
                }
            });
        }
        for _ in 0..24 {
            let many = json!({"prompt": [1], "n": 128, "max_tokens": 4000, "logprobs": 20, "stream": true});
            scope.spawn(move || server.stream(COMPLETIONS, &many).next());
        }
    });
    let scored = server.complete(&json!({"prompt": "1 ".repeat(3000), "echo": true, "logprobs": 20, "max_tokens": 1}));
    assert_eq!(scored["logprobs"]["top_logprobs"].as_array().unwrap().len(), 6001);
    // More than twice what the cache holds, and past the 26th, at which a server that keeps them all is killed.
    for first in 0..28 {
        server.complete(&json!({"prompt": Vec::from_iter(first..first + 1000), "max_tokens": 1}));
    }
    assert_eq!(server.report()["restarts"], 0);
    let peaks = [server.process.pid(), server.worker()].map(peak_memory);
    println!("peaks of {peaks:?} bytes, and plans of {:?}", [sidecar, total - sidecar]);
    assert!(peaks[0] <= sidecar && peaks[1] <= total - sidecar);
}

#[test]
fn a_cgroup_that_is_too_small_is_refused_before_loading() {
    let Some(cgroup) = Cgroup::memory(200) else { return };
    let refusal = |flags: &str| run(&mut cgroup.wrap(plimsoll(flags).arg(smollm2())));
    refusal("serve").assert_refused(3, "of host memory but has 200.0 MiB");
    refusal("serve --host-memory 1Gi").assert_refused(3, "the cgroup's limit is 200.0 MiB");
    assert_eq!(refusal("plan").code, 3);
    assert_eq!(refusal("plan --host-memory 1Gi").code, 0, "a plan can be for another machine");
}

#[test]
fn memory_is_flat_when_idle_and_over_a_soak_of_20_000_requests() {
    const SLACK: u64 = 2 << 20;
    let server = Server::serve(&tiny(TIED), "--kv-tokens 1024 --threads 1");
    let held = || [server.process.pid(), server.worker()].map(anonymous_memory);
    let serve = |rounds: std::ops::Range<u64>| {
        thread::scope(|scope| {
            for client in 0..8 {
                let (server, rounds) = (&server, rounds.clone());
                scope.spawn(move || {
                    for round in rounds {
                        let request =
                            json!({"prompt": format!("{round} is not {client}"), "max_tokens": 2, "logprobs": 1});
                        match round % 4 {
                            0 => assert_ne!(server.stream(COMPLETIONS, &request).count(), 0),
                            _ => _ = server.complete(&request),
                        }
                    }
                });
            }
        });
        held()
    };
    let (warm, soaked) = (serve(0..250), serve(250..2750));
    // Long enough for several heartbeats. A slower machine only sees fewer.
    thread::sleep(std::time::Duration::from_secs(2));
    let idle = held();
    println!("the sidecar and the worker held {warm:?}, then {soaked:?}, and then {idle:?}");
    assert!((0..2).all(|half| soaked[half] <= warm[half] + SLACK && idle[half] <= soaked[half] + (64 << 10)));
    assert_eq!(server.report()["restarts"], 0);
}

#[test]
fn the_threads_follow_the_cpu_quota() {
    let Some(cgroup) = Cgroup::one_core() else { return };
    let server = Server::start(&mut cgroup.wrap(plimsoll("serve").arg(tiny(TIED)))).ready();
    assert!(server.process.log().contains("threads=1\n"));
}
