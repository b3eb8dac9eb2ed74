//! The plan, for a person.

use std::fmt;

use plimsoll_model::{CacheSpec, Model, SLOT_RANK, StateSpec, Task};
use plimsoll_plan::{Bytes, Item, Ledger, Limits, Planned, Window, grouped};

const BAR_WIDTH: usize = 56;

pub struct Table<'a> {
    pub name: &'a str,
    pub model: &'a Model,
    pub planned: &'a Planned,
}

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Planned { plan, layout, shortfall, .. } = self.planned;
        let program = self.model.program();
        let counts = program.weight_counts();
        let [all, active] = [counts.all, counts.active()].map(|count| match count as f64 {
            count @ 1e9.. => format!("{:.1}B", count / 1e9),
            count => format!("{:.1}M", count / 1e6),
        });
        let active = if counts.experts > 0 { format!(" ({active} active)") } else { String::new() };
        let rounded = plan.quantize.map(|format| format!(", rounded to {format} in memory")).unwrap_or_default();
        writeln!(f, "{}: {all} parameters{active}, {} on disk{rounded}\n", self.name, plan.disk_bytes)?;
        if let Some(device) = &plan.device {
            ledger(f, "Device memory, each GPU", device)?;
        }
        ledger(f, "Host memory", &plan.host)?;

        let Some(shortfall) = shortfall else {
            let Limits { max_context, max_sequences, max_step_tokens, kv_tokens, window, state_slots, adapter_slots } =
                plan.limits;
            writeln!(f, "It fits.")?;
            writeln!(f, "  context    {max_context:>11} tokens, of the model's {}", self.model.max_positions)?;
            if let Some(pool) = program.pool() {
                let values =
                    if plan.task == Task::Embed { format!(", in {} dimensions", pool.width) } else { String::new() };
                writeln!(f, "  task       {:>11}{values}", plan.task)?;
            }
            if plan.limits.has_cache() {
                writeln!(f, "  KV cache   {kv_tokens:>11} tokens, in {}", layout.kv_dtype)?;
            }
            if adapter_slots > 0 {
                writeln!(f, "  adapters   {adapter_slots:>11} slots, each for a rank of {SLOT_RANK}")?;
            }
            if let Some(Window { length, kv_tokens }) = window {
                let CacheSpec { layers, window_layers, .. } = program.cache;
                let whose = format!("in the {window_layers} of its {layers} layers that see only the last {length}");
                writeln!(f, "  windows    {kv_tokens:>11} tokens, {whose}")?;
            }
            if let Some(StateSpec { layers, .. }) = program.cache.state {
                let (slots, all) = (grouped(state_slots), program.layers.len());
                writeln!(f, "  states     {slots:>11} slots, in the {layers} of its {all} layers that are recurrent")?;
            }
            writeln!(f, "  step       {max_step_tokens:>11} tokens")?;
            return write!(f, "  sequences  {:>11} at once", grouped(max_sequences));
        };
        write!(f, "It does not fit: it {shortfall}.")?;
        if !shortfall.remedies.is_empty() {
            write!(f, "\nAny one of these fits:")?;
        }
        let width = plan.suggestions.iter().map(String::len).max().unwrap_or(0);
        shortfall.remedies.iter().try_for_each(|remedy| write!(f, "\n  {remedy:width$}   (context {})", remedy.context))
    }
}

fn shade(item: Item) -> char {
    match item {
        Item::Weights | Item::Adapters => '█',
        Item::KvCache | Item::States => '▓',
        _ => '▒',
    }
}

fn ledger(f: &mut fmt::Formatter<'_>, title: &str, ledger: &Ledger) -> fmt::Result {
    let Ledger { budget_bytes: budget, total_bytes: total, items } = ledger;
    writeln!(f, "{title}: {total} of {budget}\n  {}", bar(ledger))?;
    let (mark, label, rest) =
        if ledger.fits() { ('·', "free", *budget - *total) } else { ('┃', "over by", *total - *budget) };
    let rows = items.iter().map(|(item, size)| (shade(*item), item.to_string(), *size));
    for (mark, label, size) in rows.chain([(mark, label.into(), rest)]) {
        writeln!(f, "  {mark} {label:<12}{size:>11} {:>6.1}%", 100.0 * size.0 as f64 / budget.0 as f64)?;
    }
    writeln!(f)
}

/// The items end to end, with the load line where the budget ends.
fn bar(ledger: &Ledger) -> String {
    let scale = ledger.total_bytes.max(ledger.budget_bytes).0 as f64;
    let column = |size: Bytes| (size.0 as f64 / scale * BAR_WIDTH as f64).round() as usize;
    let (mut cells, mut filled) = (Vec::new(), Bytes(0));
    for (item, size) in &ledger.items {
        filled = filled + *size;
        cells.resize(column(filled), shade(*item));
    }
    cells.resize(BAR_WIDTH, '·');
    cells.insert(column(ledger.budget_bytes), '┃');
    cells.into_iter().collect()
}
