//! Passes a replica's answer on, each piece as it comes. A client that does not read holds back only its own.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::response::Response;
use bytes::Bytes;
use http::header::{
    CONNECTION, EXPECT, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, StatusCode};
use hyper::body::{Body, Frame, Incoming};

use crate::record::Record;
use crate::replica::Open;

const REPLICA: HeaderName = HeaderName::from_static("x-plimsoll-replica");

/// An answer that has begun.
pub(crate) struct Answer {
    pub head: http::response::Parts,
    pub first: Option<Frame<Bytes>>,
    pub rest: Incoming,
    pub open: Open,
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

pub(crate) fn relay(Answer { head, first, rest, open }: Answer, mut record: Record) -> Response {
    let mut headers = head.headers;
    strip_hop_headers(&mut headers);
    headers.extend(open.0.name.parse().ok().map(|name| (REPLICA, name)));
    record.begin();
    record.status = first.is_none().then_some(head.status);
    let mut response =
        Response::new(axum::body::Body::new(Relay { status: head.status, first, rest, record, _open: open }));
    (*response.status_mut(), *response.headers_mut()) = (head.status, headers);
    response
}

struct Relay {
    status: StatusCode,
    first: Option<Frame<Bytes>>,
    rest: Incoming,
    record: Record,
    _open: Open,
}

impl Body for Relay {
    type Data = Bytes;
    type Error = hyper::Error;

    /// An error closes the client's connection with the body unfinished, so that it is not taken for a whole answer.
    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = match self.first.take() {
            Some(first) => Some(Ok(first)),
            None => ready!(Pin::new(&mut self.rest).poll_frame(context)),
        };
        if let Some(Err(_)) = frame {
            (self.record.status, self.record.error) = (Some(StatusCode::BAD_GATEWAY), Some("replica_failed"));
        } else if frame.is_none() || self.rest.is_end_stream() {
            self.record.status = Some(self.status);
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
