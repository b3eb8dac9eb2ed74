//! vLLM's additions to the OpenAI routes.

use plimsoll_tests::models::{RAGGED, TIED, copy_of, merged, patch, tiny};
use plimsoll_tests::server::{CHAT, Server};
use serde_json::{Value, json};

use crate::{items, text};

#[test]
fn a_stop_is_named_can_be_kept_and_waits_for_min_tokens() {
    let server = Server::serve(&tiny(RAGGED), "");
    let ending = |changes: Value| {
        let choice = server.complete(&merged(json!({"prompt": "a", "logit_bias": {"288": 100}}), &changes));
        json!([choice["text"], choice["finish_reason"], choice["stop_reason"]])
    };
    assert_eq!(ending(json!({"max_tokens": 2})), json!([" the the", "length", null]));
    assert_eq!(ending(json!({"stop": "e t"})), json!([" th", "stop", "e t"]));
    assert_eq!(ending(json!({"stop": "e t", "include_stop_str_in_output": true})), json!([" the t", "stop", "e t"]));
    assert_eq!(ending(json!({"stop": "h", "min_tokens": 2})), json!([" the the t", "stop", "h"]));
    assert_eq!(ending(json!({"stop_token_ids": [288]})), json!(["", "stop", 288]));
    assert_eq!(ending(json!({"logit_bias": {"2": 100}})), json!(["", "stop", null]));
}

#[test]
fn a_prompt_can_be_truncated_and_scored_by_rank() {
    let server = Server::serve(&tiny(RAGGED), "--max-context 50");
    let kept = |prompt: Value, tokens: i32| {
        let request =
            json!({"prompt": prompt, "truncate_prompt_tokens": tokens, "max_tokens": 10, "return_token_ids": true});
        server.complete(&request)["prompt_token_ids"].take()
    };
    assert_eq!(kept(json!([5, 6, 7, 8]), 2), json!([7, 8]));
    assert_eq!(kept(json!(" the".repeat(400_000)), -1), json!(vec![288; 40]));

    let request = json!({"prompt": [1, 288, 7], "max_tokens": 1, "prompt_logprobs": 2, "logprobs": 0});
    let choice = server.complete(&request);
    let echoed = server.complete(&merged(request, &json!({"echo": true})));
    let scores = items(&choice["prompt_logprobs"]);
    assert!(scores.len() == 3 && scores[0].is_null() && items(&choice["logprobs"]["tokens"]).len() == 1);
    assert_eq!(scores[1]["288"]["logprob"], echoed["logprobs"]["token_logprobs"][1]);
    let ranks: Vec<_> = scores[2].as_object().unwrap().values().filter_map(|entry| entry["rank"].as_u64()).collect();
    assert_eq!(ranks.iter().sum::<u64>(), 1 + 2);
}

#[test]
fn tokenize_gives_the_prompt_that_would_be_run_and_detokenize_its_text() {
    let server = Server::serve(&tiny(RAGGED), "--max-context 60");
    let tokenized = server.answer("/tokenize", &json!({"prompt": "the", "return_token_strs": true}));
    assert_eq!(tokenized, json!({"count": 2, "max_model_len": 60, "tokens": [1, 288], "token_strs": ["<s>", "▁the"]}));
    assert_eq!(server.answer("/tokenize", &json!({"prompt": " the".repeat(99)}))["count"], 101);

    let chat = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 0, "return_token_ids": true});
    let tokens = server.answer("/tokenize", &chat)["tokens"].take();
    assert_eq!(server.answer(CHAT, &chat)["prompt_token_ids"], tokens);
    assert_eq!(server.answer("/tokenize", &merged(chat, &json!({"add_special_tokens": true})))["tokens"], tokens);
    assert_eq!(items(&tokens).iter().filter(|token| **token == 1).count(), 1);
    assert!(text(&server.answer("/detokenize", &json!({"tokens": tokens}))["prompt"]).contains("[USER] hi</s>"));
    assert_eq!(server.post("/detokenize", &json!({"tokens": [301]})).1["error"]["param"], "tokens");
}

#[test]
fn defaults_come_from_the_generation_config() {
    let model = copy_of(TIED);
    let defaults = json!({"temperature": 0.3, "top_k": 4, "repetition_penalty": 1.5, "top_p": 0.9});
    patch(&model.path().join("generation_config.json"), &merged(defaults.clone(), &json!({"max_new_tokens": 30})));
    let (server, plain) = (Server::serve(model.path(), ""), Server::serve(&tiny(TIED), ""));
    let request = json!({"messages": [{"role": "user", "content": "hi"}], "seed": 1, "ignore_eos": true});
    let choices =
        |server: &Server, changes: &Value| server.answer(CHAT, &merged(request.clone(), changes))["choices"].take();

    assert_eq!(choices(&server, &json!({})), choices(&plain, &merged(defaults, &json!({"max_tokens": 30}))));
    let neutral = json!({"temperature": 1, "top_k": -1, "repetition_penalty": 1, "top_p": 1, "max_tokens": 40});
    assert_eq!(choices(&server, &neutral), choices(&plain, &json!({"max_tokens": 40})));
}

#[test]
fn each_spelling_of_a_constraint_is_followed() {
    let server = Server::serve(&tiny(TIED), "");
    let schema = json!({"const": "tide"});
    for (changes, wanted) in [
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}),
            "\"tide\"",
        ),
        (json!({"response_format": {"type": "json_object", "value": schema}}), "\"tide\""),
        (json!({"response_format": {"type": "regex", "value": "tide"}}), "tide"),
        (json!({"structured_outputs": {"json": schema.to_string(), "json_object": false}}), "\"tide\""),
        (json!({"guided_json": schema}), "\"tide\""),
        (json!({"guided_regex": "ti[d]e"}), "tide"),
        (json!({"guided_choice": ["tide"], "ignore_eos": true}), "tide"),
        (json!({"guided_grammar": "start: \"tide\""}), "tide"),
        (json!({"regex": "tide"}), "tide"),
    ] {
        let choice = server.complete(&merged(json!({"prompt": "a"}), &changes));
        assert_eq!((text(&choice["text"]), text(&choice["finish_reason"])), (wanted, "stop"), "{changes}");
    }
    let sglang = json!({"text": "a", "sampling_params": {"json_schema": schema.to_string(), "regex": null}});
    assert_eq!(server.answer("/generate", &sglang)["text"], "\"tide\"");
    let tgi = json!({"inputs": "a", "parameters": {"grammar": {"type": "json", "value": schema}}});
    assert_eq!(server.answer("/generate", &tgi)["generated_text"], "\"tide\"");
}
