//! Accepts connections, up to a limit, and sees that none stays for ever doing nothing.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

/// Connections past the limit wait in the kernel, up to this many.
const BACKLOG: u32 = 4096;
/// For each direction. It also bounds a request's headers.
const BUFFER: usize = 16 << 10;
/// Longer than the 60 s after which most proxies close an idle connection themselves.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// A client that takes no bytes for this long is cut off, which frees what its answer holds.
#[cfg(target_os = "linux")]
const UNREAD_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn bind(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    // The usual soft limit of 1,024 files is below the plan's connections. Without more, some wait to be accepted.
    plimsoll_host::raise_open_file_limit();

    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let address = socket.local_addr()?;
    Ok((socket.listen(BACKLOG)?, address))
}

pub(super) async fn serve(listener: TcpListener, routes: Router, most: impl Fn() -> usize) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < most() => match accepted {
                Ok((socket, _)) => _ = connections.spawn(converse(socket, routes.clone())),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            },
        }
    }
}

async fn converse(socket: TcpStream, routes: Router) {
    _ = socket.set_nodelay(true);
    #[cfg(target_os = "linux")]
    let _ = rustix::net::sockopt::set_tcp_user_timeout(&socket, UNREAD_TIMEOUT.as_millis() as u32);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER);
    if let Err(error) = http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes)).await {
        tracing::debug!("a connection ended: {error}");
    }
}
