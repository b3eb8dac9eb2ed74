//! The two ports and their routes.

mod admin;
mod api;
pub(crate) mod body;
mod key;
mod listener;
pub(crate) mod log;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::middleware::from_fn;
use plimsoll_protocol::Failure;

use crate::replica::Replica;
use crate::{Options, cannot};

/// The admin port's limit, and the API's until there is a plan.
const FEW_CONNECTIONS: usize = 128;

/// Starts both ports, and returns the API's address.
pub(crate) fn start(options: &Options, replica: &Arc<Replica>) -> Result<SocketAddr, Failure> {
    let routes = api::routes(options)?.layer(from_fn(log::log)).with_state(Arc::clone(replica));
    let bind = |port, flag: &str| {
        let address = SocketAddr::new(options.host, port);
        listener::bind(address).map_err(cannot(format!("listen on {address} (see --host and {flag})")))
    };
    let ((api, api_address), (admin, admin_address)) =
        (bind(options.port, "--port")?, bind(options.admin_port, "--admin-port")?);
    tracing::info!(api = %api_address, admin = %admin_address, "listening");

    let planner = Arc::clone(replica);
    let most = move || planner.planned(|plan| plan.requests.max_connections()).unwrap_or(FEW_CONNECTIONS);
    tokio::spawn(listener::serve(api, routes, most));
    tokio::spawn(listener::serve(admin, admin::routes().with_state(Arc::clone(replica)), || FEW_CONNECTIONS));
    Ok(api_address)
}
