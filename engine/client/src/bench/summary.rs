//! The figures of one measurement.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::Workload;
use super::timing::Timed;
use crate::Error;

/// Messages that differ only in a number could otherwise fill the screen.
const MAX_ERRORS_SHOWN: usize = 5;

/// The figures of one measurement. Only requests that succeeded count towards its tokens and times.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// What was asked for.
    #[serde(flatten)]
    pub workload: Workload,
    /// How many requests failed.
    pub failed: usize,
    /// How many failed with each message.
    pub errors: BTreeMap<String, usize>,
    /// Ways in which the work that was done differs from the workload.
    pub warnings: Vec<String>,
    /// From the first request's start to the last one's end.
    pub seconds: f64,
    /// The tokens of all the prompts.
    pub prompt_tokens: usize,
    /// Those of them that the server says it had cached.
    pub cached_tokens: usize,
    /// The tokens of all the answers.
    pub output_tokens: usize,
    /// Requests that succeeded, over `seconds`.
    pub requests_per_second: f64,
    /// `prompt_tokens` over `seconds`.
    pub prompt_tokens_per_second: f64,
    /// `output_tokens` over `seconds`.
    pub output_tokens_per_second: f64,
    /// From a request's start to its first chunk.
    pub time_to_first_token_ms: Option<Percentiles>,
    /// From each chunk to the next.
    pub time_between_tokens_ms: Option<Percentiles>,
    /// From a request's start to its last chunk.
    pub request_time_ms: Option<Percentiles>,
    /// Each request's tokens after its first, over the time that they took.
    pub stream_tokens_per_second: Option<Percentiles>,
}

/// How some figures are spread. Each percentile is one of them, by nearest rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Percentiles {
    pub mean: f64,
    pub min: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Percentiles {
    fn of(figures: impl Iterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<f64> = figures.filter(|figure| figure.is_finite()).collect();
        sorted.sort_by(f64::total_cmp);
        let (min, mean) = (*sorted.first()?, sorted.iter().sum::<f64>() / sorted.len() as f64);
        let [p50, p90, p99, max] = [50, 90, 99, 100].map(|percent| sorted[(sorted.len() * percent).div_ceil(100) - 1]);
        Some(Self { mean, min, p50, p90, p99, max })
    }

    fn of_times(times: impl Iterator<Item = Duration>) -> Option<Self> {
        Self::of(times.map(|time| time.as_secs_f64() * 1000.0))
    }
}

impl Summary {
    pub(super) fn new(workload: Workload, outcomes: &[Result<Timed, Error>], elapsed: Duration) -> Self {
        let mut errors = BTreeMap::new();
        for error in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
            *errors.entry(error.to_string()).or_default() += 1;
        }
        let (timed, seconds) = (|| outcomes.iter().flatten(), elapsed.as_secs_f64());
        let prompt = |timed: &Timed| timed.prompt_tokens.unwrap_or(workload.sequence_length);
        let (prompt_tokens, output_tokens) = (timed().map(prompt).sum(), timed().map(Timed::output).sum());
        let spans = || timed().map(|timed| (timed.chunks[0], timed.chunks[timed.chunks.len() - 1], timed.output()));
        let gaps = timed().flat_map(|timed| timed.chunks.windows(2).map(|pair| pair[1] - pair[0]));
        let rates = spans().map(|(first, last, tokens)| (tokens as f64 - 1.0) / (last - first).as_secs_f64());
        Self {
            workload,
            failed: errors.values().sum(),
            errors,
            warnings: warnings(&workload, &timed().collect::<Vec<_>>()),
            seconds,
            prompt_tokens,
            cached_tokens: timed().filter_map(|timed| timed.cached_tokens).sum(),
            output_tokens,
            requests_per_second: timed().count() as f64 / seconds,
            prompt_tokens_per_second: prompt_tokens as f64 / seconds,
            output_tokens_per_second: output_tokens as f64 / seconds,
            time_to_first_token_ms: Percentiles::of_times(spans().map(|(first, ..)| first)),
            time_between_tokens_ms: Percentiles::of_times(gaps),
            request_time_ms: Percentiles::of_times(spans().map(|(_, last, _)| last)),
            stream_tokens_per_second: Percentiles::of(rates),
        }
    }
}

