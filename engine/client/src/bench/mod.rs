//! Times a server from outside, through `/v1/completions`.

mod prompts;
mod summary;
mod timing;

use std::time::Duration;

use futures::{StreamExt, stream};
use serde::Serialize;
pub use summary::{Percentiles, Summary};
use tokio::time::{Instant, sleep_until};

use self::prompts::Prompts;
use crate::{Endpoint, Error};

/// The requests of one measurement.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    /// Tokens in each prompt.
    pub sequence_length: usize,
    /// Tokens to generate for each.
    pub decode_length: usize,
    /// The most that are open at once.
    pub batch_size: usize,
    /// How many there are in all.
    pub requests: usize,
    /// How many arrive each second, on average and at random. With none, each starts when there is room in the batch.
    pub request_rate: Option<f64>,
}

/// Something that has happened in a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// A chunk of output has come, which is usually one token.
    Chunk,
    /// A request has ended, well or badly.
    Ended,
}

/// A server that has answered a first request.
pub struct Bench<'a> {
    endpoint: &'a Endpoint,
    prompts: Prompts,
}

impl<'a> Bench<'a> {
    /// Finds out what prompts the server takes, which also warms it up.
    pub async fn prepare(endpoint: &'a Endpoint) -> Result<Self, Error> {
        Ok(Self { endpoint, prompts: Prompts::discover(endpoint).await? })
    }

    /// Sends every request of `workload`. Those that fail are counted, and are not tried again.
    pub async fn run(&self, workload: Workload, on_progress: &dyn Fn(Progress)) -> Summary {
        let start = Instant::now();
        let arrivals = (0..workload.requests).scan(start, |next, _| {
            let gap = workload.request_rate.map(|rate| Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / rate));
            let arrival = gap.map(|_| *next);
            *next += gap.unwrap_or_default();
            Some(arrival)
        });
        let requests = stream::iter(arrivals).map(|arrival| async move {
            if let Some(arrival) = arrival {
                sleep_until(arrival).await;
            }
            let prompt = self.prompts.make(workload.sequence_length);
            // One that had to wait for room in the batch is timed from its arrival, or overload would go unseen.
            let since = arrival.unwrap_or_else(Instant::now);
            let timed = timing::time(self.endpoint, prompt, workload.decode_length, since, on_progress).await;
            on_progress(Progress::Ended);
            timed
        });
        let outcomes: Vec<_> = requests.buffer_unordered(workload.batch_size).collect().await;
        Summary::new(workload, &outcomes, start.elapsed())
    }
}
