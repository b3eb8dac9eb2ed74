//! The two ports, and the drain.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use http::header::{CONNECTION, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::handle::handle;
use crate::{Gateway, metrics};

/// For each direction of each connection. It also bounds a request's headers.
pub(crate) const BUFFER: usize = 16 << 10;
/// Longer than the 60 s after which most load balancers close an idle connection themselves.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);

/// The stages of a gateway's life, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// It does not know the models yet, and connections wait to be accepted.
    Starting,
    /// It takes requests.
    Serving,
    /// It has been told to stop. It still takes requests, but asks each client to connect anew for its next.
    Lingering,
    /// It takes no more, and finishes those that it has.
    Draining,
}

impl Stage {
    pub(crate) fn readiness(self) -> (StatusCode, &'static str) {
        match self {
            Self::Starting => (StatusCode::SERVICE_UNAVAILABLE, "listing the models: the log says if that fails\n"),
            Self::Serving => (StatusCode::OK, "ok\n"),
            Self::Lingering | Self::Draining => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        }
    }
}

/// Listens with room in the kernel for a burst of connections.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).and_then(|()| socket.listen(4096))
}

impl Gateway {
    /// Takes requests from when the stage is `Serving`. Once it is `Lingering`, this returns when all are answered.
    pub async fn serve(self: &Arc<Self>, listener: TcpListener) {
        self.reaches(Stage::Serving).await;
        let mut lingered = pin!(async {
            self.reaches(Stage::Lingering).await;
            sleep(Duration::from_secs(self.settings.linger_seconds.into())).await;
        });
        let mut connections = JoinSet::new();
        loop {
            let has_room = connections.len() < self.settings.max_connections.get();
            let accepted = tokio::select! {
                () = &mut lingered => break,
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept(), if has_room => accepted,
            };
            match accepted {
                Ok((socket, _)) => _ = connections.spawn(self.clone().converse(socket)),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
        drop(listener);
        self.stage.send_replace(Stage::Draining);
        tracing::info!(connections = connections.len(), "stopping once the open requests have been answered");
        while connections.join_next().await.is_some() {}
    }

    async fn reaches(&self, stage: Stage) {
        _ = self.stage.subscribe().wait_for(|now| *now >= stage).await;
    }

    async fn converse(self: Arc<Self>, socket: TcpStream) {
        _ = socket.set_nodelay(true);
        // Cuts off a client that has vanished, or takes no bytes, which frees its request.
        #[cfg(target_os = "linux")]
        {
            use rustix::net::sockopt::{set_socket_keepalive, set_tcp_keepidle, set_tcp_user_timeout};
            _ = set_tcp_user_timeout(&socket, 60_000);
            _ = set_socket_keepalive(&socket, true).and(set_tcp_keepidle(&socket, Duration::from_secs(30)));
        }
        let service = service_fn(|request| async {
            let mut response = handle(&self, request).await;
            if *self.stage.borrow() > Stage::Serving {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER);
        let mut connection = pin!(http.serve_connection(TokioIo::new(socket), service));
        tokio::select! {
            // A request that has just come is read before the connection can be judged idle.
            biased;
            _ = connection.as_mut() => return,
            () = self.reaches(Stage::Draining) => connection.as_mut().graceful_shutdown(),
        }
        _ = connection.await;
    }

    /// Serves `/livez`, `/readyz` and `/metrics`.
    pub async fn serve_admin(self: &Arc<Self>, listener: TcpListener) -> io::Result<()> {
        type Shared = State<Arc<Gateway>>;
        let scrape = async |State(gateway): Shared| match metrics::render(&gateway) {
            Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        };
        let routes = Router::new()
            .route("/livez", get("ok\n"))
            .route("/readyz", get(async |State(gateway): Shared| gateway.stage.borrow().readiness()))
            .route("/metrics", get(scrape));
        axum::serve(listener, routes.with_state(self.clone())).await
    }
}
