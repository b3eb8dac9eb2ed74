//! The plan's promises, on real shapes and on random ones.
#![allow(clippy::unwrap_used)]

use plimsoll_model::{Model, ModelShape, Projection, Role};
use plimsoll_plan::*;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SMOLLM2: ModelShape = ModelShape {
    layers: 30,
    hidden: 576,
    intermediate: 1536,
    heads: 9,
    kv_heads: 3,
    head_dim: 64,
    vocab: 49_152,
    max_positions: Tokens(8192),
    tied_embeddings: true,
    dtype: Dtype::Bf16,
    qkv_bias: false,
    qk_norm: false,
    quantization_group: None,
};
const LLAMA_3_8B: ModelShape = ModelShape {
    layers: 32,
    hidden: 4096,
    intermediate: 14_336,
    heads: 32,
    kv_heads: 8,
    head_dim: 128,
    vocab: 128_256,
    tied_embeddings: false,
    ..SMOLLM2
};
const YI_6B_200K: ModelShape =
    ModelShape { intermediate: 11_008, kv_heads: 4, vocab: 64_000, max_positions: Tokens(200_000), ..LLAMA_3_8B };

fn on_gpu(memory: &str) -> Sizing {
    Sizing { device_memory: Some(memory.parse().unwrap()), ..Sizing::default() }
}

fn planned(shape: &ModelShape, sizing: Sizing) -> Plan {
    plan(&shape.model(), &sizing, HostLimit::Unknown).unwrap().plan
}

#[test]
fn parameters_are_counted_as_the_model_cards_count_them() {
    assert_eq!(SMOLLM2.model().program().weight_counts().all, 134_515_008);
    assert_eq!(LLAMA_3_8B.model().program().weight_counts().all, 8_030_261_248);
}

#[test]
fn with_no_limit_it_takes_what_the_model_can_use_and_not_the_machine() {
    let plan = plan(&SMOLLM2.model(), &Sizing::default(), HostLimit::Machine(Bytes::mib(512 << 10))).unwrap().plan;
    assert_eq!((plan.limits.max_context, plan.limits.kv_tokens), (Tokens(8192), Tokens(16_384)));
    assert_eq!(plan.host.item(Item::KvCache), Bytes(16_384 * (30 * 2 * 3 * 64 * 2 + 4)));
    assert!(plan.host.total_bytes < Bytes::mib(1024));
}

#[test]
fn logits_do_not_grow_with_the_prompt() {
    let plan = planned(&LLAMA_3_8B, on_gpu("23.68Gi"));
    assert!(plan.fits && plan.limits.kv_tokens >= Tokens(56_000), "{plan:?}");
    let long_steps = planned(&LLAMA_3_8B, Sizing { max_step_tokens: Some(Tokens(8192)), ..on_gpu("23.68Gi") });
    assert_eq!(long_steps.device.unwrap().item(Item::Logits), plan.device.unwrap().item(Item::Logits));
}

#[test]
fn the_sampler_does_not_grow_with_the_sequences() {
    let device = planned(&LLAMA_3_8B, Sizing { max_sequences: Some(1024), ..on_gpu("79.1Gi") }).device.unwrap();
    assert!(device.fits() && device.item(Item::Logits) + device.item(Item::Sampler) <= Bytes::mib(600));
}

#[test]
fn a_context_too_long_for_the_card_is_fitted_or_refused() {
    let t4 = Sizing { gpu_type: Some("T4".parse().unwrap()), ..Sizing::default() };
    let fitted = planned(&YI_6B_200K, t4);
    assert!(fitted.fits && fitted.limits.max_context >= Tokens(30_000), "{fitted:?}");
    assert!(fitted.host.total_bytes <= Bytes::mib(3 << 10));

    let asked =
        |context| plan(&YI_6B_200K.model(), &Sizing { max_context: Some(context), ..t4 }, HostLimit::Unknown).unwrap();
    let shortfall = asked(Tokens(200_000)).shortfall.unwrap();
    assert_eq!(shortfall.memory, Memory::Device);
    let longest = shortfall.remedies[0].context;
    assert!(asked(longest).plan.fits && !asked(Tokens(longest.0 + 1)).plan.fits);
    assert_eq!(shortfall.remedies[1].to_string(), "--gpu-type a100-40gb");
}

