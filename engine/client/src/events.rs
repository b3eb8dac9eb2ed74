//! The chunks of a streamed answer. Every server puts each on one `data:` line.

use reqwest::Response;
use serde_json::Value;

use crate::Error;
use crate::error::{cause, message};

const MAX_LINE: usize = 1 << 20;

/// A streamed answer. Dropping it closes the connection, which cancels the request.
pub struct Events {
    response: Response,
    unread: Vec<u8>,
    is_complete: bool,
}

impl Events {
    pub(crate) fn new(response: Response) -> Self {
        Self { response, unread: Vec::new(), is_complete: false }
    }

    /// The next chunk, or `None` at the end. An answer that stops with no finish reason and no `[DONE]` is an error.
    pub async fn next(&mut self) -> Result<Option<Value>, Error> {
        while let Some(line) = self.line().await? {
            let data = match line.trim_ascii().split_at_checked("data:".len()) {
                Some((b"data:", data)) => data.trim_ascii(),
                // Older releases of llama-server have a field of their own for errors.
                Some((b"error", [b':', error @ ..])) => return Err(Error::Broken(message(error))),
                _ => continue,
            };
            if data == b"[DONE]" {
                self.is_complete = true;
            } else if !data.is_empty() {
                let chunk = serde_json::from_slice(data).ok().filter(|chunk: &Value| chunk["error"].is_null());
                let chunk = chunk.ok_or_else(|| Error::Broken(message(data)))?;
                self.is_complete |= Self::finish_reason(&chunk).is_some();
                return Ok(Some(chunk));
            }
        }
        if self.is_complete { Ok(None) } else { Err(Error::Broken("the stream closed before its end".into())) }
    }

    /// Why the answer ends with `chunk`, if it does. Until then TGI sends an empty reason.
    pub fn finish_reason(chunk: &Value) -> Option<&str> {
        chunk["choices"][0]["finish_reason"].as_str().filter(|reason| !reason.is_empty())
    }

    async fn line(&mut self) -> Result<Option<Vec<u8>>, Error> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.unread.drain(..=end).collect()));
            }
            if self.unread.len() > MAX_LINE {
                return Err(Error::Broken(format!("a line of the stream is over {MAX_LINE} bytes")));
            }
            match self.response.chunk().await.map_err(|error| Error::Broken(cause(&error)))? {
                Some(bytes) => self.unread.extend(bytes),
                None => return Ok(Some(std::mem::take(&mut self.unread)).filter(|last| !last.is_empty())),
            }
        }
    }
}
