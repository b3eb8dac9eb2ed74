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

/// A template that writes the assistant's message `m` as `text`, and then each call's function `f` as `call`.
fn template(text: &str, call: &str, generation_prompt: &str) -> String {
    format!(
        "{{% for m in messages %}}{{% if m.role == 'assistant' %}}{text}{{% for call in m.tool_calls %}}\
         {{% set f = call.function %}}{call}{{% endfor %}};{{% else %}}{{{{ m.content }}}}:{{% endif %}}{{% endfor %}}\
         {{% if add_generation_prompt %}}{generation_prompt}{{% endif %}}"
    )
}

const THINK: &str = "<think>{{ m.reasoning_content }}</think>{{ m.content }}";

/// The prompt that follows the server's own answer and the result of its call, with each of `special` in «».
fn sent_back(server: &Server, special: &[&str]) -> String {
    let answer = server.answer(CHAT, &chat(&json!({})))["choices"][0]["message"].take();
    let result = json!({"role": "tool", "tool_call_id": answer["tool_calls"][0]["id"], "content": special.concat()});
    let request = chat(&json!({"messages": [{"role": "user", "content": "hi"}, answer, result]}));
    let tokens = server.answer("/tokenize", &request)["tokens"].take();
    let show = |token| match text(&server.answer("/detokenize", &json!({"tokens": [token]}))["prompt"]) {
        word if special.contains(&word) => format!("«{word}»"),
        word => word.into(),
    };
    items(&tokens).iter().map(show).collect()
}

#[test]
fn qwen_thinks_speaks_and_calls() {
    let template = &template(THINK, "<tool_call>{{ f | tojson }}</tool_call>", "");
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
    for (call, words, id_length) in [("{{ f | tojson }}", llama, 29), ("[TOOL_CALLS][{{ f | tojson }}]", mistral, 9)] {
        let model = scripted::checkpoint(&template("", call, ""), &words, &words[..1]);
        let server = Server::serve(model.path(), "");
        assert_eq!(said(&server, &chat(&json!({}))), wanted);
        let one = server.answer(CHAT, &chat(&json!({"parallel_tool_calls": false})));
        let ids = column(items(&one["choices"][0]["message"]["tool_calls"]), "/id");
        assert!(ids.len() == 1 && text(&ids[0]).len() == id_length);
    }
}

#[test]
fn qwen_reasons_from_its_prompt_and_then_calls_in_xml_or_as_it_is_forced_to() {
    let call = "<tool_call><function={{ f.name }}>{% for key, value in f.arguments | items %}<parameter={{ key }}>\
                {{ value if value is string else value | tojson }}</parameter>{% endfor %}</function></tool_call>";
    let opening = "<think>\n{{ '</think>\n' if enable_thinking is false }}";
    let words = [
        "Tides turn.\n",
        "</think>",
        "<tool_call>",
        "\n<function=tide>\n<parameter=port>\nHu",
        "ll\n</parameter>\n</function>\n",
        "</tool_call>",
        "<think>",
    ];
    let model = scripted::saying(&template(THINK, call, opening), &words, &[], words.len() - 1);
    let server = Server::serve(model.path(), "");
    let called = |call| json!(["tool_calls", "Tides turn.", null, [call]]);
    assert_eq!(said(&server, &chat(&json!({}))), called(json!(["tide", {"port": "Hull"}])));
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "time"}}});
    assert_eq!(said(&server, &chat(&named)), called(json!(["time", {}])));
    let required = said(&server, &chat(&json!({"tool_choice": "required", "parallel_tool_calls": false})));
    assert!(required == called(required[3][0].clone()) && required[3][0].is_array(), "{required}");

    // A constraint's own white space is kept.
    let choice = |changes| said(&server, &merged(chat(&json!({"guided_choice": [" yes"], "tools": []})), &changes));
    assert_eq!(choice(json!({})), json!(["stop", "Tides turn.", " yes", []]));
    assert_eq!(choice(json!({"stop": "\n ye"})), json!(["stop", "Tides turn.", " yes", []]));
    assert_eq!(choice(json!({"max_tokens": 1})), json!(["length", "Tides turn.", "", []]));
    for unthinking in [json!({"reasoning_effort": "none"}), json!({"separate_reasoning": false})] {
        assert_eq!(choice(unthinking), json!(["stop", null, " yes", []]));
    }
}

