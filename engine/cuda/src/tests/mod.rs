//! The tests that need a GPU.
//!
//! Each runs itself again under `scripts/with-simulated-gpu`. With `PLIMSOLL_TEST_GPU=real` it runs on the machine's
//! own card instead, and needs nothing but this binary: then give `--skip simulated --test-threads 1`.

mod checkpoint;
mod drafts;
mod kernels;
mod model;
mod simulated;

use std::process::Command;
use std::{env, thread};

use plimsoll_model::{Model, ModelShape};
use plimsoll_packed::float::Float;
use plimsoll_plan::{ComputeCapability, Dtype, Quantization, Tokens};
use serde_json::json;

use crate::compile::Formats;
use crate::self_test::reference;
use crate::{Gpu, KernelMode, Settings, Speed};

/// `real`, or within a run on the simulated GPU, its flags.
const WHICH_GPU: &str = "PLIMSOLL_TEST_GPU";

/// No size is a whole number of vectors.
const RAGGED: ModelShape = ModelShape {
    layers: 2,
    hidden: 70,
    intermediate: 45,
    heads: 6,
    kv_heads: 2,
    head_dim: 64,
    vocab: 301,
    max_positions: Tokens(1 << 20),
    tied_embeddings: false,
    dtype: Dtype::Bf16,
    qkv_bias: false,
    qk_norm: false,
    quantization_group: None,
};

const BIASED: ModelShape = ModelShape { qkv_bias: true, ..RAGGED };

/// Shapes in 4 bits. The first has more inputs than a pipeline has stages for, and more outputs than a tile holds.
const PACKED_SHAPES: [ModelShape; 2] = [
    ModelShape { hidden: 128, intermediate: 1280, quantization_group: Some(128), ..RAGGED },
    ModelShape { hidden: 96, intermediate: 288, dtype: Dtype::F16, quantization_group: Some(32), ..RAGGED },
];

/// Shapes for 8 bits. Neither is whole groups, and each has an odd number of panels in some matrix.
const INT8_SHAPES: [ModelShape; 2] =
    [ModelShape { intermediate: 590, ..RAGGED }, ModelShape { dtype: Dtype::F16, ..RAGGED }];

/// Gemma 3: heads in two parts, two rotary embeddings, GELU, and a norm of each update.
fn gemma(head_dim: usize) -> Model {
    let config = json!({
        "model_type": "gemma3_text", "num_hidden_layers": 2, "hidden_size": 70, "intermediate_size": 45,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_dim, "vocab_size": 301, "dtype": "bfloat16",
        "sliding_window": 83, "sliding_window_pattern": 2, "query_pre_attn_scalar": 400,
    });
    Model::from_config(&config).unwrap()
}

/// Qwen3.5, in one layer of each kind, with these widths of a linear attention head's keys and values.
fn qwen3_5(key_dim: usize, value_dim: usize) -> Model {
    qwen3_5_with(key_dim, value_dim, 2, 4)
}

/// The same with so many value heads to a key head, and taps in the convolution.
fn qwen3_5_with(key_dim: usize, value_dim: usize, group: usize, taps: usize) -> Model {
    let config = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 2, "hidden_size": 70, "intermediate_size": 45,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 301, "dtype": "bfloat16",
        "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2 * group,
        "linear_key_head_dim": key_dim, "linear_value_head_dim": value_dim, "linear_conv_kernel_dim": taps,
    });
    Model::from_config(&config).unwrap()
}

