//! Reads a stream of server-sent events as it passes. Its status is 200 whatever happens, so only its events tell.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use plimsoll_http::ErrorClass;
use serde_json::Value;

/// Enough of a line to tell an error by.
const OPENING: usize = 32;
/// The pod may run any image, so what is kept of its stream is bounded like any other input.
pub(crate) const MAX_KEPT: usize = 16 << 10;

/// TGI's errors have no code, so their names must give it.
const TGI_CLASSES: [ErrorClass; 7] = [
    ErrorClass::new(StatusCode::UNPROCESSABLE_ENTITY, "validation"),
    ErrorClass::KILLED_WORKER,
    ErrorClass::SCHEMA_MISMATCH,
    ErrorClass::OVERLOADED,
    ErrorClass::NOT_READY,
    ErrorClass::MEMORY_PRESSURE,
    ErrorClass::WORKER_DIED,
];

pub(crate) fn is_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
}

/// What an error event says.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    /// What the request would have got, had it not been streamed.
    pub status: StatusCode,
    pub kind: String,
}

#[derive(Default)]
pub(crate) struct Events {
    /// Whether a whole line has come that is no comment, nor an event's name: only its data tells an error's status.
    pub has_begun: bool,
    has_name: bool,
    pub failure: Option<Failure>,
    /// The opening of the line that is not yet whole, or all of it if it is an error.
    line: Vec<u8>,
}

impl Events {
    pub fn read(&mut self, chunk: &[u8]) {
        for part in chunk.split_inclusive(|&byte| byte == b'\n') {
            let rest = self.keep(part, OPENING);
            if error_in(&self.line).is_some() {
                self.keep(rest, MAX_KEPT);
            }
            if part.ends_with(b"\n") {
                let is_name = self.line.starts_with(b"event:");
                self.has_name |= is_name;
                self.has_begun |= !is_name && !self.line.starts_with(b":") && !self.line.trim_ascii().is_empty();
                self.failure = self.failure.take().or_else(|| error_in(&self.line).map(Failure::of));
                self.line.clear();
            }
        }
    }

    /// Whether all that has come is whole comments, which keep a connection alive.
    pub fn is_only_comments(&self) -> bool {
        !self.has_begun && !self.has_name && self.line.is_empty()
    }

    /// Returns what did not fit.
    fn keep<'a>(&mut self, part: &'a [u8], most: usize) -> &'a [u8] {
        let (kept, rest) = part.split_at(most.saturating_sub(self.line.len()).min(part.len()));
        self.line.extend_from_slice(kept);
        rest
    }
}

/// In every dialect, an error's first field is `error`.
fn error_in(line: &[u8]) -> Option<&[u8]> {
    let data = line.strip_prefix(b"data:")?;
    data.trim_ascii_start().strip_prefix(b"{")?.trim_ascii_start().starts_with(b"\"error\"").then_some(data)
}

impl Failure {
    fn of(data: &[u8]) -> Self {
        let event: Value = serde_json::from_slice(data).unwrap_or_default();
        let names = [&event["error"]["reason"], &event["error"]["type"], &event["error_type"]];
        let kind = names.into_iter().find_map(Value::as_str).unwrap_or("replica_failed");
        let code = event["error"]["code"].as_u64().filter(|code| (400..600).contains(code));
        let by_name = TGI_CLASSES.iter().find(|class| class.name == kind).map(|class| class.status);
        let status = code.and_then(|code| StatusCode::from_u16(code as u16).ok()).or(by_name);
        let status = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self { status, kind: kind[..kind.floor_char_boundary(64)].into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_found_in_each_dialect_however_the_stream_is_cut() {
        let long = format!(r#"{{"error":{{"message":"{}","code":400}}}}"#, "a".repeat(MAX_KEPT));
        for (data, expected) in [
            (r#"{"error":{"message":"m","type":"worker_died","param":null,"code":503}}"#, Some((503, "worker_died"))),
            (
                r#"{"error":{"type":"constraint_failed","code":400,"retryable":false}}"#,
                Some((400, "constraint_failed")),
            ),
            (r#"{"error":"m","error_type":"worker_died"}"#, Some((503, "worker_died"))),
            (r#"{"error":"m","error_type":"generation"}"#, Some((500, "generation"))),
            (r#"{"error":{"type":"overloaded_error","code":503,"reason":"not_ready"}}"#, Some((503, "not_ready"))),
            (r#"{"error":{"code":200}}"#, Some((500, "replica_failed"))),
            (&long, Some((500, "replica_failed"))),
            (r#"{"text":"\ndata: {\"error\":1}","error":null}"#, None),
        ] {
            let stream = format!(":\n\ndata: {{}}\n\ndata: {data}\n\ndata: [DONE]\n\n");
            for size in [1, 7, stream.len()] {
                let mut events = Events::default();
                stream.as_bytes().chunks(size).for_each(|chunk| events.read(chunk));
                assert_eq!(events.failure.as_ref().map(|it| (it.status.as_u16(), &*it.kind)), expected, "{data}");
            }
        }
    }

    #[test]
    fn a_stream_begins_with_its_first_whole_line_of_data() {
        let mut events = Events::default();
        let states = [":", " ping\r\n\r\n", "event: a\n", "data: {", "}\n"].map(|chunk| {
            events.read(chunk.as_bytes());
            (events.is_only_comments(), events.has_begun)
        });
        assert_eq!(states, [(false, false), (true, false), (false, false), (false, false), (false, true)]);
    }
}
