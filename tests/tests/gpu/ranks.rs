//! Several simulated GPUs: what they need, and what happens when one of them fails.

use std::fs;

use plimsoll_tests::gpu::Gpu;
use plimsoll_tests::models::{LLAMA3_ROPE, tiny};
use plimsoll_tests::program::{plimsoll, root, run, wrapped};
use plimsoll_tests::server::Server;
use serde_json::{Value, json};

use crate::capacity::YI;
use crate::devices::{SMALL, request};

const ANY_PORT: &str = "--port 0 --admin-port 0";

#[test]
fn a_count_that_is_not_there_or_does_not_divide_is_refused() {
    let serve = |there: &str, wanted: &str| {
        run(&mut Gpu::new(there).command(&tiny(LLAMA3_ROPE), &format!("{ANY_PORT} {wanted}")))
    };
    serve("--gpus 2", "--gpus 4").assert_refused(1, "gpus is 4, but the NVIDIA driver finds only 2");
    serve("--gpus 8", "--gpus 8").assert_refused(2, "among [1, 2, 4]");
    serve("--gpus 8", "--gpus 3").assert_refused(2, "among [1, 2, 4]");
}

#[test]
fn only_several_gpus_need_nccl_and_they_say_so() {
    let simulator = || std::process::Command::new(root().join("scripts/with-simulated-gpu"));
    let (all, without) = (run(simulator().arg("--libraries")).success(), tempfile::tempdir().unwrap());
    for library in fs::read_dir(all.trim()).unwrap().flatten().filter(|file| file.file_name() != "libnccl.so.2") {
        std::os::unix::fs::symlink(library.path(), without.path().join(library.file_name())).unwrap();
    }
    let serve = |gpus: usize| {
        let mut command = plimsoll(&format!("serve --gpus {gpus} {SMALL}"));
        command.arg(tiny(LLAMA3_ROPE)).env("LD_LIBRARY_PATH", without.path()).env("SIMULATED_GPU_GPUS", "2");
        command
    };
    Server::start(&mut serve(1)).ready();
    run(serve(2).args(ANY_PORT.split(' '))).assert_refused(1, "NCCL was not found, and several GPUs need it");

    let mut old = wrapped(simulator(), serve(2).args(ANY_PORT.split(' ')));
    run(old.env_remove("LD_LIBRARY_PATH").env("SIMULATED_GPU_NCCL_VERSION", "21405"))
        .assert_refused(1, "NCCL is too old: it is 2.14.5, and 2.22.3 is needed");
}

#[test]
fn the_plan_follows_the_tightest_gpu_and_counts_nccl() {
    let plan = |cards: &str, gpus: usize| {
        let gpu = Gpu::new(&format!("--gpus 2 --memory 14Gi --skip-arithmetic {cards}"));
        let server = gpu.serve(&root().join(YI), &format!("--random-weights --gpus {gpus} --max-sequences 2"));
        server.report()["plan"].take()
    };
    let (alone, crowded) = (plan("", 1), plan("--neighbour 3Gi:1", 2));
    let number = |value: &Value| value.as_u64().unwrap() >> 20;
    // The simulated context is 276 MiB smaller than its allowance, and the driver cannot say whose memory is whose.
    assert_eq!(number(&crowded["measured"]["otherProcessesBytes"]), 3072 - 276);
    assert_eq!(number(&crowded["device"]["budgetBytes"]), 11 * 1024 + 276);
    let runtime = |plan: &Value| number(&plan["measured"]["runtimeBytes"]);
    // A communicator, and five of its connections, give or take the rounding of two allocations.
    assert!((334..348).contains(&(runtime(&crowded) - runtime(&alone) - 276)), "{alone} and {crowded}");
    assert_eq!(number(&crowded["host"]["items"]["sharedMemory"]), 512);
}

#[test]
fn a_fault_or_a_hang_on_one_gpu_restarts_all_and_is_named_and_the_answer_goes_on() {
    let gpu = Gpu::new("--gpus 4");
    let server = gpu.serve(&tiny(LLAMA3_ROPE), &format!("--gpus 4 --stall-after 3 {SMALL}"));
    server.allow_faults();
    let healthy = server.complete(&request(40));
    let faults = [
        ("illegal-address@60:2", "GPU 2 (GPU-02020202-0202-0202-0202-020202020202) failed while running a step"),
        ("hang@60:3", "GPU 3 (GPU-03030303-0303-0303-0303-030303030303) hung while running a step"),
        ("hang@5:0", "GPU 0 (GPU-00000000-0000-0000-0000-000000000000) hung"),
        ("broken-link@60:1", "GPU 1 (GPU-01010101-0101-0101-0101-010101010101) failed while running a step: nccl"),
        ("out-of-memory@60:1", "GPU 1 (GPU-01010101-0101-0101-0101-010101010101) ran out of memory"),
    ];
    for (restarts, (fault, words)) in (1..).zip(faults) {
        gpu.inject(fault);
        assert_eq!(server.complete(&request(40)), healthy, "{fault}");
        let report = server.report();
        assert!(report["restarts"] == restarts && report["lastExit"].as_str().unwrap().contains(words), "{report}");
    }
    let ooms = server.report()["ooms"].take();
    assert_eq!((ooms.as_array().unwrap().len(), &ooms[0]["kind"], &ooms[0]["gpu"]), (1, &json!("Device"), &json!(1)));
}
