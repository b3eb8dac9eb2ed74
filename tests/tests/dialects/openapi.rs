//! The OpenAPI document against the server that serves it.

use plimsoll_tests::models::{TIED, tiny};
use plimsoll_tests::server::{CHAT, COMPLETIONS, Server};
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
        let sglang = json!({"text": "a", "sampling_params": {"max_new_tokens": 2}});
        let tgi = json!({"inputs": "a", "parameters": {"max_new_tokens": 2}});
        let places = [
            ("CompletionRequest", COMPLETIONS, json!({"prompt": "a", "max_tokens": 2}), ""),
            ("ChatRequest", CHAT, json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}), ""),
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

#[test]
fn each_parameter_that_it_lists_is_read() {
    let server = Server::serve(&tiny(TIED), "--max-context 64");
    for place in Place::all(&server) {
        server.answer(place.route, &place.with([]));
        for name in &place.parameters {
            // No parameter takes both.
            let answers =
                [json!([[["?"]]]), json!(-0.5e9)].map(|value| server.post(place.route, &place.with([(name, value)])));
            let is_named =
                |(status, answer): &(u16, Value)| matches!(status, 400 | 422) && answer.to_string().contains(name);
            assert!(answers.iter().any(is_named), "{name} of {}: {answers:?}", place.route);
        }
    }
}
