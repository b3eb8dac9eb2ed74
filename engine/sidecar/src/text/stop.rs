//! Ends a stream of text at a stop string, without ever giving out text that must then be taken back.

use std::sync::Arc;

use crate::error::ApiError;

#[derive(Clone, Debug, Default)]
pub(crate) struct StopStrings {
    stops: Arc<[String]>,
    /// The end of the text so far, while it may be the start of a stop string.
    held: String,
    /// How much of that has been given out all the same, since the stop string is to stay.
    given: usize,
}

impl StopStrings {
    pub(crate) const MAX_COUNT: usize = 32;
    pub(crate) const MAX_BYTES: usize = 256;

    pub(crate) fn new(mut stops: Vec<String>) -> Result<Self, ApiError> {
        // Forms send an empty string for "none".
        stops.retain(|stop| !stop.is_empty());
        if stops.len() > Self::MAX_COUNT {
            return Err(ApiError::invalid(
                "stop",
                format!("stop has {} strings, but the limit is {}", stops.len(), Self::MAX_COUNT),
            ));
        }
        if let Some(stop) = stops.iter().find(|stop| stop.len() > Self::MAX_BYTES) {
            let problem = format!("a stop string has {} bytes, but the limit is {}", stop.len(), Self::MAX_BYTES);
            return Err(ApiError::invalid("stop", problem));
        }
        Ok(Self { stops: stops.into(), ..Self::default() })
    }

    pub(crate) fn size(&self) -> usize {
        self.stops.iter().map(String::len).sum()
    }

    /// Adds to `output` as much as is certain, given that `text` comes next. Returns the stop string, if one has come.
    /// The first to be complete wins, so the result does not depend on how the text is cut into tokens.
    pub(crate) fn pass(&mut self, text: &str, is_last: bool, keep_stop: bool, output: &mut String) -> Option<String> {
        self.held += text;
        // Setting up a search takes longer than the search.
        let possible = self.stops.iter().filter(|stop| self.held.as_bytes().contains(&stop.as_bytes()[0]));
        let matches = possible.filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((end, start)) = matches.min() {
            *output += &self.held[self.given..if keep_stop { end } else { start }];
            return Some(self.held[start..end].into());
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start).filter(|_| !is_last);
        let undecided = starts.find(|&start| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..])));
        let decided = undecided.unwrap_or(self.held.len());
        let certain = if keep_stop { self.held.len() } else { decided };
        *output += &self.held[self.given..certain];
        self.held.drain(..decided);
        self.given = certain - decided;
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn text(length: std::ops::Range<usize>) -> impl Strategy<Value = String> {
        vec(proptest::sample::select(&['a', 'b', 'é', '🙂'][..]), length).prop_map(String::from_iter)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_text_ends_at_the_first_stop_however_it_is_cut(parts in vec(text(0..4), 1..10), stops in vec(text(1..5), 0..4), keep: bool) {
            let whole = parts.concat();
            let mut ends = (0..=whole.len()).filter(|&end| whole.is_char_boundary(end));
            let wanted = ends.find_map(|end| stops.iter().filter_map(|stop| whole[..end].strip_suffix(stop)).min().map(|before| if keep { &whole[..end] } else { before }));

            let (mut matcher, mut output) = (StopStrings::new(stops.clone()).unwrap(), String::new());
            let has_stopped = parts.iter().enumerate().any(|(index, part)| matcher.pass(part, index + 1 == parts.len(), keep, &mut output).is_some());
            prop_assert_eq!((output.as_str(), has_stopped), (wanted.unwrap_or(&whole), wanted.is_some()));
        }
    }
}
