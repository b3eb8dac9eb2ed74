//! What a constraint must pass to be accepted. Here each token is one byte.

use plimsoll_protocol::{Constraint, RequestId, TokenId};
use plimsoll_scheduler::Mask;

use super::matchers::Matchers;
use super::{calls, syntax, validate};
use crate::Coverage;
use crate::messages::Reply;

const ID: RequestId = RequestId(0);
/// How many bytes of a grammar's text are made up. An ambiguous one costs more with each, and shows that only so.
const WALK: usize = 256;

pub(super) fn run(matchers: &mut Matchers, constraint: &Constraint) -> Result<Coverage, String> {
    let parts = match constraint.answer() {
        Constraint::CallsOr { calls, answer, .. } => answer.iter().chain([calls]).map(Box::as_ref).collect(),
        answer => vec![answer],
    };
    let mut is_exact = true;
    for part in &parts {
        matchers.open(ID, (*part).clone());
        let outcome = follow(matchers, part);
        matchers.close(ID);
        is_exact &= outcome?;
    }
    let schemas = parts.iter().flat_map(|part| match part {
        Constraint::JsonSchema(schema) => vec![schema],
        Constraint::ToolCalls { tools, .. } => tools.iter().map(|(_, schema)| schema).collect(),
        _ => Vec::new(),
    });
    for schema in schemas.clone() {
        is_exact &= syntax::adapt(schema)?.1;
    }
    if is_exact {
        return Ok(Coverage::Exact);
    }
    // A schema that cannot judge the output is refused now, and not once that has been generated.
    schemas.into_iter().try_for_each(|schema| validate::validator(schema).map(drop))?;
    Ok(Coverage::Approximate)
}

/// Returns whether llguidance has left nothing out.
fn follow(matchers: &mut Matchers, constraint: &Constraint) -> Result<bool, String> {
    let (first, may_end) = after(matchers, b"")?;
    match constraint {
        _ if first.is_empty() && !may_end => Err("it allows no text".into()),
        Constraint::Lark(_) => walk(matchers, first).map(|()| true),
        Constraint::ToolCalls { tools, .. } => tools.iter().try_fold(true, |is_exact, (name, _)| {
            matchers.open(ID, constraint.clone());
            let start = format!(r#"[{{"name":{},"arguments":{{"#, calls::quoted(name));
            after(matchers, start.as_bytes()).map_err(|problem| format!("in {name:?}: {problem}"))?;
            Ok(is_exact && matchers.are_exact())
        }),
        _ => Ok(matchers.are_exact()),
    }
}

fn walk(matchers: &mut Matchers, mut mask: Mask) -> Result<(), String> {
    for step in 0..WALK {
        let allowed: Vec<u8> = (0..=u8::MAX).filter(|&byte| mask.contains(byte.into())).collect();
        // A prime's multiples vary the choice, and give the same verdict on every replica.
        let Some(place) = (step * 7919).checked_rem(allowed.len()) else { break };
        mask = after(matchers, &allowed[place..=place])?.0;
    }
    Ok(())
}

/// The mask once `text` has been added to the output, and whether it may end there.
fn after(matchers: &mut Matchers, text: &[u8]) -> Result<(Mask, bool), String> {
    let mut tokens: Vec<TokenId> = text.iter().copied().map(TokenId::from).collect();
    loop {
        if let Reply::Masked(masked) = matchers.advance(ID, &std::mem::take(&mut tokens))? {
            return Ok((Mask(masked.words), masked.may_end));
        }
    }
}
