//! The tokens that a client may not write in a chat, and what in its strings could help to spell one.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use plimsoll_protocol::{Failure, Reason, TokenId};

use crate::{ChatTemplate, Tokenizer};

/// No tag that a template looks for, and no token, is longer.
const MAX_TAG: usize = 256;

/// A model's special tokens, as its tokenizer and its template show them.
pub struct SpecialTokens {
    /// By id, which is also the matcher's order.
    tokens: Vec<Token>,
    matcher: AhoCorasick,
    /// The punctuation that tokens begin or end with, such as `<` and `>`.
    delimiters: Vec<char>,
    /// The template's tags that are no part of a special token, each with whether it is part of a marker. A template
    /// may look for them in a message, so masking them could change what it writes.
    tags: BTreeMap<String, bool>,
    /// What would begin a token's name if the template put it between delimiters, as in `'<' ~ key ~ '>'`.
    names: HashSet<String>,
    /// The tokens that have no delimiter, without their white space.
    bare: Vec<Vec<char>>,
    /// The words of the template.
    words: HashSet<String>,
}

struct Token {
    id: TokenId,
    spelling: String,
    /// Not special, but an added token that the template writes, such as `<think>` or `</tool_response>`. Clients
    /// and models write these in messages. In what comes from third parties they are text.
    is_marker: bool,
}

impl SpecialTokens {
    /// Those of a checkpoint.
    pub fn new(tokenizer: &Tokenizer, template: &ChatTemplate) -> Result<Self, Failure> {
        let source = template.sources().collect::<Vec<_>>().join("\n");
        let classify = |(id, spelling, is_flagged): (TokenId, &str, bool)| {
            let is_between = |open, close| spelling.starts_with(open) && spelling.ends_with(close);
            // DeepSeek's tokenizers do not flag the tokens that open a turn or a call.
            let is_special = is_flagged
                || is_between("<|", "|>")
                || is_between("<｜", "｜>")
                || (is_between("｜", "｜") && spelling != "｜")
                || [template.bos_token(), template.eos_token()].contains(&Some(spelling));
            let is_marker = !is_special && (is_between("<", ">") || is_between("[", "]")) && source.contains(spelling);
            (is_special || is_marker).then(|| Token { id, spelling: spelling.into(), is_marker })
        };
        let mut tokens: Vec<Token> = tokenizer.added_tokens().filter_map(classify).collect();
        tokens.sort_by_key(|token| token.id);
        let spellings = || tokens.iter().map(|token| &*token.spelling);
        let matcher = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings());
        let matcher = matcher.map_err(|error| Failure::new(Reason::EngineError, error))?;
        let ends = spellings().flat_map(|spelling| [spelling.chars().next(), spelling.chars().next_back()]).flatten();
        let delimiters: BTreeSet<char> = ends.filter(|&end| !is_in_word(end) && !end.is_whitespace()).collect();

        let delimiters = Vec::from_iter(delimiters);
        let bare = spellings().filter(|spelling| !spelling.contains(&delimiters[..]));
        let bare = bare.map(|spelling| Vec::from_iter(visible(spelling))).filter(|token| !token.is_empty()).collect();
        let words = source.split(|character| !is_in_word(character)).map(String::from).collect();
        let (tags, names) = (tags(&source, &tokens, &delimiters), names(&source, &words, &tokens, &delimiters));
        Ok(Self { tokens, matcher, delimiters, tags, names, bare, words })
    }

    pub(super) fn contains(&self, id: TokenId) -> bool {
        self.tokens.binary_search_by_key(&id, |token| token.id).is_ok()
    }

    pub(super) fn is_spelt_with(&self, character: char) -> bool {
        self.tokens.iter().any(|token| token.spelling.contains(character))
    }

    /// Those that `text` spells, and where.
    pub(super) fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (TokenId, Range<usize>)> + 'a {
        self.matcher.find_iter(text).map(|found| (self.tokens[found.pattern().as_usize()].id, found.range()))
    }

    /// Whether `text` could name a token.
    pub(super) fn is_name(&self, text: &str) -> bool {
        text.len() <= MAX_TAG && self.names.contains(&fold(text))
    }

    /// Where the characters of `text` are that could begin or end a token, in order.
    pub(super) fn delimiters_in<'a>(&'a self, text: &'a str, allows_markers: bool) -> impl Iterator<Item = usize> + 'a {
        let mut tag_end = 0;
        text.match_indices(&self.delimiters[..]).map(|(at, _)| at).filter(move |&at| {
            let tag = tag_at(&text[at..], &self.delimiters).filter(|_| at >= tag_end);
            let is_allowed = |tag: &&str| self.tags.get(*tag).is_some_and(|&is_marker| allows_markers || !is_marker);
            tag_end = tag.filter(is_allowed).map_or(tag_end, |tag| at + tag.len());
            at >= tag_end
        })
    }

    /// Where `text` has a token with no delimiter, or a piece of one that joining or trimming could complete, in order.
    pub(super) fn bare_tokens_in(&self, text: &str) -> impl Iterator<Item = usize> + use<> {
        let is_bare = |place: &Range<usize>| !text[place.clone()].contains(&self.delimiters[..]);
        let mut places: Vec<usize> =
            self.find(text).map(|(_, place)| place).filter(is_bare).map(|it| it.start).collect();
        // Masking a key that the template reads, or a word that it compares with, would change what it writes.
        for token in self.bare.iter().filter(|_| !self.words.contains(text)) {
            // White space does not keep pieces apart: a message's parts have some between them, which templates strip.
            let agrees = |at: usize, piece: &[char]| visible(&text[at..]).zip(piece).all(|(one, &other)| one == other);
            places.extend(text.match_indices(token[0]).map(|(at, _)| at).filter(|&at| agrees(at, token)));
            let start = text.find(|character: char| !character.is_whitespace());
            places.extend(start.filter(|&at| (1..token.len()).any(|cut| agrees(at, &token[cut..]))));
        }
        places.sort_unstable();
        places.dedup();
        places.into_iter()
    }
}

