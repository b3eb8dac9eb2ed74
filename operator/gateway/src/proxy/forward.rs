//! Sends a request to a replica, and to another for as long as the client has been sent nothing but comments.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::{Frame, Incoming};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::Gateway;
use crate::balance::prefix::Prefixes;
use crate::balance::{Candidate, choose};
use crate::directory::model::ModelState;
use crate::directory::replica::Replica;
use crate::error::Error;
use crate::hold::hold;
use crate::proxy::events::{Events, MAX_KEPT, is_stream};
use crate::proxy::relay::{UpstreamResponse, headers_for_client};
use crate::request::log::RequestLog;
use crate::request::route;

/// A request that may itself be what makes replicas fail must not go round all of them.
const MAX_FAILURES: u32 = 3;

/// A request, as any replica of its model would be sent it.
pub(crate) struct Outgoing {
    /// Its URI has only a path and a query.
    pub head: Parts,
    pub body: Bytes,
    pub prefixes: Prefixes,
}

/// Is sent a stream's headers at its first keep-alive comment, by when the client needs to hear something too.
pub(crate) type KeepAlive = oneshot::Sender<HeaderMap>;

enum Attempt {
    Answered(UpstreamResponse),
    Full(UpstreamResponse),
    Unavailable(UpstreamResponse),
    BrokenOff(String),
    Unreachable,
}

pub(crate) async fn forward(
    gateway: &Gateway,
    model: &ModelState,
    request: Outgoing,
    log: &mut RequestLog,
    keep_alive: KeepAlive,
) -> Result<UpstreamResponse, Error> {
    let mut keep_alive = Some(keep_alive);
    let deadline = Instant::now() + Duration::from_secs(gateway.settings.hold_seconds.into());
    let (mut full, mut refusal, mut failures) = (Vec::new(), None, 0);
    loop {
        model.view.borrow().replicas.iter().for_each(|replica| replica.follow(&gateway.client));
        let mut replicas = model.usable_replicas();
        replicas.retain(|replica| !full.contains(&replica.seed));
        let Some((replica, is_known)) = pick(gateway, replicas, &request.prefixes) else {
            if let Some(refusal) = refusal {
                return Ok(refusal);
            }
            if !route::may_wait(&request.head.method, request.head.uri.path()) {
                let state = &model.listing()?.state;
                return Err(Error::NotReady(format!("{} has no ready replica. {state}", model.id)));
            }
            log.holding(hold(gateway, model, &request.head.headers, request.body.len(), deadline)).await?;
            continue;
        };

        log.replica = Some(replica.name.clone());
        let attempt = attempt(gateway, &replica, &request, &mut keep_alive).await;
        failures += u32::from(matches!(attempt, Attempt::Unavailable(_) | Attempt::BrokenOff(_)));
        let cause = match attempt {
            Attempt::Answered(response) => {
                if response.status().is_success() {
                    gateway.prefixes.remember(replica.seed, &request.prefixes);
                    log.metrics.prefix_hits.inc_by(is_known.into());
                }
                return Ok(response);
            }
            Attempt::Full(response) => {
                full.push(replica.seed);
                refusal = Some(response);
                log.passed_over("full");
                continue;
            }
            Attempt::Unavailable(response) if failures == MAX_FAILURES => return Ok(response),
            Attempt::BrokenOff(how) if failures == MAX_FAILURES => return Err(Error::BrokenOff(failures, how)),
            Attempt::Unavailable(_) => "unavailable",
            Attempt::BrokenOff(_) => "broken_off",
            Attempt::Unreachable => "unreachable",
        };
        replica.rest();
        log.passed_over(cause);
        // Replicas that are slow to be found unreachable would otherwise take turns for ever.
        if cause == "unreachable" && Instant::now() > deadline {
            return Err(Error::NotReady(format!("the gateway cannot reach the ready replicas of {}", model.id)));
        }
    }
}

/// Also says whether the replica has been sent the prompt's beginning before.
fn pick(gateway: &Gateway, mut replicas: Vec<Arc<Replica>>, prefixes: &Prefixes) -> Option<(Arc<Replica>, bool)> {
    // Or equals would always give way to the same one.
    fastrand::shuffle(&mut replicas);
    let describe = |replica: &Arc<Replica>| {
        let ((in_flight, is_under_pressure), seed) = (replica.in_flight(), replica.seed);
        Candidate {
            in_flight,
            is_under_pressure,
            known_chunks: gateway.prefixes.known(seed, prefixes),
            rank: prefixes.rank(seed),
        }
    };
    let candidates: Vec<_> = replicas.iter().map(describe).collect();
    choose(&candidates).map(|best| (replicas.swap_remove(best), candidates[best].known_chunks > 0))
}

/// Dropping the future or the answer closes the connection, which cancels the request in the replica.
async fn attempt(
    gateway: &Gateway,
    replica: &Arc<Replica>,
    request: &Outgoing,
    keep_alive: &mut Option<KeepAlive>,
) -> Attempt {
    let mut uri = request.head.uri.clone().into_parts();
    (uri.scheme, uri.authority) = (Some(http::uri::Scheme::HTTP), replica.endpoint.api.to_string().parse().ok());
    let Ok(uri) = uri.try_into() else { return Attempt::Unreachable };
    let mut copy = http::Request::new(Full::new(request.body.clone()));
    (*copy.method_mut(), *copy.uri_mut()) = (request.head.method.clone(), uri);
    copy.headers_mut().clone_from(&request.head.headers);

    let open = replica.open();
    let (head, mut rest) = match gateway.client.request(copy).await {
        Ok(response) => response.into_parts(),
        Err(error) if error.is_connect() => return Attempt::Unreachable,
        Err(error) => return Attempt::BrokenOff(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    };
    // A stream's head comes while the request still queues. Keeping it back costs nothing, and leaves a retry open.
    let mut events = (head.status.is_success() && is_stream(&head.headers)).then(Events::default);
    let on_comment = || {
        if let Some(keep_alive) = keep_alive.take() {
            _ = keep_alive.send(headers_for_client(head.headers.clone(), replica));
        }
    };
    let first = match &mut events {
        Some(events) => first_event(&mut rest, events, on_comment).await.map(Some),
        None => rest.frame().await.transpose().map_err(|error| error.to_string()),
    };
    let response = match first {
        Ok(first) => UpstreamResponse { head, first, rest, events, open },
        Err(how) => return Attempt::BrokenOff(how),
    };
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS => Attempt::Full(response),
        StatusCode::SERVICE_UNAVAILABLE => Attempt::Unavailable(response),
        _ => Attempt::Answered(response),
    }
}

/// Reads a stream past its comments, and until its first event can be told from an error.
async fn first_event(
    body: &mut Incoming,
    events: &mut Events,
    mut on_comment: impl FnMut(),
) -> Result<Frame<Bytes>, String> {
    let mut kept = Vec::new();
    while !events.has_begun && kept.len() < MAX_KEPT {
        let frame = body.frame().await.ok_or("the stream ended with no event")?;
        let chunk = frame.map_err(|error| error.to_string())?.into_data().unwrap_or_default();
        events.read(&chunk);
        kept.extend_from_slice(&chunk);
        if events.is_only_comments() {
            kept.clear();
            on_comment();
        }
    }
    Ok(Frame::data(kept.into()))
}
