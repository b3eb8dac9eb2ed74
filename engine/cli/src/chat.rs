//! `plimsoll chat`. Answers go to standard output, and all else to standard error.

use std::io::{self, BufRead, IsTerminal, Write};
use std::thread;

use clap::Args;
use plimsoll_client::{Endpoint, Events, printable};
use plimsoll_protocol::Failure;
use serde_json::{Value, json};
use tokio::signal::ctrl_c;
use tokio::sync::mpsc::channel;

use crate::commands::failed;
use crate::remote::Remote;

#[derive(Args)]
pub struct ChatFlags {
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The most tokens in one answer [default: the server's]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the server's]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(flags: ChatFlags) -> Result<(), Failure> {
    let ChatFlags { system, max_tokens, temperature, remote } = flags;
    let given = [("max_tokens", json!(max_tokens)), ("temperature", json!(temperature))];
    let settings = given.into_iter().filter(|(_, value)| !value.is_null()).collect();
    let opening = system.map(|text| message("system", &text)).into_iter().collect();
    remote.with(async |endpoint| {
        let mut chat = Chat { endpoint, settings, opening, turns: Vec::new() };
        if io::stdin().is_terminal() { chat.with_person().await } else { chat.with_pipe().await }
    })
}

fn message(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

struct Chat<'a> {
    endpoint: &'a Endpoint,
    settings: Value,
    opening: Vec<Value>,
    /// The server's context bounds them: a turn that it refuses is not kept.
    turns: Vec<Value>,
}

impl Chat<'_> {
    /// Each line is a message, and the first failure ends the chat.
    async fn with_pipe(&mut self) -> Result<(), Failure> {
        for line in io::stdin().lines() {
            let line = line.map_err(|error| failed(format!("cannot read the input: {error}")))?;
            if !self.take(line.trim_start_matches('\u{feff}'), std::future::pending::<()>()).await? {
                break;
            }
        }
        Ok(())
    }

    async fn with_person(&mut self) -> Result<(), Failure> {
        let model = printable(&self.endpoint.model);
        eprintln!("Chatting with {model}. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves.");
        // Read on a thread, so that Ctrl-C is heard at the prompt too.
        let (typed, mut lines) = channel(1);
        let read = move || {
            io::stdin().lock().split(b'\n').map_while(Result::ok).try_for_each(|line| typed.blocking_send(line))
        };
        thread::Builder::new().spawn(read).map_err(failed)?;
        loop {
            eprint!(">>> ");
            let line = tokio::select! {
                line = lines.recv() => line,
                _ = ctrl_c() => {
                    eprintln!(" (Ctrl-D or /exit leaves)");
                    continue;
                }
            };
            let Some(line) = line else {
                eprintln!();
                return Ok(());
            };
            match self.take(&String::from_utf8_lossy(&line), ctrl_c()).await {
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(failure) => eprintln!("error: {failure}"),
            }
        }
    }

    /// Acts on a line of input, until `interruption`. Returns whether to go on.
    async fn take(&mut self, line: &str, interruption: impl Future) -> Result<bool, Failure> {
        match line.trim() {
            "" => {}
            "/exit" => return Ok(false),
            "/clear" => self.turns.clear(),
            _ => {
                let (question, mut answer) = (message("user", line), String::new());
                let outcome = tokio::select! {
                    biased;
                    _ = interruption => Ok(true),
                    outcome = self.ask(&question, &mut answer) => outcome,
                };
                if outcome.is_ok() || !answer.is_empty() {
                    show("\n");
                }
                if outcome.is_ok() && !answer.is_empty() {
                    self.turns.extend([question, message("assistant", &answer)]);
                }
                return outcome;
            }
        }
        Ok(true)
    }

    /// Shows the answer as it comes, and adds it to `answer`. Returns whether anyone is still reading.
    async fn ask(&self, question: &Value, answer: &mut String) -> Result<bool, Failure> {
        let mut body = self.settings.clone();
        body["messages"] = self.opening.iter().chain(&self.turns).chain([question]).cloned().collect();
        let mut events = self.endpoint.stream("/v1/chat/completions", body).await.map_err(failed)?;
        while let Some(chunk) = events.next().await.map_err(failed)? {
            let part = |name| chunk["choices"][0]["delta"][name].as_str();
            eprint!("{}", printable(part("reasoning_content").or(part("reasoning")).unwrap_or_default()));
            let text = part("content").unwrap_or_default();
            *answer += text;
            if !show(text) {
                return Ok(false);
            }
            if Events::finish_reason(&chunk) == Some("length") && io::stdout().is_terminal() {
                eprint!(" [cut off at the length limit]");
            }
        }
        Ok(true)
    }
}

/// Returns whether it could be written.
fn show(text: &str) -> bool {
    let mut output = io::stdout();
    output.write_all(printable(text).as_bytes()).and_then(|()| output.flush()).is_ok()
}
