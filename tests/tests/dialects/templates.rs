//! Chat templates as they really come.

use std::fs;

use plimsoll_tests::models::{TIED, copy_of, merged, patch};
use plimsoll_tests::server::Server;
use serde_json::{Value, json};

use crate::text;

fn prompt(server: &Server, changes: &Value) -> String {
    let chat = merged(json!({"messages": [{"role": "user", "content": "{{ 7 * 7 }} "}]}), changes);
    let tokens = server.answer("/tokenize", &chat)["tokens"].take();
    text(&server.answer("/detokenize", &json!({"tokens": tokens}))["prompt"]).into()
}

fn serve(template: &str) -> Server {
    let model = copy_of(TIED);
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    Server::serve(model.path(), "")
}

#[test]
fn a_conversation_with_tools_gets_the_template_for_them() {
    let tool_use = "{{ tools | tojson }}{% for m in messages %}|{{ m.tool_call_id }}{{ m.reasoning_content }}\
                    {% for call in m.tool_calls %}{{ call.id }}={{ call.function.arguments.port }}{% endfor %}{% endfor %}";
    let messages = json!([
        {"role": "assistant", "reasoning": "hm", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{\"port\": \"Hull\"}"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "high"},
    ]);
    let with_tools = json!({"messages": messages, "tools": [{"type": "function", "function": {"name": "<é>"}}]});

    let (listed, filed) = (copy_of(TIED), copy_of(TIED));
    fs::remove_file(listed.path().join("chat_template.jinja")).unwrap();
    let list = json!([{"name": "tool_use", "template": tool_use}, {"name": "default", "template": "plain"}]);
    patch(&listed.path().join("tokenizer_config.json"), &json!({"chat_template": list}));
    fs::create_dir(filed.path().join("additional_chat_templates")).unwrap();
    fs::write(filed.path().join("additional_chat_templates/tool_use.jinja"), tool_use).unwrap();
    fs::write(filed.path().join("chat_template.jinja"), "\u{feff}plain\r\n").unwrap();
    for model in [listed, filed] {
        let server = Server::serve(model.path(), "");
        assert_eq!(prompt(&server, &json!({"tools": []})), "plain");
        assert_eq!(prompt(&server, &with_tools), r#"[{"type": "function", "function": {"name": "<é>"}}]|hma=Hull|a"#);
    }
}

#[test]
fn broken_arguments_and_thinking_parts_can_be_sent_back() {
    let server = serve(
        "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }}\
         {% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}",
    );
    let calls =
        ["{\"port\": \"Hu", "null", "[]", "{\"a\":1}"].map(|it| json!({"function": {"name": "f", "arguments": it}}));
    let parts = json!([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "So"}]);
    let messages = json!([{"role": "assistant", "content": parts, "tool_calls": calls}]);
    assert_eq!(prompt(&server, &json!({"messages": messages})), r#"hm|So{}{}{}{"a": 1}"#);
}

#[test]
fn older_shapes_of_messages_and_lone_surrogates_are_served() {
    let server = serve(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\
         {% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %};{% endfor %}",
    );
    let messages = json!([
        {"role": "assistant", "content": null, "refusal": "No."},
        {"role": "assistant", "function_call": {"name": "f", "arguments": r#"{"a": "\ud83d"}"#}},
        {"role": "function", "name": "f", "content": null},
    ]);
    let wanted = "assistant:No.;assistant:{\"name\": \"f\", \"arguments\": {\"a\": \"\u{fffd}\"}};tool:;";
    assert_eq!(prompt(&server, &json!({"messages": messages})), wanted);
    let tokens = |text| {
        let body = format!(r#"{{"messages": [{{"role": "user", "content": "cut {text}"}}]}}"#);
        server.post_raw("/tokenize", body).error_for_status().unwrap().text().unwrap()
    };
    assert_eq!(tokens(r"\ud83d"), tokens("\u{fffd}"));
}

#[test]
fn a_forced_call_and_its_results_go_back_into_a_template_that_knows_no_tools() {
    let server = serve(
        "{% for m in messages %}{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}\
         {{ m.content }};{% endfor %}",
    );
    let say = |role, content| json!({"role": role, "content": content});
    let called = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]});
    let messages = json!([say("user", "a"), called, say("tool", "b"), say("tool", "c"), say("user", "d")]);
    assert_eq!(prompt(&server, &json!({"messages": messages})), "a;[{\"name\":\"f\",\"arguments\":{}}];b\n\nc\n\nd;");
    let (status, body) = server.post("/tokenize", &json!({"messages": [say("user", "a"), say("user", "b")]}));
    assert!(status == 400 && text(&body["error"]["message"]).contains("alternate"), "{body}");
}

#[test]
fn the_request_decides_how_the_prompt_ends() {
    let server = serve(
        "{% for m in messages %}\n  {% generation %}\n[{{ m.content | trim }}]\n  {%- endgeneration %}\n{% endfor %}\
         {{ 'go' if add_generation_prompt }}{{ '!' if enable_thinking is false }}",
    );
    assert_eq!(prompt(&server, &json!({})), "[{{ 7 * 7 }}]go");
    assert_eq!(prompt(&server, &json!({"add_generation_prompt": false})), "[{{ 7 * 7 }}]");
    assert_eq!(prompt(&server, &json!({"continue_final_message": true})), "[{{ 7 * 7 }}");
    assert_eq!(prompt(&server, &json!({"chat_template_kwargs": {"enable_thinking": false}})), "[{{ 7 * 7 }}]go!");
}

#[test]
fn python_methods_and_the_date_are_there() {
    let server = serve(
        "{{ 'a.b.c'.rsplit('.', 1)[0].removeprefix('a') }} {{ 'k=v'.partition('=')[2].upper() }} \
         {{ 'abc'[::-1] }} {{ strftime_now('%d %b %Y %Z').split() | length }}",
    );
    assert_eq!(prompt(&server, &json!({})), ".b V cba 4");
}

#[test]
fn tokenize_shows_the_prompt_that_a_constrained_chat_has() {
    let server = serve("{{ 'plain' if enable_thinking is false else 'think' }}");
    assert_eq!(prompt(&server, &json!({})), "think");
    assert_eq!(prompt(&server, &json!({"response_format": {"type": "json_object"}})), "plain");
}

#[test]
fn system_messages_are_joined_only_for_a_template_that_would_lose_some() {
    let all = "{% for m in messages %}[{{ m.content }}]{% endfor %}";
    let first = all.replace("in messages", "in messages if m.role != 'system' or m == messages[0]");
    let messages = [("system", "a"), ("developer", "b"), ("user", "c"), ("system", "d")];
    let chat = json!({"messages": messages.map(|(role, content)| json!({"role": role, "content": content}))});
    assert_eq!([all, &first].map(|it| prompt(&serve(it), &chat)), ["[a][b][c][d]", "[a\n\nb\n\nd][c]"]);
}

#[test]
fn a_tool_needs_no_description_and_an_effort_turns_thinking_on() {
    let server = serve(
        "{% for tool in tools or [] %}{{ '// ' + tool.function.description }}\
         {{ '= ' + tool.function.parameters.properties.days.default }}{% endfor %}{{ thinking and enable_thinking }}",
    );
    let parameters = json!({"properties": {"days": {"enum": [1, 2], "default": 2}}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": parameters}}]);
    assert_eq!(prompt(&server, &json!({"tools": tools, "tool_choice": "none"})), "// = 2");
    assert_eq!(prompt(&server, &json!({"reasoning_effort": "high"})).to_lowercase(), "true");
}
