//! What a GPU worker found when it tuned and tested its kernels.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// The kernels that serve on a GPU. With several GPUs it is that of the first, with the warnings of them all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct KernelReport {
    /// The known-answer test.
    pub self_test: SelfTest,
    /// The timing of the candidates.
    pub tuning: Tuning,
    /// What serves each operation.
    pub choices: Vec<KernelChoice>,
    /// Each variant that failed, and what took its place.
    pub warnings: Vec<String>,
    /// The names of their kernels. No later worker of the same sidecar uses them.
    pub failed: BTreeSet<String>,
}

/// The known-answer test that comes before Ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SelfTest {
    /// The kernels and algorithms whose results were right.
    pub passed: usize,
    /// How long it took.
    pub milliseconds: u64,
}

/// How the choices came about. Each count is of one operation at one number of rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Tuning {
    /// Timed by this worker.
    pub timed: usize,
    /// Timed by an earlier one.
    pub cached: usize,
    /// Left at the default, because tuning was off or ran out of time.
    pub untimed: usize,
    /// How long it took.
    pub milliseconds: u64,
}

/// The variant that serves an operation, above the rows of the operation's choice before it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct KernelChoice {
    /// Such as `gate_up` or `attend_prefill`.
    pub operation: String,
    /// The most rows that it serves.
    pub max_rows: usize,
    /// Such as `cublaslt_2` or `gemm_int4_16x128_split_4`.
    pub variant: String,
}
