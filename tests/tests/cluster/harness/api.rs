//! A client of a model, at a pod, a Service or the gateway.

use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reqwest::blocking::Client;
use serde_json::{Value, json};

use super::{PATIENCE, text};

/// The same request always gets the same text.
#[derive(Clone)]
pub struct Api {
    url: String,
    model: String,
    key: String,
}

impl Api {
    pub fn new(url: String, model: &str) -> Self {
        Self { url, model: model.into(), key: String::new() }
    }

    pub fn with_key(self, key: &str) -> Self {
        Self { key: key.into(), ..self }
    }

    /// The pieces of a greedy completion of `tokens` tokens, as they come. It panics unless they end well.
    #[track_caller]
    pub fn stream(&self, tokens: u32) -> impl Iterator<Item = String> + use<> {
        let request = json!({
            "model": self.model, "prompt": "Once upon a time", "max_tokens": tokens,
            "temperature": 0, "ignore_eos": true, "stream": true,
        });
        let response =
            client().post(format!("{}/v1/completions", self.url)).bearer_auth(&self.key).json(&request).send();
        let response = response.expect("the request is taken");
        assert_eq!(response.status(), 200, "{:?}", response.text());
        let mut lines = BufReader::new(response).lines().map(|line| line.expect("the stream broke off"));
        let next = move || {
            let data = lines.find_map(|line| line.strip_prefix("data: ").map(String::from)).expect("it has no [DONE]");
            let event: Value = Some(data).filter(|data| data != "[DONE]")?.parse().expect("an event is JSON");
            assert!(event["error"].is_null(), "{event}");
            Some(text(&event["choices"][0]["text"]).to_owned())
        };
        std::iter::from_fn(next).fuse()
    }

    #[track_caller]
    pub fn complete(&self, tokens: u32) -> String {
        self.stream(tokens).collect()
    }

    /// Runs `meanwhile` while `clients` each ask for one completion after another. None may fail.
    pub fn under_load<T>(&self, clients: usize, tokens: u32, meanwhile: impl FnOnce() -> T) -> T {
        /// Stops the clients even if the test panics.
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _stop = Stop(&is_over);
            for _ in 0..clients {
                scope.spawn(|| {
                    while !is_over.load(Ordering::Relaxed) {
                        self.complete(tokens);
                    }
                });
            }
            meanwhile()
        })
    }
}

pub fn client() -> Client {
    let client = plimsoll_tests::plain_http().timeout(PATIENCE);
    client.connect_timeout(Duration::from_secs(5)).build().expect("a plain HTTP client")
}
