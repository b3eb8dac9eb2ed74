use plimsoll_model::{Dtype, Model};

use super::{Bench, for_every_model};
use crate::Gpu;
use crate::tests::{RAGGED, deepseek, gemma, gemma4, gpt_oss, on_one_gpu};
use crate::tuning::rig::Span;
use crate::tuning::variants::Operation;

/// Checks each variant on a step of `spans`, by itself or within a graph's rows.
fn check(gpu: &Gpu, model: &Model, cached: Dtype, spans: &[Span], graph_rows: Option<usize>) {
    let rows = graph_rows.unwrap_or(spans.iter().map(|(_, length)| length).sum());
    let bench = Bench::new(gpu, model, cached, spans, rows);
    let operation = if graph_rows.is_some() { Operation::Decode } else { Operation::Prefill };
    // With a window and without. Each launch must also leave its counters ready for the next.
    for variant in bench.decoder.candidates(operation, rows) {
        [0, 1].into_iter().for_each(|layer| bench.test(|test| test.check_attention(variant, layer, spans, graph_rows)));
    }
}

#[test]
fn prefill_attends_over_cached_prefixes_beside_rows_that_decode() {
    let spans = [(0, 37), (33, 1), (48, 83), (0, 2), (63, 2), (0, 1), (201, 16), (130, 1)];
    for_every_model(|gpu, model, cached| check(gpu, model, cached, &spans, None));
}

#[test]
fn prefill_attends_over_more_keys_than_its_pipeline_has_stages_for() {
    on_one_gpu(|gpu| {
        for (model, cached) in [(RAGGED.model(), Dtype::Fp8), (gemma(256), Dtype::Bf16)] {
            check(gpu, &model, cached, &[(630, 5)], None);
        }
    });
}

#[test]
fn decode_attends_however_its_keys_are_split() {
    let spans = [0, 15, 16, 63, 64, 300].map(|position| (position, 1));
    for_every_model(|gpu, model, cached| {
        check(gpu, model, cached, &[(2100, 1)], Some(1));
        [6, 130].into_iter().for_each(|rows| check(gpu, model, cached, &spans, Some(rows)));
    });
}

#[test]
fn each_row_of_a_draft_sees_the_rows_before_it_across_a_blocks_end() {
    for_every_model(|gpu, model, cached| check(gpu, model, cached, &[(13, 9), (0, 2), (190, 4), (7, 1)], Some(16)));
}

#[test]
fn heads_of_512_latent_heads_and_heads_with_sinks_attend_in_prompts_in_splits_and_in_drafts() {
    on_one_gpu(|gpu| {
        for (model, cached) in
            [(gemma4(), Dtype::Bf16), (deepseek(16), Dtype::Bf16), (deepseek(20), Dtype::Fp8), (gpt_oss(), Dtype::Bf16)]
        {
            check(gpu, &model, cached, &[(0, 9), (33, 1), (78, 19), (63, 2)], None);
            check(gpu, &model, cached, &[(13, 5), (0, 1), (300, 1), (15, 1)], Some(16));
        }
    });
}
