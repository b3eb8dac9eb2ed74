//! Reads a server's counters.

use crate::server::Server;

/// The sum of the series whose lines start with `name`.
pub fn metric(server: &Server, name: &str) -> u64 {
    let metrics = server.admin("/metrics").1;
    let lines = metrics.lines().filter(|line| line.starts_with(&format!("plimsoll_{name}")));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}
