//! One request, from its path to its answer.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use http::header::{CONTENT_LENGTH, HOST};
use http::request::Parts;
use http::{Method, Request};
use plimsoll_http::{Dialect, JOURNAL, model_card, model_list};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::Gateway;
use crate::balance::prefix::Prefixes;
use crate::directory::model::Listing;
use crate::directory::{Named, rank};
use crate::error::Error;
use crate::proxy::forward::{KeepAlive, Outgoing, UpstreamResponse, forward};
use crate::proxy::keep_alive;
use crate::proxy::relay::{relay, strip_hop_headers};
use crate::request::body;
use crate::request::log::RequestLog;
use crate::request::peek::{Peek, renamed};
use crate::request::route::{Route, is_version};

enum Reply {
    Own(Response),
    Relayed(Box<(Outgoing, UpstreamResponse)>),
}

pub(crate) async fn handle(gateway: Arc<Gateway>, request: Request<Body>) -> Response {
    let (head, body) = request.into_parts();
    // A POST to `/` is from a TGI client that has not named its model, and must not look like a success.
    if Route::parse(head.uri.path()) == Ok(Route::Health) && (head.method.is_safe() || head.uri.path() != "/") {
        return gateway.stage.borrow().readiness().into_response();
    }
    let log = RequestLog::new(&head, &gateway.unrouted);
    let id = log.id.clone();
    let (keep_alive, kept_alive) = oneshot::channel();
    let mut answer = answer(gateway, head, body, log, keep_alive).boxed();
    let mut response = tokio::select! {
        biased;
        (response, _) = &mut answer => response,
        Ok(headers) = kept_alive => keep_alive::until(answer, headers),
    };
    id.mark(response.headers_mut());
    response
}

async fn answer(
    gateway: Arc<Gateway>,
    head: Parts,
    body: Body,
    mut log: RequestLog,
    keep_alive: KeepAlive,
) -> (Response, Dialect) {
    let reply = reply(&gateway, head, body, &mut log, keep_alive).await.unwrap_or_else(|error| {
        let class = error.class();
        log.fail(class.status, class.name);
        Reply::Own(error.body(log.dialect).into_response())
    });
    let dialect = log.dialect;
    match reply {
        Reply::Relayed(both) => (relay(gateway, both.0, both.1, log), dialect),
        Reply::Own(response) => {
            log.status = Some(response.status());
            (response, dialect)
        }
    }
}

async fn reply(
    gateway: &Gateway,
    mut head: Parts,
    body: Body,
    log: &mut RequestLog,
    keep_alive: KeepAlive,
) -> Result<Reply, Error> {
    let sent = body::read(gateway, body).await?;
    let peek = Peek::of(&sent);
    let seen = peek.as_ref().ok();
    if log.dialect == Dialect::OpenAi && seen.is_some_and(Peek::is_tgi) {
        log.dialect = Dialect::Tgi;
    }
    let prefixes = seen.map_or_else(Prefixes::default, |peek| peek.prefixes(&head.headers));

    let uri = std::mem::take(&mut head.uri);
    let unknown_route = || Error::unknown_route(uri.path());
    let (sides, rest, body) = match Route::parse(uri.path())? {
        Route::Health => return Err(unknown_route()),
        Route::List { .. } if head.method != Method::GET => return Err(Error::WrongMethod(Method::GET)),
        Route::List { namespace, name } => return list(gateway, namespace, name).map(Reply::Own),
        Route::ByName { .. } if head.method != Method::POST => return Err(Error::WrongMethod(Method::POST)),
        Route::ByName { namespace, rest } => {
            let peek = peek?;
            let (name, place) = peek.model(&sent)?;
            let named = find(gateway, namespace, &name)?;
            let served = named.name.clone();
            let sides = named.sides(|| peek.conversation().unwrap_or_else(|| fastrand::u64(..)));
            let body = if served == name { sent } else { body::keep(gateway, &renamed(&{ sent }, place, &served))? };
            (sides, rest, body)
        }
        Route::ByPath { namespace, name, rest } => match gateway.directory.get(namespace, name) {
            // `/v1/images/edits` asks for a route, and not for a model in the namespace `v1`.
            Err(_) if is_version(namespace) || is_version(name) => return Err(unknown_route()),
            model => (vec![model?], rest, sent),
        },
    };
    let model = &sides[0];
    log.is_for(model);
    if head.method == Method::GET
        && model.usable_replicas().is_empty()
        && let Some(response) = stand_in(&*model.listing()?, &model.id.namespace, rest)
    {
        return response.map(Reply::Own);
    }

    let target = uri.query().map_or_else(|| rest.into(), |query| format!("{rest}?{query}"));
    head.uri = http::Uri::builder().path_and_query(target).build().map_err(|_| unknown_route())?;
    strip_hop_headers(&mut head.headers);
    head.headers.remove(HOST);
    head.headers.remove(CONTENT_LENGTH);
    log.id.mark(&mut head.headers);
    head.headers.insert(JOURNAL, 0.into());
    let request = Outgoing { head, body, prefixes };
    let upstream = forward(gateway, &sides, &request, gateway.hold_deadline(), log, Some(keep_alive)).await?;
    Ok(Reply::Relayed(Box::new((request, upstream))))
}

