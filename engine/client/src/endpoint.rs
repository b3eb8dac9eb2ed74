//! One model on one server.

use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde_json::Value;

use crate::error::{cause, message};
use crate::{Address, Error, Events};

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
/// For an answer that is not streamed.
const MAX_BODY: usize = 4 << 20;

/// One model on one server.
pub struct Endpoint {
    /// The server.
    pub address: Address,
    /// The model's name there.
    pub model: String,
    http: Client,
}

impl Endpoint {
    /// With no `model`, it asks the server for its first. A request fails when the server is silent for `patience`.
    pub async fn open(
        address: Address,
        api_key: Option<&str>,
        model: Option<String>,
        patience: Duration,
    ) -> Result<Self, Error> {
        let mut endpoint = Self { http: client(&address, api_key, patience)?, address, model: String::new() };
        endpoint.model = match model {
            Some(model) => model,
            None => endpoint.first_model().await?,
        };
        Ok(endpoint)
    }

    async fn first_model(&self) -> Result<String, Error> {
        let unnamed = || Error::Setup(format!("{} lists no model: check the URL, or give --model", self.address));
        match self.json(self.http.get(self.address.of("/v1/models"))).await {
            Ok(list) => list["data"][0]["id"].as_str().map(Into::into).ok_or_else(unnamed),
            Err(Error::Refused { status: StatusCode::NOT_FOUND, .. } | Error::Broken(_)) => Err(unnamed()),
            Err(error) => Err(error),
        }
    }

    /// Posts `body`, with the model's name, and reads the whole answer.
    pub async fn post(&self, route: &str, body: Value) -> Result<Value, Error> {
        self.json(self.request(route, body)).await
    }

    /// Posts `body`, with the model's name, and asks for the answer as a stream.
    pub async fn stream(&self, route: &str, mut body: Value) -> Result<Events, Error> {
        body["stream"] = true.into();
        self.send(self.request(route, body)).await.map(Events::new)
    }

    fn request(&self, route: &str, mut body: Value) -> RequestBuilder {
        body["model"] = self.model.as_str().into();
        self.http.post(self.address.of(route)).json(&body)
    }

    async fn json(&self, request: RequestBuilder) -> Result<Value, Error> {
        let body = read(self.send(request).await?).await?;
        serde_json::from_slice(&body).map_err(|_| Error::Broken(format!("it is not JSON: {}", message(&body))))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let unreachable = |error| Error::Unreachable { address: self.address.to_string(), cause: cause(&error) };
        let response = request.send().await.map_err(unreachable)?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(Error::refused(status, &read(response).await.unwrap_or_default())),
        }
    }
}

async fn read(mut response: Response) -> Result<Vec<u8>, Error> {
    let mut body = Vec::new();
    while body.len() < MAX_BODY
        && let Some(bytes) = response.chunk().await.map_err(|error| Error::Broken(cause(&error)))?
    {
        body.extend(bytes);
    }
    Ok(body)
}

fn client(address: &Address, api_key: Option<&str>, patience: Duration) -> Result<Client, Error> {
    let mut headers = HeaderMap::new();
    if let Some(key) = api_key.map(str::trim).filter(|key| !key.is_empty()) {
        let value = HeaderValue::try_from(format!("Bearer {key}"));
        let mut value =
            value.map_err(|_| Error::Setup("the API key has a character that no header can hold".into()))?;
        value.set_sensitive(true);
        headers.insert(AUTHORIZATION, value);
    }
    #[allow(deprecated, reason = "the provider that downloads use")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // A server may close an idle connection just as it is reused, and that would count as a failed request.
    let mut builder = Client::builder().pool_max_idle_per_host(0).default_headers(headers).redirect(Policy::none());
    if !address.is_secure() {
        builder = builder.tls_certs_only([]);
    }
    if address.is_loopback() {
        builder = builder.no_proxy();
    }
    let built = builder.connect_timeout(CONNECT_WITHIN).read_timeout(patience).build();
    built.map_err(|error| Error::Setup(format!("cannot set up TLS: {}", cause(&error))))
}
