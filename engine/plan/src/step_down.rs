//! What a plan gives up once memory has run out in spite of it.

use plimsoll_model::Model;

use crate::fit::{LEAST_CONTEXT, Problem};
use crate::{Blocks, GpuInfo, HostLimit, Limits, Planned, Sizing, SizingError, Tokens};

/// For each step down: the eighths of the KV cache that are kept, and what divides the step and the sequences.
const LADDER: [(usize, usize); 4] = [(7, 1), (6, 2), (4, 4), (2, 8)];

/// How many times a plan can step down.
pub const MAX_STEPS_DOWN: u32 = LADDER.len() as u32;

/// As [`plan_on`](crate::plan_on), and then `steps` lower if it fits. What that frees is spent on nothing else.
pub fn plan_stepped_down(
    model: &Model,
    sizing: &Sizing,
    host: HostLimit,
    card: Option<GpuInfo>,
    steps: u32,
) -> Result<Planned, SizingError> {
    let problem = Problem::new(model, sizing, host, card)?;
    let fitted = problem.explain(problem.solve());
    if !fitted.plan.fits {
        return Ok(fitted);
    }
    let lower = sizing.stepped_down(&fitted.plan.limits, steps);
    let Limits { kv_tokens, max_context, .. } = fitted.plan.limits;
    let kv_tokens = lower.kv_tokens.unwrap_or(kv_tokens.max(max_context));
    Ok(Problem::new(model, &lower, host, card)?.sum(kv_tokens, problem.thrift()))
}

impl Sizing {
    /// This sizing, with the limits that it left open fixed `steps` below `fitted`, which is what they came to.
    /// What the user gave stays, so the result may be no smaller.
    pub fn stepped_down(&self, fitted: &Limits, steps: u32) -> Self {
        let Some(&(eighths, divisor)) = LADDER[..LADDER.len().min(steps as usize)].last() else { return *self };
        let least_cache = self.max_context.unwrap_or(LEAST_CONTEXT).min(fitted.kv_tokens);
        let cache = Blocks(fitted.kv_tokens.blocks().0 * eighths / 8).tokens().max(least_cache);
        let least_step = self.max_sequences.unwrap_or(1).min(fitted.max_step_tokens.0);
        // An encoder's input takes one step, and a request that was accepted must still fit.
        let least_step = if fitted.has_cache() { least_step } else { least_step.max(fitted.max_context.0) };
        Self {
            kv_tokens: self.kv_tokens.or(Some(cache).filter(|_| fitted.has_cache())),
            max_step_tokens: self
                .max_step_tokens
                .or(Some(Tokens((fitted.max_step_tokens.0 / divisor).max(least_step)))),
            max_sequences: self.max_sequences.or(Some((fitted.max_sequences / divisor).max(1))),
            ..*self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FITTED: Limits = Limits::paged(Tokens(4096), 256, Tokens(2048), Tokens(8192));

    fn limits(sizing: Sizing, steps: u32) -> [usize; 3] {
        let stepped = sizing.stepped_down(&FITTED, steps);
        [stepped.kv_tokens.unwrap().0, stepped.max_step_tokens.unwrap().0, stepped.max_sequences.unwrap()]
    }

    #[test]
    fn each_step_gives_up_more_until_the_last() {
        assert_eq!(Sizing::default().stepped_down(&FITTED, 0), Sizing::default());
        let ladder = [1, 2, 3, 4, 99].map(|steps| limits(Sizing::default(), steps));
        assert_eq!(ladder, [[7168, 2048, 256], [6144, 1024, 128], [4096, 512, 64], [2048, 256, 32], [2048, 256, 32]]);
    }

    #[test]
    fn what_the_user_set_is_kept_and_stays_possible() {
        let context = Sizing { max_context: Some(Tokens(4096)), max_sequences: Some(300), ..Sizing::default() };
        assert_eq!(limits(context, 4), [4096, 300, 300]);
        let cache = Sizing { kv_tokens: Some(Tokens(8192)), max_step_tokens: Some(Tokens(2048)), ..Sizing::default() };
        assert_eq!(limits(cache, 4), [8192, 2048, 32]);
    }
}