#[test]
fn more_gpus_a_larger_type_and_a_smaller_cache_are_each_offered() {
    let l4 = Sizing { gpu_type: "l4".parse().ok(), kv_tokens: Some(Tokens(80_000)), ..Sizing::default() };
    assert_eq!(
        planned(&LLAMA_3_8B, l4).suggestions[1..],
        ["--gpu-type a100-40gb", "--gpus 2", "--quantize int8", "--kv-dtype fp8"]
    );
    let small_host = planned(&LLAMA_3_8B, Sizing { host_memory: Some(Bytes::mib(3 << 10)), ..l4 });
    assert!(small_host.suggestions[2].starts_with("--gpus 2 --host-memory "), "{small_host:?}");
}

#[test]
fn an_8_bit_cache_is_not_offered_for_keys_with_a_bias() {
    let l4 = Sizing { gpu_type: "l4".parse().ok(), kv_tokens: Some(Tokens(80_000)), ..Sizing::default() };
    let biased = ModelShape { qkv_bias: true, ..LLAMA_3_8B };
    assert_eq!(planned(&biased, l4).suggestions[1..], ["--gpu-type a100-40gb", "--gpus 2", "--quantize int8"]);
}

#[test]
fn an_8_bit_cache_is_refused_for_keys_with_a_bias_on_every_device() {
    let (biased, kv_dtype) = (ModelShape { qkv_bias: true, ..LLAMA_3_8B }, Some(Dtype::Fp8));
    let (cpu, undescribed) = (Sizing::default(), Sizing { device: Device::Cuda, ..Sizing::default() });
    for sizing in [cpu, undescribed, on_gpu("80Gi"), Sizing { gpus: Some(2), ..on_gpu("24Gi") }] {
        let refusal = plan(&biased.model(), &Sizing { kv_dtype, ..sizing }, HostLimit::Unknown).unwrap_err();
        assert_eq!(refusal, SizingError::Fp8WithBiasedKeys);
    }
    assert_eq!(compare(&biased.model(), &Sizing { kv_dtype, ..cpu }), Err(SizingError::Fp8WithBiasedKeys));
}

#[test]
fn an_8_bit_cache_takes_half() {
    let cache = |kv_dtype| {
        let sizing = Sizing { kv_dtype, kv_tokens: Some(Tokens(8192)), ..on_gpu("24Gi") };
        planned(&LLAMA_3_8B, sizing).device.unwrap().item(Item::KvCache) - Bytes(4 * 8192)
    };
    assert_eq!([cache(None), cache(Some(Dtype::Fp8))], [Bytes::mib(1024), Bytes::mib(512)]);
}

const INT8: Option<Quantization> = Some(Quantization::Int8);

#[test]
fn int8_takes_8_and_a_half_bits_of_every_matrix_on_the_cpu_and_of_the_layers_on_a_gpu() {
    let (norms, tables) = (65 * 4096, 2 * 128_256 * 4096);
    let layers = LLAMA_3_8B.model().program().weight_counts().all as u64 - norms - tables;
    let on_cpu = planned(&LLAMA_3_8B, Sizing { quantize: INT8, ..Sizing::default() });
    assert_eq!(on_cpu.host.item(Item::Weights), Bytes((layers + tables) * 17 / 16 + 4 * norms));
    let (device, frequencies) = (planned(&LLAMA_3_8B, Sizing { quantize: INT8, ..on_gpu("24Gi") }).device, 256);
    assert_eq!(device.unwrap().item(Item::Weights), Bytes(layers * 17 / 16 + 2 * tables + 4 * norms + frequencies));
    assert_eq!(on_cpu.disk_bytes, planned(&LLAMA_3_8B, Sizing::default()).disk_bytes);
}

