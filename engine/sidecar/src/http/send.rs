//! Sends an answer, whole or as server-sent events.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{self, KeepAlive};
use axum::response::{AppendHeaders, IntoResponse, Response, Sse};
use futures::{StreamExt, stream};
use plimsoll_http::{ADAPTER_NAME, Event, JOURNAL, KEY_NAME, Record, USAGE};
use plimsoll_telemetry::User;

use crate::answer::Answer;
use crate::dialect::common::Reply;
use crate::error::ApiError;
use crate::request::Delivery;
use crate::text::Delta;

/// More tokens than this are written on the text threads.
const LARGE: usize = 64;
/// So many values of a vector take as long to write as a token does.
const VALUES_A_TOKEN: usize = 32;
/// A stream that has been silent for this long gets a comment, which every client skips.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

struct Sender {
    answer: Answer,
    reply: Box<dyn Reply>,
    /// The running choices of a cumulative stream.
    so_far: HashMap<usize, Delta>,
    /// How many events the client has had, from any replica.
    sent: usize,
}

pub(super) async fn respond(answer: Answer, reply: Box<dyn Reply>) -> Response {
    let dialect = reply.dialect();
    let sender = Sender { answer, reply, so_far: HashMap::new(), sent: 0 };
    if sender.answer.delivery() == Delivery::Whole {
        return sender.whole().await.unwrap_or_else(|error| error.response(dialect));
    }
    let headers = for_gateway(&sender.answer);
    // The status has been sent by the time of an error, so that is an event too.
    let events = stream::unfold(Some(sender), move |sender| async move {
        let sent = sender.as_ref()?.sent;
        let failure = |error: ApiError| {
            let events = [dialect.error_event(error.body(dialect).json(), sent)];
            (framed(events.into_iter().chain(dialect.end_of_stream()), None), None)
        };
        Some(sender?.next_events().await.unwrap_or_else(failure))
    });
    let events = Sse::new(events.flat_map(stream::iter).map(Ok::<_, Infallible>));
    // Or nginx would hold the events back.
    ([("x-accel-buffering", "no")], headers, events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE))).into_response()
}

/// The headers that a gateway reads, if the request is from one.
fn for_gateway(answer: &Answer) -> HeaderMap {
    let Some(journal) = answer.journal() else { return HeaderMap::new() };
    let own = match answer.delivery() {
        Delivery::Whole => (USAGE, Record { usage: answer.usage.counts(), entry: String::new() }.to_string()),
        Delivery::Deltas | Delivery::Cumulative => (JOURNAL, journal.first_line()),
    };
    let User { key, adapter } = answer.user().clone();
    let all = [own, (KEY_NAME, key), (ADAPTER_NAME, adapter)];
    all.into_iter().filter_map(|(name, value)| Some((name, value.try_into().ok()?))).collect()
}

/// `record` goes into the last.
fn framed(events: impl IntoIterator<Item = Event>, record: Option<Record>) -> Vec<sse::Event> {
    let frame = |Event { name, data }| name.into_iter().fold(sse::Event::default(), sse::Event::event).data(data);
    let mut frames = Vec::from_iter(events.into_iter().map(frame));
    if let Some(record) = record {
        let last = frames.pop().unwrap_or_default();
        frames.push(last.comment(record.to_string()));
    }
    frames
}

/// A JSON body that keeps `held`, and so its memory accounted for, until the last byte is written.
pub(super) fn json_holding(json: String, held: impl Send + 'static) -> Response {
    struct Unsent<T>(String, T);
    impl<T> AsRef<[u8]> for Unsent<T> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    ([(CONTENT_TYPE, "application/json")], bytes::Bytes::from_owner(Unsent(json, held))).into_response()
}

fn weight(delta: &Delta) -> usize {
    1 + delta.prompt.len() + delta.tokens.len() + delta.vector.len() / VALUES_A_TOKEN
}

impl Sender {
    async fn write<T: Send + 'static>(
        self,
        tokens: usize,
        task: impl FnOnce(Self) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        if tokens <= LARGE {
            return Ok(task(self));
        }
        let (key, serving) = self.answer.payer();
        // Boxed, or every token's future would have room for it.
        Box::pin(serving.budget.offload(key, tokens, move || task(self))).await
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        let choices = self.answer.whole().await?;
        self.write(choices.iter().map(weight).sum(), move |Self { answer, reply, .. }| {
            let (headers, json) = (reply.headers(&answer), reply.whole(&answer, &choices));
            (AppendHeaders(headers), for_gateway(&answer), json_holding(json, answer)).into_response()
        })
        .await
    }

    /// The next events, and the sender, if there may be more.
    async fn next_events(mut self) -> Result<(Vec<sse::Event>, Option<Self>), ApiError> {
        let Some(mut delta) = self.answer.next().await.transpose()? else {
            let last = self.reply.last_event(&self.answer).map(Event::from);
            return Ok((framed(last.into_iter().chain(self.reply.dialect().end_of_stream()), self.record()), None));
        };
        if let Some(mut so_far) = self.so_far.remove(&delta.choice) {
            so_far.append(delta);
            delta = so_far;
        }
        let is_cumulative = self.answer.delivery() == Delivery::Cumulative;
        // A cumulative reply remembers nothing from one event to the next, and each takes longer than the last.
        let is_skipped = is_cumulative && delta.is_replayed;
        self.write(if is_skipped { 0 } else { weight(&delta) }, move |mut sender| {
            let events = if is_skipped { Vec::new() } else { sender.reply.events(&sender.answer, &mut delta) };
            sender.sent += events.len();
            let frames = if delta.is_replayed { Vec::new() } else { framed(events, sender.record()) };
            if is_cumulative && delta.finish.is_none() {
                sender.so_far.insert(delta.choice, delta);
            }
            (frames, Some(sender))
        })
        .await
    }

    fn record(&mut self) -> Option<Record> {
        self.answer.journal()?;
        Some(Record { usage: self.answer.usage.counts(), entry: std::mem::take(&mut self.answer.entry) })
    }
}
