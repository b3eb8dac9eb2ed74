//! Finding a GPU, and what is said when it is missing or crowded.

use plimsoll_tests::gpu::Gpu;
use plimsoll_tests::metrics::metric;
use plimsoll_tests::models::{LLAMA3_ROPE, tiny};
use plimsoll_tests::program::{plimsoll, root, run};
use plimsoll_tests::server::Server;
use serde_json::{Value, json};

use crate::capacity::YI;

pub const SMALL: &str = "--max-sequences 2 --max-step-tokens 32";

pub fn request(max_tokens: u64) -> Value {
    json!({"prompt": [5, 6, 7], "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true})
}

#[test]
fn auto_takes_a_gpu_if_there_is_one_with_cuda_12_or_13() {
    let answers = [("--cuda 12", true), ("--cuda 13", true), ("--gpus 0", false)].map(|(flags, has_gpu)| {
        let gpu = Gpu::new(flags);
        let server = Server::start(&mut gpu.wrap(plimsoll(&format!("serve {SMALL}")).arg(tiny(LLAMA3_ROPE)))).ready();
        assert_eq!(server.report()["plan"]["device"].is_object(), has_gpu, "{flags}");
        server.complete(&request(2))
    });
    assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
}

#[test]
fn cuda_never_falls_back_and_says_what_is_missing() {
    for (flags, words) in
        [("--gpus 0", "finds no device"), ("--driver-version 11080", "11.8"), ("--arch sm_70", "sm_70")]
    {
        run(&mut Gpu::new(flags).command(&tiny(LLAMA3_ROPE), "--port 0 --admin-port 0")).assert_refused(1, words);
    }
}

#[test]
fn a_decode_step_is_two_graph_launches_and_one_wait_on_each_gpu_with_drafts_or_without() {
    const COUNTS: [&str; 5] = ["graphLaunches", "synchronisations", "kernelLaunches", "matmuls", "collectives"];
    for (gpus, drafts) in [(1, 0), (4, 0), (4, 7)] {
        let gpu = Gpu::new(&format!("--gpus {gpus} --skip-arithmetic"));
        let server = gpu.serve(&tiny(LLAMA3_ROPE), &format!("--gpus {gpus} --draft-tokens {drafts} {SMALL}"));
        let work_for = |max_tokens| {
            let before = COUNTS.map(|name| gpu.count(name));
            server.complete(&request(max_tokens));
            [0, 1, 2, 3, 4].map(|index| gpu.count(COUNTS[index]) - before[index])
        };
        let accepted = || metric(&server, "draft_tokens_accepted_total");
        let (short, accepted_of_short, long) = (work_for(10), accepted(), work_for(110));
        // With no arithmetic every token is 0, so every draft is right, and saves a step.
        let steps = 100 - (accepted() - 2 * accepted_of_short);
        assert!(if drafts > 0 { steps < 25 } else { steps == 100 }, "{steps} steps");
        assert_eq!([0, 1, 2, 3, 4].map(|index| long[index] - short[index]), [2 * steps * gpus, steps * gpus, 0, 0, 0]);
    }
}

#[test]
fn the_cache_is_sized_from_what_a_neighbour_leaves_unless_the_user_fixed_it() {
    let model = root().join(YI);
    let card = |neighbour: &str| Gpu::new(&format!("--memory 16Gi --skip-arithmetic {neighbour}"));
    let kv_tokens = |gpu: Gpu| gpu.serve(&model, "--random-weights").report()["kv"]["totalTokens"].as_u64().unwrap();
    let (alone, crowded) = (kv_tokens(card("")), kv_tokens(card("--neighbour 2Gi")));
    // A token takes 64 KiB, so the neighbour takes 32,768 of them, less what a shorter context's block tables free.
    assert!((32_700..=32_768).contains(&(alone - crowded)), "{alone} and {crowded}");

    let fixed = format!("--random-weights --port 0 --admin-port 0 --kv-tokens {alone}");
    run(&mut card("--neighbour 2Gi").command(&model, &fixed)).assert_refused(3, "--kv-tokens");
}

#[test]
fn a_neighbour_that_comes_during_the_load_is_not_charged_to_the_cap() {
    let gpu = Gpu::new("--memory 79Gi --skip-arithmetic");
    let server = Server::start(&mut gpu.command(&root().join(YI), "--random-weights --device-memory 16Gi"));
    server.await_report("weights are being read", |report| report["progress"].is_object());
    gpu.share_with("12Gi");
    let measured = server.ready().report()["plan"]["measured"].take();
    assert_eq!(measured["otherProcessesBytes"].as_u64().unwrap().div_ceil(1 << 30), 12);
    assert!(measured["runtimeBytes"].as_u64().unwrap() < 1 << 30, "{measured}");
}

#[test]
fn plan_sees_the_card_as_it_is_and_advises_only_what_works_on_it() {
    let plan = |card: &str, flags: &str| run(&mut Gpu::new(card).wrap(&plimsoll(&format!("plan {YI} {flags}"))));
    plan("--gpus 0", "--device cuda").assert_refused(2, "finds no device");
    assert_eq!([plan("--memory 24Gi", "").code, plan("--memory 24Gi --neighbour 20Gi", "").code], [0, 3]);

    let serve =
        |card: &str, cap: &str| run(&mut Gpu::new(card).command(&root().join(YI), &format!("--device-memory {cap}")));
    serve("--memory 24Gi", "8Gi").assert_refused(3, "It fits with --device-memory 12");
    serve("--memory 8Gi", "24Gi").assert_refused(3, "It fits with a larger card, such as the t4");
}

/// The report's `plan.measured` in MiB, and whether some steps were left with no graph.
fn graphs_with(variable: &str, charge: &str) -> ([u64; 4], bool) {
    let gpu = Gpu::new("--gpus 2 --skip-arithmetic");
    let server = Server::start(gpu.command(&tiny(LLAMA3_ROPE), "--gpus 2").env(variable, charge)).ready();
    let plan = server.report()["plan"].take();
    assert_eq!(plan["device"]["items"]["graphs"], plan["measured"]["graphBytes"]);
    let names = ["plannedGraphBytes", "graphBytes", "plannedRuntimeBytes", "runtimeBytes"];
    let sizes = names.map(|name| plan["measured"][name].as_u64().unwrap() >> 20);
    (sizes, server.process.log().contains("sequences have no graph"))
}

#[test]
fn costly_graphs_stop_at_their_budget() {
    let ([budget, taken, ..], has_stopped) = graphs_with("SIMULATED_GPU_GRAPH_NODE_CHARGE", "128Ki");
    assert!(has_stopped && (budget * 3 / 4..=budget).contains(&taken), "{taken} MiB of {budget}");
}

#[test]
fn an_nccl_that_passes_its_allowance_costs_no_graph() {
    let ([_, graphs, allowed, taken], has_stopped) = graphs_with("SIMULATED_GPU_NCCL_CHARGE", "1536Mi");
    assert!(taken > allowed && graphs > 0 && !has_stopped, "{taken} MiB of {allowed}, and {graphs} for graphs");
}