#[test]
fn int8_fills_up_the_last_group_and_the_last_panel() {
    let ragged = ModelShape { hidden: 70, intermediate: 129, vocab: 301, ..SMOLLM2 };
    let layout =
        plan(&ragged.model(), &Sizing { quantize: INT8, ..Sizing::default() }, HostLimit::Unknown).unwrap().layout;
    let sides = |kind| (layout.buffer(kind).rows, layout.buffer(kind).width);
    assert_eq!([Role::Embedding, Role::Matrix(Projection::Down)].map(sides), [(304, 2 * 17), (80, 3 * 17)]);
}

#[test]
fn int8_is_offered_only_where_it_is_enough_and_is_refused_for_4_bits() {
    let is_offered = |shape, memory| planned(shape, on_gpu(memory)).suggestions.contains(&"--quantize int8".into());
    let packed = ModelShape { quantization_group: Some(128), ..LLAMA_3_8B };
    assert!(is_offered(&LLAMA_3_8B, "12Gi") && !is_offered(&LLAMA_3_8B, "9Gi") && !is_offered(&packed, "4Gi"));
    let refusal =
        plan(&packed.model(), &Sizing { quantize: INT8, ..Sizing::default() }, HostLimit::Unknown).unwrap_err();
    assert_eq!(refusal, SizingError::AlreadyQuantized(Quantization::Int8));
}

fn card(capability: u32, memory: &str) -> GpuInfo {
    let memory = memory.parse().unwrap();
    GpuInfo { capability: ComputeCapability(capability), memory, held_by_others: Bytes(0), runtime: None }
}

fn took(driver_mib: u64, graphs_mib: u64) -> RuntimeMemory {
    RuntimeMemory { driver: Bytes::mib(driver_mib), graphs: Bytes::mib(graphs_mib) }
}

#[test]
fn the_card_that_is_found_counts_and_not_the_one_that_was_named() {
    let h100 = Sizing { gpu_type: Some("h100".parse().unwrap()), ..Sizing::default() };
    let found = GpuInfo { held_by_others: Bytes::mib(1024), ..card(75, "15Gi") };
    let on_found = |sizing| plan_on(&SMOLLM2.model(), &sizing, HostLimit::Unknown, Some(found)).unwrap().plan;
    assert_eq!((planned(&SMOLLM2, h100).kv_dtype, on_found(h100).kv_dtype), (Dtype::Bf16, Dtype::F16));
    for (sizing, budget) in [(h100, "14Gi"), (on_gpu("80Gi"), "14Gi"), (on_gpu("2Gi"), "2Gi")] {
        assert_eq!(Ok(on_found(sizing).device.unwrap().budget_bytes), budget.parse());
    }
}

#[test]
fn after_the_measurement_a_fitted_cache_shrinks_and_a_given_one_is_refused() {
    let t4 = card(75, "14912Mi");
    let settle = |sizing, runtime: u64| {
        let before = plan_on(&YI_6B_200K.model(), &sizing, HostLimit::Unknown, Some(t4)).unwrap();
        (before.plan.limits, before.with_measured(&YI_6B_200K.model(), &sizing, t4, took(runtime - 64, 64)).unwrap())
    };
    let (before, tight) = settle(Sizing::default(), 1792);
    let (measured, limits) = (tight.plan.measured.unwrap(), tight.plan.limits);
    assert_eq!((measured.planned_runtime_bytes, measured.planned_kv_tokens), (Bytes::mib(960), before.kv_tokens));
    assert!(tight.plan.fits && limits.max_context == limits.kv_tokens);
    assert!((16_368..=16_384).contains(&(before.kv_tokens.0 - limits.kv_tokens.0)), "{limits:?}");
    assert!(tight.layout.total() + measured.runtime_bytes + measured.graph_bytes + measured.margin_bytes <= t4.memory);

    let (_, refused) = settle(Sizing { max_context: Some(Tokens(30_000)), ..Sizing::default() }, 1792);
    assert_eq!(refused.plan.limits.max_context, Tokens(30_000));
    let longest = refused.shortfall.unwrap().remedies[0].context;
    assert!(longest >= limits.max_context);
    assert!(settle(Sizing { max_context: Some(longest), ..Sizing::default() }, 1792).1.plan.fits);
}