/// Only at the root may a name lead to another namespace, by saying which, and only if the default one lacks it: a hub
/// id reads like `NAMESPACE/NAME`, so whoever has a namespace of that name could otherwise take its requests and keys.
fn find(gateway: &Gateway, namespace: Option<&str>, name: &str) -> Result<Named, Error> {
    gateway.directory.named(namespace.unwrap_or(&gateway.settings.default_namespace), name).or_else(|unknown| {
        let qualified = name.split_once('/').filter(|_| namespace.is_none());
        qualified.and_then(|(namespace, name)| gateway.directory.named(namespace, name).ok()).ok_or(unknown)
    })
}

fn list(gateway: &Gateway, namespace: Option<&str>, name: Option<&str>) -> Result<Response, Error> {
    if let Some(name) = name.map(decoded) {
        return Ok(Json(card(&name, &find(gateway, namespace, &name)?.serving[0].1)).into_response());
    }
    let listed = gateway.directory.within(namespace.unwrap_or(&gateway.settings.default_namespace));
    let mut names = Vec::new();
    for (model, listing) in &listed {
        names.extend(listing.served_names.iter().map(|name| (name, rank(model, listing, name), listing)));
    }
    names.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
    names.dedup_by_key(|(name, ..)| *name);
    Ok(catalogue(names.into_iter().map(|(name, _, listing)| card(name, listing))))
}

/// Answers for a model with no replica what clients poll it for, so that they neither wait nor wake it.
fn stand_in(listing: &Listing, namespace: &str, rest: &str) -> Option<Result<Response, Error>> {
    let names = &listing.served_names;
    Some(match Route::shared(None, rest) {
        Some(Route::List { name: None, .. }) => Ok(catalogue(names.iter().map(|name| card(name, listing)))),
        Some(Route::List { name: Some(name), .. }) => match decoded(name) {
            name if names.contains(&name) => Ok(Json(card(&name, listing)).into_response()),
            name => Err(Error::unknown_model(namespace, &name)),
        },
        _ if rest == "/health" && listing.is_asleep => Ok("asleep\n".into_response()),
        _ => return None,
    })
}

fn decoded(name: &str) -> String {
    percent_encoding::percent_decode_str(name).decode_utf8_lossy().into()
}

fn card(name: &str, listing: &Listing) -> Value {
    model_card(name, listing.created, listing.max_context)
}

fn catalogue(cards: impl Iterator<Item = Value>) -> Response {
    Json(model_list(cards)).into_response()
}
