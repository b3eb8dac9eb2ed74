//! What is run.

use std::collections::BTreeSet;

use plimsoll_cuda::{Case, Operation};
use plimsoll_model::{Model, Projection, Role};
use plimsoll_plan::Quantization;

/// Enough that no matrix is still in the card's L2 cache at its next turn, and few enough for a T4.
const GEMM_LAYERS: usize = 8;
const ATTENTION_LAYERS: usize = 4;
const INT4_GROUP: usize = 128;

/// Cases that have the same formats.
pub struct Suite {
    pub label: &'static str,
    pub model: Model,
    pub quantize: Option<Quantization>,
    pub has_fp8_cache: bool,
    pub cases: Vec<Case>,
}

fn prompt(operation: Operation, cached: usize, rows: usize) -> Case {
    Case { operation, spans: vec![(cached, rows)] }
}

/// Each pair is a number of sequences, and the keys of each.
fn decoding(operation: Operation, sequences: &[(usize, usize)]) -> Case {
    Case { operation, spans: sequences.iter().flat_map(|&(count, keys)| vec![(keys - 1, 1); count]).collect() }
}

/// A counted run goes through the simulated GPU's interpreter, so it has fewer and smaller cases.
pub fn suites(model: &Model, is_quick: bool, is_counted: bool) -> Vec<Suite> {
    let program = model.program();
    let suite = |label, layers: usize, int4_group: Option<usize>, cases| {
        let mut model = Model { int4_group: int4_group.or(model.int4_group), ..model.clone() };
        model.layers.truncate(program.distinct_layers().max(if is_counted { 1 } else { layers }));
        // A window would hide the keys that a case is about, but heads of another size need theirs.
        model.attentions_mut().filter(|it| it.heads == program.cache.heads[0]).for_each(|it| it.window = None);
        Suite { label, model, quantize: None, has_fp8_cache: false, cases }
    };
    let rows: &[usize] = match (is_quick, is_counted) {
        (true, _) => &[1, 16],
        (_, true) => &[1, 128],
        _ => &[1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096],
    };
    let gemms = |is_wanted: &dyn Fn(Projection) -> bool| -> Vec<Case> {
        let kinds: BTreeSet<_> = program.linears().map(|it| it.kind).filter(|it| is_wanted(it.projection)).collect();
        let all = kinds.into_iter().map(Operation::Gemm).chain(program.experts().next().map(|_| Operation::Experts(0)));
        let cases = all.flat_map(|it| rows.iter().map(move |&rows| prompt(it, 0, rows)));
        // The logits go through a tile of 256 rows.
        cases.filter(|case| case.operation != Operation::Gemm(Projection::Head.into()) || case.rows() <= 256).collect()
    };
    let in_layers = |it| Role::Matrix(it).is_quantizable();
    let label = if model.is_quantized() { "stored" } else { "16-bit" };
    let own = |layers| if program.experts().next().is_some() { 2 } else { layers };
    let mut suites = vec![suite(label, own(GEMM_LAYERS), None, gemms(&|it| !is_counted || it == Projection::GateUp))];
    if !model.is_quantized() && program.cache.state.is_none() {
        if program.linears().all(|it| it.inputs.is_multiple_of(INT4_GROUP)) {
            suites.push(suite("int4", own(GEMM_LAYERS), Some(INT4_GROUP), gemms(&in_layers)));
        }
        suites.push(Suite {
            quantize: Some(Quantization::Int8),
            ..suite("int8", own(GEMM_LAYERS), None, gemms(&in_layers))
        });
    }

    let gate = program.linears().any(|it| it.kind.projection == Projection::GateUp).then_some(Operation::Swiglu);
    let optional =
        [gate, program.logit_cap().map(|_| Operation::CapLogits), program.cache.state.map(|_| Operation::RecurStep)];
    let small = [Operation::Embed, Operation::Norm, Operation::Rope, Operation::Sample]
        .into_iter()
        .chain(optional.into_iter().flatten());
    let small: BTreeSet<_> = small.chain(program.ops().filter_map(Operation::of)).collect();
    let small =
        small.into_iter().flat_map(|it| [1, if is_quick { 4 } else { 256 }].map(|count| decoding(it, &[(count, 1)])));
    let small =
        small.chain(program.cache.state.map(|_| prompt(Operation::RecurChunked, 0, if is_quick { 64 } else { 2048 })));
    let steps = [1, 64].map(|count| decoding(Operation::Launch, &[(count, if is_quick { 16 } else { 1000 })]));
    let others = small.chain(attention(is_quick, is_counted)).chain(steps.into_iter().filter(|_| !is_counted));
    suites.push(suite(label, own(ATTENTION_LAYERS), None, others.collect()));
    if !is_counted {
        suites.push(Suite {
            has_fp8_cache: true,
            ..suite("fp8 KV", own(ATTENTION_LAYERS), None, attention(is_quick, false))
        });
    }
    suites
}

fn attention(is_quick: bool, is_counted: bool) -> Vec<Case> {
    use Operation::{Decode, Prefill};
    if is_quick {
        return vec![decoding(Decode, &[(1, 500), (3, 20)]), prompt(Prefill, 0, 64)];
    }
    let mut cases =
        vec![decoding(Decode, &[(1, 1000)]), decoding(Decode, &[(1, 100_000), (255, 1000)]), prompt(Prefill, 0, 1024)];
    if !is_counted {
        cases.extend([(1, 32_768), (16, 1000), (64, 4000), (256, 1000)].map(|it| decoding(Decode, &[it])));
        cases.extend([(0, 256), (0, 4096), (28_672, 4096)].map(|(cached, rows)| prompt(Prefill, cached, rows)));
    }
    cases
}

pub fn describe(case: &Case) -> String {
    match case.operation {
        Operation::Prefill => format!("{} after {}", case.rows(), case.spans[0].0),
        Operation::Decode | Operation::Launch => {
            let runs = case.spans.chunk_by(PartialEq::eq).map(|run| format!("{}x{}", run.len(), run[0].0 + 1));
            runs.collect::<Vec<_>>().join("+")
        }
        _ => format!("{} rows", case.rows()),
    }
}
