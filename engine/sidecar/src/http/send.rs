//! Sends an answer, whole or as server-sent events.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{self, KeepAlive};
use axum::response::{AppendHeaders, IntoResponse, Response, Sse};
use futures::{StreamExt, stream};
use plimsoll_http::Event;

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
}

pub(super) async fn respond(answer: Answer, reply: Box<dyn Reply>) -> Response {
    let dialect = reply.dialect();
    let sender = Sender { answer, reply, so_far: HashMap::new() };
    if sender.answer.delivery() == Delivery::Whole {
        return sender.whole().await.unwrap_or_else(|error| error.response(dialect));
    }
    // The status has been sent by the time of an error, so that is an event too.
    let events = stream::unfold((Some(sender), 0), move |(sender, sent)| async move {
        let failure = |error: ApiError| (vec![dialect.error_event(error.body(dialect).json(), sent)], None);
        let (events, sender) = sender?.next_events().await.unwrap_or_else(failure);
        let sent = sent + events.len();
        Some((events, (sender, sent)))
    });
    let events = events.flat_map(stream::iter).chain(stream::iter(dialect.end_of_stream()));
    let events = Sse::new(events.map(|Event { name, data }| {
        Ok::<_, Infallible>(name.into_iter().fold(sse::Event::default(), sse::Event::event).data(data))
    }));
    // Or nginx would hold the events back.
    ([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE))).into_response()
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
            (AppendHeaders(headers), json_holding(json, answer)).into_response()
        })
        .await
    }

    /// The next events, and the sender, if there may be more.
    async fn next_events(mut self) -> Result<(Vec<Event>, Option<Self>), ApiError> {
        let Some(mut delta) = self.answer.next().await.transpose()? else {
            return Ok((Vec::from_iter(self.reply.last_event(&self.answer).map(Event::from)), None));
        };
        if let Some(mut so_far) = self.so_far.remove(&delta.choice) {
            so_far.append(delta);
            delta = so_far;
        }
        self.write(weight(&delta), move |mut sender| {
            let events = sender.reply.events(&sender.answer, &mut delta);
            if sender.answer.delivery() == Delivery::Cumulative && delta.finish.is_none() {
                sender.so_far.insert(delta.choice, delta);
            }
            (events, Some(sender))
        })
        .await
    }
}
