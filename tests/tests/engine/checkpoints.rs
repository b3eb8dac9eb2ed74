//! Folders as they really come, and as they go wrong.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use plimsoll_tests::hub::StandInHub;
use plimsoll_tests::models::*;
use plimsoll_tests::program::{plimsoll, run};
use plimsoll_tests::reference::{Tolerance, assert_agrees, cases};
use plimsoll_tests::server::Server;
use serde_json::{Value, json};

fn assert_still_agrees(name: &str, alter: impl FnOnce(&Path)) {
    let model = copy_of(name);
    alter(model.path());
    assert_agrees(&Server::serve(model.path(), ""), &cases(&tiny(name).with_extension("json")), Tolerance::CPU);
}

#[track_caller]
fn assert_refused(name: &str, spoil: impl FnOnce(&Path), words: &str) {
    let model = copy_of(name);
    spoil(model.path());
    run(plimsoll("serve --port 0 --admin-port 0").arg(model.path())).assert_refused(2, words);
    let inspection = run(plimsoll("inspect").arg(model.path())).stdout.parse::<Value>().unwrap();
    let failure = inspection.get("failed").unwrap_or(&inspection["found"]["flaw"]);
    assert!(failure["message"].as_str().unwrap().contains(words), "{inspection}");
}

fn config_of(folder: &Path) -> Value {
    run(plimsoll("inspect").arg(folder)).success().parse::<Value>().unwrap()["found"]["config"].take()
}

#[test]
fn files_saved_on_windows_mean_the_same() {
    let utf8 = |text: String| text.into_bytes();
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for encode in [utf8, utf16] {
        assert_still_agrees(RAGGED, |folder| {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                if path.extension().unwrap() != "safetensors" {
                    let text = fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
                    fs::write(path, encode(format!("\u{feff}{text}\r\n"))).unwrap();
                }
            }
        });
    }
}

