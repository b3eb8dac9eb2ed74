//! The checkpoints that tests serve.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::program::{plimsoll, root, run};

/// The real model.
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Its larger sibling, for benchmarks.
pub const SMOLLM2_LARGE: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
/// A real mixture of experts.
pub const REAL_GRANITE_MOE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
/// A tiny one in f32 shards, with a SentencePiece-style tokenizer.
pub const RAGGED: &str = "ragged-f32-sharded";
/// A tiny one in one f16 file, with a byte-level tokenizer.
pub const TIED: &str = "one-kv-head-f16-tied";
/// A tiny one in bf16, with heads of 64.
pub const LLAMA3_ROPE: &str = "llama3-rope-bf16";
/// A tiny one in f16, with heads of 128.
pub const WIDE_HEADS: &str = "wide-heads-f16";
/// A tiny Mistral with a window. It and those below have 8 heads of 32 and 2 KV heads, which 2, 4 or 8 GPUs can share.
pub const MISTRAL: &str = "mistral-window";
/// A tiny Qwen2, with biases, YaRN, and a window in its second layer.
pub const QWEN2: &str = "qwen2-yarn";
/// A tiny Qwen3, with norms on its heads. Its config says that it is tied, but it has an output head of its own.
pub const QWEN3: &str = "qwen3-own-head";
/// A tiny Llama in AWQ, in groups of 32.
pub const AWQ: &str = "awq";
/// A tiny Qwen2 in GPTQ, in groups of 64.
pub const GPTQ: &str = "gptq";
/// A tiny Qwen3 in compressed-tensors, with zero points.
pub const COMPRESSED_BY_GROUP: &str = "compressed-by-group";
/// A tiny Llama in compressed-tensors, with one scale for each output and no zero points.
pub const COMPRESSED_BY_CHANNEL: &str = "compressed-by-channel";
/// A tiny Qwen3 with experts in its first and last layers.
pub const QWEN3_MOE: &str = "qwen3-moe";
/// A tiny Granite whose experts are stacked in one tensor.
pub const GRANITE_MOE: &str = "granite-moe";
/// A tiny Mixtral in AWQ.
pub const MIXTRAL_AWQ: &str = "mixtral-awq";
/// A tiny Gemma 3, with its vision tower beside it.
pub const GEMMA3: &str = "gemma3-with-vision";
/// A tiny Phi-4-mini, with fused tensors and a rotary embedding over part of each of its 4 heads.
pub const PHI4: &str = "phi4-mini";
/// A tiny Qwen3.5, with its vision tower beside it. Two GPUs can share it and those below.
pub const QWEN3_5: &str = "qwen3_5";
/// A tiny Qwen3.5 with stacked experts and a shared one, whose last layer keeps a state.
pub const QWEN3_5_MOE: &str = "qwen3_5-moe";
/// A tiny Qwen3-Next, whose projections are in the order of their key heads, with a shared expert of its own width.
pub const QWEN3_NEXT: &str = "qwen3-next";
/// A tiny gpt-oss, with its experts in MXFP4.
pub const GPT_OSS_MXFP4: &str = "gpt-oss-mxfp4";
/// A tiny Gemma 4 with experts beside its MLP, and keys that are also its values.
pub const GEMMA4_MOE: &str = "gemma4-moe";
/// A tiny Gemma 4 with per-layer inputs, whose last two layers cache nothing.
pub const GEMMA4_E: &str = "gemma4-e";
/// A tiny Nemotron-H with a layer of each kind.
pub const NEMOTRON_H: &str = "nemotron-h";
/// A tiny Nemotron-H whose experts are narrower than its residual stream.
pub const NEMOTRON_LATENT: &str = "nemotron-latent";
/// A tiny MiniMax-M2 in blocks of FP8.
pub const MINIMAX_FP8: &str = "minimax-m2-fp8";
/// A tiny DeepSeek-V3 in blocks of FP8.
pub const DEEPSEEK_FP8: &str = "deepseek-v3-fp8";
/// A tiny Qwen3 from modelopt. Its head and one layer's experts are in NVFP4, and the other's in FP8.
pub const MODELOPT: &str = "modelopt-mixed";
/// Each family, and each format.
pub const FAMILIES: [&str; 30] = [
    MISTRAL,
    QWEN2,
    QWEN3,
    AWQ,
    GPTQ,
    COMPRESSED_BY_GROUP,
    COMPRESSED_BY_CHANNEL,
    QWEN3_MOE,
    "qwen3-moe-gptq",
    "qwen3-vl",
    MIXTRAL_AWQ,
    "granite",
    GRANITE_MOE,
    GEMMA3,
    "gemma3-wide-heads",
    PHI4,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_NEXT,
    "gpt-oss",
    GPT_OSS_MXFP4,
    GEMMA4_MOE,
    GEMMA4_E,
    "gemma4-unified",
    NEMOTRON_H,
    NEMOTRON_LATENT,
    MINIMAX_FP8,
    DEEPSEEK_FP8,
    "compressed-floats",
    MODELOPT,
];
/// A folder with only the config of Llama-3-8B.
pub const LLAMA_8B: &str = "tests/models/llama-3-8b-instruct";