/// A family at the widths that its kernels have in its real models, with `changes`.
fn family(model_type: &str, changes: serde_json::Value) -> Model {
    let mut config = json!({
        "model_type": model_type, "num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 32,
        "num_attention_heads": 8, "vocab_size": 304, "dtype": "bfloat16",
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Model::from_config(&config).unwrap()
}

/// Its second layer has heads of 512, in a group of 8 where the first has 2.
fn gemma4() -> Model {
    let heads = json!({"attention_k_eq_v": true, "num_global_key_value_heads": 1, "sliding_window": 83, "final_logit_softcapping": 30, "vocab_size_per_layer_input": 304});
    family("gemma4_text", heads)
}

fn deepseek(heads: usize) -> Model {
    let experts = json!({"num_attention_heads": heads, "q_lora_rank": 64, "first_k_dense_replace": 1, "n_routed_experts": 72, "moe_intermediate_size": 32});
    family("deepseek_v3", experts)
}

fn gpt_oss() -> Model {
    family(
        "gpt_oss",
        json!({"num_key_value_heads": 1, "num_local_experts": 5, "intermediate_size": 160, "quantization_config": {"quant_method": "mxfp4"}}),
    )
}

fn nemotron() -> Model {
    let experts = json!({
        "hybrid_override_pattern": "M*E-", "n_groups": 1, "mamba_num_heads": 8, "n_routed_experts": 40, "num_experts_per_tok": 22,
        "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": 32,
    });
    family("nemotron_h", experts)
}

/// An encoder with heads of `head_dim`, every kind of pooling, and a dense layer. No other size is whole vectors.
fn bert(head_dim: usize) -> Model {
    let pooling = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"];
    let dense = json!([{"outputs": 21, "has_bias": true, "activation": "tanh"}]);
    let modules = json!({"task": "embed", "pooling": pooling, "dense": dense});
    let sizes = json!({"hidden_size": 3 * head_dim, "num_attention_heads": 3, "intermediate_size": 45, "sentence_transformers": modules});
    family("bert", sizes).for_task(None).unwrap()
}

/// Llama with every matrix in `float`. A row has more blocks than one copy of their scales, and ends within one.
fn in_floats(float: Float) -> Model {
    let weights = match float {
        Float::Fp8 => json!({"type": "float", "num_bits": 8}),
        Float::Fp8Block => json!({"type": "float", "num_bits": 8, "block_structure": [128, 128]}),
        Float::Mxfp4 | Float::Nvfp4 => json!({"type": "float", "num_bits": 4, "group_size": float.group()}),
    };
    let groups = json!({"all": {"targets": ["Linear", "lm_head"], "weights": weights, "input_activations": weights}});
    let settings = json!({"quant_method": "compressed-tensors", "config_groups": groups});
    family(
        "llama",
        json!({"intermediate_size": 608, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64, "quantization_config": settings}),
    )
}

/// Its experts' first GEMM has more inputs than one group of 128, and their second less.
fn minimax_in_fp8() -> Model {
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let experts = json!({
        "hidden_size": 256, "intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 64, "num_local_experts": 3,
        "num_experts_per_tok": 2, "quantization_config": fp8,
    });
    family("minimax_m2", experts)
}

/// `shape` with experts, whose softmax is over all of them if their `count` is odd.
fn with_experts(shape: ModelShape, count: usize, top_k: usize) -> Model {
    let mut config = json!(shape.config());
    let experts = json!({
        "model_type": "qwen3_moe", "num_experts": count, "num_experts_per_tok": top_k,
        "moe_intermediate_size": shape.intermediate, "norm_topk_prob": count.is_multiple_of(2),
    });
    config.as_object_mut().unwrap().extend(experts.as_object().unwrap().clone());
    Model::from_config(&config).unwrap()
}

const INT8: Option<Quantization> = Some(Quantization::Int8);

/// The formats that a card runs `model` in, if its cache is wanted in `cached`.
fn formats(model: &Model, cached: Dtype, on: ComputeCapability) -> Formats {
    let cached = if cached == Dtype::Fp8 { cached } else { on.format_for(cached) };
    Formats { activation: on.format_for(model.dtype), cached, quantize: None }
}

/// Shapes that between them take every path through the kernels, each with the format of its cache.
/// The first compiles to the kernels of SmolLM2-135M, the second to those of Llama-3-8B, and the last to those of the
/// tiny Qwen checkpoints with an 8-bit cache.
const SHAPES: [(ModelShape, Dtype); 4] = [
    (RAGGED, Dtype::Bf16),
    (ModelShape { hidden: 8203, intermediate: 1030, heads: 8, head_dim: 128, qk_norm: true, ..RAGGED }, Dtype::Bf16),
    (ModelShape { heads: 20, kv_heads: 1, head_dim: 48, dtype: Dtype::F16, qk_norm: true, ..BIASED }, Dtype::Bf16),
    (ModelShape { heads: 8, head_dim: 32, ..BIASED }, Dtype::Fp8),
];

/// Each with a window in its first layer: more than a tile of keys, and not whole blocks.
fn models() -> Vec<(Model, Dtype)> {
    let windowed = |(shape, cached): (ModelShape, Dtype)| {
        let mut model = Model { norm_epsilon: 1e-2, ..shape.model() };
        model.attentions_mut().take(1).for_each(|attention| attention.window = Some(Tokens(83)));
        model.ropes[0].gain = 1.25;
        (model, cached)
    };
    SHAPES.map(windowed).into_iter().chain([(gemma(256), Dtype::Bf16)]).collect()
}

fn is_real() -> bool {
    env::var(WHICH_GPU).is_ok_and(|which| which == "real")
}

/// Runs `body` on the real card, or on the newest simulated one and the oldest, which have opposite thread orders.
/// `make test-slow` adds the other orders.
fn on_every_gpu(body: impl Fn(&Gpu)) {
    let run = || body(&Gpu::open().unwrap());
    if is_real() {
        return run();
    }
    let all = ["--arch sm_90 --reverse", "--arch sm_75", "--arch sm_80", "--arch sm_75 --reverse"];
    for flags in &all[..if env::var_os("PLIMSOLL_TEST_SLOW").is_some() { all.len() } else { 2 }] {
        simulate(flags, run);
    }
}

/// The same on the newest card alone, for kernels whose code is the same on each. The tests over HTTP have the oldest.
fn on_one_gpu(body: impl Fn(&Gpu)) {
    let run = || body(&Gpu::open().unwrap());
    if is_real() { run() } else { simulate("--arch sm_90 --reverse", run) }
}

/// Runs `body` in a process of its own, on a simulated GPU with `flags`. A test may do so once for each `flags`.
fn simulate(flags: &str, body: impl FnOnce()) {
    match env::var(WHICH_GPU) {
        Ok(which) if which == flags => return body(),
        Ok(which) => return assert_ne!(which, "real", "this test needs the simulated GPU: give --skip simulated"),
        Err(_) => {}
    }
    let (test, state) = (thread::current().name().unwrap().to_owned(), tempfile::tempdir().unwrap());
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-simulated-gpu"));
    script.arg("--state").arg(state.path()).args(flags.split_whitespace()).env(WHICH_GPU, flags);
    script.arg(env::current_exe().unwrap()).args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
    let output = script.output().unwrap();
    let [printed, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && printed.contains("1 passed"), "with {flags}:\n{printed}\n{errors}");
    errors.lines().for_each(|line| println!("{flags}: {line}"));
}

fn settings() -> Settings {
    // The tests over HTTP have the same one, and need many of the same kernels.
    let kernel_cache = Settings::from_env().unwrap().kernel_cache;
    Settings {
        graphs: true,
        guard_buffers: true,
        kernels: KernelMode::Untuned,
        failed_kernels: [].into(),
        is_shared: false,
        kernel_cache,
        precompiled: None,
    }
}

#[test]
fn the_cards_speed_is_measured() {
    let measure = || {
        let gpu = Gpu::open().unwrap();
        let speed = Speed::measure(&gpu).unwrap();
        assert!(speed.bytes_per_second > 1e10 && speed.flops > 1e12, "{speed}");
        speed.to_string()
    };
    if is_real() { eprintln!("{}", measure()) } else { simulate("--skip-arithmetic", || drop(measure())) }
}