#[test]
fn an_older_layout_means_the_same() {
    assert_still_agrees(LLAMA3_ROPE, |folder| {
        let config: Value = fs::read_to_string(folder.join("config.json")).unwrap().parse().unwrap();
        let mut scaling = config["rope_parameters"].clone();
        let theta = scaling["rope_theta"].take();
        let older = json!({"rope_parameters": null, "rope_scaling": scaling, "rope_theta": theta, "eos_token_id": [2]});
        patch(&folder.join("config.json"), &older);

        let template = fs::read_to_string(folder.join("chat_template.jinja")).unwrap();
        fs::remove_file(folder.join("chat_template.jinja")).unwrap();
        let templates = json!([{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}]);
        patch(
            &folder.join("tokenizer_config.json"),
            &json!({"chat_template": templates, "bos_token": {"content": "<s>"}}),
        );

        let truncation = json!({"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0});
        patch(&folder.join("tokenizer.json"), &json!({"truncation": truncation}));
    });
}

/// Edits the header of a safetensors file.
fn edit_header(file: &Path, edit: impl FnOnce(String) -> String) {
    let bytes = fs::read(file).unwrap();
    let (header, data) = bytes[8..].split_at(u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize);
    let header = edit(String::from_utf8(header.into()).unwrap());
    fs::write(file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()).unwrap();
}

#[test]
fn a_tied_table_may_have_either_name_or_both() {
    for (name, other) in [("model.embed_tokens.", "lm_head."), ("\"model.", "\"")] {
        assert_still_agrees(TIED, |folder| {
            edit_header(&folder.join("model.safetensors"), |header| header.replace(name, other))
        });
    }
    let tie = |folder: &Path| patch(&folder.join("config.json"), &json!({"tie_word_embeddings": true}));
    assert_still_agrees(LLAMA3_ROPE, tie);

    let model = copy_of(LLAMA3_ROPE);
    tie(model.path());
    assert_eq!(config_of(model.path())["tie_word_embeddings"], false);
    // The two tables come first in the file.
    let (file, table) = (model.path().join("model.safetensors"), 270 * 64 * 2);
    let mut bytes = fs::read(&file).unwrap();
    let start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    bytes.copy_within(start..start + table, start + table);
    fs::write(file, bytes).unwrap();
    assert_eq!(config_of(model.path())["tie_word_embeddings"], true);
    Server::serve(model.path(), "").complete(&json!({"prompt": "a"}));
}

#[test]
fn damaged_files_are_named() {
    let weights = |folder: &Path| folder.join("model.safetensors");
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
    assert_refused(TIED, |folder| fs::write(weights(folder), pointer).unwrap(), "Git LFS pointer");
    assert_refused(TIED, |folder| fs::write(folder.join("tokenizer.json"), pointer).unwrap(), "Git LFS pointer");
    assert_refused(TIED, |folder| fs::write(weights(folder), "<!DOCTYPE html>").unwrap(), "not a safetensors file");
    for length in [0, 100, 50_000] {
        let cut =
            |folder: &Path| fs::File::options().write(true).open(weights(folder)).unwrap().set_len(length).unwrap();
        assert_refused(TIED, cut, &format!("cut off at {length}"));
    }
    assert_refused(TIED, |folder| fs::rename(weights(folder), folder.join("model.gguf")).unwrap(), "GGUF");
    let only_gguf = |folder: &Path| {
        fs::rename(weights(folder), folder.join("model.Q4_K_M.gguf")).unwrap();
        fs::remove_file(folder.join("config.json")).unwrap();
    };
    assert_refused(TIED, only_gguf, "GGUF");
    for file in ["config.json", "generation_config.json", "model.safetensors"] {
        let dangle = |folder: &Path| {
            fs::remove_file(folder.join(file)).unwrap();
            std::os::unix::fs::symlink("../../blobs/0", folder.join(file)).unwrap();
        };
        assert_refused(TIED, dangle, &format!("{file}: this is a symbolic link to ../../blobs/0, which is missing"));
    }
    assert_refused(TIED, |folder| fs::rename(weights(folder), folder.join("pytorch_model.bin")).unwrap(), "pickle");
    assert_refused(TIED, |folder| fs::write(folder.join("config.json"), "{\"a\": }").unwrap(), "line 1 column 7");
    for file in ["config.json", "tokenizer.json", "model-00002-of-00003.safetensors"] {
        assert_refused(RAGGED, |folder| fs::remove_file(folder.join(file)).unwrap(), file);
    }
    let outside = json!({"weight_map": {"a": "../other.safetensors"}});
    assert_refused(
        RAGGED,
        |folder| patch(&folder.join("model.safetensors.index.json"), &outside),
        "not a file in the same folder",
    );
}

#[test]
fn a_config_that_is_wrong_or_unsupported_is_refused_by_name() {
    for (changes, words) in [
        (json!({"tie_word_embeddings": false}), "the tensor lm_head.weight is missing"),
        (json!({"intermediate_size": 34}), "has the shape [33, 70], but config.json implies [34, 70]"),
        (json!({"num_key_value_heads": 0}), "num_key_value_heads is 0"),
        (json!({"num_key_value_heads": 2}), "not a multiple"),
        (json!({"hidden_size": "70"}), "hidden_size: invalid type"),
        (json!({"num_hidden_layers": 1u64 << 40}), "num_hidden_layers is"),
        (json!({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}), "GPT2LMHeadModel"),
        (json!({"model_type": "qwen2", "architectures": ["Qwen2ForSequenceClassification"]}), "Qwen2ForSequence"),
        (json!({"model_type": "qwen2", "architectures": null}), "layers.0.self_attn.q_proj.bias is missing"),
        (json!({"model_type": "mistral", "architectures": null, "sliding_window": 0}), "sliding_window is 0"),
        (json!({"model_type": "qwen3", "architectures": null, "layer_types": ["full_attention"]}), "has 1 entries"),
        (
            json!({"model_type": "qwen3", "architectures": null, "layer_types": ["linear_attention"]}),
            "linear_attention",
        ),
        (json!({"rope_parameters": {"rope_type": "longrope"}}), "a short_factor for each pair"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "rope type \"dynamic\""),
        (json!({"rope_parameters": {"rope_type": "yarn", "factor": -1}}), "needs factor"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
        (json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), "for each type of layer"),
        (json!({"attention_bias": true}), "attention_bias"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"quantization_config": {"quant_method": "awq"}}), "to be whole groups"),
    ] {
        assert_refused(TIED, |folder| patch(&folder.join("config.json"), &changes), words);
    }
}

