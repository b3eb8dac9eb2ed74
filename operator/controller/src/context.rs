//! What every reconciliation shares.

use crate::cache::Cache;
use crate::memo::Memos;
use crate::metrics::Metrics;
use crate::observe::{Reports, Verdicts};
use crate::options::{Engine, Installation};

pub(crate) struct Context {
    pub client: kube::Client,
    pub cache: Cache,
    pub engine: Engine,
    pub installation: Installation,
    pub memos: Memos,
    pub metrics: Metrics,
    pub reports: Reports,
    pub verdicts: Verdicts,
}

impl Context {
    pub fn has_gateway(&self) -> bool {
        self.installation.gateway_url.is_some()
    }
}