#[test]
fn ministral_reasons_between_special_tokens_before_a_call_or_a_constraint() {
    let text = "{% if m.content is not string %}[THINK]{{ m.content[0].thinking }}[/THINK]{% endif %}";
    let words = ["[THINK]", "Hm.", "[/THINK]", "[TOOL_CALLS]", "time", "[ARGS]", "{ }"];
    let special = [words[0], words[2], words[3], words[5]];
    let source = template(text, "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "");
    let model = scripted::checkpoint(&source, &words, &special);
    let server = Server::serve(model.path(), "");
    assert_eq!(said(&server, &chat(&json!({}))), json!(["tool_calls", "Hm.", null, [["time", {}]]]));
    assert_eq!(said(&server, &chat(&json!({"guided_regex": "x", "tools": []}))), json!(["stop", "Hm.", "x", []]));
    let wanted = "hi:«[THINK]»Hm.«[/THINK]»«[TOOL_CALLS]»time«[ARGS]»{};[THINK][/THINK][TOOL_CALLS][ARGS]:";
    assert_eq!(sent_back(&server, &special), wanted);
}

#[test]
fn granites_calls_go_back_as_content_with_their_special_token() {
    let source = "{{ '<|tool_call|> JSON ' if tools }}{% for m in messages %}{{ m.content }}:{% endfor %}";
    let words = ["<|tool_call|>", r#"[{"name": "tide", "arguments": {"port": "<|tool_call|>"}}]"#];
    let model = scripted::checkpoint(source, &words, &words[..1]);
    let server = Server::serve(model.path(), "");
    assert_eq!(
        sent_back(&server, &words[..1]),
        r#"«<|tool_call|>» JSON hi:«<|tool_call|>»[{"name":"tide","arguments":{"port":"<|tool_call|>"}}]:<|tool_call|>:"#
    );
}

#[test]
fn harmony_is_forced_into_its_final_channel_by_a_constraint() {
    let text = "<|channel|>analysis<|message|>{{ m.thinking }}<|end|>";
    let call = "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}";
    // A scripted token cannot come twice, so the second header spells two of its markers.
    let rest = "assistant<|channel|>commentary to=functions.time<|message|>{}";
    let words = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", rest];
    let special = [words[0], words[2], words[4], words[5]];
    let model = scripted::checkpoint(&template(text, call, ""), &words, &special);
    let server = Server::serve(model.path(), "");
    assert_eq!(said(&server, &chat(&json!({}))), json!(["tool_calls", "Hm.", null, [["time", {}]]]));
    let constrained = chat(&json!({"guided_regex": "x", "tools": [], "return_token_ids": true}));
    assert_eq!(said(&server, &constrained), json!(["stop", "Hm.", "x", []]));
    let tokens = server.answer(CHAT, &constrained)["choices"][0]["token_ids"].take();
    let output = server.answer("/detokenize", &json!({"tokens": tokens}))["prompt"].take();
    assert!(crate::text(&output).contains("Hm.<|end|><|start|>assistant<|channel|>final<|message|>"), "{output}");

    let direct = merged(constrained, &json!({"reasoning_effort": "none"}));
    assert_eq!(said(&server, &direct), json!(["stop", null, "x", []]));
    let tokens = server.answer(CHAT, &direct)["choices"][0]["token_ids"].take();
    let output = server.answer("/detokenize", &json!({"tokens": tokens}))["prompt"].take();
    assert!(crate::text(&output).starts_with("<|channel|>final<|message|>x"), "{output}");

    // With tools it has a choice of channel, which its noise makes at random.
    let either = |seed| {
        said(
            &server,
            &chat(
                &json!({"guided_regex": "x", "seed": seed, "tools": [strict("time", json!({}))], "parallel_tool_calls": false}),
            ),
        )
    };
    let seen = Vec::from_iter((0..12).map(either));
    let possible = [json!(["stop", "Hm.", "x", []]), json!(["tool_calls", "Hm.", null, [["time", {}]]])];
    assert!(seen.iter().all(|it| possible.contains(it)) && possible.iter().all(|it| seen.contains(it)), "{seen:?}");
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

fn strict(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters, "strict": true}})
}

