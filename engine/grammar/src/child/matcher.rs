//! One request's place in a grammar.

use std::time::{Duration, Instant};

use llguidance::earley::Parser;
use plimsoll_plan::{Bytes, GuideBudget};

use super::compiler::{Compiler, brief};
use super::output::Output;

/// A slice of a rebuild ends at either of these. The bytes bound what it adds to the lexer's tables.
const SLICE: (usize, Duration) = (2048, Duration::from_millis(10));
/// What a parser keeps for each byte that it has read, and for each row and item of its chart.
const PER_BYTE: Bytes = Bytes(24);
const PER_ROW: Bytes = Bytes(64);
const PER_ITEM: Bytes = Bytes(8);

pub(super) struct Matcher {
    parser: Parser,
    /// How many tokens of the output it has read.
    read: usize,
    pub size: Bytes,
}

impl Matcher {
    pub(super) fn new(parser: Parser, compiler: &Compiler) -> Self {
        // It keeps its last mask.
        Self { parser, read: 0, size: Bytes::kib(8) + GuideBudget::mask(compiler.trie().vocab_size()) }
    }

    /// Reads on in `output` for one slice. Returns whether it has reached the end.
    pub(super) fn read(&mut self, output: &Output, compiler: &Compiler) -> Result<bool, String> {
        compiler.refuel(&mut self.parser);
        let (start, before, mut bytes) = (Instant::now(), self.parser.stats().clone(), 0);
        while let Some((token, text)) = output.get(self.read) {
            self.parser
                .apply_token(text, token)
                .map_err(|error| compiler.limit_passed(&self.parser).unwrap_or_else(|| brief(error)))?;
            (self.read, bytes) = (self.read + 1, bytes + text.len());
            if bytes >= SLICE.0 || start.elapsed() >= SLICE.1 {
                break;
            }
        }
        let added = self.parser.stats().delta(&before);
        self.size = self.size + PER_BYTE * bytes + PER_ROW * added.rows + PER_ITEM * added.all_items;
        Ok(output.get(self.read).is_none())
    }

    /// The words of the mask for the next token, and whether the text may end. `partial` follows what it has read.
    pub(super) fn mask(&mut self, partial: &[u8], compiler: &Compiler) -> Result<(Vec<u32>, bool), String> {
        if !partial.is_empty() {
            self.parser.apply_token(partial, 0).map_err(brief)?;
            let mask = self.mask(&[], compiler)?;
            return self.parser.rollback(partial.len()).map(|()| mask).map_err(brief);
        }
        let (mut mask, end) = (self.parser.compute_bias(&*compiler.slicer(), &[]), compiler.trie().eos_token());
        mask.disallow_token(end);
        let may_end = self.parser.is_accepting();
        compiler
            .limit_passed(&self.parser)
            .map_or(Ok((mask.as_slice()[..end.div_ceil(32) as usize].to_vec(), may_end)), Err)
    }
}
