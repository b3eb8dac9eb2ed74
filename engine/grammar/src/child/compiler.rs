//! llguidance, set up for one vocabulary.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::{CGrammar, Parser, ParserError, SlicedBiasComputer};
use llguidance::toktrie::{TokEnv, TokTrie};
use llguidance::{Logger, ParserFactory};
use plimsoll_plan::Bytes;
use plimsoll_scheduler::Mask;

use crate::messages::Setup;
use crate::phase::{Next, Part};

/// Most tokens are plain text, and a JSON string allows all of those at once without a walk through the trie.
const PLAIN_TEXT: &str = r#"[^"\\\x00-\x1F\x7F]{1,30}"#;
/// What a compiled grammar takes for each of its symbols, and again for each lexeme.
const PER_SYMBOL: Bytes = Bytes(512);
/// llguidance's messages can quote the whole grammar.
pub(super) const MAX_MESSAGE: usize = 400;
/// The parser's items at one place in the text, besides one for each symbol. Only an ambiguous grammar has more.
const ITEMS_IN_ROW: usize = 2000;
/// How many full rows one mask of a check may make.
const ROWS_PER_MASK: usize = 25;
/// The lexer's work for one mask of a check, in units of about 70 ns.
const FUEL: usize = 500_000;

pub(super) struct Compiler {
    factory: ParserFactory,
    is_check: bool,
    /// The words of the mask of every token that has text.
    any_text: Vec<u32>,
}

pub(super) struct Grammar {
    rules: Arc<CGrammar>,
    symbols: usize,
    /// About what it takes.
    pub size: Bytes,
    /// Whether llguidance has left nothing out of it.
    pub is_exact: bool,
}

impl Compiler {
    pub(super) fn new(setup: &Setup) -> Result<Self, String> {
        let vocabulary: TokEnv = setup.vocabulary.load().map_err(|failure| failure.to_string())?;
        let factory = ParserFactory::new(&vocabulary, Default::default(), &[PLAIN_TEXT.into()]).map_err(brief)?;
        let (trie, size) = (vocabulary.tok_trie(), vocabulary.tok_trie().eos_token());
        let Mask(any_text) = Mask::of(size as usize, (0..size).filter(|&token| !trie.token(token).is_empty()));
        Ok(Self { factory, is_check: setup.is_check, any_text })
    }

    /// The mask for `next`, and whether the text may end. `answer` is the same for the constraint.
    pub(super) fn mask_for(&self, next: Next, answer: (Vec<u32>, bool)) -> (Vec<u32>, bool) {
        let (mut words, may_end) = match next.part {
            Part::Answer => answer,
            Part::Reasoning | Part::Text => (self.any_text.clone(), next.part == Part::Text),
            Part::Markup | Part::CallOpener => (vec![0; self.any_text.len()], false),
        };
        for &marker in next.markers.iter().chain(&next.call_opener) {
            words[marker as usize / 32] |= 1 << (marker % 32);
        }
        (words, may_end)
    }

    pub(super) fn compile(&self, source: TopLevelGrammar) -> Result<Grammar, String> {
        let (vocabulary, limits) = (|| Some(self.factory.tok_env().clone()), ParserLimits::default);
        let (rules, lexer) = GrammarInit::Serialized(source).to_internal(vocabulary(), limits()).map_err(brief)?;
        // The lexer has a copy of the grammar's regexes.
        let (symbols, regexes) = (rules.num_symbols(), Bytes(lexer.regex_builder.exprset().num_bytes() as u64) * 2);
        let size = PER_SYMBOL * (symbols + lexer.lexemes.len()) + regexes;
        let is_exact = lexer.grammar_warnings.is_empty();
        let (quiet, slices) = (&mut Logger::new(0, 0), self.factory.extra_lexemes());
        let rules = GrammarInit::Internal(rules, lexer).to_cgrammar(vocabulary(), quiet, limits(), slices);
        Ok(Grammar { rules: rules.map_err(brief)?, symbols, size, is_exact })
    }

    /// A parser at the start of the text, with a new lexer. Its clones share that lexer.
    pub(super) fn parser(&self, grammar: &Grammar) -> Result<Parser, String> {
        let limits = ParserLimits {
            max_items_in_row: ITEMS_IN_ROW + grammar.symbols,
            step_max_items: self.work_limit(ROWS_PER_MASK * (ITEMS_IN_ROW + grammar.symbols)),
            step_lexer_fuel: self.work_limit(FUEL) as u64,
            // The tables are held to a size in bytes instead, and are filled only as masks need them.
            max_lexer_states: usize::MAX,
            precompute_large_lexemes: false,
            ..ParserLimits::default()
        };
        let (vocabulary, rules) = (self.factory.tok_env().clone(), Arc::clone(&grammar.rules));
        let mut parser = Parser::new(vocabulary, rules, limits, self.factory.perf_counters()).map_err(brief)?;
        if self.is_check {
            self.enter_strings(&mut parser);
        }
        self.limit_passed(&parser).map_or(Ok(parser), Err)
    }

    /// A token reaches further into a grammar than a byte, so what has passed its check is allowed more work.
    fn work_limit(&self, in_check: usize) -> usize {
        if self.is_check { in_check } else { 3 * in_check }
    }

    /// Runs the lexer into every JSON string of the grammar. Within a character of several bytes, a new lexer searches
    /// for one whole string that fits, which with a pattern and a large `minLength` is more than a rebuild may take.
    fn enter_strings(&self, parser: &mut Parser) {
        self.refuel(parser);
        parser.with_recognizer(|recognizer| {
            let lexer = recognizer.lexer_mut();
            let start = lexer.start_state(&lexer.lexer_spec().all_lexemes());
            let opened = lexer.transition_start_state(start, Some(b'"'), &None);
            (0..=u8::MAX).rev().for_each(|byte| _ = lexer.transition_start_state(opened, Some(byte), &None));
        });
    }

    /// Reading burns the lexer's fuel too, but only a mask refills it. No token starts so, and this one costs nothing.
    pub(super) fn refuel(&self, parser: &mut Parser) {
        parser.compute_bias(&*self.slicer(), &[TokTrie::SPECIAL_TOKEN_MARKER; 2]);
    }

    pub(super) fn limit_passed(&self, parser: &Parser) -> Option<String> {
        parser.get_error().map(|error| match error {
            ParserError::LexerError(_) => {
                format!("its patterns take more than the limit of {} steps for one token", self.work_limit(FUEL))
            }
            other => brief(other.message()),
        })
    }

    pub(super) fn slicer(&self) -> Arc<SlicedBiasComputer> {
        self.factory.slicer()
    }

    pub(super) fn trie(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }
}

/// The start of an error, on one line.
pub(super) fn brief(error: impl Display) -> String {
    let message = error.to_string();
    let words: Vec<&str> = message.split_whitespace().collect();
    words.join(" ").chars().take(MAX_MESSAGE).collect()
}
