//! The conversation with a child: a [`Setup`] and its outcome, and then an answer to each [`Job`].

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use plimsoll_plan::Bytes;
use plimsoll_protocol::{Constraint, RequestId, TokenId, frame};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::vocabulary::Vocabulary;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub vocabulary: Vocabulary,
    pub heap: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    /// With the output so far. It replaces whatever had that id.
    Open(RequestId, Constraint, Vec<TokenId>),
    Advance(RequestId, TokenId),
    /// It alone has no answer.
    Close(RequestId),
}

/// The words of a mask, and whether the text may end.
pub(crate) type Answer = Result<(Vec<u32>, bool), String>;

/// Either end of the socket.
pub(crate) struct Channel {
    socket: BufReader<UnixStream>,
    buffer: Vec<u8>,
}

impl Channel {
    pub(crate) fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::new(socket), buffer: Vec::new() }
    }

    pub(crate) fn socket(&self) -> &UnixStream {
        self.socket.get_ref()
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        frame::encode(message, &mut self.buffer)?;
        self.socket.get_mut().write_all(&self.buffer)
    }

    /// Waits until a message begins, or the socket closes. A time-out here loses nothing.
    pub(crate) fn wait(&mut self) -> io::Result<()> {
        self.socket.fill_buf().map(drop)
    }

    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        frame::read(&mut self.socket, &mut self.buffer)
    }
}