#[test]
fn any_other_quantisation_is_refused_by_name() {
    for (name, pointer, value, words) in [
        (AWQ, "/quant_method", json!("bitsandbytes"), "quantization \"bitsandbytes\" is not supported"),
        (AWQ, "/quant_method", json!("fp8"), "q_proj.weight is missing"),
        (MINIMAX_FP8, "/weight_block_size", json!([64, 64]), "FP8 with weight_block_size [64,64] is not supported"),
        (MINIMAX_FP8, "/quant_method", json!("modelopt"), "modelopt with quant_algo null is not supported"),
        (AWQ, "/quant_method", json!("gptq"), "qweight has the shape [64, 32], but config.json implies [8, 256]"),
        (AWQ, "/bits", json!(8), "AWQ with bits 8 is not supported: only 4 is"),
        (AWQ, "/version", json!("gemv"), "AWQ with version \"gemv\""),
        (AWQ, "/zero_point", json!(false), "zero_point false"),
        (AWQ, "/group_size", json!(16), "group_size 16"),
        (AWQ, "/group_size", json!(0), "group_size 0"),
        (AWQ, "/group_size", json!(64), "scales has the shape [2, 256], but config.json implies [1, 256]"),
        (GPTQ, "/desc_act", json!(true), "GPTQ with desc_act true"),
        (GPTQ, "/bits", json!(3), "GPTQ with bits 3"),
        (COMPRESSED_BY_GROUP, "/format", json!("int-quantized"), "int-quantized"),
        (COMPRESSED_BY_GROUP, "/ignore/0", json!("model.layers.0.mlp.up_proj"), "up_proj are multiplied as one"),
        (COMPRESSED_BY_GROUP, "/ignore/0", json!("re:("), "a pattern of modules is not supported"),
        (COMPRESSED_BY_GROUP, "/config_groups/group_0/weights/num_bits", json!(8), "num_bits 8"),
        (COMPRESSED_BY_CHANNEL, "/config_groups/group_0/weights/symmetric", json!(false), "zero_point is missing"),
    ] {
        let spoil = |folder: &Path| {
            let mut config: Value = fs::read_to_string(folder.join("config.json")).unwrap().parse().unwrap();
            *config["quantization_config"].pointer_mut(pointer).unwrap() = value;
            patch(&folder.join("config.json"), &config);
        };
        assert_refused(name, spoil, words);
    }

    // The config denies an activation order that the weights have.
    let reorder = |folder: &Path| {
        let file = folder.join("model.safetensors");
        let mut bytes = fs::read(&file).unwrap();
        let in_order: Vec<u8> = (0..256u32).flat_map(|input| (input / 64).to_le_bytes()).collect();
        let start = bytes.windows(in_order.len()).position(|window| window == in_order).unwrap();
        bytes.swap(start, start + 4 * 255);
        fs::write(file, bytes).unwrap();
    };
    assert_refused(GPTQ, reorder, "o_proj.g_idx reorders the inputs");
}

#[test]
fn weights_that_are_not_quantised_as_the_config_says_are_named() {
    let undeclared = |folder: &Path| patch(&folder.join("config.json"), &json!({"quantization_config": null}));
    for name in [GPTQ, COMPRESSED_BY_GROUP, DEEPSEEK_FP8] {
        assert_refused(name, undeclared, "_proj is quantised, but config.json has no quantization_config");
    }
    for (old, new, words) in [
        ("lm_head.weight", "lm_head.qweight", "lm_head is quantised, but quantization_config leaves it out"),
        ("0.mlp.up_proj.qweight", "0.mlp.up_proj.weight", "0.mlp.up_proj is not quantised"),
    ] {
        assert_refused(AWQ, |folder| edit_header(&folder.join("model.safetensors"), |it| it.replace(old, new)), words);
    }
}

#[test]
fn a_header_may_be_as_large_as_that_of_a_shard_of_quantised_experts() {
    let model = copy_of(AWQ);
    edit_header(&model.path().join("model.safetensors"), |header| header + &" ".repeat(9 << 20));
    Server::serve(model.path(), "").complete(&json!({"prompt": "a"}));
}

#[test]
fn an_8_bit_cache_is_refused_for_keys_with_a_bias_before_any_weights_are_downloaded() {
    let hub = StandInHub::serve(Ipv4Addr::LOCALHOST.into(), "org/qwen2", &tiny(GPTQ));
    let cache = tempfile::tempdir().unwrap();
    for command in ["plan", "plan --compare", "serve"] {
        let mut command = plimsoll(&format!("{command} org/qwen2 --kv-dtype fp8"));
        command.env("HF_ENDPOINT", hub.url()).env("HF_HUB_CACHE", cache.path()).env_remove("HF_HUB_OFFLINE");
        run(&mut command).assert_refused(2, "kv-dtype is fp8, but this model's keys have a bias");
    }
    assert_eq!(hub.take_download_starts(), [0u64; 0]);
    Server::serve(&tiny(AWQ), "--kv-dtype fp8").complete(&json!({"prompt": "a"}));
}
