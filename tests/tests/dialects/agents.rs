//! The Responses and Messages APIs. `tests/clients` has their own SDKs' view.

use plimsoll_tests::models::{TIED, merged, tiny};
use plimsoll_tests::server::{CHAT, MESSAGES, RESPONSES, Server};
use serde_json::{Value, json};

use crate::{column, items, scripted, text};

const ARGUMENTS: &str = r#"{"port": "Hull"}"#;
const ANSWER: &str = r#"{"port": "Hull", "metres": 4}"#;

fn port() -> Value {
    json!({"type": "object", "properties": {"port": {"type": "string"}}})
}

fn events(server: &Server, route: &str, body: &Value) -> Vec<Value> {
    Server::named_events(server.post_raw(route, format!("{:#}", merged(body.clone(), &json!({"stream": true})))))
        .collect()
}

/// The types of `events`, with a run of one as one.
fn outline(events: &[Value]) -> String {
    let mut types = Vec::from_iter(events.iter().map(|event| text(&event["type"]).trim_start_matches("response.")));
    types.dedup();
    types.join(" ")
}

fn joined(events: &[Value], pointer: &str) -> String {
    column(events, pointer).iter().filter_map(Value::as_str).collect()
}

/// The tokens of the chat in which the agent has called, and has been given the result.
fn tokens_of_the_loop(server: &Server) -> Value {
    let call = json!({"id": "a", "function": {"name": "tide", "arguments": ARGUMENTS}});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "reasoning": "Tides turn.", "tool_calls": [call]},
        {"role": "tool", "content": "4 m"},
    ]);
    server.answer("/tokenize", &json!({"messages": messages}))["count"].take()
}

