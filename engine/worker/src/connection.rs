//! The worker's end of the socket.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{process, thread};

use plimsoll_protocol::{Failure, Reason, ToSidecar, ToWorker, VERSION, frame};
use rustix::event::{PollFd, PollFlags, poll};

/// The most messages that wait for the end of a step.
const INBOX: usize = 4096;

fn broken(error: io::Error) -> Failure {
    Failure::new(Reason::EngineError, format!("the socket to the sidecar failed: {error}"))
}

pub(crate) struct Connection {
    inbox: Receiver<ToWorker>,
    socket_and_buffer: Mutex<(UnixStream, Vec<u8>)>,
}

impl Connection {
    pub(crate) fn open(socket: UnixStream) -> Result<Self, Failure> {
        let (sender, inbox) = sync_channel(INBOX);
        let reader = socket.try_clone().map_err(broken)?;
        let connection = Self { inbox, socket_and_buffer: Mutex::new((socket, Vec::new())) };
        connection.send(&ToSidecar::Hello { version: VERSION, pid: process::id() })?;
        thread::Builder::new().name("socket".into()).spawn(move || read_all(reader, &sender)).map_err(broken)?;
        Ok(connection)
    }

    /// The messages that have come, after waiting up to `patience` for the first.
    pub(crate) fn receive(&self, patience: Duration) -> impl Iterator<Item = ToWorker> {
        let first = if patience.is_zero() { None } else { self.inbox.recv_timeout(patience).ok() };
        first.into_iter().chain(self.inbox.try_iter().take(INBOX))
    }

    pub(crate) fn send(&self, message: &ToSidecar) -> Result<(), Failure> {
        let (socket, buffer) = &mut *self.socket_and_buffer.lock().unwrap_or_else(PoisonError::into_inner);
        frame::encode(message, buffer).and_then(|()| socket.write_all(buffer)).map_err(broken)
    }
}

/// Linux wakes a thread that waits in `read` whenever the other end takes what was written to the same socket, which
/// is at every step. One that waits in `poll` sleeps until there is something to read.
struct Polled(UnixStream);

impl Read for Polled {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None)?;
        self.0.read(buffer)
    }
}

/// Ends the process with the socket, even in the middle of a load or a step: nobody is left to want the result.
fn read_all(socket: UnixStream, inbox: &SyncSender<ToWorker>) {
    let (mut socket, mut buffer) = (BufReader::new(Polled(socket)), Vec::new());
    loop {
        match frame::read(&mut socket, &mut buffer) {
            Ok(ToWorker::GiveUp) => plimsoll_cuda::give_up(),
            Ok(message) => _ = inbox.send(message),
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                process::exit(0)
            }
            Err(error) => {
                tracing::error!("{}", broken(error));
                process::exit(1);
            }
        }
    }
}
