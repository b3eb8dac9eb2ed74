//! Passes a replica's answer on as it comes. A client that does not read holds back only its own.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::header::{
    CONNECTION, CONTENT_LENGTH, EXPECT, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING,
    UPGRADE,
};
use http::{HeaderMap, HeaderName, StatusCode};
use plimsoll_http::{JOURNAL, strip_journal_headers};

use super::events::{Batch, MAX_KEPT, is_stream};
use super::forward::{Begun, Outgoing, UpstreamResponse};
use super::keep_alive::{last_events, with_comments};
use super::resume::Resumable;
use super::upstream::{Broken, Stream, Upstream};
use crate::Gateway;
use crate::directory::replica::Replica;
use crate::error::Error;
use crate::request::log::RequestLog;

const REPLICA: HeaderName = HeaderName::from_static("x-plimsoll-replica");

/// Removes the headers that are about one connection, and not about the message.
pub(crate) fn strip_hop_headers(headers: &mut HeaderMap) {
    let named = headers.get_all(CONNECTION).iter().flat_map(|value| value.to_str().unwrap_or_default().split(','));
    let named: Vec<HeaderName> = named.filter_map(|name| name.trim().parse().ok()).collect();
    let always = [CONNECTION, EXPECT, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING, UPGRADE];
    for name in named.into_iter().chain(always).chain([HeaderName::from_static("keep-alive")]) {
        headers.remove(name);
    }
}

pub(crate) fn headers_for_client(mut headers: HeaderMap, replica: &Replica) -> HeaderMap {
    strip_hop_headers(&mut headers);
    strip_journal_headers(&mut headers);
    if is_stream(&headers) {
        // Its comments are not passed on one for one.
        headers.remove(CONTENT_LENGTH);
    }
    headers.extend(replica.name.parse().ok().map(|name| (REPLICA, name)));
    headers
}

pub(crate) fn relay(
    gateway: Arc<Gateway>,
    request: Outgoing,
    begun: UpstreamResponse,
    mut log: RequestLog,
) -> Response {
    let UpstreamResponse { model, head, body } = begun;
    log.begin(&head.headers);
    let (replica, body) = match body {
        Begun::Whole(first, upstream) => (upstream.open.0.clone(), whole(first, upstream, head.status, log)),
        Begun::Stream(first, stream) => {
            // One that opens with an error has been round the replicas already.
            let resumable = match head.headers.get(JOURNAL).filter(|_| first.failure.is_none()) {
                Some(line) => Resumable::new(&gateway, model, request, line.as_bytes()).ok_or(NO_ROOM),
                None => Err("its engine is of a release that cannot"),
            };
            let (replica, has_records) = (stream.upstream.open.0.clone(), head.headers.contains_key(JOURNAL));
            let relay =
                Relay { gateway, first: Some(first), stream: Some(stream), resumable, has_records, sent: 0, log };
            let batches = stream::unfold(Box::new(relay), async |mut relay| Some((relay.next().await?, relay)));
            (replica, Body::from_stream(with_comments(batches).map(Ok::<_, Infallible>)))
        }
    };
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (head.status, headers_for_client(head.headers, &replica));
    response
}

/// An error closes the client's connection with the body unfinished, so that it is not taken for a whole answer.
fn whole(first: Option<Bytes>, upstream: Upstream, status: StatusCode, mut log: RequestLog) -> Body {
    log.status = first.is_none().then_some(status);
    Body::from_stream(stream::try_unfold((first, upstream, log), move |(first, mut upstream, mut log)| async move {
        let chunk = if first.is_some() { Ok(first) } else { upstream.chunk().await };
        let chunk = chunk.inspect_err(|_| log.fail(StatusCode::BAD_GATEWAY, "replica_failed"))?;
        // A body of known length is not asked for more after its last byte.
        if chunk.is_none() || upstream.has_ended() {
            log.status = Some(status);
        }
        Ok::<_, Broken>(chunk.map(|chunk| (chunk, (None, upstream, log))))
    }))
}

const NO_ROOM: &str = "the gateway had no room to keep its request";

/// One stream, from as many replicas as it takes.
struct Relay {
    gateway: Arc<Gateway>,
    /// A batch that has been read already.
    first: Option<Batch>,
    /// Nothing, once the client has had its last event.
    stream: Option<Stream>,
    /// Or why it is not.
    resumable: Result<Resumable, &'static str>,
    has_records: bool,
    /// How many events the client has had.
    sent: usize,
    log: RequestLog,
}

