//! The commands that are clients of a server, and the shell's completions.

mod bench;
mod chat;

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use plimsoll_tests::program::{plimsoll, run};
use serde_json::{Value, json};

/// Stands in for another kind of server, or for a faulty one. It wants the API key `key`.
struct Scripted {
    url: String,
    /// The bodies that its two generating routes have had.
    asked: Arc<Mutex<Vec<Value>>>,
    _runtime: tokio::runtime::Runtime,
}

impl Scripted {
    fn new(answer: fn(&Value) -> (u16, String)) -> Self {
        let asked = Arc::<Mutex<Vec<Value>>>::default();
        let record = Arc::clone(&asked);
        let routes = Router::new().fallback(move |uri: Uri, headers: HeaderMap, body: String| async move {
            let (status, text) = match uri.path() {
                _ if headers.get("authorization").is_none_or(|given| given != "Bearer key") => (401, "who?".into()),
                "/v1/models" => (200, json!({"data": [{"id": "scripted"}]}).to_string()),
                "/v1/completions" | "/v1/chat/completions" => {
                    record.lock().unwrap().push(body.parse().unwrap());
                    answer(&body.parse().unwrap())
                }
                _ => (404, String::new()),
            };
            (StatusCode::from_u16(status).unwrap(), text)
        });
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        runtime.spawn(async { axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), routes).await });
        Self { url, asked, _runtime: runtime }
    }

    fn asked(&self) -> Vec<Value> {
        self.asked.lock().unwrap().clone()
    }
}

fn events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!(": still here\r\n\r\ndata:{chunk}\r\n\r\n")).collect()
}

#[test]
fn a_shell_completes_commands_and_flags() {
    let script = run(&mut plimsoll("completions bash")).success();
    let complete =
        r#"COMP_WORDS=(plimsoll bench --seq) COMP_CWORD=2; _plimsoll plimsoll --seq bench; echo "${COMPREPLY[@]}""#;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script + complete).unwrap();
    assert_eq!(run(std::process::Command::new("bash").arg(file.path())).success(), "--sequence-length\n");
    for shell in ["zsh", "fish"] {
        assert!(run(plimsoll("completions").arg(shell)).success().contains("max-context"));
    }
    run(&mut plimsoll("completions cmd")).assert_refused(2, "possible values: bash");
}
