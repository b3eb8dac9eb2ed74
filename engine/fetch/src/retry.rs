//! When a request that failed is tried again, and for how long.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use plimsoll_protocol::Failure;
use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// Their pauses come to 24 s, about as long as those of the hub's own client.
const MAX_RETRIES: u32 = 7;
pub(crate) const FEW_RETRIES: u32 = 2;
/// For all pauses together. It outlasts the hub's rate limit window of 5 minutes, and ends well within an inspect
/// Job's deadline.
const MAX_WAIT: Duration = Duration::from_secs(360);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retry {
    Never,
    /// For what is unlikely to pass, or takes long to try.
    Briefly,
    WithBackoff,
    /// No sooner than the hub asked.
    After(Duration),
}

/// One try that failed.
pub(crate) struct Failed {
    pub failure: Failure,
    pub retry: Retry,
}

impl From<Failure> for Failed {
    fn from(failure: Failure) -> Self {
        Retry::Never.on(failure)
    }
}

impl Retry {
    pub(crate) fn on(self, failure: Failure) -> Failed {
        Failed { failure, retry: self }
    }

    /// What an answer that is an error calls for.
    pub(crate) fn for_answer(status: StatusCode, headers: &HeaderMap, now: Timestamp) -> Self {
        if !matches!(status.as_u16(), 408 | 429 | 500 | 502..) {
            return Self::Never;
        }
        let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
        let reset = text("ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS).and_then(rate_limit_reset);
        let asked = reset.or_else(|| retry_after(text(RETRY_AFTER.as_str())?, now));
        // The hub counts in whole seconds, and may have rounded down.
        asked.map_or(Self::WithBackoff, |seconds| Self::After(Duration::from_secs(seconds.saturating_add(1))))
    }

    /// The pause before another try, if there is to be one after so many `retries`.
    fn pause(self, retries: u32) -> Option<Duration> {
        let (most, asked) = match self {
            Self::Never => (0, Duration::ZERO),
            Self::Briefly => (FEW_RETRIES, Duration::ZERO),
            Self::WithBackoff => (MAX_RETRIES, Duration::ZERO),
            Self::After(asked) => (MAX_RETRIES, asked),
        };
        (retries < most).then(|| (FIRST_PAUSE * 2u32.pow(retries)).min(LONGEST_PAUSE).max(asked))
    }
}

/// The seconds until every quota that is used up is renewed. One reads `"resolvers";r=0;t=55`.
fn rate_limit_reset(quotas: &str) -> Option<u64> {
    let reset = |quota: &str| {
        let field = |name| quota.split(';').find_map(|field| field.trim().strip_prefix(name)?.parse::<u64>().ok());
        field("t=").filter(|_| field("r=") == Some(0))
    };
    quotas.split(',').filter_map(reset).max()
}

/// The header holds seconds or a date.
fn retry_after(text: &str, now: Timestamp) -> Option<u64> {
    let until = |date: Timestamp| u64::try_from(date.as_second() - now.as_second()).ok();
    text.parse().ok().or_else(|| until(DateTimeParser::new().parse_timestamp(text).ok()?))
}

/// Counts the pauses of one fetch against [`MAX_WAIT`].
#[derive(Default)]
pub(crate) struct Backoff {
    waited: Mutex<Duration>,
}

impl Backoff {
    pub(crate) fn run<T>(&self, mut request: impl FnMut() -> Result<T, Failed>) -> Result<T, Failure> {
        let mut retries = 0;
        loop {
            match request() {
                Ok(answer) => return Ok(answer),
                Err(failed) => self.wait(failed, retries)?,
            }
            retries += 1;
        }
    }

    /// Sleeps until it is time for another try, or gives up.
    pub(crate) fn wait(&self, failed: Failed, retries: u32) -> Result<(), Failure> {
        self.next_pause(failed, retries).map(std::thread::sleep)
    }

    /// A long download may meet the rate limit many times, so long as it gets on in between.
    pub(crate) fn reset(&self) {
        *self.waited() = Duration::ZERO;
    }

    fn waited(&self) -> MutexGuard<'_, Duration> {
        self.waited.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next_pause(&self, Failed { failure, retry }: Failed, retries: u32) -> Result<Duration, Failure> {
        let Some(pause) = retry.pause(retries) else { return Err(failure) };
        let waited = self.waited().saturating_add(pause);
        if waited > MAX_WAIT {
            let (pause, most) = (pause.as_secs(), MAX_WAIT.as_secs());
            let message = format!("{failure}, and waiting {pause} s more would pass the limit of {most} s");
            return Err(Failure { message, ..failure });
        }
        *self.waited() = waited;
        tracing::warn!("trying again in {pause:?}: {failure}");
        Ok(pause)
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_protocol::Reason;

    use super::*;

    fn after(seconds: u64) -> Retry {
        Retry::After(Duration::from_secs(seconds))
    }

    #[test]
    fn the_hubs_headers_set_the_pause() {
        let retry = |status, headers: &[(&'static str, &str)]| {
            let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            Retry::for_answer(StatusCode::from_u16(status).unwrap(), &headers, "2015-10-21T07:28:00Z".parse().unwrap())
        };
        let (used_up, in_8) = (("ratelimit", r#""api";r=4;t=99, "resolvers"; r=0; t=55"#), ("retry-after", "8"));
        assert_eq!(retry(429, &[used_up, in_8]), after(56));
        assert_eq!(retry(503, &[used_up, in_8]), after(9));
        assert_eq!(retry(429, &[("ratelimit", r#""api";r=4;t=99"#), in_8]), after(9));
        assert_eq!(retry(503, &[("retry-after", "Wed, 21 Oct 2015 07:28:30 GMT")]), after(31));
        for useless in ["Wed, 21 Oct 2015 07:00:00 GMT", "soon", "-1", ""] {
            assert_eq!(retry(503, &[("retry-after", useless)]), Retry::WithBackoff);
        }
        assert_eq!([408, 429, 500, 502, 504].map(|status| retry(status, &[])), [Retry::WithBackoff; 5]);
        assert_eq!([400, 401, 403, 501].map(|status| retry(status, &[in_8])), [Retry::Never; 4]);
    }

    #[test]
    fn retries_are_limited_in_number() {
        let pauses = |retry: Retry| (0..).map_while(|it| Some(retry.pause(it)?.as_millis())).collect::<Vec<_>>();
        assert_eq!(pauses(Retry::WithBackoff), [250, 500, 1000, 2000, 4000, 8000, 8000]);
        assert_eq!(pauses(after(3)), [3000, 3000, 3000, 3000, 4000, 8000, 8000]);
        assert_eq!((pauses(Retry::Briefly), pauses(Retry::Never)), (vec![250, 500], vec![]));
    }

    #[test]
    fn the_requests_of_a_fetch_share_one_limit_until_a_download_gets_on() {
        let backoff = Backoff::default();
        let pause = |seconds| backoff.next_pause(after(seconds).on(Failure::new(Reason::HubUnavailable, "busy")), 0);
        assert_eq!(pause(301), Ok(Duration::from_secs(301)));
        assert_eq!(pause(60).unwrap_err().message, "busy, and waiting 60 s more would pass the limit of 360 s");
        assert!(pause(u64::MAX).is_err());
        backoff.reset();
        assert!(pause(301).is_ok());
    }
}
