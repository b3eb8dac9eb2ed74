//! Full-size models, with the arithmetic skipped: they allocate and schedule as they really would.

use std::thread;

use plimsoll_tests::eventually;
use plimsoll_tests::gpu::Gpu;
use plimsoll_tests::metrics::metric;
use plimsoll_tests::program::{plimsoll, root, run};
use plimsoll_tests::server::{COMPLETIONS, Server, Signal, peak_memory, signal};
use serde_json::{Value, json};

const LLAMA: &str = "tests/models/llama-3-8b-instruct";
pub const YI: &str = "tests/models/yi-6b-200k";
const LLAMA_70B: &str = "tests/models/llama-3.1-70b-instruct-awq";
const QWEN3_5_27B: &str = "tests/models/qwen3.5-27b";
const H100: &str = "--arch sm_90 --memory 79.1Gi";
const H200: &str = "--arch sm_90 --memory 139.7Gi";
const L4: &str = "--arch sm_89 --memory 22.06Gi";
const L40S: &str = "--arch sm_89 --memory 44.4Gi";
const T4: &str = "--arch sm_75 --memory 14912Mi";

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// Runs `load`, and checks that the driver saw no allocation during it, and no peak above the plan. Returns the plan.
fn within_the_plan(card: &str, model: &str, flags: &str, load: impl FnOnce(&Server)) -> Value {
    let gpu = Gpu::new(&format!("{card} --skip-arithmetic"));
    let server = gpu.serve(&root().join(model), &format!("--random-weights {flags}"));
    let allocations = gpu.count("allocations");
    load(&server);

    let mut report = server.report();
    let plan = report["plan"].take();
    println!("{}, at a peak of {} bytes, of {}", plan["limits"], gpu.count("peakBytes"), plan["device"]);
    assert_eq!((gpu.count("allocations"), &report["restarts"]), (allocations, &json!(0)));
    assert!(gpu.count("peakBytes") <= number(&plan["device"]["totalBytes"]));
    assert!(number(&plan["device"]["totalBytes"]) <= number(&plan["device"]["budgetBytes"]));
    assert!(peak_memory(server.worker()) < 1 << 30, "host memory must not grow with the model");
    plan
}

fn generate(server: &Server, prompt: Vec<u64>, max_tokens: u64) {
    let request = json!({"prompt": prompt, "max_tokens": max_tokens, "top_p": 0.9, "ignore_eos": true});
    assert_eq!(server.answer(COMPLETIONS, &request)["usage"]["completion_tokens"], max_tokens);
}

#[test]
fn llama_3_8b_on_24_gib_scores_a_long_prompt_and_fills_its_cache() {
    let plan = within_the_plan("--arch sm_86 --memory 23.68Gi", LLAMA, "", |server| {
        let scored = server.complete(&json!({"prompt": vec![7; 8000], "echo": true, "logprobs": 1, "max_tokens": 0}));
        assert_eq!(scored["logprobs"]["token_logprobs"].as_array().unwrap().len(), 8000);
        thread::scope(|scope| {
            (1..=9).for_each(|token| _ = scope.spawn(move || generate(server, vec![token; 8000], 192)))
        });
    });
    assert!(number(&plan["limits"]["kvTokens"]) >= 56_000);
}

#[test]
fn a_thousand_sequences_on_80_gib_sample_with_top_p() {
    let plan = within_the_plan(H100, LLAMA, "--max-sequences 1024", |server| {
        let request = json!({"prompt": [1, 2], "max_tokens": 300, "top_p": 0.9, "ignore_eos": true});
        // With no arithmetic, the first would be done before the last had been sent.
        signal(server.worker(), Signal::STOP);
        let _clients = server.send_unread(COMPLETIONS, &request, 1024);
        server.await_report("all of them wait", |report| report["requests"]["waiting"] == 1024);
        signal(server.worker(), Signal::CONT);
        server.await_report("all of them run", |report| report["requests"]["running"] == 1024);
        eventually("all are answered", || server.admin("/metrics").1.contains("{outcome=\"ok\"} 1024\n").then_some(()));
    });
    let items = &plan["device"]["items"];
    assert!(number(&items["logits"]) + number(&items["sampler"]) <= (6 << 30) / 10);
}

