//! Drafts a sequence's next tokens from where its latest ones came before, and learns how often that is right.

use plimsoll_protocol::{RequestId, TokenId};

/// The short one finds a passage soon. The long one tells apart the places that the short one confuses.
const GRAMS: [usize; 2] = [2, 4];
/// The chance that a match goes on, until a sequence shows otherwise: from 2 tokens, from 4, 8, 16 and 32.
const FIRST_HIT_RATES: [f32; 5] = [0.25, 0.5, 0.75, 0.9, 0.95];
const LONGEST_MATCH: usize = 1 << FIRST_HIT_RATES.len();
/// The weight of the latest draft token in its hit rate.
const LEARNING_RATE: f32 = 0.125;
/// The bits of a slot that hold some of its n-gram's hash, which spares most collisions a read of the tokens.
const TAG: u32 = 0xff << 24;

/// Where each n-gram last ended, for all sequences at once. Nothing is ever removed, and a collision overwrites.
/// A slot has only a position, which its reader checks against its own tokens, so no request can see another's.
pub(crate) struct Index(Vec<u32>);

impl Index {
    pub(crate) fn new(slots: usize) -> Self {
        Self(vec![0; slots])
    }

    /// Notes the n-grams that `text` ends with, and returns where they may have ended before.
    fn replace(&mut self, owner: RequestId, text: &[TokenId]) -> [usize; GRAMS.len()] {
        let Some(latest) = text.last_chunk::<{ GRAMS[1] }>() else { return [0; _] };
        let mix = |hash: u64, value: u64| (hash.rotate_left(26) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        GRAMS.map(|length| {
            let hash = latest.iter().rev().take(length).fold(mix(1, owner.0), |hash, &token| mix(hash, token.into()));
            let (slot, tag) = (((hash >> 32) * self.0.len() as u64) >> 32, hash as u32 & TAG);
            let earlier = std::mem::replace(&mut self.0[slot as usize], tag | text.len() as u32 & !TAG);
            if earlier & TAG == tag { (earlier & !TAG) as usize } else { 0 }
        })
    }
}

/// One sequence's place in its own earlier text.
pub(crate) struct Lookup {
    owner: RequestId,
    /// How many of its tokens are in the index.
    seen: usize,
    /// The position of the token that it expects next.
    source: usize,
    /// How many of its latest tokens are the same as those before `source`. With 0 it expects nothing.
    matched: usize,
    /// Every candidate is scored, drafted or not, so these cost no rows to learn.
    hit_rates: [f32; FIRST_HIT_RATES.len()],
}

impl Lookup {
    pub(crate) fn new(owner: RequestId) -> Self {
        Self { owner, seen: 0, source: 0, matched: 0, hit_rates: FIRST_HIT_RATES }
    }

    /// Takes in the `tokens` that are new to it, as far as `budget` goes.
    pub(crate) fn catch_up(&mut self, index: &mut Index, tokens: &[TokenId], prompt_length: usize, budget: &mut usize) {
        let end = tokens.len().min(self.seen + *budget);
        for text in (self.seen + 1..=end).map(|length| &tokens[..length]) {
            let earlier = index.replace(self.owner, text);
            if text.len() >= prompt_length {
                self.score(text);
                self.search(text, earlier);
            }
        }
        *budget -= end - std::mem::replace(&mut self.seen, end);
    }

    fn score(&mut self, text: &[TokenId]) {
        if self.matched > 0 {
            let (is_hit, rate) = (text.last() == text.get(self.source), &mut self.hit_rates[class(self.matched)]);
            *rate += LEARNING_RATE * (f32::from(is_hit) - *rate);
            (self.source, self.matched) = if is_hit { (self.source + 1, self.matched + 1) } else { (0, 0) };
        }
    }

    /// A match as long as the longest n-gram is followed until it fails.
    fn search(&mut self, text: &[TokenId], candidates: [usize; GRAMS.len()]) {
        let [shortest, longest] = GRAMS;
        if self.matched >= longest {
            return;
        }
        for source in candidates.into_iter().filter(|&source| source < text.len()) {
            let pairs = text[..source].iter().rev().zip(text.iter().rev()).take(LONGEST_MATCH);
            let matched = pairs.take_while(|(earlier, latest)| earlier == latest).count();
            if matched >= shortest && matched > self.matched {
                (self.source, self.matched) = (source, matched);
            }
        }
    }

    /// What it expects after `tokens`, without end: a copy that reaches the present goes on to copy itself.
    /// Each comes with the chance that it and all before it are right.
    pub(crate) fn draft_tokens(&self, tokens: &[TokenId]) -> impl Iterator<Item = (TokenId, f32)> {
        let passage = if self.matched > 0 && self.seen == tokens.len() { &tokens[self.source..] } else { &[] };
        passage.iter().cycle().zip(self.matched..).scan(1.0, |chance, (&token, matched)| {
            *chance *= self.hit_rates[class(matched)];
            Some((token, *chance))
        })
    }
}

/// Which hit rate a match has.
fn class(matched: usize) -> usize {
    matched.min(LONGEST_MATCH).ilog2() as usize - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft_tokens(tokens: &[TokenId], prompt_length: usize, mut budget: usize) -> Vec<(TokenId, f32)> {
        let mut lookup = Lookup::new(RequestId(1));
        lookup.catch_up(&mut Index::new(1 << 16), tokens, prompt_length, &mut budget);
        lookup.draft_tokens(tokens).take(3).collect()
    }

    #[test]
    fn the_longer_match_is_followed_though_another_is_more_recent() {
        let tokens = [1, 2, 3, 4, 5, 6, 7, 3, 4, 9, 1, 2, 3, 4];
        assert_eq!(draft_tokens(&tokens, tokens.len(), 99), [(5, 0.5), (6, 0.25), (7, 0.125)]);
        assert_eq!(draft_tokens(&tokens, tokens.len(), tokens.len() - 1), [], "it has not caught up");
        assert_eq!(draft_tokens(&tokens[..8], 8, 99), [], "one token is no match");
    }

    #[test]
    fn matches_that_keep_failing_lose_their_credit() {
        let tokens: Vec<TokenId> = (10..40).flat_map(|fresh| [fresh, 1, 2]).collect();
        assert!(draft_tokens(&tokens, 1, 99)[0].1 < 0.01);
    }
}