fn warnings(workload: &Workload, timed: &[&Timed]) -> Vec<String> {
    let Workload { sequence_length: prompt, decode_length: output, .. } = *workload;
    let count = |applies: &dyn Fn(&Timed) -> bool| timed.iter().filter(|timed| applies(timed)).count();
    let other_prompts = count(&|it| it.prompt_tokens.is_some_and(|tokens| tokens != prompt));
    let cached = count(&|it| it.cached_tokens.is_some_and(|tokens| tokens > prompt / 2));
    let counted = [
        (other_prompts, format!("had prompts of other than {prompt} tokens")),
        (count(&|it| it.output() != output), format!("had answers of other than {output} tokens")),
        (cached, "were mostly in the prefix cache".into()),
        (count(&|it| it.output_tokens.is_none()), "gave no usage, so their chunks are counted as tokens".into()),
    ];
    let found = counted.into_iter().filter(|(count, _)| *count > 0);
    found.map(|(count, what)| format!("{count} of {} requests {what}", timed.len())).collect()
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Workload { sequence_length, decode_length, batch_size, requests, request_rate } = self.workload;
        let pace = request_rate.map(|rate| format!("{rate} requests/s, at most ")).unwrap_or_default();
        writeln!(f, "{pace}{batch_size} at once, {sequence_length} tokens in, {decode_length} out")?;
        writeln!(f, "  {} of {requests} requests succeeded, in {:.2} s", requests - self.failed, self.seconds)?;
        writeln!(
            f,
            "  throughput: {:.1} output tokens/s, {:.1} prompt tokens/s, {:.2} requests/s",
            self.output_tokens_per_second, self.prompt_tokens_per_second, self.requests_per_second
        )?;
        if self.failed < requests {
            let heads = ["mean", "min", "p50", "p90", "p99", "max"].map(|head| format!("{head:>9}"));
            writeln!(f, "  {:24}{}", "", heads.concat())?;
        }
        for (name, spread) in [
            ("time to first token, ms", self.time_to_first_token_ms),
            ("time between tokens, ms", self.time_between_tokens_ms),
            ("whole request, ms", self.request_time_ms),
            ("each stream, tokens/s", self.stream_tokens_per_second),
        ] {
            if let Some(Percentiles { mean, min, p50, p90, p99, max }) = spread {
                writeln!(f, "  {name:24}{}", [mean, min, p50, p90, p99, max].map(|it| format!(" {it:>8.1}")).concat())?;
            }
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "  warning: {warning}"))?;
        self.errors
            .iter()
            .take(MAX_ERRORS_SHOWN)
            .try_for_each(|(error, count)| writeln!(f, "  {count} failed: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let spread = Percentiles::of((1..=200).rev().map(f64::from));
        assert_eq!(spread, Some(Percentiles { mean: 100.5, min: 1.0, p50: 100.0, p90: 180.0, p99: 198.0, max: 200.0 }));
        assert_eq!(Percentiles::of([f64::NAN].into_iter()), None);
    }

    #[test]
    fn the_figures_come_from_the_requests_that_succeeded() {
        let workload =
            Workload { sequence_length: 10, decode_length: 3, batch_size: 2, requests: 3, request_rate: None };
        let timed = |chunks: &[u64], output| {
            let chunks = chunks.iter().map(|&time| Duration::from_millis(time)).collect();
            Ok(Timed { chunks, prompt_tokens: Some(10), cached_tokens: None, output_tokens: Some(output) })
        };
        let outcomes = [timed(&[100, 120, 200], 3), Err(Error::Broken("gone".into())), timed(&[300, 350], 2)];
        assert_eq!(
            Summary::new(workload, &outcomes, Duration::from_millis(500)).to_string(),
            "2 at once, 10 tokens in, 3 out
  2 of 3 requests succeeded, in 0.50 s
  throughput: 10.0 output tokens/s, 40.0 prompt tokens/s, 4.00 requests/s
                               mean      min      p50      p90      p99      max
  time to first token, ms     200.0    100.0    100.0    300.0    300.0    300.0
  time between tokens, ms      50.0     20.0     50.0     80.0     80.0     80.0
  whole request, ms           275.0    200.0    200.0    350.0    350.0    350.0
  each stream, tokens/s        20.0     20.0     20.0     20.0     20.0     20.0
  warning: 1 of 2 requests had answers of other than 3 tokens
  1 failed: the answer broke off: gone
"
        );
    }
}
