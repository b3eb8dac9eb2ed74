//! What every reconciliation shares.

use tokio::sync::OnceCell;

use crate::children::platform::Platform;
use crate::observe::{Reports, Verdicts};
use crate::runtime::cache::Cache;
use crate::runtime::memo::Memos;
use crate::runtime::metrics::Metrics;
use crate::runtime::options::{Engine, Installation};
use crate::status::cause::Halt;

pub(crate) struct Context {
    pub client: kube::Client,
    pub cache: Cache,
    pub engine: Engine,
    pub installation: Installation,
    pub memos: Memos,
    pub metrics: Metrics,
    /// Asked for when it is first needed, so that the operator can start before the API server answers.
    pub platform: OnceCell<Platform>,
    pub reports: Reports,
    pub verdicts: Verdicts,
}

impl Context {
    pub async fn platform(&self) -> Result<Platform, Halt> {
        let discovered = self.platform.get_or_try_init(|| Platform::discover(&self.client)).await;
        discovered.copied().map_err(Halt::api("cluster's list of APIs"))
    }

    pub fn has_gateway(&self) -> bool {
        self.installation.gateway_url.is_some()
    }
}