#[test]
fn llama_70b_in_awq_on_four_l4s_serves_what_it_advertises() {
    let plan = within_the_plan(&format!("--gpus 4 {L4}"), LLAMA_70B, "--gpus 4 --max-context 17500", |server| {
        let bench = "bench --sequence-length 6667 --decode-length 1000 --batch-size 2 --url";
        let table = run(plimsoll(bench).arg(&server.api)).success();
        assert!(table.contains("6 of 6 requests succeeded"), "{table}");

        let request = |token| json!({"prompt": vec![token; 16_500], "max_tokens": 1000, "ignore_eos": true});
        thread::scope(|scope| {
            // With no arithmetic, the first could be done before the last had been sent.
            signal(server.worker(), Signal::STOP);
            let clients =
                [1, 2, 3, 4, 5, 6, 7].map(|token| scope.spawn(move || server.answer(COMPLETIONS, &request(token))));
            server.await_report("all of them wait", |report| report["requests"]["waiting"] == 7);
            signal(server.worker(), Signal::CONT);
            server.await_report("all of them decode", |report| number(&report["kv"]["usedTokens"]) > 7 * 16_500);
            clients.into_iter().for_each(|client| assert_eq!(client.join().unwrap()["usage"]["total_tokens"], 17_500));
        });
    });
    assert!(number(&plan["limits"]["kvTokens"]) > 134_902);
}

#[test]
fn gemma_3_27b_on_an_h100_serves_its_whole_context() {
    within_the_plan(H100, "tests/models/gemma-3-27b-it", "--max-sequences 8", |server| {
        generate(server, vec![7; 131_062], 10)
    });
}

#[test]
fn qwen3_30b_a3b_on_an_h100_is_filled_to_its_last_token() {
    within_the_plan(H100, "tests/models/qwen3-30b-a3b", "--max-sequences 8", |server| {
        let limits = server.report()["plan"]["limits"].take();
        let (context, cache) = (number(&limits["maxContext"]), number(&limits["kvTokens"]));
        // The cache can have grown past the context, and then a second request takes the rest.
        let lengths: Vec<u64> = [context, cache - context].into_iter().filter(|&length| length > 0).collect();
        thread::scope(|scope| {
            signal(server.worker(), Signal::STOP);
            for &length in &lengths {
                scope.spawn(move || generate(server, vec![length % 1000; length as usize - 8], 8));
            }
            server.await_report("all of them wait", |report| report["requests"]["waiting"] == lengths.len());
            signal(server.worker(), Signal::CONT);
        });
        assert_eq!(metric(server, "preemptions_total"), 0);
    });
}

/// All its sequences run at once, and end together with the cache full to within a block each.
fn fill_every_slot_and_token(server: &Server) {
    let limits = server.report()["plan"]["limits"].take();
    let (count, cache) = (number(&limits["maxSequences"]), number(&limits["kvTokens"]));
    // The first must not end before the last prompt has had its steps.
    let output = cache / number(&limits["maxStepTokens"]) * 2;
    let prompt = (cache / count / 16 * 16 - output) as usize;
    thread::scope(|scope| {
        signal(server.worker(), Signal::STOP);
        (0..count).for_each(|token| _ = scope.spawn(move || generate(server, vec![token; prompt], output)));
        server.await_report("all of them wait", |report| report["requests"]["waiting"] == count);
        signal(server.worker(), Signal::CONT);
        server.await_report("all of them run", |report| report["requests"]["running"] == count);
    });
    assert_eq!(metric(server, "preemptions_total"), 0);
}

#[test]
fn qwen3_5_27b_on_an_h100_serves_a_context_of_131_072_and_is_filled_to_its_last_slot() {
    let plan = within_the_plan(H100, QWEN3_5_27B, "--max-context 131072", serve_131_072_and_fill);
    assert!(number(&plan["limits"]["maxSequences"]) >= 64);
}

#[test]
fn qwen3_5_35b_a3b_on_an_h100_is_filled_to_its_last_slot() {
    within_the_plan(H100, "tests/models/qwen3.5-35b-a3b", "", fill_every_slot_and_token);
}

fn serve_131_072_and_fill(server: &Server) {
    generate(server, vec![7; 131_062], 10);
    fill_every_slot_and_token(server);
}

#[test]
fn gpt_oss_120b_on_an_h100_serves_a_context_of_131_072_and_is_filled() {
    within_the_plan(
        H100,
        "tests/models/gpt-oss-120b",
        "--max-context 131072 --max-sequences 8",
        serve_131_072_and_fill,
    );
}

#[test]
fn so_does_gpt_oss_20b_on_an_l4() {
    within_the_plan(L4, "tests/models/gpt-oss-20b", "--max-context 131072 --max-sequences 8", serve_131_072_and_fill);
}

#[test]
fn gemma_4_31b_in_nvfp4_on_an_l40s_is_filled() {
    within_the_plan(L40S, "tests/models/gemma-4-31b-nvfp4", "--max-sequences 4", fill_every_slot_and_token);
}

