//! The OpenAPI document against the server that serves it.

use std::collections::BTreeSet;
use std::path::Path;

use plimsoll_tests::models::{TIED, tiny};
use plimsoll_tests::server::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server};
use serde_json::{Value, json};

use crate::text;

/// An object of parameters in a valid request.
#[derive(Clone, Debug)]
pub struct Place {
    pub route: &'static str,
    request: Value,
    pointer: &'static str,
    /// As the document lists them.
    pub parameters: Vec<String>,
}

impl Place {
    pub fn all(server: &Server) -> Vec<Self> {
        let document: Value = server.get("/openapi.json").1.parse().unwrap();
        let chat = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 2});
        let sglang = json!({"text": "a", "sampling_params": {"max_new_tokens": 2}});
        let tgi = json!({"inputs": "a", "parameters": {"max_new_tokens": 2}});
        let places = [
            ("CompletionRequest", COMPLETIONS, json!({"prompt": "a", "max_tokens": 2}), ""),
            ("ChatRequest", CHAT, chat.clone(), ""),
            ("ResponsesRequest", RESPONSES, json!({"input": "a", "max_output_tokens": 2}), ""),
            ("MessagesRequest", MESSAGES, chat, ""),
            ("SglangRequest", "/generate", sglang.clone(), ""),
            ("SglangSampling", "/generate", sglang, "/sampling_params"),
            ("TgiRequest", "/", tgi.clone(), ""),
            ("TgiParameters", "/generate", tgi, "/parameters"),
            ("TokenizeRequest", "/tokenize", json!({"prompt": "a"}), ""),
            ("DetokenizeRequest", "/detokenize", json!({"tokens": [5]}), ""),
        ];
        let place = |(schema, route, request, pointer)| {
            let parameters = properties(&document, &document["components"]["schemas"][schema]);
            Self { route, request, pointer, parameters }
        };
        places.map(place).into()
    }

    pub fn with<'a>(&self, changes: impl IntoIterator<Item = (&'a String, Value)>) -> Value {
        let mut request = self.request.clone();
        changes.into_iter().for_each(|(name, value)| request.pointer_mut(self.pointer).unwrap()[name] = value);
        request
    }
}

fn properties(document: &Value, schema: &Value) -> Vec<String> {
    let bases = schema["allOf"].as_array().into_iter().flatten();
    let inherited = bases.flat_map(|base| properties(document, document.pointer(&text(&base["$ref"])[1..]).unwrap()));
    inherited.chain(schema["properties"].as_object().unwrap().keys().cloned()).collect()
}

#[test]
fn each_path_takes_the_methods_that_it_lists() {
    let server = Server::serve(&tiny(TIED), "--served-name name");
    let document: Value = server.get("/openapi.json").1.parse().unwrap();
    for (path, methods) in document["paths"].as_object().unwrap() {
        let route = path.replace(['{', '}'], "");
        assert_eq!(server.get(&route).0, if methods["get"].is_null() { 405 } else { 200 }, "{path}");
        assert_eq!(server.post_raw(&route, "{}").status() == 405, methods["post"].is_null(), "{path}");
    }
}

/// No parameter takes both.
fn bad_values() -> [Value; 2] {
    [json!([[["?"]]]), json!(-0.5e9)]
}

/// The server's refusal of a bad value for `name`, if it reads that parameter.
fn refusal(server: &Server, place: &Place, name: &String) -> Option<String> {
    bad_values().into_iter().find_map(|value| {
        let (status, answer) = server.post(place.route, &place.with([(name, value)]));
        Some(answer.to_string()).filter(|answer| matches!(status, 400 | 422) && answer.contains(name))
    })
}

#[test]
fn each_parameter_that_it_lists_is_read() {
    let server = Server::serve(&tiny(TIED), "--max-context 64");
    for place in Place::all(&server) {
        server.answer(place.route, &place.with([]));
        for name in &place.parameters {
            assert!(refusal(&server, &place, name).is_some(), "{name} of {} is not read", place.route);
        }
    }
}

/// Parameters are read by name, so each is one of these.
fn quoted_names(path: &Path) -> BTreeSet<String> {
    if let Ok(entries) = path.read_dir() {
        return entries.flat_map(|entry| quoted_names(&entry.unwrap().path())).collect();
    }
    let is_name = |text: &&str| !text.is_empty() && text.chars().all(|it| matches!(it, 'a'..='z' | '0'..='9' | '_'));
    std::fs::read_to_string(path).unwrap().split('"').filter(is_name).map(String::from).collect()
}

/// Those of `names` that the server takes as parameters. Most are not, so they are tried many at a time.
fn taken<'a>(server: &Server, place: &Place, names: &[&'a String]) -> Vec<&'a String> {
    let is_ignored =
        |value: Value| server.post(place.route, &place.with(names.iter().map(|&name| (name, value.clone())))).0 == 200;
    match names {
        [name] => {
            Vec::from_iter(refusal(server, place, name).filter(|it| !it.contains("not supported")).map(|_| *name))
        }
        _ if bad_values().into_iter().all(is_ignored) => Vec::new(),
        _ => names.chunks(names.len().div_ceil(2)).flat_map(|half| taken(server, place, half)).collect(),
    }
}

#[test]
fn each_parameter_that_is_read_is_listed() {
    let mut names = quoted_names(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/sidecar/src/dialect"));
    // It would turn SGLang's request into TGI's, which lists it.
    assert!(names.remove("inputs"));
    let server = Server::serve(&tiny(TIED), "--max-context 64");
    let mut unlisted = Vec::new();
    for place in Place::all(&server) {
        let others: Vec<_> = names.iter().filter(|name| !place.parameters.contains(name)).collect();
        let found = taken(&server, &place, &others);
        unlisted.extend(found.iter().map(|name| format!("{}{}: {name}", place.route, place.pointer)));
    }
    assert!(unlisted.is_empty(), "openapi.json lacks {unlisted:#?}");
}
