//! LoRA adapters: the tiny ones that `tests/reference/make_adapters.py` records, and random ones for any Llama.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::models::*;
use crate::program::root;
use crate::reference::{Case, cases};

/// Three for [`MISTRAL`]: of every matrix, of ranks up to 40, and of the embedding and the head.
pub const MIXED: [&str; 3] = ["all-linear", "many-ranks", "tables"];

/// Other bases, each with an adapter. Each lays out some matrix in a way of its own.
pub const ON_OTHER_BASES: [(&str, &str); 9] = [
    (AWQ, "on-awq"),
    (PHI4, "fused"),
    (QWEN3_MOE, "experts"),
    (GEMMA3, "wrapped"),
    (QWEN3_5, "hybrid"),
    (QWEN3_NEXT, "interleaved"),
    (NEMOTRON_H, "mamba"),
    (GEMMA4_E, "per-layer"),
    (DEEPSEEK_FP8, "latent"),
];

/// The folder of one.
pub fn adapter(name: &str) -> PathBuf {
    root().join("tests/reference/adapters").join(name)
}

/// The flags that serve some under their own names.
pub fn flags(names: &[&str]) -> String {
    names.iter().map(|name| format!(" --adapter {name}={}", adapter(name).display())).collect()
}

/// Their cases, and the first of their `base` itself.
pub fn mixed_cases(base: &str, names: &[&str]) -> Vec<Case> {
    let own = cases(&tiny(base).with_extension("json")).into_iter().take(1);
    own.chain(names.iter().flat_map(|name| cases(&adapter(name).with_extension("json")))).collect()
}

/// Writes to `folder` an adapter of every matrix in the layers of the Llama in `base`. It changes answers only a little.
pub fn write_random(base: &Path, folder: &Path, rank: usize, seed: u64) {
    let config: Value = serde_json::from_slice(&fs::read(base.join("config.json")).unwrap()).unwrap();
    let [layers, hidden, inner, heads, kv_heads] =
        ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
            .map(|key| config[key].as_u64().unwrap() as usize);
    let head = config["head_dim"].as_u64().map_or(hidden / heads, |it| it as usize);
    let matrices = [
        ("self_attn.q", heads * head, hidden),
        ("self_attn.k", kv_heads * head, hidden),
        ("self_attn.v", kv_heads * head, hidden),
        ("self_attn.o", hidden, heads * head),
        ("mlp.gate", inner, hidden),
        ("mlp.up", inner, hidden),
        ("mlp.down", hidden, inner),
    ];
    let (mut random, mut header, mut data) = (fastrand::Rng::with_seed(seed), Map::new(), Vec::new());
    for (layer, (module, outputs, inputs)) in (0..layers).flat_map(|layer| matrices.map(|it| (layer, it))) {
        for (half, shape) in [("A", [rank, inputs]), ("B", [outputs, rank])] {
            let start = data.len();
            // The upper half of an `f32` is a `bf16`.
            let values = (0..shape[0] * shape[1]).map(|_| (((random.f32() - 0.5) / 32.0).to_bits() >> 16) as u16);
            data.extend(values.flat_map(u16::to_le_bytes));
            let name = format!("base_model.model.model.layers.{layer}.{module}_proj.lora_{half}.weight");
            header.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, data.len()]}));
        }
    }
    let header = Value::from(header).to_string();
    fs::create_dir_all(folder).unwrap();
    fs::write(
        folder.join("adapter_model.safetensors"),
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat(),
    )
    .unwrap();
    fs::write(
        folder.join("adapter_config.json"),
        json!({"peft_type": "LORA", "r": rank, "lora_alpha": rank}).to_string(),
    )
    .unwrap();
}