#[test]
fn a_response_is_items_that_stream_one_by_one_and_can_be_sent_back() {
    let model = scripted::agent();
    let server = Server::serve(model.path(), "");
    let tools = json!([{"type": "function", "name": "tide", "parameters": port()}]);
    let request = json!({"instructions": "Be brief.", "input": "Tide?", "tools": tools, "metadata": {"a": "b"}});
    let whole = server.answer(RESPONSES, &request);
    let output = items(&whole["output"]);
    assert_eq!(column(output, "/type"), ["reasoning", "function_call"]);
    assert_eq!([&output[0]["content"][0]["text"], &output[1]["arguments"]], ["Tides turn.", ARGUMENTS]);
    assert_eq!(
        (&whole["status"], &whole["tools"], &whole["metadata"]),
        (&json!("completed"), &tools, &request["metadata"])
    );
    assert_eq!(whole["usage"]["output_tokens_details"]["reasoning_tokens"], 3);

    let streamed = events(&server, RESPONSES, &request);
    let wanted = "created in_progress output_item.added content_part.added reasoning_text.delta reasoning_text.done \
                  content_part.done output_item.done output_item.added function_call_arguments.delta \
                  function_call_arguments.done output_item.done completed";
    assert_eq!(outline(&streamed), wanted);
    assert_eq!(column(&streamed, "/sequence_number"), Vec::from_iter(0..streamed.len()));
    assert_eq!(joined(&streamed, "/delta"), format!("Tides turn.{ARGUMENTS}"));
    let done = streamed.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(Value::from_iter(done.map(|it| it["item"].clone())), streamed[streamed.len() - 1]["response"]["output"]);

    let result = json!({"type": "function_call_output", "call_id": output[1]["call_id"], "output": "4 m"});
    let question = json!({"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]});
    let next = merged(request, &json!({"input": [question, output[0], output[1], result]}));
    let answer = server.answer(RESPONSES, &next);
    assert_eq!(answer["output"][0]["content"][0]["text"], ANSWER);
    assert_eq!(answer["usage"]["input_tokens"], tokens_of_the_loop(&server));

    let cut = events(&server, RESPONSES, &merged(next, &json!({"max_output_tokens": 1}))).pop().unwrap();
    assert_eq!([&cut["type"], &cut["response"]["output"][0]["status"]], ["response.incomplete", "incomplete"]);
    assert_eq!(cut["response"]["incomplete_details"]["reason"], "max_output_tokens");
}

#[test]
fn a_message_is_blocks_that_stream_one_by_one_and_can_be_sent_back() {
    let model = scripted::agent();
    let server = Server::serve(model.path(), "");
    let question = json!({"role": "user", "content": "Tide?"});
    let plain =
        json!({"system": "Be brief.", "messages": [question], "tools": [{"name": "tide", "input_schema": port()}]});
    assert_eq!(column(items(&server.answer(MESSAGES, &plain)["content"]), "/type"), ["tool_use"]);

    let request = merged(plain, &json!({"thinking": {"type": "enabled", "budget_tokens": 1024}}));
    let whole = server.answer(MESSAGES, &request);
    let blocks = &whole["content"];
    assert_eq!(
        [&blocks[0]["thinking"], &blocks[1]["input"]["port"], &whole["stop_reason"]],
        ["Tides turn.", "Hull", "tool_use"]
    );

    let streamed = events(&server, MESSAGES, &request);
    let block = "content_block_start content_block_delta content_block_stop";
    assert_eq!(outline(&streamed), format!("message_start {block} {block} message_delta message_stop"));
    assert_eq!(["/delta/thinking", "/delta/partial_json"].map(|it| joined(&streamed, it)), ["Tides turn.", ARGUMENTS]);
    assert_eq!(streamed[streamed.len() - 2]["usage"]["output_tokens"], whole["usage"]["output_tokens"]);

    let result =
        json!([{"type": "tool_result", "tool_use_id": blocks[1]["id"], "content": [{"type": "text", "text": "4 m"}]}]);
    let messages = json!([question, {"role": "assistant", "content": blocks}, {"role": "user", "content": result}]);
    let next = merged(request.clone(), &json!({"messages": messages, "stop_sequences": [" \"metres"]}));
    let (answer, count) = (server.answer(MESSAGES, &next), server.answer("/v1/messages/count_tokens", &next));
    assert_eq!([&answer["content"][0]["text"], &answer["stop_reason"]], [r#"{"port": "Hull","#, "stop_sequence"]);
    let [new, cached] = ["input_tokens", "cache_read_input_tokens"].map(|it| answer["usage"][it].as_u64().unwrap());
    assert!(
        cached > 0 && count["input_tokens"] == new + cached && count["input_tokens"] == tokens_of_the_loop(&server)
    );

    let cut = server.answer(MESSAGES, &merged(request, &json!({"max_tokens": 7})));
    assert_eq!([&cut["stop_reason"], &cut["content"][1]["input"]["INVALID_JSON"]], ["max_tokens", r#"{"port":"#]);
    let prefilled = json!({"messages": [question, {"role": "assistant", "content": r#"{"port": "Hull","#}]});
    assert_eq!(server.answer(MESSAGES, &prefilled)["content"][0]["text"], r#" "metres": 4}"#);
}

#[test]
fn a_message_whose_max_tokens_is_beyond_the_context_ends_with_the_context() {
    let model = scripted::agent();
    let server = Server::serve(model.path(), "--max-context 64");
    let request = |length| json!({"messages": [{"role": "user", "content": "~".repeat(length)}], "max_tokens": 32_000});
    let fixed = server.answer("/v1/messages/count_tokens", &request(1))["input_tokens"].as_u64().unwrap() as usize - 1;
    let reasons = [1, 63 - fixed].map(|length| server.answer(MESSAGES, &request(length))["stop_reason"].take());
    assert_eq!(reasons, ["end_turn", "model_context_window_exceeded"]);
}

#[test]
fn what_is_not_served_is_refused_by_name_in_the_apis_own_shape() {
    let server = Server::serve(&tiny(TIED), "");
    let user = |part: Value| json!([{"role": "user", "content": [part]}]);
    let custom_call = json!([{"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "f"}}]}]);
    let allowing = json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "f"}]}});
    for (route, changes, words) in [
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "previous_response_id is not supported"),
        (RESPONSES, json!({"tools": [{"type": "web_search"}]}), r#"tools[0]: a tool of type "web_search""#),
        (RESPONSES, json!({"tool_choice": {"type": "file_search"}}), r#""file_search""#),
        (RESPONSES, json!({"input": [{"id": "msg_1"}]}), r#"input[0]: an item of type "item_reference""#),
        (RESPONSES, json!({"input": user(json!({"type": "input_image"}))}), r#""input_image""#),
        (RESPONSES, json!({"include": ["message.output_text.logprobs"]}), "logprobs is not supported"),
        (RESPONSES, json!({"truncation": "auto"}), "truncation is not supported"),
        (RESPONSES, json!({"max_output_tokens": 100_000}), "prompt is too long"),
        (MESSAGES, json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), r#""bash_20250124""#),
        (MESSAGES, json!({"messages": user(json!({"type": "document"}))}), r#"content[0]: content of type "document""#),
        (MESSAGES, json!({"messages": user(json!({"type": "tool_use"}))}), "cannot have a tool_use"),
        (MESSAGES, json!({"tool_choice": {"type": "tool", "name": "f"}}), "not among the tools"),
        (MESSAGES, json!({"system": "a ".repeat(9000)}), "prompt is too long"),
        (CHAT, json!({"messages": user(json!({"type": "image_url"}))}), r#""image_url""#),
        (CHAT, json!({"messages": custom_call}), r#"a tool call of type "custom""#),
        (CHAT, json!({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}), "audio is not supported"),
        (CHAT, json!({"tools": [{"type": "custom", "custom": {"name": "f"}}]}), r#"a tool of type "custom""#),
        (CHAT, json!({"tool_choice": allowing}), "not among the tools"),
        (CHAT, json!({"max_tokens": 100_000}), "prompt is too long"),
    ] {
        let valid = json!({"input": "a", "messages": [{"role": "user", "content": "a"}]});
        let (status, body) = server.post(route, &merged(valid, &changes));
        assert!(status == 400 && text(&body["error"]["message"]).contains(words), "{changes}: {body}");
        assert_eq!(body["type"] == "error" && body["error"]["type"] == "invalid_request_error", route == MESSAGES);
    }
    assert_eq!(server.post("/v1/messages/batches", &json!({})).1["error"]["type"], "not_found_error");
}

#[test]
fn a_failure_in_a_stream_is_its_last_event_and_no_item_ends_before_it() {
    let model = scripted::agent();
    let server = Server::serve(model.path(), "");
    let format = json!({"type": "json_schema", "schema": {"not": {"required": ["metres"]}}});
    let mut streamed = events(&server, RESPONSES, &json!({"input": "a", "text": {"format": format}}));
    assert_eq!(outline(&streamed), "created in_progress output_item.added content_part.added output_text.delta error");
    let error = streamed.pop().unwrap();
    assert!(error["code"] == "schema_mismatch" && error["sequence_number"] == streamed.len(), "{error}");

    let request = json!({"messages": [{"role": "user", "content": "a"}], "output_config": {"format": format}});
    let mut streamed = events(&server, MESSAGES, &request);
    assert_eq!(outline(&streamed), "message_start content_block_start content_block_delta error");
    assert_eq!(streamed.pop().unwrap()["error"]["reason"], "schema_mismatch");
}
