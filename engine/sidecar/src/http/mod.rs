//! The two ports and their routes.

mod admin;
mod admission;
mod api;
mod body;
mod handlers;
mod key;
mod send;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::middleware::from_fn;
use plimsoll_http::{Limits, listen, serve, serve_until, with_cors};
use plimsoll_protocol::Failure;

use crate::config::Options;
use crate::error::cannot;
use crate::keys::{KeySource, Keys};
use crate::replica::{Replica, request_log};

/// Starts both ports, and returns the API's address.
pub(crate) fn start(options: &Options, replica: &Arc<Replica>) -> Result<SocketAddr, Failure> {
    let keys = options.api_keys.as_ref().map(|source| follow_keys(source, replica)).transpose()?;
    let routes =
        key::guard(api::routes(options), keys).layer(from_fn(request_log::log)).with_state(Arc::clone(replica));
    let bind = |port, flag: &str| {
        let address = SocketAddr::new(options.host, port);
        let bound = listen(address).and_then(|listener| listener.local_addr().map(|address| (listener, address)));
        bound.map_err(cannot(format!("listen on {address} (see --host and {flag})")))
    };
    let ((api, api_address), (admin, admin_address)) =
        (bind(options.port, "--port")?, bind(options.admin_port, "--admin-port")?);
    tracing::info!(api = %api_address, admin = %admin_address, "listening");

    let planner = Arc::clone(replica);
    let planned = move || planner.planned(|plan| Limits::within(plan.requests.max_connections()));
    tokio::spawn(serve(api, with_cors(routes, &options.cors_origins), move || planned().unwrap_or(Limits::ADMIN)));
    tokio::spawn(serve(admin, admin::routes().with_state(Arc::clone(replica)), || Limits::ADMIN));
    Ok(api_address)
}

/// A pod waits for its Secret, unready. Elsewhere a person is there to read the error.
fn follow_keys(source: &KeySource, replica: &Arc<Replica>) -> Result<Keys, Failure> {
    let told = Arc::clone(replica);
    let keys = Keys::follow(source, move |count| told.note_keys(count))?;
    if replica.is_in_pod { Ok(keys) } else { keys.require_any() }
}

pub(crate) async fn check_keys(source: &KeySource, address: SocketAddr, duration: Duration) -> Result<(), Failure> {
    let keys = Keys::follow(source, drop)?.require_any()?;
    let listener = listen(address).map_err(cannot(format!("listen on {address}")))?;
    let routes = key::guard(Router::new().fallback(StatusCode::NO_CONTENT), Some(keys));
    serve_until(listener, routes, || Limits::ADMIN, tokio::time::sleep(duration)).await;
    Ok(())
}
