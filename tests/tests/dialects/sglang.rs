//! SGLang's own routes.

use plimsoll_tests::eventually;
use plimsoll_tests::models::{RAGGED, merged, tiny};
use plimsoll_tests::server::Server;
use serde_json::{Value, json};

use crate::{column, items, text};

const GENERATE: &str = "/generate";

#[test]
fn it_answers_in_sglangs_shapes() {
    let server = Server::serve(&tiny(RAGGED), "");
    let the = |changes: Value| merged(json!({"logit_bias": {"288": 100}, "stop_regex": null}), &changes);
    let one = server
        .answer(GENERATE, &json!({"text": "a", "rid": "r", "sampling_params": the(json!({"max_new_tokens": 2}))}));
    assert_eq!((&one["text"], &one["output_ids"]), (&json!(" the the"), &json!([288, 288])));
    let meta = json!({"id": "r", "finish_reason": {"type": "length", "length": 2}, "completion_tokens": 2, "cached_tokens": 0});
    assert_eq!(merged(one["meta_info"].clone(), &meta), one["meta_info"]);

    let each =
        [json!({"stop": "h", "n": 2}), json!({"stop": "h", "no_stop_trim": true}), json!({"stop_token_ids": [288]})];
    let many = server.answer(GENERATE, &json!({"input_ids": [[5], [6], [7]], "sampling_params": each.map(the)}));
    assert_eq!(column(items(&many), "/text"), [" t", " t", " th", ""]);
    assert_eq!(column(items(&many), "/meta_info/finish_reason/matched")[2..], [json!("h"), json!(288)]);

    let default = server.answer(GENERATE, &json!({"text": "a", "sampling_params": {"ignore_eos": true}}));
    assert_eq!(default["meta_info"]["completion_tokens"], 128);
}

#[test]
fn a_prompt_is_scored_from_where_it_is_asked_and_a_stream_is_cumulative() {
    let server = Server::serve(&tiny(RAGGED), "");
    let request = json!({
        "input_ids": [1, 7, 8, 288],
        "sampling_params": {"max_new_tokens": 9, "sampling_seed": 3, "ignore_eos": true},
        "return_logprob": true, "logprob_start_len": 2, "top_logprobs_num": 2, "return_text_in_logprobs": true,
    });
    let whole = server.answer(GENERATE, &request);
    let meta = &whole["meta_info"];
    let scored = server.complete(&json!({"prompt": [1, 7, 8, 288], "echo": true, "logprobs": 0, "max_tokens": 0}));
    assert_eq!(column(items(&meta["input_token_logprobs"]), "/0")[0], Value::Null);
    assert_eq!(meta["input_token_logprobs"][1], json!([scored["logprobs"]["token_logprobs"][3], 288, " the"]));
    assert!(meta["input_top_logprobs"][0].is_null() && items(&meta["output_top_logprobs"][8]).len() == 2);

    let events: Vec<Value> = server.stream(GENERATE, &request).collect();
    assert!(events.windows(2).all(|pair| text(&pair[1]["text"]).starts_with(text(&pair[0]["text"]))));
    assert!(events[7]["meta_info"]["finish_reason"].is_null());
    for pointer in ["/text", "/output_ids", "/meta_info/input_token_logprobs", "/meta_info/output_token_logprobs"] {
        assert_eq!(events[8].pointer(pointer), whole.pointer(pointer));
    }
}

#[test]
fn it_refuses_by_name_and_describes_itself() {
    let server = Server::serve(&tiny(RAGGED), "--max-context 99 --served-name small");
    for (changes, words) in [
        (json!({"sampling_params": {"ebnf": "root ::= \"a\""}}), "ebnf is not supported"),
        (json!({"sampling_params": {"max_new_tokens": 99}}), "maximum context length is 99"),
        (json!({"sampling_params": [{}, {}]}), "an item for each of the 1 prompts"),
        (json!({"image_data": "a.png"}), "image_data is not supported"),
        (json!({"input_ids": [1]}), "give one of text and input_ids"),
    ] {
        let (status, answer) = server.post(GENERATE, &merged(json!({"text": "a"}), &changes));
        assert!(status == 400 && text(&answer["error"]["message"]).contains(words), "{answer}");
    }
    let get = |route| server.get(route).1.parse::<Value>().unwrap();
    assert!(text(&get("/get_model_info")["model_path"]).ends_with(RAGGED));
    assert_eq!(get("/server_info")["context_length"], 99);
}

#[test]
fn the_prefix_cache_can_be_flushed() {
    let server = Server::serve(&tiny(RAGGED), "");
    let request = json!({"input_ids": vec![5; 40], "sampling_params": {"max_new_tokens": 0}});
    let cached = || server.answer(GENERATE, &request)["meta_info"]["cached_tokens"].take();
    assert_eq!([cached(), cached()], [0, 32]);
    eventually("nothing is cached", || {
        assert_eq!(server.post_raw("/flush_cache", "").status(), 200);
        (cached() == 0).then_some(())
    });
}
