//! One model on each of the known cards, for a person.

use std::fmt;

use plimsoll_plan::{Comparison, Item, Limits};

pub struct Cards<'a>(pub &'a [Comparison]);

impl fmt::Display for Cards<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:<10}{:>12}{:>6}{:>14}{:>11}{:>12}",
            "card", "memory", "GPUs", "weights each", "context", "KV tokens"
        )?;
        for Comparison { gpu_type, gpus, plan } in self.0 {
            let Some(device) = &plan.device else { continue };
            write!(f, "\n{gpu_type:<10}{:>12}{gpus:>6}{:>14}", device.budget_bytes, device.item(Item::Weights))?;
            let Limits { max_context, kv_tokens, .. } = plan.limits;
            match [("device", device), ("host", &plan.host)].into_iter().find(|(_, ledger)| !ledger.fits()) {
                Some((memory, short)) => {
                    write!(f, "    {} too little {memory} memory", short.total_bytes - short.budget_bytes)?;
                }
                None => write!(f, "{max_context:>11}{kv_tokens:>12}")?,
            }
        }
        Ok(())
    }
}
