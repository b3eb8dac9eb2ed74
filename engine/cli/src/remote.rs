//! What `bench` and `chat` have in common: the flags that name a server.

use std::time::Duration;

use clap::{Args, value_parser};
use plimsoll_client::{Address, Endpoint};
use plimsoll_protocol::Failure;

use crate::commands::failed;

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct Remote {
    /// Its address, with or without /v1. It can be any OpenAI-compatible server
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: Address,
    /// The model's name there [default: the first that it lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Its API key. Other users of this machine can read a flag, but not the variable
    #[arg(long, value_name = "KEY", env = "PLIMSOLL_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// How long it may stay silent before a request fails
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

impl Remote {
    /// Runs `work` against the server, on this thread.
    pub fn with<T>(self, work: impl AsyncFnOnce(&Endpoint) -> Result<T, Failure>) -> Result<T, Failure> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
        runtime.block_on(async {
            let patience = Duration::from_secs(self.timeout.into());
            work(&Endpoint::open(self.url, self.api_key.as_deref(), self.model, patience).await.map_err(failed)?).await
        })
    }
}
