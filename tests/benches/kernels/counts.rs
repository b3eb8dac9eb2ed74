//! What the simulated GPU counts of each launch.

use std::path::{Path, PathBuf};
use std::{env, fs};

use plimsoll_cuda::Measurement;
use serde::Deserialize;
use serde_json::{Value, json};

const SECTOR: f64 = 32.0;
/// Of one m16n8k16.
const MMA_FLOPS: f64 = 4096.0;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Launch {
    grid: [f64; 3],
    bytes_read: f64,
    bytes_written: f64,
    sectors: f64,
    bank_conflicts: f64,
    mma: f64,
    most_block_bytes: f64,
}

/// Where the launches are written down, if they are.
pub fn file() -> Option<PathBuf> {
    env::var_os("SIMULATED_GPU_COUNT")
        .and(env::var_os("SIMULATED_GPU_STATE"))
        .map(|it| Path::new(&it).join("launches.jsonl"))
}

/// Bytes, sectors and mma are each given as times the least possible.
pub fn heading() -> String {
    format!("{:>10}{:>8}{:>9}{:>7}{:>11}{:>15}", "least MB", "bytes", "sectors", "mma", "conflicts", "busiest block")
}

pub fn count(measurement: &Measurement, file: &Path) -> (String, Value) {
    _ = fs::remove_file(file);
    measurement.run().unwrap();
    let launches: Vec<Launch> =
        fs::read_to_string(file).unwrap().lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    let sum = |of: fn(&Launch) -> f64| launches.iter().map(of).sum::<f64>();
    let (bytes, sectors) = (sum(|it| it.bytes_read + it.bytes_written), sum(|it| it.sectors));
    let (mma, conflicts) = (sum(|it| it.mma), sum(|it| it.bank_conflicts));
    // What the busiest block of the last launch reads, as times the mean.
    let busiest =
        launches.last().map(|it| it.most_block_bytes * it.grid.iter().product::<f64>() / it.bytes_read).unwrap();

    let (least, least_mma) = (measurement.least_bytes as f64, measurement.flops as f64 / MMA_FLOPS);
    let mma_share = if mma > 0.0 { format!("{:.2}", mma / least_mma) } else { String::new() };
    let line = format!(
        "{:>10.2}{:>8.2}{:>9.2}{mma_share:>7}{conflicts:>11}{busiest:>15.2}",
        least / 1e6,
        bytes / least,
        SECTOR * sectors / least,
    );
    let counts = json!({
        "bytes": bytes, "leastBytes": least, "sectors": sectors, "mma": mma, "leastMma": least_mma,
        "bankConflicts": conflicts, "busiestBlock": busiest,
    });
    (line, counts)
}
