//! Several models on one GPU.

use std::thread;

use plimsoll_tests::gpu::Gpu;
use plimsoll_tests::metrics::metric;
use plimsoll_tests::program::{plimsoll, root, run};
use plimsoll_tests::server::{COMPLETIONS, Server};
use serde_json::{Value, json};

use crate::capacity::YI;

const CAP: u64 = 13 << 30;
const FLAGS: &str = "--random-weights --device-memory 13Gi";

/// One request, as long as the whole cache.
fn fill(server: &Server) {
    let limits = server.report()["plan"]["limits"].take();
    assert_eq!(limits["maxContext"], limits["kvTokens"]);
    let prompt = vec![7; limits["kvTokens"].as_u64().unwrap() as usize - 2];
    let answer = server.answer(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 2, "ignore_eos": true}));
    assert_eq!(answer["usage"]["total_tokens"], limits["kvTokens"]);
    assert_eq!((metric(server, "ooms_total"), server.get("/health").0), (0, 200));
}

#[test]
fn three_that_start_at_once_each_get_their_plan_and_a_fourth_is_refused_and_harms_none() {
    let (card, model) = (tempfile::tempdir().unwrap(), root().join(YI));
    let gpus =
        [(); 4].map(|()| Gpu::new(&format!("--memory 39Gi --skip-arithmetic --shared {}", card.path().display())));
    let servers = [0, 1, 2].map(|index| Server::start(&mut gpus[index].command(&model, FLAGS))).map(Server::ready);
    let planned: Value =
        run(&mut plimsoll(&format!("plan {YI} --device-memory {CAP} --json"))).success().parse().unwrap();
    for (server, gpu) in servers.iter().zip(&gpus) {
        assert_eq!(server.report()["plan"]["limits"], planned["limits"]);
        assert!(gpu.count("peakBytes") <= CAP);
    }

    let refused = run(&mut gpus[3].command(&model, &format!("{FLAGS} --port 0 --admin-port 0")));
    refused.assert_refused(3, "other processes hold about 3");
    // Something that is not ours takes the last byte.
    gpus.iter().for_each(|gpu| gpu.share_with("3Gi"));
    thread::scope(|scope| servers.iter().for_each(|server| _ = scope.spawn(|| fill(server))));
}

#[test]
fn with_no_cap_a_model_takes_what_its_limits_need() {
    let kv_tokens = |flags| {
        let plan =
            run(&mut plimsoll(&format!("plan {YI} --json --gpu-type h100 --gpu-access shared {flags}"))).success();
        plan.parse::<Value>().unwrap()["limits"]["kvTokens"].take()
    };
    let flags = ["", "--max-context 4096", "--max-context 4096 --max-sequences 8"];
    assert_eq!(flags.map(kv_tokens), [200_000, 16_384, 32_768]);
}
