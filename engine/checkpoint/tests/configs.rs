//! Configs as the families' own repositories have them, and parts of tensors.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

use plimsoll_checkpoint::{Tensor, Weights, eos_tokens, read_model};
use plimsoll_model::{Attend, Model, Projection, Role};
use plimsoll_packed::PANEL;
use plimsoll_plan::{Dtype, Tokens};
use serde_json::{Value, json};

const NONE: usize = Attend::NO_WINDOW.0;

fn folder(model_type: &str, more: Value) -> tempfile::TempDir {
    let mut config = json!({
        "model_type": model_type, "num_hidden_layers": 3, "hidden_size": 2048, "intermediate_size": 576,
        "num_attention_heads": 32, "vocab_size": 100,
    });
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [9, 2]}"#).unwrap();
    folder
}

fn read(model_type: &str, more: Value) -> Model {
    read_model(folder(model_type, more).path()).unwrap()
}

#[test]
fn each_family_has_its_own_defaults() {
    let heads = ["llama", "mistral", "qwen2", "qwen3"].map(|name| read(name, json!({})).program().cache.heads[0]);
    assert_eq!(heads.map(|shape| (shape.kv_heads, shape.head_dim)), [(32, 64), (8, 64), (32, 64), (32, 128)]);
    assert_eq!(read("mistral", json!({"head_dim": null, "torch_dtype": "float16"})).dtype, Dtype::F16);
    assert_eq!(read("qwen2", json!({"dtype": "bfloat16", "torch_dtype": "float16"})).dtype, Dtype::Bf16);
    assert_eq!(eos_tokens(folder("llama", json!({"eos_token_id": [2, 7, 100]})).path(), 100).unwrap(), [2, 7, 9]);
}

#[test]
fn a_whole_number_may_have_a_point() {
    let [plain, pointed] = [json!(64), json!(64.0)].map(|number| {
        read("mistral", json!({"max_position_embeddings": number, "sliding_window": number, "eos_token_id": [number]}))
    });
    assert_eq!((plain.max_positions, &plain), (Tokens(64), &pointed));
}

#[test]
fn a_window_applies_where_transformers_applies_it() {
    let types = json!(["sliding_attention", "full_attention", "sliding_attention"]);
    for (model_type, more, windows) in [
        ("llama", json!({"sliding_window": 8}), [NONE; 3]),
        ("mistral", json!({}), [4096; 3]),
        ("mistral", json!({"sliding_window": null}), [NONE; 3]),
        ("mistral", json!({"sliding_window": 1u64 << 62}), [NONE; 3]),
        ("mistral", json!({"sliding_window": 8, "use_sliding_window": false}), [8; 3]),
        ("qwen2", json!({"sliding_window": 8, "max_window_layers": 1}), [NONE; 3]),
        ("qwen2", json!({"sliding_window": 8, "max_window_layers": 0, "use_sliding_window": null}), [NONE; 3]),
        ("qwen2", json!({"sliding_window": 8, "max_window_layers": 1, "use_sliding_window": true}), [NONE, 8, 8]),
        ("qwen3", json!({"sliding_window": 8, "layer_types": types, "use_sliding_window": true}), [8, NONE, 8]),
    ] {
        let got: Vec<_> = read(model_type, more.clone()).program().attends().map(|it| it.window).collect();
        assert_eq!(got, windows.map(Tokens), "{model_type} {more}");
    }
}

#[test]
fn yarn_lengthens_the_context_once() {
    let scaling = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768});
    for given in [32_768, 40_960, 131_072] {
        let config = read("qwen3", json!({"rope_scaling": scaling, "max_position_embeddings": given}));
        assert_eq!((config.max_positions, config.ropes[0].gain), (Tokens(131_072), 1.138_629_4));
    }
}

