//! A gateway in this process, which the test tells what the cluster would.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use clap::Parser;
use plimsoll_gateway::{Endpoint, Gateway, Listing, ModelId, Settings, Stage};
use plimsoll_http::listen;
use plimsoll_tests::models::{TIED, tiny};
use plimsoll_tests::server::Server;
use plimsoll_tests::{PATIENCE, eventually, plain_http};
use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

/// The completions of the model that most tests use.
pub const COMPLETIONS: &str = "/team/chat/v1/completions";

pub struct Front {
    pub gateway: Arc<Gateway>,
    pub address: SocketAddr,
    pub serving: tokio::task::JoinHandle<()>,
    pub client: Client,
    pub admin: SocketAddr,
    _runtime: Runtime,
}

pub fn id(model: &str) -> ModelId {
    let (namespace, name) = model.split_once('/').unwrap();
    ModelId::new(namespace, name)
}

pub fn listing(names: &[&str]) -> Listing {
    let served_names = names.iter().map(|&name| name.into()).collect();
    Listing { served_names, state: "Its state: Loading".into(), ..Listing::default() }
}

/// A real server of a tiny checkpoint, and where it listens.
pub fn real(flags: &str) -> (Server, Endpoint) {
    real_of(&tiny(TIED), flags)
}

pub fn real_of(model: &Path, flags: &str) -> (Server, Endpoint) {
    let server = Server::serve(model, &format!("--threads 1 {flags}"));
    let endpoint = Endpoint { api: server.api.parse().unwrap(), admin: server.admin.parse().unwrap(), keys: None };
    (server, endpoint)
}

pub fn question() -> Value {
    json!({"prompt": "The tide", "max_tokens": 4, "temperature": 0, "ignore_eos": true})
}

impl Front {
    /// It knows `team/chat`, with no replica.
    pub fn start(flags: &str) -> Self {
        let gateway = Gateway::new(Settings::parse_from(["gateway"].into_iter().chain(flags.split_whitespace())));
        gateway.directory.set_model(&id("team/chat"), Some(listing(&["chat"])));
        gateway.stage.send_replace(Stage::Serving);

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let [api, admin] = runtime.block_on(async { [(); 2].map(|()| listen(([127, 0, 0, 1], 0).into()).unwrap()) });
        let (address, admin_address) = (api.local_addr().unwrap(), admin.local_addr().unwrap());
        let (one, other) = (gateway.clone(), gateway.clone());
        let serving = runtime.spawn(async move { one.serve(api).await });
        runtime.spawn(async move { other.serve_admin(admin).await });

        let client = plain_http().timeout(PATIENCE).build().unwrap();
        Self { gateway, address, serving, client, admin: admin_address, _runtime: runtime }
    }

    /// Gives `team/chat` a ready replica.
    pub fn add(&self, name: &str, endpoint: Endpoint) {
        self.gateway.directory.set_replica(&id("team/chat"), name, Some(endpoint));
    }

    pub fn get(&self, path: &str) -> Response {
        self.client.get(format!("http://{}{path}", self.address)).send().unwrap()
    }

    pub fn request(&self, path: &str, body: &Value) -> RequestBuilder {
        self.client.post(format!("http://{}{path}", self.address)).json(body)
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.request(path, body).send().unwrap()
    }

    /// Asks `team/chat` a question, on a thread of its own.
    pub fn ask(&self) -> JoinHandle<Response> {
        send(self.request(COMPLETIONS, &question()))
    }

    /// Waits until the operator would be told that so many wait for `team/chat`.
    #[track_caller]
    pub fn await_held(&self, count: u32) {
        let held = || self.gateway.held_requests().counts.get("team/chat").copied().unwrap_or(0);
        eventually(&format!("{count} are held"), || (held() == count).then_some(()));
    }

    pub fn admin(&self, path: &str) -> Response {
        self.client.get(format!("http://{}{path}", self.admin)).send().unwrap()
    }

    /// Waits until a series, written without `plimsoll_gateway_` and without the labels of `team/chat`, has a value.
    #[track_caller]
    pub fn await_metric(&self, line: &str) {
        let plain = |text: String| {
            text.replace(r#"model="chat",namespace="team""#, "").replace("{,", "{").replace(",}", "}").replace("{}", "")
        };
        let scrape = || plain(self.admin("/metrics").text().unwrap());
        eventually(line, || scrape().contains(&format!("\nplimsoll_gateway_{line}\n")).then_some(()));
    }
}

pub fn send(request: RequestBuilder) -> JoinHandle<Response> {
    thread::spawn(|| request.send().unwrap())
}

/// Which replica gave an answer that succeeded.
#[track_caller]
pub fn answerer(response: Response) -> String {
    assert_eq!(response.status(), 200, "{}", response.text().unwrap());
    response.headers()["x-plimsoll-replica"].to_str().unwrap().into()
}

#[track_caller]
pub fn assert_refused(response: Response, status: u16, words: &str) {
    let (given, is_retried) = (response.status(), response.headers().contains_key("retry-after"));
    let error = response.json::<Value>().unwrap()["error"].take();
    assert!(given == status && error["message"].as_str().unwrap().contains(words), "{given}: {error}");
    assert_eq!(is_retried, [429, 503].contains(&status));
}
