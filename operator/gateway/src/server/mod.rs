//! The two ports, and the drain.

mod handle;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::header::{CONNECTION, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use plimsoll_http::{Limits, with_cors};
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::server::handle::handle;
use crate::{Gateway, metrics};

type Shared = State<Arc<Gateway>>;

/// The stages of a gateway's lifecycle, in order.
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

async fn answer(State(gateway): Shared, request: Request) -> Response {
    let mut response = handle(gateway.clone(), request).await;
    if *gateway.stage.borrow() > Stage::Serving {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

impl Gateway {
    /// Takes requests from when the stage is `Serving`. Once it is `Lingering`, this returns when all are answered.
    pub async fn serve(self: &Arc<Self>, listener: TcpListener) {
        self.reaches(Stage::Serving).await;
        let lingered = async {
            self.reaches(Stage::Lingering).await;
            sleep(Duration::from_secs(self.settings.linger_seconds.into())).await;
            self.stage.send_replace(Stage::Draining);
            tracing::info!("stopping once the open requests have been answered");
        };
        let requests = self.settings.max_connections.get();
        let limits = Limits { requests, idle: requests.max(Limits::ADMIN.idle) };
        let routes = with_cors(Router::new().fallback(answer).with_state(self.clone()), &self.settings.cors_origins);
        plimsoll_http::serve_until(listener, routes, move || limits, lingered).await;
    }

    async fn reaches(&self, stage: Stage) {
        _ = self.stage.subscribe().wait_for(|now| *now >= stage).await;
    }

    /// Serves `/livez`, `/readyz` and `/metrics`.
    pub async fn serve_admin(self: &Arc<Self>, listener: TcpListener) {
        let scrape = async |State(gateway): Shared| match metrics::render(&gateway) {
            Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        };
        let routes = Router::new()
            .route("/livez", get("ok\n"))
            .route("/readyz", get(async |State(gateway): Shared| gateway.stage.borrow().readiness()))
            .route("/metrics", get(scrape));
        plimsoll_http::serve(listener, routes.with_state(self.clone()), || Limits::ADMIN).await;
    }
}
