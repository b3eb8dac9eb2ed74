//! The engine computes what transformers does.

use plimsoll_tests::models::*;
use plimsoll_tests::program::root;
use plimsoll_tests::reference::{
    Tolerance, assert_agrees, assert_consistent_however_it_is_computed, assert_scores_agree, cases, score_errors,
};
use plimsoll_tests::server::{Server, peak_memory};

#[test]
fn smollm2_agrees_with_transformers() {
    let cases = cases(&root().join("tests/reference/smollm2-135m-instruct.json"));
    assert_agrees(&Server::serve(smollm2(), ""), &cases, Tolerance::CPU);
}

#[test]
fn checkpoints_of_other_sizes_and_formats_agree_too() {
    for name in [RAGGED, TIED, LLAMA3_ROPE, WIDE_HEADS] {
        let cases = cases(&tiny(name).with_extension("json"));
        assert_agrees(&Server::serve(&tiny(name), ""), &cases, Tolerance::CPU);
        assert_agrees(
            &Server::serve(&tiny(name), "--max-step-tokens 7 --threads 3 --kv-dtype f32"),
            &cases,
            Tolerance::CPU,
        );
        assert_agrees(
            &Server::serve(&tiny(name), "--kv-dtype bf16"),
            &cases,
            Tolerance { mean: 0.06, ..Tolerance::CPU },
        );
    }
}

#[test]
fn each_family_and_each_format_agrees() {
    for name in FAMILIES {
        print!("{name}: ");
        // With nothing rounded to 16 bits, there is nothing to hide a wrong detail in.
        let server = Server::serve(&tiny(name), "--max-step-tokens 70 --threads 2 --kv-dtype f32");
        let exact = Tolerance { mean: 1e-4, worst: 1e-3, margin: 1e-3, ..Tolerance::NONE };
        let cases = cases(&tiny(name).with_extension("json"));
        assert_agrees(&server, &cases, exact);
        assert_scores_agree(&Server::serve(&tiny(name), ""), &cases, Tolerance::CPU.for_routing_of(name));
    }
}

#[test]
fn windows_experts_and_states_give_the_same_bits_from_the_cache_with_drafts_after_preemption_and_across_a_kill() {
    for name in
        [GEMMA3, MISTRAL, QWEN3_MOE, QWEN3_5_MOE, GPT_OSS_MXFP4, GEMMA4_E, NEMOTRON_H, MINIMAX_FP8, DEEPSEEK_FP8]
    {
        println!("{name}");
        let server = Server::serve(&tiny(name), "--max-step-tokens 24 --kv-tokens 512");
        assert_consistent_however_it_is_computed(&server, Tolerance::NONE);
    }
}

#[test]
#[ignore = "downloads 2.5 GiB: run make test-granite"]
fn granite_moe_agrees_with_transformers() {
    let cases = cases(&root().join("tests/reference/granite-3.1-1b-a400m-instruct.json"));
    let model = pulled(plimsoll_tests::models::REAL_GRANITE_MOE);
    // Its template has today's date, so only the recorded tokens can be compared.
    let exact = Tolerance { mean: 1e-4, worst: 1e-2, margin: 1e-2, ..Tolerance::NONE };
    assert_scores_agree(&Server::serve(&model, "--max-context 4096 --kv-dtype f32"), &cases, exact);
    // Rounding sends a token to another expert now and then, which one short case cannot average out.
    let (mean, worst) = score_errors(&Server::serve(&model, "--max-context 4096"), &cases, Tolerance::CPU.margin);
    println!("by default: mean error {mean:.5}, worst {worst:.4}");
    assert!(mean <= 0.02);
}

#[test]
fn smollm2_in_awq_agrees_with_transformers_on_the_dequantised_weights() {
    let (model, mut cases) = (smollm2_in_awq(), cases(&root().join("tests/reference/smollm2-135m-instruct-awq.json")));
    // The long case is there for attention, which is the same in 16 bits.
    cases.retain(|case| case.prompt_ids.len() < 100);
    let server = Server::serve(model.path(), "");
    assert_agrees(&server, &cases, Tolerance::CPU);
    // The embedding table takes 54 MiB, and in 16 bits the layers would take 203 more.
    assert!(server.report()["plan"]["host"]["items"]["weights"].as_u64().unwrap() < 112 << 20);
}

#[test]
fn weights_in_int8_cost_smollm2_little_and_are_never_held_in_16_bits() {
    let cases = cases(&root().join("tests/reference/smollm2-135m-instruct.json"));
    let server = Server::serve(smollm2(), "--quantize int8 --kv-tokens 2048");
    assert_scores_agree(&server, &cases, Tolerance::INT8);

    let host = server.report()["plan"]["host"].take();
    let [total, sidecar, weights] =
        [&host["totalBytes"], &host["items"]["sidecar"], &host["items"]["weights"]].map(|it| it.as_u64().unwrap());
    let (peak, planned) = (peak_memory(server.worker()), total - sidecar);
    println!("the worker's peak is {peak} bytes, of {planned} planned");
    // In 16 bits the weights alone take 256 MiB.
    assert!(weights < 137 << 20 && peak <= planned.min(256 << 20));
}

#[test]
fn weights_in_int8_need_not_be_whole_groups_or_panels() {
    for name in [RAGGED, TIED, QWEN3_MOE, GRANITE_MOE, QWEN3_5] {
        print!("{name}: ");
        let server = Server::serve(&tiny(name), "--quantize int8 --threads 3");
        // transformers is as far from itself when it rounds that one's weights.
        let tolerance = if name == QWEN3_5 {
            Tolerance { mean: 0.12, worst: 0.8, margin: 0.8, ..Tolerance::NONE }
        } else {
            Tolerance::INT8
        };
        assert_agrees(&server, &cases(&tiny(name).with_extension("json")), tolerance);
    }
}

#[test]
fn an_8_bit_cache_costs_smollm2_little() {
    let cases = cases(&root().join("tests/reference/smollm2-135m-instruct.json"));
    assert_scores_agree(&Server::serve(smollm2(), "--kv-dtype fp8"), &cases, Tolerance::FP8);
}