#[test]
fn after_the_measurement_a_cache_grows_unless_it_was_given_or_stepped_down() {
    let t4 = card(75, "14912Mi");
    let growth = |sizing, steps| {
        let before = plan_stepped_down(&YI_6B_200K.model(), &sizing, HostLimit::Unknown, Some(t4), steps).unwrap();
        let after = before.with_measured(&YI_6B_200K.model(), &sizing, t4, took(228, 40)).unwrap().plan;
        let Measured { planned_graph_bytes, graph_bytes, .. } = after.measured.unwrap();
        assert_eq!([planned_graph_bytes, graph_bytes], [64, 40].map(Bytes::mib));
        assert_eq!(after.limits.max_context, before.plan.limits.max_context);
        after.limits.kv_tokens.0 - before.plan.limits.kv_tokens.0
    };
    // 500 MiB are spare, and a token takes 64 KiB.
    for sizing in [Sizing::default(), on_gpu("14Gi"), Sizing { max_context: Some(Tokens(9000)), ..Sizing::default() }] {
        assert!((7984..=8000).contains(&growth(sizing, 0)), "{sizing:?}");
        assert_eq!(growth(sizing, 1), 0);
    }
    assert_eq!(growth(Sizing { kv_tokens: Some(Tokens(20_001)), ..Sizing::default() }, 0), 0);
    assert_eq!(growth(Sizing { max_sequences: Some(1), ..Sizing::default() }, 0), 0);
}

#[test]
fn nccl_is_allowed_more_the_faster_the_link_and_graphs_the_deeper_the_model() {
    let mib = |shape, sizing, item| planned(shape, sizing).device.unwrap().item(item).0 >> 20;
    let nccl = |sizing: Sizing, gpus| {
        mib(&LLAMA_3_8B, Sizing { gpus: Some(gpus), ..sizing }, Item::Runtime) - mib(&LLAMA_3_8B, sizing, Item::Runtime)
    };
    let of_type = |name: &str| Sizing { gpu_type: name.parse().ok(), ..Sizing::default() };
    let allowed = [("l4", 4), ("l40s", 8), ("a100-40gb", 4), ("h100", 2), ("h100", 8)];
    assert_eq!(allowed.map(|(name, gpus)| nccl(of_type(name), gpus)), [576, 576, 768, 768, 1024]);
    assert_eq!([nccl(on_gpu("22Gi"), 4), nccl(on_gpu("80Gi"), 4)], [576, 1024]);

    let shapes = [2, 32, 80].map(|layers| ModelShape { layers, ..LLAMA_3_8B });
    assert_eq!(shapes.map(|it| planned(&it, on_gpu("80Gi")).device.unwrap().item(Item::Graphs).0 >> 20), [32, 64, 160]);
}

#[test]
fn the_memory_that_is_advised_has_room_for_the_larger_cards_nccl() {
    let sizing = Sizing { gpus: Some(4), kv_tokens: Some(Tokens(1_000_000)), ..on_gpu("22Gi") };
    let suggestions = planned(&LLAMA_3_8B, sizing).suggestions;
    assert!(suggestions.iter().any(|it| it.starts_with("--device-memory ")), "{suggestions:?}");
}

#[test]
fn a_workers_limit_leaves_the_sidecar_out() {
    let plan = plan(&SMOLLM2.model(), &Sizing::default(), HostLimit::Worker(Bytes::mib(512))).unwrap().plan;
    assert!(plan.worker_bytes() <= Bytes::mib(512) && plan.worker_bytes() > Bytes::mib(511));
}