/// The real model's folder, downloaded if need be.
pub fn smollm2() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| pulled(SMOLLM2));
    &FOLDER
}

/// The folder of a model on the hub, downloaded if need be.
pub fn pulled(id: &str) -> PathBuf {
    run(plimsoll("pull").arg(id)).success().trim().into()
}

/// The real model, quantised into the AWQ format.
pub fn smollm2_in_awq() -> TempDir {
    quantized_to_awq(smollm2())
}

/// The same for any Llama that has one file of weights.
pub fn quantized_to_awq(model: &Path) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    plimsoll_quantize::to_awq(model, folder.path()).unwrap();
    folder
}

/// The folder of a tiny random checkpoint.
pub fn tiny(name: &str) -> PathBuf {
    root().join("tests/reference/tiny").join(name)
}

/// A copy of a tiny checkpoint, to spoil or to alter.
pub fn copy_of(name: &str) -> TempDir {
    copy_of_folder(&tiny(name))
}

/// The same for any folder.
pub fn copy_of_folder(folder: &Path) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    run(Command::new("cp").arg("--recursive").arg(folder.join(".")).arg(copy.path())).success();
    copy
}

/// The `config.json` of a folder, which is named from the checkout's root.
pub fn config_of(folder: &str) -> Value {
    serde_json::from_slice(&fs::read(root().join(folder).join("config.json")).unwrap()).unwrap()
}

/// A plain Llama in bf16 that the simulated GPU serves quickly, for work that a real card does at full size.
pub fn small_config() -> Value {
    let changes = json!({"dtype": "bfloat16", "vocab_size": 400, "max_position_embeddings": 8192});
    let mut config = merged(config_of("tests/reference/tiny/awq"), &changes);
    config.as_object_mut().unwrap().remove("quantization_config");
    config
}

/// `config` as an AWQ checkpoint of it has it.
pub fn in_awq(config: Value) -> Value {
    let group = if config["hidden_size"].as_u64().unwrap().is_multiple_of(128) { 128 } else { 32 };
    let awq = json!({"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": true, "version": "gemm"});
    merged(config, &json!({"dtype": "float16", "torch_dtype": "float16", "quantization_config": awq}))
}

/// A folder that holds only `config`.
pub fn folder_with(config: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// Sets the fields of `changes` in a JSON file.
pub fn patch(file: &Path, changes: &Value) {
    let json = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    fs::write(file, merged(json, changes).to_string()).unwrap();
}

/// `object`, with the fields of `changes` set.
pub fn merged(mut object: Value, changes: &Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

/// A copy of [`TIED`] with a context of `tokens`.
pub fn with_context(tokens: usize) -> TempDir {
    let model = copy_of(TIED);
    patch(&model.path().join("config.json"), &json!({"max_position_embeddings": tokens}));
    model
}
