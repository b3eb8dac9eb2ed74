//! The routes of the API's port.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Method, Uri};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use plimsoll_http::JOURNAL;
use plimsoll_model::Task;
use serde_json::json;

use super::admin;
use super::body::Incoming;
use super::handlers::{answer, convert};
use crate::config::Options;
use crate::dialect::common::{Fields, ModelPath, Parsed, Parser};
use crate::dialect::tokenize::{self, Converter};
use crate::dialect::{self, anthropic, openai, retrieval, sglang, tgi};
use crate::error::ApiError;
use crate::keys::KeyName;
use crate::replica::Replica;
use crate::text::TextModel;

const OPENAPI: &str = include_str!("openapi.json");

type Handler = MethodRouter<Arc<Replica>>;

pub(super) fn routes(options: &Options) -> Router<Arc<Replica>> {
    let router = table().into_iter().fold(Router::new(), |router, (path, route)| router.route(path, route));
    router
        .fallback(async |uri: Uri, body| refuse(&uri, body, ApiError::UnknownRoute(uri.path().into())).await)
        .method_not_allowed_fallback(async |method: Method, uri: Uri, body| {
            refuse(&uri, body, ApiError::WrongMethod(method.to_string())).await
        })
        .layer(Extension(ModelPath(options.source.to_string())))
}

fn table() -> Vec<(&'static str, Handler)> {
    vec![
        ("/health", get(admin::readiness)),
        ("/v1/completions", generating(openai::completions::parse)),
        ("/v1/chat/completions", generating(openai::chat::parse)),
        ("/v1/responses", generating(openai::responses::parse)),
        ("/v1/messages", generating(anthropic::parse)),
        ("/v1/messages/count_tokens", converting(anthropic::count_tokens)),
        ("/v1/embeddings", answering(Task::Embed, retrieval::embed::openai)),
        ("/embed", answering(Task::Embed, retrieval::embed::tei)),
        ("/v1/rerank", answering(Task::Rerank, retrieval::rerank::parse)),
        ("/v2/rerank", answering(Task::Rerank, retrieval::rerank::parse)),
        ("/rerank", answering(Task::Rerank, retrieval::rerank::parse)),
        ("/v1/models", get(openai::models)),
        ("/v1/models/{*name}", get(openai::model)),
        ("/tokenize", converting(tokenize::tokenize)),
        ("/detokenize", converting(tokenize::detokenize)),
        ("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")})))),
        ("/openapi.json", get(([(CONTENT_TYPE, "application/json")], OPENAPI))),
        ("/generate", generating(sglang_or_tgi)),
        ("/", generating(|fields, _| tgi::parse(fields, tgi::Mode::Root)).get(admin::readiness)),
        ("/generate_stream", generating(|fields, _| tgi::parse(fields, tgi::Mode::Stream))),
        ("/info", get(tgi::info)),
        ("/model_info", get(sglang::model_info)),
        ("/get_model_info", get(sglang::model_info)),
        ("/server_info", get(sglang::server_info)),
        ("/get_server_info", get(sglang::server_info)),
        ("/health_generate", get(admin::readiness)),
        ("/flush_cache", get(sglang::flush_cache).post(sglang::flush_cache)),
    ]
}

fn generating(parse: Parser) -> Handler {
    answering(Task::Generate, parse)
}

fn answering(task: Task, parse: Parser) -> Handler {
    post(async move |State(replica), Extension(key), uri: Uri, headers: HeaderMap, body: Body| {
        let mut body = Incoming::from(body);
        body.journal = headers.get(JOURNAL).and_then(|length| length.to_str().ok()?.parse().ok());
        answer(replica, key, uri.path(), body, (task, parse)).await
    })
}

fn converting(converter: Converter) -> Handler {
    post(async move |State(replica), Extension::<KeyName>(key), uri: Uri, body| {
        convert(replica, key.id(), uri.path(), body, converter).await
    })
}

fn sglang_or_tgi(fields: &Fields, _: &TextModel) -> Parsed {
    let is_tgi = fields.raw("inputs").or(fields.raw("parameters")).is_some();
    if is_tgi { tgi::parse(fields, tgi::Mode::Whole) } else { sglang::parse(fields) }
}

/// Refuses a request whose body has not been read.
pub(super) async fn refuse(uri: &Uri, body: Body, error: ApiError) -> Response {
    let mut body = Incoming::from(body);
    let error = body.refuse(error).await;
    error.response(dialect::detect(uri.path(), body.opening()))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_openapi_document_has_exactly_these_paths() {
        let document: serde_json::Value = super::OPENAPI.parse().unwrap();
        let served: BTreeSet<_> = super::table().iter().map(|(path, _)| path.replace('*', "")).collect();
        assert_eq!(document["paths"].as_object().unwrap().keys().cloned().collect::<BTreeSet<_>>(), served);
    }
}
