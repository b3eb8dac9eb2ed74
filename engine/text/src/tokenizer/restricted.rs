//! The library's steps from text to ids, with some tokens allowed only in some places.

use std::ops::Range;

use plimsoll_protocol::TokenId;
use tokenizers::normalizer::Range::Original;
use tokenizers::{
    Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Result as Outcome, Token,
};

use super::Tokenizer;

impl Tokenizer {
    /// As [`Self::encode`], but a token that `is_restricted` is spelt out as text unless it `is_allowed` at its bytes.
    pub(crate) fn encode_restricted(
        &self,
        text: &str,
        add_special_tokens: bool,
        is_restricted: impl Fn(TokenId) -> bool,
        is_allowed: impl Fn(TokenId, Range<usize>) -> bool,
    ) -> Result<Vec<TokenId>, String> {
        let encode = || -> Outcome<_> {
            let mut parts = self.split(text, |id, place| !is_restricted(id) || is_allowed(id, place))?;
            if let Some(pre_tokenizer) = self.0.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut parts)?;
            }
            parts.tokenize(|word| self.spell(word.get(), &is_restricted))?;
            self.0.post_process(parts.into_encoding(None, 0, OffsetType::None)?, None, add_special_tokens)
        };
        Ok(encode().map_err(|error| error.to_string())?.get_ids().to_vec())
    }

    /// The added tokens that are allowed, and the normalized text between them.
    fn split(&self, text: &str, is_allowed: impl Fn(TokenId, Range<usize>) -> bool) -> Outcome<PreTokenizedString> {
        let normalizer = self.0.get_normalizer();
        let found = self.0.get_added_vocabulary().extract_and_normalize(normalizer, text);
        let splits = found.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        let mut added: Vec<(TokenId, Range<usize>)> =
            splits.filter_map(|(_, (start, end), tokens)| Some((tokens.as_ref()?.first()?.id, start..end))).collect();
        let count = added.len();
        added.retain(|(id, place)| is_allowed(*id, place.clone()));
        if added.len() == count {
            return Ok(found);
        }
        drop(found);

        let mut parts = PreTokenizedString::from(text);
        parts.split(|_, whole| {
            let slice = |place| whole.slice(Original(place)).ok_or("a token ends within a character");
            let (mut splits, mut done) = (Vec::new(), 0);
            for (id, place) in &added {
                if done < place.start {
                    splits.push((slice(done..place.start)?, None));
                }
                splits.push((slice(place.clone())?, Some(vec![Token::new(*id, String::new(), (0, 0))])));
                done = place.end;
            }
            if done < text.len() {
                splits.push((slice(done..text.len())?, None));
            }
            Ok(splits)
        })?;
        parts.normalize(|part| normalizer.map_or(Ok(()), |normalizer| normalizer.normalize(part)))?;
        Ok(parts)
    }

    /// Some vocabularies have their special tokens as words or merges too. Those are taken a character at a time.
    fn spell(&self, word: &str, is_restricted: impl Fn(TokenId) -> bool) -> Outcome<Vec<Token>> {
        let model = self.0.get_model();
        // An unknown character is the special `<unk>`, without being spelt so.
        let is_spelt =
            |token: &Token| is_restricted(token.id) && word.get(token.offsets.0..token.offsets.1) == Some(&token.value);
        let tokens = model.tokenize(word)?;
        if !tokens.iter().any(is_spelt) {
            return Ok(tokens);
        }
        let mut spelt = Vec::new();
        for token in tokens {
            if !is_spelt(&token) {
                spelt.push(token);
                continue;
            }
            for character in token.value.split_inclusive(|_| true) {
                spelt.extend(model.tokenize(character)?);
            }
        }
        Ok(spelt)
    }
}
