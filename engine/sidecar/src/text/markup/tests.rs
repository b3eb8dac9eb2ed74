use super::*;

/// The reasoning, the text, and each call as `name(arguments)`.
fn parts(thinking: Thinking, calls: Option<Calls>, output: &str) -> [String; 3] {
    let (reasoning, text, calls) = Splitter::new(thinking, calls).split_all(output.split_inclusive(|_| true));
    let calls = calls.into_iter().map(|call| format!("{}({})", call.name.unwrap(), call.arguments));
    [reasoning, text, calls.collect()]
}

fn free(format: CallFormat, most: usize) -> Option<Calls> {
    Some(Calls::Free { format, names: ["f".to_owned(), "g".to_owned()].into(), most })
}

#[track_caller]
fn assert_calls(format: CallFormat, output: &str, text: &str, calls: &str) {
    assert_eq!(parts(Thinking::Never, free(format, 9), output), ["", text, calls]);
}

#[test]
fn reasoning_is_only_what_opens_the_answer() {
    for (thinking, output, reasoning, text) in [
        (Thinking::Perhaps, "\n<think>\na < b\n</think>\n\nSo </think> it is. ", "a < b", "So </think> it is. "),
        (Thinking::Perhaps, " I <think>", "", " I <think>"),
        (Thinking::Perhaps, "<thi", "", "<thi"),
        (Thinking::Now, "cut </thi", "cut </thi", ""),
        (Thinking::Never, "<think>a</think>", "", "<think>a</think>"),
    ] {
        assert_eq!(parts(thinking, None, output), [reasoning, text, ""]);
    }
    let in_thought = "<think><tool_call>{\"name\": \"f\"}</think><tool_call>{\"name\": \"g\"}";
    assert_eq!(
        parts(Thinking::Perhaps, free(CallFormat::Hermes, 9), in_thought),
        ["<tool_call>{\"name\": \"f\"}", "", "g({})"]
    );
}

#[test]
fn hermes_calls_are_between_tags() {
    let call = |json: &str| format!("\n<tool_call>\n{json}\n</tool_call>");
    let (first, second) = (
        call(r#"{"name": "f", "arguments": {"a": "}\"</tool_call>é"}}"#),
        call(r#"{"arguments": {"b": {}}, "name": "g"}"#),
    );
    assert_calls(
        CallFormat::Hermes,
        &format!("Wait.{first}{second}\nDone"),
        "Wait.\nDone",
        r#"f({"a": "}\"</tool_call>é"})g({"b": {}})"#,
    );
    assert_calls(CallFormat::Hermes, &call(r#"{"name": "f", "arguments": "{\"a\": 1}"}"#), "", r#"f({"a": 1})"#);
    assert_calls(CallFormat::Hermes, &call(r#"{"name": "f", "note": {"a": 1}, "arguments": {}}"#), "", "f({})");
    assert_calls(CallFormat::Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": "#, "", r#"f({"a": )"#);
    assert_eq!(parts(Thinking::Never, free(CallFormat::Hermes, 1), &(second + &first))[2], r#"g({"b": {}})"#);
}

#[test]
fn llama_calls_are_the_whole_answer() {
    let two = r#" {"type": "function", "name": "f", "parameters": {"a": [1]}}; {"name": "g", "parameters": {}}"#;
    assert_calls(CallFormat::Llama3, two, "", r#"f({"a": [1]})g({})"#);
}

#[test]
fn mistral_calls_are_a_list_or_follow_their_names() {
    let list = r#"[TOOL_CALLS] [{"name": "f", "arguments": {"a": "]"}, "id": "abc"}, {"name": "g", "arguments": {}}]"#;
    assert_calls(CallFormat::Mistral, list, "", r#"f({"a": "]"})g({})"#);
    assert_calls(
        CallFormat::Mistral,
        r#"Yes[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]x[ARGS]{}"#,
        "Yes",
        r#"f({"a": 1})g({})"#,
    );
    assert_eq!(
        ["call_abcdefghijkl", "a-1"].map(|id| CallFormat::Mistral.fit_id(id.into())),
        ["defghijkl", "0000000a1"]
    );
}

#[test]
fn what_is_no_call_stays_in_the_text() {
    for (format, text) in [
        (CallFormat::Llama3, r#"{"name": "Ada", "parameters": {}} is JSON"#),
        (CallFormat::Llama3, r#"Try {"name": "f", "parameters": {}}"#),
        (CallFormat::Hermes, "a <tool> b <tool_call> c </tool_call> \n"),
        (CallFormat::Hermes, "<tool_call>{'name': 'f'}</tool_call> <tool_call>{\"name\": \"f"),
        (CallFormat::Mistral, "[1] [TOOL_CALLS] none here [TOOL"),
    ] {
        assert_calls(format, text, text, "");
    }
}
