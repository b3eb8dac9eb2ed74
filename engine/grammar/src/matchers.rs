//! The parsers of the open requests. This is all that calls llguidance, and it runs only in the child.

use std::collections::HashMap;
use std::fmt::Display;

use llguidance::api::ParserLimits;
use llguidance::toktrie::{InferenceCapabilities, TokEnv};
use llguidance::{ParserFactory, TokenParser};
use plimsoll_plan::{Bytes, GuideBudget};
use plimsoll_protocol::{Constraint, RequestId, TokenId};

use crate::compile;
use crate::messages::{Answer, Job};

/// Most tokens are plain text, and a JSON string allows all of those at once without a walk through the trie.
const PLAIN_TEXT: &str = r#"[^"\\\x00-\x1F\x7F]{1,30}"#;
/// A lexer's tables grow as the output goes on. They double, so they may take twice this.
const MAX_TABLES: Bytes = Bytes(GuideBudget::TRIAL.0 / 2);
/// llguidance's messages can quote the whole grammar.
const MAX_MESSAGE: usize = 400;

pub(crate) struct Matchers {
    factory: ParserFactory,
    open: HashMap<RequestId, TokenParser>,
}

impl Matchers {
    pub(crate) fn new(vocabulary: &TokEnv) -> Result<Self, String> {
        let factory = ParserFactory::new(vocabulary, InferenceCapabilities::default(), &[PLAIN_TEXT.into()]);
        let mut factory = factory.map_err(brief)?;
        *factory.quiet().limits_mut() = ParserLimits { verbose_errors: false, ..ParserLimits::default() };
        Ok(Self { factory, open: HashMap::new() })
    }

    /// A request whose answer is an error is forgotten.
    pub(crate) fn run(&mut self, job: Job) -> Option<Answer> {
        let (id, parser, tokens) = match job {
            Job::Open(id, constraint, output) => {
                self.open.remove(&id);
                (id, self.compile(constraint), output)
            }
            Job::Advance(id, token) => (id, self.open.remove(&id).ok_or_else(|| "it is not open".into()), vec![token]),
            Job::Close(id) => {
                self.open.remove(&id);
                return None;
            }
        };
        Some(parser.and_then(|mut parser| {
            let allowed = advance(&mut parser, &tokens)?;
            self.open.insert(id, parser);
            Ok(allowed)
        }))
    }

    fn compile(&self, constraint: Constraint) -> Result<TokenParser, String> {
        let mut parser = self.factory.create_parser(compile::grammar(constraint)?).map_err(brief)?;
        parser.start_without_prompt();
        Ok(parser)
    }
}

fn advance(parser: &mut TokenParser, tokens: &[TokenId]) -> Answer {
    tokens.iter().try_for_each(|&token| parser.consume_token(token).map(drop)).map_err(brief)?;
    let mut mask = parser.compute_mask().map_err(|error| match parser.stop_reason().is_ok() {
        true => "it allows no token".into(),
        false => brief(error),
    })?;
    if parser.parser.lexer_stats().num_bytes > MAX_TABLES.as_usize() {
        return Err(format!("its tables have grown past the limit of {MAX_TABLES}"));
    }
    let end = parser.token_env.eos_token();
    mask.disallow_token(end);
    Ok((mask.as_slice()[..end.div_ceil(32) as usize].to_vec(), parser.is_accepting()))
}

/// The start of an error, on one line, and without the state that follows it.
fn brief(error: impl Display) -> String {
    let message = error.to_string();
    let words: Vec<&str> = message.split("\n<").take(1).flat_map(str::split_whitespace).collect();
    words.join(" ").chars().take(MAX_MESSAGE).collect()
}

#[cfg(test)]
mod tests;