fn only_port(port: Value) -> Value {
    json!({"properties": {"port": port}, "required": ["port"], "additionalProperties": false})
}

#[test]
fn with_a_response_format_the_model_calls_or_answers_in_it() {
    let model = scripted::agent();
    let server = Server::serve(model.path(), "");
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"required": ["port"]}}}});
    let call = json!(["tool_calls", "Tides turn.", null, [["tide", {"port": "Hull"}]]]);
    assert_eq!(said(&server, &chat(&format)), call);

    let result = merged(format.clone(), &json!({"messages": [{"role": "tool", "content": "4 m"}]}));
    assert_eq!(said(&server, &chat(&result)), json!(["stop", null, r#"{"port": "Hull", "metres": 4}"#, []]));
    let only_time = json!({"mode": "required", "tools": [{"type": "function", "function": {"name": "time"}}]});
    let forced =
        json!({"tool_choice": {"type": "allowed_tools", "allowed_tools": only_time}, "parallel_tool_calls": false});
    assert_eq!(said(&server, &chat(&merged(result, &forced)))[3], json!([["time", {}]]));
}

#[test]
fn a_strict_call_is_constrained_from_its_opener_and_the_text_before_is_free() {
    let template = &template(THINK, "<tool_call>{{ f | tojson }}</tool_call>", "");
    let call = r#"{"name": "tide", "arguments": {"port": "Hull"}}"#;
    let model = scripted::checkpoint(template, &["<think>", "Hm.", "</think>", "Wait.\n", "<tool_call>", call], &[]);
    let server = Server::serve(model.path(), "");
    let request =
        chat(&json!({"tools": [strict("tide", only_port(json!({"const": "Oban"})))], "parallel_tool_calls": false}));
    assert_eq!(said(&server, &request), json!(["tool_calls", "Hm.", "Wait.", [["tide", {"port": "Oban"}]]]));
}

#[test]
fn a_strict_call_that_has_no_opener_is_validated() {
    let words = [r#"{"name": "tide", "parameters": {"#, r#""port": "Hull"}}"#];
    let model = scripted::checkpoint(&template("", "{{ f | tojson }}", ""), &words, &[]);
    let server = Server::serve(model.path(), "");
    let request = |port| chat(&json!({"tools": [strict("tide", only_port(json!({"const": port})))]}));
    assert_eq!(said(&server, &request("Hull")), json!(["tool_calls", null, null, [["tide", {"port": "Hull"}]]]));
    let (status, body) = server.post(CHAT, &request("Oban"));
    assert!(status == 422 && text(&body["error"]["message"]).contains(r#"call of "tide" misses"#), "{body}");
}

#[test]
fn a_strict_call_that_a_stop_string_cuts_is_an_error() {
    let model = scripted::agent();
    let server = Server::serve(model.path(), "");
    let tools = [strict("tide", only_port(json!({"const": "Hull"})))];
    for choice in ["auto", "required", "tide"] {
        let request =
            |stop| chat(&json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": false, "stop": stop}));
        assert_eq!(said(&server, &request("Oban"))[3], json!([["tide", {"port": "Hull"}]]));
        let (status, body) = server.post(CHAT, &request("Hull"));
        assert!(status == 422 && body["error"]["type"] == "schema_mismatch", "{choice}: {body}");
    }
}

#[test]
fn a_call_is_taken_back_once_however_a_client_has_filled_its_other_fields() {
    let model = scripted::agent();
    let server = Server::serve(model.path(), "");
    let function = json!({"name": "tide", "arguments": "{}"});
    let tokens = |fields: Value| {
        let messages = [json!({"role": "user", "content": "a"}), merged(json!({"role": "assistant"}), &fields)];
        server.answer("/tokenize", &json!({"messages": messages}))["count"].take()
    };
    let call = |kind| json!([{"type": kind, "function": function}]);
    for same in [
        json!({"tool_calls": call("")}),
        json!({"tool_calls": call("functionfunction")}),
        json!({"tool_calls": call("function"), "function_call": function}),
        json!({"function_call": function}),
    ] {
        assert_eq!(tokens(same), tokens(json!({"tool_calls": call("function")})));
    }
    for blank in [json!({}), json!({"name": "", "arguments": ""})] {
        assert_eq!(tokens(json!({"function_call": blank})), tokens(json!({})));
    }
}
