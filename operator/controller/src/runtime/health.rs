//! The operator's own probes, and its metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use plimsoll_http::Limits;
use tokio::net::TcpListener;

use crate::runtime::context::Context;

/// One that stands by is ready too, or a rolling upgrade would wait for it for ever.
pub(crate) async fn serve(listener: TcpListener, context: Arc<Context>, is_ready: Arc<AtomicBool>) {
    serve_with(listener, move || context.metrics.render(&context.cache.models.state()), is_ready).await;
}

async fn serve_with(
    listener: TcpListener,
    render: impl Fn() -> prometheus::Result<String> + Clone + Send + Sync + 'static,
    is_ready: Arc<AtomicBool>,
) {
    let readyz = async move || match is_ready.load(Ordering::Relaxed) {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "listing the cluster's objects: the log says if that fails\n"),
    };
    let metrics = async move || match render() {
        Ok(text) => Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    };
    let routes =
        Router::new().route("/livez", get("ok\n")).route("/readyz", get(readyz)).route("/metrics", get(metrics));
    plimsoll_http::serve(listener, routes, || Limits::ADMIN).await;
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::net::TcpStream;
    use std::time::Duration;

    use super::*;

    #[test]
    fn probes_and_scrapes_pass_more_idle_connections_than_are_kept() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let listener = runtime.block_on(async { plimsoll_http::listen(([127, 0, 0, 1], 0).into()) }).unwrap();
        let address = listener.local_addr().unwrap();
        runtime.spawn(serve_with(listener, || Ok(String::new()), Arc::new(true.into())));
        let send = |text: &str| {
            let mut client = TcpStream::connect(address).unwrap();
            // Under the time after which an idle connection is closed anyway.
            client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            client.write_all(text.as_bytes()).unwrap();
            client
        };
        let _idle: Vec<_> = ["", "GET /liv"].repeat(Limits::ADMIN.idle * 5 / 8).into_iter().map(send).collect();
        for route in ["/livez", "/readyz", "/metrics"] {
            let probe = send(&format!("GET {route} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n"));
            assert!(io::read_to_string(probe).unwrap().starts_with("HTTP/1.1 200"), "{route}");
        }
    }
}
