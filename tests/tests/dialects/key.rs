//! The API key.

use plimsoll_tests::models::{TIED, tiny};
use plimsoll_tests::program::{plimsoll, run};
use plimsoll_tests::server::{COMPLETIONS, Server};
use reqwest::blocking::Client;
use serde_json::json;

const KEY: &str = "load-line-42";

#[test]
fn every_route_but_health_needs_the_key_and_neither_it_nor_a_prompt_is_logged() {
    let mut command = plimsoll("serve");
    command.arg(tiny(TIED)).env("PLIMSOLL_API_KEY", format!("{KEY}\r\n")).env("RUST_LOG", "trace");
    let server = Server::start(&mut command).ready();
    let client = Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
    let status = |authorization: &str| {
        let request = client.post(format!("http://{}{COMPLETIONS}", server.api)).header("authorization", authorization);
        request.json(&json!({"prompt": "a private matter"})).send().unwrap().status().as_u16()
    };
    assert_eq!([format!("Bearer {KEY}"), format!("bearer  {KEY}")].map(|right| status(&right)), [200; 2]);
    for wrong in ["", "Bearer", KEY, &format!("Basic  {KEY}"), &format!("Bearer {KEY}x"), "Bearer load-line-4"] {
        assert_eq!(status(wrong), 401, "{wrong}");
    }

    assert_eq!(["/v1/models", "/info", "/nowhere", "/health"].map(|route| server.get(route).0), [401, 401, 401, 200]);
    assert_eq!(server.post_raw(COMPLETIONS, vec![b' '; 1 << 20]).headers()["www-authenticate"], "Bearer");
    assert_eq!(server.post("/generate", &json!({"inputs": "a"})).1["error_type"], "authentication_error");
    let told = server.process.log() + &server.admin("/report").1 + &run(command.arg("--help")).success();
    assert!(!told.contains(KEY) && !told.contains("private matter"));
}

#[test]
fn an_empty_key_does_not_leave_the_api_open() {
    run(plimsoll("serve --port 0 --admin-port 0 --api-key").arg("\n").arg(tiny(TIED))).assert_refused(1, "not empty");
}
