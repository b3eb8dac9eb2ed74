//! `plimsoll chat`.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

use plimsoll_tests::eventually;
use plimsoll_tests::models::{TIED, copy_of, patch, tiny};
use plimsoll_tests::program::{Outcome, plimsoll, run};
use plimsoll_tests::server::{CHAT, Server};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Scripted, events};

fn chat(url: &str, flags: &str, input: &str) -> Outcome {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    run(plimsoll(&format!("chat --api-key key --url {url} {flags}")).stdin(File::open(&file).unwrap()))
}

fn turns(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, text)| json!({"role": role, "content": text})).collect()
}

#[test]
fn piped_lines_get_the_answers_that_the_api_gives() {
    let server = Server::serve(&tiny(TIED), "--max-context 256");
    let answer = |messages| {
        let answer = server.answer(CHAT, &json!({"messages": turns(messages), "max_tokens": 6, "temperature": 0}));
        answer["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
    };
    let first = answer(&[("user", "one")]);
    let history = [("user", "one"), ("assistant", &first), ("user", "two")];
    let shown = chat(&server.api, "--max-tokens 6 --temperature 0", "one\ntwo").success();
    assert_eq!(shown, plimsoll_client::printable(&format!("{first}\n{}\n", answer(&history))));
    chat(&server.api, "--max-tokens 300", "one\ntwo").assert_refused(1, "context length is 256");
}

#[test]
fn it_keeps_the_history_as_it_came_and_shows_no_escape() {
    const TEXT: &str = "\x1b]52;c;aGk=\x07ok";
    let server = Scripted::new(|_| {
        let deltas = [json!({"reasoning_content": "\x1b[2Jhm"}), json!({"content": TEXT})];
        (200, events(deltas.map(|delta| json!({"choices": [{"delta": delta}]}))) + "data: [DONE]\n\n")
    });
    let outcome =
        chat(&server.url, "--system Brief.", "\u{feff}one\r\n\r\ntwo\r\n/clear\r\nthree\r\n/exit\r\nfour\r\n");
    assert_eq!(outcome.stderr, "\\u{1b}[2Jhm".repeat(3));
    assert_eq!(outcome.success(), "\\u{1b}]52;c;aGk=\\u{7}ok\n".repeat(3));
    let system = ("system", "Brief.");
    assert_eq!(
        server.asked().iter().map(|request| request["messages"].clone()).collect::<Vec<_>>(),
        [
            turns(&[system, ("user", "one")]),
            turns(&[system, ("user", "one"), ("assistant", TEXT), ("user", "two")]),
            turns(&[system, ("user", "three")]),
        ]
    );
}

#[test]
fn at_a_terminal_ctrl_c_cancels_the_answer_and_the_chat_goes_on() {
    // With no end-of-text token, an answer would take many minutes to fill this context.
    let model = copy_of(TIED);
    patch(&model.path().join("config.json"), &json!({"max_position_embeddings": 200_000, "eos_token_id": []}));
    patch(&model.path().join("generation_config.json"), &json!({"eos_token_id": []}));
    let server = Server::serve(model.path(), "--threads 1 --random-weights");

    let (screen, mut terminal) = (NamedTempFile::new().unwrap(), Command::new("script"));
    terminal.args(["-qec", r#"exec "$PROGRAM" chat --temperature 0 --url "$URL""#, "/dev/null"]);
    terminal.envs([("SHELL", "/bin/sh"), ("URL", &server.api)]).env("PROGRAM", plimsoll("").get_program());
    let mut terminal = terminal.stdin(Stdio::piped()).stdout(screen.reopen().unwrap()).spawn().unwrap();
    let mut keyboard = terminal.stdin.take().unwrap();
    let prompts = || String::from_utf8_lossy(&fs::read(&screen).unwrap()).matches(">>> ").count();

    for (earlier, keys) in ["hello\r", "again\r"].into_iter().enumerate() {
        eventually("it prompts", || (prompts() > earlier).then_some(()));
        keyboard.write_all(keys.as_bytes()).unwrap();
        server.await_report("it is answering", |report| report["requests"]["running"] == 1);
        keyboard.write_all(b"\x03").unwrap();
        server.await_report("the answer is cancelled", |report| report["requests"]["running"] == 0);
    }
    eventually("it prompts", || (prompts() > 2).then_some(()));
    keyboard.write_all(b"\x04").unwrap();
    assert!(terminal.wait().unwrap().success());
}
