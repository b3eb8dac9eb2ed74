//! Cuts a stream of server-sent events into batches. Its status is 200 whatever happens, so only its events tell.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use plimsoll_http::{ErrorClass, Record};
use serde_json::Value;

/// The most of an error that is read, and of a batch that waits at no cost to the gateway's buffer.
pub(crate) const MAX_KEPT: usize = 16 << 10;

/// TGI's errors have no code, so their names must give it.
const TGI_CLASSES: [ErrorClass; 8] = [
    ErrorClass::new(StatusCode::UNPROCESSABLE_ENTITY, "validation"),
    ErrorClass::KILLED_WORKER,
    ErrorClass::SCHEMA_MISMATCH,
    ErrorClass::CANNOT_RESUME,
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

/// Whole events, which reach the client together or not at all.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    /// Without the record.
    pub bytes: Vec<u8>,
    /// How many have data.
    pub events: usize,
    pub record: Option<Record>,
    /// If the last is an error.
    pub failure: Option<Failure>,
}

impl Batch {
    /// Whether it only keeps the connection alive.
    pub fn is_comment(&self) -> bool {
        self.events == 0 && self.record.is_none()
    }
}

#[derive(Default)]
pub(crate) struct Events {
    /// If so, a batch ends with a record. Otherwise each event is one.
    has_records: bool,
    pub open: Batch,
    /// Where its last line starts.
    line: usize,
}

impl Events {
    pub fn new(has_records: bool) -> Self {
        Self { has_records, ..Self::default() }
    }

    /// Takes from `unread` up to the end of a batch, or else all of it.
    pub fn read(&mut self, unread: &mut Bytes) -> Option<Batch> {
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            self.open.bytes.extend_from_slice(&unread.split_to(end + 1));
            if self.end_line() {
                self.line = 0;
                // No record follows an error.
                self.has_records &= self.open.failure.is_none();
                return Some(std::mem::take(&mut self.open));
            }
        }
        self.open.bytes.extend_from_slice(&std::mem::take(unread));
        None
    }

    /// Returns whether the batch ends with it.
    fn end_line(&mut self) -> bool {
        let Self { has_records, open, line: start } = self;
        let line = &open.bytes[*start..];
        if let Some(record) = line.strip_prefix(b":").filter(|_| *has_records).and_then(Record::parse) {
            open.record = Some(record);
            open.bytes.truncate(*start);
            return false;
        }
        *start = open.bytes.len();
        open.events += usize::from(line.starts_with(b"data:"));
        open.failure = open.failure.take().or_else(|| error_in(line).map(Failure::of));
        let awaits_record = *has_records && open.events > 0 && open.record.is_none() && open.failure.is_none();
        line.trim_ascii().is_empty() && !awaits_record
    }
}

/// In every dialect, an error's first field is `error`.
fn error_in(line: &[u8]) -> Option<&[u8]> {
    let data = line.strip_prefix(b"data:")?;
    data.trim_ascii_start().strip_prefix(b"{")?.trim_ascii_start().starts_with(b"\"error\"").then_some(data)
}

impl Failure {
    fn of(data: &[u8]) -> Self {
        let event: Value = serde_json::from_slice(&data[..data.len().min(MAX_KEPT)]).unwrap_or_default();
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
                let failure = batches(&stream, size, false).into_iter().find_map(|batch| batch.failure);
                assert_eq!(failure.as_ref().map(|it| (it.status.as_u16(), &*it.kind)), expected, "{data}");
            }
        }
    }

    fn batches(stream: &str, size: usize, has_records: bool) -> Vec<Batch> {
        let (mut events, mut all) = (Events::new(has_records), Vec::new());
        for mut chunk in stream.as_bytes().chunks(size).map(Bytes::copy_from_slice) {
            all.extend(std::iter::from_fn(|| events.read(&mut chunk)));
        }
        all
    }

    #[test]
    fn events_wait_for_their_record_and_lose_it() {
        let stream = ":\n\nevent: a\ndata: 1\n\ndata: 2\n: ~5 0 1 0 7\n\n: ~5 0 2 0 8\n\ndata: 3\n\n";
        for size in [1, 7, stream.len()] {
            let all = batches(stream, size, true);
            let seen = all.iter().map(|it| (&it.bytes[..], it.record.as_ref().map(|record| &*record.entry)));
            let wanted =
                [(&b":\n\n"[..], None), (b"event: a\ndata: 1\n\ndata: 2\n\n", Some("0 7")), (b"\n", Some("0 8"))];
            assert_eq!(Vec::from_iter(seen), wanted);
        }
    }
}
