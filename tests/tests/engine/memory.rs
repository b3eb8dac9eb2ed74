//! The plan against the kernel's own accounts, in real cgroups.

use std::thread;

use plimsoll_tests::cgroup::Cgroup;
use plimsoll_tests::models::{TIED, smollm2, tiny};
use plimsoll_tests::program::{plimsoll, run};
use plimsoll_tests::server::{COMPLETIONS, Server, peak_memory};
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
        for filler in ["1 ", "🙂", " ", "a"].repeat(6) {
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
        let scored =
            server.complete(&json!({"prompt": "1 ".repeat(400), "echo": true, "logprobs": 20, "max_tokens": 1}));
        assert_eq!(scored["logprobs"]["top_logprobs"].as_array().unwrap().len(), 801);
    });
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
fn the_threads_follow_the_cpu_quota() {
    let Some(cgroup) = Cgroup::one_core() else { return };
    let server = Server::start(&mut cgroup.wrap(plimsoll("serve").arg(tiny(TIED)))).ready();
    assert!(server.process.log().contains("threads=1\n"));
}
