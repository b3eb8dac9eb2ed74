//! A card that computes wrongly.

use std::fs;

use plimsoll_plan::{HostLimit, Planned, Sizing, Tokens, plan_on};
use plimsoll_protocol::{DevicePhase, Failure, KernelReport, Reason};

use super::state;
use crate::self_test::SelfTest;
use crate::tests::checkpoint::Checkpoint;
use crate::tests::kernels::Bench;
use crate::tests::model::serves_as_the_reference_does;
use crate::tests::{INT8, SHAPES, settings, simulate};
use crate::tuning::variants::{Choices, Variant};
use crate::{Gpu, KernelMode, Loader, Settings};

fn start(model: &Checkpoint, gpus: &[Gpu], sizing: Sizing, settings: &Settings) -> Result<KernelReport, Failure> {
    let (Checkpoint { model, weights, .. }, sizing) = (model, Sizing { gpus: Some(gpus.len()), ..sizing });
    let Planned { plan, layout, .. } = &plan_on(model, &sizing, HostLimit::Unknown, Some(gpus[0].card()))?;
    let loader = Loader {
        gpu: &gpus[0],
        model,
        weights,
        layout,
        limits: &plan.limits,
        settings,
        keeping: None,
        on_progress: &mut |_| {},
    };
    loader.load_with(&gpus[1..]).map(|warm| warm.kernels().clone())
}

fn small() -> Sizing {
    Sizing {
        max_sequences: Some(4),
        max_step_tokens: Some(Tokens(300)),
        kv_tokens: Some(Tokens(448)),
        ..Sizing::default()
    }
}

#[track_caller]
fn assert_fails(outcome: Result<KernelReport, Failure>, name: &str) -> Failure {
    let failure = outcome.unwrap_err();
    assert_eq!(
        (failure.reason, failure.device.unwrap().phase),
        (Reason::DeviceSelfTestFailed, DevicePhase::SelfTesting)
    );
    assert!(failure.message.contains(name) && failure.message.contains("is wrong on Simulated"), "{failure}");
    failure
}

#[test]
fn each_plain_kernel_that_is_wrong_is_named_and_nothing_serves() {
    simulate("--arch sm_80", || {
        let (model, gpus) = (Checkpoint::new(), [Gpu::open().unwrap()]);
        let (sizing, settings) =
            (Sizing { quantize: INT8, ..small() }, Settings { kernels: KernelMode::Plain, ..settings() });
        let kernels =
            ["embed", "rms_norm", "rotate_and_cache", "swiglu", "sample", "attend_prefill", "attend_decode", "unpack"];
        for (fault, name) in kernels.map(|name| (name, name)).into_iter().chain([("matmul", "cublaslt_1")]) {
            fs::write(state("fault"), format!("wrong-result={fault}")).unwrap();
            assert_fails(start(&model, &gpus, sizing, &settings), name);
        }
        // Steps with prefill use it even where decode steps do not.
        fs::write(state("fault"), "wrong-result=attend_decode").unwrap();
        let untuned = Settings { kernels: KernelMode::Untuned, ..settings };
        assert_fails(start(&model, &gpus, sizing, &untuned), "attend_decode is");
    });
}

#[test]
fn a_faster_variant_that_is_wrong_gives_way_with_a_warning_and_the_answers_are_right() {
    for (fault, model, name, plain) in [
        ("gemm_int8_16x128", Checkpoint::in_int8 as fn() -> _, "gemm_int8_16x128", "unpack+cublaslt_1"),
        ("gemm_dense_8x128", Checkpoint::new, "gemm_dense_8x128", "cublaslt_1"),
        ("attend_decode_rope", Checkpoint::new, "attend_decode_rope", "attend_decode"),
        ("programmatic", Checkpoint::new, "programmatic", "serial"),
    ] {
        simulate(&format!("--arch sm_90 --fault wrong-result={fault}"), || {
            let (model, gpu) = (model(), Gpu::open().unwrap());
            let (warm, planned) = (model.warm_up(&gpu, &settings()).unwrap(), model.plan(Some(&gpu)));
            let KernelReport { warnings, choices, .. } = warm.kernels();
            let [warning] = &warnings[..] else { panic!("{warnings:?}") };
            assert!(warning.starts_with(name) && warning.contains(&format!("so {plain} serves")), "{warning}");
            assert!(choices.iter().all(|choice| !choice.variant.starts_with(name)), "{choices:?}");
            serves_as_the_reference_does(&model, &planned.plan, warm.allocate_cache(&planned.layout).unwrap(), 0.1);
        });
    }
}

#[test]
fn so_do_an_algorithm_that_tuning_chose_and_the_faster_prefill_kernels() {
    for (fault, variant) in [
        ("matmul-2", Variant::Cublaslt(1)),
        ("attend_prefill_large", Variant::LargePrefill),
        ("attend_prefill_wgmma", Variant::WgmmaPrefill),
    ] {
        simulate(&format!("--arch sm_90 --fault wrong-result={fault}"), || {
            let (shape, cached) = SHAPES[0];
            let bench = Bench::new(&Gpu::open().unwrap(), &shape.model(), cached, &[(100, 1); 3], 100);
            let mut choices =
                Choices::new(&bench.decoder, |all| if all.contains(&variant) { variant } else { Variant::Plain });
            let mut report = KernelReport::default();
            SelfTest::new(&bench.rig()).run(&mut choices, &mut report).unwrap();
            let warnings = report.warnings;
            assert_eq!(
                (warnings.len(), choices),
                (1, Choices::new(&bench.decoder, |_| Variant::Plain)),
                "{warnings:?}"
            );
        });
    }
}

#[test]
fn among_several_gpus_the_one_that_is_wrong_is_named() {
    let start = || start(&Checkpoint::new(), &Gpu::open_several(2).unwrap(), small(), &settings());
    simulate("--gpus 2 --fault wrong-result=matmul:1", || {
        assert_eq!(assert_fails(start(), "cublaslt_1").device.unwrap().gpu, Some(1));
    });
    // Both get the wrong sum.
    simulate("--gpus 2 --fault wrong-result=narrow_rows:1", || drop(assert_fails(start(), "narrow_rows")));
}

#[test]
fn it_passes_within_any_limits() {
    simulate("--arch sm_90", || {
        let (model, gpus, rng) = (Checkpoint::new(), [Gpu::open().unwrap()], &mut fastrand::Rng::with_seed(1));
        let random = (0..10).map(|_| [rng.usize(1..6), rng.usize(6..70), rng.usize(2..60), rng.usize(60..400)]);
        for [sequences, step, context, cache] in
            [[1, 1, 2, 16], [2, 2, 16, 16], [3, 3, 17, 48]].into_iter().chain(random)
        {
            let [max_step_tokens, max_context, kv_tokens] = [step, context, cache].map(|tokens| Some(Tokens(tokens)));
            let sizing =
                Sizing { max_sequences: Some(sequences), max_step_tokens, max_context, kv_tokens, ..Sizing::default() };
            let report =
                start(&model, &gpus, sizing, &settings()).unwrap_or_else(|failure| panic!("{sizing:?}: {failure}"));
            assert!(report.warnings.is_empty() && report.self_test.passed >= 13, "{sizing:?}: {report:?}");
        }
    });
}