#[test]
fn attn_factor_multiplies_the_gain_unless_that_is_given() {
    let mut scaling = json!({"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.878_248_856_286_941_9});
    assert!((read("qwen3", json!({"rope_scaling": scaling})).ropes[0].gain - 1.0).abs() < 1e-6);
    scaling["attention_factor"] = json!(1.5);
    assert_eq!(read("qwen3", json!({"rope_scaling": scaling})).ropes[0].gain, 1.5);
}

#[test]
fn the_context_ends_where_dual_chunk_attention_would_start() {
    for (chunks, longest) in [
        (json!({"chunk_size": 300_000, "original_max_position_embeddings": 262_144}), 262_144),
        (json!({"chunk_size": 131_072}), 131_072),
        (json!({}), 1_010_000),
    ] {
        let config =
            read("qwen2", json!({"dual_chunk_attention_config": chunks, "max_position_embeddings": 1_010_000}));
        assert_eq!(config.max_positions, Tokens(longest));
    }
}

#[test]
fn what_is_read_unquantised_may_be_listed_as_left_out() {
    let plain = json!(["model.embed_tokens", "re:.*lm_head.*", "model.layers.0.input_layernorm"]);
    let groups = json!({"group_0": {"weights": {"group_size": 64}}});
    for quantization in [
        json!({"quant_method": "awq", "group_size": 64, "modules_to_not_convert": plain}),
        json!({"quant_method": "compressed-tensors", "config_groups": groups, "ignore": plain}),
    ] {
        assert_eq!(read("llama", json!({"quantization_config": quantization})).int4_group, Some(64));
    }
}

#[test]
fn the_group_in_memory_divides_the_stored_one_and_every_width() {
    for (stored, intermediate, kept) in [(128, 512, 128), (128, 576, 64), (1024, 512, 128), (-1, 96, 32), (96, 384, 32)]
    {
        let quantization = json!({"quant_method": "gptq", "bits": 4, "group_size": stored});
        let config = read("llama", json!({"quantization_config": quantization, "intermediate_size": intermediate}));
        assert_eq!(config.int4_group, Some(kept));
    }
}

/// The bits of each value, with a row for each output.
fn contents(weights: &Weights, tensor: &Tensor) -> Vec<Vec<[u8; 4]>> {
    if !tensor.format.is_quantized() {
        let size = tensor.dtype.size().as_usize();
        let mut bytes = vec![0; tensor.rows * tensor.width * size];
        weights.read(tensor, 0, &mut bytes).unwrap();
        let value = |bytes: &[u8]| std::array::from_fn(|index| bytes[index % size]);
        return bytes.chunks(tensor.width * size).map(|row| row.chunks(size).map(value).collect()).collect();
    }
    let stride = tensor.format.words(tensor.pitch);
    let mut panels = vec![[0; PANEL]; tensor.rows / PANEL * stride];
    for tile in tensor.tiles() {
        let start = tile.outputs.start / PANEL * stride + tensor.vectors(&tile.inputs).start;
        weights.read_tile(tensor, &tile, &mut panels[start..], stride).unwrap();
    }
    let value = |row: usize, input| {
        tensor.format.weight(&panels[row / PANEL * stride..], tensor.pitch, row % PANEL, input).to_le_bytes()
    };
    (0..tensor.rows).map(|row| (0..tensor.width).map(|input| value(row, input)).collect()).collect()
}

#[test]
fn a_part_of_a_tensor_has_the_values_of_the_whole_there() {
    let floats =
        ["gpt-oss", "gpt-oss-mxfp4", "minimax-m2-fp8", "deepseek-v3-fp8", "compressed-floats", "modelopt-mixed"];
    for name in ["qwen2-yarn", "awq", "gptq", "compressed-by-group", "compressed-by-channel"].into_iter().chain(floats)
    {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny").join(name);
        let (config, stored) = plimsoll_checkpoint::open(&folder, &Default::default()).unwrap();
        for weights in [stored, Weights::random(&config)] {
            for tensor in weights.tensors() {
                let last_half = |all: usize, unit: usize| all / unit / 2 * unit..all;
                let rows = last_half(tensor.rows, if tensor.format.is_quantized() { PANEL } else { 1 });
                let columns = last_half(tensor.width, tensor.format.cut_unit());
                let whole = contents(&weights, tensor);
                let expected: Vec<_> = whole[rows.clone()].iter().map(|row| &row[columns.clone()]).collect();
                assert!(contents(&weights, &tensor.part(rows, columns)) == expected, "{name}: {}", tensor.name);
            }
        }
    }
}

#[test]
fn pythons_infinity_and_nan_are_read_and_stay_text_within_strings() {
    let folder = folder("llama", json!({"a": 1, "hidden_act": "NaN"}));
    let file = folder.path().join("config.json");
    let text = fs::read_to_string(&file).unwrap().replace(r#""a":1"#, r#""a": [Infinity, -Infinity, NaN]"#);
    fs::write(&file, &text).unwrap();
    assert!(read_model(folder.path()).unwrap_err().message.contains(r#""NaN""#));
    fs::write(&file, text.replace(r#""NaN""#, r#""silu""#)).unwrap();
    assert_eq!(read_model(folder.path()).unwrap(), read("llama", json!({})));
}

#[test]
fn hf_quant_config_declares_the_formats_where_config_json_does_not() {
    let folder = folder("llama", json!({"dtype": "bfloat16"}));
    let plain = read_model(folder.path()).unwrap().program().stored_size();
    let declared = json!({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}});
    fs::write(folder.path().join("hf_quant_config.json"), declared.to_string()).unwrap();
    let model = read_model(folder.path()).unwrap();
    assert!(!model.is_weight_only && (0.5..0.51).contains(&(model.program().stored_size().0 as f64 / plain.0 as f64)));
}

#[test]
fn fp8_weights_with_no_quantised_activations_are_weight_only() {
    let fp8 = json!({"type": "float", "num_bits": 8});
    let is_weight_only = |activations: &Value| {
        let groups = json!({"group_0": {"weights": fp8, "input_activations": activations}});
        read("llama", json!({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}))
            .is_weight_only
    };
    assert_eq!([&Value::Null, &fp8].map(is_weight_only), [true, false]);
}

#[test]
fn a_shared_expert_and_attention_may_be_left_out_as_each_tool_says_it() {
    let fp8 = json!({"group_0": {"weights": {"type": "float", "num_bits": 8}}});
    let children = ["re:.*shared_expert.*", "re:.*attn.*", "model.layers.0.mlp"];
    for quantization in [
        json!({"quant_method": "gptq", "dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}}),
        json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*.mlp.shared_expert*", "*_attn*"]}),
        // A parent says nothing of its children.
        json!({"quant_method": "compressed-tensors", "config_groups": fp8, "ignore": children}),
    ] {
        let model = read("qwen3_5_moe_text", json!({"num_hidden_layers": 4, "quantization_config": quantization}));
        let params = model.program().params;
        let quantized = params.iter().filter(|it| it.format.is_quantized()).map(|it| (it.kind.role, it.copies));
        assert!(quantized.eq([Projection::ExpertGateUp, Projection::ExpertDown].map(|it| (Role::Matrix(it), 4))));
        assert_eq!(model.config.model().unwrap().program().params, params);
    }
}
