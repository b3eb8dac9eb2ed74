use plimsoll_model::Value::Qkv;
use plimsoll_model::{CacheGroup, Heads, Model, ModelShape};
use plimsoll_plan::BufferKind::Values;
use plimsoll_plan::Dtype::Fp8;

use super::{Bench, for_every_model};
use crate::self_test::values::{from_fp8, to_fp8};
use crate::tests::{SHAPES, on_every_gpu};
use crate::tuning::rig::step_within;
use crate::tuning::variants::Variant;

#[test]
fn embedding_takes_carried_tokens_and_turns_far_positions_accurately() {
    for_every_model(|gpu, model, cached| {
        // One KV head of one layer keeps so long a cache small.
        let model = &mut Model { layers: model.layers[..1].into(), ..model.clone() };
        model.attentions_mut().for_each(|it| it.heads = Heads { kv_heads: 1, heads: it.heads.group(), ..it.heads });
        Bench::new(gpu, model, cached, &[(14, 3), (0, 1), (131_071, 1)], 6).test(|test| test.check_embed());
    });
}

#[test]
fn norms_take_the_residual_stream_or_gather_from_it() {
    for_every_model(|gpu, model, cached| Bench::new(gpu, model, cached, &[(0, 5)], 5).test(|test| test.check_norms()));
}

#[test]
fn queries_and_keys_are_biased_normed_and_turned_and_only_their_own_slots_are_written() {
    let spans = [(13, 5), (47, 1)];
    for_every_model(|gpu, model, cached| {
        Bench::new(gpu, model, cached, &spans, 7).test(|test| test.check_rope(&spans))
    });
}

#[test]
fn an_8_bit_cache_takes_the_nearest_value_or_the_even_one_and_saturates() {
    on_every_gpu(|gpu| {
        let shape = ModelShape { qkv_bias: false, kv_heads: 1, heads: 4, ..SHAPES[3].0 };
        // Each code, and each quarter of the way to the next.
        let between = |index: usize| {
            let (code, part) = ((index / 4).min(125) as u8, (index % 4) as f64 / 4.0);
            (1.0 - part) * from_fp8(code) + part * from_fp8(code + 1)
        };
        let mut values: Vec<f64> = (0..512).map(|index| between(index) * [1.0, 1.0, -1.0][index % 3]).collect();
        values[508..].copy_from_slice(&[448.0, 480.0, -60_000.0, f64::INFINITY]);
        let before = vec![0.0; shape.attention().qkv_width() - shape.head_dim];
        let rows: Vec<_> = values.chunks(shape.head_dim).map(|value| [&before, value].concat()).collect();

        let cached: Vec<u8> = Bench::new(gpu, &shape.model(), Fp8, &[(0, 16)], 16).test(|test| {
            let (rig, step) = (test.rig, step_within(&test.rig.limits, &[(0, 16)]));
            let counts = rig.decoder.batcher.counts(&step, Variant::Plain);
            test.write_rows(Qkv, 0, 0, &rows)?;
            rig.send(&step, counts)?;
            rig.decoder.launcher(counts).rotate_and_cache(rig.decoder.program().attends().next().unwrap())?;
            gpu.stream.read(rig.cache.address(Values(CacheGroup::Paged)), values.len())
        });
        assert_eq!(cached, values.into_iter().map(to_fp8).collect::<Vec<_>>());
    });
}

#[test]
fn the_gate_is_replaced_by_its_activation_times_the_up_projection() {
    for_every_model(|gpu, model, cached| Bench::new(gpu, model, cached, &[(0, 3)], 3).test(|test| test.check_swiglu()));
}

#[test]
fn the_small_kernels_of_some_families_are_right() {
    use crate::tests::{deepseek, gemma4, gpt_oss, nemotron, on_one_gpu, qwen3_5};
    use crate::tuning::variants::Operation;
    on_one_gpu(|gpu| {
        for model in [gemma4(), deepseek(16), nemotron(), gpt_oss(), qwen3_5(128, 128)] {
            super::Bench::new(gpu, &model, model.dtype, &[(0, 40)], 40).test(|test| {
                let small = [Operation::Gate, Operation::GroupNorm, Operation::EmbedLayers, Operation::ProjectHeads];
                small.into_iter().try_for_each(|operation| test.check_rows(operation))?;
                model.logit_cap.map(|_| test.check_cap()).transpose()?;
                test.check_norms()
            });
        }
    });
}

#[test]
fn an_encoders_kernels_and_every_kind_of_pooling_are_right() {
    use crate::tuning::variants::Operation::{Activate, Bidirectional, EmbedInput, LayerNorm};
    on_every_gpu(|gpu| {
        for model in [32, 64].map(crate::tests::bert) {
            Bench::new(gpu, &model, model.dtype, &[(0, 131); 3], 150).test(|test| {
                [EmbedInput, LayerNorm, Bidirectional, Activate].into_iter().try_for_each(|it| test.check_rows(it))?;
                test.check_pool()
            });
        }
    });
}

#[test]
fn adapters_add_to_their_own_rows_and_sections_alone() {
    // The gate and the up projection meet within a thread block, and the head takes several.
    let model = ModelShape { intermediate: 300, vocab: 1100, ..SHAPES[0].0 }.model().with_adapters();
    on_every_gpu(|gpu| {
        Bench::new(gpu, &model, model.dtype, &[(0, 18); 3], 21).test(|test| test.check_lora());
    });
}
