//! The network between the gateway and a real server, which fails at a token that the test chooses.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use plimsoll_gateway::Endpoint;

/// What opens a record.
const MARK: &[u8] = b": ~";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    /// The connection closes, as when a process dies.
    #[default]
    Cut,
    /// Nothing more passes on any connection, as when a node is lost.
    Silence,
}

#[derive(Default)]
struct State {
    /// How many records pass before each fault. The events of the next pass too, but not their record.
    faults: VecDeque<(usize, Fault)>,
    is_silent: bool,
    has_reported: bool,
}

pub struct Wire {
    pub endpoint: Endpoint,
    state: Arc<Mutex<State>>,
}

impl Wire {
    pub fn to(server: &Endpoint) -> Self {
        let state = Arc::default();
        Self {
            endpoint: Endpoint { api: front(server.api, &state), admin: front(server.admin, &state), keys: None },
            state,
        }
    }

    pub fn fail_after(&self, records: usize, fault: Fault) {
        self.state.lock().unwrap().faults.push_back((records, fault));
    }

    pub fn has_passed_a_report(&self) -> bool {
        self.state.lock().unwrap().has_reported
    }

    pub fn has_had_its_faults(&self) -> bool {
        self.state.lock().unwrap().faults.is_empty()
    }
}

fn front(server: SocketAddr, state: &Arc<Mutex<State>>) -> SocketAddr {
    let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(server) else { continue };
            let (mut from, mut to, state) = (near.try_clone().unwrap(), far.try_clone().unwrap(), state.clone());
            thread::spawn(move || std::io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
            thread::spawn(move || pass_back(far, near, &state));
        }
    });
    address
}

fn pass_back(far: TcpStream, mut near: TcpStream, state: &Mutex<State>) {
    let (mut chunk, mut matched) = ([0; 4096], 0);
    while let Ok(length @ 1..) = (&far).read(&mut chunk) {
        let mut state = state.lock().unwrap();
        let end = chunk[..length].iter().position(|&byte| {
            matched = if MARK.get(matched) == Some(&byte) { matched + 1 } else { usize::from(byte == MARK[0]) };
            let next = state.faults.front_mut().filter(|_| matched == MARK.len());
            next.is_some_and(|(records, _)| records.checked_sub(1).map(|left| *records = left).is_none())
        });
        let (was_silent, fault) = (state.is_silent, end.and_then(|_| state.faults.pop_front()).map(|(_, it)| it));
        state.is_silent |= fault == Some(Fault::Silence);
        state.has_reported |= String::from_utf8_lossy(&chunk[..length]).contains("workerPid");
        drop(state);
        if !was_silent && (near.write_all(&chunk[..end.unwrap_or(length)]).is_err() || fault == Some(Fault::Cut)) {
            break;
        }
    }
    if !state.lock().unwrap().is_silent {
        _ = near.shutdown(Shutdown::Both);
    }
}
