//! Passes a replica's answer on, each chunk as it comes. A client that does not read holds back only its own.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::response::Response;
use bytes::Bytes;
use http::header::{
    CONNECTION, CONTENT_LENGTH, EXPECT, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING,
    UPGRADE,
};
use http::{HeaderMap, HeaderName, StatusCode};
use hyper::body::{Body, Frame, Incoming};

use crate::directory::replica::{Open, Replica};
use crate::proxy::events::{Events, is_stream};
use crate::request::log::RequestLog;

const REPLICA: HeaderName = HeaderName::from_static("x-plimsoll-replica");

/// A replica's response that has begun.
pub(crate) struct UpstreamResponse {
    pub head: http::response::Parts,
    pub first: Option<Frame<Bytes>>,
    pub rest: Incoming,
    /// If it is a stream, what `first` has said.
    pub events: Option<Events>,
    pub open: Open,
}

impl UpstreamResponse {
    /// That of its head, unless it is a stream that opens with an error.
    pub fn status(&self) -> StatusCode {
        self.events.as_ref().and_then(|events| events.failure.as_ref()).map_or(self.head.status, |it| it.status)
    }
}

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
    if is_stream(&headers) {
        // Its comments are not passed on one for one.
        headers.remove(CONTENT_LENGTH);
    }
    headers.extend(replica.name.parse().ok().map(|name| (REPLICA, name)));
    headers
}

pub(crate) fn relay(
    UpstreamResponse { head, first, rest, events, open }: UpstreamResponse,
    mut log: RequestLog,
) -> Response {
    let headers = headers_for_client(head.headers, &open.0);
    log.begin();
    log.status = first.is_none().then_some(head.status);
    let relay = Relay { status: head.status, first, rest, events, log, _open: open };
    let mut response = Response::new(axum::body::Body::new(relay));
    (*response.status_mut(), *response.headers_mut()) = (head.status, headers);
    response
}

struct Relay {
    status: StatusCode,
    first: Option<Frame<Bytes>>,
    rest: Incoming,
    events: Option<Events>,
    log: RequestLog,
    _open: Open,
}

impl Relay {
    fn poll_rest(&mut self, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.rest).poll_frame(context));
        if let (Some(events), Some(Ok(frame))) = (&mut self.events, &frame) {
            events.read(frame.data_ref().map_or(&[], |data| data));
        }
        Poll::Ready(frame)
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = hyper::Error;

    /// An error closes the client's connection with the body unfinished, so that it is not taken for a whole answer.
    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        let frame = match this.first.take() {
            Some(first) => Some(Ok(first)),
            None => ready!(this.poll_rest(context)),
        };
        // At once, since most clients leave at an error event.
        if let Some(failure) = this.events.as_ref().and_then(|events| events.failure.as_ref()) {
            this.log.fail(failure.status, &failure.kind);
        } else if let Some(Err(_)) = frame {
            this.log.fail(StatusCode::BAD_GATEWAY, "replica_failed");
        } else if frame.is_none() || this.rest.is_end_stream() {
            this.log.status = Some(this.status);
        }
        Poll::Ready(frame)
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