#[test]
fn settings_that_make_no_sense_are_refused_by_name() {
    let refusal = |sizing| plan(&SMOLLM2.model(), &sizing, HostLimit::Unknown).unwrap_err().to_string();
    let none = Sizing::default();
    assert_eq!(refusal(Sizing { max_sequences: Some(0), ..none }), "max-sequences is 0, but must be from 1 to 16384");
    assert!(refusal(Sizing { max_context: Some(Tokens(8193)), ..none }).contains("at most 8,192"));
    assert!(refusal(Sizing { max_context: Some(Tokens(99)), kv_tokens: Some(Tokens(98)), ..none }).contains("too few"));
    assert!(refusal(Sizing { device: Device::Cuda, ..none }).contains("needs gpu-type or device-memory"));
    assert!(refusal(Sizing { device: Device::Cpu, ..on_gpu("1Gi") }).contains("do not apply"));
    assert!(refusal(Sizing { kv_dtype: Some(Dtype::F32), ..on_gpu("1Gi") }).contains("16 bits"));
    assert!(refusal(Sizing { kv_dtype: Some(Dtype::Bf16), gpu_type: "t4".parse().ok(), ..none }).contains("is sm_75"));
    assert!(refusal(Sizing { gpus: Some(2), ..on_gpu("1Gi") }).contains("among [1]"));
    assert!(refusal(Sizing { gpus: Some(0), ..on_gpu("1Gi") }).contains("over 0 GPUs"));
}

fn shapes() -> impl Strategy<Value = ModelShape> {
    (1..40usize, 1..5000usize, 1..15_000usize, (1..9usize, 1..9usize, 1..65usize), 1..150_000usize, 1..140_000usize)
        .prop_map(|(layers, hidden, intermediate, (kv_heads, group, half), vocab, positions)| ModelShape {
            layers,
            hidden,
            intermediate,
            heads: kv_heads * group,
            kv_heads,
            head_dim: 2 * half,
            vocab,
            max_positions: Tokens(positions),
            tied_embeddings: vocab % 2 == 0,
            qkv_bias: layers % 2 == 0,
            qk_norm: layers % 3 == 0,
            ..SMOLLM2
        })
        .prop_map(|plain| {
            let [hidden, intermediate, head_dim] =
                [plain.hidden, plain.intermediate, plain.head_dim].map(|it| it.next_multiple_of(64));
            let packed = ModelShape { hidden, intermediate, head_dim, quantization_group: Some(64), ..plain };
            if plain.vocab % 3 == 0 { packed } else { plain }
        })
}

fn sizings() -> impl Strategy<Value = Sizing> {
    let memory = || option::of((6..16u32, 100..200u64).prop_map(|(shift, scale)| Bytes::mib((scale << shift) / 100)));
    let tokens = |most: usize| option::weighted(0.3, (1..most).prop_map(Tokens));
    let (sequences, quantize) = (option::weighted(0.3, 1..2000usize), option::weighted(0.2, Just(Quantization::Int8)));
    (memory(), memory(), tokens(50_000), sequences, tokens(9000), tokens(200_000), quantize).prop_map(
        |(device_memory, host_memory, max_context, max_sequences, max_step_tokens, kv_tokens, quantize)| Sizing {
            device_memory,
            host_memory,
            max_context,
            max_sequences,
            max_step_tokens,
            kv_tokens,
            quantize,
            ..Sizing::default()
        },
    )
}