fn visible(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|character| !character.is_whitespace())
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The same for all that `upper` or `lower` could make alike.
fn fold(text: &str) -> String {
    text.to_uppercase().to_lowercase()
}

/// From the delimiter that `text` opens with to the next, inclusive.
fn tag_at<'a>(text: &'a str, delimiters: &[char]) -> Option<&'a str> {
    let (at, end) = text[..text.floor_char_boundary(MAX_TAG)].match_indices(delimiters).nth(1)?;
    Some(&text[..at + end.len()])
}

fn tags(source: &str, tokens: &[Token], delimiters: &[char]) -> BTreeMap<String, bool> {
    let all_in = |text: &str| -> Vec<String> {
        text.match_indices(delimiters).filter_map(|(at, _)| tag_at(&text[at..], delimiters)).map(Into::into).collect()
    };
    let parts = |of_markers: bool| -> HashSet<String> {
        let chosen = tokens.iter().filter(|token| token.is_marker == of_markers);
        chosen.flat_map(|token| all_in(&token.spelling)).map(|tag| fold(&tag)).collect()
    };
    let (of_special, of_markers) = (parts(false), parts(true));
    let characters = |pick: fn(&str) -> Option<char>| tokens.iter().filter_map(|token| pick(&token.spelling)).collect();
    let [openers, closers]: [BTreeSet<char>; 2] =
        [characters(|text| text.chars().next()), characters(|text| text.chars().next_back())];
    // What lies between two tags, as in `><`, could end one token and begin another.
    let is_closed =
        |tag: &String| tag.starts_with(|it| openers.contains(&it)) && tag.ends_with(|it| closers.contains(&it));
    let allowed = all_in(source).into_iter().filter(is_closed).filter(|tag| !of_special.contains(&fold(tag)));
    allowed.map(|tag| (tag.clone(), of_markers.contains(&fold(&tag)))).collect()
}

fn names(source: &str, words: &HashSet<String>, tokens: &[Token], delimiters: &[char]) -> HashSet<String> {
    // What the template writes from a delimiter up to a value, and from a value up to a delimiter.
    let (mut heads, mut tails) = (HashSet::new(), HashSet::new());
    for (at, delimiter) in source.match_indices(delimiters) {
        heads.extend(source[at..].split(['\'', '"', '{']).next());
        tails.extend(source[..at + delimiter.len()].rsplit(['\'', '"', '}']).next());
    }
    // Masking a key that the template reads, or a word that it compares with, would change what it writes.
    let is_key = |word: &str| {
        let follows =
            |access| source.split(access).skip(1).any(|rest| rest.split(|it| !is_in_word(it)).next() == Some(word));
        [".", "['", "[\""].into_iter().any(follows)
    };

    let mut names = HashSet::new();
    for Token { spelling, .. } in tokens {
        let cuts = || spelling.char_indices().skip(1).map(|(at, _)| at);
        for start in cuts().filter(|&start| heads.contains(&spelling[..start])) {
            for end in cuts().filter(|&end| end > start && tails.contains(&spelling[end..])) {
                // Several strings may make up the name, and masking the first is enough.
                let begun = cuts().filter(|cut| (start + 1..=end).contains(cut)).map(|cut| &spelling[start..cut]);
                let is_free = |name: &&str| !words.contains(*name) || (name.len() == end - start && !is_key(name));
                names.extend(begun.filter(is_free).map(fold));
            }
        }
    }
    names
}
