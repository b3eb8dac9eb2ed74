//! The simulated GPU's clock favours cuBLASLt's second algorithm, and fewer launches.

use std::fs;
use std::time::Duration;

use plimsoll_plan::Dtype;
use plimsoll_protocol::{DevicePhase, KernelReport, Tuning};

use super::state;
use crate::tests::checkpoint::Checkpoint;
use crate::tests::kernels::Bench;
use crate::tests::{RAGGED, settings, simulate};
use crate::tuning::variants::{Choices, Operation, Variant};
use crate::tuning::{choose, choose_within};
use crate::{Gpu, KernelMode, Settings};

fn tuned(folder: &tempfile::TempDir) -> Settings {
    Settings { kernels: KernelMode::Tuned, kernel_cache: Some(folder.path().into()), ..settings() }
}

fn variants<'a>(report: &'a KernelReport, operation: &str) -> Vec<&'a str> {
    report.choices.iter().filter(|choice| choice.operation == operation).map(|choice| &*choice.variant).collect()
}

#[test]
fn the_fastest_candidates_serve_and_a_restart_times_nothing() {
    simulate("--arch sm_90 --skip-arithmetic", || {
        let (gpu, folder) = (Gpu::open().unwrap(), tempfile::tempdir().unwrap());
        let start = |model: Checkpoint| model.warm_up(&gpu, &tuned(&folder)).unwrap().kernels().clone();
        let first = start(Checkpoint::new());
        assert!(matches!(first.tuning, Tuning { timed: 100.., cached: 0, untimed: 0, .. }), "{first:?}");
        assert_eq!(["qkv", "head"].map(|it| variants(&first, it)), [["cublaslt_2"]; 2]);
        assert_eq!(["decode", "launch"].map(|it| variants(&first, it)), [["attend_decode_rope"], ["programmatic"]]);
        // Above 128 rows that is not the default.
        assert!(variants(&first, "gate_up").iter().all(|it| it.starts_with("gemm_dense")), "{first:?}");

        let again = start(Checkpoint::new());
        assert_eq!((again.tuning.timed, again.tuning.cached, &again.choices), (0, first.tuning.timed, &first.choices));

        let rounded = start(Checkpoint::in_int8());
        assert!(rounded.tuning.cached == 0 && variants(&rounded, "qkv").iter().all(|it| it.starts_with("gemm_int8")));
    });
}

#[test]
fn what_there_was_no_time_for_keeps_its_default_after_a_restart_too() {
    simulate("--skip-arithmetic", || {
        let (bench, folder) = (
            Bench::new(&Gpu::open().unwrap(), &RAGGED.model(), Dtype::Bf16, &[(0, 1)], 16),
            tempfile::tempdir().unwrap(),
        );
        for most_time in [Duration::ZERO, Duration::from_secs(3600)] {
            let mut report = KernelReport::default();
            let choices = choose_within(&bench.rig(), &tuned(&folder), &mut report, most_time).unwrap();
            let tuning = report.tuning;
            assert!(matches!(tuning, Tuning { timed: 0, cached: 0, untimed: 1.., .. }), "{tuning:?}");
            assert_eq!(choices, Choices::new(&bench.decoder, |candidates| candidates[0]));
        }
    });
}

#[test]
fn what_cublaslt_takes_for_its_first_gemm_stops_no_tuning() {
    simulate("--skip-arithmetic -- env SIMULATED_GPU_BLAS_CHARGE=100Mi", || {
        let warm = Checkpoint::new().warm_up(&Gpu::open().unwrap(), &tuned(&tempfile::tempdir().unwrap())).unwrap();
        assert_eq!((warm.kernels().tuning.untimed, variants(warm.kernels(), "head")), (0, vec!["cublaslt_2"]));
    });
}

#[test]
fn a_candidate_that_the_driver_refuses_is_warned_of_and_one_that_crashes_is_named() {
    simulate("--skip-arithmetic", || {
        let bench = Bench::new(&Gpu::open().unwrap(), &RAGGED.model(), Dtype::Bf16, &[(0, 1)], 1);
        let (rig, settings) = (bench.rig(), Settings { kernels: KernelMode::Tuned, kernel_cache: None, ..settings() });
        // The first launch is that of the first candidate for decode.
        let tune = |fault, report: &mut KernelReport| {
            fs::write(state("fault"), fault).unwrap();
            choose(&rig, &settings, report)
        };
        let mut report = KernelReport::default();
        assert_eq!(tune("unknown-error", &mut report).unwrap().get(Operation::Decode, 1), Variant::Plain);
        assert!(report.failed.contains("attend_decode_rope") && report.warnings[0].contains("12345"), "{report:?}");

        let failure = tune("illegal-address", &mut KernelReport::default()).unwrap_err().during(DevicePhase::Tuning);
        assert!(failure.message.contains("ILLEGAL_ADDRESS, in attend_decode_rope"), "{failure}");
    });
}