fn apply(mut sizing: Sizing, setting: &Setting) -> Sizing {
    sizing.set(*setting);
    sizing
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_given_is_kept_and_the_sums_hold(shape in shapes(), sizing in sizings()) {
        let Ok(Planned { plan, layout, .. }) = plan(&shape.model(), &sizing, HostLimit::Unknown) else { return Ok(()) };
        let limits = plan.limits;
        prop_assert_eq!(sizing.max_context.unwrap_or(limits.max_context), limits.max_context);
        prop_assert_eq!(sizing.max_sequences.unwrap_or(limits.max_sequences), limits.max_sequences);
        prop_assert_eq!(sizing.max_step_tokens.unwrap_or(limits.max_step_tokens), limits.max_step_tokens);
        prop_assert_eq!(sizing.kv_tokens.unwrap_or(limits.kv_tokens), limits.kv_tokens);
        prop_assert!(limits.max_context <= limits.kv_tokens.min(shape.max_positions));
        prop_assert!(limits.max_context <= plan.requests.max_open_tokens());

        let home = plan.device.as_ref().unwrap_or(&plan.host);
        let buffers = [Item::Weights, Item::KvCache, Item::Activations, Item::Logits, Item::Sampler];
        prop_assert_eq!(buffers.map(|item| home.item(item)).into_iter().sum::<Bytes>(), layout.total());
        for pair in layout.buffers().windows(2) {
            prop_assert!(pair[0].offset + pair[0].stride() * pair[0].copies <= pair[1].offset);
        }
        let within = |total, given: Option<Bytes>| given.is_none_or(|given| total <= given);
        let is_within = within(plan.host.total_bytes, sizing.host_memory) && within(home.total_bytes, sizing.device_memory);
        prop_assert_eq!(plan.fits, is_within);
    }

    #[test]
    fn a_plan_that_does_not_fit_offers_settings_that_do(shape in shapes(), sizing in sizings()) {
        let Ok(Planned { shortfall: Some(shortfall), .. }) = plan(&shape.model(), &sizing, HostLimit::Unknown) else { return Ok(()) };
        prop_assert!(shortfall.needed > shortfall.available && !shortfall.remedies.is_empty());
        for remedy in shortfall.remedies {
            let plan = planned(&shape, remedy.settings.iter().fold(sizing, apply));
            prop_assert!(plan.fits && plan.limits.max_context == remedy.context, "{}", remedy);
        }
    }

    #[test]
    fn a_measured_plan_takes_what_is_left_within_both_memories(
        shape in shapes(), sizing in sizings(), driver in 0..1500u64, graphs in 0..200u64,
    ) {
        // On a shared card the driver is not measured.
        let (found, sizing) = (card(90, "40Gi"), Sizing { gpu_access: Some(plimsoll_plan::GpuAccess::Exclusive), ..sizing });
        let on_card = |sizing| plan_on(&shape.model(), &sizing, HostLimit::Unknown, Some(found));
        let Ok(before @ Planned { shortfall: None, .. }) = on_card(sizing) else { return Ok(()) };
        let Planned { plan, layout, .. } = before.with_measured(&shape.model(), &sizing, found, took(driver, graphs)).unwrap();
        let (was, is) = (before.plan.limits, plan.limits);
        prop_assert_eq!(sizing.kv_tokens.unwrap_or(is.kv_tokens), is.kv_tokens);
        if !plan.fits {
            return Ok(());
        }
        prop_assert_eq!(is, Limits { kv_tokens: is.kv_tokens, max_context: was.max_context.min(is.kv_tokens), ..was });
        prop_assert_eq!(&layout, &before.layout.with_cache(&is));

        let cap = found.memory.min(sizing.device_memory.unwrap_or(found.memory));
        let fits = |kv_tokens| layout.with_cache(&Limits { kv_tokens, ..is }).total() + Bytes::mib(driver + graphs) + MARGIN <= cap;
        prop_assert!(fits(is.kv_tokens));
        prop_assert!(is.kv_tokens == before.max_kv_tokens || !fits(Tokens(is.kv_tokens.0 + BLOCK_TOKENS)));

        // The host's sums for a cache that is given at the size that is served.
        let given = Sizing {
            kv_tokens: Some(is.kv_tokens),
            max_context: Some(is.max_context),
            max_sequences: Some(is.max_sequences),
            max_step_tokens: Some(is.max_step_tokens),
            ..sizing
        };
        if let Ok(given) = on_card(given) && given.plan.requests == plan.requests {
            prop_assert!(given.plan.host.total_bytes <= plan.host.total_bytes && plan.host.fits());
        }
    }

    /// The operator sizes a pod with no limit, and the worker plans again within that size.
    #[test]
    fn a_plans_own_total_gives_the_same_plan(shape in shapes(), sizing in sizings()) {
        let sizing = Sizing { host_memory: None, ..sizing };
        let Ok(Planned { plan, shortfall: None, .. }) = plan(&shape.model(), &sizing, HostLimit::Unknown) else { return Ok(()) };
        prop_assert_eq!(planned(&shape, Sizing { host_memory: Some(plan.host.total_bytes), ..sizing }), plan);
    }
}

