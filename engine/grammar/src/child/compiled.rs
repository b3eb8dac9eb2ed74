//! A compiled grammar, with the lexer and the matchers of the requests that share it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use llguidance::api::TopLevelGrammar;
use llguidance::earley::Parser;
use plimsoll_plan::Bytes;
use plimsoll_protocol::RequestId;

use super::compiler::{Compiler, Grammar};
use super::matcher::Matcher;
use super::output::Output;

pub(super) struct Compiled {
    grammar: Grammar,
    lexer: Option<Lexer>,
    pub matchers: HashMap<RequestId, Matcher>,
}

/// Its tables only grow. Within a counted repeat, such as a string with a `maxLength`, each mask adds states for all
/// the tokens that might have come, and a new lexer that reads the same output has none of those.
struct Lexer {
    /// At the start of the text.
    parser: Parser,
    tables: Bytes,
    /// The part of the tables that masks have added.
    from_masks: Bytes,
}

impl Lexer {
    /// Returns how much the tables have grown.
    fn measure(&mut self) -> Bytes {
        let before = std::mem::replace(&mut self.tables, Bytes(self.parser.lexer_stats().num_bytes as u64));
        Bytes(self.tables.0.saturating_sub(before.0))
    }
}

impl Compiled {
    pub(super) fn new(source: TopLevelGrammar, compiler: &Compiler) -> Result<Self, String> {
        Ok(Self { grammar: compiler.compile(source)?, lexer: None, matchers: HashMap::new() })
    }

    /// The mask that follows `output`, unless the request's matcher needs more slices to get there.
    pub(super) fn mask(
        &mut self,
        id: RequestId,
        output: &Output,
        compiler: &Compiler,
    ) -> Result<Option<(Vec<u32>, bool)>, String> {
        let lexer = match &mut self.lexer {
            Some(lexer) => lexer,
            none => {
                none.insert(Lexer { parser: compiler.parser(&self.grammar)?, tables: Bytes(0), from_masks: Bytes(0) })
            }
        };
        let matcher = match self.matchers.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Matcher::new(lexer.parser.clone(), compiler)),
        };
        let is_at_end = matcher.read(output, compiler)?;
        lexer.measure();
        let mask = is_at_end.then(|| matcher.mask(&output.partial, compiler)).transpose()?;
        lexer.from_masks = lexer.from_masks + lexer.measure();
        Ok(mask)
    }

    pub(super) fn is_exact(&self) -> bool {
        self.grammar.is_exact
    }

    /// The size of the lexer's tables, if it has a lexer.
    pub(super) fn tables(&self) -> Option<Bytes> {
        self.lexer.as_ref().map(|lexer| lexer.tables)
    }

    /// Without the matchers.
    pub(super) fn shared_size(&self) -> Bytes {
        self.grammar.size + self.tables().unwrap_or_default()
    }

    pub(super) fn size(&self) -> Bytes {
        self.shared_size() + self.matchers.values().map(|matcher| matcher.size).sum()
    }

    /// Whether a new lexer would free enough to be worth the rebuilding of every matcher.
    fn is_bloated(&self) -> bool {
        let is_bloated = |lexer: &Lexer| lexer.from_masks * 8 > lexer.tables && lexer.tables * 2 > self.size();
        self.lexer.as_ref().is_some_and(is_bloated)
    }

    /// Whether [`Self::shrink`] has anything to drop.
    pub(super) fn can_shrink(&self, spared: RequestId) -> bool {
        self.is_bloated() || self.matchers.keys().any(|&id| id != spared)
    }

    /// Drops a bloated lexer with all of its matchers, or else the largest matcher but `spared`'s.
    pub(super) fn shrink(&mut self, spared: RequestId) {
        let others = self.matchers.iter().filter(|&(&id, _)| id != spared);
        match others.max_by_key(|(_, matcher)| matcher.size) {
            Some((&largest, _)) if !self.is_bloated() => _ = self.matchers.remove(&largest),
            _ => (self.lexer, self.matchers) = (None, HashMap::new()),
        }
    }
}
