//! What a request does to its logits: biases, a least length, and a constraint.

use std::sync::Arc;

use plimsoll_protocol::{Constraint, Finish, TokenId};

use crate::{Allowed, Mask};

/// Changes to the logits of one sample, after its penalties. Its log probabilities are not changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogitsProcessor {
    /// The index of the sample request in its step.
    pub sample_request: usize,
    /// What to add to some tokens' logits.
    pub biases: Arc<[(TokenId, f32)]>,
    /// Tokens that may not be sampled.
    pub banned: Arc<[TokenId]>,
    /// The only tokens that may be.
    pub mask: Option<Mask>,
}

impl LogitsProcessor {
    /// The biases and the bans, as what to add to each token's logit. No token comes twice.
    pub fn additions(&self) -> impl Iterator<Item = (TokenId, f32)> + Clone {
        let biases = self.biases.iter().copied().filter(|(token, _)| !self.banned.contains(token));
        biases.chain(self.banned.iter().map(|&token| (token, f32::NEG_INFINITY)))
    }
}

/// Where a sequence is with its constraint.
enum Following {
    Nothing,
    Unopened(Constraint),
    /// The guide owes an answer.
    Asked,
    Ready(Mask),
    /// The mask has gone into a step.
    Sampling,
    Over(Finish),
}

/// One sequence's logits processor, and its stop tokens.
pub(crate) struct LogitsRules {
    biases: Arc<[(TokenId, f32)]>,
    stop_tokens: Arc<[TokenId]>,
    /// The first position that a stop token may have.
    earliest_stop: usize,
    following: Following,
}

impl LogitsRules {
    pub(crate) fn new(
        biases: Vec<(TokenId, f32)>,
        mut stop_tokens: Vec<TokenId>,
        earliest_stop: usize,
        constraint: Option<Constraint>,
    ) -> Self {
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        let following = constraint.map_or(Following::Nothing, Following::Unopened);
        Self { biases: biases.into(), stop_tokens: stop_tokens.into(), earliest_stop, following }
    }

    pub(crate) fn stops_at(&self, token: TokenId) -> bool {
        self.stop_tokens.contains(&token)
    }

    /// Its constraint, until the guide has it.
    pub(crate) fn unopened(&self) -> Option<&Constraint> {
        if let Following::Unopened(constraint) = &self.following { Some(constraint) } else { None }
    }

    /// Gives up its constraint, for the guide.
    pub(crate) fn open(&mut self) -> Option<Constraint> {
        self.unopened()?;
        match std::mem::replace(&mut self.following, Following::Asked) {
            Following::Unopened(constraint) => Some(constraint),
            _ => None,
        }
    }

    /// The guide has forgotten `constraint`, and must be given it again.
    pub(crate) fn close(&mut self, constraint: Constraint) {
        self.following = Following::Unopened(constraint);
    }

    pub(crate) fn has_stop_tokens(&self) -> bool {
        !self.stop_tokens.is_empty()
    }

    pub(crate) fn is_open(&self) -> bool {
        !matches!(self.following, Following::Nothing | Following::Unopened(_))
    }

    pub(crate) fn can_sample(&self) -> bool {
        matches!(self.following, Following::Nothing | Following::Ready(_))
    }

    /// Whether its next mask depends on a token that a step is still sampling.
    pub(crate) fn is_sampling(&self) -> bool {
        matches!(self.following, Following::Sampling)
    }

    /// The first position after `position` whose logits processor may differ from its own.
    pub(crate) fn same_until(&self, position: usize) -> usize {
        match self.following {
            Following::Nothing if position < self.earliest_stop => self.earliest_stop,
            Following::Nothing => usize::MAX,
            _ => position + 1,
        }
    }

    /// The logits processor of the sample for `position`, if it needs any.
    pub(crate) fn processor_for(&mut self, sample_request: usize, position: usize) -> Option<LogitsProcessor> {
        let mask = match &mut self.following {
            Following::Ready(Mask(words)) => Some(Mask(std::mem::take(words))),
            _ => None,
        };
        if mask.is_some() {
            self.following = Following::Sampling;
        }
        let is_early = mask.is_none() && position < self.earliest_stop;
        (mask.is_some() || is_early || !self.biases.is_empty()).then(|| LogitsProcessor {
            sample_request,
            biases: Arc::clone(&self.biases),
            banned: if is_early { Arc::clone(&self.stop_tokens) } else { Arc::default() },
            mask,
        })
    }

    /// Its token has been sampled. Returns whether the guide must be told.
    pub(crate) fn sampled(&mut self) -> bool {
        let was_sampling = self.is_sampling();
        if was_sampling {
            self.following = Following::Asked;
        }
        was_sampling
    }

    /// Takes in the guide's answer about `position`.
    pub(crate) fn hear(&mut self, answer: Result<Allowed, Finish>, position: usize) {
        let mask = answer.and_then(|allowed| self.with_stops(allowed, position));
        self.following = mask.map_or_else(Following::Over, Following::Ready);
    }

    /// A stop token has no text in the answer, whatever it spells, so it is allowed only where the text may end.
    fn with_stops(&self, Allowed { mut tokens, may_end }: Allowed, position: usize) -> Result<Mask, Finish> {
        self.stop_tokens.iter().for_each(|&token| tokens.set(token, false));
        if may_end && (position >= self.earliest_stop || tokens.is_empty()) {
            self.stop_tokens.iter().for_each(|&token| tokens.set(token, true));
        }
        match (tokens.is_empty(), may_end) {
            (false, _) => Ok(tokens),
            (true, true) => Err(Finish::Matched),
            (true, false) => Err(Finish::ConstraintFailed("the constraint can go on only with a stop token".into())),
        }
    }

    /// How its constraint has ended it, if it has.
    pub(crate) fn ending(&self) -> Option<Finish> {
        if let Following::Over(finish) = &self.following { Some(finish.clone()) } else { None }
    }
}
