//! The HTTP server behind every port of the sidecar, the gateway and the operator.
//!
//! ```text
//! accept ─► idle ─► a request's head has come ─► wait for a permit ─► exchange ─┐
//!            ▲                                                                  │
//!            └──────────────────────────────────────────────────────────────────┘
//! ```
//!
//! An idle connection is only a socket: it has no buffers and no permit, so it keeps no request from being answered.
//! Past a limit, the one that has been idle longest is closed. One that has a request never is.
//!
//! `api` has what the sidecar and the gateway must say alike: where a key is, errors and their events,
//! model cards, CORS and journals.

mod api;
mod exchange;
mod idle;
mod listener;
mod permits;

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use rustix::io::Errno;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub use crate::api::{
    ADAPTER_NAME, Dialect, ErrorBody, ErrorClass, Event, JOURNAL, KEY_HEADERS, KEY_NAME, Origin, Record, USAGE,
    model_card, model_list, presented_keys, strip_journal_headers, with_cors,
};
use crate::exchange::exchange;
use crate::idle::{Head, IdleConnections};
pub use crate::listener::listen;
use crate::permits::Permits;

/// For each direction of a connection that has a request. It also bounds the request's headers.
pub const BUFFER: usize = 16 << 10;
/// Left to itself, the kernel keeps up to 4 MiB for a client that does not read, and charges that to the container.
const SEND_BUFFER: usize = 64 << 10;
/// Permits that only probes may take, so that a port that is full of slow requests is not taken for a dead one.
const FOR_PROBES: usize = 2;
/// One port's idle connections get at most this part of the process's files, so that it can still read and spawn.
const FILES_TO_IDLE: usize = 4;
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(250);

/// What one port may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Requests that are answered at once, beside probes. More wait their turn.
    pub requests: usize,
    /// Connections with no request, or with only part of one's head.
    pub idle: usize,
}

impl Limits {
    /// For a port of probes and metrics.
    pub const ADMIN: Self = Self { requests: 64, idle: 1024 };

    /// Within the memory of so many connections with buffers. A tenth of it goes to idle ones, at 16 for one.
    pub fn within(connections: usize) -> Self {
        let for_idle = (connections / 10).max(1);
        Self { requests: connections.saturating_sub(for_idle).max(1), idle: 16 * for_idle }
    }

    /// More than both limits, so that only requests can stop the port from accepting.
    fn connections(self) -> usize {
        self.requests.saturating_add(self.idle).saturating_add(self.idle / 4 + 1)
    }
}

/// What the connections of one port share.
struct Port {
    routes: Router,
    limits: Box<dyn Fn() -> Limits + Send + Sync>,
    idle: IdleConnections,
    permits: Permits,
    for_probes: Permits,
}

/// Serves for ever. `limits` is asked as it goes, since a plan can change them.
pub async fn serve(listener: TcpListener, routes: Router, limits: impl Fn() -> Limits + Send + Sync + 'static) {
    serve_until(listener, routes, limits, std::future::pending()).await;
}

/// Serves until `stop`. It then closes the port and the idle connections, and returns when all requests are answered.
pub async fn serve_until(
    listener: TcpListener,
    routes: Router,
    limits: impl Fn() -> Limits + Send + Sync + 'static,
    stop: impl Future<Output = ()>,
) {
    let most_idle = plimsoll_host::open_file_limit().map_or(usize::MAX, |files| files / FILES_TO_IDLE);
    let port = Arc::new(Port {
        routes,
        limits: Box::new(move || {
            let Limits { requests, idle } = limits();
            Limits { requests, idle: idle.min(most_idle) }
        }),
        idle: IdleConnections::default(),
        permits: Permits::new(),
        for_probes: Permits::new(),
    });
    let (mut connections, mut stop) = (JoinSet::new(), pin!(stop));
    loop {
        let has_room = connections.len() < (port.limits)().connections();
        let accepted = tokio::select! {
            () = &mut stop => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept(), if has_room => accepted,
        };
        match accepted {
            // The id is taken here, since tasks do not start in the order that they were spawned.
            Ok((socket, _)) => _ = connections.spawn(converse(socket, port.idle.next_id(), Arc::clone(&port))),
            Err(error) if is_out_of_files(&error) && port.idle.close_oldest() => {
                _ = timeout(ACCEPT_AGAIN_AFTER, connections.join_next()).await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_AGAIN_AFTER).await;
            }
        }
    }
    drop(listener);
    port.idle.close_all();
    while connections.join_next().await.is_some() {}
}

fn is_out_of_files(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

async fn converse(mut socket: TcpStream, mut idle_id: u64, port: Arc<Port>) {
    _ = socket.set_nodelay(true);
    _ = rustix::net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER);
    // Cuts off a client that has vanished, or takes no bytes for 60 s, which frees what its request holds.
    #[cfg(target_os = "linux")]
    {
        use rustix::net::sockopt::{set_socket_keepalive, set_tcp_keepidle, set_tcp_user_timeout};
        _ = set_tcp_user_timeout(&socket, 60_000);
        _ = set_socket_keepalive(&socket, true).and(set_tcp_keepidle(&socket, Duration::from_secs(30)));
    }
    while let Some(head) = port.idle.await_request(&socket, idle_id, (port.limits)().idle).await {
        let _permit = tokio::select! {
            biased;
            permit = port.permits.acquire((port.limits)().requests) => permit,
            permit = port.for_probes.acquire(FOR_PROBES), if head == Head::Probe => permit,
        };
        // Boxed, or every idle connection's task would have room for it.
        match Box::pin(exchange(socket, port.routes.clone())).await {
            Ok(Some(kept_alive)) => (socket, idle_id) = (kept_alive, port.idle.next_id()),
            Ok(None) => return,
            Err(error) => return tracing::debug!(%error, "a connection ended"),
        }
    }
}

/// No lock here guards a rule that a panic could leave half kept.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