#[test]
fn deepseek_r1_on_eight_h200s_is_filled() {
    // Large steps, since the simulated GPUs take one launch at a time.
    let flags = "--gpus 8 --max-sequences 8 --max-step-tokens 16384";
    within_the_plan(&format!("--gpus 8 {H200}"), "tests/models/deepseek-r1", flags, fill_every_slot_and_token);
}

#[test]
fn qwen3_5_27b_refuses_512_sequences_before_loading_and_names_a_number_that_it_serves() {
    let gpu = Gpu::new(&format!("{H100} --skip-arithmetic"));
    let refused = run(&mut gpu.command(&root().join(QWEN3_5_27B), "--random-weights --max-sequences 512"));
    refused.assert_refused(3, "It fits with --max-sequences ");
    assert!(refused.stderr.contains("in 576 slots") && !refused.stderr.contains("allocating"), "{}", refused.stderr);

    let advice = refused.stderr.split_once("It fits with ").unwrap().1.split_once(',').unwrap().0;
    assert!(number(&within_the_plan(H100, QWEN3_5_27B, advice, |_| {})["limits"]["maxSequences"]) > 128);
}

#[test]
fn random_weights_in_int8_take_large_steps_and_small_ones_within_the_plan() {
    let flags = "--quantize int8 --max-sequences 2";
    within_the_plan(T4, "tests/reference/tiny/qwen3-own-head", flags, |server| generate(server, vec![7; 200], 4));
}

#[test]
fn yi_6b_200k_on_a_t4_serves_the_context_that_it_fitted() {
    let plan = within_the_plan(T4, YI, "", |server| {
        let context = number(&server.report()["plan"]["limits"]["maxContext"]);
        generate(server, vec![7; context as usize - 10], 10);
    });
    assert!(number(&plan["limits"]["maxContext"]) >= 30_000);
    assert!(number(&plan["host"]["totalBytes"]) <= 3 << 30);
}

#[test]
fn the_cache_grows_into_the_unused_allowances_within_both_caps_and_is_filled() {
    // As in a pod, the host has what the plan came to before the measurement, and no more.
    let flags = "--device-memory 13Gi --gpu-access exclusive --max-context 4096";
    let first = run(&mut plimsoll(&format!("plan {YI} --json --gpu-type t4 --host-memory 8Gi {flags}"))).success();
    let first: Value = first.parse().unwrap();
    let flags = format!("{flags} --host-memory {}", first["host"]["totalBytes"]);
    let plan = within_the_plan(T4, YI, &flags, |server| {
        let total = number(&server.report()["kv"]["totalTokens"]);
        assert_eq!(metric(server, "kv_capacity_tokens"), total);
        // They fill it to within a block each as they end, and none has to give way.
        let count = total.div_ceil(4096);
        let prompt = (total / count / 16 * 16 - 1000) as usize;
        let request = |token| json!({"prompt": vec![token; prompt], "max_tokens": 1000, "ignore_eos": true});
        thread::scope(|scope| {
            signal(server.worker(), Signal::STOP);
            (0..count).for_each(|token| _ = scope.spawn(move || server.answer(COMPLETIONS, &request(token))));
            server.await_report("all of them wait", |report| report["requests"]["waiting"] == count);
            signal(server.worker(), Signal::CONT);
            let planned = number(&first["limits"]["kvTokens"]);
            server.await_report("they pass the plan", |report| number(&report["kv"]["usedTokens"]) > planned);
        });
        assert_eq!(metric(server, "preemptions_total"), 0);
    });
    assert_eq!(
        (&plan["measured"]["plannedKvTokens"], &plan["host"]["totalBytes"]),
        (&first["limits"]["kvTokens"], &first["host"]["totalBytes"])
    );
    // Less than a block of 1 MiB is left, beside the margin.
    assert!((13 << 30) - number(&plan["device"]["totalBytes"]) <= 1 << 20, "{plan}");
}

#[test]
fn a_cache_that_was_given_does_not_grow() {
    assert_eq!(within_the_plan(T4, YI, "--kv-tokens 9000", |_| {})["limits"]["kvTokens"], 9000);
}

#[test]
fn yi_6b_200k_on_a_t4_refuses_its_full_context_before_loading_and_names_one_that_it_serves() {
    let gpu = Gpu::new(&format!("{T4} --skip-arithmetic"));
    let refused = run(&mut gpu.command(&root().join(YI), "--random-weights --max-context 200000"));
    refused.assert_refused(3, "It fits with --max-context ");
    assert!(!refused.stderr.contains("allocating"), "{}", refused.stderr);

    let advice = refused.stderr.split_once("It fits with ").unwrap().1.split_once(',').unwrap().0;
    assert!(number(&within_the_plan(T4, YI, advice, |_| {})["limits"]["maxContext"]) >= 30_000);
}