#[test]
fn shapes_that_the_cuda_kernels_cannot_run_are_refused_by_name() {
    let refusal =
        |shape: ModelShape| plan(&shape.model(), &on_gpu("80Gi"), HostLimit::Unknown).unwrap_err().to_string();
    for head_dim in [18, 144, 480] {
        assert!(refusal(ModelShape { head_dim, ..SMOLLM2 }).starts_with(&format!("head_dim is {head_dim}")));
    }
    assert!(refusal(ModelShape { hidden: 20_000, ..SMOLLM2 }).starts_with("hidden_size is 20000"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_sequences_are_fitted_to_their_states_and_what_one_could_have_is_never_refused(
        (layers, value_heads) in (2..70usize, 1..20usize),
        sizing in sizings(),
    ) {
        let model = Model::from_config(&serde_json::json!({
            "model_type": "qwen3_5_text", "num_hidden_layers": layers, "hidden_size": 512, "intermediate_size": 512,
            "num_attention_heads": 8, "vocab_size": 1000, "full_attention_interval": 2,
            "linear_num_key_heads": 8, "linear_num_value_heads": 8 * value_heads,
        })).unwrap();
        let Ok(Planned { plan: fitted, layout, .. }) = plan(&model, &sizing, HostLimit::Unknown) else { return Ok(()) };
        let Limits { max_sequences, state_slots, .. } = fitted.limits;
        prop_assert!(state_slots >= max_sequences + 3 && layout.buffer(BufferKind::States).rows == state_slots);
        prop_assert_eq!(sizing.max_sequences.unwrap_or(max_sequences), max_sequences);
        let one = Sizing { max_sequences: sizing.max_sequences.or(Some(1)), ..sizing };
        prop_assert_eq!(fitted.fits, plan(&model, &one, HostLimit::Unknown).unwrap().plan.fits);
    }

    #[test]
    fn a_windows_pool_holds_any_one_request_and_grows_with_the_cache(
        (layers, period, window) in (1..40usize, 1..8usize, 1..9000usize),
        sizing in sizings(),
    ) {
        let mut model = ModelShape { layers, ..SMOLLM2 }.model();
        model.attentions_mut().enumerate().for_each(|(layer, it)| it.window = ((layer + 1) % (period + 1) != 0).then_some(Tokens(window)));
        let Ok(Planned { plan: Plan { limits, .. }, layout, .. }) = plan(&model, &sizing, HostLimit::Unknown) else { return Ok(()) };
        prop_assert_eq!(limits.window.is_some(), window < SMOLLM2.max_positions.0);
        let pool = limits.window.map_or(Blocks(0), |it| it.kv_tokens.blocks());
        prop_assert!(limits.window_span() <= pool && pool <= limits.kv_tokens.blocks());
        let larger = Limits { kv_tokens: Tokens(limits.kv_tokens.0 + BLOCK_TOKENS), ..limits }.with_groups_of(&model.program().cache);
        prop_assert!(layout.with_cache(&larger).buffers().iter().zip(layout.buffers()).all(|(new, old)| new.size() >= old.size()));
    }
}
