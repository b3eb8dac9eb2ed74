//! A plan, as the status stores it.

use plimsoll_api::{MemoryUse, PlanFigures, ServedLimits};
use plimsoll_plan::{Bytes, Ledger, Plan, grouped};
use serde_json::json;

pub(crate) fn of(plan: &Plan, disk: Bytes) -> PlanFigures {
    let limits = ServedLimits {
        max_context: signed(plan.limits.max_context.0),
        max_sequences: signed(plan.limits.max_sequences),
        max_step_tokens: signed(plan.limits.max_step_tokens.0),
        kv_tokens: signed(plan.limits.kv_tokens.0),
        window_kv_tokens: plan.limits.window.map(|window| signed(window.kv_tokens.0)),
        state_slots: (plan.limits.state_slots > 0).then(|| signed(plan.limits.state_slots)),
        adapter_slots: (plan.limits.adapter_slots > 0).then(|| signed(plan.limits.adapter_slots)),
    };
    PlanFigures {
        pod: None,
        limits: Some(limits),
        disk_bytes: signed(disk.0),
        device: plan.device.as_ref().map(memory_use),
        host: memory_use(&plan.host),
    }
}

fn memory_use(ledger: &Ledger) -> MemoryUse {
    let items = ledger.items.iter().filter_map(|(item, bytes)| Some((json!(item).as_str()?.into(), signed(bytes.0))));
    MemoryUse {
        budget_bytes: signed(ledger.budget_bytes.0),
        total_bytes: signed(ledger.total_bytes.0),
        items: items.collect(),
    }
}

/// Kubernetes has no unsigned integers.
pub(crate) fn signed(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// The plan in a sentence, if its limits are known.
pub(super) fn describe(figures: &PlanFigures) -> Option<String> {
    let limits = figures.limits?;
    let bytes = |bytes: i64| Bytes(bytes.unsigned_abs());
    let count = |count: i64| grouped(usize::try_from(count).unwrap_or_default());
    let device = figures
        .device
        .as_ref()
        .map(|device| format!("{} of each GPU's {}, and ", bytes(device.total_bytes), bytes(device.budget_bytes)));
    let slots = [(limits.state_slots, "state"), (limits.adapter_slots, "adapter")];
    let slots = slots.into_iter().filter_map(|(slots, kind)| Some(format!(", {} {kind} slots", count(slots?))));
    Some(format!(
        "{}{} of host memory, for a context of {} tokens, {} sequences{} and {}",
        device.unwrap_or_default(),
        bytes(figures.host.total_bytes),
        count(limits.max_context),
        count(limits.max_sequences),
        String::from_iter(slots),
        match limits.kv_tokens {
            0 => format!("steps of {} tokens", count(limits.max_step_tokens)),
            tokens => format!("a KV cache of {} tokens", count(tokens)),
        },
    ))
}
