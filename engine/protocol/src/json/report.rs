//! The pod's record, as `/report` serves it.

use plimsoll_plan::{Bytes, Plan, Tokens};
use serde::{Deserialize, Serialize};

use crate::{Failure, KernelReport};

/// What a replica is doing, and how it has fared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    /// What it is doing.
    pub state: State,
    /// How far a download or a load has come.
    pub progress: Option<Progress>,
    /// Why it last failed to start, until it serves.
    pub failure: Option<Failure>,
    /// Whether its folder of API keys holds none. It then refuses every request, and is unready.
    pub has_no_keys: bool,
    /// The plan that the worker made where it runs.
    pub plan: Option<Plan>,
    /// On a GPU, the kernels that the worker tuned and tested.
    pub kernels: Option<KernelReport>,
    /// How short of memory it is.
    pub pressure: Pressure,
    /// What it is short of, unless the pressure is normal.
    pub shortage: Option<Shortage>,
    /// The worker's process id in its own namespace, or 0 while there is no worker.
    pub worker_pid: u32,
    /// How many workers have followed the first.
    pub restarts: u32,
    /// How the last worker ended, in words.
    pub last_exit: Option<String>,
    /// Names this run of the sidecar. The counts here start again with each.
    pub instance: String,
    /// The latest times that a worker ran out of memory.
    pub ooms: Vec<Oom>,
    /// How many steps the plan has been lowered by, for want of memory.
    pub steps_down: u32,
    /// Why another worker in this pod is unlikely to help, if so. The operator then replaces the pod.
    pub beyond_repair: Option<String>,
    /// The KV cache.
    pub kv: KvUse,
    /// The open requests.
    pub requests: RequestCounts,
    /// How many of the waiting ones are held until there is a worker again. Ending the pod now would fail them.
    pub held_requests: usize,
    /// What an autoscaler needs beside the counts.
    pub demand: Demand,
    /// The LoRA adapters that it has been told to serve.
    pub adapters: Vec<AdapterReport>,
}

/// How one LoRA adapter fares.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AdapterReport {
    /// Its name in the API.
    pub name: String,
    /// Where it was to be found.
    pub source: String,
    /// Whether it takes requests.
    pub state: AdapterState,
    /// The commit that it is at, if it is on a hub.
    pub commit: Option<String>,
    /// Its highest rank, once that is known.
    pub rank: Option<usize>,
    /// Why it has failed.
    pub failure: Option<Failure>,
}

/// Whether an adapter takes requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdapterState {
    /// It does. It goes into its slots when one comes.
    Ready,
    /// It cannot: see [`AdapterReport::failure`]. It is tried again now and then.
    Failed,
    /// It is being fetched and checked, or is in any state from a later release.
    #[default]
    #[serde(other)]
    Loading,
}

/// What a replica is doing. Only `Serving` is ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Fetching the model from the hub.
    Downloading,
    /// The worker is reading the weights, or warming up.
    Loading,
    /// A warm-up has generated a token, and requests are taken.
    Serving,
    /// The worker has died, and no other is serving yet.
    Recovering,
    /// Told to stop: open requests finish, and new ones are refused.
    Draining,
    /// It cannot serve: see [`Report::failure`].
    Failed,
    /// Waiting for the worker, or any state from a later release.
    #[default]
    #[serde(other)]
    Starting,
}

/// How far a download or a load has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// What is done.
    pub done_bytes: Bytes,
    /// What there is in all.
    pub total_bytes: Bytes,
}

/// How short of memory a replica is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pressure {
    /// Nothing waits for memory.
    #[default]
    Normal,
    /// Requests have been waiting for room in the KV cache. The replica stays ready, unless it was told otherwise.
    High,
    /// Memory is past the plan and nearly gone. The replica is unready, and admits nothing.
    /// Any level from a later release reads as this one.
    #[serde(other)]
    Critical,
}

/// The cause of memory pressure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortage {
    /// Which memory. Its name is fit to be the reason of a condition.
    pub reason: ShortageReason,
    /// The figures at the time that it began, in words. It stays the same while the pressure lasts.
    pub message: String,
}

/// The memory that a replica is short of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShortageReason {
    /// Requests wait for KV blocks, or are pre-empted.
    KvCacheFull,
    /// The GPU's margin is gone.
    DeviceMemoryLow,
    /// Unreclaimable host memory is past the plan and near the limit. It stands for a later release's reasons too.
    #[serde(other)]
    HostMemoryLow,
}

/// The load that a replica has been offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Demand {
    /// The KV tokens that the open requests, waiting ones too, would hold if all ran now.
    pub wanted_tokens: Tokens,
    /// How many HTTP requests those are of.
    pub clients: usize,
    /// How long no request has been open, or the time since the replica first served. It is 0 until then.
    pub idle_seconds: u64,
}

/// A time that a worker ran out of memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Oom {
    /// Its place among those of [`Report::instance`], from 1, so that a reader can count each once.
    #[serde(default)]
    pub number: u32,
    /// When, in RFC 3339.
    pub time: String,
    /// Which memory.
    pub kind: OomKind,
    /// What the replica was doing.
    pub phase: State,
    /// On a device, the allocation that was refused, unless the driver wanted the memory for itself.
    pub requested_bytes: Option<Bytes>,
    /// On a device, what was free.
    pub free_bytes: Option<Bytes>,
    /// Which GPU it was, from 0, where there are several.
    #[serde(default)]
    pub gpu: Option<u32>,
    /// What the sidecar did about it, in words.
    #[serde(default)]
    pub action: String,
}

/// The memory that ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OomKind {
    /// The kernel killed the worker.
    Host,
    /// The GPU refused memory.
    Device,
}

/// How full the KV cache is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KvUse {
    /// What open requests hold, in whole blocks. The reusable prefix cache is not counted.
    pub used_tokens: Tokens,
    /// The size of the cache.
    pub total_tokens: Tokens,
}

/// How many requests are open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestCounts {
    /// Those that hold KV blocks and take part in steps.
    pub running: usize,
    /// The others.
    pub waiting: usize,
}

#[cfg(test)]
mod tests {
    use plimsoll_plan::{Item, Ledger};

    use super::*;

    #[test]
    fn a_report_from_a_later_release_can_be_read() {
        let report: Report =
            serde_json::from_str(r#"{"state": "New", "pressure": "New", "restarts": 2, "new": 1}"#).unwrap();
        assert_eq!(report, Report { pressure: Pressure::Critical, restarts: 2, ..Report::default() });
        let ledger: Ledger =
            serde_json::from_str(r#"{"budgetBytes": 9, "totalBytes": 7, "items": {"new": 7}}"#).unwrap();
        assert_eq!(ledger.item(Item::Other), Bytes(7));
    }
}
