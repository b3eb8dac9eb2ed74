//! Published chat templates, against transformers' rendering of them.
//!
//! `TEMPLATES=FOLDER PYTHON=PYTHON_WITH_TRANSFORMERS cargo test --workspace --test published -- --ignored`
#![allow(clippy::unwrap_used)]

use std::io::{Seek, Write};
use std::process::{Command, Stdio};
use std::{env, fs};

use plimsoll_text::{ChatOptions, ChatTemplate, Message, Turn};
use serde_json::{Value, json};

fn chats() -> Vec<Value> {
    let say = |role, content| json!({"role": role, "content": content});
    let of = |name| json!({"type": name, "description": "A <détail>'s \"use\".\nMore.\n"});
    let properties = json!({
        "port": of("string"),
        "depth": {"type": "number", "description": "Metres.", "default": 0.00001, "maximum": 1e21, "minimum": -2.0},
        "unit": {"type": "string", "description": "Unit.", "enum": ["m", "it's"], "default": "m"},
        "exact": {"type": ["boolean", "null"], "description": "Exact.", "default": null, "examples": [true, 1e-7]},
        "marks": {"type": "array", "description": "Marks.", "items": {"type": "object", "properties": {"a": of("integer")}}},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["port"]});
    let tool = |name, parameters| json!({"type": "function", "function": {"name": name, "description": "Looks up.\n", "parameters": parameters}});
    let tools = json!([tool("tide", parameters), tool("time", json!({"type": "object", "properties": {}}))]);
    let arguments = json!({"port": "Köln's", "depth": 0.00001, "exact": true, "unit": null, "marks": [{"a": 1e21, "b": "x\n\"'"}, false]});
    let call = json!({"id": "abc123XYZ", "type": "function", "function": {"name": "tide", "arguments": arguments}});
    let called = json!({"role": "assistant", "content": "", "reasoning_content": "Hm.\n", "thinking": "Hm.\n", "tool_calls": [call]});
    let result = json!({"role": "tool", "content": "{\"m\": 4.1}", "tool_call_id": "abc123XYZ", "name": "tide"});
    let (system, user) = (say("system", " Be brief.\n"), say("user", "Tide?\n\n  né 🙂 "));
    let answer = say("assistant", "<think>\nHm.\n</think>\n\nHigh. ");
    let chats = [
        json!({"messages": [user]}),
        json!({"messages": [system, user, answer, user], "enable_thinking": false}),
        json!({"messages": [user, answer], "add_generation_prompt": false}),
        json!({"messages": [user], "documents": [{"doc_id": 1, "title": "Almanac", "text": "High at noon."}]}),
        json!({"messages": [system, user], "tools": tools, "enable_thinking": true}),
        json!({"messages": [user, called, result], "tools": tools}),
        json!({"messages": [user, called, result, answer, user], "tools": tools}),
    ];
    let complete = |mut chat: Value| {
        (chat["bos_token"], chat["eos_token"]) = ("<s>".into(), "</s>".into());
        chat.as_object_mut().unwrap().entry("add_generation_prompt").or_insert(true.into());
        chat
    };
    chats.map(complete).into()
}

fn render(template: &ChatTemplate, chat: &Value) -> Result<String, String> {
    let mut variables = chat.as_object().unwrap().clone();
    let mut list = |name| variables.remove(name).and_then(|it| it.as_array().cloned()).unwrap_or_default();
    let (messages, tools) = (list("messages"), list("tools"));
    let message = |given: Value| Message { overrides: given.as_object().unwrap().clone(), ..Message::default() };
    let turn = if chat["add_generation_prompt"] == true { Turn::New } else { Turn::Unopened };
    template.render(&Vec::from_iter(messages.into_iter().map(message)), &ChatOptions { turn, tools: &tools, variables })
}

/// Each template's prompt for each chat.
fn by_transformers(templates: &[String], chats: &[Value]) -> Vec<Vec<Option<String>>> {
    let mut input = tempfile::tempfile().unwrap();
    write!(input, "{}", json!({"templates": templates, "chats": chats})).and_then(|()| input.rewind()).unwrap();
    let mut python = Command::new(env::var("PYTHON").unwrap_or("python3".into()));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/render_templates.py"));
    let output = python.env("TZ", "UTC").stdin(input).stderr(Stdio::inherit()).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Jinja2 escapes for HTML whatever is added to a string marked safe, and nothing can change how `~` spells a float.
fn differs_as_documented(source: &str, prompt: &str, wanted: &str) -> bool {
    let entities = [("&#34;", "\""), ("&#39;", "'"), ("&lt;", "<"), ("&gt;", ">"), ("&amp;", "&")];
    let floats = [("1000000000000000000000.0", "1e+21"), ("0.00001", "1e-05")];
    let replaced =
        |text: &str, pairs: &[(&str, &str)]| pairs.iter().fold(text.into(), |it: String, (a, b)| it.replace(a, b));
    (source.contains("|safe +") && prompt == replaced(wanted, &entities))
        || (source.contains('~') && replaced(prompt, &floats) == wanted)
}

/// The text round the first place where it differs from `other`.
fn difference<'a>(text: &'a str, other: &str) -> &'a str {
    let same = text.bytes().zip(other.bytes()).take_while(|(one, other)| one == other).count();
    &text[text.floor_char_boundary(same.saturating_sub(30))..text.floor_char_boundary(same + 40)]
}

#[test]
#[ignore = "needs a folder of chat templates in TEMPLATES, and transformers"]
fn all_that_transformers_renders_is_rendered_alike() {
    let files = Vec::from_iter(fs::read_dir(env::var("TEMPLATES").unwrap()).unwrap().map(|file| file.unwrap().path()));
    let (sources, chats) = (Vec::from_iter(files.iter().map(|file| fs::read_to_string(file).unwrap())), chats());
    let (mut compared, mut differences) = (0, Vec::new());
    for ((file, source), prompts) in files.iter().zip(&sources).zip(by_transformers(&sources, &chats)) {
        let template = ChatTemplate::new(source);
        for (index, wanted) in prompts.into_iter().enumerate().filter_map(|(index, it)| Some((index, it?))) {
            compared += 1;
            let problem = match render(&template, &chats[index]) {
                Ok(prompt) if prompt == wanted => continue,
                Ok(prompt) if differs_as_documented(source, &prompt, &wanted) => {
                    println!("{}, chat {index}: differs as documented", file.display());
                    continue;
                }
                Ok(prompt) => format!("{:?}, not {:?}", difference(&prompt, &wanted), difference(&wanted, &prompt)),
                Err(problem) => problem,
            };
            differences.push(format!("{}, chat {index}: {problem}", file.display()));
        }
    }
    println!("{compared} prompts of {} templates were compared", files.len());
    assert!(compared > 0 && differences.is_empty(), "{}", differences.join("\n"));
}
