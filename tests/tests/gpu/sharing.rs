//! Several GPUs compute what one does. `scripts/gpu-check` runs these on real cards.

use plimsoll_cuda::Probed;
use plimsoll_tests::adapters::{self, MIXED, mixed_cases};
use plimsoll_tests::gpu::{Gpu, is_real};
use plimsoll_tests::metrics::metric;
use plimsoll_tests::models::*;
use plimsoll_tests::reference::{Case, Tolerance, assert_agrees, assert_scores_agree, cases};
use plimsoll_tests::retrieval::{Recorded, pooler};
use plimsoll_tests::server::Server;
use plimsoll_tests::skip;
use serde_json::json;

/// Sums in another order differ in their last bits, and now and then that moves an activation's rounding to 16 bits.
/// On a real card the algorithm of a matmul changes with its shape too.
fn rounding() -> Tolerance {
    let (mean, worst) = if is_real() { (0.01, 0.1) } else { (0.005, 0.04) };
    Tolerance { mean, worst, ..Tolerance::NONE }
}

/// The log probabilities of each case's prompt.
fn logprobs(server: &Server, cases: &[Case]) -> Vec<f64> {
    let score = |case: &Case| {
        let request = json!({"prompt": case.prompt_ids, "echo": true, "logprobs": 1, "max_tokens": 0});
        let scores = server.complete(&request)["logprobs"]["token_logprobs"].take();
        scores.as_array().unwrap()[1..].iter().map(|score| score.as_f64().unwrap()).collect::<Vec<_>>()
    };
    cases.iter().flat_map(score).collect()
}

fn assert_same_on(name: &str, counts: &[usize]) {
    // That one gets f16. In bf16, even transformers is 0.5 off on its worst token.
    let architecture = if name == QWEN3_NEXT { "sm_75" } else { "sm_90" };
    let (model, cases) = (tiny(name), cases(&tiny(name).with_extension("json")));
    let on = |gpus: usize| {
        let gpu = Gpu::new(&format!("--gpus {gpus} --arch {architecture}"));
        let server = gpu.serve(&model, &format!("--gpus {gpus} --max-sequences 4 --max-step-tokens 100"));
        let scores = logprobs(&server, &cases);
        if Some(&gpus) == counts.last() || is_real() {
            // This decodes too, from the graphs.
            assert_agrees(&server, &cases, Tolerance::CUDA.for_routing_of(name));
            let late = json!({"prompt": vec![255; 34], "max_tokens": 9, "top_p": 0.9, "repetition_penalty": 1.2,
                "logit_bias": {"255": 100}, "return_token_ids": true});
            assert_eq!(server.complete(&late)["token_ids"], json!(vec![255; 9]));
            let has_state = server.report()["plan"]["limits"]["stateSlots"] != 0;
            assert!(has_state || metric(&server, "draft_tokens_accepted_total") >= 7, "one step checks a whole draft");
        }
        scores
    };
    let alone = on(1);
    for &gpus in counts {
        if is_real() && Probed::find_several(gpus).is_err() {
            return skip(&format!("there are not {gpus} cards of one architecture"));
        }
        let errors: Vec<f64> = on(gpus).iter().zip(&alone).map(|(shared, alone)| (shared - alone).abs()).collect();
        let (mean, worst, agrees) = rounding().for_routing_of(name).judge(&errors);
        println!("{name} on {gpus} GPUs and on 1: {} differ by {mean:.6} in the mean, {worst:.5} at most", alone.len());
        assert!(errors.len() == alone.len() && agrees);
    }
}

#[test]
fn a_model_with_one_kv_head_is_the_same_on_1_2_and_4_gpus() {
    assert_same_on(LLAMA3_ROPE, &[2, 4]);
}

#[test]
fn biases_head_norms_and_a_tied_head_are_the_same_on_up_to_8_gpus() {
    assert_same_on(QWEN2, &[8]);
    assert_same_on(QWEN3, &[2]);
}

#[test]
fn experts_norms_of_updates_and_fused_tensors_are_the_same_on_several_gpus() {
    [QWEN3_MOE, GRANITE_MOE, MIXTRAL_AWQ, GEMMA3, PHI4].into_iter().for_each(|name| assert_same_on(name, &[2]));
}

#[test]
fn weights_in_4_bits_are_the_same_on_1_2_and_4_gpus() {
    assert_same_on(AWQ, &[2, 4]);
}

/// Each GPU rounds its own share, in groups that start where the share does, so they do not agree to the bit with one.
#[test]
fn weights_that_are_rounded_to_8_bits_on_4_gpus_agree_with_transformers() {
    if is_real() && Probed::find_several(4).is_err() {
        return skip("there are not 4 cards of one architecture");
    }
    let (gpu, cases) = (Gpu::new("--gpus 4"), cases(&tiny(QWEN3).with_extension("json")));
    let server = gpu.serve(&tiny(QWEN3), "--gpus 4 --quantize int8 --max-sequences 4 --max-step-tokens 136");
    assert_scores_agree(&server, &cases, Tolerance::INT8);
}

#[test]
fn a_large_step_is_summed_in_16_bits_and_still_agrees_with_transformers() {
    if is_real() && Probed::find_several(2).is_err() {
        return skip("there are not 2 cards of one architecture");
    }
    for (name, tolerance) in
        [(AWQ, Tolerance { mean: 0.01, worst: 0.1, margin: 0.1, ..Tolerance::NONE }), (QWEN3, Tolerance::CUDA)]
    {
        let mut cases = cases(&tiny(name).with_extension("json"));
        cases.retain(|case| case.prompt_ids.len() > 256);
        let gpu = Gpu::new("--gpus 2");
        assert_agrees(&gpu.serve(&tiny(name), "--gpus 2 --max-sequences 1 --max-step-tokens 400"), &cases, tolerance);
    }
}

#[test]
fn states_and_a_shared_expert_are_the_same_on_1_and_2_gpus() {
    for name in [QWEN3_5_MOE, QWEN3_NEXT] {
        assert_same_on(name, &[2]);
    }
}

#[test]
fn sinks_wide_heads_and_shared_caches_are_the_same_on_1_and_2_gpus() {
    [GPT_OSS_MXFP4, GEMMA4_MOE, GEMMA4_E].into_iter().for_each(|name| assert_same_on(name, &[2]));
}

#[test]
fn mamba_latent_attention_and_norms_over_all_heads_are_the_same_on_1_and_2_gpus() {
    [NEMOTRON_LATENT, MINIMAX_FP8, DEEPSEEK_FP8].into_iter().for_each(|name| assert_same_on(name, &[2]));
}

#[test]
fn adapters_and_a_reranker_agree_on_several_gpus() {
    if is_real() && Probed::find_several(4).is_err() {
        return skip("there are not 4 cards of one architecture");
    }
    let (gpu, flags) = (Gpu::new("--gpus 4 --arch sm_75"), "--max-sequences 8 --max-step-tokens 100");
    let server = gpu.serve(&tiny(MISTRAL), &format!("--gpus 4 {flags} {}", adapters::flags(&MIXED)));
    assert_agrees(&server, &mixed_cases(MISTRAL, &MIXED), Tolerance::CUDA);
    drop(server);
    let server = gpu.serve(&pooler("qwen3-cross"), &format!("--gpus 2 {flags}"));
    Recorded::of("qwen3-cross").assert_agrees(&server, None, (1.0, 0.15));
}