impl Relay {
    async fn next(&mut self) -> Option<Bytes> {
        loop {
            let stream = self.stream.as_mut()?;
            let batch = match self.first.take() {
                Some(first) => Ok(first),
                None => stream.batch(|| {}).await,
            };
            let how = match batch {
                Ok(batch) if self.is_handed_over(&batch) => "it has stopped".to_owned(),
                Ok(batch) => match self.pass(batch) {
                    Some(bytes) => return Some(bytes),
                    None => continue,
                },
                // It has had its last record or its error, and was read on only so that its connection is used again.
                Err(_) if self.log.status.is_some() => return None,
                Err(Broken::Ended) if !self.has_records => {
                    self.log.status = Some(StatusCode::OK);
                    return None;
                }
                Err(full @ Broken::NoRoom(_)) => return Some(self.end(&Error::Overloaded(full.to_string()))),
                Err(broken) => broken.to_string(),
            };
            // Boxed, or every stream would have room for it.
            if let Err(last) = Box::pin(self.resume(&how)).await {
                self.log.metrics.resumes.with_label_values(&["failed"]).inc();
                return Some(last);
            }
        }
    }

    /// Whether it is the error of a replica that cannot go on, where another can.
    fn is_handed_over(&self, batch: &Batch) -> bool {
        let is_unavailable = batch.failure.as_ref().is_some_and(|it| it.status == StatusCode::SERVICE_UNAVAILABLE);
        is_unavailable && self.resumable.is_ok()
    }

    /// What the client gets of `batch`, if anything.
    fn pass(&mut self, Batch { bytes, events, record, failure }: Batch) -> Option<Bytes> {
        // At once, since most clients leave at an error event.
        if let Some(failure) = failure {
            self.log.fail(failure.status, &failure.kind);
        }
        if let Some(record) = record {
            self.log.note_usage(record.usage);
            let resumable = std::mem::replace(&mut self.resumable, Err(NO_ROOM));
            match record.entry.as_bytes() {
                [] => self.log.status = Some(StatusCode::OK),
                entry => self.resumable = resumable.and_then(|it| it.with(&[entry]).ok_or(NO_ROOM)),
            }
        }
        self.sent += events;
        (events > 0).then(|| bytes.into())
    }

    /// Goes on with another replica's stream, or gives the client's last events.
    async fn resume(&mut self, how: &str) -> Result<(), Bytes> {
        self.stream.take().inspect(|lost| lost.upstream.open.0.rest());
        let outcome = match &mut self.resumable {
            Ok(resumable) => resumable.resume(&self.gateway, &mut self.log, how).await,
            Err(why) => Err(Error::StreamBroken(how.into(), why)),
        };
        let response = outcome.map_err(|error| self.end(&error))?;
        let status = response.status();
        let (mut refusal, mut upstream) = match response.body {
            Begun::Stream(first, stream) => {
                match status.is_success() {
                    true => self.log.resumed(how),
                    // Its error is the stream's last, and is not handed over again.
                    false => self.resumable = Err(NO_ROOM),
                }
                (self.first, self.stream) = (Some(first), Some(stream));
                return Ok(());
            }
            Begun::Whole(first, upstream) => (Vec::from(first.unwrap_or_default()), upstream),
        };
        while let Some(chunk) = upstream.chunk().await.ok().flatten().filter(|_| refusal.len() < MAX_KEPT) {
            refusal.extend_from_slice(&chunk);
        }
        // An earlier release takes the journal for a fault in the JSON.
        if status == StatusCode::BAD_REQUEST {
            return Err(self.end(&Error::StreamBroken(how.into(), "no other replica takes its request")));
        }
        self.log.fail(status, if status == StatusCode::CONFLICT { "cannot_resume" } else { "replica_failed" });
        Err(last_events(&refusal, self.log.dialect, self.sent))
    }

    fn end(&mut self, error: &Error) -> Bytes {
        let (class, dialect) = (error.class(), self.log.dialect);
        self.stream = None;
        self.log.fail(class.status, class.name);
        last_events(error.body(dialect).json().to_string().as_bytes(), dialect, self.sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_messages_own_headers_are_passed_on() {
        let given = [("connection", "close, X-Hop"), ("x-hop", "1"), ("upgrade", "h2c"), ("authorization", "Bearer k")];
        let mut headers = given.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        strip_hop_headers(&mut headers);
        assert_eq!(headers.keys().collect::<Vec<_>>(), ["authorization"]);
    }
}
