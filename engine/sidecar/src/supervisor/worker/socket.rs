//! Frames on a socket, to and from a worker or a keeper.

use plimsoll_protocol::{Failure, frame};
use rustix::net::{RecvFlags, recv};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::error::cannot;

pub(super) fn split(socket: UnixStream) -> (Reader, Writer) {
    let (reader, writer) = socket.into_split();
    (Reader(BufReader::new(reader), Vec::new()), Writer(writer, Vec::new()))
}

pub(super) struct Reader(BufReader<OwnedReadHalf>, Vec<u8>);

impl Reader {
    /// Whether the other end has gone, with nothing more to say.
    pub(super) fn has_ended(&self) -> bool {
        self.0.buffer().is_empty()
            && matches!(recv(self.0.get_ref().as_ref(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT), Ok((0, _)))
    }

    /// The next message, or `None` once the other end has gone. It must not be cancelled and then called again.
    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Failure> {
        let Self(socket, buffer) = self;
        let mut header = [0; frame::HEADER];
        let Ok(_) = socket.read_exact(&mut header).await else { return Ok(None) };
        buffer.resize(frame::body_length(header).map_err(cannot("read the engine's frame"))?, 0);
        let Ok(_) = socket.read_exact(buffer).await else { return Ok(None) };
        frame::decode(buffer).map(Some).map_err(cannot("read the engine's frame"))
    }
}

pub(super) struct Writer(OwnedWriteHalf, Vec<u8>);

impl Writer {
    /// If the other end has gone, the reader says so, after whatever it had to say.
    pub(super) async fn send(&mut self, message: &impl Serialize) -> Result<(), Failure> {
        let Self(socket, buffer) = self;
        frame::encode(message, buffer).map_err(cannot("write to the engine"))?;
        _ = socket.write_all(buffer).await;
        Ok(())
    }
}
