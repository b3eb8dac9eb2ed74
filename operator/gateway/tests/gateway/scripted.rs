//! A replica that says what the test tells it to, when the test tells it to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use plimsoll_gateway::Endpoint;
use plimsoll_tests::PATIENCE;
use serde_json::{Value, json};

use crate::front::Front;

pub struct Scripted {
    pub endpoint: Endpoint,
    pub report: Arc<Mutex<Value>>,
    calls: mpsc::Receiver<Call>,
}

/// A request that has come. Dropping it closes its connection.
pub struct Call {
    pub head: String,
    pub body: String,
    socket: TcpStream,
}

impl Scripted {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (report, (sender, calls)) = (Arc::new(Mutex::new(json!({"state": "Serving"}))), mpsc::sync_channel(64));
        let reported = report.clone();
        thread::spawn(move || {
            for call in listener.incoming().filter_map(|socket| Call::read(socket.ok()?)) {
                match call.head.starts_with("GET /report ") {
                    true => call.answer(200, &reported.lock().unwrap()),
                    false => _ = sender.send(call),
                }
            }
        });
        Self { endpoint: Endpoint { api: address, admin: address, keys: None }, report, calls }
    }

    pub fn next(&self) -> Call {
        self.calls.recv_timeout(PATIENCE).unwrap()
    }

    /// Gives every request the same answer.
    pub fn always(self, status: u16) -> Endpoint {
        thread::spawn(move || self.calls.iter().for_each(|call| call.answer(status, &json!({"scripted": status}))));
        self.endpoint
    }
}

impl Call {
    fn read(socket: TcpStream) -> Option<Self> {
        socket.set_read_timeout(Some(PATIENCE)).ok()?;
        let (mut reader, mut head) = (BufReader::new(&socket), String::new());
        while reader.read_line(&mut head).ok()? > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let body = std::io::read_to_string(reader.take(length.unwrap_or(0))).ok()?;
        (!head.is_empty()).then_some(Self { head, body, socket })
    }

    pub fn write(&self, text: &str) {
        _ = (&self.socket).write_all(text.as_bytes());
    }

    pub fn answer(self, status: u16, body: &Value) {
        let length = body.to_string().len();
        self.write(&format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"));
    }

    pub fn begin_stream(self) -> Self {
        self.write("HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n");
        self
    }

    /// Begins a stream of server-sent events, with `pieces`.
    pub fn begin_events(self, pieces: &[&str]) -> Self {
        let headers = "connection: close\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked";
        self.write(&format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n"));
        pieces.iter().for_each(|piece| self.send(piece));
        self
    }

    /// An empty piece ends the stream.
    pub fn send(&self, piece: &str) {
        self.write(&format!("{:x}\r\n{piece}\r\n", piece.len()));
    }

    pub fn await_close(mut self) {
        assert_eq!(self.socket.read(&mut [0]).unwrap(), 0);
    }
}

/// A client that reads nothing, and leaves when it is dropped.
pub fn idle_client(address: std::net::SocketAddr, path: &str) -> TcpStream {
    let mut client = TcpStream::connect(address).unwrap();
    write!(client, "POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: 2\r\n\r\n{{}}").unwrap();
    client
}

/// A gateway whose model has one replica, called `only`.
pub fn with_scripted(flags: &str) -> (Front, Scripted) {
    let (front, replica) = (Front::start(flags), Scripted::start());
    front.add("only", replica.endpoint.clone());
    (front, replica)
}
