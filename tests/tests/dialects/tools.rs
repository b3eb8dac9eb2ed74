//! Tool calls and reasoning, from the model's tokens to the client's message.

use plimsoll_tests::models::{TIED, merged, tiny};
use plimsoll_tests::server::{CHAT, Server};
use serde_json::{Value, json};

use crate::{column, items, scripted, text};

fn chat(changes: &Value) -> Value {
    let port = json!({"type": "object", "properties": {"port": {"$ref": "#/$defs/port"}}, "required": ["port"], "additionalProperties": false, "$defs": {"port": {"enum": ["Hull", "東京"]}}});
    let tools = json!([{"type": "function", "function": {"name": "tide", "parameters": port}}, {"type": "function", "function": {"name": "time"}}]);
    merged(json!({"messages": [{"role": "user", "content": "hi"}], "tools": tools, "seed": 1}), changes)
}

/// The finish reason, the reasoning, the content, and each call as `[name, arguments]`: the same whole and streamed.
fn said(server: &Server, request: &Value) -> Value {
    let choice = server.answer(CHAT, request)["choices"][0].take();
    let (message, events) = (&choice["message"], server.stream(CHAT, request).collect::<Vec<_>>());
    let deltas = column(&events, "/choices/0/delta");
    let joined =
        |parts: &[Value], pointer: &str| column(parts, pointer).iter().filter_map(Value::as_str).collect::<String>();
    for field in ["content", "reasoning_content", "reasoning"] {
        assert_eq!(joined(&deltas, &format!("/{field}")), message[field].as_str().unwrap_or_default());
    }
    assert_eq!(events[events.len() - 1]["choices"][0]["finish_reason"], choice["finish_reason"]);

    let parts: Vec<Value> =
        deltas.iter().filter_map(|delta| delta["tool_calls"].as_array()).flatten().cloned().collect();
    let calls = message["tool_calls"].as_array().into_iter().flatten().enumerate().map(|(index, call)| {
        let own: Vec<Value> = parts.iter().filter(|part| part["index"] == index).cloned().collect();
        assert_eq!(joined(&own, "/id").len(), text(&call["id"]).len());
        assert_eq!(
            json!({"name": joined(&own, "/function/name"), "arguments": joined(&own, "/function/arguments")}),
            call["function"]
        );
        json!([call["function"]["name"], text(&call["function"]["arguments"]).parse::<Value>().unwrap()])
    });
    json!([choice["finish_reason"], message["reasoning_content"], message["content"], calls.collect::<Value>()])
}

#[test]
fn qwen_thinks_speaks_and_calls() {
    let template = "{# tools, <tool_call> and </think> #}{{ messages[0].content }}:";
    let words = [
        "<think>",
        "\nTides",
        " turn.\n",
        "</think>",
        "\n\nWait.\n",
        "<tool_call>",
        "\n{\"name\": \"ti",
        "de\", \"arguments\": {\"po",
        "rt\": \"東京\"}}\n",
        "</tool_call>",
    ];
    let model = scripted::checkpoint(template, &words, &[]);
    let server = Server::serve(model.path(), "");
    assert_eq!(
        said(&server, &chat(&json!({}))),
        json!(["tool_calls", "Tides turn.", "Wait.", [["tide", {"port": "東京"}]]])
    );
    assert_eq!(said(&server, &chat(&json!({"max_tokens": 2}))), json!(["length", "Tides", "", []]));
    let raw = chat(&json!({"tool_choice": "none", "separate_reasoning": false}));
    assert_eq!(said(&server, &raw), json!(["stop", null, words.concat(), []]));
}

#[test]
fn llama_and_mistral_mark_calls_with_special_tokens() {
    let wanted = json!(["tool_calls", null, null, [["tide", {"port": "Hull"}], ["time", {}]]]);
    let llama = [
        "<|python_tag|>",
        "{\"name\": \"tide\", \"parameters\": {",
        "\"port\": \"Hull\"}}",
        "; {\"name\": \"time\", \"parameters\": {}}",
    ];
    let mistral = [
        "[TOOL_CALLS]",
        "[{\"name\": \"tide\", \"arguments\": {",
        "\"port\": \"Hull\"}}",
        ", {\"name\": \"time\", \"arguments\": {}}]",
    ];
    for (mark, words, id_length) in [("ipython", llama, 29), ("[TOOL_CALLS]", mistral, 9)] {
        let model =
            scripted::checkpoint(&format!("{{# tools, {mark} #}}{{{{ messages[0].content }}}}:"), &words, &words[..1]);
        let server = Server::serve(model.path(), "");
        assert_eq!(said(&server, &chat(&json!({}))), wanted);
        let one = server.answer(CHAT, &chat(&json!({"parallel_tool_calls": false})));
        let ids = column(items(&one["choices"][0]["message"]["tool_calls"]), "/id");
        assert!(ids.len() == 1 && text(&ids[0]).len() == id_length);
    }
}

#[test]
fn any_model_can_be_made_to_call() {
    let server = Server::serve(&tiny(TIED), "");
    let named = chat(&json!({"tool_choice": {"type": "function", "function": {"name": "time"}}}));
    assert_eq!(said(&server, &named), json!(["tool_calls", null, null, [["time", {}]]]));

    let possible = [json!(["tide", {"port": "Hull"}]), json!(["tide", {"port": "東京"}]), json!(["time", {}])];
    let mut seen = Vec::new();
    for seed in 0..12 {
        let said = said(
            &server,
            &chat(&json!({"tool_choice": "required", "parallel_tool_calls": false, "seed": seed, "temperature": 9})),
        );
        assert!(said[0] == "tool_calls" && items(&said[3]).len() == 1 && possible.contains(&said[3][0]), "{said}");
        seen.push(said[3][0][0].clone());
    }
    assert!(seen.contains(&json!("tide")) && seen.contains(&json!("time")));
}
